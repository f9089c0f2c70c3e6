use tindra_backend::Result;
use tindra_ir::op::{Norm, resolve_axis};

use super::scalar;
use crate::context::scratch;
use crate::element::{Input, Output};
use crate::walk::{Around, Offsets};

/// Scores that are all `-inf`, or of which one is NaN, all become NaN.
pub fn softmax_in_place(scores: &mut [f64]) {
    let greatest = scores.iter().copied().fold(f64::NEG_INFINITY, scalar::max);
    scores
        .iter_mut()
        .for_each(|score| *score = (*score - greatest).exp());
    let sum: f64 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= sum);
}

pub fn softmax(axis: i64, x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let around = Around::new(x.shape, axis)?;
    for line in 0..around.lines() {
        let mut scores = scratch(around.size, |position| x.float(around.at(line, position)))?;
        softmax_in_place(&mut scores);
        around
            .line(line)
            .zip(scores)
            .for_each(|(index, weight)| y.set_float(index, weight));
    }
    Ok(())
}

pub fn norm(
    norm: &Norm,
    is_centred: bool,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    let x = operands[0];
    let size: usize = x.shape[resolve_axis(norm.axis, x.shape.len())?..]
        .iter()
        .product();
    let [mut scales, mut biases] = [1, 2].map(|k| {
        operands
            .get(k)
            .map(|&p| Offsets::broadcast(p.shape, x.shape).map(move |i| p.float(i)))
    });
    for start in (0..x.len()).step_by(size) {
        let row = (start..start + size).map(|index| x.float(index));
        let mean = if is_centred {
            row.clone().sum::<f64>() / size as f64
        } else {
            0.0
        };
        let variance = row
            .clone()
            .map(|value| (value - mean) * (value - mean))
            .sum::<f64>()
            / size as f64;
        let deviation = (variance + f64::from(norm.epsilon)).sqrt();
        for (k, value) in row.enumerate() {
            let scale = scales.as_mut().and_then(Iterator::next).unwrap_or(1.0);
            let bias = biases.as_mut().and_then(Iterator::next).unwrap_or(-0.0);
            y.set_float(start + k, (value - mean) / deviation * scale + bias);
        }
    }
    Ok(())
}
