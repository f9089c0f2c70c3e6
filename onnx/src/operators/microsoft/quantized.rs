//! ONNX Runtime's operators on quantized tensors.

use std::{io, sync::Arc};

use tindra_ir::op::{BinaryOp, Quantization, ReduceOp, UnaryOp};
use tindra_ir::{ByteSource, Constant, DType, Op};

use super::fused::{EmbedWeight, embed_layer_norm};
use super::{DOMAIN, refuse_beyond};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};
use crate::operators::quantized::{
    dequantize, dequantize_bias, dequantize_linear, quantize_linear, requantize, zero_point_or_zero,
};
use crate::operators::windows::{average_pool, global_pool};
use crate::operators::{Operator, many, one};

const CHANNELS_FIRST: &str = "not `channels_last`";

pub const TABLE: &[Operator] = &[
    one("DequantizeLinear", "axis", dequantize_linear).of(DOMAIN),
    one("DynamicQuantizeMatMul", "", dynamic_quantize_matmul).of(DOMAIN),
    one("MatMulIntegerToFloat", "", matmul_integer_to_float).of(DOMAIN),
    one(
        "MatMulNBits",
        "K N accuracy_level bits block_size weight_prepacked",
        matmul_n_bits,
    )
    .of(DOMAIN)
    .but(
        "constant weights of 2, 4 or 8 bits, without `g_idx`; computed in floats at any \
         `accuracy_level`",
    ),
    many("QEmbedLayerNormalization", "epsilon", quantized_embed).of(DOMAIN),
    one("QGemm", "alpha transA transB", qgemm).of(DOMAIN),
    one("QLinearAdd", "", |n| qlinear_binary(n, BinaryOp::Add)).of(DOMAIN),
    one(
        "QLinearAveragePool",
        "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
        |n| {
            refuse_beyond(n, 5, 1, &["channels_last"])?;
            qlinear_unary(n, |x| Ok(x.apply(Op::Pool(average_pool(n)?), &[])))
        },
    )
    .of(DOMAIN)
    .but(CHANNELS_FIRST),
    one("QLinearConcat", "axis", qlinear_concat).of(DOMAIN),
    one("QLinearGlobalAveragePool", "channels_last", |n| {
        refuse_beyond(n, 5, 1, &["channels_last"])?;
        qlinear_unary(n, |x| Ok(global_pool(n, ReduceOp::Mean, x)))
    })
    .of(DOMAIN)
    .but(CHANNELS_FIRST),
    one("QLinearLeakyRelu", "alpha", |n| {
        let alpha = n.float("alpha").unwrap_or(0.01);
        qlinear_unary(n, |x| Ok(x.unary(UnaryOp::LeakyRelu { alpha })))
    })
    .of(DOMAIN),
    one("QLinearMul", "", |n| qlinear_binary(n, BinaryOp::Mul)).of(DOMAIN),
    one("QLinearSigmoid", "", |n| {
        qlinear_unary(n, |x| Ok(x.sigmoid()))
    })
    .of(DOMAIN),
    one("QuantizeLinear", "axis", quantize_linear).of(DOMAIN),
];

/// Dequantizes the input, applies `function`, and quantizes the result.
fn qlinear_unary<'a>(
    n: &Node<'_, 'a>,
    function: impl FnOnce(Term<'a>) -> Result<Term<'a>>,
) -> Result<Term<'a>> {
    let [x, x_scale, x_zero_point, y_scale, y_zero_point] = n.input_slots();
    let y = function(dequantize([x, x_scale, x_zero_point], 1))?;
    Ok(requantize(n, y, [y_scale, y_zero_point]))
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

/// The bytes of a constant, as the source of one of another type.
struct ConstantBytes(Constant);

impl ByteSource for ConstantBytes {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.0.read(offset as usize, into).map_err(io::Error::other)
    }
}

/// Constant bytes as `rows` rows of narrower elements, without reading them.
fn unpacked<'a>(n: &Node<'_, 'a>, bytes: Term<'a>, dtype: DType, rows: usize) -> Result<Term<'a>> {
    let bytes = bytes
        .constant()
        .ok_or_else(|| unsupported!("packed weights or zero points that are not constant"))?;
    let length = bytes.byte_length();
    ensure!(
        bytes.dtype() == DType::U8 && length.is_multiple_of(rows),
        "{bytes:?} is not {rows} rows of bytes"
    );
    let columns = length / rows * 8 / dtype.bits();
    let source = Arc::new(ConstantBytes(bytes));
    Ok(n.constant(Constant::deferred(dtype, &[rows, columns], source, 0)?))
}

/// `A` times the transpose of an `[N, K]` matrix that is quantized in blocks along K.
fn matmul_n_bits<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    refuse_beyond(n, 6, 1, &["weight_prepacked"])?;
    let [a, b, scales, zero_points, g_idx, bias] = n.input_slots();
    let depth = n.required("K", Node::count);
    let rows = n.required("N", Node::count);
    let block_size = n.required("block_size", Node::count);
    ensure!(
        rows > 0 && block_size > 0,
        "N and block_size must be positive"
    );
    let bits = n.int("bits").unwrap_or(4);
    if g_idx.is_given() {
        return Err(unsupported!("the input g_idx"));
    }
    let dtype = match bits {
        2 => DType::U2,
        4 => DType::U4,
        8 => DType::U8,
        _ => return Err(unsupported!("weights of {bits} bits")),
    };

    // Rows are padded to whole blocks, and rows of zero points to whole bytes.
    let unpack_rows = |bytes: Term<'a>, length: usize| -> Result<Term<'a>> {
        let padded = unpacked(n, bytes, dtype, rows)?;
        if padded.fixed_size(1) == Some(length as i64) {
            return Ok(padded);
        }
        Ok(padded.slice(1, 0, length as i64))
    };
    let blocks = depth.div_ceil(block_size);
    let per_block = |x: Term<'a>| x.reshape(list![rows as i64, blocks as i64]);
    let quantized = unpack_rows(b.required(), depth)?;
    let scales = per_block(scales.required());

    let quantization = Quantization::blocked(1, block_size);
    let dequantized =
        |zero: Term<'a>| quantized.apply(Op::Dequantize(quantization), &[scales, zero]);
    let weights = match zero_points.optional() {
        None => {
            let middle = f64::from(1 << (dtype.bits() - 1));
            dequantized(n.number(dtype, middle))
        }
        Some(packed) if packed.dtype() == DType::U8 => dequantized(unpack_rows(packed, blocks)?),
        // `Dequantize` takes no zero points that are floats, so they are subtracted afterwards.
        Some(floats) => {
            let block_shifts = per_block(floats) * scales;
            let block_of_column = quantized.size(1).range_from(0) / block_size as i64;
            let shifts = block_shifts.gather(block_of_column, 1);
            dequantized(n.number(dtype, 0.0)) - shifts
        }
    };
    Ok(a.required()
        .matmul_transposed(weights)
        .plus(bias.optional()))
}
