//! Conversions between real and quantized tensors. Each is one node, so that their arrangement is
//! kept.

use tindra_ir::op::Quantization;
use tindra_ir::{DType, Dim};

use super::Site;
use super::elementwise::saturating;
use crate::export::draft::Draft;
use crate::export::writer::Wire;

pub fn quantize<'a>(n: &Site<'a>, quantization: &Quantization) -> Draft<'a> {
    let quantized = n.fact(2).dtype();
    let draft = conversion(n, "QuantizeLinear", quantization, quantized == DType::U8);
    saturating(draft, quantized, quantization.saturate)
        .when(quantized == DType::I32, Draft::private)
}

pub fn dequantize<'a>(n: &Site<'a>, quantization: &Quantization) -> Draft<'a> {
    let draft = conversion(n, "DequantizeLinear", quantization, true);
    match n.fact(1).dtype() {
        DType::F32 => draft,
        DType::F16 | DType::BF16 => draft.since(19),
        _ => draft.private(),
    }
}

/// In ONNX the scale and the zero point have one shape, unless the zero point is left out and so is
/// 0.
fn conversion<'a>(
    n: &Site<'a>,
    op_type: &str,
    quantization: &Quantization,
    may_omit_zero: bool,
) -> Draft<'a> {
    let spread =
        |single: usize, other: Wire| n.apply("Expand", &[n.scalar(single), n.shape(other)]);
    let is_whole = n.is_single(1) && n.is_single(2);
    let (scale, zero) = match (n.is_single(1), n.is_single(2)) {
        (true, true) if [1, 2].map(|index| n.fact(index).rank()) != [Some(1); 2] => {
            (n.scalar(1), Some(n.scalar(2)))
        }
        (true, false) => (spread(1, n.operand(2)), Some(n.operand(2))),
        (false, true) if may_omit_zero && is_zero(n, 2) => (n.operand(1), None),
        (false, true) => (n.operand(1), Some(spread(2, n.operand(1)))),
        _ => (n.operand(1), Some(n.operand(2))),
    };
    let draft = n.node(op_type, &[n.operand(0), scale]).inputs([zero]);
    let draft = draft.when(quantization.axis != 1, |draft| {
        draft.int("axis", quantization.axis)
    });
    let draft = draft.when(quantization.block > 0 && !is_whole, |draft| {
        draft.count("block_size", quantization.block).since(21)
    });
    match n.fact(2).dtype() {
        DType::I16 | DType::U16 => draft.since(21),
        DType::U32 | DType::F8E8M0 => draft.private(),
        _ => draft,
    }
}

fn is_zero(n: &Site<'_>, index: usize) -> bool {
    n.fact(index)
        .tensor()
        .is_some_and(|tensor| tensor.bytes().iter().all(|&byte| byte == 0))
}

/// ONNX has one zero point for the whole image.
pub fn conv_integer<'a>(n: &Site<'a>) -> Draft<'a> {
    let zero_point = |index: usize| {
        if n.is_single(index) {
            n.scalar(index)
        } else {
            n.operand(index)
        }
    };
    let is_by_channel = n
        .fact(2)
        .shape()
        .is_some_and(|shape| shape.iter().any(|size| Dim::from(1).is_below(size)));
    n.node(
        "ConvInteger",
        &[n.operand(0), n.operand(1), zero_point(2), zero_point(3)],
    )
    .when(is_by_channel, Draft::private)
}
