//! Index tensors that count up by one, as positions do.

use super::pattern::{LARGEST_SEARCHED, either};
use super::sweep::{Node, Sweep};
use crate::op::{BinaryOp, resolve_axis, resolve_slices};
use crate::{DType, Dim, Fact, Graph, Op, Tensor, ValueId};

/// How many nodes may lie between the counting and its use.
const FARTHEST: usize = 5;

/// Turns a gather of consecutive indices into a slice.
pub fn gather_as_slice(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::Gather { axis }, &[x, indices]) = (node.op, node.operands) else {
        return None;
    };
    let shape = sweep.fact(x).shape()?;
    let axis = resolve_axis(*axis, shape.len()).ok()?;
    let start = first(sweep, indices).filter(|start| Dim::from(0).is_at_most(start))?;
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
pub fn never_negative(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::Binary(BinaryOp::GreaterOrEqual), &[positions, bound]) = (node.op, node.operands)
    else {
        return None;
    };
    if sweep.fact(bound).scalar() != Some(0.0)
        || !Dim::from(0).is_at_most(&first(sweep, positions)?)
    {
        return None;
    }
    let truth = sweep.add_constant(Tensor::scalar(true))?;
    sweep.expand(truth, &sweep.shape_of(node.result)?)
}

/// The first element, if each of the others is one more than that before it.
fn first(graph: &Graph, value: ValueId) -> Option<Dim> {
    let Progression { start, step } = progression(graph, value, FARTHEST)?;
    (step == 1 && start.follows_from_inputs()).then_some(start)
}

/// Element `i`, in row-major order, is `start + i * step`.
struct Progression {
    start: Dim,
    step: i64,
}

fn progression(graph: &Graph, value: ValueId, reach: usize) -> Option<Progression> {
    let reach = reach
        .checked_sub(1)
        .filter(|_| matches!(graph.fact(value).dtype(), DType::I64 | DType::I32))?;
    let of = |operand| progression(graph, operand, reach);
    let single = |value| {
        <[Dim; 1]>::try_from(graph.fact(value).elements()?)
            .ok()
            .map(|[element]| element)
    };
    match graph.definition(value)? {
        (Op::Constant(constant), _) if constant.byte_length() <= LARGEST_SEARCHED => {
            let elements = constant.load().ok()?.to_ints().ok()?;
            let counts_up = elements
                .windows(2)
                .all(|pair| pair[0].checked_add(1) == Some(pair[1]));
            Some(Progression {
                start: Dim::from(*elements.first().filter(|_| counts_up)?),
                step: 1,
            })
        }
        (Op::Range, &[start, _, step]) => Some(Progression {
            start: single(start)?,
            step: single(step)?.fixed()?,
        }),
        (Op::Binary(BinaryOp::Mul), &[a, b]) => either([a, b], |x, factor| {
            let (factor, x) = (single(factor)?.fixed()?, of(x)?);
            Some(Progression {
                start: x.start * factor,
                step: x.step.checked_mul(factor)?,
            })
        }),
        (Op::Binary(BinaryOp::Add), &[a, b]) => either([a, b], |outer, inner| {
            if let Some(shift) = single(inner) {
                return of(outer).map(|outer| Progression {
                    start: outer.start + shift,
                    ..outer
                });
            }
            // The starts of rows plus the offsets within one.
            let row = graph.fact(inner).shape()?;
            let row = &row[row.iter().position(|size| !size.is(1))?..];
            graph
                .fact(outer)
                .shape()?
                .iter()
                .rev()
                .take(row.len())
                .all(|size| size.is(1))
                .then_some(())?;
            let (outer, inner) = (of(outer)?, of(inner)?);
            let is_seamless = (row.iter().product::<Dim>() * inner.step).is(outer.step);
            is_seamless.then(|| Progression {
                start: outer.start + inner.start,
                step: inner.step,
            })
        }),
        (Op::Slice, [x, bounds @ ..]) => {
            let shape = graph.fact(*x).shape()?;
            let bounds: Vec<&Fact> = bounds.iter().map(|&bound| graph.fact(bound)).collect();
            let slice = resolve_slices(shape, &bounds).ok()??.pop()?;
            let is_row = shape.iter().rev().skip(1).all(|size| size.is(1)) && slice.step == Some(1);
            let x = of(*x).filter(|_| is_row)?;
            Some(Progression {
                start: x.start + slice.start * x.step,
                ..x
            })
        }
        (op, [x, ..]) if op.only_reshapes() => of(*x),
        _ => None,
    }
}
