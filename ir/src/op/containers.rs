//! The operators on sequences and optionals. A position counts from the back if negative.

use crate::{DType, Type};

/// An operator on sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SequenceOp {
    /// `(tensors...)`: a sequence of any number of tensors with these elements.
    Construct(DType),
    /// `(sequence, tensor, [position])`: with the tensor inserted there, or at the end.
    Insert,
    /// `(sequence, [position])`: without that tensor, or the last.
    Erase,
    /// `(sequence, position)`: that tensor.
    At,
    /// `(sequence)`: the number of tensors, as an `i64` scalar.
    Length,
    /// `(x, [lengths])`: `x` cut into parts of the listed lengths, or all of a scalar's length but
    /// for the last. Without `lengths`, into single slices that lose the axis.
    Split {
        /// The axis that is cut.
        axis: i64,
    },
    /// `(sequence)`: its tensors one after another.
    Concat {
        /// The axis of the result along which they are joined.
        axis: i64,
        /// Whether that axis is a new one.
        stack: bool,
    },
}

impl SequenceOp {
    /// The operator's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Construct(_) => "SequenceConstruct",
            Self::Insert => "SequenceInsert",
            Self::Erase => "SequenceErase",
            Self::At => "SequenceAt",
            Self::Length => "SequenceLength",
            Self::Split { .. } => "SplitToSequence",
            Self::Concat { .. } => "ConcatFromSequence",
        }
    }
}

/// An operator on optionals. Any other value counts as an optional that holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptionalOp {
    /// `()`: an optional that could hold this type, and holds nothing.
    Empty(Type),
    /// `(x)`: an optional that holds `x`.
    Wrap,
    /// `(optional)`: whether it holds anything, as a `bool` scalar.
    HasElement,
    /// `(optional)`: what it holds; an error if nothing.
    GetElement,
}

impl OptionalOp {
    /// The operator's name.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Empty(_) | Self::Wrap => "Optional",
            Self::HasElement => "OptionalHasElement",
            Self::GetElement => "OptionalGetElement",
        }
    }
}
