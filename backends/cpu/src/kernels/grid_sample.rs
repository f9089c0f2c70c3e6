//! Reads an image at the points of a grid.
//!
//! Each point blends a few pixels, its *taps*. Those are found once for a batch of points, and then
//! serve all channels.

use std::ops::Range;

use tindra_backend::Result;
use tindra_ir::op::{self, Interpolation, PadMode};

use super::cuts::by_owner;
use super::{Call, Kernel, Operand, Operands};
use crate::simd::{Vector, dispatch};

/// The most spatial axes.
pub const MAX_AXES: usize = 3;

/// The most points in a batch, the most taps of one, and the most taps of a batch.
const POINTS: usize = 256;
const MOST_TAPS: usize = 4usize.pow(MAX_AXES as u32);
const TAPS: usize = 4 * POINTS + MOST_TAPS;

/// `(image [batch, channels, sizes...], grid [batch, points, sizes.len()], output [batch, channels,
/// points])`, with any strides. It is fastest if both have contiguous channels.
pub struct GridSample(pub op::GridSample);

#[derive(Clone, Copy, Default)]
struct Tap {
    offset: usize,
    weight: f32,
}

/// The taps of some consecutive points.
struct TapBatch {
    taps: [Tap; TAPS],
    /// Point `k` has the taps from `starts[k]` up to `starts[k + 1]`.
    starts: [u16; POINTS + 1],
    points: usize,
}

impl TapBatch {
    #[inline(always)]
    fn of(&self, point: usize) -> &[Tap] {
        &self.taps[self.starts[point].into()..self.starts[point + 1].into()]
    }
}

impl Kernel for GridSample {
    fn operations(&self, operands: Operands<'_>) -> usize {
        let axes = operands.get(1).shape[2] as u32;
        2 * operands.last().count() * self.taps_per_axis().pow(axes)
    }

    /// # Safety
    /// The image and the output are `f32`, and agree in their batch and channels. The grid is `f32`
    /// or `f64`, and may have any values. The output overlaps neither.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [batch, _, points] = call.operand(2).sizes();
        let cost = 40 + self.operations(call.operands) / (batch * points) / 4;
        call.for_ranges(batch * points, cost, |items, _| {
            for (image, points) in by_owner(items, points) {
                dispatch!(call.isa, sample(self, call, image, points));
            }
        })
    }
}

#[inline(always)]
unsafe fn sample<V: Vector>(
    kernel: &GridSample,
    call: &Call<'_>,
    image: usize,
    points: Range<usize>,
) {
    let [input, grid, output] = [0, 1, 2].map(|k| call.operand(k));
    let channels = output.shape[1];
    let from = input.start::<f32>().wrapping_add(image * input.strides[0]);
    let mut batch = TapBatch {
        taps: [Tap::default(); TAPS],
        starts: [0; POINTS + 1],
        points: 0,
    };
    let mut first = points.start;
    while first < points.end {
        kernel.find_taps(input, grid, image, first..points.end, &mut batch);
        let to = output
            .start::<f32>()
            .add(image * output.strides[0] + first * output.strides[2]);
        let point_stride = output.strides[2];
        if channels > 1 && input.strides[1] == 1 && output.strides[1] == 1 {
            for point in 0..batch.points {
                blend_pixels::<V>(
                    from,
                    batch.of(point),
                    channels,
                    to.add(point * point_stride),
                );
            }
        } else {
            for channel in 0..channels {
                let plane = from.wrapping_add(channel * input.strides[1]);
                let to = to.add(channel * output.strides[1]);
                for point in 0..batch.points {
                    *to.add(point * point_stride) = blend_elements(plane, batch.of(point));
                }
            }
        }
        first += batch.points;
    }
}

#[inline(always)]
unsafe fn blend_elements(plane: *const f32, taps: &[Tap]) -> f32 {
    let term = |tap: &Tap| *plane.add(tap.offset) * tap.weight;
    match taps {
        [a, b, c, d] => (term(a) + term(b)) + (term(c) + term(d)),
        _ => taps.iter().fold(0.0, |sum, tap| sum + term(tap)),
    }
}

#[inline(always)]
unsafe fn blend_pixels<V: Vector>(image: *const f32, taps: &[Tap], channels: usize, to: *mut f32) {
    for channel in (0..channels).step_by(V::LANES) {
        let remaining = channels - channel;
        let mut sum = V::zero();
        for tap in taps {
            let pixel = V::load_up_to(image.add(tap.offset + channel), remaining);
            sum = pixel.mul_add(V::splat(tap.weight), sum);
        }
        sum.store_up_to(to.add(channel), remaining);
    }
}

impl GridSample {
    fn taps_per_axis(&self) -> usize {
        match self.0.interpolation {
            Interpolation::Nearest(_) => 1,
            Interpolation::Linear => 2,
            _ => 4,
        }
    }

    /// Lists the taps of as many of `points` as fit into the batch.
    #[inline(always)]
    unsafe fn find_taps(
        &self,
        input: Operand<'_>,
        grid: Operand<'_>,
        image: usize,
        points: Range<usize>,
        batch: &mut TapBatch,
    ) {
        let sizes = &input.shape[2..];
        let strides = &input.strides[2..];
        let is_bilinear = sizes.len() == 2 && self.0.interpolation == Interpolation::Linear;
        let mut end = 0;
        batch.points = 0;
        for point in points.take(POINTS) {
            if end + MOST_TAPS > TAPS {
                break;
            }
            // The grid lists the last axis first.
            let position = |axis: usize| {
                let offset = image * grid.strides[0]
                    + point * grid.strides[1]
                    + (sizes.len() - 1 - axis) * grid.strides[2];
                let normalised = if grid.element_bytes == 8 {
                    *grid.start::<f64>().add(offset)
                } else {
                    f64::from(*grid.start::<f32>().add(offset))
                };
                self.position(normalised, sizes[axis])
            };
            let taps = &mut batch.taps[end..end + MOST_TAPS];
            let is_inside = |axis: usize, x: f64| x >= 0.0 && x < sizes[axis] as f64 - 1.0;
            end += match is_bilinear.then(|| (position(0), position(1))) {
                Some((y, x)) if is_inside(0, y) && is_inside(1, x) => bilinear(y, x, strides, taps),
                _ => self.any_taps(&position, sizes, strides, taps),
            };
            batch.points += 1;
            batch.starts[batch.points] = end as u16;
        }
    }

    /// Where a coordinate from -1 to 1 lies among the pixels of an axis.
    #[inline(always)]
    fn position(&self, normalised: f64, size: usize) -> f64 {
        let margin = self.margin();
        (normalised + 1.0) / 2.0 * (size as f64 - 1.0 + 2.0 * margin) - margin
    }

    /// How far the image reaches beyond the centre of its outermost pixels.
    #[inline(always)]
    fn margin(&self) -> f64 {
        if self.0.align_corners { 0.0 } else { 0.5 }
    }

    /// Writes the taps of any point, and returns their number.
    #[inline(always)]
    fn any_taps(
        &self,
        position: &impl Fn(usize) -> f64,
        sizes: &[usize],
        strides: &[usize],
        taps: &mut [Tap],
    ) -> usize {
        taps[0] = Tap {
            offset: 0,
            weight: 1.0,
        };
        let mut count = 1;
        for axis in 0..sizes.len() {
            // Each tap so far becomes one for each tap of this axis. Going backward works in place.
            let mut along = [(0, 0.0); 4];
            let found = self.axis_taps(position(axis), sizes[axis], &mut along);
            for (k, &(index, weight)) in along[..found].iter().enumerate().rev() {
                for old in 0..count {
                    taps[k * count + old] = Tap {
                        offset: taps[old].offset + index * strides[axis],
                        weight: taps[old].weight * weight,
                    };
                }
            }
            count *= found;
        }
        count
    }

    /// Writes the pixels of one axis that a position blends, and returns their number.
    #[inline(always)]
    fn axis_taps(&self, x: f64, size: usize, taps: &mut [(usize, f32); 4]) -> usize {
        let count = self.taps_per_axis();
        let first = match count {
            // Ties are as `f32` sees them, since grids are made in it.
            1 => f64::from(x as f32).round_ties_even(),
            2 => x.floor(),
            _ => x.floor() - 1.0,
        };
        let last = size as f64 - 1.0;
        let mut found = 0;
        for k in 0..count {
            let unpadded = first + k as f64;
            let index = match self.0.padding {
                PadMode::Edge => unpadded.min(last).max(0.0),
                PadMode::Reflect if !(0.0..=last).contains(&unpadded) => {
                    self.mirrored(unpadded, last)
                }
                _ => unpadded,
            };
            if (0.0..=last).contains(&index) {
                let weight = match count {
                    1 => 1.0,
                    _ => self.0.interpolation.weight(k as f64 - (x - first)),
                };
                taps[found] = (index as usize, weight as f32);
                found += 1;
            }
        }
        found
    }

    /// Mirrors a pixel's index about the image's borders until it lies inside.
    #[inline(never)]
    fn mirrored(&self, index: f64, last: f64) -> f64 {
        let margin = self.margin();
        let extent = last + 2.0 * margin;
        if extent <= 0.0 {
            return -margin;
        }
        last + margin - ((index + margin).rem_euclid(2.0 * extent) - extent).abs()
    }
}

/// Writes the four taps of a point that lies inside a 2-D image.
#[inline(always)]
fn bilinear(y: f64, x: f64, strides: &[usize], taps: &mut [Tap]) -> usize {
    let (top, left) = (y as i64, x as i64);
    let down = (y - top as f64) as f32;
    let right = (x - left as f64) as f32;
    let corner = top as usize * strides[0] + left as usize * strides[1];
    let tap = |offset, weight| Tap { offset, weight };
    taps[..4].copy_from_slice(&[
        tap(corner, (1.0 - down) * (1.0 - right)),
        tap(corner + strides[1], (1.0 - down) * right),
        tap(corner + strides[0], down * (1.0 - right)),
        tap(corner + strides[0] + strides[1], down * right),
    ]);
    4
}
