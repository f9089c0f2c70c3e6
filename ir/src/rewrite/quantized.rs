//! Keeps quantized values as integers through the operators that only move or select them.

use super::sweep::{NodeView, Sweep};
use crate::op::{BinaryOp, Cast, PoolOp, Quantization, resolve_axis};
use crate::{DType, Dim, Graph, Op, ValueId};

/// One constant scale and zero point for a whole tensor, with which integers turn into `f32` and
/// back again without loss and in the same order.
#[derive(PartialEq)]
struct LosslessParams {
    scale: f64,
    zero_point: f64,
    dtype: DType,
}

fn lossless_params(graph: &Graph, scale: ValueId, zero_point: ValueId) -> Option<LosslessParams> {
    let dtype = graph.fact(zero_point).dtype();
    if graph.fact(scale).dtype() != DType::F32 || !dtype.is_integer() || dtype.bits() > 16 {
        return None;
    }
    // A scale outside this range could overflow or underflow.
    let scale = graph.fact(scale).scalar()?;
    if !(1e-30..1e30).contains(&scale) {
        return None;
    }
    let zero_point = graph.fact(zero_point).scalar()?;
    Some(LosslessParams {
        scale,
        zero_point,
        dtype,
    })
}

/// The attributes, and the integers, scale and zero point, if the value is a `Dequantize`.
fn as_dequantized(graph: &Graph, value: ValueId) -> Option<(Quantization, [ValueId; 3])> {
    let (&Op::Dequantize(quantization), operands) = graph.definition(value)? else {
        return None;
    };
    Some((quantization, operands.try_into().ok()?))
}

/// Quantizing what was just dequantized with the same parameters gives the same integers.
pub fn round_trip(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Quantize(_), &[real, scale, zero_point]) = (node.op, node.operands) else {
        return None;
    };
    let (_, [integers, old_scale, old_zero_point]) = as_dequantized(sweep, real)?;
    let params = lossless_params(sweep, scale, zero_point)?;
    let old_params = lossless_params(sweep, old_scale, old_zero_point)?;
    (params == old_params).then_some(integers)
}

/// Lets an operator that only selects or rearranges elements work on the integers, and dequantizes
/// them afterwards. For constant weights, only selecting is worth that.
pub fn dequantize_last(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (&real, rest) = node.operands.split_first()?;
    let (quantization, [integers, scale, zero_point]) = as_dequantized(sweep, real)?;
    let selects = matches!(node.op, Op::Gather { .. } | Op::Slice);
    let rearranges = node.op.only_reshapes() || matches!(node.op, Op::Transpose(_));
    let is_worthwhile = selects || (rearranges && sweep.constant(integers).is_none());
    let dtype = sweep.fact(integers).dtype();
    if !is_worthwhile || !dtype.is_integer() || dtype.bits() != 8 {
        return None;
    }

    // The parameters must be the same for all elements, unless this looks up rows in a table.
    let is_per_tensor = lossless_params(sweep, scale, zero_point).is_some();
    let is_lookup = *node.op == Op::Gather { axis: 0 }
        && sweep.fact(real).rank() == Some(2)
        && quantization.block == 0
        && sweep.fact(scale).dtype() == DType::F32;
    if !is_per_tensor && !is_lookup {
        return None;
    }
    let moved = sweep.add_like(node.result, &[&[integers], rest].concat())?;
    if is_per_tensor || resolve_axis(quantization.axis, 2).ok()? == 1 {
        let dequantize = Op::Dequantize(Quantization::along(-1));
        return sweep.add(dequantize, &[moved, scale, zero_point]);
    }

    // Each row of the table has parameters of its own, which are looked up with it.
    let indices = rest[0];
    let scale = look_up_parameter(sweep, scale, indices)?;
    let zero_point = look_up_parameter(sweep, zero_point, indices)?;
    let floats = sweep.add(Op::Cast(Cast::to(DType::F32)), &[moved])?;
    let steps = sweep.binary(BinaryOp::Sub, floats, zero_point)?;
    sweep.binary(BinaryOp::Mul, steps, scale)
}

/// The scales or zero points of a table's rows at `indices`, as `f32` that broadcast along a row.
fn look_up_parameter(
    sweep: &mut Sweep<'_, '_>,
    parameter: ValueId,
    indices: ValueId,
) -> Option<ValueId> {
    let count: Dim = sweep.fact(parameter).shape()?.iter().product();
    let column = sweep.reshape(parameter, &[count.clone(), 1.into()])?;
    let selected = if count.is(1) {
        sweep.reshape(column, &[])?
    } else {
        sweep.add(Op::Gather { axis: 0 }, &[column, indices])?
    };
    sweep.add(Op::Cast(Cast::to(DType::F32)), &[selected])
}

/// Quantizes the dequantized operands of a concatenation or a maximum pool, and lets it work on the
/// integers.
pub fn quantize_first(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Quantize(_), &[real, scale, zero_point]) = (node.op, node.operands) else {
        return None;
    };
    let (op, operands) = sweep.definition(real)?;
    let only_selects = match op {
        Op::Concat { .. } => true,
        Op::Pool(pool) => pool.op == PoolOp::Max,
        _ => false,
    };
    if !only_selects || sweep.reader_count(real) > 1 {
        return None;
    }
    if lossless_params(sweep, scale, zero_point)?.dtype.bits() != 8 {
        return None;
    }
    for &operand in operands {
        let (_, [_, own_scale, own_zero_point]) = as_dequantized(sweep, operand)?;
        lossless_params(sweep, own_scale, own_zero_point)?;
    }

    let mut integers = operands.to_vec();
    for operand in &mut integers {
        *operand = sweep.add(node.op.clone(), &[*operand, scale, zero_point])?;
    }
    sweep.add_like(real, &integers)
}
