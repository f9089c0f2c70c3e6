//! Index tensors that count up by one, as positions do.

use super::pattern::{LARGEST_SEARCHED, either_order};
use super::sweep::{NodeView, Sweep};
use crate::op::{BinaryOp, resolve_axis, resolve_slices};
use crate::{DType, Dim, Fact, Graph, Op, Tensor, ValueId};

/// How many nodes may lie between the counting and its use.
const FARTHEST: usize = 5;

/// Turns a gather of consecutive indices into a slice.
pub fn gather_as_slice(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Gather { axis }, &[x, indices]) = (node.op, node.operands) else {
        return None;
    };
    let shape = sweep.fact(x).shape()?;
    let axis = resolve_axis(*axis, shape.len()).ok()?;
    let start = non_negative_start(sweep, indices)?;
    let end = &start + sweep.fact(indices).shape()?.iter().product::<Dim>();
    // A slice stops at the end, where a gather fails. If sizes decide which, the reshape below
    // fails in its place.
    if end.fixed().is_some() && !end.is_at_most(&shape[axis]) {
        return None;
    }
    let rows = sweep.slice(x, axis, [start, end, 1.into()])?;
    sweep.reshape(rows, &sweep.shape_of(node.result)?)
}

/// Answers `positions >= 0`, with which exporters spell a mask that hides nothing.
pub fn never_negative(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Binary(BinaryOp::GreaterOrEqual), &[positions, bound]) = (node.op, node.operands)
    else {
        return None;
    };
    if sweep.fact(bound).scalar() != Some(0.0) || non_negative_start(sweep, positions).is_none() {
        return None;
    }
    let truth = sweep.add_constant(Tensor::scalar(true))?;
    sweep.expand(truth, &sweep.shape_of(node.result)?)
}

/// The first element, if it is not negative and each of the others is one more than that before it.
pub fn non_negative_start(graph: &Graph, value: ValueId) -> Option<Dim> {
    let Progression { start, step } = progression(graph, value, FARTHEST)?;
    let is_suitable = step == 1 && start.follows_from_inputs() && Dim::from(0).is_at_most(&start);
    is_suitable.then_some(start)
}

/// Element `i`, in row-major order, is `start + i * step`.
struct Progression {
    start: Dim,
    step: i64,
}

/// The progression that an integer tensor holds, if that shows within `reach` nodes.
fn progression(graph: &Graph, value: ValueId, reach: usize) -> Option<Progression> {
    if reach == 0 || !matches!(graph.fact(value).dtype(), DType::I64 | DType::I32) {
        return None;
    }
    let reach = reach - 1;
    match graph.definition(value)? {
        (Op::Constant(constant), _) if constant.byte_length() <= LARGEST_SEARCHED => {
            let elements = constant.load().ok()?.to_ints().ok()?;
            let start = Dim::from(*elements.first()?);
            let counts_up = elements
                .windows(2)
                .all(|pair| pair[0].checked_add(1) == Some(pair[1]));
            counts_up.then_some(Progression { start, step: 1 })
        }
        (Op::Range, &[start, _limit, delta]) => Some(Progression {
            start: graph.single_element(start)?,
            step: graph.single_element(delta)?.fixed()?,
        }),
        (Op::Binary(BinaryOp::Mul), &[a, b]) => either_order([a, b], |x, factor| {
            let factor = graph.single_element(factor)?.fixed()?;
            let x = progression(graph, x, reach)?;
            Some(Progression {
                start: x.start * factor,
                step: x.step.checked_mul(factor)?,
            })
        }),
        (Op::Binary(BinaryOp::Add), &[a, b]) => either_order([a, b], |outer, inner| {
            progression_of_sum(graph, outer, inner, reach)
        }),
        (Op::Slice, &[x, ref bounds @ ..]) => {
            let shape = graph.fact(x).shape()?;
            let bounds: Vec<&Fact> = bounds.iter().map(|&bound| graph.fact(bound)).collect();
            let last_axis = resolve_slices(shape, &bounds).ok()??.pop()?;
            let is_one_row = shape.iter().rev().skip(1).all(|size| size.is(1));
            if !is_one_row || last_axis.step != Some(1) {
                return None;
            }
            let Progression { start, step } = progression(graph, x, reach)?;
            Some(Progression {
                start: start + last_axis.start * step,
                step,
            })
        }
        (op, &[x, ..]) if op.only_reshapes() => progression(graph, x, reach),
        _ => None,
    }
}

/// The progression in `outer + inner`, where `inner` is one number, or else holds the offsets
/// within a row, and `outer` the start of each row.
fn progression_of_sum(
    graph: &Graph,
    outer: ValueId,
    inner: ValueId,
    reach: usize,
) -> Option<Progression> {
    if let Some(shift) = graph.single_element(inner) {
        let Progression { start, step } = progression(graph, outer, reach)?;
        return Some(Progression {
            start: start + shift,
            step,
        });
    }

    // The starts must not vary along the axes of a row.
    let inner_shape = graph.fact(inner).shape()?;
    let first_row_axis = inner_shape.iter().position(|size| !size.is(1))?;
    let row_shape = &inner_shape[first_row_axis..];
    let outer_shape = graph.fact(outer).shape()?;
    if !outer_shape
        .iter()
        .rev()
        .take(row_shape.len())
        .all(|size| size.is(1))
    {
        return None;
    }

    // Each row must go on where the one before it ends.
    let starts = progression(graph, outer, reach)?;
    let offsets = progression(graph, inner, reach)?;
    let row_span = row_shape.iter().product::<Dim>() * offsets.step;
    if !row_span.is(starts.step) {
        return None;
    }
    Some(Progression {
        start: starts.start + offsets.start,
        step: offsets.step,
    })
}
