//! Operators that find indices, or that move elements by them.

use tindra_ir::op::BinaryOp;
use tindra_ir::{DType, Op};

use super::spellings::REDUCTIONS;
use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::import::{InputSlot, Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("ArgMax", "axis keepdims select_last_index", |n| {
        arg_extreme(n, true)
    }),
    one("ArgMin", "axis keepdims select_last_index", |n| {
        arg_extreme(n, false)
    }),
    one("Compress", "axis", |n| {
        let (x, axis) = along_or_flat(n);
        let [_input, condition] = n.required_inputs();
        // As in ONNX Runtime, a condition may be longer than the axis.
        let condition = condition.slice(0, 0, x.size(axis));
        let selected = condition.apply(Op::NonZero, &[]).squeeze(&[0]);
        Ok(x.gather(selected, axis))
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
    many("TopK", "axis k largest sorted", top_k).ignoring("sorted"),
    many("Unique", "axis sorted", |n| {
        let (x, axis) = along_or_flat(n);
        let sorted = n.flag("sorted", true);
        Ok(n.node(Op::Unique { axis, sorted }, &[x]))
    }),
];

/// The first input and the axis to work along. Without an axis, the input counts as a vector.
fn along_or_flat<'a>(n: &Node<'_, 'a>) -> (Term<'a>, i64) {
    match n.int("axis") {
        Some(axis) => (n.first_input(), axis),
        None => (n.first_input().reshape(list![-1]), 0),
    }
}

fn top_k<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let [x, k] = n.input_slots();
    // Before opset 10, `k` was an attribute.
    let k = match n.int("k") {
        Some(k) => n.vector(&[k]),
        None => k.required(),
    };
    let op = Op::TopK {
        axis: n.axis(-1),
        greatest: n.flag("largest", true),
    };
    Ok(n.node(op, &[x.required(), k]))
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
    let [boxes, scores] = n.required_inputs();
    let [max_output_boxes_per_class, iou_threshold, score_threshold] =
        n.input_slots_from(2).map(InputSlot::non_empty);
    let max_boxes = max_output_boxes_per_class.unwrap_or_else(|| n.number(DType::I64, 0.0));
    let iou_threshold = iou_threshold.unwrap_or_else(|| n.number(boxes.dtype(), 0.0));
    let op = Op::NonMaxSuppression {
        centred: n.flag("center_point_box", false),
    };
    Ok(boxes.apply_with_optional(op, &[scores, max_boxes, iou_threshold], score_threshold))
}

fn reverse_sequence<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [input, sequence_lens] = n.required_inputs();
    let batch_axis = n.int("batch_axis").unwrap_or(1);
    let time_axis = n.int("time_axis").unwrap_or(0);
    ensure!(
        matches!((batch_axis, time_axis), (0, 1) | (1, 0)),
        "the batch and time axes must be 0 and 1, in either order"
    );
    let times = input
        .size(time_axis)
        .range_from(0)
        .aligned(input, time_axis);
    let lengths = sequence_lens.aligned(input, batch_axis);
    // The steps beyond a sequence's length stay where they are.
    let sources = (lengths - 1 - times).when(times.less(lengths), times);
    let indices = sources.expand(list![input.shape()]);
    Ok(input.apply(Op::GatherElements { axis: time_axis }, &[indices]))
}

fn tensor_scatter<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([past_cache, update], [write_indices]) = n.required_and_optional();
    let axis = n.axis(-2);
    let mut positions = update.size(axis).range_from(0).aligned(update, axis);
    if let Some(write_indices) = write_indices {
        positions = positions + write_indices.aligned(update, 0);
    }
    let is_circular = n.choice("mode", &[("linear", false), ("circular", true)])?;
    if is_circular {
        positions = positions.binary(BinaryOp::Mod, past_cache.size(axis));
    }
    let indices = positions.expand(list![update.shape()]);
    let scatter = Op::ScatterElements {
        axis,
        combine: None,
    };
    Ok(past_cache.apply(scatter, &[indices, update]))
}
