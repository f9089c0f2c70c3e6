//! Symbolic integers. An expression is kept as a polynomial in canonical form, so that sizes which
//! are equal by algebra compare equal, and division, minimum, maximum and broadcast are opaque
//! factors within it.

mod advice;
mod bindings;
mod interval;
mod polynomial;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::{fmt, ops};

pub use bindings::Bindings;
use interval::Interval;
use polynomial::{Factor, Polynomial};

/// The largest size that a symbol may stand for. Simplification relies on it.
pub(crate) const LARGEST_SIZE: usize = if usize::BITS > 40 {
    (1u64 << 40) as usize
} else {
    usize::MAX
};

/// A size that is not known until the graph runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol(Origin);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Origin {
    /// The size of an input's axis, by name.
    Input(Arc<str>),
    /// A size that depends on a tensor's elements, numbered within its graph.
    Data(u32),
}

impl Symbol {
    /// A size that the graph's inputs give.
    pub fn named(name: &str) -> Self {
        Self(Origin::Input(name.into()))
    }

    pub(crate) fn from_data(number: u32) -> Self {
        Self(Origin::Data(number))
    }

    /// The name of a size that the inputs give; `None` for one that a node decides, as `NonZero`
    /// does.
    pub fn name(&self) -> Option<&str> {
        match &self.0 {
            Origin::Input(name) => Some(name),
            Origin::Data(_) => None,
        }
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match &self.0 {
            Origin::Input(name) if is_plain(name) => f.write_str(name),
            Origin::Input(name) => write!(f, "{name:?}"),
            Origin::Data(number) => write!(f, "?{number}"),
        }
    }
}

/// An integer that may depend on symbols: an axis's size, or an element of a shape tensor.
///
/// Arithmetic that overflows, or makes too long an expression, gives [`Dim::UNKNOWN`].
///
/// `==` and `<` compare expressions, for sorting and look-up; they say nothing of which size is
/// larger. For that, use [`Self::is_below`], [`Self::is_at_most`], [`Self::lesser`] and
/// [`Self::greater`].
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim(Repr);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Fixed(i64),
    Symbolic(Arc<Polynomial>),
    Unknown,
}

impl Dim {
    /// An integer about which nothing is known. In a graph's shapes, each becomes a symbol of its
    /// own.
    pub const UNKNOWN: Self = Self(Repr::Unknown);

    /// The size that the inputs call `name`.
    pub fn symbol(name: &str) -> Self {
        Symbol::named(name).into()
    }

    /// The value, if it depends on no symbol.
    pub fn fixed(&self) -> Option<i64> {
        match self.0 {
            Repr::Fixed(value) => Some(value),
            _ => None,
        }
    }

    /// The value, if it depends on no symbol and is not negative.
    pub fn size(&self) -> Option<usize> {
        self.fixed()?.try_into().ok()
    }

    /// Whether this is the fixed `value`.
    pub fn is(&self, value: i64) -> bool {
        self.fixed() == Some(value)
    }

    /// Whether this is [`Self::UNKNOWN`].
    pub fn is_unknown(&self) -> bool {
        self.0 == Repr::Unknown
    }

    /// The symbol, if the expression is nothing more.
    pub fn as_symbol(&self) -> Option<&Symbol> {
        match self.as_factor()? {
            Factor::Symbol(symbol) => Some(symbol),
            _ => None,
        }
    }

    fn as_factor(&self) -> Option<&Factor> {
        match &self.0 {
            Repr::Symbolic(polynomial) => polynomial.as_factor(),
            _ => None,
        }
    }

    /// Calls `visit` for each occurrence of a symbol.
    pub fn visit_symbols(&self, visit: &mut dyn FnMut(&Symbol)) {
        if let Repr::Symbolic(polynomial) = &self.0 {
            polynomial.visit_symbols(visit);
        }
    }

    /// Whether the shapes of the graph's inputs decide the value.
    pub fn follows_from_inputs(&self) -> bool {
        let mut follows = !self.is_unknown();
        self.visit_symbols(&mut |symbol| follows &= symbol.name().is_some());
        follows
    }

    /// Replaces each symbol for which `replacement` gives an expression.
    #[must_use]
    pub fn substitute(&self, replacement: &dyn Fn(&Symbol) -> Option<Self>) -> Self {
        match &self.0 {
            Repr::Symbolic(polynomial) => polynomial.substitute(replacement),
            _ => self.clone(),
        }
    }

    /// The least and the greatest value that this can have.
    fn bounds(&self) -> Interval {
        match &self.0 {
            Repr::Fixed(value) => Interval::point(*value),
            Repr::Symbolic(polynomial) => polynomial.bounds(),
            Repr::Unknown => Interval::ANY,
        }
    }

    /// Whether `self <= other` whatever the symbols are. False means "not shown".
    pub fn is_at_most(&self, other: &Self) -> bool {
        self.bounds().high <= other.bounds().low
            || (other - self).bounds().low >= 0
            || self.is_minimum_with(other)
    }

    /// Whether this is the minimum of `limit` and something else.
    fn is_minimum_with(&self, limit: &Self) -> bool {
        matches!(self.as_factor(), Some(Factor::Min(a, b)) if a == limit || b == limit)
    }

    /// Whether `self < other` whatever the symbols are. False means "not shown".
    pub fn is_below(&self, other: &Self) -> bool {
        self.bounds().high < other.bounds().low || (other - self).bounds().low > 0
    }

    /// The smaller of two.
    #[must_use]
    pub fn lesser(&self, other: &Self) -> Self {
        self.choose(other, Self::is_at_most, Factor::Min)
    }

    /// The larger of two.
    #[must_use]
    pub fn greater(&self, other: &Self) -> Self {
        self.choose(other, |a, b| b.is_at_most(a), Factor::Max)
    }

    /// Whichever of the two `wins` for all sizes, or else the `undecided` expression of both.
    fn choose(
        &self,
        other: &Self,
        wins: fn(&Self, &Self) -> bool,
        undecided: fn(Self, Self) -> Factor,
    ) -> Self {
        if self.is_unknown() || other.is_unknown() {
            Self::UNKNOWN
        } else if wins(self, other) {
            self.clone()
        } else if wins(other, self) {
            other.clone()
        } else {
            // The operands are sorted as expressions, so that their order makes no difference.
            undecided(self.min(other).clone(), self.max(other).clone()).into()
        }
    }

    /// Division that rounds toward negative infinity.
    #[must_use]
    pub fn div_floor(&self, divisor: &Self) -> Self {
        match (&self.0, &divisor.0) {
            (Repr::Unknown, _) | (_, Repr::Unknown | Repr::Fixed(0)) => Self::UNKNOWN,
            (Repr::Fixed(a), Repr::Fixed(b)) => {
                polynomial::div_floor(*a, *b).map_or(Self::UNKNOWN, Self::from)
            }
            _ => polynomial::divide(self, divisor).unwrap_or(Self::UNKNOWN),
        }
    }

    /// Division by a positive number that rounds up.
    #[must_use]
    pub fn div_ceil(&self, divisor: &Self) -> Self {
        (self + divisor - 1).div_floor(divisor)
    }

    /// The size that two axes broadcast to, or `None` if they never do. Where that depends on
    /// symbols, the result holds whenever they do, and whoever runs the graph still has to check.
    pub fn broadcast(&self, other: &Self) -> Option<Self> {
        Some(match (self.fixed(), other.fixed()) {
            (Some(1), _) => other.clone(),
            (_, Some(1)) => self.clone(),
            (Some(a), Some(b)) if a != b => return None,
            (Some(_), _) => self.clone(),
            (_, Some(_)) => other.clone(),
            _ if self.is_unknown() || other.is_unknown() => Self::UNKNOWN,
            _ if self == other || other.is_clamp_of(self) => self.clone(),
            _ if self.is_clamp_of(other) => other.clone(),
            _ => {
                let mut members = [self.broadcast_members(), other.broadcast_members()].concat();
                members.sort();
                members.dedup();
                Factor::Broadcast(members).into()
            }
        })
    }

    /// Whether this is `min(limit, size)` for a fixed limit above 1, as the length of the slice
    /// `[..size]` of a table is. That broadcasts against `size` only where the two are equal.
    fn is_clamp_of(&self, size: &Self) -> bool {
        let Some(Factor::Min(limit, inner)) = self.as_factor() else {
            return false;
        };
        inner == size && limit.fixed() > Some(1)
    }

    /// The sizes of which this is the broadcast, or else this alone.
    fn broadcast_members(&self) -> &[Self] {
        match self.as_factor() {
            Some(Factor::Broadcast(members)) => members,
            _ => std::slice::from_ref(self),
        }
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(Repr::Fixed(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).map_or(Self::UNKNOWN, Self::from)
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Factor::Symbol(symbol).into()
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident $fixed:ident $symbolic:expr;)*) => {$(
        impl<T: Into<Dim>> ops::$name<T> for &Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                let other: Dim = other.into();
                match (self.fixed(), other.fixed()) {
                    (Some(a), Some(b)) => a.$fixed(b).map(Dim::from),
                    _ => $symbolic(self, &other),
                }
                .unwrap_or(Dim::UNKNOWN)
            }
        }

        impl<T: Into<Dim>> ops::$name<T> for Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                ops::$name::$method(&self, other)
            }
        }
    )*};
}

arithmetic! {
    Add add checked_add polynomial::add;
    Sub sub checked_sub polynomial::subtract;
    Mul mul checked_mul polynomial::multiply;
}

impl<T: Into<Dim>> std::iter::Product<T> for Dim {
    fn product<I: Iterator<Item = T>>(factors: I) -> Self {
        // Numbers multiply without allocating, so they are gathered apart.
        let mut number = Self::from(1);
        let mut rest = Self::from(1);
        for factor in factors {
            let factor: Self = factor.into();
            if factor.fixed().is_some() {
                number = number * factor;
            } else {
                rest = rest * factor;
            }
        }
        rest * number
    }
}

impl<T: Into<Dim>> std::iter::Sum<T> for Dim {
    fn sum<I: Iterator<Item = T>>(terms: I) -> Self {
        terms.fold(0.into(), |sum, term| sum + term)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Fixed(value) => write!(f, "{value}"),
            Repr::Symbolic(polynomial) => write!(f, "{polynomial}"),
            Repr::Unknown => f.write_str("?"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
