//! Group and instance norms of channels-last images.
//!
//! Each run of pixels gives a mean and a sum of squared distances from it for each channel. Those
//! of a group are merged in `f64`, which loses nothing to a large mean.

use tindra_backend::Result;

use super::epilogue::{BoundEpilogue, Epilogue};
use super::{Call, Kernel, Operands, Rows, Scratch};
use crate::simd::{Vector, dispatch};

/// The pixels in a run. They are read twice, the second time from the cache.
const RUN: usize = 128;

/// `(input [batch, pixels, channels], epilogue..., output [batch, pixels, channels])`, with
/// contiguous channels, and images that follow each other as pixels do. The output may lie over the
/// input.
pub struct GroupNorm {
    pub groups: usize,
    pub epsilon: f32,
    pub epilogue: Epilogue,
}

impl Kernel for GroupNorm {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let [batch, pixels, channels] = operands.get(0).sizes();
        Scratch {
            shared: batch * self.groups * size_of::<[f64; 2]>()
                + batch * (pixels.div_ceil(RUN) + 1) * 2 * channels * size_of::<f32>(),
            per_lane: 0,
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        6 * operands.last().count()
    }

    /// # Safety
    /// All operands are `f32`, and `groups` divides the channels. The input and the output have one
    /// shape, and each is one matrix with a row for each pixel of the batch. The output may lie
    /// exactly over the input.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [batch, pixels, channels] = call.operand(0).sizes();
        let input = call.operand(0).rows::<f32>();
        let runs = pixels.div_ceil(RUN);
        let group_channels = channels / self.groups;

        // The scratch starts with two totals for each group.
        let totals = call.shared_scratch::<[f64; 2]>();

        // The rest has a column for each channel. Each run has two rows: its means, and its sums
        // of squares. After those, each image has two: its means, and its normalizing factors.
        let table = Rows {
            start: totals.add(batch * self.groups).cast::<f32>(),
            stride: channels,
        };
        let run_statistics = |run: usize| table.from(2 * run, 0);
        let image_statistics = |image: usize| table.from(2 * (batch * runs + image), 0);
        // A run's first pixel in the batch, and how many it has.
        let pixels_of = |run: usize| {
            let image = run / runs;
            let first = run % runs * RUN;
            (image * pixels + first, RUN.min(pixels - first))
        };

        // Measure each run.
        call.for_ranges(batch * runs, RUN * channels, |part, _| {
            for run in part {
                let (first, count) = pixels_of(run);
                let to = run_statistics(run);
                dispatch!(call.isa, measure(input.from(first, 0), count, channels, to));
            }
        })?;

        // Merge the runs and channels of each group. Distances count from the first mean.
        call.in_phases(
            batch * self.groups,
            runs,
            8 * group_channels,
            |item, own_runs| {
                let image = item / self.groups;
                let first = item % self.groups * group_channels;
                let origin = f64::from(*run_statistics(image * runs).at(0, first));
                let [mut sum, mut squares] = if own_runs.start == 0 {
                    [0.0; 2]
                } else {
                    *totals.add(item)
                };
                for run in own_runs.clone().map(|run| image * runs + run) {
                    let count = pixels_of(run).1 as f64;
                    let statistics = run_statistics(run);
                    for channel in first..first + group_channels {
                        let distance = f64::from(*statistics.at(0, channel)) - origin;
                        sum += count * distance;
                        squares +=
                            f64::from(*statistics.at(1, channel)) + count * distance * distance;
                    }
                }
                *totals.add(item) = [sum, squares];
                if own_runs.end < runs {
                    return;
                }

                let total = (pixels * group_channels) as f64;
                let shift = sum / total;
                let variance = (squares / total - shift * shift).abs();
                let factor = 1.0 / (variance + f64::from(self.epsilon)).sqrt();
                let statistics = image_statistics(image);
                for channel in first..first + group_channels {
                    *statistics.at(0, channel) = (origin + shift) as f32;
                    *statistics.at(1, channel) = factor as f32;
                }
            },
        )?;

        // Normalize each run.
        let epilogue = self.epilogue.bind(call.operands);
        let output = call.operands.last().rows();
        call.for_ranges(batch * runs, 2 * RUN * channels, |part, _| {
            for run in part {
                let (first, count) = pixels_of(run);
                let statistics = image_statistics(run / runs);
                let from = input.from(first, 0);
                let epilogue = &epilogue.from(first, 0);
                let to = output.from(first, 0);
                dispatch!(
                    call.isa,
                    normalize(from, statistics, epilogue, to, count, channels)
                );
                epilogue.activate(call.isa, to, count, channels);
            }
        })
    }
}

/// Writes each column's mean, and below it the sum of its squared distances from that.
#[inline(always)]
unsafe fn measure<V: Vector>(from: Rows, rows: usize, columns: usize, to: Rows) {
    const STRIP: usize = 4;
    for first in (0..columns).step_by(STRIP * V::LANES) {
        let remaining = |j: usize| columns.saturating_sub(first + j * V::LANES);
        let mut means = [V::zero(); STRIP];
        let mut squares = [V::zero(); STRIP];
        for row in 0..rows {
            for j in 0..STRIP {
                means[j] =
                    means[j] + V::load_up_to(from.at(row, first + j * V::LANES), remaining(j));
            }
        }
        for j in 0..STRIP {
            means[j] = means[j] / V::splat(rows as f32);
        }
        for row in 0..rows {
            for j in 0..STRIP {
                let distance =
                    V::load_up_to(from.at(row, first + j * V::LANES), remaining(j)) - means[j];
                squares[j] = distance.mul_add(distance, squares[j]);
            }
        }
        for j in 0..STRIP {
            means[j].store_up_to(to.at(0, first + j * V::LANES), remaining(j));
            squares[j].store_up_to(to.at(1, first + j * V::LANES), remaining(j));
        }
    }
}

/// Writes `epilogue((x - mean) * factor)`. `statistics` has a row of means and a row of factors.
#[inline(always)]
unsafe fn normalize<V: Vector>(
    from: Rows,
    statistics: Rows,
    epilogue: &BoundEpilogue,
    to: Rows,
    rows: usize,
    columns: usize,
) {
    let epilogue = *epilogue;
    for row in 0..rows {
        for at in (0..columns).step_by(V::LANES) {
            let remaining = columns - at;
            let distance = V::load_up_to(from.at(row, at), remaining)
                - V::load_up_to(statistics.at(0, at), remaining);
            let mut normal = [[distance * V::load_up_to(statistics.at(1, at), remaining)]];
            epilogue.apply(&mut normal, (row, at), (1, remaining));
            normal[0][0].store_up_to(to.at(row, at), remaining);
        }
    }
}
