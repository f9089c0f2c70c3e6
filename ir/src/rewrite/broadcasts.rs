//! Delays broadcasts, so that less is computed.

use super::pattern::is_elementwise;
use super::sweep::{NodeView, Sweep};
use crate::op::BinaryOp;
use crate::{Op, ValueId};

/// Computes element-wise operators on operands that are not yet broadcast, and broadcasts the
/// result if need be.
pub fn expand_last(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let is_expanded = |&operand: &ValueId| sweep.unexpanded(operand) != operand;
    let can_broadcast = is_elementwise(node.op) || *node.op == Op::Expand;
    if !can_broadcast || !node.operands.iter().any(is_expanded) {
        return None;
    }
    // Integer division fails on a zero. If the zero is broadcast to an empty shape, the original
    // graph never divides by it, and the rewritten one would.
    let can_fail = matches!(
        node.op,
        Op::Binary(BinaryOp::Div | BinaryOp::Mod | BinaryOp::Fmod | BinaryOp::Pow)
    );
    if can_fail && sweep.fact(node.result).dtype().is_integer() {
        return None;
    }
    let shape = sweep.shape_of(node.result)?;
    let small: Vec<ValueId> = node
        .operands
        .iter()
        .map(|&operand| sweep.unexpanded(operand))
        .collect();
    let result = if *node.op == Op::Expand {
        small[0]
    } else {
        sweep.add(node.op.clone(), &small)?
    };
    sweep.expand(result, &shape)
}
