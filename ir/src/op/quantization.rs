//! Conversions between real and quantized tensors.

use super::checks::{expect_float, is_single, may_be_equal, required, same_dtype, tensor_type};
use super::properties::Schema;
use super::resolve_axis;
use crate::error::{Result, ensure};
use crate::{DType, Fact, TensorType};

/// How scales and zero points are spread over a quantized tensor.
///
/// A scale or zero point of one element serves the whole tensor. Otherwise, without blocks, it is a
/// vector with an element for each position along `axis`. With blocks it has the tensor's shape,
/// except that along `axis` each of its elements serves `block` positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quantization {
    /// The axis along which the parameters vary.
    pub axis: i64,
    /// The length of a block; 0 for none.
    pub block: usize,
    /// As [`Cast::saturate`](super::Cast::saturate), when quantizing to 8-bit floats. Integers
    /// always saturate.
    pub saturate: bool,
}

impl Quantization {
    /// Parameters for the whole tensor, or for each position along `axis`.
    pub fn along(axis: i64) -> Self {
        Self::blocked(axis, 0)
    }

    /// Parameters for each `block` positions along `axis`.
    pub fn blocked(axis: i64, block: usize) -> Self {
        Self {
            axis,
            block,
            saturate: true,
        }
    }
}

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Quantizing<'a> {
    Quantize(&'a Quantization),
    Dequantize(&'a Quantization),
    DynamicQuantize,
}

impl Quantizing<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Quantize(_) => Schema::new("Quantize", 3..=3),
            Self::Dequantize(_) => Schema::new("Dequantize", 3..=3),
            Self::DynamicQuantize => Schema::new("DynamicQuantize", 1..=1),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(match self {
            Self::Quantize(layout) => vec![quantize(layout, required(operands))?],
            Self::Dequantize(layout) => vec![dequantize(layout, required(operands))?],
            Self::DynamicQuantize => dynamic_quantize(required(operands))?,
        })
    }
}

/// Checks the shape of a scale or a zero point for `x`.
pub fn expect_parameter(
    what: &str,
    layout: &Quantization,
    x: &Fact,
    parameter: &Fact,
) -> Result<()> {
    if is_single(parameter) {
        return Ok(());
    }
    let (Some(x_shape), Some(actual)) = (x.shape(), parameter.shape()) else {
        return Ok(());
    };
    let axis = resolve_axis(layout.axis, x_shape.len())?;
    let wanted = if layout.block == 0 {
        vec![x_shape[axis].clone()]
    } else {
        let mut blocks = x_shape.to_vec();
        blocks[axis] = (&x_shape[axis] - 1).div_floor(&layout.block.into()) + 1;
        blocks
    };
    ensure!(
        may_be_equal(actual, &wanted),
        "{what} has shape {actual:?}, but {} needs {wanted:?} or one element",
        x.ty()
    );
    Ok(())
}

fn expect_parameters(layout: &Quantization, x: &Fact, scale: &Fact, zero: &Fact) -> Result<()> {
    let quantized = zero.dtype();
    let most_bits = if quantized.is_float() { 8 } else { 32 };
    ensure!(
        quantized.bits() <= most_bits && quantized != DType::Bool,
        "{quantized} is no quantized type"
    );
    expect_parameter("the scale", layout, x, scale)?;
    expect_parameter("the zero point", layout, x, zero)
}

fn quantize(layout: &Quantization, [x, scale, zero]: [&Fact; 3]) -> Result<Fact> {
    expect_float(same_dtype(&[x, scale])?)?;
    expect_parameters(layout, x, scale, zero)?;
    Ok(tensor_type(zero.dtype(), x.shape()).into())
}

fn dequantize(layout: &Quantization, [x, scale, zero]: [&Fact; 3]) -> Result<Fact> {
    same_dtype(&[x, zero])?;
    expect_parameters(layout, x, scale, zero)?;
    Ok(tensor_type(expect_float(scale.dtype())?, x.shape()).into())
}

fn dynamic_quantize([x]: [&Fact; 1]) -> Result<Vec<Fact>> {
    ensure!(x.dtype() == DType::F32, "needs f32, but got {}", x.dtype());
    let types = [
        tensor_type(DType::U8, x.shape()),
        TensorType::scalar(DType::F32),
        TensorType::scalar(DType::U8),
    ];
    Ok(types.map(Fact::from).into())
}
