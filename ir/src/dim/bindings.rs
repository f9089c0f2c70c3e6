use std::fmt;

use super::{Dim, LARGEST_SIZE, Symbol, polynomial};
use crate::error::{Error, Result, invalid};

/// The sizes that symbols have in one request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bindings {
    /// Sorted by symbol.
    sizes: Vec<(Symbol, usize)>,
}

impl Bindings {
    /// No symbol has a size yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives `symbol` a size of at most 2^40, in place of any that it had. A larger size is an
    /// error.
    pub fn set(&mut self, symbol: &Symbol, size: usize) -> Result<()> {
        if size > LARGEST_SIZE {
            return Err(Error::TooLarge(format!(
                "{symbol} = {size} exceeds the largest size, {LARGEST_SIZE}"
            )));
        }
        match self.position(symbol) {
            Ok(found) => self.sizes[found].1 = size,
            Err(gap) => self.sizes.insert(gap, (symbol.clone(), size)),
        }
        Ok(())
    }

    /// The size of `symbol`, if it has one.
    pub fn get(&self, symbol: &Symbol) -> Option<usize> {
        self.position(symbol).ok().map(|found| self.sizes[found].1)
    }

    fn position(&self, symbol: &Symbol) -> Result<usize, usize> {
        self.sizes.binary_search_by(|(other, _)| other.cmp(symbol))
    }

    /// Forgets every size and keeps the memory.
    pub fn clear(&mut self) {
        self.sizes.clear();
    }

    /// Each symbol with its size.
    pub fn iter(&self) -> impl Iterator<Item = (&Symbol, usize)> {
        self.sizes.iter().map(|(symbol, size)| (symbol, *size))
    }

    /// The value of an expression. The error names a symbol that has no size.
    pub fn evaluate(&self, dim: &Dim) -> Result<i64> {
        self.value(dim).ok_or_else(|| self.why_undefined(dim))
    }

    /// As [`Self::evaluate`], without the cost of explaining a failure.
    #[doc(hidden)]
    pub fn value(&self, dim: &Dim) -> Option<i64> {
        polynomial::evaluate(dim, &|symbol| self.get(symbol))
    }

    fn why_undefined(&self, dim: &Dim) -> Error {
        let mut first_unbound = None;
        dim.visit_symbols(&mut |symbol| {
            if first_unbound.is_none() && self.get(symbol).is_none() {
                first_unbound = Some(symbol.clone());
            }
        });
        match first_unbound {
            Some(symbol) => invalid!("the size of {symbol} is not known"),
            None => invalid!("the size {dim} is undefined where {self}"),
        }
    }

    /// The value of an expression, as a size. Fails if it is negative, or as [`Self::evaluate`]
    /// does.
    pub fn size(&self, dim: &Dim) -> Result<usize> {
        let value = self.evaluate(dim)?;
        value
            .try_into()
            .map_err(|_| invalid!("the size {dim} is {value} where {self}"))
    }
}

impl fmt::Display for Bindings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<String> = self
            .iter()
            .map(|(symbol, size)| format!("{symbol} = {size}"))
            .collect();
        f.write_str(&parts.join(", "))
    }
}
