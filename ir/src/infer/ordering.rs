//! The operators that compare elements to choose among them.

use super::{expect_indices, expect_number, expect_single, tensor_type};
use crate::error::{Result, ensure};
use crate::op::resolve_axis;
use crate::{DType, Dim, Fact, TensorType};

/// The shape of `x` with one size replaced.
fn resized(x: &Fact, axis: i64, new: impl FnOnce(&Dim) -> Result<Dim>) -> Result<Option<Vec<Dim>>> {
    let Some(mut shape) = x.shape().map(<[Dim]>::to_vec) else {
        return Ok(None);
    };
    let axis = resolve_axis(axis, shape.len())?;
    shape[axis] = new(&shape[axis])?;
    Ok(Some(shape))
}

pub fn arg_extreme(x: &Fact, axis: i64) -> Result<Fact> {
    expect_number(x.dtype())?;
    Ok(tensor_type(DType::I64, resized(x, axis, |_| Ok(1.into()))?).into())
}

pub fn top_k(x: &Fact, k: &Fact, axis: i64) -> Result<Vec<Fact>> {
    expect_number(x.dtype())
        .and(expect_indices("k", k))
        .and(expect_single("k", k))?;
    let k = k.elements().map_or(Dim::UNKNOWN, |k| k[0].clone());
    let shape = resized(x, axis, |size| {
        ensure!(
            !k.is_below(&0.into()) && !size.is_below(&k),
            "cannot take {k} of {size} elements"
        );
        Ok(k)
    })?;
    Ok([x.dtype(), DType::I64]
        .map(|dtype| tensor_type(dtype, shape.as_ref()).into())
        .into())
}

pub fn unique(x: &Fact, axis: i64) -> Result<Vec<Fact>> {
    let mut slices = Dim::UNKNOWN;
    let shape = resized(x, axis, |size| {
        Ok(std::mem::replace(&mut slices, size.clone()))
    })?;
    let lists =
        [Dim::UNKNOWN, slices, Dim::UNKNOWN].map(|length| TensorType::new(DType::I64, [length]));
    Ok(std::iter::once(tensor_type(x.dtype(), shape))
        .chain(lists)
        .map(Fact::from)
        .collect())
}

pub fn non_zero(x: &Fact) -> Fact {
    TensorType::new(
        DType::I64,
        [x.rank().map_or(Dim::UNKNOWN, Dim::from), Dim::UNKNOWN],
    )
    .into()
}
