//! The operators that ONNX Runtime's highest level of optimisation writes for images.
//!
//! Their tensors have the shape `[batch, channels, height, width]`, but hold their elements as
//! `[batch, channels / block, height, width, block]`. Standard operators between them see that
//! order too, so each operator here undoes it on its inputs and restores it on its result. Between
//! two such operators, those steps cancel.

use std::collections::HashSet;

use tindra_ir::op::{Coordinates, Interpolation, PoolOp, ReduceOp, Resize, ResizeTarget, Rounding};
use tindra_ir::{Op, Tensor};

use super::channels_last::{channels_first, channels_last};
use super::fused::{FUSED_CONV_ATTRIBUTES, fused_conv};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::import::{Node, Term, list};
use crate::operators::windows::{average_pool, global_pool, pool};
use crate::operators::{Operator, one};
use crate::proto::GraphProto;

const NCHWC: &str = "com.microsoft.nchwc";

pub const TABLE: &[Operator] = &[
    one(
        "AveragePool",
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        |n| on_plain(n, |x| Ok(x.apply(Op::Pool(average_pool(n)?), &[]))),
    )
    .of(NCHWC),
    one("Conv", FUSED_CONV_ATTRIBUTES, convolution).of(NCHWC),
    one("GlobalAveragePool", "", |n| {
        on_plain(n, |x| Ok(global_pool(n, ReduceOp::Mean, x)))
    })
    .of(NCHWC),
    one("GlobalMaxPool", "", |n| {
        on_plain(n, |x| Ok(global_pool(n, ReduceOp::Max, x)))
    })
    .of(NCHWC),
    one(
        "MaxPool",
        "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
        |n| on_plain(n, |x| Ok(x.apply(Op::Pool(pool(n, PoolOp::Max)?), &[]))),
    )
    .of(NCHWC)
    .ignoring("storage_order"),
    one("ReorderInput", "channels_last", reorder_input).of(NCHWC),
    one("ReorderOutput", "channels channels_last", reorder_output).of(NCHWC),
    one(
        "Upsample",
        "coordinate_transformation_mode mode scales",
        upsample,
    )
    .of(NCHWC),
];

fn block_size(n: &Node<'_, '_>) -> i64 {
    n.channel_block(find_block_size)
}

/// The file does not record the block size, which is that of the processor that wrote it. ONNX
/// Runtime assumes its own processor's. So does this, unless the weights rule that out.
fn find_block_size(graph: &GraphProto) -> i64 {
    let convolutions = graph.node.iter();
    let convolutions = convolutions.filter(|node| node.domain == NCHWC && node.op_type == "Conv");
    let names: HashSet<_> = convolutions.filter_map(|node| node.input.get(1)).collect();
    let weights = graph.initializer.iter();
    let mut filter_counts = weights
        .filter(|tensor| names.contains(&tensor.name))
        .filter_map(|tensor| tensor.dims.first());
    if has_wide_blocks() && filter_counts.all(|count| count % 16 == 0) {
        16
    } else {
        8
    }
}

/// Whether ONNX Runtime uses blocks of 16 on this processor.
fn has_wide_blocks() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    cfg!(target_arch = "aarch64")
}

/// The error for sizes that do not suit the block size.
fn other_processor(block: i64) -> crate::Error {
    unsupported!(
        "channels that are not in blocks of {block}, as if it was optimised for another \
         processor; optimise it at ONNX Runtime's extended level instead"
    )
}

/// `[batch, channels / block, height, width]`.
fn blocked_sizes<'a>(x: Term<'a>, block: i64) -> Result<[Term<'a>; 4]> {
    if x.fixed_size(1).is_some_and(|size| size % block != 0) {
        return Err(other_processor(block));
    }
    Ok([x.size(0), x.size(1) / block, x.size(2), x.size(3)])
}

fn to_plain<'a>(n: &Node<'_, 'a>, x: Term<'a>) -> Result<Term<'a>> {
    let block = block_size(n);
    let [batch, blocks, height, width] = blocked_sizes(x, block)?;
    let stored = x.reshape(list![batch, blocks, height, width, block]);
    Ok(stored
        .transpose(&[0, 1, 4, 2, 3])
        .reshape(list![batch, x.size(1), height, width]))
}

fn to_blocked<'a>(n: &Node<'_, 'a>, x: Term<'a>) -> Result<Term<'a>> {
    let block = block_size(n);
    let [batch, blocks, height, width] = blocked_sizes(x, block)?;
    let split = x.reshape(list![batch, blocks, block, height, width]);
    Ok(split
        .transpose(&[0, 1, 3, 4, 2])
        .reshape(list![batch, x.size(1), height, width]))
}

/// Applies `function`, which takes and gives the usual layout, to the node's first input.
fn on_plain<'a>(
    n: &Node<'_, 'a>,
    function: impl FnOnce(Term<'a>) -> Result<Term<'a>>,
) -> Result<Term<'a>> {
    to_blocked(n, function(to_plain(n, n.first_input())?)?)
}

/// The channels are padded with zeros to whole blocks.
fn reorder_input<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let mut x = n.first_input();
    if n.flag("channels_last", false) {
        x = channels_first(x)?;
    }
    let block = block_size(n);
    let missing = (x.size(1) + (block - 1)) / block * block - x.size(1);
    if !missing.is_known_to_be(0) {
        x = x.pad(n.join(list![0, missing]), 0, Some(n.vector(&[1])));
    }
    to_blocked(n, x)
}

fn reorder_output<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = to_plain(n, n.first_input())?;
    let channels = n.required("channels", Node::count) as i64;
    let block = block_size(n);
    let padding = x.fixed_size(1).map(|padded| padded - channels);
    if padding.is_some_and(|padding| !(0..block).contains(&padding)) {
        return Err(other_processor(block));
    }
    let y = x.slice(1, 0, channels);
    if n.flag("channels_last", false) {
        return channels_last(y);
    }
    Ok(y)
}

fn convolution<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([mut x, w], [b, sum]) = n.required_and_optional();
    let [Some(filters), Some(channels), Some(height), Some(width)] =
        [0, 1, 2, 3].map(|axis| w.fixed_size(axis))
    else {
        return Err(invalid!("the weights need four fixed sizes"));
    };
    let block = block_size(n);
    let has_few_channels = channels < block;
    if filters % block != 0 || !(has_few_channels || channels % block == 0) {
        return Err(other_processor(block));
    }

    // The filters are always in blocks. Their channels are too, if they fill one.
    let channel_block = if has_few_channels { 1 } else { block };
    let stored_shape = vec![
        filters / block,
        channels / channel_block,
        height,
        width,
        channel_block,
        block,
    ];
    let w = w
        .reshape(list![stored_shape])
        .transpose(&[0, 5, 1, 4, 2, 3]);
    let w = w.reshape(list![filters, channels, height, width]);

    // An input of less than one block, such as a colour image, comes in the usual layout.
    let is_grouped = n.count("group").is_some_and(|groups| groups > 1);
    if is_grouped || !has_few_channels {
        x = to_plain(n, x)?;
    }
    let sum = sum.map(|sum| to_plain(n, sum)).transpose()?;
    to_blocked(n, fused_conv(n, [x, w], [b, sum])?)
}

fn upsample<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let scales = n.required("scales", Node::counts);
    ensure!(
        matches!(scales[..], [1, 1, _, _]),
        "scales {scales:?} must enlarge only the height and the width"
    );
    let scales = scales.iter().map(|&scale| scale as f32).collect::<Vec<_>>();
    let modes = [
        ("nearest", Interpolation::Nearest(Rounding::Down)),
        ("linear", Interpolation::Linear),
    ];
    let coordinates = [
        ("asymmetric", Coordinates::Asymmetric),
        ("align_corners", Coordinates::AlignCorners),
        ("half_pixel", Coordinates::HalfPixel),
    ];
    let mut resize = Resize::new(ResizeTarget::Scales, n.choice("mode", &modes)?);
    resize.coordinates = n.choice("coordinate_transformation_mode", &coordinates)?;
    let scales = n.constant(Tensor::vector(scales));
    on_plain(n, |x| Ok(x.apply(Op::Resize(resize), &[scales])))
}
