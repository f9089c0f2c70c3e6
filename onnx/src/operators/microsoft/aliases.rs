//! Operators that ONNX Runtime had before ONNX did, or that are short formulas in ONNX's.

use tindra_ir::Op;
use tindra_ir::op::ConvTranspose;

use super::DOMAIN;
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};
use crate::operators::constants::trilu;
use crate::operators::sampling::grid_sample;
use crate::operators::spellings::PAD_MODES;
use crate::operators::windows::conv;
use crate::operators::{Operator, many, one};

pub const TABLE: &[Operator] = &[
    one(
        "ConvTransposeWithDynamicPads",
        "auto_pad dilations group kernel_shape output_padding strides",
        conv_transpose_with_pads,
    )
    .of(DOMAIN),
    one("ExpandDims", "", |n| n.pass(Op::Unsqueeze)).of(DOMAIN),
    one("GatherND", "", |n| n.pass(Op::GatherNd { batch_dims: 0 })).of(DOMAIN),
    one("GridSample", "align_corners mode padding_mode", grid_sample).of(DOMAIN),
    one("Pad", "mode", |n| {
        let ([data, pads], [value]) = n.required_and_optional();
        let value = value.unwrap_or_else(|| n.number(data.dtype(), 0.0));
        let op = Op::Pad(n.choice("mode", PAD_MODES)?);
        Ok(data.apply(op, &[pads.reshape(list![-1]), value]))
    })
    .of(DOMAIN),
    one("Range", "", |n| {
        let ([start, limit], [delta]) = n.required_and_optional();
        let delta = delta.unwrap_or_else(|| n.number(start.dtype(), 1.0));
        Ok(start.apply(Op::Range, &[limit, delta]))
    })
    .of(DOMAIN),
    one("Trilu", "upper", trilu).of(DOMAIN),
    one("UnfoldTensor", "dim size step", unfold).of(DOMAIN),
    many("Unique", "", |n| {
        let unique = Op::Unique {
            axis: 0,
            sorted: false,
        };
        // There are no results if the emitter has failed.
        Ok(match n.node(unique, &[n.first_input()])[..] {
            [y, _first_indices, idx, counts] => vec![y, idx, counts],
            _ => Vec::new(),
        })
    })
    .of(DOMAIN),
];

fn conv_transpose_with_pads<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([x, w], [pads, b]) = n.required_and_optional();
    let conv = conv(n, w)?;
    let mut transposed = ConvTranspose::new(conv.window, conv.groups);
    transposed.output_padding = n.counts("output_padding").unwrap_or_default();
    let y = x.apply_with_optional(Op::ConvTranspose(transposed), &[w], b);
    let Some(pads) = pads else {
        return Ok(y);
    };
    // The padding of a transposed convolution is what it cuts off its result.
    let spatial_axes: Vec<i64> = (2..y.known_rank()?).collect();
    Ok(y.pad(pads.negated(), 0, Some(n.vector(&spatial_axes))))
}

/// Windows along one axis. Their elements lie along a new last axis.
fn unfold<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.first_input();
    let rank = x.known_rank()? as usize;
    let axis = tindra_ir::op::resolve_axis(n.int("dim").unwrap_or(-1), rank)?;
    let size = n.required("size", Node::int);
    let step = n.int("step").unwrap_or(1);
    ensure!(size > 0 && step > 0, "size and step must be positive");

    let count = (x.size(axis as i64) - size + step) / step;
    let starts = (count.range_from(0) * step).unsqueeze(&[1]);
    let offsets = n.vector(&[size]).range_from(0);
    let windows = x.gather(starts + offsets, axis as i64);
    let mut permutation: Vec<usize> = (0..=rank).collect();
    permutation[axis + 1..].rotate_left(1);
    Ok(windows.transpose(&permutation))
}
