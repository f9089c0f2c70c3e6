//! Convolutions and pools.

use tindra_ir::Op;
use tindra_ir::op::{Conv, ConvTranspose, Padding, Pool, PoolOp, Reduce, ReduceOp, Window};

use super::elementwise::formula;
use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};

pub const CONV_ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";

pub const TABLE: &[Operator] = &[
    one(
        "AveragePool",
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        |n| n.pass(Op::Pool(average_pool(n)?)),
    ),
    one("Conv", CONV_ATTRIBUTES, |n| {
        let [_x, w] = n.input_slots();
        n.pass(Op::Conv(conv(n, w.required())?))
    }),
    one(
        "ConvTranspose",
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        conv_transpose,
    ),
    one("GlobalAveragePool", "", |n| {
        Ok(global_pool(n, ReduceOp::Mean, n.first_input()))
    }),
    one("GlobalMaxPool", "", |n| {
        Ok(global_pool(n, ReduceOp::Max, n.first_input()))
    }),
    one("GlobalLpPool", "p", |n| {
        lp_pool(n, |powers| Ok(global_pool(n, ReduceOp::Sum, powers)))
    })
    .since(2),
    one(
        "LpPool",
        "auto_pad ceil_mode dilations kernel_shape p pads strides",
        |n| {
            lp_pool(n, |powers| {
                Ok(powers.apply(Op::Pool(pool(n, PoolOp::Sum)?), &[]))
            })
        },
    )
    .since(2),
    one("LRN", "alpha beta bias size", local_response_norm),
    many(
        "MaxPool",
        "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
        max_pool,
    )
    .ignoring("storage_order"),
];

/// The strides, dilations and padding that the node's attributes give.
pub fn window(n: &Node<'_, '_>) -> Result<Window> {
    let pads = n.counts("pads").unwrap_or_default();
    ensure!(
        pads.len().is_multiple_of(2),
        "pads {pads:?} need a start and an end for each axis"
    );
    let (starts, ends) = pads.split_at(pads.len() / 2);
    let paddings = [
        (
            "NOTSET",
            Padding::Explicit(starts.iter().copied().zip(ends.iter().copied()).collect()),
        ),
        ("VALID", Padding::Explicit(Vec::new())),
        ("SAME_UPPER", Padding::SameUpper),
        ("SAME_LOWER", Padding::SameLower),
    ];
    let mut window = Window::default();
    window.strides = n.counts("strides").unwrap_or_default();
    window.dilations = n.counts("dilations").unwrap_or_default();
    window.padding = n.choice("auto_pad", &paddings)?;
    window.ceil_mode = n.flag("ceil_mode", false);
    Ok(window)
}

pub fn conv(n: &Node<'_, '_>, weights: Term<'_>) -> Result<Conv> {
    let kernel = n.ints("kernel_shape").unwrap_or_default();
    let agrees = (2..)
        .zip(kernel)
        .all(|(axis, &size)| weights.fixed_size(axis).is_none_or(|own| own == size));
    ensure!(
        agrees,
        "kernel_shape {kernel:?} does not suit weights of type {}",
        weights.fact().ty()
    );
    Ok(Conv::new(window(n)?, n.count("group").unwrap_or(1)))
}

pub fn pool(n: &Node<'_, '_>, op: PoolOp) -> Result<Pool> {
    let kernel_shape = n.required("kernel_shape", Node::counts);
    Ok(Pool::new(op, &kernel_shape, window(n)?))
}

pub fn average_pool(n: &Node<'_, '_>) -> Result<Pool> {
    if n.flag("count_include_pad", false) {
        pool(n, PoolOp::AverageWithPadding)
    } else {
        pool(n, PoolOp::Average)
    }
}

/// Reduces all axes after those of the batch and the channels.
pub fn global_pool<'a>(n: &Node<'_, 'a>, op: ReduceOp, x: Term<'a>) -> Term<'a> {
    let axes = match x.rank() {
        Some(rank) => n.vector(&(2..rank as i64).collect::<Vec<_>>()),
        None => x.shape().size(0).range_from(2),
    };
    x.apply(Op::Reduce(Reduce::new(op, true)), &[axes])
}

fn conv_transpose<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [_x, w] = n.input_slots();
    let w = w.required();
    let Conv { window, groups, .. } = conv(n, w)?;
    let mut conv = ConvTranspose::new(window, groups);
    conv.output_padding = n.counts("output_padding").unwrap_or_default();
    conv.output_shape = n.counts("output_shape").unwrap_or_default();
    // Some exporters list the batch and the channels too.
    if conv.output_shape.len() > 2 && w.rank() == Some(conv.output_shape.len()) {
        conv.output_shape.drain(..2);
    }
    n.pass(Op::ConvTranspose(conv))
}

fn max_pool<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let pool = pool(n, PoolOp::Max)?;
    let mut results = vec![n.pass(Op::Pool(pool.clone()))?];
    if n.uses_outputs_from(1) {
        let column_major = n.flag("storage_order", false);
        results.push(n.pass(Op::ArgMaxPool { pool, column_major })?);
    }
    Ok(results)
}

/// The p-norm of each window. `sum` adds up a window's elements.
fn lp_pool<'a>(
    n: &Node<'_, 'a>,
    sum: impl FnOnce(Term<'a>) -> Result<Term<'a>>,
) -> Result<Term<'a>> {
    let x = n.first_input();
    let p = n.int("p").unwrap_or(2);
    ensure!(p > 0, "p is {p}");
    let powers = x.widened().abs().pow(p);
    Ok(sum(powers)?.pow(1.0 / p as f64).cast(x.dtype()))
}

/// The channels become a spatial axis, along which a pool sums the squares.
fn local_response_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let size = n.required("size", Node::count);
    let padding = Padding::Explicit(vec![(size.saturating_sub(1) / 2, size / 2), (0, 0)]);
    let mut pool = Pool::new(PoolOp::Sum, &[size, 1], Window::default());
    pool.window.padding = padding;
    let alpha = n.float_or("alpha", 1e-4);
    let bias = n.float_or("bias", 1.0);
    let beta = n.float_or("beta", 0.75);
    Ok(formula(n.first_input(), |x| {
        let squares = (x * x).reshape(list![
            x.size(0),
            1,
            x.size(1),
            x.sizes(2, i64::MAX).product()
        ]);
        let sums = squares.apply(Op::Pool(pool), &[]).reshape(list![x.shape()]);
        x / (sums * (alpha / size as f64) + bias).pow(beta)
    }))
}
