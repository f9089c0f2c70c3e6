//! Reshapes and transposes. Every reshape whose sizes follow from the inputs ends up as one
//! `Reshape` that lists them.

use super::pattern::either_order;
use super::sweep::{NodeView, Sweep};
use crate::op::{BinaryOp, MatMul};
use crate::{Dim, Graph, Op, ValueId};

/// The tensor that the node reshapes, if that is all it does.
fn reshaped_operand(node: &NodeView<'_>) -> Option<ValueId> {
    node.op.only_reshapes().then(|| node.operands[0])
}

/// Reshapes a constant without reading it.
pub fn reshape_constant(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let constant = sweep.constant(reshaped_operand(node)?)?;
    let shape = sweep.fact(node.result).ty().tensor().ok()?.fixed_shape()?;
    sweep.add_constant(constant.reshape(&shape).ok()?)
}

/// Turns a chain of reshapes into one.
pub fn merge_reshapes(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let x = reshaped_operand(node)?;
    let first = sweep.first_operand_if(x, Op::only_reshapes).unwrap_or(x);
    sweep.reshape(first, &sweep.shape_of(node.result)?)
}

/// Turns a chain of transposes into one, whose permutation is written out.
pub fn merge_transposes(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (x, outer) = as_transpose(sweep, node.result)?;
    let Some((first, inner)) = as_transpose(sweep, x) else {
        return sweep.add(Op::Transpose(outer), &[x]);
    };
    let composed = outer.iter().map(|&axis| inner[axis]).collect();
    sweep.add(Op::Transpose(composed), &[first])
}

/// In Reshape, Transpose, Reshape, moves a last step that only splits axes to the front, where it
/// merges with the first and often cancels it.
pub fn split_before_transpose(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let transposed = reshaped_operand(node)?;
    let (reshaped, permutation) = as_transpose(sweep, transposed)?;
    sweep.first_operand_if(reshaped, Op::only_reshapes)?;
    let shape = sweep.shape_of(node.result)?;
    let owners = owners(sweep.fact(transposed).shape()?, &shape)?;

    // Split the axes in the order that they had before the transpose.
    let mut order: Vec<usize> = (0..shape.len()).collect();
    order.sort_by_key(|&axis| permutation[owners[axis]]);
    let split_shape: Vec<Dim> = order.iter().map(|&axis| shape[axis].clone()).collect();
    let split = sweep.reshape(reshaped, &split_shape)?;

    let mut inverse = vec![0; order.len()];
    for (position, &axis) in order.iter().enumerate() {
        inverse[axis] = position;
    }
    sweep.add(Op::Transpose(inverse), &[split])
}

/// For each axis of `fine`, the axis of `coarse` that it is a part of, if `fine` only splits axes.
fn owners(coarse: &[Dim], fine: &[Dim]) -> Option<Vec<usize>> {
    let mut owners = Vec::with_capacity(fine.len());
    for (owner, size) in coarse.iter().enumerate() {
        let mut product = Dim::from(1);
        loop {
            product = product * fine.get(owners.len())?;
            owners.push(owner);
            if product == *size {
                break;
            }
        }
    }
    (owners.len() == fine.len()).then_some(owners)
}

/// Lets a product read a matrix transposed, so that weights which are also used as they are stay
/// one constant.
pub fn transposed_matrix(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let (Op::MatMul(matmul), &[a, b]) = (node.op, node.operands) else {
        return None;
    };
    let (matrix, permutation) = as_transpose(sweep, b)?;
    if permutation != [1, 0] {
        return None;
    }
    let flipped = MatMul {
        transpose_b: !matmul.transpose_b,
        ..*matmul
    };
    sweep.add(Op::MatMul(flipped), &[a, matrix])
}

/// Turns `reshape(reshape(x) @ matrix + bias)` into `x @ matrix + bias`. Exporters flatten
/// sequences like that because `Gemm` takes only matrices, and the reshapes would keep the product
/// from fusing with what follows.
pub fn unflatten_matmul(sweep: &mut Sweep<'_, '_>, node: &NodeView<'_>) -> Option<ValueId> {
    let flat = reshaped_operand(node)?;
    let (product, bias) = match as_biased(sweep, flat) {
        Some((product, bias)) => (product, Some(bias)),
        None => (flat, None),
    };
    let (Op::MatMul(_), &[rows, matrix]) = sweep.definition(product)? else {
        return None;
    };
    let [_, depth] = sweep.fact(rows).shape()? else {
        return None;
    };
    let [_, width] = sweep.fact(product).shape()? else {
        return None;
    };
    let (last, leading) = sweep.fact(node.result).shape()?.split_last()?;

    let has_no_other_readers = sweep.reader_count(flat) <= 1 && sweep.reader_count(product) <= 1;
    let was_flattened =
        sweep.first_operand_if(rows, Op::only_reshapes).is_some() && leading.len() >= 2;
    let keeps_columns = last == width && width.fixed() > Some(0) && sweep.same_type(product, flat);
    if !(has_no_other_readers && was_flattened && keeps_columns) {
        return None;
    }

    let shape = [leading, std::slice::from_ref(depth)].concat();
    let rows = sweep.reshape(rows, &shape)?;
    let result = sweep.add_like(product, &[rows, matrix])?;
    match bias {
        Some(bias) => sweep.add_like(flat, &[result, bias]),
        None => Some(result),
    }
}

/// `x` and `bias`, if the value is `x + bias` for a scalar or a vector `bias`.
fn as_biased(graph: &Graph, value: ValueId) -> Option<(ValueId, ValueId)> {
    let terms = graph.as_binary(value, BinaryOp::Add)?;
    either_order(terms, |x, bias| {
        (graph.fact(bias).rank()? <= 1).then_some((x, bias))
    })
}

/// The operand and the permutation, if the value is a transpose.
fn as_transpose(graph: &Graph, value: ValueId) -> Option<(ValueId, Vec<usize>)> {
    let (Op::Transpose(permutation), &[x]) = graph.definition(value)? else {
        return None;
    };
    // An empty permutation reverses the axes.
    if permutation.is_empty() {
        let rank = graph.fact(x).rank()?;
        return Some((x, (0..rank).rev().collect()));
    }
    Some((x, permutation.clone()))
}
