//! What a parallel device's calls take and give.

use std::fmt;
use std::sync::Arc;

use tindra_ir::{DType, Tensor, TensorType};

use super::future::FutureDatum;
use super::queue::CallQueue;

/// A tensor with one component on each device of a [`ParallelDevice`](super::ParallelDevice). The
/// components have one element type, and may differ in shape.
///
/// It never changes, and may not have been computed yet. Clones are cheap; dropping the last frees
/// the components.
#[derive(Clone)]
pub struct ParallelTensor {
    pub(super) components: Arc<[(TensorType, FutureDatum)]>,
    pub(super) queue: Arc<CallQueue>,
}

impl ParallelTensor {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.components[0].0.dtype()
    }

    /// The type of each component. A size that depends on data is
    /// [unknown](tindra_ir::Dim::UNKNOWN).
    pub fn types(&self) -> impl ExactSizeIterator<Item = &TensorType> {
        self.components.iter().map(|(ty, _)| ty)
    }

    pub(super) fn future(&self, component: usize) -> FutureDatum {
        self.components[component].1.clone()
    }
}

impl fmt::Debug for ParallelTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types: Vec<_> = self.types().map(ToString::to_string).collect();
        write!(f, "ParallelTensor({})", types.join(", "))
    }
}

/// A tensor of either kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Operand {
    /// The same for every component.
    Plain(Tensor),
    /// A component for each.
    Parallel(ParallelTensor),
}

impl Operand {
    pub(super) fn ty(&self, component: usize) -> TensorType {
        match self {
            Self::Plain(tensor) => tensor.into(),
            Self::Parallel(tensor) => tensor.components[component].0.clone(),
        }
    }

    pub(super) fn future(&self, component: usize) -> FutureDatum {
        match self {
            Self::Plain(tensor) => FutureDatum::on_host(tensor.clone()),
            Self::Parallel(tensor) => tensor.future(component),
        }
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self::Plain(tensor)
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Self {
        Self::Plain(tensor.clone())
    }
}

impl From<ParallelTensor> for Operand {
    fn from(tensor: ParallelTensor) -> Self {
        Self::Parallel(tensor)
    }
}

impl From<&ParallelTensor> for Operand {
    fn from(tensor: &ParallelTensor) -> Self {
        Self::Parallel(tensor.clone())
    }
}
