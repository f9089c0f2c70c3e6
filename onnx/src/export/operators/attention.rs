//! Attention. ONNX's own operator needs opset 23 and treats a row that is all masked in only one
//! way, so it is kept for where the formula, spelled out, could not be recognised again.

use tindra_ir::DType;
use tindra_ir::op::Attention;

use super::Site;
use crate::export::draft::Draft;
use crate::export::writer::Wire;

pub fn attention<'a>(n: &Site<'a>, attention: &Attention) -> Draft<'a> {
    let is_standard = attention.nan_to_zero == n.has(3) && attention.scale > 0.0;
    if is_standard && !is_recognisable(n) {
        // The standard operator does not broadcast a mask along the keys.
        let mask = n.has(3).then(|| {
            n.apply(
                "Expand",
                &[n.operand(3), n.join(&[size(n, 0, 2), size(n, 1, 2)]).add()],
            )
        });
        let draft = n
            .node("Attention", &[0, 1, 2].map(|index| n.operand(index)))
            .inputs([mask]);
        return draft.float("scale", attention.scale).since(23);
    }
    let result = spelled_out(n, attention);
    if (0..n.values().len()).all(|index| n.fact(index).rank().is_some()) {
        return result;
    }
    // The products would lose the rank.
    n.reshaping(
        result.add(),
        &[size(n, 0, 0), size(n, 0, 1), size(n, 0, 2), size(n, 2, 3)],
    )
}

/// Whether the shapes show that the operands agree, which a rewrite must see before it fuses the
/// formula.
fn is_recognisable(n: &Site<'_>) -> bool {
    let [Some(query), Some(key), Some(value)] = [0, 1, 2].map(|index| n.fact(index).shape()) else {
        return false;
    };
    let are_heads_known = query[1] == key[1] || query[1].fixed().and(key[1].fixed()).is_some();
    query[0] == key[0]
        && key[..3] == value[..3]
        && are_heads_known
        && (!n.has(3) || n.fact(3).rank().is_some())
}

/// The size of an operand's axis, as a vector.
fn size(n: &Site<'_>, index: usize, axis: usize) -> Wire {
    // One that follows from the inputs is computed once for all layers.
    let shared = n
        .fact(index)
        .shape()
        .and_then(|shape| n.scope.sizes.borrow_mut().one(n, &shape[axis]));
    shared.unwrap_or_else(|| {
        n.apply(
            "Gather",
            &[n.shape(n.operand(index)), n.ints(&[axis as i64])],
        )
    })
}

fn spelled_out<'a>(n: &Site<'a>, attention: &Attention) -> Draft<'a> {
    n.formula(&n.operands(), |operands| {
        let [key, value] = [1, 2].map(|index| with_repeated_heads(n, index, operands[index]));
        let key = n
            .node("Transpose", &[key])
            .ints("perm", &[0, 1, 3, 2])
            .add();
        let mut scores = n.apply("MatMul", &[operands[0], key]);
        if attention.scale != 1.0 {
            scores = n.with_number("Mul", scores, attention.scale.into()).add();
        }
        if let Some(&mask) = operands.get(3) {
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
fn with_repeated_heads(n: &Site<'_>, index: usize, x: Wire) -> Wire {
    let heads = |index: usize| n.fact(index).shape().map(|shape| &shape[1]);
    if heads(index).is_some_and(|own| own.is(1) || Some(own) == heads(0)) {
        return x;
    }
    let (one, wanted) = (n.ints(&[1]), size(n, 0, 1));
    let group = n.apply("Div", &[wanted, size(n, index, 1)]);
    let repeated = n.apply(
        "Expand",
        &[
            n.apply("Unsqueeze", &[x, n.ints(&[2])]),
            n.join(&[group, one, one]).add(),
        ],
    );
    n.reshaping(
        repeated,
        &[
            size(n, index, 0),
            wanted,
            size(n, index, 2),
            size(n, index, 3),
        ],
    )
    .add()
}
