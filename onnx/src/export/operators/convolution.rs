//! Convolutions and pools.

use tindra_ir::Dim;
use tindra_ir::op::{Conv, ConvTranspose, Padding, Pool, PoolOp, Window};

use super::Site;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;

fn is_dilated(window: &Window) -> bool {
    window.dilations.iter().any(|&dilation| dilation != 1)
}

/// The padding before and after each axis, if a last window may overhang it.
fn overhung_pads(window: &Window) -> Option<&[(usize, usize)]> {
    match &window.padding {
        Padding::Explicit(pads) if window.ceil_mode => Some(pads),
        _ => None,
    }
}

fn with_window<'a>(draft: Draft<'a>, window: &Window) -> Result<Draft<'a>> {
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

pub fn conv<'a>(n: &Site<'a>, draft: Draft<'a>, conv: &Conv) -> Result<Draft<'a>> {
    let kernel = n
        .fact(1)
        .shape()
        .and_then(|shape| shape[2..].iter().map(Dim::size).collect::<Option<Vec<_>>>());
    let draft = draft
        .counts("kernel_shape", &kernel.unwrap_or_default())
        .count("group", conv.groups);
    with_window(
        draft.when(overhung_pads(&conv.window).is_some(), Draft::private),
        &conv.window,
    )
}

pub fn conv_transpose<'a>(n: &Site<'a>, transposed: &ConvTranspose) -> Result<Draft<'a>> {
    let mut plain = Conv::new(transposed.window.clone(), transposed.groups);
    plain.window.ceil_mode = false;
    if !transposed.output_shape.is_empty() && matches!(plain.window.padding, Padding::Explicit(_)) {
        plain.window.padding = Padding::Explicit(Vec::new());
    }
    let draft = n
        .pass("ConvTranspose")
        .counts("output_padding", &transposed.output_padding);
    conv(
        n,
        draft.counts("output_shape", &transposed.output_shape),
        &plain,
    )
}

pub fn pool<'a>(n: &Site<'a>, pool: &Pool) -> Result<Draft<'a>> {
    let (x, window) = (n.operand(0), &pool.window);
    // Older opsets also count a last window that starts after the image.
    let may_start_after_image = overhung_pads(window).is_some_and(|pads| {
        pool.kernel.iter().enumerate().any(|(axis, taps)| {
            pads.get(axis).map_or(0, |pads| pads.1) + window.stride(axis)
                > (taps - 1) * window.dilation(axis) + 1
        })
    });
    let over = |op_type: &str, x| {
        let draft = n.node(op_type, &[x]).counts("kernel_shape", &pool.kernel);
        with_window(
            draft.when(may_start_after_image, |draft| draft.since(22)),
            window,
        )
    };
    let average = || {
        Ok::<_, crate::Error>(
            over("AveragePool", x)?.when(is_dilated(window), |draft| draft.since(19)),
        )
    };
    Ok(match pool.op {
        PoolOp::Max => over("MaxPool", x)?,
        PoolOp::Average => average()?,
        PoolOp::AverageWithPadding => average()?.flag("count_include_pad", true),
        PoolOp::Sum if overhung_pads(window).is_none() => {
            let taps = pool.kernel.iter().map(|&taps| taps as f64).product();
            n.with_number(
                "Mul",
                average()?.flag("count_include_pad", true).add(),
                taps,
            )
        }
        // An overhanging window has fewer taps, so the positive and the negative elements are
        // summed as two norms.
        PoolOp::Sum => {
            let sum = |x| {
                over("LpPool", n.apply("Relu", &[x])).map(|norm| norm.int("p", 1).since(18).add())
            };
            n.node("Sub", &[sum(x)?, sum(n.apply("Neg", &[x]))?])
        }
        other => return Err(unknown(other)),
    })
}
