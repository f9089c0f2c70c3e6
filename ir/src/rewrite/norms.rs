//! Norms are recognised in three steps: an RMS norm, which is a layer norm if its operand is
//! centred, and which then takes in its scale and bias.

use super::pattern::{as_attribute, either};
use super::sweep::{Node, Sweep};
use crate::op::{BinaryOp, Norm, ReduceOp, UnaryOp, resolve_axis};
use crate::{Graph, Op, ValueId};

/// Recognises `x / sqrt(mean(x * x) + epsilon)`.
pub fn root_mean_square(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (x, norm) = match (node.op, node.operands) {
        (Op::Binary(BinaryOp::Div), &[x, root]) => (
            x,
            mean_square(sweep, x, sweep.as_unary(root, UnaryOp::Sqrt)?)?,
        ),
        (Op::Binary(BinaryOp::Mul), &[a, b]) => either([a, b], |x, factor| {
            Some((
                x,
                mean_square(sweep, x, under_inverse_root(sweep, factor)?)?,
            ))
        })?,
        _ => return None,
    };
    sweep
        .same_type(x, node.result)
        .then(|| sweep.add(Op::RmsNorm(norm), &[x]))?
}

fn under_inverse_root(graph: &Graph, value: ValueId) -> Option<ValueId> {
    match graph.as_binary(value, BinaryOp::Pow) {
        Some([base, exponent]) => (graph.fact(exponent).scalar() == Some(-0.5)).then_some(base),
        None => graph.as_unary(graph.as_unary(value, UnaryOp::Reciprocal)?, UnaryOp::Sqrt),
    }
}

/// The axes and epsilon, if `sum` is `mean(x * x) + epsilon`.
fn mean_square(graph: &Graph, x: ValueId, sum: ValueId) -> Option<Norm> {
    let (mean, epsilon) = match graph.as_binary(sum, BinaryOp::Add) {
        Some(terms) => either(terms, |mean, epsilon| {
            Some((mean, graph.fact(epsilon).scalar()?))
        })?,
        None => (sum, 0.0),
    };
    let (square, axis) = as_trailing_mean(graph, mean)?;
    let epsilon = as_attribute(graph.fact(x).dtype(), epsilon).filter(|&epsilon| epsilon >= 0.0)?;
    (graph.as_binary(square, BinaryOp::Mul)? == [x, x]).then(|| Norm::new(axis, epsilon))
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
    (reduce.op == ReduceOp::Mean && reduce.keep_dims && are_trailing)
        .then(|| (*x, -(axes.len() as i64)))
}

/// Recognises the RMS norm of `x - mean(x)`.
pub fn centred(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::RmsNorm(norm), [deviation, scale @ ..]) = (node.op, node.operands) else {
        return None;
    };
    let [x, mean] = sweep.as_binary(*deviation, BinaryOp::Sub)?;
    (as_trailing_mean(sweep, mean)? == (x, norm.axis))
        .then(|| sweep.add(Op::LayerNorm(*norm), &[&[x], scale].concat()))?
}

/// Takes into a norm a constant factor, and then a constant term, that has one element for each
/// that is normalised.
pub fn scale_and_bias(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::Binary(function), &[a, b]) = (node.op, node.operands) else {
        return None;
    };
    let (op, mut operands, weights) = either([a, b], |normalised, weights| {
        let (op, operands) = sweep.definition(normalised)?;
        let norm = match (op, function, operands.len()) {
            (Op::LayerNorm(norm) | Op::RmsNorm(norm), BinaryOp::Mul, 1)
            | (Op::LayerNorm(norm), BinaryOp::Add, 2) => norm,
            _ => return None,
        };
        let shape = sweep.fact(normalised).shape()?;
        let row = &shape[resolve_axis(norm.axis, shape.len()).ok()?..];
        let leading = sweep.fact(weights).shape()?.strip_suffix(row)?;
        let fits =
            leading.iter().all(|size| size.is(1)) && sweep.same_type(normalised, node.result);
        let is_absorbed =
            fits && sweep.constant(weights).is_some() && sweep.reader_count(normalised) <= 1;
        is_absorbed.then(|| (op.clone(), operands.to_vec(), (weights, row.to_vec())))
    })?;
    operands.push(sweep.reshape(weights.0, &weights.1)?);
    sweep.add(op, &operands)
}
