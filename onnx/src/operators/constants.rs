//! Operators that make tensors from attributes and sizes.

use tindra_ir::{Constant, DType, Op, Tensor};

use super::{Operator, one};
use crate::error::{Result, invalid};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one(
        "Constant",
        "sparse_value value value_float value_floats value_int value_ints value_string \
         value_strings",
        constant,
    ),
    one("ConstantOfShape", "value", constant_of_shape),
    one("EyeLike", "dtype k", eye_like),
    one("OneHot", "axis", one_hot),
    one("Range", "stash_type", |n| n.pass(Op::Range)).ignoring("stash_type"),
    one("Trilu", "upper", trilu),
];

fn constant<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let mut values: Vec<Constant> = Vec::new();
    if let Some(value) = n.float("value_float") {
        values.push(Tensor::scalar(value).into());
    }
    if let Some(value) = n.int("value_int") {
        values.push(Tensor::scalar(value).into());
    }
    if let Some(list) = n.floats("value_floats") {
        values.push(Tensor::vector(list.to_vec()).into());
    }
    if let Some(list) = n.ints("value_ints") {
        values.push(Tensor::vector(list.to_vec()).into());
    }
    if let Some(text) = n.text("value_string") {
        values.push(Tensor::from_strings(&[], [text])?.into());
    }
    values.extend(n.strings("value_strings")?.map(Constant::from));
    values.extend(n.tensor("value")?);
    values.extend(n.sparse_tensor("sparse_value")?);
    match <[Constant; 1]>::try_from(values) {
        Ok([value]) => Ok(n.constant(value)),
        Err(_) => Err(invalid!("it needs exactly one value")),
    }
}

fn constant_of_shape<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let value = match n.tensor("value")? {
        Some(value) => n.constant(value.reshape(&[])?),
        None => n.number(DType::F32, 0.0),
    };
    let shape = n.first_input();
    Ok(value.apply(Op::Expand, &[shape]))
}

/// The columns of the last two axes, and for each row the column in which it meets diagonal `k`.
fn columns_and_diagonal<'a>(x: Term<'a>, k: Term<'a>) -> (Term<'a>, Term<'a>) {
    // A diagonal this far out misses any matrix, and adding a row to it cannot overflow.
    let k = k.min(1i64 << 61).max(-1i64 << 61);
    let rows = x.size(-2).range_from(0).unsqueeze(&[1]);
    (x.size(-1).range_from(0), rows + k)
}

fn eye_like<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.first_input();
    let k = n.number(DType::I64, n.int("k").unwrap_or(0) as f64);
    let (columns, diagonal) = columns_and_diagonal(x, k);
    let is_on_diagonal = columns.equals(diagonal);
    Ok(is_on_diagonal.cast(n.dtype("dtype")?.unwrap_or(x.dtype())))
}

pub fn trilu<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([x], [k]) = n.required_and_optional();
    let k = match k {
        Some(k) => k.reshape(&[]),
        None => n.number(DType::I64, 0.0),
    };
    let (columns, diagonal) = columns_and_diagonal(x, k);
    let is_outside = if n.flag("upper", true) {
        columns.less(diagonal)
    } else {
        columns.greater(diagonal)
    };
    Ok(n.number(x.dtype(), 0.0).when(is_outside, x))
}

fn one_hot<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [indices, depth, values] = n.required_inputs();
    let axis = n.axis(-1);
    let indices = indices.cast(DType::I64).unsqueeze(&[axis]);
    let depth = depth.cast(DType::I64).reshape(list![]);
    // Negative indices count from the end.
    let indices = (indices + depth).when(indices.less(0), indices);
    let is_hot = indices.equals(depth.range_from(0).aligned(indices, axis));
    let on_value = values.gather(1, 0);
    let off_value = values.gather(0, 0);
    Ok(on_value.when(is_hot, off_value))
}
