use std::fmt;

use smallvec::SmallVec;

use crate::error::{Result, invalid};
use crate::{Bindings, DType, Dim, Tensor};

/// A tensor's element type and, if its rank is known, its shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    dtype: DType,
    shape: Option<SmallVec<[Dim; 4]>>,
}

impl TensorType {
    /// A type of known rank.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        Self {
            dtype,
            shape: Some(shape.into_iter().map(Into::into).collect()),
        }
    }

    /// A type of rank 0.
    pub fn scalar(dtype: DType) -> Self {
        Self {
            dtype,
            shape: Some(SmallVec::new()),
        }
    }

    /// A type whose rank is not known until the graph runs.
    pub fn unranked(dtype: DType) -> Self {
        Self { dtype, shape: None }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis, if the rank is known.
    pub fn shape(&self) -> Option<&[Dim]> {
        self.shape.as_deref()
    }

    /// The shape, if it depends on no symbol.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape()?.iter().map(Dim::size).collect()
    }

    /// The bytes that the tensor takes at these sizes. The error names a size that is not known.
    pub fn bytes(&self, sizes: &Bindings) -> Result<usize> {
        let shape = self
            .shape()
            .ok_or_else(|| invalid!("the rank of {self} is not known"))?;
        let shape: SmallVec<[usize; 6]> = shape
            .iter()
            .map(|dim| sizes.size(dim))
            .collect::<Result<_>>()?;
        crate::tensor::byte_length(self.dtype, &shape)
    }
}

impl From<&Tensor> for TensorType {
    fn from(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape().iter().copied())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.shape {
            Some(shape) => write!(f, "{}{shape:?}", self.dtype),
            None => write!(f, "{}[..]", self.dtype),
        }
    }
}

/// The type of a [`Value`](crate::Value).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Type {
    /// A tensor.
    Tensor(TensorType),
    /// Any number of tensors with these elements.
    Sequence(DType),
    /// A tensor of any shape or a sequence, or else nothing.
    Optional(Box<Type>),
    /// A [map](crate::Map) with such keys and such values.
    Map(DType, DType),
    /// A list of such maps, which all have the same keys.
    Maps(DType, DType),
}

impl Type {
    /// The tensor type, or an error that says what this is instead.
    pub fn tensor(&self) -> Result<&TensorType> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => Err(invalid!("expected a tensor, but found {other}")),
        }
    }

    /// The type of the innermost elements, which in a map are the values.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype,
            Self::Sequence(dtype) | Self::Map(_, dtype) | Self::Maps(_, dtype) => *dtype,
            Self::Optional(inner) => inner.dtype(),
        }
    }

    /// The shape, if this is a tensor of known rank.
    pub fn shape(&self) -> Option<&[Dim]> {
        match self {
            Self::Tensor(tensor) => tensor.shape(),
            _ => None,
        }
    }

    /// The same type with each size replaced by `new(axis, size)`.
    #[must_use]
    pub fn map_dims(mut self, mut new: impl FnMut(usize, &Dim) -> Dim) -> Self {
        if let Self::Tensor(tensor) = &mut self
            && let Some(shape) = &mut tensor.shape
        {
            for (axis, dim) in shape.iter_mut().enumerate() {
                *dim = new(axis, dim);
            }
        }
        self
    }
}

impl From<TensorType> for Type {
    fn from(tensor: TensorType) -> Self {
        Self::Tensor(tensor)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => write!(f, "{tensor}"),
            Self::Sequence(dtype) => write!(f, "sequence<{dtype}>"),
            Self::Optional(inner) => write!(f, "optional<{inner}>"),
            Self::Map(key, value) => write!(f, "map<{key}, {value}>"),
            Self::Maps(key, value) => write!(f, "sequence<map<{key}, {value}>>"),
        }
    }
}
