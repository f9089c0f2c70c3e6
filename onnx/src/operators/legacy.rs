//! Operators that ONNX Runtime has in the standard domain and ONNX does not. Most were experiments
//! that ONNX dropped in opset 10.

use tindra_ir::Tensor;
use tindra_ir::op::UnaryOp;

use super::elementwise::formula;
use super::shapes::slice;
use super::{Operator, one};
use crate::error::{Result, invalid};
use crate::import::{Node, Term};

pub const TABLE: &[Operator] = &[
    one("Affine", "alpha beta", |n| {
        let alpha = n.float_or("alpha", 1.0);
        let beta = n.float_or("beta", 0.0);
        Ok(formula(n.first_input(), |x| x * alpha + beta))
    }),
    one("Crop", "border scale", crop),
    one("DynamicSlice", "", slice),
    one("ImageScaler", "bias scale", |n| {
        let x = n.first_input();
        let bias = n.floats("bias").map(|bias| {
            let bias = n.constant(Tensor::vector(bias.to_vec()));
            bias.cast(x.dtype()).aligned(x, 1)
        });
        Ok(x.scaled(n.float_or("scale", 1.0)).plus(bias))
    }),
    one("MemcpyFromHost", "", |n| Ok(n.first_input())),
    one("MemcpyToHost", "", |n| Ok(n.first_input())),
    one("ParametricSoftplus", "alpha beta", |n| {
        Ok(parametric_softplus(n.first_input(), alpha_and_beta(n)))
    }),
    one("Scale", "scale", |n| {
        Ok(n.first_input().scaled(n.float_or("scale", 1.0)))
    }),
    one("ScaledTanh", "alpha beta", |n| {
        Ok(scaled_tanh(n.first_input(), alpha_and_beta(n)))
    }),
];

fn alpha_and_beta(n: &Node<'_, '_>) -> (f32, f32) {
    let alpha = n.required("alpha", Node::float);
    (alpha, n.required("beta", Node::float))
}

pub fn parametric_softplus(x: Term<'_>, (alpha, beta): (f32, f32)) -> Term<'_> {
    formula(x, |x| {
        (x * f64::from(beta)).unary(UnaryOp::Softplus) * f64::from(alpha)
    })
}

pub fn scaled_tanh(x: Term<'_>, (alpha, beta): (f32, f32)) -> Term<'_> {
    formula(x, |x| (x * f64::from(beta)).tanh() * f64::from(alpha))
}

/// Cuts off the borders. A `scale` gives the result's height and width instead of the far borders.
fn crop<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [left, top, right, bottom] = n.required("border", Node::counts)[..] else {
        return Err(invalid!("border needs four sizes"));
    };
    let scale = match n.counts("scale").unwrap_or_default()[..] {
        [] => [None; 2],
        [height, width] => [Some(height), Some(width)],
        _ => return Err(invalid!("scale needs two sizes")),
    };
    let mut x = n.first_input();
    for (axis, before, after, size) in [(2, top, bottom, scale[0]), (3, left, right, scale[1])] {
        let size = match size {
            Some(size) => n.vector(&[size as i64]),
            None => x.size(axis) - before as i64 - after as i64,
        };
        // A slice clamps, so it would not refuse a crop that is too large.
        x = x
            .slice(axis, before as i64, size + before as i64)
            .with_size(axis, size);
    }
    Ok(x)
}
