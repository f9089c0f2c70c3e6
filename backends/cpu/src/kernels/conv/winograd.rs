//! Winograd's F(4x4, 3x3): 36 products for a tile of 16 outputs, where the plain way takes 144.
//!
//! The interpolation points are 0, ±1/√2, ±√2 and infinity, which round less than the usual 0, ±1, ±2. Weights are
//! transformed as they are used, a cache's worth at a time. Stored transformed they would be four times as large, and
//! streaming those from memory takes longer than the transform does.

use std::f32::consts::{FRAC_1_SQRT_2 as NEAR, SQRT_2 as FAR};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::Result;

use super::{Batching, Geometry, OUT, POINTS, SIDE, Tiling};
use crate::kernels::epilogue::Finish;
use crate::kernels::gemm::{Tiles, Weights, heights};
use crate::kernels::{Call, Rows, Scratch};
use crate::simd::{CACHE_LINE, Isa, MOST_LANES, Vector, dispatch, l2_bytes, prefetch, prefetch_l2};

/// The input channels whose weights are transformed at once.
const SLAB: usize = 32;
/// The bounds on the tiles that share one transform of the weights.
const SMALLEST_BATCH: usize = 28;
const LARGEST_BATCH: usize = 56;
const LINE_FLOATS: usize = CACHE_LINE / size_of::<f32>();

/// An instruction set's tiles for the products of points.
pub struct WinogradKernel {
    /// Two vectors.
    pub columns: usize,
    /// Every height up to the greatest.
    pub tiles: Tiles<Points>,
}

pub struct Winograd<'a> {
    tiling: Tiling<'a, f32>,
    weights: &'a Weights,
    /// The floats between the points of transformed inputs and of sums. Padding spreads them over the cache's sets.
    input_stride: usize,
    sum_stride: usize,
}

impl<'a> Winograd<'a> {
    pub fn if_faster(geometry: &'a Geometry, weights: &'a Weights, threads: usize) -> Option<Self> {
        let (channels, panels) = (geometry.channels, weights.panel_count());
        let tile_bytes = POINTS * (channels + weights.width) * size_of::<f32>();
        let batching = Batching {
            largest: (l2_bytes() * 5 / 8 / tile_bytes).clamp(SMALLEST_BATCH, LARGEST_BATCH),
            largest_private: 2 * weights.isa.floats.piece / (POINTS * channels * panels * weights.width),
            panels,
        };
        let tiling = Tiling::new(geometry, &batching, threads);

        // In cycles for each channel and panel. The choice changes the rounding, so it must not heed the threads.
        let transforms = tiling.tiles.div_ceil(LARGEST_BATCH) * 100 + tiling.tiles * (20 / panels + 300 / channels);
        let is_faster = tiling.tiles * POINTS * 11 / 10 + transforms < geometry.pixels() * 9;
        let odd_lines = |floats: usize| (floats.div_ceil(LINE_FLOATS) | 1) * LINE_FLOATS;
        is_faster.then(|| Self {
            weights,
            input_stride: odd_lines(tiling.tallest() * SLAB),
            sum_stride: odd_lines(tiling.tallest() * weights.width),
            tiling,
        })
    }

    /// The floats of one batch's transformed inputs, in the order `[slab, point, tile, channel]`.
    fn batch_length(&self) -> usize {
        self.tiling.geometry.channels.div_ceil(SLAB) * POINTS * self.input_stride
    }

    /// The floats of one row of points of a slab's transformed weights.
    fn transformed_length(&self) -> usize {
        SIDE * SLAB * self.weights.width
    }

    pub fn scratch(&self) -> Scratch {
        Scratch {
            shared: self.tiling.slots * self.batch_length() * size_of::<f32>(),
            per_lane: (self.transformed_length() + POINTS * self.sum_stride) * size_of::<f32>(),
        }
    }

    /// Whether every sum was finite. If not, the output holds nothing of use.
    pub unsafe fn run(&self, call: &Call<'_>, finish: &Finish, target: Rows) -> Result<bool> {
        let (isa, is_finite) = (call.isa, AtomicBool::new(true));
        let inputs = |slot: usize| call.shared_scratch::<f32>().add(slot * self.batch_length());
        self.tiling.run(
            call,
            &|slot, index, tile| {
                let to = inputs(slot).add(index * SLAB);
                dispatch!(isa, transform_input(self, tile, to));
            },
            &|slot, tiles, panel, lane| {
                let transformed = call.lane_scratch::<f32>(lane);
                let sums = transformed.add(self.transformed_length());
                self.multiply(isa, inputs(slot), tiles.len(), panel, transformed, sums);
                let first_column = panel * self.weights.width;
                if !dispatch!(isa, transform_outputs(self, isa, sums, tiles, first_column, finish, target)) {
                    is_finite.store(false, Ordering::Relaxed);
                }
            },
        )?;
        Ok(is_finite.into_inner())
    }

    /// Fills `sums`, in the order `[point, tile, column]`, for one panel.
    unsafe fn multiply(
        &self,
        isa: Isa,
        inputs: *mut f32,
        tiles: usize,
        panel: usize,
        transformed: *mut f32,
        sums: *mut f32,
    ) {
        let (kernel, channels, panels) = (isa.floats.winograd, self.tiling.geometry.channels, self.weights.group(0));
        let taps_from = |panel: usize, channel: usize| Rows {
            start: panels.at(panel, channel).cast(),
            stride: channels * panels.width_of(panel),
        };
        let inputs = Rows { start: inputs, stride: self.input_stride };
        let sums = Rows { start: sums, stride: self.sum_stride };
        let width = panels.width_of(panel);
        if width < kernel.columns {
            transformed.write_bytes(0, self.transformed_length());
        }

        for first in (0..channels).step_by(SLAB) {
            let (depth, taps) = (SLAB.min(channels - first), taps_from(panel, first));
            let next = if first + SLAB < channels { taps_from(panel, first + SLAB) } else { taps_from(panel + 1, 0) };
            for i in 0..SIDE {
                dispatch!(isa, transform_weights(taps, depth, width, i, transformed));
                let mut row = 0;
                for (height, count) in heights(tiles, kernel.tiles.rows()) {
                    (kernel.tiles.0[height - 1].run)(&mut Points {
                        inputs: inputs.from(first / SLAB * POINTS + i * SIDE, row * SLAB),
                        weights: transformed,
                        sums: sums.from(i * SIDE, row * kernel.columns),
                        depth,
                        count,
                        resumes: first > 0,
                        fetch: next,
                        first_fetch: i * SIDE,
                    });
                    row += height * count;
                }
            }
        }
    }
}

/// The products for one row of points, over `count` runs of tiles.
pub struct Points {
    inputs: Rows,
    weights: *const f32,
    sums: Rows,
    depth: usize,
    count: usize,
    resumes: bool,
    /// The next slab's taps. Each of the 36 products prefetches a quarter of one.
    fetch: Rows,
    first_fetch: usize,
}

/// For [`WinogradKernel::tiles`].
#[inline(always)]
pub unsafe fn multiply_points<V: Vector, const ROWS: usize, const WIDE: usize>(job: &Points) {
    const { assert!(WIDE == 2) };
    let Points { inputs, weights, sums, depth, count, resumes, fetch, first_fetch } = *job;
    let width = 2 * V::LANES;
    for point in 0..SIDE {
        let (lines, quarter) = (weights.add(point * SLAB * width), first_fetch + point);
        let fetch = fetch.at(quarter / 4, quarter % 4 * (SLAB / 4) * width);
        for run in 0..count {
            let (from, to) = (inputs.at(point, run * ROWS * SLAB), sums.at(point, run * ROWS * width));
            let mut tile = [[V::zero(); 2]; ROWS];
            if resumes {
                for i in 0..ROWS {
                    tile[i] = [V::load(to.add(i * width)), V::load(to.add(i * width + V::LANES))];
                }
            }
            macro_rules! step {
                ($k:expr, |$i:ident| $input:expr) => {{
                    let line = [V::load(lines.add($k * width)), V::load(lines.add($k * width + V::LANES))];
                    for $i in 0..ROWS {
                        let input: V = $input;
                        tile[$i] = [input.mul_add(line[0], tile[$i][0]), input.mul_add(line[1], tile[$i][1])];
                    }
                }};
                ($k:expr) => {
                    step!($k, |i| V::splat(*from.add(i * SLAB + $k)))
                };
            }
            let mut k = 0;
            while k + 4 <= depth {
                let ahead = fetch.wrapping_add(k / 4 * width);
                if V::LANES == MOST_LANES {
                    prefetch_l2(ahead);
                    prefetch_l2(ahead.wrapping_add(LINE_FLOATS));
                } else {
                    prefetch(ahead);
                }
                if V::MULTIPLIES_BY_LANE {
                    let mut fours = [V::zero(); ROWS];
                    for i in 0..ROWS {
                        fours[i] = V::load_four(from.add(i * SLAB + k));
                    }
                    step!(k, |i| fours[i].splat_lane::<0>());
                    step!(k + 1, |i| fours[i].splat_lane::<1>());
                    step!(k + 2, |i| fours[i].splat_lane::<2>());
                    step!(k + 3, |i| fours[i].splat_lane::<3>());
                } else {
                    step!(k);
                    step!(k + 1);
                    step!(k + 2);
                    step!(k + 3);
                }
                k += 4;
            }
            while k < depth {
                step!(k);
                k += 1;
            }
            for i in 0..ROWS {
                tile[i][0].store(to.add(i * width));
                tile[i][1].store(to.add(i * width + V::LANES));
            }
        }
    }
}

/// Evaluates a row of three taps at each point.
#[inline(always)]
fn evaluate<V: Vector>([a, b, c]: [V; 3]) -> [V; SIDE] {
    let (near, far) = (c.mul_add(a.all(0.5), a), c.mul_add(a.all(2.0), a));
    [
        a,
        b.mul_add(a.all(NEAR), near),
        b.mul_add(a.all(-NEAR), near),
        b.mul_add(a.all(FAR), far),
        b.mul_add(a.all(-FAR), far),
        c,
    ]
}

/// Writes row `i` of the transformed kernels, in the order `[point, channel, column]`. `taps` has a row for each tap.
#[inline(always)]
unsafe fn transform_weights<V: Vector>(taps: Rows, depth: usize, width: usize, i: usize, to: *mut f32) {
    let point = [0.0, NEAR, -NEAR, FAR, -FAR, 0.0][i];
    let (point, square) = (V::splat(point), V::splat([0.0, 0.5, 0.5, 2.0, 2.0, 0.0][i]));
    let (is_edge, edge) = (i == 0 || i == SIDE - 1, if i == 0 { taps } else { taps.from(6, 0) });
    // A last panel of one vector fills every second one.
    let spacing = 2 * V::LANES / width;
    for at in (0..depth * width).step_by(V::LANES) {
        let mut row = [V::zero(); 3];
        for x in 0..3 {
            row[x] = if is_edge {
                V::load(edge.at(x, at))
            } else {
                V::load(taps.at(6 + x, at))
                    .mul_add(square, V::load(taps.at(3 + x, at)).mul_add(point, V::load(taps.at(x, at))))
            };
        }
        let values = evaluate(row);
        for j in 0..SIDE {
            values[j].store(to.add(j * SLAB * 2 * V::LANES + at * spacing));
        }
    }
}

#[inline(always)]
fn spread<V: Vector>(d: [V; SIDE]) -> [V; SIDE] {
    let times = |factor: f32| d[0].all(factor);
    let (near_even, near_odd) = (d[2].mul_add(times(-2.0), d[4]), d[1].mul_add(times(-2.0), d[3]));
    let (far_even, far_odd) = (d[2].mul_add(times(-0.5), d[4]), d[1].mul_add(times(-0.5), d[3]));
    [
        d[2].mul_add(times(-2.5), d[0] + d[4]),
        near_odd.mul_add(times(NEAR), near_even),
        near_odd.mul_add(times(-NEAR), near_even),
        far_odd.mul_add(times(FAR), far_even),
        far_odd.mul_add(times(-FAR), far_even),
        d[3].mul_add(times(-2.5), d[1] + d[5]),
    ]
}

#[inline(always)]
unsafe fn transform_input<V: Vector>(winograd: &Winograd<'_>, tile: usize, to: *mut f32) {
    let (geometry, stride, pixels) = (winograd.tiling.geometry, winograd.input_stride, winograd.tiling.pixels_of(tile));
    for channel in (0..geometry.channels).step_by(V::LANES) {
        let (lanes, to) = (geometry.channels - channel, to.add(channel / SLAB * POINTS * stride + channel % SLAB));
        let mut rows = [[V::zero(); SIDE]; SIDE];
        for i in 0..SIDE {
            let mut row = [V::zero(); SIDE];
            for j in 0..SIDE {
                row[j] = V::load_up_to(pixels[i][j].add(channel), lanes);
            }
            rows[i] = spread(row);
        }
        for j in 0..SIDE {
            let column = spread([rows[0][j], rows[1][j], rows[2][j], rows[3][j], rows[4][j], rows[5][j]]);
            for i in 0..SIDE {
                column[i].store(to.add((i * SIDE + j) * stride));
            }
        }
    }
}

/// Interpolates. The divisors of Lagrange's formula, -3/2 for the near points and 6 for the far, are applied here.
#[inline(always)]
fn gather<V: Vector>(m: [V; SIDE]) -> [V; OUT] {
    let times = |factor: f32| m[0].all(factor);
    let (near_even, near_odd, far_even, far_odd) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
    [
        near_even.mul_add(times(-2.0 / 3.0), far_even.mul_add(times(1.0 / 6.0), m[0])),
        near_odd.mul_add(times(-NEAR * 2.0 / 3.0), far_odd * times(FAR / 6.0)),
        (far_even - near_even) * times(1.0 / 3.0),
        near_odd.mul_add(times(-NEAR / 3.0), far_odd.mul_add(times(FAR / 3.0), m[5])),
    ]
}

/// Finishes one panel's columns of these tiles, and says whether all their sums were finite.
#[inline(always)]
unsafe fn transform_outputs<V: Vector>(
    winograd: &Winograd<'_>,
    isa: Isa,
    sums: *const f32,
    tiles: Range<usize>,
    first_column: usize,
    finish: &Finish,
    target: Rows,
) -> bool {
    let (wide, stride) = (winograd.tiling.geometry.axes[2], winograd.sum_stride);
    let (columns, mut witness) = ((2 * V::LANES).min(winograd.weights.columns - first_column), V::zero());
    for (index, tile) in tiles.enumerate() {
        let (pixel, height, width) = winograd.tiling.outputs_of(tile);
        let (finish, target) = (finish.from(pixel, first_column), target.from(pixel, first_column));
        for i in 0..height {
            for j in 0..width {
                for column in (0..2 * V::LANES).step_by(LINE_FLOATS) {
                    prefetch(target.at(i * wide.output + j + 2 * OUT, column));
                    if !finish.residual.start.is_null() {
                        prefetch(finish.residual.at(i * wide.output + j + 2 * OUT, column));
                    }
                }
            }
        }
        for column in (0..columns).step_by(V::LANES) {
            let (from, lanes, mut half) =
                (sums.add(index * 2 * V::LANES + column), columns - column, [[V::zero(); OUT]; SIDE]);
            for j in 0..SIDE {
                let mut points = [V::zero(); SIDE];
                for i in 0..SIDE {
                    points[i] = V::load(from.add((i * SIDE + j) * stride));
                }
                half[j] = gather(points);
            }
            for i in 0..height {
                let [a, b, c, d] = gather([half[0][i], half[1][i], half[2][i], half[3][i], half[4][i], half[5][i]]);
                witness = ((a + b) + (c + d)).mul_add(V::zero(), witness);
                let mut row = [[a], [b], [c], [d]];
                finish.apply(&mut row, (i * wide.output, column), (width, lanes));
                for j in 0..OUT {
                    if j < width {
                        row[j][0].store_up_to(target.at(i * wide.output + j, column), lanes);
                    }
                }
            }
        }
        for i in 0..height {
            finish.activate(isa, target.from(i * wide.output, 0), width, columns);
        }
    }
    witness.sum() == 0.0
}
