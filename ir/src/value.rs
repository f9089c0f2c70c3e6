use std::sync::Arc;

use crate::error::{Result, invalid};
use crate::{DType, Map, Tensor};

/// What flows along an edge of a running graph. Clones are cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    /// A tensor.
    Tensor(Tensor),
    /// Tensors of one element type, whose shapes may differ.
    Sequence(DType, Arc<Vec<Tensor>>),
    /// An optional that holds nothing. One that holds something is just that value.
    None,
    /// A map, or a list of maps.
    Map(Arc<Map>),
}

impl Value {
    /// The tensor, or an error that says what this is instead.
    pub fn tensor(&self) -> Result<&Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => Err(invalid!("expected a tensor, but found {}", other.kind())),
        }
    }

    /// As [`Self::tensor`], by value.
    pub fn into_tensor(self) -> Result<Tensor> {
        self.tensor().cloned()
    }

    /// The tensors of a sequence, or an error that says what this is instead.
    pub fn sequence(&self) -> Result<&[Tensor]> {
        match self {
            Self::Sequence(_, tensors) => Ok(tensors),
            other => Err(invalid!("expected a sequence, but found {}", other.kind())),
        }
    }

    /// The map or the list of maps, or an error that says what this is instead.
    pub fn map(&self) -> Result<&Map> {
        match self {
            Self::Map(map) => Ok(map),
            other => Err(invalid!("expected a map, but found {}", other.kind())),
        }
    }

    /// The tensors that it is made of.
    #[doc(hidden)]
    pub fn parts(&self) -> impl Iterator<Item = &Tensor> {
        let (first, rest) = match self {
            Self::Tensor(tensor) => (Some(tensor), &[][..]),
            Self::Sequence(_, tensors) => (None, &tensors[..]),
            Self::Map(map) => (Some(map.keys()), std::slice::from_ref(map.values())),
            Self::None => (None, &[][..]),
        };
        first.into_iter().chain(rest)
    }

    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Tensor(_) => "a tensor",
            Self::Sequence(..) => "a sequence",
            Self::None => "an empty optional",
            Self::Map(_) => "a map",
        }
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<Map> for Value {
    fn from(map: Map) -> Self {
        Self::Map(Arc::new(map))
    }
}
