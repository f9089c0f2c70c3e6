//! The canonical form behind [`Dim`]: a sorted sum of terms, each a coefficient times sorted
//! factors.

use std::borrow::Cow;
use std::{fmt, sync::Arc};

use super::{Dim, LARGEST_SIZE, Repr, Symbol};

/// The most factors in an expression, nested ones included. It bounds the time and the depth of all
/// recursion here.
const HEAVIEST: usize = 64;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Factor {
    Symbol(Symbol),
    DivFloor(Dim, Dim),
    Min(Dim, Dim),
    Max(Dim, Dim),
    Broadcast(Vec<Dim>),
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Term {
    factors: Vec<Factor>,
    coefficient: i64,
}

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Polynomial {
    terms: Vec<Term>,
    weight: usize,
}

pub fn div_floor(a: i64, b: i64) -> Option<i64> {
    let quotient = a.checked_div(b)?;
    Some(quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

fn terms(dim: &Dim) -> Option<Cow<'_, [Term]>> {
    match &dim.0 {
        Repr::Fixed(value) => Some(
            vec![Term {
                factors: Vec::new(),
                coefficient: *value,
            }]
            .into(),
        ),
        Repr::Symbolic(polynomial) => Some(polynomial.terms.as_slice().into()),
        Repr::Unknown => None,
    }
}

fn canonical(mut unsorted: Vec<Term>) -> Option<Dim> {
    // The constant term goes last, as people write it.
    unsorted.sort_by(|a, b| {
        (a.factors.is_empty(), &a.factors).cmp(&(b.factors.is_empty(), &b.factors))
    });
    let mut terms: Vec<Term> = Vec::with_capacity(unsorted.len());
    for term in unsorted {
        match terms.last_mut() {
            Some(last) if last.factors == term.factors => {
                last.coefficient = last.coefficient.checked_add(term.coefficient)?;
            }
            _ => terms.push(term),
        }
    }
    terms.retain(|term| term.coefficient != 0);
    match terms
        .iter()
        .flat_map(|term| &term.factors)
        .map(Factor::weight)
        .sum()
    {
        0 => Some(terms.first().map_or(0, |term| term.coefficient).into()),
        weight @ ..=HEAVIEST => Some(Dim(Repr::Symbolic(Arc::new(Polynomial { terms, weight })))),
        _ => None,
    }
}

/// The other operand, if one is the operation's identity. Most sums and products over a shape start
/// that way.
fn beside(identity: i64, a: &Dim, b: &Dim) -> Option<Dim> {
    if a.is(identity) {
        Some(b.clone())
    } else {
        b.is(identity).then(|| a.clone())
    }
}

pub fn add(a: &Dim, b: &Dim) -> Option<Dim> {
    beside(0, a, b).or_else(|| canonical([terms(a)?, terms(b)?].concat()))
}

pub fn multiply(a: &Dim, b: &Dim) -> Option<Dim> {
    if let Some(other) = beside(1, a, b) {
        return Some(other);
    }
    let (left, right) = (terms(a)?, terms(b)?);
    let mut products = Vec::with_capacity(left.len() * right.len());
    for x in left.iter() {
        for y in right.iter() {
            let mut factors = [x.factors.as_slice(), &y.factors].concat();
            factors.sort();
            products.push(Term {
                factors,
                coefficient: x.coefficient.checked_mul(y.coefficient)?,
            });
        }
    }
    canonical(products)
}

/// Floor division, where at least one side is symbolic and a fixed divisor is not zero.
pub fn divide(dividend: &Dim, divisor: &Dim) -> Option<Dim> {
    match divisor.fixed() {
        Some(fixed @ 1..) => divide_by_number(dividend, fixed),
        Some(fixed) => divide_by_number(&multiply(dividend, &(-1).into())?, fixed.checked_neg()?),
        None => divide_by_expression(dividend, divisor),
    }
}

fn divide_by_number(dividend: &Dim, divisor: i64) -> Option<Dim> {
    let (mut whole, mut rest) = (Vec::new(), Vec::new());
    for Term {
        factors,
        coefficient,
    } in terms(dividend)?.into_owned()
    {
        if factors.is_empty() || coefficient % divisor == 0 {
            whole.push(Term {
                factors: factors.clone(),
                coefficient: coefficient.div_euclid(divisor),
            });
            rest.push(Term {
                factors,
                coefficient: coefficient.rem_euclid(divisor),
            });
        } else {
            rest.push(Term {
                factors,
                coefficient,
            });
        }
    }
    let (whole, rest) = (canonical(whole)?, canonical(rest)?);
    if rest.fixed().is_some() {
        return Some(whole);
    }
    // (a / b + c) / d is (a + b * c) / (b * d), which keeps a chain of strided convolutions flat.
    let offset = terms(&rest)?
        .last()
        .filter(|term| term.factors.is_empty())
        .map_or(0, |term| term.coefficient);
    let fraction = match (&rest - offset).as_factor() {
        Some(Factor::DivFloor(a, b)) if b.fixed().is_some() => {
            (a + b * offset).div_floor(&(b * divisor))
        }
        _ => Factor::DivFloor(rest, divisor.into()).into(),
    };
    add(&whole, &fraction)
}

/// Cancels what the divisor has in common with the dividend. A divisor of zero has no right answer
/// to preserve.
fn divide_by_expression(dividend: &Dim, divisor: &Dim) -> Option<Dim> {
    let (above, below) = (terms(dividend)?, terms(divisor)?);
    let without = |term: &Term, removed: &[Factor]| {
        let mut factors = term.factors.clone();
        for factor in removed {
            factors.remove(factors.iter().position(|other| other == factor)?);
        }
        Some(Term {
            factors,
            coefficient: term.coefficient,
        })
    };
    let leading = &below[0];
    let cancelled: Vec<Term> = above
        .iter()
        .filter_map(|term| without(term, &leading.factors))
        .collect();
    if below.len() == 1 && cancelled.len() == above.len() {
        return Some(canonical(cancelled)?.div_floor(&leading.coefficient.into()));
    }
    let guess = canonical(cancelled)?.div_floor(&leading.coefficient.into());
    let is_exact = multiply(&guess, divisor).as_ref() == Some(dividend);
    Some(if is_exact {
        guess
    } else {
        Factor::DivFloor(dividend.clone(), divisor.clone()).into()
    })
}

impl From<Factor> for Dim {
    fn from(factor: Factor) -> Self {
        canonical(vec![Term {
            factors: vec![factor],
            coefficient: 1,
        }])
        .unwrap_or(Self::UNKNOWN)
    }
}

impl Factor {
    fn operands(&self) -> impl Iterator<Item = &Dim> {
        let (pair, list): (Option<[&Dim; 2]>, &[Dim]) = match self {
            Self::Symbol(_) => (None, &[]),
            Self::DivFloor(a, b) | Self::Min(a, b) | Self::Max(a, b) => (Some([a, b]), &[]),
            Self::Broadcast(members) => (None, members),
        };
        pair.into_iter().flatten().chain(list)
    }

    fn weight(&self) -> usize {
        let weight = |dim: &Dim| {
            if let Repr::Symbolic(polynomial) = &dim.0 {
                polynomial.weight
            } else {
                0
            }
        };
        1 + self.operands().map(weight).sum::<usize>()
    }

    fn bounds(&self) -> (i128, i128) {
        match self {
            Self::Symbol(_) | Self::Broadcast(_) => (0, LARGEST_SIZE as i128),
            Self::Min(a, b) => {
                let (a, b) = (a.bounds(), b.bounds());
                (a.0.min(b.0), a.1.min(b.1))
            }
            Self::Max(a, b) => {
                let (a, b) = (a.bounds(), b.bounds());
                (a.0.max(b.0), a.1.max(b.1))
            }
            Self::DivFloor(a, b) => match (a.bounds(), b.fixed()) {
                ((low, high), Some(divisor)) => (
                    low.div_euclid(divisor.into()),
                    high.div_euclid(divisor.into()),
                ),
                ((0.., high), None) if b.bounds().0 >= 0 => (0, high),
                _ => Dim::UNKNOWN.bounds(),
            },
        }
    }

    fn substitute(&self, replacement: &dyn Fn(&Symbol) -> Option<Dim>) -> Dim {
        let new = |dim: &Dim| dim.substitute(replacement);
        match self {
            Self::Symbol(symbol) => replacement(symbol).unwrap_or_else(|| symbol.clone().into()),
            Self::DivFloor(a, b) => new(a).div_floor(&new(b)),
            Self::Min(a, b) => new(a).lesser(&new(b)),
            Self::Max(a, b) => new(a).greater(&new(b)),
            Self::Broadcast(members) => members
                .iter()
                .try_fold(Dim::from(1), |size, dim| size.broadcast(&new(dim)))
                .unwrap_or(Dim::UNKNOWN),
        }
    }

    fn evaluate(&self, size_of: &dyn Fn(&Symbol) -> Option<usize>) -> Option<i64> {
        let value = |dim: &Dim| evaluate(dim, size_of);
        match self {
            Self::Symbol(symbol) => size_of(symbol)?.try_into().ok(),
            Self::DivFloor(a, b) => div_floor(value(a)?, value(b)?),
            Self::Min(a, b) => Some(value(a)?.min(value(b)?)),
            Self::Max(a, b) => Some(value(a)?.max(value(b)?)),
            Self::Broadcast(members) => {
                members
                    .iter()
                    .try_fold(1, |size, member| match value(member)? {
                        1 => Some(size),
                        other => (size == 1 || size == other).then_some(other),
                    })
            }
        }
    }
}

pub fn evaluate(dim: &Dim, size_of: &dyn Fn(&Symbol) -> Option<usize>) -> Option<i64> {
    let Repr::Symbolic(polynomial) = &dim.0 else {
        return dim.fixed();
    };
    polynomial.terms.iter().try_fold(
        0i64,
        |sum,
         Term {
             factors,
             coefficient,
         }| {
            let times =
                |product: i64, factor: &Factor| product.checked_mul(factor.evaluate(size_of)?);
            sum.checked_add(factors.iter().try_fold(*coefficient, times)?)
        },
    )
}

impl Polynomial {
    pub fn as_factor(&self) -> Option<&Factor> {
        match self.terms.as_slice() {
            [
                Term {
                    factors,
                    coefficient: 1,
                },
            ] if factors.len() == 1 => factors.first(),
            _ => None,
        }
    }

    pub fn visit_symbols(&self, visit: &mut dyn FnMut(&Symbol)) {
        for factor in self.terms.iter().flat_map(|term| &term.factors) {
            match factor {
                Factor::Symbol(symbol) => visit(symbol),
                other => other.operands().for_each(|dim| dim.visit_symbols(visit)),
            }
        }
    }

    pub fn substitute(&self, replacement: &dyn Fn(&Symbol) -> Option<Dim>) -> Dim {
        let product = |term: &Term| {
            term.factors
                .iter()
                .map(|factor| factor.substitute(replacement))
                .product::<Dim>()
        };
        self.terms
            .iter()
            .map(|term| product(term) * term.coefficient)
            .sum()
    }

    /// Interval arithmetic. A value beyond `i64` fails to evaluate, so each partial result may be
    /// clamped to it.
    pub fn bounds(&self) -> (i128, i128) {
        let clamp = |value: i128| value.clamp(i64::MIN.into(), i64::MAX.into());
        self.terms.iter().fold((0, 0), |sum, term| {
            let start = (term.coefficient.into(), term.coefficient.into());
            let (low, high) =
                term.factors
                    .iter()
                    .map(Factor::bounds)
                    .fold(start, |a: (i128, i128), b| {
                        let corners = [a.0 * b.0, a.0 * b.1, a.1 * b.0, a.1 * b.1].map(clamp);
                        (
                            corners.into_iter().fold(i128::MAX, i128::min),
                            corners.into_iter().fold(i128::MIN, i128::max),
                        )
                    });
            (clamp(sum.0 + low), clamp(sum.1 + high))
        })
    }
}

impl fmt::Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Self::Symbol(symbol) => return write!(f, "{symbol}"),
            Self::DivFloor(..) => "div",
            Self::Min(..) => "min",
            Self::Max(..) => "max",
            Self::Broadcast(_) => "broadcast",
        };
        write!(
            f,
            "{name}({})",
            self.operands()
                .map(Dim::to_string)
                .collect::<Vec<_>>()
                .join(", ")
        )
    }
}

impl fmt::Display for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (
            position,
            Term {
                factors,
                coefficient,
            },
        ) in self.terms.iter().enumerate()
        {
            let sign = match (position, *coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            };
            let magnitude = coefficient.unsigned_abs();
            let number = (magnitude != 1 || factors.is_empty()).then(|| magnitude.to_string());
            let parts: Vec<String> = number
                .into_iter()
                .chain(factors.iter().map(Factor::to_string))
                .collect();
            write!(f, "{sign}{}", parts.join("*"))?;
        }
        Ok(())
    }
}
