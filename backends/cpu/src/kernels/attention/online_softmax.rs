//! Softmax over one block of keys at a time, with a running maximum and sum. Each query has a lane.

use std::ops::Range;

use crate::kernels::Rows;
use crate::simd::{Four, Lanewise, Vector, math};

/// What one panel of a strip keeps from block to block. All of it has a column for each query.
pub struct PanelState {
    pub columns: Range<usize>,
    /// The columns with their padding.
    pub width: usize,
    pub queries: Rows,
    pub output: Rows,
    /// Each query's greatest score so far, and the sum of its weights relative to that.
    pub maxima: *mut f32,
    pub sums: *mut f32,
}

/// What is added to a block of scores.
#[derive(Clone, Copy)]
pub enum Mask {
    Absent,
    /// The same for all queries.
    ByKey(*const f32),
    ByScore(Rows),
}

/// One panel's scores for a block of keys, with a row for each key.
pub struct ScoreBlock<'a> {
    pub panel: &'a PanelState,
    pub scores: Rows,
    pub keys: usize,
    pub scale: f32,
    pub keeps_tiny: bool,
    pub mask: Mask,
    /// The rows of the panel's output that hold sums from earlier blocks.
    pub output_rows: usize,
}

/// Turns scores into weights relative to the greatest score so far, and rescales the earlier sums
/// and output to match.
///
/// # Safety
/// The panel's `width` must be whole vectors. The scores must be valid for `keys` rows of that
/// width, and the mask readable for as many rows. The panel's maxima, its sums and `output_rows`
/// rows of its output must be valid for that width.
#[inline(always)]
pub unsafe fn softmax_block<V: Vector>(job: &ScoreBlock<'_>) {
    let ScoreBlock { panel, keys, .. } = *job;
    for column in (0..panel.width).step_by(V::LANES) {
        let scores = job.scores.from(0, column);
        let old_max = V::load(panel.maxima.add(column));
        let max = scale_and_mask(job, column, old_max);
        max.store(panel.maxima.add(column));

        // Exponentiate, four keys at a time.
        let mut sum = V::zero();
        let mut rest = scores;
        for _ in 0..keys / 4 {
            let mut four = Four([max; 4]);
            for k in 0..4 {
                four.0[k] = V::load(rest.at(k, 0)) - max;
            }
            let Four(weights) = exp(job.keeps_tiny, four);
            for k in 0..4 {
                weights[k].store(rest.at(k, 0));
            }
            sum = sum + ((weights[0] + weights[1]) + (weights[2] + weights[3]));
            rest.start = rest.at(4, 0);
        }
        for key in 0..keys % 4 {
            let weight = exp(job.keeps_tiny, V::load(rest.at(key, 0)) - max);
            weight.store(rest.at(key, 0));
            sum = sum + weight;
        }

        // What came before shrinks if the maximum has grown.
        let shrink = exp(job.keeps_tiny, old_max - max);
        V::load(panel.sums.add(column))
            .mul_add(shrink, sum)
            .store(panel.sums.add(column));
        if (max - old_max).sum() != 0.0 {
            for row in 0..job.output_rows {
                let output = panel.output.at(row, column);
                (V::load(output) * shrink).store(output);
            }
        }
    }
}

/// Scales one vector's scores and adds their mask. Returns the greatest, or `max` if that is
/// greater.
#[inline(always)]
unsafe fn scale_and_mask<V: Vector>(job: &ScoreBlock<'_>, column: usize, max: V) -> V {
    let scores = job.scores.from(0, column);
    let scale = V::splat(job.scale);
    // Four maxima in turn hide each other's latency.
    let mut maxima = [max; 4];
    macro_rules! pass {
        (|$key:ident| $added:expr) => {
            for $key in 0..job.keys {
                let score = V::load(scores.at($key, 0)).mul_add(scale, $added);
                score.store(scores.at($key, 0));
                maxima = [maxima[1], maxima[2], maxima[3], maxima[0].at_least(score)];
            }
        };
    }
    match job.mask {
        Mask::Absent => pass!(|key| V::zero()),
        Mask::ByKey(mask) => pass!(|key| V::splat(*mask.add(key))),
        Mask::ByScore(mask) => pass!(|key| V::load(mask.at(key, column))),
    }
    maxima[0]
        .at_least(maxima[1])
        .at_least(maxima[2].at_least(maxima[3]))
}

/// Replaces each of `count` scores, times `scale`, by `cap * tanh(score / cap)`.
///
/// # Safety
/// The scores must be valid for that many, rounded up to whole vectors.
#[inline(always)]
pub unsafe fn cap_scores<V: Vector>(scores: *mut f32, count: usize, scale: f32, cap: f32) {
    for at in (0..count).step_by(V::LANES) {
        let capped = math::tanh(V::load(scores.add(at)) * V::splat(scale / cap)) * V::splat(cap);
        capped.store(scores.add(at));
    }
}

/// Divides each column of the output by its sum, or fills it with `undefined` if that is 0 or NaN.
///
/// # Safety
/// The panel's `width` must be whole vectors. Its sums and `rows` rows of its output must be valid
/// for that width.
#[inline(always)]
pub unsafe fn divide_by_sums<V: Vector>(panel: &PanelState, rows: usize, undefined: f32) {
    for column in (0..panel.width).step_by(V::LANES) {
        let sum = V::load(panel.sums.add(column));
        let is_defined = V::zero().less(sum);
        let factor = V::splat(1.0) / sum;
        for row in 0..rows {
            let output = panel.output.at(row, column);
            is_defined
                .select(V::load(output) * factor, V::splat(undefined))
                .store(output);
        }
    }
}

#[inline(always)]
fn exp<V: Lanewise>(keeps_tiny: bool, x: V) -> V {
    if keeps_tiny {
        math::exp_of_negative_exactly(x)
    } else {
        math::exp_of_negative(x)
    }
}
