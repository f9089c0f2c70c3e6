//! Pools regions of a channels-last image to a fixed number of bins.
//!
//! A bin's samples form a grid, so their weights are a product of one list for the rows and one for
//! the columns. Samples that touch the same pixel are merged in those lists. A bin thus costs no
//! more than the pixels that it covers, however many samples it has.

use std::ops::Range;

use smallvec::SmallVec;
use tindra_backend::{Error, Result};
use tindra_ir::op::{self, RoiMode};

use super::indices::IndexCheck;
use super::{Call, Kernel};
use crate::simd::{Vector, dispatch};

/// The most samples along one side of a bin, as on the interpreter.
const MOST_SAMPLES: f64 = 16384.0;

/// About the most pixels of one bin that a piece reads.
const PIXELS_AT_ONCE: usize = 64 << 10;

/// The vectors of channels that are pooled at once.
const WIDE: usize = 4;

/// `(image [batch, height, width, channels], regions [count, 4], i64 images [count], output [count,
/// bins, channels])`. The last three are contiguous, and so are the image's channels.
pub struct RoiPool(pub op::RoiPool);

/// One row or column of pixels, and the weights that a bin's samples give it.
#[derive(Clone, Copy)]
struct Line {
    index: usize,
    total: f32,
    least: f32,
    greatest: f32,
}

/// What a bin reads along one axis.
#[derive(Default)]
struct BinSide {
    /// In ascending order.
    lines: SmallVec<[Line; 16]>,
    samples: usize,
    /// Whether some sample lies outside the image, and so counts as 0.
    leaves_image: bool,
}

impl BinSide {
    fn add(&mut self, index: usize, weight: f32) {
        let mut latest = self.lines.iter_mut().rev().take(2);
        let Some(line) = latest.find(|line| line.index == index) else {
            return self.lines.push(Line {
                index,
                total: weight,
                least: weight,
                greatest: weight,
            });
        };
        line.total += weight;
        line.least = line.least.min(weight);
        line.greatest = line.greatest.max(weight);
    }
}

impl RoiPool {
    /// The start and the end of a region along the height, and along the width.
    unsafe fn extents(&self, call: &Call<'_>, region: usize) -> [(f64, f64); 2] {
        let corners = call.operand(1).start::<f32>().add(4 * region);
        let at = |k: usize| f64::from(*corners.add(k) * self.0.scale);
        [(at(1), at(3)), (at(0), at(2))]
    }

    /// For aligning: where a region starts, its length, and the samples in each bin.
    fn sampling(&self, (from, to): (f64, f64), axis: usize) -> (f64, f64, f64) {
        let (start, length) = if self.0.half_pixel {
            (from - 0.5, to - from)
        } else {
            (from, (to - from).max(1.0))
        };
        let samples = match self.0.samples {
            0 => (length as f32 / self.0.bins[axis] as f32).ceil().into(),
            fixed => fixed as f64,
        };
        (start, length, samples)
    }

    /// Lists what one bin reads along an axis of this size.
    fn side(&self, extent: (f64, f64), axis: usize, bin: usize, size: usize, side: &mut BinSide) {
        let bins = self.0.bins[axis];
        side.lines.clear();
        side.leaves_image = false;

        // Max pooling rounds the region and its bins to whole pixels, and each of those is a
        // sample.
        if self.0.mode == RoiMode::Max {
            let (from, to) = (extent.0.round(), extent.1.round());
            let length = (to - from + 1.0).max(1.0) as f32 / bins as f32;
            let edge = |offset: f32| (f64::from(offset) + from).clamp(0.0, size as f64) as usize;
            let inside =
                edge((bin as f32 * length).floor())..edge(((bin + 1) as f32 * length).ceil());
            side.samples = inside.len();
            return inside.for_each(|index| side.add(index, 1.0));
        }

        let (start, length, samples) = self.sampling(extent, axis);
        side.samples = samples as usize;
        for k in 0..side.samples {
            // Take the samples in ascending order, even if the region is upside down.
            let k = if length < 0.0 {
                side.samples - 1 - k
            } else {
                k
            };
            let x = start + (bin as f64 + (k as f64 + 0.5) / samples) * length / bins as f64;
            if size == 0 || !(-1.0..=size as f64).contains(&x) {
                side.leaves_image = true;
                continue;
            }
            let x = x.clamp(0.0, size as f64 - 1.0);
            let before = x as usize;
            let fraction = (x - before as f64) as f32;
            side.add(before, 1.0 - fraction);
            side.add((before + 1).min(size - 1), fraction);
        }
    }

    /// Checks the regions, and estimates the most pixels and the most samples that a bin has.
    unsafe fn survey(&self, call: &Call<'_>, sizes: [usize; 2]) -> Result<(usize, usize)> {
        let check = IndexCheck::default();
        let images = call.operand(2);
        let mut most_pixels = 0;
        let mut most_samples = 0;
        for region in 0..images.count() {
            if region % 4096 == 0 {
                call.run.parallel().checkpoint()?;
            }
            check.position(*images.start::<i64>().add(region), call.operand(0).shape[0]);
            let mut pixels = 1;
            for (axis, extent) in self.extents(call, region).into_iter().enumerate() {
                let (_, length, mut samples) = self.sampling(extent, axis);
                let covered =
                    (length.abs() / self.0.bins[axis] as f64 + 2.0).min(sizes[axis] as f64);
                if self.0.mode == RoiMode::Max {
                    samples = covered;
                } else if samples > MOST_SAMPLES || samples.is_nan() {
                    return Err(Error::invalid(format!(
                        "a bin would take {samples} samples along one side, \
                         but the limit is {MOST_SAMPLES}"
                    )));
                }
                pixels *= covered.min(2.0 * samples) as usize;
                most_samples = most_samples.max(samples as usize);
            }
            most_pixels = most_pixels.max(pixels);
        }
        check.outcome()?;
        Ok((most_pixels, most_samples))
    }
}

impl Kernel for RoiPool {
    /// # Safety
    /// The image, the regions and the output are `f32`. The output has the image's channels and the
    /// operator's bins, and overlaps no input. The regions and the images may have any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let image = call.operand(0);
        let output = call.operand(3);
        let [regions, bins, channels] = output.sizes();
        // The other axis of an empty image may be of any size, so no loop may run over it.
        let sizes = if image.count() == 0 {
            [0, 0]
        } else {
            [image.shape[1], image.shape[2]]
        };
        let (pixels, samples) = self.survey(call, sizes)?;

        // An item of work is a bin, or a few of its channels if it is large.
        let strip = if pixels * channels > 256 << 10 {
            call.isa.lanes()
        } else {
            channels
        };
        let strips = channels.div_ceil(strip);
        let cost = 64 + 32 * samples + (pixels + 2) * strip / 4;
        let check = IndexCheck::default();
        let pool = |items: Range<usize>, rows: Range<usize>| {
            let mut sides = [BinSide::default(), BinSide::default()];
            for item in items {
                let region = item / strips / bins;
                let bin = item / strips % bins;
                let place = [bin / self.0.bins[1], bin % self.0.bins[1]];
                for (axis, extent) in self.extents(call, region).into_iter().enumerate() {
                    self.side(extent, axis, place[axis], sizes[axis], &mut sides[axis]);
                }
                let index = *call.operand(2).start::<i64>().add(region);
                let Some(index) = check.position(index, image.shape[0]) else {
                    return;
                };
                let first = item % strips * strip;
                let listed = |row: usize| row.min(sides[0].lines.len());
                let job = &Bin {
                    image: image.start::<f32>().wrapping_add(index * image.strides[0]),
                    strides: [image.strides[1], image.strides[2]],
                    sides: &sides,
                    rows: &sides[0].lines[listed(rows.start)..listed(rows.end)],
                    resumes: rows.start > 0,
                    channels: first..channels.min(first + strip),
                    to: output.start::<f32>().add(item / strips * channels),
                };
                if self.0.mode == RoiMode::AlignAverage {
                    dispatch!(call.isa, average(job));
                } else {
                    dispatch!(call.isa, maximum(job));
                }
            }
        };

        // A huge bin takes several rounds, each for some of its rows.
        let rounds = pixels.div_ceil(PIXELS_AT_ONCE).clamp(1, sizes[0].max(1));
        let rows_each = sizes[0].div_ceil(rounds).max(1);
        for first in (0..sizes[0].max(1)).step_by(rows_each) {
            call.run.parallel().checkpoint()?;
            call.for_ranges(regions * bins * strips, cost / rounds + 1, |items, _| {
                pool(items, first..first + rows_each);
            })?;
        }
        Ok(())
    }
}

/// Some channels of one bin.
struct Bin<'a> {
    image: *const f32,
    strides: [usize; 2],
    sides: &'a [BinSide; 2],
    /// Those of its rows that this round takes.
    rows: &'a [Line],
    /// Whether the output holds the result of earlier rounds.
    resumes: bool,
    channels: Range<usize>,
    to: *mut f32,
}

#[inline(always)]
unsafe fn average<V: Vector>(bin: &Bin<'_>) {
    let [rows, columns] = bin.sides;
    let divisor = V::splat((rows.samples * columns.samples).max(1) as f32);
    let mut channel = bin.channels.start;
    macro_rules! strip {
        ($wide:expr, $lanes:expr) => {{
            let mut totals = [V::zero(); $wide];
            for row in bin.rows {
                let start = bin.image.add(row.index * bin.strides[0] + channel);
                let mut sums = [V::zero(); $wide];
                for column in &columns.lines {
                    let pixel = start.add(column.index * bin.strides[1]);
                    for j in 0..$wide {
                        let x = V::load_up_to(pixel.add(j * V::LANES), $lanes);
                        sums[j] = x.mul_add(V::splat(column.total), sums[j]);
                    }
                }
                for j in 0..$wide {
                    totals[j] = sums[j].mul_add(V::splat(row.total), totals[j]);
                }
            }
            for j in 0..$wide {
                let to = bin.to.add(channel + j * V::LANES);
                let mut mean = totals[j] / divisor;
                if bin.resumes {
                    mean = mean + V::load_up_to(to, $lanes);
                }
                mean.store_up_to(to, $lanes);
            }
            channel += $wide * V::LANES;
        }};
    }
    while channel + WIDE * V::LANES <= bin.channels.end {
        strip!(WIDE, V::LANES);
    }
    while channel < bin.channels.end {
        strip!(1, bin.channels.end - channel);
    }
}

/// The greatest weighted pixel. That has its greatest weight if it is positive, and else its least.
#[inline(always)]
unsafe fn maximum<V: Vector>(bin: &Bin<'_>) {
    let [_, columns] = bin.sides;
    let has_zero = bin
        .sides
        .iter()
        .any(|side| side.leaves_image || side.samples == 0);
    for channel in bin.channels.clone().step_by(V::LANES) {
        let remaining = bin.channels.end - channel;
        let mut best = V::splat(if has_zero { 0.0 } else { f32::NEG_INFINITY });
        if bin.resumes {
            best = V::load_up_to(bin.to.add(channel), remaining);
        }
        for row in bin.rows {
            for column in &columns.lines {
                let offset = row.index * bin.strides[0] + column.index * bin.strides[1];
                let x = V::load_up_to(bin.image.add(offset + channel), remaining);
                let least = V::splat(row.least * column.least);
                let greatest = V::splat(row.greatest * column.greatest);
                best = best.maximum(x * x.less(V::zero()).select(least, greatest));
            }
        }
        best.store_up_to(bin.to.add(channel), remaining);
    }
}
