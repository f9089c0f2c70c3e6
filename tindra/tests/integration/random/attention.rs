//! Attention as exporters spell it out: on four axes or three, with grouped heads, scales and
//! masks.

use tindra::ir::op::{BinaryOp, MatMul, UnaryOp};
use tindra::ir::{DType, Dim, Op, Tensor, ValueId};

use super::grower::Grower;
use super::layers::project;

pub fn attention(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let is_tokens = matches!(&g.shape(x)[..], [_, _, width] if width.size().is_some());
    let x = if is_tokens {
        x
    } else {
        g.input(&[Dim::symbol("b"), Dim::symbol("s"), 6.into()])
    };
    let [batch, rows, _] = <[Dim; 3]>::try_from(g.shape(x)).ok()?;
    let (key_heads, group, depth) = (
        1 + g.dice.below(2),
        g.dice.pick(&[1, 1, 2, 3]),
        g.dice.pick(&[1, 4, 8, 9, 16]),
    );
    let heads = Dim::from(key_heads * group);
    let memory_shape = [g.dice.mostly(batch.clone(), 1.into()), g.size(), 4.into()];
    let memory = if g.dice.chance(70) {
        x
    } else {
        g.input(&memory_shape)
    };

    let query = split_heads(g, x, key_heads * group, depth)?;
    let value_depth = g.dice.mostly(depth, 5);
    let [key, value] = [depth, value_depth].map(|depth| {
        let heads = split_heads(g, memory, key_heads, depth)?;
        repeat(g, heads, group)
    });
    let mut operands = [query, key?, value?];
    let frame = [
        batch.clone(),
        heads.clone(),
        rows.clone(),
        g.shape(operands[1])[2].clone(),
    ];
    let is_merged = g.dice.chance(30);
    if is_merged {
        for operand in &mut operands {
            *operand = merge_leading(g, *operand)?;
        }
    }
    let weights = weights(g, operands[0], operands[1], &frame)?;
    let result = g.add(Op::MatMul(MatMul::default()), &[weights, operands[2]])?;
    let result = g.reshape(
        result,
        &[
            batch.clone(),
            heads.clone(),
            rows.clone(),
            value_depth.into(),
        ],
    )?;
    let result = g.transpose(result, &[0, 2, 1, 3])?;
    g.reshape(result, &[batch, rows, heads * value_depth])
}

fn split_heads(g: &mut Grower, x: ValueId, heads: usize, depth: usize) -> Option<ValueId> {
    let (projected, shape) = (project(g, x, heads * depth)?, g.shape(x));
    let split = g.reshape(
        projected,
        &[
            shape[0].clone(),
            shape[1].clone(),
            heads.into(),
            depth.into(),
        ],
    )?;
    g.transpose(split, &[0, 2, 1, 3])
}

fn merge_leading(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let shape = g.shape(x);
    g.reshape(x, &[&[&shape[0] * &shape[1]], &shape[2..]].concat())
}

/// Repeats each head, or as a near miss tiles them.
fn repeat(g: &mut Grower, x: ValueId, group: usize) -> Option<ValueId> {
    let mut shape = g.shape(x);
    let axis = g.dice.mostly(2, 1);
    let axes = g.ints(&[axis as i64]);
    let single = g.add(Op::Unsqueeze, &[x, axes])?;
    let repeated = g.expand(
        single,
        &[&shape[..axis], &[group.into()], &shape[axis..]].concat(),
    )?;
    shape[1] = &shape[1] * group;
    g.reshape(repeated, &shape)
}

fn maybe_scaled(g: &mut Grower, x: ValueId) -> Option<ValueId> {
    let factor = g.dice.mostly(0.6, -0.6);
    if g.dice.chance(40) {
        g.scaled(x, factor)
    } else {
        Some(x)
    }
}

fn weights(g: &mut Grower, query: ValueId, key: ValueId, frame: &[Dim]) -> Option<ValueId> {
    let (query, mut key) = (maybe_scaled(g, query)?, maybe_scaled(g, key)?);
    let mut shape = g.shape(key);
    let rank = shape.len();
    shape.swap(rank - 2, rank - 1);
    if rank == 4 && g.dice.chance(50) {
        key = merge_leading(g, key)?;
    }
    key = g.transpose(
        key,
        if g.shape(key).len() == 4 {
            &[0, 1, 3, 2]
        } else {
            &[0, 2, 1]
        },
    )?;
    key = g.reshape(key, &shape)?;
    key = maybe_scaled(g, key)?;
    let scores = g.add(Op::MatMul(MatMul::default()), &[query, key])?;
    let mut scores = maybe_scaled(g, scores)?;

    let shape = g.shape(scores);
    if g.dice.chance(50) {
        scores = g.reshape(scores, frame)?;
    }
    let is_guarded = g.dice.chance(50);
    for _ in 0..g.dice.below(3) {
        scores = mask(g, scores, is_guarded)?;
    }
    if g.dice.chance(5) {
        let half = g.constant(Tensor::scalar(0.5f32));
        scores = g.private(Op::Binary(BinaryOp::Mul), &[scores, half])?;
    }
    if g.dice.chance(50) {
        let shape = g.builder.dims(&shape).ok()?;
        scores = g.private(Op::Reshape { zero_copies: false }, &[scores, shape])?;
    }
    let weights = softmax(g, scores, is_guarded)?;
    let shape = g.builder.dims(&shape).ok()?;
    g.private(Op::Reshape { zero_copies: false }, &[weights, shape])
}

fn softmax(g: &mut Grower, scores: ValueId, is_guarded: bool) -> Option<ValueId> {
    let axis = g.dice.mostly(-1, -2);
    let weights = g.private(Op::Softmax { axis }, &[scores])?;
    g.sometimes_output(weights);
    if !is_guarded {
        return Some(weights);
    }
    let is_nan = g.private(Op::Unary(UnaryOp::IsNan), &[weights])?;
    let replacement = Tensor::scalar(g.dice.mostly(0.0f32, 0.5));
    let replacement = g.constant(replacement);
    g.add(Op::Where, &[is_nan, replacement, weights])
}

fn mask(g: &mut Grower, scores: ValueId, is_guarded: bool) -> Option<ValueId> {
    let shape = g.thinner(&g.shape(scores));
    // Unguarded, a row that is masked with infinities gives NaN, which would spread through later
    // motifs.
    let lowest = if is_guarded {
        g.dice.pick(&[f32::NEG_INFINITY, f32::MIN])
    } else {
        f32::MIN / 2.5
    };
    let fill = Tensor::scalar(g.dice.mostly(lowest, -3.0));
    let (fill, zero) = (g.constant(fill), g.constant(Tensor::scalar(0.0f32)));
    let condition = g.typed_input(DType::Bool, &shape);
    let added = match g.dice.below(5) {
        0 => return g.private(Op::Where, &[condition, scores, fill]),
        1 => return g.private(Op::Where, &[condition, fill, scores]),
        2 => g.input(&shape),
        3 => g.private(Op::Where, &[condition, zero, fill])?,
        _ => {
            let full = g.builder.dims(&g.shape(scores)).ok()?;
            let condition = g.private(Op::Expand, &[condition, full])?;
            g.private(Op::Where, &[condition, zero, fill])?
        }
    };
    let operands = g.dice.pick(&[[scores, added], [added, scores]]);
    g.private(Op::Binary(BinaryOp::Add), &operands)
}
