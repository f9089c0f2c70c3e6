//! Operators that combine the elements along some axes.

use tindra_ir::Op;
use tindra_ir::op::{Cumulate, CumulateOp, Reduce, ReduceOp};

use super::elementwise::formula;
use super::{Operator, one};
use crate::error::Result;
use crate::import::{Node, Term, list};

const ATTRIBUTES: &str = "axes keepdims noop_with_empty_axes";

pub const TABLE: &[Operator] = &[
    one("CumProd", "exclusive reverse", |n| {
        n.pass(cumulate(n, CumulateOp::Product))
    }),
    one("CumSum", "exclusive reverse", |n| {
        n.pass(cumulate(n, CumulateOp::Sum))
    }),
    one("Hardmax", "axis", |n| along_axis(n, hardmax)),
    one("LogCumSumExp", "axis", |n| {
        Ok(n.input(0).apply(
            cumulate(n, CumulateOp::LogSumExp),
            &[n.optional(1).unwrap_or_else(|| n.vector(&[n.axis(0)]))],
        ))
    }),
    one("LogSoftmax", "axis", |n| along_axis(n, log_softmax)),
    one("ReduceL1", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Sum, n.input(0).abs()))
    }),
    one("ReduceL2", ATTRIBUTES, |n| {
        Ok(formula(n.input(0), |x| {
            reduce(n, ReduceOp::Sum, x * x).sqrt()
        }))
    }),
    one("ReduceLogSum", ATTRIBUTES, |n| {
        Ok(formula(n.input(0), |x| reduce(n, ReduceOp::Sum, x).ln()))
    }),
    one("ReduceLogSumExp", ATTRIBUTES, |n| {
        Ok(formula(n.input(0), |x| log_sum_exp(n, x)))
    }),
    one("ReduceMax", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Max, n.input(0)))
    }),
    one("ReduceMean", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Mean, n.input(0)))
    }),
    one("ReduceMin", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Min, n.input(0)))
    }),
    one("ReduceProd", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Product, n.input(0)))
    }),
    one("ReduceSum", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Sum, n.input(0)))
    }),
    one("ReduceSumSquare", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Sum, n.input(0) * n.input(0)))
    }),
    one("Softmax", "axis", |n| {
        along_axis(n, |x, axis| x.apply(Op::Softmax { axis }, &[]))
    }),
];

fn reduce<'a>(n: &Node<'_, 'a>, op: ReduceOp, x: Term<'a>) -> Term<'a> {
    reduce_keeping(n, op, x, n.flag("keepdims", true))
}

fn reduce_keeping<'a>(n: &Node<'_, 'a>, op: ReduceOp, x: Term<'a>, keep_dims: bool) -> Term<'a> {
    let mut reduce = Reduce::new(op, keep_dims);
    let empty_means_all = !n.flag("noop_with_empty_axes", false);
    match n
        .ints_or_input("axes", 1)
        .filter(|axes| axes.fixed_size(0) != Some(0))
    {
        Some(axes) => {
            reduce.empty_means_all = empty_means_all && axes.fixed_size(0).is_none();
            x.apply(Op::Reduce(reduce), &[axes])
        }
        None if empty_means_all => x.apply(Op::Reduce(reduce), &[]),
        None => x,
    }
}

fn log_sum_exp<'a>(n: &Node<'_, 'a>, x: Term<'a>) -> Term<'a> {
    let greatest = reduce_keeping(n, ReduceOp::Max, x, true);
    let shift = greatest.when(greatest.abs().less(f64::INFINITY), 0);
    reduce(n, ReduceOp::Sum, (x - shift).exp()).ln() + reduce(n, ReduceOp::Max, shift)
}

fn cumulate(n: &Node<'_, '_>, op: CumulateOp) -> Op {
    let mut cumulate = Cumulate::new(op);
    (cumulate.exclusive, cumulate.reverse) = (n.flag("exclusive", false), n.flag("reverse", false));
    Op::Cumulate(cumulate)
}

fn hardmax(x: Term<'_>, axis: i64) -> Term<'_> {
    let first = x.apply(
        Op::ArgExtreme {
            axis,
            greatest: true,
            last: false,
        },
        &[],
    );
    first
        .equals(x.size(axis).range_from(0).aligned(x, axis))
        .cast(x.dtype())
}

pub fn log_softmax(x: Term<'_>, axis: i64) -> Term<'_> {
    formula(x, |x| {
        let shifted = x - x.reduce(ReduceOp::Max, &[axis], true);
        shifted - shifted.exp().reduce(ReduceOp::Sum, &[axis], true).ln()
    })
}

/// Before opset 13, the axis and all after it counted as one.
fn along_axis<'a>(n: &Node<'_, 'a>, function: fn(Term<'a>, i64) -> Term<'a>) -> Result<Term<'a>> {
    let (x, axis) = (n.input(0), n.axis(if n.opset < 13 { 1 } else { -1 }));
    let is_last = axis == -1 || x.rank().is_some_and(|rank| rank as i64 - 1 == axis);
    Ok(if n.opset >= 13 || is_last {
        function(x, axis)
    } else {
        function(x.flatten(axis), 1).reshape(list![x.shape()])
    })
}
