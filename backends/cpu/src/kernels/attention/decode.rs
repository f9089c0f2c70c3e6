//! Attention for a few queries: dot products with the keys, then a weighted sum of the values.
//!
//! Many keys are cut into *spans*. Each is attended to by itself, and their results are then
//! merged.

use std::ops::Range;

use tindra_backend::Result;

use super::{Attention, AttentionProblem};
use crate::kernels::softmax::weigh;
use crate::kernels::{Call, Rows, Scratch};
use crate::simd::{MAX_LANES, Vector, dispatch};

/// The keys whose scores are summed together.
const KEYS_AT_ONCE: usize = 8;

/// The most keys in a span.
const SPAN: usize = 2048;

/// A span's result is a row of the output, followed by its greatest score and its sum of weights.
const STATISTICS: usize = 2;

pub fn scratch(problem: &AttentionProblem<'_>) -> Scratch {
    let spans = problem.keys.div_ceil(SPAN);
    let results = if spans > 1 {
        problem.heads * problem.queries * spans
    } else {
        0
    };
    Scratch {
        shared: results * (problem.value_depth + STATISTICS) * size_of::<f32>(),
        per_lane: problem.keys.min(SPAN).next_multiple_of(MAX_LANES) * size_of::<f32>(),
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
    let AttentionProblem {
        keys,
        queries,
        value_depth,
        ..
    } = *problem;
    let rows = problem.heads * queries;
    let spans = keys.div_ceil(SPAN).max(1);
    let output_of = |row: usize| {
        problem
            .of_head(&problem.output, row / queries)
            .at(row % queries, 0)
    };
    let results = Rows {
        start: call.shared_scratch::<f32>(),
        stride: value_depth + STATISTICS,
    };
    let finish = |output: *mut f32, sum: f32| {
        let output = std::slice::from_raw_parts_mut(output, value_depth);
        if sum > 0.0 {
            let factor = 1.0 / sum;
            output.iter_mut().for_each(|element| *element *= factor);
        } else {
            output.fill(attention.undefined());
        }
    };

    let cost = keys.min(SPAN) * (problem.depth + value_depth) / 3;
    call.for_ranges(rows * spans, cost, |items, lane| {
        for item in items {
            let row = item / spans;
            let first = item % spans * SPAN;
            let own = first..keys.min(first + SPAN);
            let output = if spans == 1 {
                output_of(row)
            } else {
                results.at(item, 0)
            };
            let scores = call.lane_scratch(lane);
            let [max, sum] = dispatch!(
                call.isa,
                attend(attention, problem, row, own, scores, output)
            );
            if spans == 1 {
                finish(output, sum);
            } else {
                output
                    .add(value_depth)
                    .cast::<[f32; STATISTICS]>()
                    .write([max, sum]);
            }
        }
    })?;
    if spans == 1 {
        return Ok(());
    }

    // Bring each span's weights to the scale of the greatest score of all.
    call.for_ranges(rows, spans * (value_depth + 32), |rows, _| {
        for row in rows {
            let results = results.from(row * spans, 0);
            let max_of = |span: usize| *results.at(span, value_depth);
            let max = (0..spans).map(max_of).fold(f32::MIN, f32::max);
            let output = output_of(row);
            output.write_bytes(0, value_depth);
            let mut sum = 0.0;
            for span in 0..spans {
                let factor = (max_of(span) - max).exp();
                sum += *results.at(span, value_depth + 1) * factor;
                (0..value_depth).for_each(|k| *output.add(k) += *results.at(span, k) * factor);
            }
            finish(output, sum);
        }
    })
}

/// Writes one query's sum of the values of a span, by weights that are not yet divided by their
/// sum. Returns the greatest score, and that sum.
#[inline(always)]
unsafe fn attend<V: Vector>(
    attention: &Attention,
    problem: &AttentionProblem<'_>,
    row: usize,
    span: Range<usize>,
    scores: *mut f32,
    output: *mut f32,
) -> [f32; STATISTICS] {
    let AttentionProblem {
        depth, value_depth, ..
    } = *problem;
    let head = row / problem.queries;
    let query = row % problem.queries;
    let keys = span.len();
    let [key, value] = [&problem.key, &problem.value].map(|operand| {
        problem
            .of_key_head(operand, head / problem.group)
            .from(span.start, 0)
    });
    let input = problem.of_head(&problem.query, head).at(query, 0);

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

    // Turn the scores into weights. With a finite maximum, keys that are all masked weigh 0, not
    // NaN.
    let mask = problem.mask_of(head).from(query, span.start).start;
    let max = scale_and_mask::<V>(scores, attention.scale, mask, keys).max(f32::MIN);
    let sum = if keys == 0 {
        1.0
    } else {
        let length = keys.next_multiple_of(V::LANES);
        weigh::<V>(attention.keeps_tiny, scores, scores, length, max)
    };

    // Sum the values by those weights, in wide strips of columns and then in single vectors.
    let wide = if V::HAS_MASKS { 4 } else { 8 };
    let mut column = 0;
    while column + wide * V::LANES <= value_depth {
        let (values, to) = (value.from(0, column), output.add(column));
        match wide {
            4 => weighted_sum::<V, 4>(scores, values, keys, to, V::LANES),
            _ => weighted_sum::<V, 8>(scores, values, keys, to, V::LANES),
        }
        column += wide * V::LANES;
    }
    while column < value_depth {
        let (values, to) = (value.from(0, column), output.add(column));
        weighted_sum::<V, 1>(scores, values, keys, to, value_depth - column);
        column += V::LANES;
    }
    [max, sum]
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
pub(super) unsafe fn scale_and_mask<V: Vector>(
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
