use tindra_backend::Result;
use tindra_ir::DType;
use tindra_ir::op::Attention;

use super::normalize::softmax_in_place;
use crate::context::{Context, scratch};
use crate::element::{Input, Output};
use crate::walk::Offsets;

pub fn attention(
    cx: &Context<'_>,
    attention: &Attention,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    let (query, key, value) = (operands[0], operands[1], operands[2]);
    let [batch, heads, queries, depth] = std::array::from_fn(|axis| query.shape[axis]);
    let [_, key_heads, keys, value_depth] = std::array::from_fn(|axis| value.shape[axis]);
    let scores_shape = [batch, heads, queries, keys];
    ensure!(
        DType::U8.bytes_for(&scores_shape).is_some(),
        "scores of shape {scores_shape:?} are too many"
    );
    let mut mask = operands
        .get(3)
        .map(|&m| Offsets::broadcast(m.shape, &scores_shape).map(move |i| m.float(i)));
    let (query, key, value) = (query.floats()?, key.floats()?, value.floats()?);
    let (mut weights, mut sums) = (scratch(keys, |_| 0.0)?, scratch(value_depth, |_| 0.0)?);
    for row in 0..batch * heads * queries {
        cx.checkpoint()?;
        let first_key = row / queries / (heads / key_heads) * keys;
        for (k, weight) in weights.iter_mut().enumerate() {
            let pairs = query[row * depth..][..depth]
                .iter()
                .zip(&key[(first_key + k) * depth..]);
            let score = pairs.map(|(q, k)| q * k).sum::<f64>() * f64::from(attention.scale);
            *weight = score + mask.as_mut().and_then(Iterator::next).unwrap_or(0.0);
        }
        softmax_in_place(&mut weights);
        sums.fill(0.0);
        for (k, &weight) in weights.iter().enumerate() {
            let weight = if attention.nan_to_zero && weight.is_nan() {
                0.0
            } else {
                weight
            };
            sums.iter_mut()
                .zip(&value[(first_key + k) * value_depth..])
                .for_each(|(sum, v)| *sum += weight * v);
        }
        sums.iter()
            .enumerate()
            .for_each(|(k, &sum)| y.set_float(row * value_depth + k, sum));
    }
    Ok(())
}
