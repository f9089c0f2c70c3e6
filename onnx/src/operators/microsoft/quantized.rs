//! ONNX Runtime's operators on quantized tensors.

use tindra_ir::op::{BinaryOp, Quantization, ReduceOp, UnaryOp};
use tindra_ir::{DType, Op};

use super::DOMAIN;
use super::channels_last::in_layout;
use super::fused::{EmbedWeight, embed_layer_norm};
use crate::error::Result;
use crate::import::{InputSlot, Node, Term};
use crate::operators::quantized::{
    dequantize, dequantize_bias, dequantize_by, dequantize_linear, qlinear_conv, quantize_linear,
    requantize, zero_point_or_zero,
};
use crate::operators::reductions::{as_in_opset, softmax};
use crate::operators::windows::{average_pool, global_pool};
use crate::operators::{Operator, many, one};

pub const TABLE: &[Operator] = &[
    one("DequantizeLinear", "axis", dequantize_linear).of(DOMAIN),
    one("DynamicQuantizeMatMul", "", dynamic_quantize_matmul).of(DOMAIN),
    one("MatMulInteger16", "", |n| {
        let [a, b] = n.required_inputs();
        // The sums are signed unless both factors are unsigned.
        let is_unsigned = a.dtype() == DType::U16 && b.dtype() == DType::U16;
        let dtype = if is_unsigned { DType::U32 } else { DType::I32 };
        Ok(a.cast(dtype).matmul(b.cast(dtype)))
    })
    .of(DOMAIN),
    one("MatMulIntegerToFloat", "", matmul_integer_to_float).of(DOMAIN),
    many("QEmbedLayerNormalization", "epsilon", quantized_embed).of(DOMAIN),
    one("QGemm", "alpha transA transB", qgemm).of(DOMAIN),
    one("QLinearAdd", "", |n| qlinear_binary(n, BinaryOp::Add)).of(DOMAIN),
    one(
        "QLinearAveragePool",
        "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
        |n| {
            let pool = Op::Pool(average_pool(n)?);
            in_layout(n, |x| Ok(qlinear_unary(n, x, |x| x.apply(pool, &[]))))
        },
    )
    .of(DOMAIN),
    one("QLinearConcat", "axis", qlinear_concat).of(DOMAIN),
    one(
        "QLinearConv",
        "auto_pad channels_last dilations group kernel_shape pads strides",
        |n| in_layout(n, |x| qlinear_conv(n, x)),
    )
    .of(DOMAIN),
    one("QLinearGlobalAveragePool", "channels_last", |n| {
        let mean = |x| global_pool(n, ReduceOp::Mean, x);
        in_layout(n, |x| Ok(qlinear_unary(n, x, mean)))
    })
    .of(DOMAIN),
    one("QLinearLeakyRelu", "alpha", |n| {
        let alpha = n.float("alpha").unwrap_or(0.01);
        let leaky_relu = UnaryOp::LeakyRelu { alpha };
        Ok(qlinear_unary(n, n.first_input(), |x| x.unary(leaky_relu)))
    })
    .of(DOMAIN),
    one("QLinearMul", "", |n| qlinear_binary(n, BinaryOp::Mul)).of(DOMAIN),
    one("QLinearSigmoid", "", |n| {
        Ok(qlinear_unary(n, n.first_input(), Term::sigmoid))
    })
    .of(DOMAIN),
    one("QLinearSoftmax", "axis opset", qlinear_softmax).of(DOMAIN),
    one("QLinearWhere", "", qlinear_where).of(DOMAIN),
    one("QuantizeLinear", "axis", quantize_linear).of(DOMAIN),
];

/// Dequantizes `x`, applies `function`, and quantizes the result.
fn qlinear_unary<'a>(
    n: &Node<'_, 'a>,
    x: Term<'a>,
    function: impl FnOnce(Term<'a>) -> Term<'a>,
) -> Term<'a> {
    let [x_scale, x_zero_point, y_scale, y_zero_point] = n.input_slots_from(1);
    let y = function(dequantize_by(x, [x_scale, x_zero_point], 1));
    requantize(n, y, [y_scale, y_zero_point])
}

fn qlinear_softmax<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [y_scale, y_zero_point] = n.input_slots_from(3).map(InputSlot::required);
    let x = dequantize(n.input_slots(), 1);
    let y = as_in_opset(n.required("opset", Node::int), softmax, x, n.axis(-1));
    // ONNX Runtime multiplies by the scale's inverse, which it rounds down to a whole number.
    let y_scale = y_scale.recip().unary(UnaryOp::Floor).recip();
    Ok(y.apply(
        Op::Quantize(Quantization::along(1)),
        &[y_scale, y_zero_point],
    ))
}

fn qlinear_where<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let condition = n.first_input();
    let x = dequantize(n.input_slots_from(1), 1);
    let y = dequantize(n.input_slots_from(4), 1);
    let [z_scale, z_zero_point] = n.input_slots_from(7);
    Ok(requantize(n, x.when(condition, y), [z_scale, z_zero_point]))
}

fn qlinear_binary<'a>(n: &Node<'_, 'a>, op: BinaryOp) -> Result<Term<'a>> {
    let [
        a,
        a_scale,
        a_zero_point,
        b,
        b_scale,
        b_zero_point,
        c_scale,
        c_zero_point,
    ] = n.input_slots();
    let a = dequantize([a, a_scale, a_zero_point], 1);
    let b = dequantize([b, b_scale, b_zero_point], 1);
    Ok(requantize(n, a.binary(op, b), [c_scale, c_zero_point]))
}

fn qlinear_concat<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [y_scale, y_zero_point] = n.input_slots();
    // The other inputs come in threes: a tensor, its scale and its zero point.
    let parts: Vec<_> = (2..n.input_count())
        .step_by(3)
        .map(|first| dequantize(n.input_slots_from(first), 1))
        .collect();
    let y = n.concat(&parts, n.required("axis", Node::int));
    Ok(requantize(n, y, [y_scale, y_zero_point]))
}

/// The integer product of two matrices less their zero points, times a scale.
pub fn scaled_integer_matmul<'a>(
    [a, b]: [Term<'a>; 2],
    [a_zero_point, b_zero_point]: [Option<Term<'a>>; 2],
    scale: Term<'a>,
) -> Term<'a> {
    let a_zero_point = zero_point_or_zero(a_zero_point, a);
    let b_zero_point = zero_point_or_zero(b_zero_point, b);
    let sums = a.apply(Op::MatMulInteger, &[b, a_zero_point, b_zero_point]);
    let scaled = sums.cast(DType::F32) * scale.cast(DType::F32);
    scaled.cast(scale.dtype())
}

fn matmul_integer_to_float<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([a, b, a_scale, b_scale], [a_zero_point, b_zero_point, bias]) = n.required_and_optional();
    let product = scaled_integer_matmul([a, b], [a_zero_point, b_zero_point], a_scale * b_scale);
    Ok(product.plus(bias))
}

fn dynamic_quantize_matmul<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([a, b, b_scale], [b_zero_point, bias]) = n.required_and_optional();
    // There are no results if the emitter has failed.
    let &[a, a_scale, a_zero_point] = n.node(Op::DynamicQuantize, &[a]).as_slice() else {
        return Ok(a);
    };
    let zero_points = [Some(a_zero_point), b_zero_point];
    Ok(scaled_integer_matmul([a, b], zero_points, a_scale * b_scale).plus(bias))
}

fn quantized_embed<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    // After the inputs of the float operator come a scale for each weight, and then a zero point.
    let scales = n.input_slots_from::<5>(8);
    let zero_points = n.input_slots_from::<5>(13);
    let dequantize = |weight: EmbedWeight, x: Term<'a>| {
        let scale = scales[weight as usize].required();
        let zero_point = zero_points[weight as usize].required();
        x.apply(Op::Dequantize(Quantization::along(0)), &[scale, zero_point])
    };
    embed_layer_norm(n, &dequantize, None)
}

fn qgemm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [a, a_scale, a_zero_point, b, b_scale, b_zero_point] = n.input_slots();
    let [c, y_scale, y_zero_point] = n.input_slots_from(6);
    let trans_b = n.flag("transB", false);
    // B may have a scale for each column of the result.
    let column_axis = if trans_b { 0 } else { 1 };
    let mut a = dequantize([a, a_scale, a_zero_point], 0);
    let b = dequantize([b, b_scale, b_zero_point], column_axis);
    if n.flag("transA", false) {
        a = a.transpose(&[1, 0]);
    }
    let bias = dequantize_bias(c, [a_scale, b_scale], -1);
    let product = if trans_b {
        a.matmul_transposed(b)
    } else {
        a.matmul(b)
    };
    let y = product.plus(bias).scaled(n.float_or("alpha", 1.0));

    // Without a scale for it, the output stays a float.
    if !y_scale.is_given() {
        return Ok(y);
    }
    Ok(requantize(n, y, [y_scale, y_zero_point]))
}
