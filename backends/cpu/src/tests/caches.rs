use tindra_ir::op::{CacheOp, CachedAttention};
use tindra_ir::{DType, Op, Tensor, f16};

use super::harness::{Case, check};

fn attend(case: &mut Case, steps: usize, longest_past: usize) {
    let (batch, key_heads, group) = (
        case.pick(&[1, 3]),
        case.pick(&[1, 2]),
        case.pick(&[1, 2, 3, 5, 9]),
    );
    let (depth, value_depth) = (case.pick(&[4, 20, 64]), case.pick(&[1, 16, 72]));
    let (heads, queries) = (key_heads * group, case.pick(&[steps, steps, 1]));
    let dtype = case.pick(&[DType::F32, DType::F32, DType::F16]);
    let mut operands = vec![
        case.input(&[batch, queries, heads, depth]),
        case.input(&[batch, steps, key_heads, depth]),
        case.input(&[batch, steps, key_heads, value_depth]),
    ];

    let lengths: Vec<usize> = (0..3).map(|_| case.rng.usize(..=longest_past)).collect();
    for depth in [depth, value_depth] {
        let mut cache = Vec::new();
        for &length in &lengths {
            let rows = case.floats(&[length, key_heads, depth]);
            let halves = rows.as_slice().unwrap().iter().copied().map(f16::from_f32);
            let halves = Tensor::from_vec(rows.shape(), halves.collect()).unwrap();
            cache.push(if dtype == DType::F16 { halves } else { rows });
        }
        operands.push(case.feed_sequence(dtype, cache));
    }
    // Streams may share a source, and keep all, some or none of it.
    let mut plan = Vec::new();
    for _ in 0..batch + case.rng.usize(..2) {
        let source = case.rng.usize(..lengths.len());
        let (all, some) = (lengths[source], case.rng.usize(..=lengths[source]));
        plan.extend([source as i64, case.pick(&[all, all, some, 0]) as i64]);
    }
    operands.push(case.feed(Tensor::from_vec(&[plan.len() / 2, 2], plan).unwrap()));
    operands.push(match case.rng.bool() {
        true => case.constant(&[heads]),
        false => case
            .builder
            .constant(Tensor::vector(vec![f32::NEG_INFINITY; heads]))
            .unwrap(),
    });
    if case.rng.bool() {
        let keys = longest_past + steps;
        let shape = case.pick(&[[batch, 1, queries, keys], [1, heads, 1, keys]]);
        let hidden = case.pick(&[f32::NEG_INFINITY, f32::MIN]);
        operands.push(case.input_of(
            &shape,
            |rng| if rng.u8(..4) == 0 { hidden } else { rng.f32() },
        ));
    }

    let mut attention = CachedAttention::new(case.pick(&[0.125, 1.0]));
    attention.nan_to_zero = case.rng.bool();
    attention.is_causal = case.rng.usize(..4) > 0;
    attention.window = case.pick(&[None, None, Some(1), Some(7), Some(150)]);
    attention.softcap = case.pick(&[None, None, Some(2.0)]);
    case.output_all(Op::Cache(CacheOp::Attend(attention)), &operands);
}

#[test]
fn a_few_new_tokens() {
    check(120, |case| {
        let (steps, past) = (case.pick(&[1, 1, 2, 3]), case.pick(&[0, 20, 70, 700]));
        attend(case, steps, past);
    });
}

#[test]
fn a_chunk_of_a_prompt() {
    check(40, |case| {
        let (steps, past) = (case.size(70), case.pick(&[0, 20, 300]));
        attend(case, steps, past);
    });
}
