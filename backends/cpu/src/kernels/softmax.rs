//! Softmax along contiguous rows, and the passes over a row that attention shares with it.

use tindra_backend::Result;

use super::cuts::chunk_count;
use super::reduce::sum_of_chunks;
use super::{Call, Kernel, Operands, Rows, Scratch};
use crate::simd::{Four, Vector, dispatch, math};

/// `(input [rows, length], output [rows, length])`, with contiguous rows. The output may lie over
/// the input.
pub struct Softmax {
    /// Whether weights below 1e-30 of the largest are kept. Otherwise they become 0, which keeps
    /// subnormal numbers from slowing down the product that follows.
    pub keeps_tiny: bool,
}

impl Kernel for Softmax {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        Scratch::for_chunks::<[f32; 2]>(operands.get(0).sizes())
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        5 * operands.last().count()
    }

    /// # Safety
    /// Both operands are `f32`, of one shape, with contiguous rows. The output lies exactly over
    /// the input, or apart from it.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [rows, length] = call.operand(0).sizes();
        let input = call.operand(0).rows();
        let output = call.operand(1).rows();
        if chunk_count(length) > 1 {
            return self.run_by_chunks(call);
        }
        call.for_ranges(rows, 3 * length, |rows, _| {
            let input = input.from(rows.start, 0);
            let output = output.from(rows.start, 0);
            let rows = rows.len();
            dispatch!(call.isa, softmax(self, input, output, rows, length));
        })
    }
}

impl Softmax {
    /// For rows that are too long for one piece.
    unsafe fn run_by_chunks(&self, call: &Call<'_>) -> Result<()> {
        let [rows, length] = call.operand(0).sizes();
        let [input, output] = [0, 1].map(|k| call.operand(k).rows::<f32>());
        let chunks = chunk_count(length);
        let maxima = Rows {
            start: call.shared_scratch::<f32>(),
            stride: chunks,
        };
        let sums = maxima.from(rows, 0);
        call.for_chunks(rows, length, 1, |row, chunk, part| {
            let from = input.at(row, part.start);
            *maxima.at(row, chunk) = dispatch!(call.isa, greatest(from, part.len()));
        })?;
        call.for_chunks(rows, length, 2, |row, chunk, part| {
            let (from, to) = (input.at(row, part.start), output.at(row, part.start));
            let max = dispatch!(call.isa, greatest(maxima.at(row, 0), chunks));
            *sums.at(row, chunk) =
                dispatch!(call.isa, weigh(self.keeps_tiny, from, to, part.len(), max));
        })?;
        call.for_chunks(rows, length, 1, |row, _, part| {
            let to = output.at(row, part.start);
            let sum = sum_of_chunks(sums.at(row, 0), chunks);
            dispatch!(call.isa, scale(to, to, part.len(), 1.0 / sum as f32));
        })
    }
}

/// As [`exponentiate`], but may keep tiny weights.
///
/// # Safety
/// As for [`exponentiate`].
#[inline(always)]
pub unsafe fn weigh<V: Vector>(
    keeps_tiny: bool,
    from: *const f32,
    to: *mut f32,
    length: usize,
    max: f32,
) -> f32 {
    if !keeps_tiny {
        return exponentiate::<V>(from, to, length, max);
    }
    let mut sum = V::zero();
    let whole = length / (4 * V::LANES) * (4 * V::LANES);
    for at in (0..whole).step_by(4 * V::LANES) {
        let mut x = Four([sum; 4]);
        for k in 0..4 {
            x.0[k] = V::load(from.add(at + k * V::LANES)) - V::splat(max);
        }
        let Four(weights) = math::exp_of_negative_exactly(x);
        for k in 0..4 {
            weights[k].store(to.add(at + k * V::LANES));
        }
        sum = sum + ((weights[0] + weights[1]) + (weights[2] + weights[3]));
    }
    for at in (whole..length).step_by(V::LANES) {
        let x = V::load_up_to(from.add(at), length - at) - V::splat(max);
        let weights = math::exp_of_negative_exactly(x);
        weights.store_up_to(to.add(at), length - at);
        sum = sum + weights.and(V::first_lanes(length - at));
    }
    sum.sum()
}

#[inline(always)]
unsafe fn softmax<V: Vector>(
    kernel: &Softmax,
    input: Rows,
    output: Rows,
    rows: usize,
    length: usize,
) {
    for row in 0..rows {
        let from = input.at(row, 0);
        let to = output.at(row, 0);
        let max = greatest::<V>(from, length);
        let sum = weigh::<V>(kernel.keeps_tiny, from, to, length, max);
        scale::<V>(to, to, length, 1.0 / sum);
    }
}

/// The greatest element of a row. Where there is a NaN, any element.
///
/// # Safety
/// `row` must be readable for `length` floats.
#[inline(always)]
pub unsafe fn greatest<V: Vector>(row: *const f32, length: usize) -> f32 {
    let lowest = V::splat(f32::NEG_INFINITY);
    let mut best = [lowest; 2];
    let mut at = 0;
    while at + 2 * V::LANES <= length {
        best = [
            best[0].at_least(V::load(row.add(at))),
            best[1].at_least(V::load(row.add(at + V::LANES))),
        ];
        at += 2 * V::LANES;
    }
    while at < length {
        best[0] = best[0].at_least(
            V::first_lanes(length - at).select(V::load_up_to(row.add(at), length - at), lowest),
        );
        at += V::LANES;
    }
    best[0].at_least(best[1]).greatest_lane()
}

/// Writes `exp(x - max)` for each element, and returns their sum.
///
/// # Safety
/// `from` must be readable and `to` writable for `length` floats. They may be equal.
#[inline(always)]
unsafe fn exponentiate<V: Vector>(from: *const f32, to: *mut f32, length: usize, max: f32) -> f32 {
    let max = V::splat(max);
    let mut sum = V::zero();
    let whole = length / V::LANES * V::LANES;

    // Take four vectors at a time, then single ones, then a partial one.
    let interleaved = if V::INTERLEAVES {
        length / (4 * V::LANES) * (4 * V::LANES)
    } else {
        0
    };
    for at in (0..interleaved).step_by(4 * V::LANES) {
        let mut x = Four([max; 4]);
        for k in 0..4 {
            x.0[k] = V::load(from.add(at + k * V::LANES)) - max;
        }
        let Four(weights) = math::exp_of_negative(x);
        for k in 0..4 {
            weights[k].store(to.add(at + k * V::LANES));
        }
        sum = sum + ((weights[0] + weights[1]) + (weights[2] + weights[3]));
    }
    for at in (interleaved..whole).step_by(V::LANES) {
        let weights = math::exp_of_negative(V::load(from.add(at)) - max);
        weights.store(to.add(at));
        sum = sum + weights;
    }
    if whole < length {
        let weights = math::exp_of_negative(V::load_first(from.add(whole), length - whole) - max);
        weights.store_first(to.add(whole), length - whole);
        sum = sum + weights.and(V::first_lanes(length - whole));
    }
    sum.sum()
}

/// Writes each element times `factor`.
///
/// # Safety
/// `from` must be readable and `to` writable for `length` floats. They may be equal.
#[inline(always)]
pub unsafe fn scale<V: Vector>(from: *const f32, to: *mut f32, length: usize, factor: f32) {
    for at in (0..length).step_by(V::LANES) {
        (V::load_up_to(from.add(at), length - at) * V::splat(factor))
            .store_up_to(to.add(at), length - at);
    }
}
