//! Operators on images whose channels are the last axis. Each becomes the usual operator between
//! two transposes, of which those between two such operators cancel.

use tindra_ir::Op;
use tindra_ir::op::{PoolOp, ReduceOp};

use super::DOMAIN;
use super::fused::{FUSED_CONV_ATTRIBUTES, fused_conv};
use crate::error::{Result, ensure};
use crate::import::{Node, Term};
use crate::operators::windows::{average_pool, global_pool, pool};
use crate::operators::{Operator, one};

/// The domain in which the optimiser writes `f16` pools on Arm. It has the standard opsets.
pub const NHWC: &str = "com.ms.internal.nhwc";

pub const TABLE: &[Operator] = &[
    one("NhwcFusedConv", FUSED_CONV_ATTRIBUTES, |n| {
        let ([_x, w], [b, z]) = n.required_and_optional();
        let z = z.map(channels_first).transpose()?;
        transposed(n, |x| fused_conv(n, [x, w], [b, z]))
    })
    .of(DOMAIN),
    one(
        "NhwcMaxPool",
        "auto_pad ceil_mode dilations kernel_shape pads strides",
        max_pool,
    )
    .of(DOMAIN),
    one(
        "AveragePool",
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        |n| transposed(n, |x| Ok(x.apply(Op::Pool(average_pool(n)?), &[]))),
    )
    .of(NHWC)
    .but("no `activation` or `activation_params`"),
    one("GlobalAveragePool", "", |n| {
        transposed(n, |x| Ok(global_pool(n, ReduceOp::Mean, x)))
    })
    .of(NHWC),
    one(
        "MaxPool",
        "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
        max_pool,
    )
    .of(NHWC)
    .ignoring("storage_order")
    .but("no `activation` or `activation_params`, and not the output `Indices`"),
];

fn max_pool<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    transposed(n, |x| Ok(x.apply(Op::Pool(pool(n, PoolOp::Max)?), &[])))
}

/// The axes of an image, in their own order.
fn image_axes(x: Term<'_>) -> Result<Vec<usize>> {
    let rank = x.known_rank()? as usize;
    ensure!(rank >= 3, "{} is no batch of images", x.fact().ty());
    Ok((0..rank).collect())
}

pub fn channels_first(x: Term<'_>) -> Result<Term<'_>> {
    let mut permutation = image_axes(x)?;
    permutation[1..].rotate_right(1);
    Ok(x.transpose(&permutation))
}

pub fn channels_last(x: Term<'_>) -> Result<Term<'_>> {
    let mut permutation = image_axes(x)?;
    permutation[1..].rotate_left(1);
    Ok(x.transpose(&permutation))
}

/// Applies `function`, which takes and gives the channels first, to the node's first input.
fn transposed<'a>(
    n: &Node<'_, 'a>,
    function: impl FnOnce(Term<'a>) -> Result<Term<'a>>,
) -> Result<Term<'a>> {
    channels_last(function(channels_first(n.first_input())?)?)
}

/// As [`transposed`], if the node's attribute `channels_last` asks for it.
pub fn in_layout<'a>(
    n: &Node<'_, 'a>,
    function: impl FnOnce(Term<'a>) -> Result<Term<'a>>,
) -> Result<Term<'a>> {
    if n.flag("channels_last", false) {
        transposed(n, function)
    } else {
        function(n.first_input())
    }
}
