use std::{io, sync::Arc};

use tindra_ir::op::{PoolOp, Quantization, ReduceOp, UnaryOp};
use tindra_ir::{ByteSource, Constant, DType, Op};

use super::fused::embed;
use super::{DOMAIN, refuse_beyond};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};
use crate::operators::quantized::{dequantize_linear, quantize_linear, real, requantize};
use crate::operators::windows::{global, pool};
use crate::operators::{Operator, many, one};

const CHANNELS_FIRST: &str = "not `channels_last`";

pub const TABLE: &[Operator] = &[
    one("DequantizeLinear", "axis", dequantize_linear).of(DOMAIN),
    one("DynamicQuantizeMatMul", "", dynamic_quantize_matmul).of(DOMAIN),
    one("MatMulIntegerToFloat", "", |n| {
        Ok(scaled_product(n, [n.input(0), n.input(1)], [n.optional(4), n.optional(5)], n.input(2) * n.input(3))
            .plus(n.optional(6)))
    })
    .of(DOMAIN),
    one("MatMulNBits", "K N accuracy_level bits block_size weight_prepacked", matmul_n_bits)
        .of(DOMAIN)
        .but("constant weights of 2, 4 or 8 bits, without `g_idx`; computed in floats at any `accuracy_level`"),
    many("QEmbedLayerNormalization", "epsilon", quantized_embed).of(DOMAIN),
    one("QGemm", "alpha transA transB", qgemm).of(DOMAIN),
    one("QLinearAdd", "", |n| Ok(requantize(n, real(n, 0, 1) + real(n, 3, 1), 6))).of(DOMAIN),
    one("QLinearAveragePool", "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides", |n| {
        refuse_beyond(n, 5, 1, &["channels_last"])?;
        let op = if n.flag("count_include_pad", false) { PoolOp::AverageWithPadding } else { PoolOp::Average };
        Ok(requantize(n, real(n, 0, 1).apply(Op::Pool(pool(n, op)?), &[]), 3))
    })
    .of(DOMAIN)
    .but(CHANNELS_FIRST),
    one("QLinearConcat", "axis", |n| {
        let parts: Vec<_> = (2..n.input_count()).step_by(3).map(|index| real(n, index, 1)).collect();
        Ok(requantize(n, n.concat(&parts, n.required("axis", Node::int)), 0))
    })
    .of(DOMAIN),
    one("QLinearGlobalAveragePool", "channels_last", |n| {
        refuse_beyond(n, 5, 1, &["channels_last"])?;
        Ok(requantize(n, global(n, ReduceOp::Mean, real(n, 0, 1)), 3))
    })
    .of(DOMAIN)
    .but(CHANNELS_FIRST),
    one("QLinearLeakyRelu", "alpha", |n| {
        Ok(requantize(n, real(n, 0, 1).unary(UnaryOp::LeakyRelu { alpha: n.float("alpha").unwrap_or(0.01) }), 3))
    })
    .of(DOMAIN),
    one("QLinearMul", "", |n| Ok(requantize(n, real(n, 0, 1) * real(n, 3, 1), 6))).of(DOMAIN),
    one("QLinearSigmoid", "", |n| Ok(requantize(n, real(n, 0, 1).sigmoid(), 3))).of(DOMAIN),
    one("QuantizeLinear", "axis", quantize_linear).of(DOMAIN),
];

/// The integer product of two matrices less their zero points, times a scale.
pub fn scaled_product<'a>(
    n: &Node<'_, 'a>,
    [a, b]: [Term<'a>; 2],
    zeros: [Option<Term<'a>>; 2],
    scale: Term<'a>,
) -> Term<'a> {
    let [a_zero, b_zero] = [(a, zeros[0]), (b, zeros[1])]
        .map(|(x, zero)| zero.unwrap_or_else(|| n.number(x.dtype(), 0.0)));
    (a.apply(Op::MatMulInteger, &[b, a_zero, b_zero])
        .cast(DType::F32)
        * scale.cast(DType::F32))
    .cast(scale.dtype())
}

fn dynamic_quantize_matmul<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let &[a, scale, zero] = n.node(Op::DynamicQuantize, &[n.input(0)]).as_slice() else {
        return Ok(n.input(0));
    };
    Ok(scaled_product(
        n,
        [a, n.input(1)],
        [Some(zero), n.optional(3)],
        scale * n.input(2),
    )
    .plus(n.optional(4)))
}

/// Each table's scale comes six inputs after it, and its zero point eleven.
fn quantized_embed<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    embed(
        n,
        &|index, x| {
            x.apply(
                Op::Dequantize(Quantization::along(0)),
                &[n.input(index + 6), n.input(index + 11)],
            )
        },
        None,
    )
}

fn qgemm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let is_transposed = n.flag("transB", false);
    let (a, b) = (real(n, 0, 0), real(n, 3, i64::from(!is_transposed)));
    let a = if n.flag("transA", false) {
        a.transpose(&[1, 0])
    } else {
        a
    };
    let parameters = [
        n.input(1).reshape(list![]) * n.input(4),
        n.number(DType::I32, 0.0),
    ];
    let bias = n
        .optional(6)
        .map(|bias| bias.apply(Op::Dequantize(Quantization::along(-1)), &parameters));
    let y = if is_transposed {
        a.matmul_transposed(b)
    } else {
        a.matmul(b)
    }
    .plus(bias)
    .scaled(n.real("alpha", 1.0));
    Ok(if n.optional(7).is_some() {
        requantize(n, y, 7)
    } else {
        y
    })
}

/// The bytes of a constant, as the source of one of another type.
struct Packed(Constant);

impl ByteSource for Packed {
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
    Ok(n.constant(Constant::deferred(
        dtype,
        &[rows, length / rows * 8 / dtype.bits()],
        Arc::new(Packed(bytes)),
        0,
    )?))
}

fn matmul_n_bits<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    refuse_beyond(n, 6, 1, &["weight_prepacked"])?;
    let [depth, rows, block] = ["K", "N", "block_size"].map(|name| n.required(name, Node::count));
    ensure!(rows > 0 && block > 0, "N and block_size must be positive");
    let dtype = match (n.int("bits").unwrap_or(4), n.optional(4)) {
        (_, Some(_)) => return Err(unsupported!("the input g_idx")),
        (2, _) => DType::U2,
        (4, _) => DType::U4,
        (8, _) => DType::U8,
        (bits, _) => return Err(unsupported!("weights of {bits} bits")),
    };
    // Rows are padded to whole blocks, and rows of zero points to whole bytes.
    let cut = |x: Term<'a>, length: usize| {
        if x.fixed_size(1) == Some(length as i64) {
            x
        } else {
            x.slice(1, 0, length as i64)
        }
    };
    let (blocks, how) = (depth.div_ceil(block), Quantization::blocked(1, block));
    let per_block = |x: Term<'a>| x.reshape(list![rows as i64, blocks as i64]);
    let (quantized, scales) = (
        cut(unpacked(n, n.input(1), dtype, rows)?, depth),
        per_block(n.input(2)),
    );
    let dequantized = |zero: Term<'a>| quantized.apply(Op::Dequantize(how), &[scales, zero]);
    let weights = match n.optional(3) {
        None => dequantized(n.number(dtype, f64::from(1 << (dtype.bits() - 1)))),
        Some(zeros) if zeros.dtype() == DType::U8 => {
            dequantized(cut(unpacked(n, zeros, dtype, rows)?, blocks))
        }
        Some(zeros) => {
            let shifts = (per_block(zeros) * scales)
                .gather(quantized.size(1).range_from(0) / block as i64, 1);
            dequantized(n.number(dtype, 0.0)) - shifts
        }
    };
    Ok(n.input(0).matmul_transposed(weights).plus(n.optional(5)))
}
