//! Operators on quantized tensors. Those that go from integers to integers become the float
//! operator between a `Dequantize` and a `Quantize`, which is the one form that backends need to
//! recognise.

use tindra_ir::op::Quantization;
use tindra_ir::{DType, Op};

use super::windows::{CONV_ATTRIBUTES, conv};
use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::import::{InputSlot, Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("ConvInteger", CONV_ATTRIBUTES, |n| {
        let [_x, w] = n.input_slots();
        let op = Op::ConvInteger(conv(n, w.required())?);
        Ok(n.apply(op, &with_zero_points(n)))
    }),
    one(
        "DequantizeLinear",
        "axis block_size output_dtype",
        dequantize_linear,
    ),
    many("DynamicQuantizeLinear", "", |n| {
        Ok(n.node(Op::DynamicQuantize, &n.inputs()))
    }),
    one("MatMulInteger", "", |n| {
        Ok(n.apply(Op::MatMulInteger, &with_zero_points(n)))
    }),
    one("QLinearConv", CONV_ATTRIBUTES, |n| {
        qlinear_conv(n, n.first_input())
    }),
    one("QLinearMatMul", "", qlinear_matmul),
    one(
        "QuantizeLinear",
        "axis block_size output_dtype precision saturate",
        quantize_linear,
    ),
];

/// The zero point of `x`, which is 0 if it is left out.
pub fn zero_point_or_zero<'a>(zero_point: Option<Term<'a>>, x: Term<'a>) -> Term<'a> {
    zero_point.unwrap_or_else(|| x.number(x.dtype(), 0.0))
}

/// The inputs of `MatMulInteger` or `ConvInteger`, with both zero points filled in.
fn with_zero_points<'a>(n: &Node<'_, 'a>) -> [Term<'a>; 4] {
    let ([a, b], [a_zero_point, b_zero_point]) = n.required_and_optional();
    let a_zero_point = zero_point_or_zero(a_zero_point, a);
    let b_zero_point = zero_point_or_zero(b_zero_point, b);
    [a, b, a_zero_point, b_zero_point]
}

fn quantization(n: &Node<'_, '_>) -> Quantization {
    let mut quantization = Quantization::blocked(n.axis(1), n.count("block_size").unwrap_or(0));
    quantization.saturate = n.flag("saturate", true);
    quantization
}

pub fn quantize_linear<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([x, y_scale], [y_zero_point]) = n.required_and_optional();
    let output_dtype = n.dtype("output_dtype")?;
    let y_zero_point =
        y_zero_point.unwrap_or_else(|| n.number(output_dtype.unwrap_or(DType::U8), 0.0));
    ensure!(
        output_dtype.is_none_or(|dtype| dtype == y_zero_point.dtype()),
        "output_dtype differs from the zero point's type"
    );
    // By default the division is done in the scale's type, if that is one to compute in.
    let is_arithmetic = y_scale.dtype().is_float() && y_scale.dtype().bits() >= 16;
    let default_precision = if is_arithmetic {
        y_scale.dtype()
    } else {
        DType::F32
    };
    let precision = n.dtype("precision")?.unwrap_or(default_precision);
    let x = x.cast(precision);
    let op = Op::Quantize(quantization(n));
    Ok(x.apply(op, &[y_scale.cast(precision), y_zero_point]))
}

pub fn dequantize_linear<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([x, mut x_scale], [x_zero_point]) = n.required_and_optional();
    let output_dtype = n.dtype("output_dtype")?.unwrap_or(x_scale.dtype());
    // The IR's operator computes in the scale's type.
    if output_dtype != x_scale.dtype() || output_dtype.bits() < 16 {
        x_scale = x_scale.cast(DType::F32);
    }
    let op = Op::Dequantize(quantization(n));
    let y = x.apply(op, &[x_scale, zero_point_or_zero(x_zero_point, x)]);
    Ok(y.cast(output_dtype))
}

/// The real values of a quantized input. A list of scales runs along `axis`.
pub fn dequantize([x, scale, zero_point]: [InputSlot<'_>; 3], axis: i64) -> Term<'_> {
    dequantize_by(x.required(), [scale, zero_point], axis)
}

/// As [`dequantize`], for a value that is not itself an input.
pub fn dequantize_by<'a>(
    x: Term<'a>,
    [scale, zero_point]: [InputSlot<'a>; 2],
    axis: i64,
) -> Term<'a> {
    let scale = scale.required().cast(DType::F32);
    let zero_point = zero_point_or_zero(zero_point.optional(), x);
    x.apply(
        Op::Dequantize(Quantization::along(axis)),
        &[scale, zero_point],
    )
}

/// The real values of an `i32` bias, if there is one. Its scale is the product of the input's and
/// the weights'.
pub fn dequantize_bias<'a>(
    bias: InputSlot<'a>,
    [input_scale, weight_scale]: [InputSlot<'a>; 2],
    axis: i64,
) -> Option<Term<'a>> {
    let mut bias = bias.optional()?;
    let scale = input_scale.required().reshape(list![]) * weight_scale.required();
    // One number may serve columns whose scales differ.
    if scale.rank() == Some(1) && bias.fixed_size(-1) != scale.fixed_size(0) {
        bias = bias.expand(list![scale.shape()]);
    }
    let zero_point = bias.number(DType::I32, 0.0);
    Some(bias.apply(
        Op::Dequantize(Quantization::along(axis)),
        &[scale, zero_point],
    ))
}

/// Quantizes a result. Without a zero point, it gets the type of the node's first input.
pub fn requantize<'a>(
    n: &Node<'_, 'a>,
    y: Term<'a>,
    [scale, zero_point]: [InputSlot<'a>; 2],
) -> Term<'a> {
    let scale = scale.required().cast(DType::F32);
    let zero_point = zero_point_or_zero(zero_point.optional(), n.first_input());
    y.apply(Op::Quantize(Quantization::along(1)), &[scale, zero_point])
}

/// `x` is the first input, with its channels first.
pub fn qlinear_conv<'a>(n: &Node<'_, 'a>, x: Term<'a>) -> Result<Term<'a>> {
    let [x_scale, x_zero_point, w, w_scale, w_zero_point] = n.input_slots_from(1);
    let [y_scale, y_zero_point, b] = n.input_slots_from(6);
    let input = dequantize_by(x, [x_scale, x_zero_point], 1);
    let weights = dequantize([w, w_scale, w_zero_point], 0);
    let bias = dequantize_bias(b, [x_scale, w_scale], 0);
    let y = input.apply_with_optional(Op::Conv(conv(n, w.required())?), &[weights], bias);
    Ok(requantize(n, y, [y_scale, y_zero_point]))
}

/// Scales here may have any shape that broadcasts, which `Dequantize` cannot express.
fn qlinear_matmul<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [
        a,
        a_scale,
        a_zero_point,
        b,
        b_scale,
        b_zero_point,
        y_scale,
        y_zero_point,
    ] = n.required_inputs();
    let sums = a.apply(Op::MatMulInteger, &[b, a_zero_point, b_zero_point]);
    let sums = sums.cast(DType::F32);

    // A list of scales for `a` has one for each row.
    let mut a_scale = a_scale.cast(DType::F32);
    if a_scale.rank() == Some(1) && a_scale.fixed_size(0) != Some(1) {
        a_scale = a_scale.unsqueeze(&[1]);
    }
    let y = sums * (a_scale * b_scale.cast(DType::F32));
    let quantize = Op::Quantize(Quantization::along(-2));
    Ok(y.apply(quantize, &[y_scale.cast(DType::F32), y_zero_point]))
}
