//! Conversions between real and quantized tensors. Each is one node, so that their arrangement is
//! kept.

use tindra_ir::op::Quantization;
use tindra_ir::op::family::Quantizing;
use tindra_ir::{DType, Fact, Tensor};

use super::IrNode;
use super::elementwise::saturating;
use crate::error::Result;
use crate::export::OLDEST_OPSET;
use crate::export::draft::Draft;
use crate::export::support::Support;
use crate::export::writer::Wire;

pub fn spell<'a>(n: &IrNode<'a>, op: Quantizing<'_>) -> Result<Draft<'a>> {
    Ok(match op {
        Quantizing::Quantize(layout) => quantize(n, layout),
        Quantizing::Dequantize(layout) => dequantize(n, layout),
        Quantizing::DynamicQuantize => n.pass("DynamicQuantizeLinear"),
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    Some(match (op_type, dtype) {
        ("DequantizeLinear", _) => Support::Since(OLDEST_OPSET),
        ("QuantizeLinear", DType::F16 | DType::BF16) => Support::Since(19),
        ("QuantizeLinear", DType::F64) => Support::Never,
        _ => return None,
    })
}

fn quantize<'a>(n: &IrNode<'a>, layout: &Quantization) -> Draft<'a> {
    let [_x, _scale, zero] = n.positions();
    let quantized = n.fact(zero).dtype();
    // Without a zero point the result is `u8`.
    let may_omit_zero = quantized == DType::U8;
    let draft = conversion(n, "QuantizeLinear", layout, may_omit_zero);
    saturating(draft, quantized, layout.saturate).when(quantized == DType::I32, Draft::private)
}

fn dequantize<'a>(n: &IrNode<'a>, layout: &Quantization) -> Draft<'a> {
    let [_x, scale] = n.positions();
    let draft = conversion(n, "DequantizeLinear", layout, true);
    match n.fact(scale).dtype() {
        DType::F32 => draft,
        DType::F16 | DType::BF16 => draft.since(19),
        _ => draft.private(),
    }
}

fn conversion<'a>(
    n: &IrNode<'a>,
    op_type: &str,
    layout: &Quantization,
    may_omit_zero: bool,
) -> Draft<'a> {
    let [x, scale, zero] = n.positions();
    let (scale_input, zero_input) = parameters(n, layout, may_omit_zero);
    let mut draft = n
        .node(op_type, &[n.operand(x), scale_input])
        .inputs([zero_input]);
    if layout.axis != 1 {
        draft = draft.int("axis", layout.axis);
    }
    let is_per_tensor = n.is_single(scale) && n.is_single(zero);
    if layout.block > 0 && !is_per_tensor {
        draft = draft.count("block_size", layout.block).since(21);
    }
    match n.fact(zero).dtype() {
        DType::I16 | DType::U16 => draft.since(21),
        DType::U32 | DType::F8E8M0 => draft.private(),
        _ => draft,
    }
}

/// The scale and the zero point. In ONNX they have one shape, unless the zero point is left out and
/// so is 0.
fn parameters(n: &IrNode<'_>, layout: &Quantization, may_omit_zero: bool) -> (Wire, Option<Wire>) {
    let [_x, scale, zero] = n.positions();
    let expanded =
        |single: usize, like: Wire| n.apply("Expand", &[n.scalar(single), n.shape(like)]);
    let are_vectors = n.fact(scale).rank() == Some(1) && n.fact(zero).rank() == Some(1);
    match (n.is_single(scale), n.is_single(zero)) {
        (true, true) if !are_vectors => (n.scalar(scale), Some(n.scalar(zero))),
        (true, false) => (expanded(scale, n.operand(zero)), Some(n.operand(zero))),
        (false, true) if may_omit_zero && is_zero(n.fact(zero)) => (n.operand(scale), None),
        (false, true) => {
            // A backend keeps blocks of weights packed only if their zero points are constants.
            let stored = repeated(n.fact(zero), n.fact(scale)).filter(|_| layout.block > 0);
            let zero =
                stored.map_or_else(|| expanded(zero, n.operand(scale)), |all| n.literal(all));
            (n.operand(scale), Some(zero))
        }
        _ => (n.operand(scale), Some(n.operand(zero))),
    }
}

/// A known zero point of up to a byte, for each scale.
fn repeated(zero: &Fact, scale: &Fact) -> Option<Tensor> {
    let (dtype, shape) = (zero.dtype(), scale.ty().tensor().ok()?.fixed_shape()?);
    let &[first] = zero.tensor()?.bytes() else {
        return None;
    };
    let code = first & (u8::MAX >> (8 - dtype.bits()));
    let byte = (0..8)
        .step_by(dtype.bits())
        .fold(0, |byte, shift| byte | code << shift);
    let mut all = Tensor::zeros(dtype, &shape).ok()?;
    all.bytes_mut().ok()?.fill(byte);
    Some(all)
}

fn is_zero(x: &Fact) -> bool {
    x.tensor()
        .is_some_and(|tensor| tensor.bytes().iter().all(|&byte| byte == 0))
}
