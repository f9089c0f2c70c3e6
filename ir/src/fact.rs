use std::sync::Arc;

use crate::{Bindings, DType, Dim, Tensor, TensorType, Type};

/// Integer tensors up to this long have their elements followed symbolically.
pub(crate) const MOST_TRACKED_ELEMENTS: usize = 64;

/// What is known about a value before it is computed: its type and, for some small tensors, its
/// elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Fact {
    ty: Type,
    content: Content,
}

#[derive(Clone, Debug, PartialEq)]
enum Content {
    Unknown,
    Symbolic(Arc<[Dim]>),
    Exact(Tensor),
}

impl Fact {
    /// A tensor whose elements are these expressions. They are dropped if the type could not hold
    /// them.
    pub(crate) fn with_elements(ty: TensorType, elements: Option<Vec<Dim>>) -> Self {
        let fits = |dim: &Dim| match ty.dtype() {
            DType::I32 => dim.fixed().is_none_or(|value| i32::try_from(value).is_ok()),
            DType::Bool => dim.is(0) || dim.is(1) || dim.is_unknown(),
            _ => true,
        };
        let has_length = |length: usize| {
            ty.shape()
                .is_some_and(|shape| shape.iter().product::<Dim>() == length.into())
        };
        let is_tracked = matches!(ty.dtype(), DType::I64 | DType::I32 | DType::Bool);
        let can_hold = |list: &[Dim]| {
            list.len() <= MOST_TRACKED_ELEMENTS && has_length(list.len()) && list.iter().all(fits)
        };
        let content = match elements {
            Some(list) if is_tracked && can_hold(&list) => Content::Symbolic(list.into()),
            _ => Content::Unknown,
        };
        Self {
            ty: ty.into(),
            content,
        }
    }

    /// The value's type.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// The type of the innermost elements.
    pub fn dtype(&self) -> DType {
        self.ty.dtype()
    }

    /// The shape, if this is a tensor of known rank.
    pub fn shape(&self) -> Option<&[Dim]> {
        self.ty.shape()
    }

    /// The rank, if this is a tensor and it is known.
    pub fn rank(&self) -> Option<usize> {
        self.shape().map(<[Dim]>::len)
    }

    /// The tensor itself, for a small constant.
    pub fn tensor(&self) -> Option<&Tensor> {
        match &self.content {
            Content::Exact(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The elements of a small `i64`, `i32` or `bool` tensor, in row-major order. Some may be
    /// [`Dim::UNKNOWN`].
    pub fn elements(&self) -> Option<Vec<Dim>> {
        match &self.content {
            Content::Symbolic(elements) => Some(elements.to_vec()),
            Content::Exact(tensor) if tensor.len() <= MOST_TRACKED_ELEMENTS => {
                Some(tensor.to_ints().ok()?.into_iter().map(Dim::from).collect())
            }
            _ => None,
        }
    }

    /// The elements of an `i64`, `i32` or `bool` tensor, if all are known and depend on no symbol.
    pub fn ints(&self) -> Option<Vec<i64>> {
        match &self.content {
            Content::Symbolic(elements) => elements.iter().map(Dim::fixed).collect(),
            Content::Exact(tensor) => tensor.to_ints().ok(),
            // An empty tensor has no elements that could be unknown.
            Content::Unknown => self.shape()?.iter().any(|dim| dim.is(0)).then(Vec::new),
        }
    }

    /// The number in a constant of one element, whatever its rank.
    pub fn scalar(&self) -> Option<f64> {
        let tensor = self.tensor()?;
        if tensor.len() != 1 {
            return None;
        }
        Some(tensor.to_floats().ok()?[0])
    }

    /// The sizes and the symbolic elements.
    pub(crate) fn dims(&self) -> impl Iterator<Item = &Dim> {
        let elements = match &self.content {
            Content::Symbolic(elements) => &elements[..],
            _ => &[],
        };
        self.shape().unwrap_or_default().iter().chain(elements)
    }

    /// The same fact with its sizes and elements evaluated. `None` if a size is undefined or
    /// negative.
    pub(crate) fn at(&self, sizes: &Bindings) -> Option<Self> {
        let set = |dim: &Dim| dim.substitute(&|symbol| sizes.get(symbol).map(Dim::from));
        let ty = self.ty.clone().map_dims(|_, dim| set(dim));
        let is_impossible = |dim: &Dim| dim.is_unknown() || dim.is_below(&0.into());
        if ty.shape().unwrap_or_default().iter().any(is_impossible) {
            return None;
        }
        let content = match &self.content {
            Content::Symbolic(elements) => Content::Symbolic(elements.iter().map(set).collect()),
            other => other.clone(),
        };
        Some(Self { ty, content })
    }

    pub(crate) fn map_dims(self, new: impl FnMut(usize, &Dim) -> Dim) -> Self {
        Self {
            ty: self.ty.map_dims(new),
            content: self.content,
        }
    }
}

impl From<Type> for Fact {
    fn from(ty: Type) -> Self {
        Self {
            ty,
            content: Content::Unknown,
        }
    }
}

impl From<TensorType> for Fact {
    fn from(ty: TensorType) -> Self {
        Type::from(ty).into()
    }
}

impl From<Tensor> for Fact {
    fn from(tensor: Tensor) -> Self {
        Self {
            ty: TensorType::from(&tensor).into(),
            content: Content::Exact(tensor),
        }
    }
}
