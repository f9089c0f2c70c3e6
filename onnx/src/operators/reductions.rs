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
        let ([x], [axis]) = n.required_and_optional();
        let op = cumulate(n, CumulateOp::LogSumExp);
        let axis = axis.unwrap_or_else(|| n.vector(&[n.axis(0)]));
        Ok(x.apply(op, &[axis]))
    }),
    one("LogSoftmax", "axis", |n| along_axis(n, log_softmax)),
    one("ReduceL1", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Sum, n.first_input().abs()))
    }),
    one("ReduceL2", ATTRIBUTES, |n| {
        Ok(formula(n.first_input(), |x| {
            reduce(n, ReduceOp::Sum, x * x).sqrt()
        }))
    }),
    one("ReduceLogSum", ATTRIBUTES, |n| {
        Ok(formula(n.first_input(), |x| {
            reduce(n, ReduceOp::Sum, x).ln()
        }))
    }),
    one("ReduceLogSumExp", ATTRIBUTES, |n| {
        Ok(formula(n.first_input(), |x| log_sum_exp(n, x)))
    }),
    one("ReduceMax", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Max, n.first_input()))
    }),
    one("ReduceMean", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Mean, n.first_input()))
    }),
    one("ReduceMin", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Min, n.first_input()))
    }),
    one("ReduceProd", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Product, n.first_input()))
    }),
    one("ReduceSum", ATTRIBUTES, |n| {
        Ok(reduce(n, ReduceOp::Sum, n.first_input()))
    }),
    one("ReduceSumSquare", ATTRIBUTES, |n| {
        let data = n.first_input();
        Ok(reduce(n, ReduceOp::Sum, data * data))
    }),
    one("Softmax", "axis", |n| along_axis(n, softmax)),
];

/// Reduces `x` along the node's axes.
fn reduce<'a>(n: &Node<'_, 'a>, op: ReduceOp, x: Term<'a>) -> Term<'a> {
    reduce_keeping(n, op, x, n.flag("keepdims", true))
}

fn reduce_keeping<'a>(n: &Node<'_, 'a>, op: ReduceOp, x: Term<'a>, keep_dims: bool) -> Term<'a> {
    let [_data, axes] = n.input_slots();
    let mut reduce = Reduce::new(op, keep_dims);
    let empty_means_all = !n.flag("noop_with_empty_axes", false);
    match n.input_or_ints(axes, "axes") {
        Some(axes) if !axes.is_empty_list() => {
            // Only a list of unknown length can still turn out to be empty.
            reduce.empty_means_all = empty_means_all && axes.fixed_size(0).is_none();
            x.apply(Op::Reduce(reduce), &[axes])
        }
        _ if empty_means_all => x.apply(Op::Reduce(reduce), &[]),
        _ => x,
    }
}

fn log_sum_exp<'a>(n: &Node<'_, 'a>, x: Term<'a>) -> Term<'a> {
    // Subtracting the greatest element keeps the exponentials from overflowing.
    let greatest = reduce_keeping(n, ReduceOp::Max, x, true);
    let shift = greatest.when(greatest.abs().less(f64::INFINITY), 0);
    reduce(n, ReduceOp::Sum, (x - shift).exp()).ln() + reduce(n, ReduceOp::Max, shift)
}

fn cumulate(n: &Node<'_, '_>, op: CumulateOp) -> Op {
    let mut cumulate = Cumulate::new(op);
    cumulate.exclusive = n.flag("exclusive", false);
    cumulate.reverse = n.flag("reverse", false);
    Op::Cumulate(cumulate)
}

fn hardmax(x: Term<'_>, axis: i64) -> Term<'_> {
    let argmax = Op::ArgExtreme {
        axis,
        greatest: true,
        last: false,
    };
    // An empty axis has no greatest element. One more at its end is never the first of equals.
    let searched = match x.fixed_size(axis) {
        Some(1..) => x,
        _ => {
            let lowest = x.number(x.dtype(), f64::NEG_INFINITY);
            let after = x.sizes(axis, i64::MAX).slice(0, 1, i64::MAX);
            let lowest = lowest.expand(list![x.sizes(0, axis), 1, after]);
            x.apply(Op::Concat { axis }, &[lowest])
        }
    };
    let first_greatest = searched.apply(argmax, &[]);
    let positions = x.size(axis).range_from(0).aligned(x, axis);
    first_greatest.equals(positions).cast(x.dtype())
}

pub fn softmax(x: Term<'_>, axis: i64) -> Term<'_> {
    x.apply(Op::Softmax { axis }, &[])
}

pub fn log_softmax(x: Term<'_>, axis: i64) -> Term<'_> {
    formula(x, |x| {
        let shifted = x - x.reduce(ReduceOp::Max, &[axis], true);
        shifted - shifted.exp().reduce(ReduceOp::Sum, &[axis], true).ln()
    })
}

/// A function along one axis, such as [`softmax`].
type AxisFunction<'a> = fn(Term<'a>, i64) -> Term<'a>;

fn along_axis<'a>(n: &Node<'_, 'a>, function: AxisFunction<'a>) -> Result<Term<'a>> {
    let axis = n.axis(if n.opset < 13 { 1 } else { -1 });
    Ok(as_in_opset(n.opset, function, n.first_input(), axis))
}

/// Before opset 13, the axis and all after it counted as one.
pub fn as_in_opset<'a>(opset: i64, function: AxisFunction<'a>, x: Term<'a>, axis: i64) -> Term<'a> {
    let is_last = axis == -1 || x.rank().is_some_and(|rank| rank as i64 - 1 == axis);
    if opset >= 13 || is_last {
        function(x, axis)
    } else {
        function(x.flatten(axis), 1).reshape(list![x.shape()])
    }
}
