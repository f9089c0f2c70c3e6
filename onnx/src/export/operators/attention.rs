//! Attention. ONNX's own operator needs opset 23 and treats a row that is all masked in only one
//! way, so it is kept for where the formula, spelled out, could not be recognised again.

use tindra_ir::op::{Attention, BinaryOp, ReduceOp};
use tindra_ir::{DType, Op};

use super::IrNode;
use crate::export::draft::Draft;
use crate::export::writer::Wire;

// The positions of the operands.
const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;
const MASK: usize = 3;

// The axes of the query, the key and the value.
const BATCH: usize = 0;
const HEADS: usize = 1;
const LENGTH: usize = 2;
const DEPTH: usize = 3;

pub fn spell<'a>(n: &IrNode<'a>, attention: &Attention) -> Draft<'a> {
    // The standard operator keeps NaN, but gives zeros to a query whose keys are all masked.
    let agrees_on_nan = !attention.nan_to_zero && (!n.has(MASK) || clears_blind_queries(n));
    let is_standard = agrees_on_nan && attention.scale > 0.0;
    if is_standard && !is_recognisable(n) {
        // The standard operator does not broadcast a mask along the keys.
        let mask = n.has(MASK).then(|| {
            let mask = n.operand(MASK);
            let scores_shape = n.join(&[size(n, QUERY, LENGTH), size(n, KEY, LENGTH)]);
            n.apply("Expand", &[mask, scores_shape.add()])
        });
        let inputs = [QUERY, KEY, VALUE].map(|index| n.operand(index));
        let draft = n.node("Attention", &inputs).inputs([mask]);
        return draft.float("scale", attention.scale).since(23);
    }
    let result = spelled_out(n, attention);
    if (0..n.values().len()).all(|index| n.fact(index).rank().is_some()) {
        return result;
    }
    // The matrix products would lose the rank.
    let result = result.add();
    let shape = [
        size(n, QUERY, BATCH),
        size(n, QUERY, HEADS),
        size(n, QUERY, LENGTH),
        size(n, VALUE, DEPTH),
    ];
    n.reshaping(result, &shape)
}

/// Whether the result only goes into `Where(ReduceMax(mask, -1) == -inf, _, result)`, which the
/// importer puts after it.
fn clears_blind_queries(n: &IrNode<'_>) -> bool {
    let graph = n.scope.graph;
    let result = graph.results(n.id)[0];
    let mask = graph.operands(n.id)[MASK];
    let is_mask = |x| match graph.definition(x) {
        Some((Op::Expand, &[source, _])) => source == mask,
        _ => x == mask,
    };
    let is_row_maximum = |x| match graph.definition(x) {
        Some((Op::Reduce(reduce), &[source, axes])) => {
            let is_by_row = reduce.keep_dims && graph.fact(axes).ints().is_some_and(|a| a == [-1]);
            reduce.op == ReduceOp::Max && is_by_row && is_mask(source)
        }
        _ => false,
    };
    let is_blind = |x| match graph.definition(x) {
        Some((Op::Binary(BinaryOp::Equal), &[greatest, bound])) => {
            is_row_maximum(greatest) && graph.fact(bound).scalar() == Some(f64::NEG_INFINITY)
        }
        _ => false,
    };
    let clears = |&reader| match (graph.op(reader), graph.operands(reader)) {
        (Op::Where, &[condition, other, _]) => other != result && is_blind(condition),
        _ => false,
    };
    !graph.is_output(result) && graph.readers(result).iter().all(clears)
}

/// Whether the shapes show that the operands agree, which a rewrite must see before it fuses the
/// formula.
fn is_recognisable(n: &IrNode<'_>) -> bool {
    let shapes = [QUERY, KEY, VALUE].map(|index| n.fact(index).shape());
    let [Some(query), Some(key), Some(value)] = shapes else {
        return false;
    };
    let are_heads_fixed = query[HEADS].fixed().is_some() && key[HEADS].fixed().is_some();
    query[BATCH] == key[BATCH]
        && key[..DEPTH] == value[..DEPTH]
        && (query[HEADS] == key[HEADS] || are_heads_fixed)
        && (!n.has(MASK) || n.fact(MASK).rank().is_some())
}

/// The size of an operand's axis, as a vector.
fn size(n: &IrNode<'_>, index: usize, axis: usize) -> Wire {
    // One that follows from the inputs is computed once for all layers.
    if let Some(shape) = n.fact(index).shape()
        && let Some(shared) = n.scope.sizes.borrow_mut().one(n, &shape[axis])
    {
        return shared;
    }
    let shape = n.shape(n.operand(index));
    n.apply("Gather", &[shape, n.ints(&[axis as i64])])
}

fn spelled_out<'a>(n: &IrNode<'a>, attention: &Attention) -> Draft<'a> {
    n.formula(&n.operands(), |operands| {
        let [key, value] = [KEY, VALUE].map(|index| with_repeated_heads(n, index, operands[index]));
        let key = n
            .node("Transpose", &[key])
            .ints("perm", &[0, 1, 3, 2])
            .add();
        let mut scores = n.apply("MatMul", &[operands[QUERY], key]);
        if attention.scale != 1.0 {
            scores = n.with_number("Mul", scores, attention.scale.into()).add();
        }
        if let Some(&mask) = operands.get(MASK) {
            scores = n.apply("Add", &[scores, mask]);
        }
        let mut weights = n.node("Softmax", &[scores]).int("axis", -1).add();
        if attention.nan_to_zero {
            let is_nan = n.node("IsNaN", &[weights]).giving(DType::Bool).add();
            weights = n.apply("Where", &[is_nan, n.number(weights.dtype, 0.0), weights]);
        }
        n.node("MatMul", &[weights, value])
    })
}

/// The key or the value, with each head repeated for the heads of the query that share it.
fn with_repeated_heads(n: &IrNode<'_>, index: usize, x: Wire) -> Wire {
    let heads = |index: usize| n.fact(index).shape().map(|shape| &shape[HEADS]);
    if heads(index).is_some_and(|own| own.is(1) || Some(own) == heads(QUERY)) {
        return x;
    }
    // Give each head a new axis, broadcast that to the size of a group, and merge the two.
    let one = n.ints(&[1]);
    let query_heads = size(n, QUERY, HEADS);
    let group = n.apply("Div", &[query_heads, size(n, index, HEADS)]);
    let with_group_axis = n.apply("Unsqueeze", &[x, n.ints(&[2])]);
    let repeats = n.join(&[group, one, one]).add();
    let repeated = n.apply("Expand", &[with_group_axis, repeats]);
    let shape = [
        size(n, index, BATCH),
        query_heads,
        size(n, index, LENGTH),
        size(n, index, DEPTH),
    ];
    n.reshaping(repeated, &shape).add()
}
