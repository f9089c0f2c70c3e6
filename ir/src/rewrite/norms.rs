//! Norms are recognised in three steps: an RMS norm, which is a layer norm if its operand is
//! centred, and which then takes in its scale and bias.

use super::pattern::{as_attribute, either_order};
use super::sweep::{NodeView, Sweep};
use crate::op::{BinaryOp, Norm, ReduceOp, UnaryOp, resolve_axis};
use crate::{Graph, Op, ValueId};

/// Recognises `x / sqrt(mean(x * x) + epsilon)`.
pub fn fuse_rms_norm(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (x, norm) = match (node.op, node.operands) {
        (Op::Binary(BinaryOp::Div), &[x, root]) => {
            let radicand = sweep.as_unary(root, UnaryOp::Sqrt)?;
            (x, mean_square(sweep, x, radicand)?)
        }
        (Op::Binary(BinaryOp::Mul), &[a, b]) => either_order([a, b], |x, factor| {
            let radicand = under_inverse_root(sweep, factor)?;
            Some((x, mean_square(sweep, x, radicand)?))
        })?,
        _ => return None,
    };
    if !sweep.same_type(x, node.result) {
        return None;
    }
    sweep.add(Op::RmsNorm(norm), &[x])
}

/// `y`, if the value is `y ^ -0.5` or `1 / sqrt(y)`.
fn under_inverse_root(graph: &Graph, value: ValueId) -> Option<ValueId> {
    if let Some([base, exponent]) = graph.as_binary(value, BinaryOp::Pow) {
        return (graph.fact(exponent).scalar() == Some(-0.5)).then_some(base);
    }
    let root = graph.as_unary(value, UnaryOp::Reciprocal)?;
    graph.as_unary(root, UnaryOp::Sqrt)
}

/// The axes and epsilon, if `sum` is `mean(x * x) + epsilon`.
fn mean_square(graph: &Graph, x: ValueId, sum: ValueId) -> Option<Norm> {
    let (mean, epsilon) = match graph.as_binary(sum, BinaryOp::Add) {
        Some(terms) => either_order(terms, |mean, epsilon| {
            Some((mean, graph.fact(epsilon).scalar()?))
        })?,
        None => (sum, 0.0),
    };
    let (square, axis) = as_trailing_mean(graph, mean)?;
    let epsilon = as_attribute(graph.fact(x).dtype(), epsilon)?;
    let is_square_of_x = graph.as_binary(square, BinaryOp::Mul)? == [x, x];
    (is_square_of_x && epsilon >= 0.0).then(|| Norm::new(axis, epsilon))
}

/// The operand and the first axis, counted from the back, of a mean over trailing axes that keeps
/// them.
fn as_trailing_mean(graph: &Graph, value: ValueId) -> Option<(ValueId, i64)> {
    let (Op::Reduce(reduce), [x, listed @ ..]) = graph.definition(value)? else {
        return None;
    };
    let listed = match listed.first() {
        Some(&axes) => Some(graph.fact(axes).ints()?),
        None => None,
    };
    let rank = graph.fact(*x).rank()?;
    let axes = reduce.axes(listed.as_deref(), rank).ok()?;
    let are_trailing = axes.first() == Some(&(rank - axes.len()));
    if reduce.op != ReduceOp::Mean || !reduce.keep_dims || !are_trailing {
        return None;
    }
    Some((*x, -(axes.len() as i64)))
}

/// Recognises the RMS norm of `x - mean(x)`.
pub fn fuse_layer_norm(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::RmsNorm(norm), [deviation, scale @ ..]) = (node.op, node.operands) else {
        return None;
    };
    let [x, mean] = sweep.as_binary(*deviation, BinaryOp::Sub)?;
    if as_trailing_mean(sweep, mean)? != (x, norm.axis) {
        return None;
    }
    sweep.add(Op::LayerNorm(*norm), &[&[x], scale].concat())
}

/// Makes a constant factor a norm's scale, and then a constant term its bias. Each must have the
/// shape of the axes that are normalised.
pub fn scale_and_bias(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::Binary(function), &[a, b]) = (node.op, node.operands) else {
        return None;
    };
    let (normalised, weights, row_shape) = either_order([a, b], |normalised, weights| {
        // A norm with one operand still lacks its scale, and one with two its bias.
        let norm = match (function, sweep.definition(normalised)?) {
            (BinaryOp::Mul, (Op::LayerNorm(norm) | Op::RmsNorm(norm), [_])) => norm,
            (BinaryOp::Add, (Op::LayerNorm(norm), [_, _])) => norm,
            _ => return None,
        };
        let shape = sweep.fact(normalised).shape()?;
        let row_shape = &shape[resolve_axis(norm.axis, shape.len()).ok()?..];
        let leading = sweep.fact(weights).shape()?.strip_suffix(row_shape)?;
        let can_absorb = leading.iter().all(|size| size.is(1))
            && sweep.same_type(normalised, node.result)
            && sweep.constant(weights).is_some()
            && sweep.reader_count(normalised) <= 1;
        can_absorb.then(|| (normalised, weights, row_shape.to_vec()))
    })?;
    let (op, operands) = sweep.definition(normalised)?;
    let op = op.clone();
    let mut operands = operands.to_vec();
    operands.push(sweep.reshape(weights, &row_shape)?);
    sweep.add(op, &operands)
}
