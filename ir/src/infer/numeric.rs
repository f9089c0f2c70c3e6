//! Running totals, determinants, Fourier transforms and random numbers.

use super::{
    expect_float, expect_indices, expect_number, expect_single, like, of_rank, reshaping, unify,
};
use crate::error::{Result, ensure, invalid};
use crate::op::{Cumulate, CumulateOp, Random, resolve_axis};
use crate::{DType, Dim, Fact, TensorType};

fn axis_of(x: &Fact, axis: &Fact) -> Result<Option<usize>> {
    expect_indices("the axis", axis).and(expect_single("the axis", axis))?;
    x.rank()
        .zip(axis.ints())
        .map(|(rank, axis)| resolve_axis(axis[0], rank))
        .transpose()
}

pub fn cumulate(cumulate: &Cumulate, x: &Fact, axis: &Fact) -> Result<Fact> {
    if cumulate.op == CumulateOp::LogSumExp {
        expect_float(x.dtype())
    } else {
        expect_number(x.dtype())
    }?;
    axis_of(x, axis).and(Ok(like(x)))
}

pub fn det(x: &Fact) -> Result<Fact> {
    let dtype = expect_float(x.dtype())?;
    let Some(shape) = x.shape() else {
        return Ok(like(x));
    };
    let [batch @ .., rows, columns] = shape else {
        return Err(invalid!("{} holds no matrices", x.ty()));
    };
    unify("rows and columns", rows, columns)?;
    Ok(TensorType::new(dtype, batch).into())
}

pub fn dft(inverse: bool, onesided: bool, operands: &[&Fact]) -> Result<Fact> {
    let (x, axis) = (operands[0], axis_of(operands[0], operands[1])?);
    let dtype = expect_float(x.dtype())?;
    operands
        .get(2)
        .map(|length| expect_indices("the length", length).and(expect_single("the length", length)))
        .transpose()?;
    let (Some(mut shape), Some(axis)) = (x.shape().map(<[Dim]>::to_vec), axis) else {
        return Ok(of_rank(dtype, x.rank()));
    };
    let last = shape.len() - 1;
    let has_parts = axis < last
        && shape[last]
            .size()
            .is_none_or(|parts| parts == 1 || parts == 2);
    ensure!(
        has_parts,
        "the last axis of {} must hold a number's one or two parts, and cannot be transformed",
        x.ty()
    );
    let length = match operands.get(2) {
        Some(length) => length
            .elements()
            .map_or(Dim::UNKNOWN, |length| length[0].clone()),
        None if inverse && onesided => (&shape[axis] - 1) * 2,
        None => shape[axis].clone(),
    };
    ensure!(!length.is_below(&1.into()), "the length is {length}");
    shape[axis] = if onesided && !inverse {
        length.div_floor(&2.into()) + 1
    } else {
        length
    };
    shape[last] = if onesided && inverse { 1 } else { 2 }.into();
    Ok(TensorType::new(dtype, shape).into())
}

pub fn random(random: &Random, shape: &Fact) -> Result<Fact> {
    ensure!(
        matches!(random.dtype, DType::F32 | DType::F64),
        "cannot draw elements of type {}",
        random.dtype
    );
    reshaping::expand(&TensorType::scalar(random.dtype).into(), shape)
}
