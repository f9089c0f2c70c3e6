//! A decoding step over caches, whose speed is that of memory.
//!
//! All heads of a query go through a *span* of positions together, a few rows at a time. So the
//! cache is read once and in order, however many heads share each key. The spans' results are then
//! merged.

use std::ops::Range;

use tindra_backend::Result;
use tindra_ir::DType;

use super::cached::{CachedProblem, with_scratch};
use super::decode::scale_and_mask;
use super::online_softmax::cap_scores;
use crate::kernels::direct::DirectCall;
use crate::kernels::softmax::weigh;
use crate::kernels::{Rows, Scratch};
use crate::simd::{CACHE_LINE, Vector, dispatch, prefetch_l2};

/// The most positions in a span.
const SPAN: usize = 128;
/// The rows that all heads take in turn.
const ROWS_AT_ONCE: usize = 8;
/// The least distance in bytes at which rows are prefetched.
const STREAM_AHEAD: usize = 8 << 10;
/// A head's result for a span is a row of the output, followed by its greatest score and its sum of
/// weights.
const STATISTICS: usize = 2;

struct Span {
    stream: usize,
    query: usize,
    positions: Range<usize>,
}

/// # Safety
/// The problem's output must be writable, and both its depths whole vectors.
pub unsafe fn run(problem: &CachedProblem<'_>, direct: &DirectCall<'_>) -> Result<()> {
    let CachedProblem {
        queries,
        heads,
        depth,
        value_depth,
        ..
    } = *problem;
    let mut spans = Vec::new();
    let mut spans_of_rows = Vec::new();
    for (stream, keys) in problem.keys.iter().enumerate() {
        let length = keys.shape()[0];
        for query in 0..queries {
            let visible = problem.attention.visible(length - queries + query, length);
            let first = spans.len();
            for start in visible.clone().step_by(SPAN) {
                let positions = start..visible.end.min(start + SPAN);
                spans.push(Span {
                    stream,
                    query,
                    positions,
                });
            }
            spans_of_rows.push(first..spans.len());
        }
    }
    let stride = value_depth + STATISTICS;
    let scratch = Scratch {
        shared: spans.len() * heads * stride * size_of::<f32>(),
        per_lane: heads * SPAN * size_of::<f32>(),
    };
    let positions: usize = spans.iter().map(|span| span.positions.len()).sum();
    let cost = positions.div_ceil(spans.len()) * heads * (depth + value_depth) / 12;
    let is_half = problem.keys[0].dtype() == DType::F16;

    with_scratch(direct, scratch, |call| {
        let results = Rows {
            start: call.shared_scratch::<f32>(),
            stride,
        };
        call.for_ranges(spans.len(), cost, |own, lane| {
            for index in own {
                let span = &spans[index];
                let scores = Rows {
                    start: call.lane_scratch(lane),
                    stride: SPAN,
                };
                let results = results.from(index * heads, 0);
                if is_half {
                    dispatch!(call.isa, attend::<true>(problem, span, scores, results));
                } else {
                    dispatch!(call.isa, attend::<false>(problem, span, scores, results));
                }
            }
        })?;
        let cost = spans.len().div_ceil(spans_of_rows.len()) * value_depth / 4;
        call.for_ranges(spans_of_rows.len() * heads, cost, |own, _| {
            for index in own {
                let (spans, head) = (&spans_of_rows[index / heads], index % heads);
                let results = Rows {
                    start: results.at(spans.start * heads + head, 0),
                    stride: heads * stride,
                };
                let output = problem.output.add(index * value_depth);
                dispatch!(call.isa, merge(problem, head, results, spans.len(), output));
            }
        })
    })
}

/// The rows of one stream's keys or values, from the start of a span on.
#[derive(Clone, Copy)]
struct CacheRows<const IS_HALF: bool> {
    start: *const u8,
    /// In elements.
    stride: usize,
}

impl<const IS_HALF: bool> CacheRows<IS_HALF> {
    const ELEMENT_BYTES: usize = if IS_HALF { 2 } else { 4 };

    #[inline(always)]
    fn from(self, row: usize, column: usize) -> Self {
        let start = self
            .start
            .wrapping_add((row * self.stride + column) * Self::ELEMENT_BYTES);
        Self { start, ..self }
    }

    #[inline(always)]
    unsafe fn load<V: Vector>(self, row: usize, column: usize) -> V {
        let start = self.from(row, column).start;
        if IS_HALF {
            V::load_f16(start.cast())
        } else {
            V::load(start.cast())
        }
    }

    /// Prefetches one head's share of the rows that come some way after these.
    #[inline(always)]
    fn fetch_ahead(self, head: usize, lines_each: usize) {
        let ahead = STREAM_AHEAD.max(ROWS_AT_ONCE * self.stride * Self::ELEMENT_BYTES);
        for line in head * lines_each..(head + 1) * lines_each {
            prefetch_l2(self.start.wrapping_add(ahead + line * CACHE_LINE));
        }
    }

    fn lines_for_each(self, heads: usize) -> usize {
        (ROWS_AT_ONCE * self.stride * Self::ELEMENT_BYTES).div_ceil(heads * CACHE_LINE)
    }
}

/// Writes each head's result for a span, by weights that are not yet divided by their sum. The
/// results must start as zeros.
#[inline(always)]
unsafe fn attend<V: Vector, const IS_HALF: bool>(
    problem: &CachedProblem<'_>,
    span: &Span,
    scores: Rows,
    results: Rows,
) {
    let CachedProblem {
        heads,
        key_heads,
        depth,
        value_depth,
        attention,
        ..
    } = *problem;
    let group = heads / key_heads;
    let count = span.positions.len();
    let [keys, values] =
        [(problem.keys, depth), (problem.values, value_depth)].map(|(streams, depth)| {
            let start = streams[span.stream].bytes().as_ptr();
            CacheRows::<IS_HALF> {
                start,
                stride: key_heads * depth,
            }
            .from(span.positions.start, 0)
        });
    let queries = problem
        .query
        .as_ptr()
        .add((span.stream * problem.queries + span.query) * heads * depth);

    // Score each key.
    let lines_each = keys.lines_for_each(heads);
    for first in (0..count).step_by(ROWS_AT_ONCE) {
        for key_head in 0..key_heads {
            for head in key_head * group..(key_head + 1) * group {
                keys.from(first, 0).fetch_ahead(head, lines_each);
                let own = keys.from(first, key_head * depth);
                let sums = dot_products::<V, IS_HALF>(
                    queries.add(head * depth),
                    own,
                    count - first,
                    depth,
                );
                V::store_sums(sums, scores.at(head, first));
            }
        }
    }

    // Turn the scores into weights. With a finite maximum, keys that are all masked weigh 0.
    for head in 0..heads {
        let scores = scores.at(head, 0);
        let mut scale = attention.scale;
        if let Some(cap) = attention.softcap {
            cap_scores::<V>(scores, count, scale, cap);
            scale = 1.0;
        }
        let mut mask = problem.mask_row(span.stream, head, span.query);
        if !mask.is_null() {
            mask = mask.add(span.positions.start);
        }
        let max = scale_and_mask::<V>(scores, scale, mask, count).max(f32::MIN);
        let sum = weigh::<V>(false, scores, scores, count.next_multiple_of(V::LANES), max);
        results
            .at(head, value_depth)
            .cast::<[f32; STATISTICS]>()
            .write([max, sum]);
    }

    // Sum the values by those weights, in wide strips of columns and then in single vectors.
    let lines_each = values.lines_for_each(heads);
    let wide = if V::HAS_MASKS { 4 } else { 8 };
    for first in (0..count).step_by(ROWS_AT_ONCE) {
        let rows = ROWS_AT_ONCE.min(count - first);
        for key_head in 0..key_heads {
            for head in key_head * group..(key_head + 1) * group {
                values.from(first, 0).fetch_ahead(head, lines_each);
                let weights = scores.at(head, first);
                let mut column = 0;
                while column < value_depth {
                    let own = values.from(first, key_head * value_depth + column);
                    let to = results.at(head, column);
                    column += V::LANES
                        * match wide {
                            _ if column + wide * V::LANES > value_depth => {
                                add_weighted::<V, IS_HALF, 1>(weights, own, rows, to)
                            }
                            4 => add_weighted::<V, IS_HALF, 4>(weights, own, rows, to),
                            _ => add_weighted::<V, IS_HALF, 8>(weights, own, rows, to),
                        };
                }
            }
        }
    }
}

/// The products of `query` with eight keys, before their lanes are summed. If fewer keys remain,
/// the last is repeated.
#[inline(always)]
unsafe fn dot_products<V: Vector, const IS_HALF: bool>(
    query: *const f32,
    keys: CacheRows<IS_HALF>,
    remaining: usize,
    depth: usize,
) -> [V; ROWS_AT_ONCE] {
    let mut rows = [keys; ROWS_AT_ONCE];
    for i in 0..ROWS_AT_ONCE {
        rows[i] = keys.from(i.min(remaining - 1), 0);
    }
    let mut sums = [V::zero(); ROWS_AT_ONCE];
    for at in (0..depth).step_by(V::LANES) {
        let part = V::load(query.add(at));
        for i in 0..ROWS_AT_ONCE {
            sums[i] = part.mul_add(rows[i].load(0, at), sums[i]);
        }
    }
    sums
}

/// Adds `WIDE` vectors of each of `count` rows to `to`, and returns `WIDE`.
#[inline(always)]
unsafe fn add_weighted<V: Vector, const IS_HALF: bool, const WIDE: usize>(
    weights: *const f32,
    rows: CacheRows<IS_HALF>,
    count: usize,
    to: *mut f32,
) -> usize {
    let mut sums = [V::zero(); WIDE];
    for j in 0..WIDE {
        sums[j] = V::load(to.add(j * V::LANES));
    }
    for row in 0..count {
        let weight = V::splat(*weights.add(row));
        for j in 0..WIDE {
            sums[j] = weight.mul_add(rows.load(row, j * V::LANES), sums[j]);
        }
    }
    for j in 0..WIDE {
        sums[j].store(to.add(j * V::LANES));
    }
    WIDE
}

/// Brings one head's results for `spans` spans to the scale of the greatest score of all, and adds
/// them to an output of zeros.
#[inline(always)]
unsafe fn merge<V: Vector>(
    problem: &CachedProblem<'_>,
    head: usize,
    results: Rows,
    spans: usize,
    output: *mut f32,
) {
    let depth = problem.value_depth;
    let sink = problem.sinks[head];
    let max = (0..spans)
        .map(|span| *results.at(span, depth))
        .fold(sink, f32::max);
    let mut sum = (sink - max).exp();
    for span in 0..spans {
        let factor = (*results.at(span, depth) - max).exp();
        sum += *results.at(span, depth + 1) * factor;
        for at in (0..depth).step_by(V::LANES) {
            V::load(results.at(span, at))
                .mul_add(V::splat(factor), V::load(output.add(at)))
                .store(output.add(at));
        }
    }
    let output = std::slice::from_raw_parts_mut(output, depth);
    if sum > 0.0 {
        let factor = 1.0 / sum;
        output.iter_mut().for_each(|element| *element *= factor);
    } else {
        output.fill(if problem.attention.nan_to_zero {
            0.0
        } else {
            f32::NAN
        });
    }
}
