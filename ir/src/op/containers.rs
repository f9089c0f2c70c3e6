//! The operators on sequences and optionals. A position counts from the back if negative.

use super::checks::{expect_single_index, list_length, of_rank, required};
use super::properties::Schema;
use super::resolve_axis;
use crate::error::{Result, ensure, invalid};
use crate::{DType, Fact, TensorType, Type};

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

    pub(super) fn schema(self) -> Schema<'static> {
        let arity = match self {
            Self::Construct(_) => 0..=usize::MAX,
            Self::Insert => 2..=3,
            Self::At => 2..=2,
            Self::Erase | Self::Split { .. } => 1..=2,
            Self::Length | Self::Concat { .. } => 1..=1,
        };
        Schema::new(self.name(), arity).taking_any_value()
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Fact> {
        Ok(match self {
            Self::Construct(dtype) => {
                for tensor in operands {
                    expect_member(dtype, tensor)?;
                }
                Type::Sequence(dtype).into()
            }
            Self::Insert => {
                let [sequence, tensor] = required(operands);
                let dtype = member_dtype(sequence)?;
                expect_member(dtype, tensor)?;
                if let Some(position) = operands.get(2) {
                    expect_position(position)?;
                }
                Type::Sequence(dtype).into()
            }
            Self::Erase => {
                let [sequence] = required(operands);
                if let Some(position) = operands.get(1) {
                    expect_position(position)?;
                }
                Type::Sequence(member_dtype(sequence)?).into()
            }
            Self::At => {
                let [sequence, position] = required(operands);
                let dtype = member_dtype(sequence)?;
                expect_position(position)?;
                of_rank(dtype, None)
            }
            Self::Length => {
                let [sequence] = required(operands);
                member_dtype(sequence)?;
                TensorType::scalar(DType::I64).into()
            }
            Self::Concat { .. } => {
                let [sequence] = required(operands);
                of_rank(member_dtype(sequence)?, None)
            }
            Self::Split { axis } => {
                let [x] = required(operands);
                if let Some(rank) = x.rank() {
                    resolve_axis(axis, rank)?;
                }
                if let Some(lengths) = operands.get(1) {
                    list_length("the lengths", lengths)?;
                }
                Type::Sequence(x.ty().tensor()?.dtype()).into()
            }
        })
    }
}

/// The element type of a sequence's tensors.
fn member_dtype(sequence: &Fact) -> Result<DType> {
    match held(sequence.ty()) {
        Type::Sequence(dtype) => Ok(*dtype),
        other => Err(invalid!("expected a sequence, but found {other}")),
    }
}

fn expect_member(dtype: DType, x: &Fact) -> Result<()> {
    ensure!(
        x.ty().tensor()?.dtype() == dtype,
        "a sequence of {dtype} cannot hold {}",
        x.ty()
    );
    Ok(())
}

fn expect_position(position: &Fact) -> Result<()> {
    position.ty().tensor()?;
    expect_single_index("the position", position)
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

    pub(super) fn schema(&self) -> Schema<'static> {
        let arity = match self {
            Self::Empty(_) => 0..=0,
            Self::Wrap | Self::HasElement | Self::GetElement => 1..=1,
        };
        Schema::new(self.name(), arity).taking_any_value()
    }

    pub(super) fn infer(&self, operands: &[&Fact]) -> Fact {
        match self {
            Self::Empty(ty) => optional_of(ty).into(),
            Self::Wrap => optional_of(operands[0].ty()).into(),
            Self::GetElement => held(operands[0].ty()).clone().into(),
            Self::HasElement => {
                let is_certain = !matches!(operands[0].ty(), Type::Optional(_));
                let elements = is_certain.then(|| vec![1.into()]);
                Fact::with_elements(TensorType::scalar(DType::Bool), elements)
            }
        }
    }
}

/// The type that an optional holds, and any other as it is.
fn held(ty: &Type) -> &Type {
    if let Type::Optional(inner) = ty {
        inner
    } else {
        ty
    }
}

/// An optional says nothing of the shape that it holds.
pub fn optional_of(ty: &Type) -> Type {
    Type::Optional(Box::new(match held(ty) {
        Type::Tensor(tensor) => TensorType::unranked(tensor.dtype()).into(),
        other => other.clone(),
    }))
}
