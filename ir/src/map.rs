use crate::error::{Result, ensure};
use crate::{DType, Tensor, Type};

/// A map from integers or strings to single values, or a list of maps that have the same keys.
///
/// A classifier gives its probabilities as such a list: a map for each row, with a key for each
/// class.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Map {
    keys: Tensor,
    values: Tensor,
}

impl Map {
    /// `keys` is a vector of `i64` or of strings. `values` is `[keys]` for one map, and
    /// `[maps, keys]` for a list. Anything else is an error.
    pub fn new(keys: Tensor, values: Tensor) -> Result<Self> {
        let (key_type, value_type) = (keys.dtype(), values.dtype());
        ensure!(
            matches!(key_type, DType::I64 | DType::String),
            "a map's keys must be i64 or strings, not {key_type}"
        );
        ensure!(
            matches!((keys.shape(), values.shape()), ([a], [b] | [_, b]) if a == b),
            "the values {value_type}{:?} do not suit the keys {key_type}{:?}",
            values.shape(),
            keys.shape()
        );
        Ok(Self { keys, values })
    }

    /// The keys, in the order of the values' last axis.
    pub fn keys(&self) -> &Tensor {
        &self.keys
    }

    /// `[keys]` for one map, and `[maps, keys]` for a list.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// [`Type::Map`] or [`Type::Maps`].
    pub fn ty(&self) -> Type {
        let (key, value) = (self.keys.dtype(), self.values.dtype());
        match self.values.shape() {
            [_] => Type::Map(key, value),
            _ => Type::Maps(key, value),
        }
    }
}
