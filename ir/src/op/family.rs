//! The operators by family. This is for Tindra's own crates, and may change in any release.
//!
//! [`Op`](super::Op) is non-exhaustive, so the compiler cannot tell another crate that it lacks an
//! operator. The enums here are exhaustive views of it, whose variants mean what those of `Op` do.
//! A family has one file in each of three places, and each file matches the family's enum:
//!
//! | Directory | What the family's file holds |
//! |---|---|
//! | `ir/src/op` | Attributes, names, numbers of operands and type rules |
//! | `backends/interpreter/src/kernels` | Reference kernels |
//! | `onnx/src/export/operators` | The ONNX nodes to write, and the types that those take |

pub use super::control::Control;
pub use super::convolution::Convolution;
pub use super::elementwise::Elementwise;
pub use super::indexing::Indexing;
pub use super::linear::Linear;
pub use super::movement::Movement;
pub use super::normalization::Normalization;
pub use super::pooling::Pooling;
pub use super::quantization::Quantizing;
pub use super::reduction::Reduction;
pub use super::sampling::Sampling;
pub use super::selection::Selection;
pub use super::shaping::Shaping;

use super::properties::Schema;
use super::{
    Attention, CacheOp, Custom, FeatureOp, Forest, MapOp, OptionalOp, Probe, Random, Recurrent,
    Resize, SequenceOp, TextOp,
};
use crate::{Fact, Result};

/// An operator, by family. A family with only one variant of `Op` needs no enum of its own.
#[derive(Clone, Copy, Debug)]
pub enum Family<'a> {
    Attention(&'a Attention),
    Cache(CacheOp),
    Control(Control<'a>),
    Convolution(Convolution<'a>),
    Custom(&'a Custom),
    Elementwise(Elementwise),
    Feature(&'a FeatureOp),
    Forest(&'a Forest),
    Indexing(Indexing),
    Linear(Linear<'a>),
    Map(&'a MapOp),
    Movement(Movement<'a>),
    Normalization(Normalization<'a>),
    Optional(&'a OptionalOp),
    Pooling(Pooling<'a>),
    Probe(&'a Probe),
    Quantizing(Quantizing<'a>),
    Random(&'a Random),
    Recurrent(&'a Recurrent),
    Reduction(Reduction<'a>),
    Resize(&'a Resize),
    Sampling(Sampling<'a>),
    Selection(Selection),
    Sequence(SequenceOp),
    Shaping(Shaping<'a>),
    Text(&'a TextOp),
}

impl<'a> Family<'a> {
    pub(super) fn schema(self) -> Schema<'a> {
        match self {
            Self::Attention(_) => Attention::SCHEMA,
            Self::Cache(op) => op.schema(),
            Self::Control(op) => op.schema(),
            Self::Convolution(op) => op.schema(),
            Self::Custom(op) => op.schema(),
            Self::Elementwise(op) => op.schema(),
            Self::Feature(op) => op.schema(),
            Self::Forest(_) => Forest::SCHEMA,
            Self::Indexing(op) => op.schema(),
            Self::Linear(op) => op.schema(),
            Self::Map(op) => op.schema(),
            Self::Movement(op) => op.schema(),
            Self::Normalization(op) => op.schema(),
            Self::Optional(op) => op.schema(),
            Self::Pooling(op) => op.schema(),
            Self::Probe(_) => Probe::SCHEMA,
            Self::Quantizing(op) => op.schema(),
            Self::Random(_) => Random::SCHEMA,
            Self::Recurrent(op) => op.schema(),
            Self::Reduction(op) => op.schema(),
            Self::Resize(_) => Resize::SCHEMA,
            Self::Sampling(op) => op.schema(),
            Self::Selection(op) => op.schema(),
            Self::Sequence(op) => op.schema(),
            Self::Shaping(op) => op.schema(),
            Self::Text(op) => op.schema(),
        }
    }

    /// Applies the type rule, to operands that suit the schema.
    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        match self {
            Self::Attention(_) => Ok(vec![Attention::infer(operands)?]),
            Self::Cache(op) => op.infer(operands),
            Self::Control(op) => op.infer(operands),
            Self::Convolution(op) => op.infer(operands),
            Self::Custom(op) => op.operator().infer(op.attributes(), operands),
            Self::Elementwise(op) => op.infer(operands),
            Self::Feature(op) => Ok(vec![op.infer(operands[0])?]),
            Self::Forest(op) => Ok(vec![op.infer(operands)?]),
            Self::Indexing(op) => op.infer(operands),
            Self::Linear(op) => op.infer(operands),
            Self::Map(op) => op.infer(operands[0]),
            Self::Movement(op) => op.infer(operands),
            Self::Normalization(op) => op.infer(operands),
            Self::Optional(op) => Ok(vec![op.infer(operands)]),
            Self::Pooling(op) => op.infer(operands),
            Self::Probe(_) => Ok(Vec::new()),
            Self::Quantizing(op) => op.infer(operands),
            Self::Random(op) => Ok(vec![op.infer(operands)?]),
            Self::Recurrent(op) => op.infer(operands),
            Self::Reduction(op) => op.infer(operands),
            Self::Resize(op) => Ok(vec![op.infer(operands)?]),
            Self::Sampling(op) => op.infer(operands),
            Self::Selection(op) => op.infer(operands),
            Self::Sequence(op) => Ok(vec![op.infer(operands)?]),
            Self::Shaping(op) => op.infer(operands),
            Self::Text(op) => op.infer(operands),
        }
    }
}
