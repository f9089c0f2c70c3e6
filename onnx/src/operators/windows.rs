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
        |n| {
            n.pass(Op::Pool(pool(
                n,
                if n.flag("count_include_pad", false) {
                    PoolOp::AverageWithPadding
                } else {
                    PoolOp::Average
                },
            )?))
        },
    ),
    one("Conv", CONV_ATTRIBUTES, |n| {
        n.pass(Op::Conv(conv(n, n.input(1))?))
    }),
    one(
        "ConvTranspose",
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        conv_transpose,
    ),
    one("GlobalAveragePool", "", |n| {
        Ok(global(n, ReduceOp::Mean, n.input(0)))
    }),
    one("GlobalMaxPool", "", |n| {
        Ok(global(n, ReduceOp::Max, n.input(0)))
    }),
    one("GlobalLpPool", "p", |n| {
        lp_pool(n, |powers| Ok(global(n, ReduceOp::Sum, powers)))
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
    ),
];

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
    Ok(Pool::new(
        op,
        &n.required("kernel_shape", Node::counts),
        window(n)?,
    ))
}

pub fn global<'a>(n: &Node<'_, 'a>, op: ReduceOp, x: Term<'a>) -> Term<'a> {
    let axes = match x.rank() {
        Some(rank) => n.vector(&(2..rank as i64).collect::<Vec<_>>()),
        None => x.shape().size(0).range_from(2),
    };
    x.apply(Op::Reduce(Reduce::new(op, true)), &[axes])
}

fn conv_transpose<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let Conv { window, groups, .. } = conv(n, n.input(1))?;
    let mut conv = ConvTranspose::new(window, groups);
    conv.output_padding = n.counts("output_padding").unwrap_or_default();
    conv.output_shape = n.counts("output_shape").unwrap_or_default();
    // Some exporters list the batch and the channels too.
    if conv.output_shape.len() > 2 && n.input(1).rank() == Some(conv.output_shape.len()) {
        conv.output_shape.drain(..2);
    }
    n.pass(Op::ConvTranspose(conv))
}

fn max_pool<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let pool = pool(n, PoolOp::Max)?;
    let mut results = vec![n.pass(Op::Pool(pool.clone()))?];
    if n.wants_from(1) {
        results.push(n.pass(Op::ArgMaxPool {
            pool,
            column_major: n.flag("storage_order", false),
        })?);
    }
    Ok(results)
}

fn lp_pool<'a>(
    n: &Node<'_, 'a>,
    sum: impl FnOnce(Term<'a>) -> Result<Term<'a>>,
) -> Result<Term<'a>> {
    let (x, p) = (n.input(0), n.int("p").unwrap_or(2));
    ensure!(p > 0, "p is {p}");
    Ok(sum(x.widened().abs().pow(p))?
        .pow(1.0 / p as f64)
        .cast(x.dtype()))
}

/// The channels become a spatial axis, along which a pool sums the squares.
fn local_response_norm<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let size = n.required("size", Node::count);
    let padding = Padding::Explicit(vec![(size.saturating_sub(1) / 2, size / 2), (0, 0)]);
    let mut pool = Pool::new(PoolOp::Sum, &[size, 1], Window::default());
    pool.window.padding = padding;
    Ok(formula(n.input(0), |x| {
        let squares = (x * x).reshape(list![
            x.size(0),
            1,
            x.size(1),
            x.sizes(2, i64::MAX).product()
        ]);
        let sums = squares.apply(Op::Pool(pool), &[]).reshape(list![x.shape()]);
        x / (sums * (n.real("alpha", 1e-4) / size as f64) + n.real("bias", 1.0))
            .pow(n.real("beta", 0.75))
    }))
}
