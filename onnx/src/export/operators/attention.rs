//! Attention, spelled out. ONNX's own operator needs opset 23, and treats a row that is all masked in only one way.

use tindra_ir::DType;
use tindra_ir::op::Attention;

use super::Site;
use crate::export::draft::Draft;
use crate::export::writer::Wire;

pub fn spelled_out<'a>(n: &Site<'a>, attention: &Attention) -> Draft<'a> {
    n.formula(&n.operands(), |operands| {
        let [key, value] = [1, 2].map(|index| with_repeated_heads(n, index, operands[index]));
        let key = n.node("Transpose", &[key]).ints("perm", &[0, 1, 3, 2]).add();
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
    let size = |operand: usize, axis: usize| match n.fact(operand).shape().and_then(|shape| shape[axis].fixed()) {
        Some(fixed) => n.ints(&[fixed]),
        None => n.apply("Gather", &[n.shape(n.operand(operand)), n.ints(&[axis as i64])]),
    };
    let join = |sizes: &[Wire]| n.node("Concat", sizes).int("axis", 0).add();
    let (one, wanted) = (n.ints(&[1]), size(0, 1));
    let group = n.apply("Div", &[wanted, size(index, 1)]);
    let repeated = n.apply("Expand", &[n.apply("Unsqueeze", &[x, n.ints(&[2])]), join(&[group, one, one])]);
    let shape = join(&[size(index, 0), wanted, size(index, 2), size(index, 3)]);
    n.node("Reshape", &[repeated, shape]).flag("allowzero", true).since(14).add()
}
