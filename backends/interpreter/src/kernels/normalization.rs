//! Softmax and the norms.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::family::Normalization;
use tindra_ir::op::{Norm, resolve_axis};

use super::{KernelCall, scalar};
use crate::context::NodeContext;
use crate::element::{Input, Output};
use crate::walk::AxisView;

pub fn run(call: &KernelCall<'_>, op: Normalization<'_>) -> Result<Vec<Tensor>> {
    call.fill(|y| match op {
        Normalization::Softmax { axis } => softmax(axis, call.required(), y),
        Normalization::LayerNorm(attributes) => norm(call, attributes, true, y),
        Normalization::RmsNorm(attributes) => norm(call, attributes, false, y),
    })
}

/// Scores that are all `-inf`, or of which one is NaN, all become NaN.
pub fn softmax_in_place(cx: &NodeContext<'_>, scores: &mut [f64]) -> Result<()> {
    let mut greatest = f64::NEG_INFINITY;
    for &score in scores.iter() {
        cx.tick(1)?;
        greatest = scalar::max(greatest, score);
    }
    let mut sum = 0.0;
    for score in scores.iter_mut() {
        cx.tick(2)?;
        *score = (*score - greatest).exp();
        sum += *score;
    }
    for score in scores {
        cx.tick(1)?;
        *score /= sum;
    }
    Ok(())
}

fn sum(cx: &NodeContext<'_>, terms: impl Iterator<Item = f64>) -> Result<f64> {
    let mut sum = -0.0;
    for term in terms {
        cx.tick(1)?;
        sum += term;
    }
    Ok(sum)
}

fn softmax(axis: i64, [x]: [Input<'_>; 1], y: &mut Output<'_>) -> Result<()> {
    let view = AxisView::new(x.shape, axis)?;
    for line in 0..view.lines() {
        let mut scores =
            y.cx.scratch(view.size, |position| x.float(view.at(line, position)))?;
        softmax_in_place(y.cx, &mut scores)?;
        for (index, &weight) in view.line(line).zip(scores.iter()) {
            y.cx.tick(2)?;
            y.set_float(index, weight);
        }
    }
    Ok(())
}

/// A layer norm if it `subtracts_mean`, and otherwise an RMS norm.
fn norm(
    call: &KernelCall<'_>,
    norm: &Norm,
    subtracts_mean: bool,
    y: &mut Output<'_>,
) -> Result<()> {
    let [x] = call.required();
    let mut scales = call
        .optional(1)
        .map(|scale| scale.broadcast_floats(x.shape));
    let mut biases = call.optional(2).map(|bias| bias.broadcast_floats(x.shape));
    let axis = resolve_axis(norm.axis, x.shape.len())?;
    let size: usize = x.shape[axis..].iter().product();
    for start in (0..x.len()).step_by(size) {
        let row = (start..start + size).map(|index| x.float(index));
        let mean = if subtracts_mean {
            sum(y.cx, row.clone())? / size as f64
        } else {
            0.0
        };
        let squares = row.clone().map(|value| (value - mean) * (value - mean));
        let variance = sum(y.cx, squares)? / size as f64;
        let deviation = (variance + f64::from(norm.epsilon)).sqrt();
        for (k, value) in row.enumerate() {
            y.cx.tick(3)?;
            let scale = scales.as_mut().and_then(Iterator::next).unwrap_or(1.0);
            // Adding -0 changes nothing, whereas adding 0 would turn -0 into 0.
            let bias = biases.as_mut().and_then(Iterator::next).unwrap_or(-0.0);
            y.set_float(start + k, (value - mean) / deviation * scale + bias);
        }
    }
    Ok(())
}
