//! Operators on quantized tensors. Those that go from integers to integers become the float
//! operator between a `Dequantize` and a `Quantize`, which is the one form that backends need to
//! recognise.

use tindra_ir::op::Quantization;
use tindra_ir::{DType, Op};

use super::windows::{CONV_ATTRIBUTES, conv};
use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("ConvInteger", CONV_ATTRIBUTES, |n| {
        Ok(n.apply(Op::ConvInteger(conv(n, n.input(1))?), &with_zero_points(n)))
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
    one("QLinearConv", CONV_ATTRIBUTES, qlinear_conv),
    one("QLinearMatMul", "", qlinear_matmul),
    one(
        "QuantizeLinear",
        "axis block_size output_dtype precision saturate",
        quantize_linear,
    ),
];

pub fn zero_point<'a>(n: &Node<'_, 'a>, index: usize, dtype: DType) -> Term<'a> {
    n.optional(index).unwrap_or_else(|| n.number(dtype, 0.0))
}

fn with_zero_points<'a>(n: &Node<'_, 'a>) -> [Term<'a>; 4] {
    let (a, b) = (n.input(0), n.input(1));
    [
        a,
        b,
        zero_point(n, 2, a.dtype()),
        zero_point(n, 3, b.dtype()),
    ]
}

fn quantization(n: &Node<'_, '_>) -> Quantization {
    let mut quantization = Quantization::blocked(n.axis(1), n.count("block_size").unwrap_or(0));
    quantization.saturate = n.flag("saturate", true);
    quantization
}

pub fn quantize_linear<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, scale, wanted) = (n.input(0), n.input(1), n.dtype("output_dtype")?);
    let zero = zero_point(n, 2, wanted.unwrap_or(DType::U8));
    ensure!(
        wanted.is_none_or(|wanted| wanted == zero.dtype()),
        "output_dtype differs from the zero point's type"
    );
    let is_arithmetic = scale.dtype().is_float() && scale.dtype().bits() >= 16;
    let precision = n.dtype("precision")?.unwrap_or(if is_arithmetic {
        scale.dtype()
    } else {
        DType::F32
    });
    Ok(x.cast(precision).apply(
        Op::Quantize(quantization(n)),
        &[scale.cast(precision), zero],
    ))
}

pub fn dequantize_linear<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, scale) = (n.input(0), n.input(1));
    let dtype = n.dtype("output_dtype")?.unwrap_or(scale.dtype());
    let scale = if dtype == scale.dtype() && dtype.bits() >= 16 {
        scale
    } else {
        scale.cast(DType::F32)
    };
    Ok(x.apply(
        Op::Dequantize(quantization(n)),
        &[scale, zero_point(n, 2, x.dtype())],
    )
    .cast(dtype))
}

/// The real values of the input at `index`, whose scale and zero point follow it.
pub fn real<'a>(n: &Node<'_, 'a>, index: usize, axis: i64) -> Term<'a> {
    let x = n.input(index);
    let parameters = [
        n.input(index + 1).cast(DType::F32),
        zero_point(n, index + 2, x.dtype()),
    ];
    x.apply(Op::Dequantize(Quantization::along(axis)), &parameters)
}

/// Quantizes by the scale at `index` and the zero point after it, which has the first input's type
/// if left out.
pub fn requantize<'a>(n: &Node<'_, 'a>, y: Term<'a>, index: usize) -> Term<'a> {
    let parameters = [
        n.input(index).cast(DType::F32),
        zero_point(n, index + 1, n.input(0).dtype()),
    ];
    y.apply(Op::Quantize(Quantization::along(1)), &parameters)
}

fn qlinear_conv<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let mut operands = vec![real(n, 0, 1), real(n, 3, 0)];
    if let Some(bias) = n.optional(8) {
        let parameters = [
            n.input(1).reshape(list![]) * n.input(4),
            n.number(DType::I32, 0.0),
        ];
        operands.push(bias.apply(Op::Dequantize(Quantization::along(0)), &parameters));
    }
    Ok(requantize(
        n,
        n.apply(Op::Conv(conv(n, n.input(3))?), &operands),
        6,
    ))
}

/// Scales here may have any shape that broadcasts, which `Dequantize` cannot express.
fn qlinear_matmul<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let per_row = |scale: Term<'a>| match scale.rank() == Some(1) && scale.fixed_size(0) != Some(1)
    {
        true => scale.unsqueeze(&[1]),
        false => scale,
    };
    let sums = n
        .apply(
            Op::MatMulInteger,
            &[n.input(0), n.input(3), n.input(2), n.input(5)],
        )
        .cast(DType::F32);
    let y = sums * (per_row(n.input(1).cast(DType::F32)) * n.input(4).cast(DType::F32));
    Ok(y.apply(
        Op::Quantize(Quantization::along(-2)),
        &[n.input(6).cast(DType::F32), n.input(7)],
    ))
}
