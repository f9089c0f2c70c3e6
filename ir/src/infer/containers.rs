use super::{expect_indices, expect_single, of_rank};
use crate::error::{Result, ensure, invalid};
use crate::op::{OptionalOp, SequenceOp, resolve_axis};
use crate::{DType, Fact, TensorType, Type};

/// The type that an optional holds, and any other as it is.
fn held(ty: &Type) -> &Type {
    if let Type::Optional(inner) = ty {
        inner
    } else {
        ty
    }
}

pub fn sequence(op: SequenceOp, operands: &[&Fact]) -> Result<Fact> {
    let elements = || match held(operands[0].ty()) {
        Type::Sequence(dtype) => Ok(*dtype),
        other => Err(invalid!("expected a sequence, but found {other}")),
    };
    let expect_member = |dtype: DType, x: &Fact| {
        ensure!(
            x.ty().tensor()?.dtype() == dtype,
            "a sequence of {dtype} cannot hold {}",
            x.ty()
        );
        Ok(())
    };
    let expect_position = |index: usize| {
        let Some(position) = operands.get(index) else {
            return Ok(());
        };
        position
            .ty()
            .tensor()
            .and(expect_indices("the position", position))
            .and(expect_single("the position", position))
    };
    let dtype = match op {
        SequenceOp::Construct(dtype) => operands
            .iter()
            .try_for_each(|x| expect_member(dtype, x))
            .and(Ok(dtype))?,
        SequenceOp::Insert => expect_member(elements()?, operands[1])
            .and(expect_position(2))
            .and(elements())?,
        SequenceOp::Erase => expect_position(1).and(elements())?,
        SequenceOp::At => return expect_position(1).and(Ok(of_rank(elements()?, None))),
        SequenceOp::Length => return elements().and(Ok(TensorType::scalar(DType::I64).into())),
        SequenceOp::Concat { .. } => return Ok(of_rank(elements()?, None)),
        SequenceOp::Split { axis } => {
            operands[0]
                .rank()
                .map(|rank| resolve_axis(axis, rank))
                .transpose()?;
            operands
                .get(1)
                .map(|lengths| super::list_length("the lengths", lengths))
                .transpose()?;
            operands[0].ty().tensor()?.dtype()
        }
    };
    Ok(Type::Sequence(dtype).into())
}

/// An optional says nothing of the shape that it holds.
pub fn optional_of(ty: &Type) -> Type {
    Type::Optional(Box::new(match held(ty) {
        Type::Tensor(tensor) => TensorType::unranked(tensor.dtype()).into(),
        other => other.clone(),
    }))
}

pub fn optional(op: &OptionalOp, operands: &[&Fact]) -> Fact {
    match op {
        OptionalOp::Empty(ty) => optional_of(ty).into(),
        OptionalOp::Wrap => optional_of(operands[0].ty()).into(),
        OptionalOp::GetElement => held(operands[0].ty()).clone().into(),
        OptionalOp::HasElement => {
            let is_certain = !matches!(operands[0].ty(), Type::Optional(_));
            Fact::with_elements(
                TensorType::scalar(DType::Bool),
                is_certain.then(|| vec![1.into()]),
            )
        }
    }
}
