//! Operators that make tensors from attributes and sizes.

use tindra_ir::{DType, Op, Tensor};

use super::{Operator, one};
use crate::error::{Result, invalid, unsupported};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one(
        "Constant",
        "sparse_value value value_float value_floats value_int value_ints value_string value_strings",
        constant,
    )
    .but("no strings"),
    one("ConstantOfShape", "value", constant_of_shape),
    one("EyeLike", "dtype k", eye_like),
    one("OneHot", "axis", one_hot),
    one("Range", "stash_type", |n| n.pass(Op::Range)),
    one("Trilu", "upper", trilu),
];

fn constant<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    if n.has("value_string") || n.has("value_strings") {
        return Err(unsupported!("string tensors"));
    }
    let listed = [
        n.float("value_float").map(Tensor::scalar),
        n.int("value_int").map(Tensor::scalar),
        n.floats("value_floats")
            .map(|values| Tensor::vector(values.to_vec())),
        n.ints("value_ints")
            .map(|values| Tensor::vector(values.to_vec())),
    ];
    let stored = [n.tensor("value")?, n.sparse_tensor("sparse_value")?];
    let mut values = stored
        .into_iter()
        .flatten()
        .chain(listed.into_iter().flatten().map(Into::into));
    match (values.next(), values.next()) {
        (Some(value), None) => Ok(n.constant(value)),
        _ => Err(invalid!("it needs exactly one value")),
    }
}

fn constant_of_shape<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let value = match n.tensor("value")? {
        Some(value) => n.constant(value.reshape(&[])?),
        None => n.number(DType::F32, 0.0),
    };
    Ok(value.apply(Op::Expand, &[n.input(0)]))
}

/// For each element of the last two axes, its column less its row.
fn diagonals(x: Term<'_>) -> Term<'_> {
    x.size(-1).range_from(0) - x.size(-2).range_from(0).unsqueeze(&[1])
}

fn eye_like<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.input(0);
    Ok(diagonals(x)
        .equals(n.int("k").unwrap_or(0))
        .cast(n.dtype("dtype")?.unwrap_or(x.dtype())))
}

fn trilu<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, k) = (
        n.input(0),
        n.optional(1)
            .map_or_else(|| n.number(DType::I64, 0.0), |k| k.reshape(&[])),
    );
    let is_outside = if n.flag("upper", true) {
        diagonals(x).less(k)
    } else {
        diagonals(x).greater(k)
    };
    Ok(n.number(x.dtype(), 0.0).when(is_outside, x))
}

fn one_hot<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let axis = n.axis(-1);
    let (indices, values) = (n.input(0).cast(DType::I64).unsqueeze(&[axis]), n.input(2));
    let depth = n.input(1).cast(DType::I64).reshape(list![]);
    let indices = (indices + depth).when(indices.less(0), indices);
    let is_hot = indices.equals(depth.range_from(0).aligned(indices, axis));
    Ok(values.gather(1, 0).when(is_hot, values.gather(0, 0)))
}
