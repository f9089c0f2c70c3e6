//! Winograd's F(4x4, 3x3): 36 products for a tile of 16 outputs, where the plain way takes 144.
//!
//! The interpolation points are 0, ±1/√2, ±√2 and infinity, which round less than the usual 0, ±1, ±2. Weights are
//! transformed as they are used, a cache's worth at a time. Stored transformed they would be four times as large, and
//! streaming those from memory takes longer than the transform does.

use std::f32::consts::{FRAC_1_SQRT_2 as NEAR, SQRT_2 as FAR};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::Result;

use super::{Geometry, OUT, POINTS, SIDE, Tiling};
use crate::kernels::epilogue::Finish;
use crate::kernels::gemm::{PANEL, TILE_ROWS, Weights};
use crate::kernels::{Call, Rows, Scratch};
use crate::simd::{Isa, LANES, Vector, dispatch, prefetch};

/// The input channels whose weights are transformed at once.
const SLAB: usize = 32;
/// The most tiles that share one transform of the weights.
const BATCH: usize = 54;

pub struct Winograd<'a> {
    tiling: Tiling<'a, f32>,
    weights: &'a Weights,
    /// The floats between the points of transformed inputs and of sums. Padding spreads them over the cache's sets.
    input_stride: usize,
    sum_stride: usize,
}

impl<'a> Winograd<'a> {
    pub fn if_faster(geometry: &'a Geometry, weights: &'a Weights, threads: usize) -> Option<Self> {
        let tiling = Tiling::new(geometry, BATCH, weights.panel_count(), threads);
        // In cycles for each channel and panel.
        let transforms = tiling.batches * 100 + tiling.tiles * (20 / weights.panel_count() + 300 / geometry.channels);
        (tiling.tiles * POINTS * 11 / 10 + transforms < geometry.pixels() * 9).then(|| Self {
            weights,
            input_stride: ((tiling.tallest() * SLAB / PANEL) | 1) * PANEL,
            sum_stride: (tiling.tallest() | 1) * PANEL,
            tiling,
        })
    }

    /// The floats of one batch's transformed inputs, in the order `[slab, point, tile, channel]`.
    fn batch_length(&self) -> usize {
        self.tiling.geometry.channels.div_ceil(SLAB) * POINTS * self.input_stride
    }

    pub fn scratch(&self) -> Scratch {
        let per_lane = SIDE * SLAB * PANEL + POINTS * self.sum_stride;
        Scratch {
            shared: self.tiling.batches_at_once * self.batch_length() * size_of::<f32>(),
            per_lane: per_lane * size_of::<f32>(),
        }
    }

    /// Whether every sum was finite. If not, the output holds nothing of use.
    pub unsafe fn run(&self, call: &Call<'_>, finish: &Finish, target: Rows) -> Result<bool> {
        let (isa, is_finite) = (call.isa, AtomicBool::new(true));
        let inputs = |slot: usize| call.shared_scratch::<f32>().add(slot * self.batch_length());
        self.tiling.run(
            call,
            self.weights.panel_count(),
            |slot, index, tile| {
                let to = inputs(slot).add(index * SLAB);
                dispatch!(isa, transform_input(self, tile, to));
            },
            |slot, tiles, panel, lane| {
                let transformed = call.lane_scratch::<f32>(lane);
                let sums = transformed.add(SIDE * SLAB * PANEL);
                self.multiply(isa, inputs(slot), tiles.len(), panel, transformed, sums);
                if !dispatch!(isa, transform_outputs(self, isa, sums, tiles, panel * PANEL, finish, target)) {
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
        inputs: *const f32,
        tiles: usize,
        panel: usize,
        transformed: *mut f32,
        sums: *mut f32,
    ) {
        let channels = self.tiling.geometry.channels;
        let lines = |panel: usize, first: usize| Rows {
            start: self.weights.group(0).from(panel, first).start.cast(),
            stride: channels * PANEL,
        };
        let down = tiles.div_ceil(TILE_ROWS);
        let (height, taller) = (tiles / down, tiles % down);
        for first in (0..channels).step_by(SLAB) {
            let (depth, taps) = (SLAB.min(channels - first), lines(panel, first));
            let next = if first + SLAB < channels { lines(panel, first + SLAB) } else { lines(panel + 1, 0) };
            for i in 0..SIDE {
                dispatch!(isa, transform_weights(taps, depth, i, transformed));
                let mut row = 0;
                for (height, count) in [(height + 1, taller), (height, down - taller)] {
                    let job = &Points {
                        inputs: Rows { start: inputs.cast_mut(), stride: self.input_stride }
                            .from(first / SLAB * POINTS + i * SIDE, row * SLAB),
                        weights: transformed,
                        sums: Rows { start: sums, stride: self.sum_stride }.from(i * SIDE, row * PANEL),
                        depth,
                        count,
                        resumes: first > 0,
                        // Each of the 36 products fetches a quarter of a tap of the next slab.
                        fetch: next,
                        first_fetch: i * SIDE,
                    };
                    match height * usize::from(count > 0) {
                        0 => {}
                        1 => dispatch!(isa, multiply_points::<1>(job)),
                        2 => dispatch!(isa, multiply_points::<2>(job)),
                        3 => dispatch!(isa, multiply_points::<3>(job)),
                        4 => dispatch!(isa, multiply_points::<4>(job)),
                        5 => dispatch!(isa, multiply_points::<5>(job)),
                        _ => dispatch!(isa, multiply_points::<6>(job)),
                    }
                    row += height * count;
                }
            }
        }
    }
}

/// The products for one row of points, over `count` runs of tiles.
struct Points {
    inputs: Rows,
    weights: *const f32,
    sums: Rows,
    depth: usize,
    count: usize,
    resumes: bool,
    fetch: Rows,
    first_fetch: usize,
}

#[inline(always)]
unsafe fn multiply_points<V: Vector, const ROWS: usize>(job: &Points) {
    let Points { inputs, weights, sums, depth, count, resumes, fetch, first_fetch } = *job;
    for point in 0..SIDE {
        let (lines, quarter) = (weights.add(point * SLAB * PANEL), first_fetch + point);
        let fetch = fetch.at(quarter / 4, quarter % 4 * (SLAB / 4) * PANEL);
        for run in 0..count {
            let (from, to) = (inputs.at(point, run * ROWS * SLAB), sums.at(point, run * ROWS * PANEL));
            let mut tile = [[V::zero(); 2]; ROWS];
            if resumes {
                for i in 0..ROWS {
                    tile[i] = [V::load(to.add(i * PANEL)), V::load(to.add(i * PANEL + LANES))];
                }
            }
            macro_rules! step {
                ($k:expr) => {{
                    let line = [V::load(lines.add($k * PANEL)), V::load(lines.add($k * PANEL + LANES))];
                    for i in 0..ROWS {
                        let input = V::splat(*from.add(i * SLAB + $k));
                        tile[i] = [input.mul_add(line[0], tile[i][0]), input.mul_add(line[1], tile[i][1])];
                    }
                }};
            }
            let mut k = 0;
            while k + 4 <= depth {
                prefetch(fetch.wrapping_add(k / 4 * PANEL));
                step!(k);
                step!(k + 1);
                step!(k + 2);
                step!(k + 3);
                k += 4;
            }
            while k < depth {
                step!(k);
                k += 1;
            }
            for i in 0..ROWS {
                tile[i][0].store(to.add(i * PANEL));
                tile[i][1].store(to.add(i * PANEL + LANES));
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
unsafe fn transform_weights<V: Vector>(taps: Rows, depth: usize, i: usize, to: *mut f32) {
    let point = [0.0, NEAR, -NEAR, FAR, -FAR, 0.0][i];
    let (point, square) = (V::splat(point), V::splat([0.0, 0.5, 0.5, 2.0, 2.0, 0.0][i]));
    let (is_edge, edge) = (i == 0 || i == SIDE - 1, if i == 0 { taps } else { taps.from(6, 0) });
    for at in (0..depth * PANEL).step_by(LANES) {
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
            values[j].store(to.add(j * SLAB * PANEL + at));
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
    for channel in (0..geometry.channels).step_by(LANES) {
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
    let (columns, mut witness) = (PANEL.min(winograd.weights.columns - first_column), V::zero());
    for (index, tile) in tiles.enumerate() {
        let (pixel, height, width) = winograd.tiling.outputs_of(tile);
        let (finish, target) = (finish.from(pixel, first_column), target.from(pixel, first_column));
        for i in 0..height {
            for j in 0..width {
                prefetch(target.at(i * wide.output + j + 2 * OUT, 0));
                prefetch(finish.residual.at(i * wide.output + j + 2 * OUT, 0));
            }
        }
        for column in (0..columns).step_by(LANES) {
            let (from, lanes, mut half) =
                (sums.add(index * PANEL + column), columns - column, [[V::zero(); OUT]; SIDE]);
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
                finish.apply::<V, OUT, 1, false>(&mut row, (i * wide.output, column), (width, lanes));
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
