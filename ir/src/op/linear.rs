//! Linear algebra: matrix products, determinants and Fourier transforms.

use super::checks::{
    axis_of, broadcast, expect_broadcasts_to, expect_bytes, expect_float, expect_number,
    expect_single_index, like, of_rank, required, same_dtype, single_element, tensor_type, unify,
};
use super::properties::Schema;
use crate::error::{Result, ensure, invalid};
use crate::{DType, Dim, Fact, TensorType};

/// A matrix product. Transposing here, not before, lets a backend pack weights from their file as
/// they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MatMul {
    /// Whether the last two axes of `b`, which must have them, are swapped first.
    pub transpose_b: bool,
    /// A hint that `a` may be rounded to 8 bits, with a scale for each block of at most 32
    /// elements, if `b` is a constant that is quantized in blocks.
    pub allows_int8: bool,
}

impl MatMul {
    /// The product with the transpose of `b`.
    pub fn transposed_b() -> Self {
        Self {
            transpose_b: true,
            ..Self::default()
        }
    }
}

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Linear<'a> {
    MatMul(&'a MatMul),
    MatMulInteger,
    Det,
    Dft { inverse: bool, onesided: bool },
}

impl Linear<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::MatMul(_) => Schema::new("MatMul", 2..=2),
            Self::MatMulInteger => Schema::new("MatMulInteger", 4..=4),
            Self::Det => Schema::new("Det", 1..=1),
            Self::Dft { .. } => Schema::new("DFT", 2..=3),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(vec![match self {
            Self::MatMul(attributes) => matmul(attributes, required(operands))?,
            Self::MatMulInteger => matmul_integer(required(operands))?,
            Self::Det => det(required(operands))?,
            Self::Dft { inverse, onesided } => dft(inverse, onesided, operands)?,
        }])
    }
}

/// The shape of `a @ b`, if both ranks are known. A vector adds no axis to it.
fn product_shape(a: &Fact, b: &Fact, transpose_b: bool) -> Result<Option<Vec<Dim>>> {
    let (Some(left), Some(right)) = (a.shape(), b.shape()) else {
        return Ok(None);
    };
    let refuse = || {
        invalid!(
            "cannot multiply {left:?} by {}{right:?}",
            if transpose_b { "transposed " } else { "" }
        )
    };
    let (a_batch, rows, a_depth) = match left {
        [] => return Err(refuse()),
        [depth] => (&[][..], None, depth),
        [batch @ .., rows, depth] => (batch, Some(rows), depth),
    };
    let (b_batch, b_depth, columns) = match right {
        [batch @ .., columns, depth] if transpose_b => (batch, depth, Some(columns)),
        [batch @ .., depth, columns] => (batch, depth, Some(columns)),
        [depth] if !transpose_b => (&[][..], depth, None),
        _ => return Err(refuse()),
    };
    unify("depths", a_depth, b_depth).map_err(|_| refuse())?;
    let mut shape = broadcast(a_batch, b_batch).map_err(|_| refuse())?;
    shape.extend(rows.into_iter().chain(columns).cloned());
    Ok(Some(shape))
}

fn matmul(matmul: &MatMul, [a, b]: [&Fact; 2]) -> Result<Fact> {
    let dtype = expect_number(same_dtype(&[a, b])?)?;
    let shape = product_shape(a, b, matmul.transpose_b)?;
    Ok(tensor_type(dtype, shape).into())
}

fn matmul_integer([a, b, a_zero, b_zero]: [&Fact; 4]) -> Result<Fact> {
    expect_bytes(a, a_zero)?;
    if let Some(mut shape) = a.shape() {
        // A vector has one zero point for each row, so it is aligned with the last axis but one.
        if a_zero.rank() == Some(1) && shape.len() >= 2 {
            shape = &shape[..shape.len() - 1];
        }
        expect_broadcasts_to("a zero point", a_zero, shape)?;
    }
    expect_bytes(b, b_zero)?;
    if let Some(shape) = b.shape() {
        expect_broadcasts_to("a zero point", b_zero, shape)?;
    }
    Ok(tensor_type(DType::I32, product_shape(a, b, false)?).into())
}

fn det([x]: [&Fact; 1]) -> Result<Fact> {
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

fn dft(inverse: bool, onesided: bool, operands: &[&Fact]) -> Result<Fact> {
    let [x, axis] = required(operands);
    let length = operands.get(2);
    let axis = axis_of(x, axis)?;
    let dtype = expect_float(x.dtype())?;
    if let Some(length) = length {
        expect_single_index("the length", length)?;
    }
    let (Some(shape), Some(axis)) = (x.shape(), axis) else {
        return Ok(of_rank(dtype, x.rank()));
    };
    let last = shape.len() - 1;
    ensure!(
        axis < last && matches!(shape[last].size(), None | Some(1 | 2)),
        "the last axis of {} must hold a number's one or two parts, and cannot be transformed",
        x.ty()
    );
    let length = match length {
        Some(length) => single_element(length),
        None if inverse && onesided => (&shape[axis] - 1) * 2,
        None => shape[axis].clone(),
    };
    ensure!(!length.is_below(&1.into()), "the length is {length}");

    let mut shape = shape.to_vec();
    shape[axis] = if onesided && !inverse {
        length.div_floor(&2.into()) + 1
    } else {
        length
    };
    let is_real = onesided && inverse;
    shape[last] = Dim::from(if is_real { 1 } else { 2 });
    Ok(TensorType::new(dtype, shape).into())
}
