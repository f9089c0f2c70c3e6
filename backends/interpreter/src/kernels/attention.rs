//! Scaled dot-product attention, one query at a time.

use tindra_backend::Result;
use tindra_ir::op::Attention;
use tindra_ir::{DType, Tensor};

use super::KernelCall;
use super::normalization::softmax_in_place;
use crate::element::Output;

pub fn run(call: &KernelCall<'_>, op: &Attention) -> Result<Vec<Tensor>> {
    call.fill(|y| attention(call, op, y))
}

fn attention(call: &KernelCall<'_>, attention: &Attention, y: &mut Output<'_>) -> Result<()> {
    let cx = call.cx;
    let [query, key, value] = call.required();
    let mask = call.optional(3);
    let [batch, heads, queries, depth] = std::array::from_fn(|axis| query.shape[axis]);
    let [_, key_heads, keys, value_depth] = std::array::from_fn(|axis| value.shape[axis]);
    let scores_shape = [batch, heads, queries, keys];
    ensure!(
        DType::U8.bytes_for(&scores_shape).is_some(),
        "scores of shape {scores_shape:?} are too many"
    );
    // Scores are rounded as the formula's own steps would round them. That shows where a mask adds
    // a huge number to all of a query's scores.
    let round: fn(f64) -> f64 = match y.dtype {
        DType::F64 => |score| score,
        _ => |score| f64::from(score as f32),
    };
    let mut mask = mask.map(|mask| mask.broadcast_floats(&scores_shape));
    let query = query.floats(cx)?;
    let key = key.floats(cx)?;
    let value = value.floats(cx)?;
    let mut weights = cx.scratch(keys, |_| 0.0)?;
    let mut sums = cx.scratch(value_depth, |_| 0.0)?;
    for row in 0..batch * heads * queries {
        // Score the query against each key of the head that it shares with its group.
        let query_row = &query[row * depth..][..depth];
        let first_key = row / queries / (heads / key_heads) * keys;
        for (k, weight) in weights.iter_mut().enumerate() {
            cx.tick(1 + depth / 2)?;
            let key_row = &key[(first_key + k) * depth..];
            let dot: f64 = query_row.iter().zip(key_row).map(|(q, k)| q * k).sum();
            let bias = mask.as_mut().and_then(Iterator::next).unwrap_or(0.0);
            *weight = round(round(round(dot) * f64::from(attention.scale)) + bias);
        }
        softmax_in_place(cx, &mut weights)?;

        // Sum the values by those weights.
        sums.fill(0.0);
        for (k, &weight) in weights.iter().enumerate() {
            cx.tick(1 + value_depth / 4)?;
            let is_dropped = attention.nan_to_zero && weight.is_nan();
            let weight = if is_dropped { 0.0 } else { weight };
            let value_row = &value[(first_key + k) * value_depth..];
            for (sum, element) in sums.iter_mut().zip(value_row) {
                *sum += weight * element;
            }
        }
        y.set_floats(row * value_depth, &sums)?;
    }
    Ok(())
}
