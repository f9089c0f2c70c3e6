//! Attention for a few queries: dot products with the keys, then a weighted sum of the values.

use tindra_backend::Result;

use super::{Attention, AttentionProblem};
use crate::kernels::softmax::{exponentiate, scale};
use crate::kernels::{Call, Rows, Scratch};
use crate::simd::{MAX_LANES, Vector, dispatch};

/// The keys whose scores are summed together.
const KEYS_AT_ONCE: usize = 8;

pub fn scratch(problem: &AttentionProblem<'_>) -> Scratch {
    Scratch {
        shared: 0,
        per_lane: problem.keys.next_multiple_of(MAX_LANES) * size_of::<f32>(),
    }
}

/// Computes one query of one head at a time.
///
/// # Safety
/// The problem's operands must be as [`Attention`] requires, and the call must have [`scratch`].
pub unsafe fn run(
    attention: &Attention,
    problem: &AttentionProblem<'_>,
    call: &Call<'_>,
) -> Result<()> {
    let cost = problem.keys * (problem.depth + problem.value_depth) / 3;
    call.for_ranges(problem.heads * problem.queries, cost, |rows, lane| {
        for row in rows {
            let head = row / problem.queries;
            let query = row % problem.queries;
            let scores = call.lane_scratch(lane);
            dispatch!(call.isa, attend(attention, problem, head, query, scores));
        }
    })
}

#[inline(always)]
unsafe fn attend<V: Vector>(
    attention: &Attention,
    problem: &AttentionProblem<'_>,
    head: usize,
    query: usize,
    scores: *mut f32,
) {
    let AttentionProblem {
        keys,
        depth,
        value_depth,
        ..
    } = *problem;
    let [key, value] = [&problem.key, &problem.value]
        .map(|operand| problem.of_key_head(operand, head / problem.group));
    let [input, output] = [&problem.query, &problem.output]
        .map(|operand| problem.of_head(operand, head).at(query, 0));

    // Score each key.
    for first in (0..keys).step_by(KEYS_AT_ONCE) {
        dot_products::<V>(
            input,
            key.from(first, 0),
            keys - first,
            depth,
            scores.add(first),
        );
    }

    // Turn the scores into weights, which are not yet divided by their sum.
    let max = scale_and_mask::<V>(
        scores,
        attention.scale,
        problem.mask_of(head).from(query, 0).start,
        keys,
    );
    let sum = if keys == 0 {
        1.0
    } else {
        exponentiate::<V>(scores, scores, keys.next_multiple_of(V::LANES), max)
    };

    // Sum the values by those weights, in wide strips of columns and then in single vectors.
    let wide = if V::HAS_MASKS { 4 } else { 8 };
    let mut column = 0;
    while column + wide * V::LANES <= value_depth {
        match wide {
            4 => weighted_sum::<V, 4>(
                scores,
                value.from(0, column),
                keys,
                output.add(column),
                V::LANES,
            ),
            _ => weighted_sum::<V, 8>(
                scores,
                value.from(0, column),
                keys,
                output.add(column),
                V::LANES,
            ),
        }
        column += wide * V::LANES;
    }
    while column < value_depth {
        weighted_sum::<V, 1>(
            scores,
            value.from(0, column),
            keys,
            output.add(column),
            value_depth - column,
        );
        column += V::LANES;
    }

    // Divide by the sum.
    if sum > 0.0 {
        scale::<V>(output, output, value_depth, 1.0 / sum);
    } else {
        std::slice::from_raw_parts_mut(output, value_depth).fill(attention.undefined());
    }
}

/// Writes the products of `query` with eight keys. If fewer remain, the last is repeated.
#[inline(always)]
unsafe fn dot_products<V: Vector>(
    query: *const f32,
    keys: Rows,
    remaining: usize,
    depth: usize,
    to: *mut f32,
) {
    let mut sums = [V::zero(); KEYS_AT_ONCE];
    for at in (0..depth).step_by(V::LANES) {
        let part = V::load_up_to(query.add(at), depth - at);
        for i in 0..KEYS_AT_ONCE {
            sums[i] = part.mul_add(
                V::load_up_to(keys.at(i.min(remaining - 1), at), depth - at),
                sums[i],
            );
        }
    }
    V::store_sums(sums, to);
}

/// Scales a row of scores and adds its mask, which may be null. Returns the greatest. The row has
/// room for whole vectors, and its last is filled up with negative infinity.
#[inline(always)]
unsafe fn scale_and_mask<V: Vector>(
    scores: *mut f32,
    scale: f32,
    mask: *const f32,
    length: usize,
) -> f32 {
    let lowest = V::splat(f32::NEG_INFINITY);
    let mut best = lowest;
    for at in (0..length).step_by(V::LANES) {
        let added = if mask.is_null() {
            V::zero()
        } else {
            V::load_up_to(mask.add(at), length - at)
        };
        let mut score = V::load(scores.add(at)).mul_add(V::splat(scale), added);
        if length - at < V::LANES {
            score = V::first_lanes(length - at).select(score, lowest);
        }
        score.store(scores.add(at));
        best = best.at_least(score);
    }
    best.greatest_lane()
}

/// Sums `WIDE` vectors of each row, each of them at most `lanes` long.
#[inline(always)]
unsafe fn weighted_sum<V: Vector, const WIDE: usize>(
    weights: *const f32,
    rows: Rows,
    count: usize,
    to: *mut f32,
    lanes: usize,
) {
    let mut sums = [V::zero(); WIDE];
    for row in 0..count {
        let weight = V::splat(*weights.add(row));
        for j in 0..WIDE {
            sums[j] = weight.mul_add(V::load_up_to(rows.at(row, j * V::LANES), lanes), sums[j]);
        }
    }
    for j in 0..WIDE {
        sums[j].store_up_to(to.add(j * V::LANES), lanes);
    }
}
