//! Reshapes and transposes. Every reshape whose sizes follow from the inputs ends up as one
//! `Reshape` that lists them.

use super::pattern::either;
use super::sweep::{Node, Sweep};
use crate::op::{BinaryOp, MatMul};
use crate::{Dim, Graph, Op, ValueId};

/// Reshapes a constant without reading it.
pub fn reshape_constant(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let constant = sweep.constant(*node.operands.first().filter(|_| node.op.only_reshapes())?)?;
    let shape = sweep.fact(node.result).ty().tensor().ok()?.fixed_shape()?;
    sweep.add_constant(constant.reshape(&shape).ok()?)
}

/// Turns a chain of reshapes into one.
pub fn merge_reshapes(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let &x = node.operands.first().filter(|_| node.op.only_reshapes())?;
    let first = sweep.source(x, Op::only_reshapes).unwrap_or(x);
    sweep.reshape(first, &sweep.shape_of(node.result)?)
}

/// Turns a chain of transposes into one, whose permutation is written out.
pub fn merge_transposes(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (x, outer) = as_transpose(sweep, node.result)?;
    match as_transpose(sweep, x) {
        Some((first, inner)) => sweep.add(
            Op::Transpose(outer.iter().map(|&axis| inner[axis]).collect()),
            &[first],
        ),
        None => sweep.add(Op::Transpose(outer), &[x]),
    }
}

/// In Reshape, Transpose, Reshape, moves a last step that only splits axes to the front, where it
/// merges with the first and often cancels it.
pub fn split_before_transpose(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let &transposed = node.operands.first().filter(|_| node.op.only_reshapes())?;
    let (reshaped, permutation) = as_transpose(sweep, transposed)?;
    sweep.source(reshaped, Op::only_reshapes)?;
    let shape = sweep.shape_of(node.result)?;
    let owners = owners(sweep.fact(transposed).shape()?, &shape)?;

    let mut order: Vec<usize> = (0..shape.len()).collect();
    order.sort_by_key(|&axis| permutation[owners[axis]]);
    let split = sweep.reshape(
        reshaped,
        &order
            .iter()
            .map(|&axis| shape[axis].clone())
            .collect::<Vec<_>>(),
    )?;
    let mut inverse = vec![0; order.len()];
    order
        .iter()
        .enumerate()
        .for_each(|(position, &axis)| inverse[axis] = position);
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
pub fn transposed_matrix(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let (Op::MatMul(matmul), &[a, b]) = (node.op, node.operands) else {
        return None;
    };
    let (matrix, _) = as_transpose(sweep, b).filter(|(_, permutation)| permutation == &[1, 0])?;
    sweep.add(
        Op::MatMul(MatMul {
            transpose_b: !matmul.transpose_b,
        }),
        &[a, matrix],
    )
}

/// Does on the original axes a product, with its bias, whose rows were flattened for it and are now
/// taken apart again. That is how a `Gemm` is made to take sequences, and the reshapes would part
/// it from what follows.
pub fn unflattened_product(sweep: &mut Sweep<'_, '_>, node: &Node<'_>) -> Option<ValueId> {
    let &flat = node.operands.first().filter(|_| node.op.only_reshapes())?;
    let biased = sweep.as_binary(flat, BinaryOp::Add).and_then(|terms| {
        either(terms, |product, bias| {
            (sweep.fact(bias).rank()? <= 1).then_some((product, Some(bias)))
        })
    });
    let (product, bias) = biased.unwrap_or((flat, None));
    let (Op::MatMul(_), &[rows, matrix]) = sweep.definition(product)? else {
        return None;
    };
    let ([_, depth], [_, width]) = (sweep.fact(rows).shape()?, sweep.fact(product).shape()?) else {
        return None;
    };
    let (last, leading) = sweep.fact(node.result).shape()?.split_last()?;
    let is_private = sweep.reader_count(flat) <= 1 && sweep.reader_count(product) <= 1;
    let was_flattened = sweep.source(rows, Op::only_reshapes).is_some() && leading.len() >= 2;
    if !(is_private
        && was_flattened
        && last == width
        && width.fixed() > Some(0)
        && sweep.same_type(product, flat))
    {
        return None;
    }
    let shape = [leading, std::slice::from_ref(depth)].concat();
    let rows = sweep.reshape(rows, &shape)?;
    let result = sweep.redo(product, &[rows, matrix])?;
    bias.map_or(Some(result), |bias| sweep.redo(flat, &[result, bias]))
}

fn as_transpose(graph: &Graph, value: ValueId) -> Option<(ValueId, Vec<usize>)> {
    let (Op::Transpose(permutation), &[x]) = graph.definition(value)? else {
        return None;
    };
    Some((
        x,
        if permutation.is_empty() {
            (0..graph.fact(x).rank()?).rev().collect()
        } else {
            permutation.clone()
        },
    ))
}
