//! Convolutions, and the window attributes that pools share with them.

use tindra_ir::op::family::Convolution;
use tindra_ir::op::{Conv, ConvTranspose, Padding, Window};
use tindra_ir::{DType, Dim};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::export::support::Support;

pub fn spell<'a>(n: &IrNode<'a>, op: Convolution<'_>) -> Result<Draft<'a>> {
    match op {
        Convolution::Conv(conv) => with_attributes(n, n.pass("Conv"), conv),
        Convolution::ConvInteger(conv) => with_attributes(n, conv_integer(n), conv),
        Convolution::ConvTranspose(conv) => conv_transpose(n, conv),
    }
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    Some(match (op_type, dtype) {
        ("Conv" | "ConvTranspose", DType::BF16) => Support::Since(22),
        ("Conv", _) if !dtype.is_float() => Support::Never,
        _ => return None,
    })
}

pub fn is_dilated(window: &Window) -> bool {
    window.dilations.iter().any(|&dilation| dilation != 1)
}

/// The padding before and after each axis, if a last window may overhang it.
pub fn overhung_pads(window: &Window) -> Option<&[(usize, usize)]> {
    match &window.padding {
        Padding::Explicit(pads) if window.ceil_mode => Some(pads),
        _ => None,
    }
}

pub fn with_window<'a>(draft: Draft<'a>, window: &Window) -> Result<Draft<'a>> {
    let draft = draft
        .counts("strides", &window.strides)
        .flag("ceil_mode", overhung_pads(window).is_some());
    let draft = draft.when(is_dilated(window), |draft| {
        draft.counts("dilations", &window.dilations)
    });
    Ok(match &window.padding {
        Padding::Explicit(pads) => {
            let (before, after): (Vec<_>, Vec<_>) = pads.iter().copied().unzip();
            draft.counts("pads", &[before, after].concat())
        }
        Padding::SameUpper => draft.text("auto_pad", "SAME_UPPER"),
        Padding::SameLower => draft.text("auto_pad", "SAME_LOWER"),
        other => return Err(unknown(other)),
    })
}

fn with_attributes<'a>(n: &IrNode<'a>, draft: Draft<'a>, conv: &Conv) -> Result<Draft<'a>> {
    let [_x, weights] = n.positions();
    let kernel: Option<Vec<usize>> = match n.fact(weights).shape() {
        Some(shape) => shape[2..].iter().map(Dim::size).collect(),
        None => None,
    };
    let draft = draft
        .counts("kernel_shape", &kernel.unwrap_or_default())
        .count("group", conv.groups)
        // Only ONNX's pools have `ceil_mode`.
        .when(overhung_pads(&conv.window).is_some(), Draft::private);
    with_window(draft, &conv.window)
}

fn conv_integer<'a>(n: &IrNode<'a>) -> Draft<'a> {
    let [x, weights, x_zero, weights_zero] = n.positions();
    let zero_point = |index: usize| {
        if n.is_single(index) {
            n.scalar(index)
        } else {
            n.operand(index)
        }
    };
    // ONNX has one zero point for the whole image.
    let x_zero_shape = n.fact(x_zero).shape().unwrap_or_default();
    let is_by_channel = x_zero_shape.iter().any(|size| Dim::from(1).is_below(size));
    let inputs = [
        n.operand(x),
        n.operand(weights),
        zero_point(x_zero),
        zero_point(weights_zero),
    ];
    n.node("ConvInteger", &inputs)
        .when(is_by_channel, Draft::private)
}

fn conv_transpose<'a>(n: &IrNode<'a>, transposed: &ConvTranspose) -> Result<Draft<'a>> {
    // Leave out the settings that have no effect here.
    let mut plain = Conv::new(transposed.window.clone(), transposed.groups);
    plain.window.ceil_mode = false;
    if !transposed.output_shape.is_empty() && matches!(plain.window.padding, Padding::Explicit(_)) {
        plain.window.padding = Padding::Explicit(Vec::new());
    }
    let draft = n
        .pass("ConvTranspose")
        .counts("output_padding", &transposed.output_padding)
        .counts("output_shape", &transposed.output_shape);
    with_attributes(n, draft, &plain)
}
