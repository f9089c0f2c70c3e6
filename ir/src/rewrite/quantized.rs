//! Keeps quantized values as integers through the operators that only move or select them.

use super::sweep::{Node, Sweep};
use crate::op::{BinaryOp, Cast, PoolOp, Quantization, resolve_axis};
use crate::{DType, Graph, Op, ValueId};

/// The scale and the zero point, if a conversion has one constant of each, and turns integers into
/// `f32` and back again without loss and in order.
fn grid(graph: &Graph, scale: ValueId, zero_point: ValueId) -> Option<(f64, f64, DType)> {
    let (scale, zero_point) = (graph.fact(scale), graph.fact(zero_point));
    let is_exact = scale.dtype() == DType::F32
        && zero_point.dtype().is_integer()
        && zero_point.dtype().bits() <= 16;
    let step = scale
        .scalar()
        .filter(|step| is_exact && (1e-30..1e30).contains(step))?;
    Some((step, zero_point.scalar()?, zero_point.dtype()))
}

fn as_dequantized(graph: &Graph, value: ValueId) -> Option<(Quantization, [ValueId; 3])> {
    let (&Op::Dequantize(spread), operands) = graph.definition(value)? else {
        return None;
    };
    Some((spread, operands.try_into().ok()?))
}

/// Quantizing what was just dequantized on the same grid gives the same integers.
pub fn round_trip(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::Quantize(_), &[real, scale, zero_point]) = (node.op, node.operands) else {
        return None;
    };
    let (_, [integers, old_scale, old_zero_point]) = as_dequantized(sweep, real)?;
    (grid(sweep, scale, zero_point)? == grid(sweep, old_scale, old_zero_point)?).then_some(integers)
}

/// Moves the integers, and dequantizes them afterwards. Of weights, only a selection is worth that.
pub fn dequantize_last(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (&real, rest) = node.operands.split_first()?;
    let (spread, [integers, scale, zero_point]) = as_dequantized(sweep, real)?;
    let selects = matches!(node.op, Op::Gather { .. } | Op::Slice);
    let moves = sweep.constant(integers).is_none()
        && (node.op.only_reshapes() || matches!(node.op, Op::Transpose(_)));
    if !(selects || moves)
        || sweep.fact(integers).dtype().bits() != 8
        || !sweep.fact(integers).dtype().is_integer()
    {
        return None;
    }
    let is_uniform = grid(sweep, scale, zero_point).is_some();
    let is_table = *node.op == Op::Gather { axis: 0 }
        && sweep.fact(real).rank() == Some(2)
        && spread.block == 0;
    if !(is_uniform || is_table && sweep.fact(scale).dtype() == DType::F32) {
        return None;
    }
    let moved = sweep.redo(node.result, &[&[integers], rest].concat())?;
    if is_uniform || resolve_axis(spread.axis, 2).ok()? == 1 {
        return sweep.add(
            Op::Dequantize(Quantization::along(-1)),
            &[moved, scale, zero_point],
        );
    }
    // Each row of the table has parameters of its own, which are looked up with it.
    let mut by_row = |parameter: ValueId| {
        let count = sweep
            .fact(parameter)
            .shape()?
            .iter()
            .product::<crate::Dim>();
        let column = sweep.reshape(parameter, &[count.clone(), 1.into()])?;
        let column = if count.is(1) {
            sweep.reshape(column, &[])?
        } else {
            sweep.add(node.op.clone(), &[column, rest[0]])?
        };
        sweep.add(Op::Cast(Cast::to(DType::F32)), &[column])
    };
    let (scale, zero_point) = (by_row(scale)?, by_row(zero_point)?);
    let floats = sweep.add(Op::Cast(Cast::to(DType::F32)), &[moved])?;
    let steps = sweep.binary(BinaryOp::Sub, floats, zero_point)?;
    sweep.binary(BinaryOp::Mul, steps, scale)
}

/// Quantizes the dequantized operands of a concatenation or a maximum pool, and lets it work on the
/// integers.
pub fn quantize_first(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::Quantize(_), &[real, scale, zero_point]) = (node.op, node.operands) else {
        return None;
    };
    let (op, operands) = sweep
        .definition(real)
        .filter(|_| sweep.reader_count(real) <= 1)?;
    let keeps_order =
        matches!(op, Op::Concat { .. }) || matches!(op, Op::Pool(pool) if pool.op == PoolOp::Max);
    let is_on_grid = |&x: &ValueId| {
        as_dequantized(sweep, x)
            .is_some_and(|(_, [_, scale, zero])| grid(sweep, scale, zero).is_some())
    };
    if !keeps_order
        || grid(sweep, scale, zero_point)?.2.bits() != 8
        || !operands.iter().all(is_on_grid)
    {
        return None;
    }
    let reals = operands.to_vec();
    let operands = reals
        .into_iter()
        .map(|x| sweep.add(node.op.clone(), &[x, scale, zero_point]));
    let integers: Vec<ValueId> = operands.collect::<Option<_>>()?;
    sweep.redo(real, &integers)
}
