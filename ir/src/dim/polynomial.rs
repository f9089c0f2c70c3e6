//! The canonical form behind [`Dim`]: a sorted sum of terms, each a coefficient times sorted
//! factors.

use std::borrow::Cow;
use std::{fmt, sync::Arc};

use super::interval::Interval;
use super::{Dim, LARGEST_SIZE, Repr, Symbol};

/// The most factors in an expression, nested ones included. It bounds the time and the depth of all
/// recursion here.
const MAX_WEIGHT: usize = 64;

/// What the algebra cannot take apart: a symbol, or a function of other expressions.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Factor {
    Symbol(Symbol),
    DivFloor(Dim, Dim),
    Min(Dim, Dim),
    Max(Dim, Dim),
    Broadcast(Vec<Dim>),
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Monomial {
    factors: Vec<Factor>,
    coefficient: i64,
}

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Polynomial {
    terms: Vec<Monomial>,
    /// The number of factors, nested ones included.
    weight: usize,
}

impl Monomial {
    fn new(factors: Vec<Factor>, coefficient: i64) -> Self {
        Self {
            factors,
            coefficient,
        }
    }

    fn is_constant(&self) -> bool {
        self.factors.is_empty()
    }

    /// This term divided by these factors, if it has them all.
    fn without(&self, removed: &[Factor]) -> Option<Self> {
        let mut factors = self.factors.clone();
        for factor in removed {
            let position = factors.iter().position(|own| own == factor)?;
            factors.remove(position);
        }
        Some(Self::new(factors, self.coefficient))
    }
}

pub fn div_floor(a: i64, b: i64) -> Option<i64> {
    let quotient = a.checked_div(b)?;
    Some(quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

fn terms(dim: &Dim) -> Option<Cow<'_, [Monomial]>> {
    match &dim.0 {
        Repr::Fixed(value) => Some(vec![Monomial::new(Vec::new(), *value)].into()),
        Repr::Symbolic(polynomial) => Some(polynomial.terms.as_slice().into()),
        Repr::Unknown => None,
    }
}

/// The sum of these terms; `None` if a coefficient overflows or the expression is too long.
fn canonical(mut unsorted: Vec<Monomial>) -> Option<Dim> {
    // The constant term goes last, as people write it.
    unsorted.sort_by(|a, b| (a.is_constant(), &a.factors).cmp(&(b.is_constant(), &b.factors)));
    // Like terms are now neighbours, and can be added up.
    let mut terms: Vec<Monomial> = Vec::with_capacity(unsorted.len());
    for term in unsorted {
        match terms.last_mut() {
            Some(last) if last.factors == term.factors => {
                last.coefficient = last.coefficient.checked_add(term.coefficient)?;
            }
            _ => terms.push(term),
        }
    }
    terms.retain(|term| term.coefficient != 0);

    let factors = terms.iter().flat_map(|term| &term.factors);
    let weight: usize = factors.map(Factor::weight).sum();
    if weight == 0 {
        let constant = terms.first().map_or(0, |term| term.coefficient);
        return Some(constant.into());
    }
    if weight > MAX_WEIGHT {
        return None;
    }
    Some(Dim(Repr::Symbolic(Arc::new(Polynomial { terms, weight }))))
}

/// The other operand, if one is the operation's identity. Most sums and products over a shape start
/// that way.
fn other_than_identity(identity: i64, a: &Dim, b: &Dim) -> Option<Dim> {
    if a.is(identity) {
        Some(b.clone())
    } else {
        b.is(identity).then(|| a.clone())
    }
}

pub fn add(a: &Dim, b: &Dim) -> Option<Dim> {
    if let Some(other) = other_than_identity(0, a, b) {
        return Some(other);
    }
    canonical([terms(a)?, terms(b)?].concat())
}

pub fn subtract(a: &Dim, b: &Dim) -> Option<Dim> {
    add(a, &negate(b)?)
}

fn negate(dim: &Dim) -> Option<Dim> {
    multiply(dim, &Dim::from(-1))
}

pub fn multiply(a: &Dim, b: &Dim) -> Option<Dim> {
    if let Some(other) = other_than_identity(1, a, b) {
        return Some(other);
    }
    let left = terms(a)?;
    let right = terms(b)?;
    let mut products = Vec::with_capacity(left.len() * right.len());
    for x in left.iter() {
        for y in right.iter() {
            let mut factors = [x.factors.as_slice(), &y.factors].concat();
            factors.sort();
            let coefficient = x.coefficient.checked_mul(y.coefficient)?;
            products.push(Monomial::new(factors, coefficient));
        }
    }
    canonical(products)
}

/// Floor division, where at least one side is symbolic and a fixed divisor is not zero.
pub fn divide(dividend: &Dim, divisor: &Dim) -> Option<Dim> {
    match divisor.fixed() {
        Some(fixed @ 1..) => divide_by_number(dividend, fixed),
        Some(fixed) => divide_by_number(&negate(dividend)?, fixed.checked_neg()?),
        None => divide_by_expression(dividend, divisor),
    }
}

/// Writes the dividend as `whole * divisor + rest`, so that only `rest` stays under the division.
fn divide_by_number(dividend: &Dim, divisor: i64) -> Option<Dim> {
    let mut whole = Vec::new();
    let mut rest = Vec::new();
    for mut term in terms(dividend)?.into_owned() {
        if term.is_constant() || term.coefficient % divisor == 0 {
            let quotient = term.coefficient.div_euclid(divisor);
            whole.push(Monomial::new(term.factors.clone(), quotient));
            term.coefficient = term.coefficient.rem_euclid(divisor);
        }
        rest.push(term);
    }
    let whole = canonical(whole)?;
    let rest = canonical(rest)?;
    if rest.fixed().is_some() {
        // It is a remainder, so its quotient is 0.
        return Some(whole);
    }

    // (a / b + c) / d is (a + b * c) / (b * d), which keeps a chain of strided convolutions flat.
    let offset = match terms(&rest)?.last() {
        Some(term) if term.is_constant() => term.coefficient,
        _ => 0,
    };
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
    let dividend_terms = terms(dividend)?;
    let divisor_terms = terms(divisor)?;

    // Guess the quotient by dividing by the divisor's first term alone.
    let leading = &divisor_terms[0];
    let cancelled: Vec<Monomial> = dividend_terms
        .iter()
        .filter_map(|term| term.without(&leading.factors))
        .collect();
    let cancels_everywhere = divisor_terms.len() == 1 && cancelled.len() == dividend_terms.len();
    let guess = canonical(cancelled)?.div_floor(&leading.coefficient.into());

    if cancels_everywhere || multiply(&guess, divisor).as_ref() == Some(dividend) {
        return Some(guess);
    }
    Some(Factor::DivFloor(dividend.clone(), divisor.clone()).into())
}

impl From<Factor> for Dim {
    fn from(factor: Factor) -> Self {
        canonical(vec![Monomial::new(vec![factor], 1)]).unwrap_or(Self::UNKNOWN)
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
        let weight = |dim: &Dim| match &dim.0 {
            Repr::Symbolic(polynomial) => polynomial.weight,
            _ => 0,
        };
        1 + self.operands().map(weight).sum::<usize>()
    }

    fn bounds(&self) -> Interval {
        match self {
            Self::Symbol(_) | Self::Broadcast(_) => Interval {
                low: 0,
                high: LARGEST_SIZE as i128,
            },
            Self::Min(a, b) => a.bounds().min(b.bounds()),
            Self::Max(a, b) => a.bounds().max(b.bounds()),
            Self::DivFloor(dividend, divisor) => {
                let dividend = dividend.bounds();
                if let Some(divisor) = divisor.fixed() {
                    dividend.div_floor(divisor)
                } else if dividend.low >= 0 && divisor.bounds().low >= 0 {
                    Interval { low: 0, ..dividend }
                } else {
                    Interval::ANY
                }
            }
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
                let mut size = 1;
                for member in members {
                    let member = value(member)?;
                    if size == 1 {
                        size = member;
                    } else if member != 1 && member != size {
                        return None;
                    }
                }
                Some(size)
            }
        }
    }
}

/// The value of an expression; `None` if a symbol has no size, or if the arithmetic fails.
pub fn evaluate(dim: &Dim, size_of: &dyn Fn(&Symbol) -> Option<usize>) -> Option<i64> {
    let Repr::Symbolic(polynomial) = &dim.0 else {
        return dim.fixed();
    };
    let mut sum = 0i64;
    for term in &polynomial.terms {
        let mut product = term.coefficient;
        for factor in &term.factors {
            product = product.checked_mul(factor.evaluate(size_of)?)?;
        }
        sum = sum.checked_add(product)?;
    }
    Some(sum)
}

impl Polynomial {
    /// The factor, if the polynomial is nothing more.
    pub fn as_factor(&self) -> Option<&Factor> {
        match self.terms.as_slice() {
            [term] if term.coefficient == 1 && term.factors.len() == 1 => term.factors.first(),
            _ => None,
        }
    }

    pub fn visit_symbols(&self, visit: &mut dyn FnMut(&Symbol)) {
        for factor in self.terms.iter().flat_map(|term| &term.factors) {
            if let Factor::Symbol(symbol) = factor {
                visit(symbol);
            }
            for operand in factor.operands() {
                operand.visit_symbols(visit);
            }
        }
    }

    pub fn substitute(&self, replacement: &dyn Fn(&Symbol) -> Option<Dim>) -> Dim {
        let product = |term: &Monomial| {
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

    pub fn bounds(&self) -> Interval {
        let mut sum = Interval::point(0);
        for term in &self.terms {
            let mut product = Interval::point(term.coefficient);
            for factor in &term.factors {
                product = product * factor.bounds();
            }
            sum = sum + product;
        }
        sum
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
        let operands: Vec<String> = self.operands().map(Dim::to_string).collect();
        write!(f, "{name}({})", operands.join(", "))
    }
}

impl fmt::Display for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, term) in self.terms.iter().enumerate() {
            let sign = match (position, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            };
            let magnitude = term.coefficient.unsigned_abs();
            let mut parts = Vec::new();
            if magnitude != 1 || term.is_constant() {
                parts.push(magnitude.to_string());
            }
            parts.extend(term.factors.iter().map(Factor::to_string));
            write!(f, "{sign}{}", parts.join("*"))?;
        }
        Ok(())
    }
}
