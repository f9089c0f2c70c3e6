//! Nodes that do nothing, or that have a cheaper spelling.

use super::pattern::either_order;
use super::sweep::{NodeView, Sweep};
use crate::op::{BinaryOp, UnaryOp, resolve_axis, resolve_slices};
use crate::{DType, Dim, Fact, Graph, Op, ValueId};

/// Removes a conversion, reshape, broadcast or transpose that changes nothing.
pub fn same_value(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let &x = node.operands.first()?;
    let is_same = match node.op {
        Op::Identity => true,
        // A saturating cast turns this type's infinities into numbers.
        Op::Cast(cast) => cast.to == sweep.fact(x).dtype() && cast.to != DType::F8E5M2,
        Op::Transpose(permutation) => sweep
            .fact(x)
            .rank()
            .is_some_and(|rank| permutation.iter().copied().eq(0..rank)),
        Op::Concat { .. } => node.operands.len() == 1,
        op => (op.only_reshapes() || *op == Op::Expand) && sweep.same_type(x, node.result),
    };
    is_same.then_some(x)
}

/// Removes `x + 0`, `x * 1`, a choice with a constant condition and their like, where the shape
/// stays.
pub fn neutral_operand(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let is_bool = sweep.fact(node.result).dtype() == DType::Bool;
    let keeps_type = |x: ValueId| sweep.same_type(x, node.result).then_some(x);
    let (function, a, b) = match (node.op, node.operands) {
        (Op::Where, &[condition, a, b]) => {
            let holds = sweep.fill_value(condition)? != 0.0;
            return keeps_type(if holds { a } else { b });
        }
        (Op::Binary(function), &[a, b]) => (*function, a, b),
        _ => return None,
    };
    let neutral = match function {
        BinaryOp::Add | BinaryOp::Sub | BinaryOp::Or | BinaryOp::Xor => 0.0,
        BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow => 1.0,
        BinaryOp::And if is_bool => 1.0,
        _ => return None,
    };
    let without = |x, other| {
        let x = keeps_type(x)?;
        let number = sweep.fill_value(other)?;
        // `-0 + 0` is 0, and a division or an angle can tell that from -0.
        let clears_sign = match function {
            BinaryOp::Add => number.is_sign_positive(),
            BinaryOp::Sub => number.is_sign_negative(),
            _ => false,
        };
        let changes_x = clears_sign && may_be_negative_zero(sweep, x);
        (number == neutral && !changes_x).then_some(x)
    };
    if function.is_commutative() {
        either_order([a, b], without)
    } else {
        without(a, b)
    }
}

/// Whether a value can hold a zero whose sign is defined, and negative. That of a sum of products
/// is left to rounding.
fn may_be_negative_zero(graph: &Graph, x: ValueId) -> bool {
    let sums_products = |op: &Op| matches!(op, Op::MatMul(_) | Op::Conv(_) | Op::ConvTranspose(_));
    graph.fact(x).dtype().is_float() && graph.first_operand_if(x, sums_products).is_none()
}

/// Removes a slice that keeps everything in order.
pub fn whole_slice(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Slice, [x, bounds @ ..]) = (node.op, node.operands) else {
        return None;
    };
    if !sweep.same_type(*x, node.result) {
        return None;
    }
    let bounds: Vec<&Fact> = bounds.iter().map(|&bound| sweep.fact(bound)).collect();
    let slices = resolve_slices(sweep.fact(*x).shape()?, &bounds).ok()??;
    slices
        .iter()
        .all(|slice| slice.step == Some(1))
        .then_some(*x)
}

/// Leaves out of a concatenation the operands that add nothing to it.
pub fn empty_parts(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let Op::Concat { axis } = node.op else {
        return None;
    };
    let axis = resolve_axis(*axis, sweep.fact(node.result).rank()?).ok()?;
    let is_empty = |part: ValueId| {
        sweep
            .fact(part)
            .shape()
            .is_some_and(|shape: &[Dim]| shape[axis].is(0))
    };
    let parts: Vec<ValueId> = node
        .operands
        .iter()
        .copied()
        .filter(|&part| !is_empty(part))
        .collect();
    sweep.add(node.op.clone(), &parts)
}

/// Turns `x ^ 2` into `x * x`, and `1 / x` into the reciprocal.
pub fn cheaper_arithmetic(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Binary(function), &[a, b]) = (node.op, node.operands) else {
        return None;
    };
    if !sweep.fact(a).dtype().is_float() {
        return None;
    }
    let is_number = |value, number| sweep.fact(value).scalar() == Some(number);
    let keeps_type = |x| sweep.same_type(x, node.result);
    match function {
        BinaryOp::Pow if is_number(b, 2.0) && keeps_type(a) => sweep.binary(BinaryOp::Mul, a, a),
        BinaryOp::Div if is_number(a, 1.0) && keeps_type(b) => {
            sweep.add(Op::Unary(UnaryOp::Reciprocal), &[b])
        }
        _ => None,
    }
}
