//! Operators that find indices, or that move elements by them.

use tindra_ir::op::BinaryOp;
use tindra_ir::{DType, Op};

use super::spellings::REDUCTIONS;
use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("ArgMax", "axis keepdims select_last_index", |n| {
        arg_extreme(n, true)
    }),
    one("ArgMin", "axis keepdims select_last_index", |n| {
        arg_extreme(n, false)
    }),
    one("Compress", "axis", |n| {
        let (x, axis) = along_or_flat(n);
        Ok(x.gather(n.input(1).apply(Op::NonZero, &[]).squeeze(&[0]), axis))
    }),
    one("Gather", "axis", |n| n.pass(Op::Gather { axis: n.axis(0) })),
    one("GatherElements", "axis", |n| {
        n.pass(Op::GatherElements { axis: n.axis(0) })
    }),
    one("GatherND", "batch_dims", |n| {
        n.pass(Op::GatherNd {
            batch_dims: n.count("batch_dims").unwrap_or(0),
        })
    }),
    one("NonMaxSuppression", "center_point_box", non_max_suppression),
    one("NonZero", "", |n| n.pass(Op::NonZero)),
    one("ReverseSequence", "batch_axis time_axis", reverse_sequence),
    one("Scatter", "axis", |n| {
        n.pass(Op::ScatterElements {
            axis: n.axis(0),
            combine: None,
        })
    }),
    one("ScatterElements", "axis reduction", |n| {
        n.pass(Op::ScatterElements {
            axis: n.axis(0),
            combine: reduction(n)?,
        })
    }),
    one("ScatterND", "reduction", |n| {
        n.pass(Op::ScatterNd {
            combine: reduction(n)?,
        })
    }),
    one("TensorScatter", "axis mode", tensor_scatter),
    many("TopK", "axis k largest sorted", |n| {
        let k = n.int("k").map_or_else(|| n.input(1), |k| n.vector(&[k]));
        Ok(n.node(
            Op::TopK {
                axis: n.axis(-1),
                greatest: n.flag("largest", true),
            },
            &[n.input(0), k],
        ))
    }),
    many("Unique", "axis sorted", |n| {
        let (x, axis) = along_or_flat(n);
        Ok(n.node(
            Op::Unique {
                axis,
                sorted: n.flag("sorted", true),
            },
            &[x],
        ))
    }),
];

/// Without an axis, the input counts as a vector.
fn along_or_flat<'a>(n: &Node<'_, 'a>) -> (Term<'a>, i64) {
    n.int("axis").map_or_else(
        || (n.input(0).reshape(list![-1]), 0),
        |axis| (n.input(0), axis),
    )
}

fn arg_extreme<'a>(n: &Node<'_, 'a>, greatest: bool) -> Result<Term<'a>> {
    let axis = n.axis(0);
    let indices = n.pass(Op::ArgExtreme {
        axis,
        greatest,
        last: n.flag("select_last_index", false),
    })?;
    Ok(if n.flag("keepdims", true) {
        indices
    } else {
        indices.squeeze(&[axis])
    })
}

fn reduction(n: &Node<'_, '_>) -> Result<Option<BinaryOp>> {
    n.choice("reduction", REDUCTIONS)
}

fn non_max_suppression<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let given = |index: usize| {
        n.optional(index)
            .filter(|limit| limit.fixed_size(0) != Some(0))
    };
    let most = given(2).unwrap_or_else(|| n.number(DType::I64, 0.0));
    let overlap = given(3).unwrap_or_else(|| n.number(n.input(0).dtype(), 0.0));
    let operands: Vec<_> = [n.input(0), n.input(1), most, overlap]
        .into_iter()
        .chain(given(4))
        .collect();
    Ok(n.apply(
        Op::NonMaxSuppression {
            centred: n.flag("center_point_box", false),
        },
        &operands,
    ))
}

fn reverse_sequence<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, batch, axis) = (
        n.input(0),
        n.int("batch_axis").unwrap_or(1),
        n.int("time_axis").unwrap_or(0),
    );
    ensure!(
        matches!((batch, axis), (0, 1) | (1, 0)),
        "the batch and time axes must be 0 and 1, in either order"
    );
    let (times, lengths) = (
        x.size(axis).range_from(0).aligned(x, axis),
        n.input(1).aligned(x, batch),
    );
    let sources = (lengths - 1 - times).when(times.less(lengths), times);
    Ok(x.apply(
        Op::GatherElements { axis },
        &[sources.expand(list![x.shape()])],
    ))
}

fn tensor_scatter<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (cache, update, axis) = (n.input(0), n.input(1), n.axis(-2));
    let places = update.size(axis).range_from(0).aligned(update, axis);
    let mut places = places.plus(n.optional(2).map(|starts| starts.aligned(update, 0)));
    if n.choice("mode", &[("linear", false), ("circular", true)])? {
        places = places.binary(BinaryOp::Mod, cache.size(axis));
    }
    Ok(cache.apply(
        Op::ScatterElements {
            axis,
            combine: None,
        },
        &[places.expand(list![update.shape()]), update],
    ))
}
