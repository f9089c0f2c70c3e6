//! The transforms of weights and inputs to the points, and of sums back to outputs.

use std::f32::consts::{FRAC_1_SQRT_2 as NEAR, SQRT_2 as FAR};
use std::ops::Range;

use super::guard::Screen;
use super::{LINE_FLOATS, SLAB, Winograd};
use crate::kernels::Rows;
use crate::kernels::conv::{OUT, POINTS, SIDE};
use crate::kernels::epilogue::BoundEpilogue;
use crate::simd::{Isa, Vector, prefetch};

/// Evaluates a row of three taps at each point: `G g`, in the usual notation.
#[inline(always)]
fn weight_transform<V: Vector>([a, b, c]: [V; 3]) -> [V; SIDE] {
    let near = c.mul_add(a.all(0.5), a);
    let far = c.mul_add(a.all(2.0), a);
    [
        a,
        b.mul_add(a.all(NEAR), near),
        b.mul_add(a.all(-NEAR), near),
        b.mul_add(a.all(FAR), far),
        b.mul_add(a.all(-FAR), far),
        c,
    ]
}

/// Transforms vectors of kernels, for one row of points.
#[derive(Clone, Copy)]
pub struct RowTransform<V> {
    /// The three rows of the kernel, each with a row for each of its taps. The edges need only the
    /// first.
    taps: [Rows; 3],
    point: V,
    square: V,
}

impl<V: Vector> RowTransform<V> {
    /// For row `i` of the points. `taps` has a row for each of the nine taps.
    ///
    /// # Safety
    /// It reads nothing yet, so it requires only the vector's instructions.
    #[inline(always)]
    pub unsafe fn new(taps: Rows, i: usize) -> Self {
        static POINTS: [(f32, f32); SIDE] = [
            (0.0, 0.0),
            (NEAR, 0.5),
            (-NEAR, 0.5),
            (FAR, 2.0),
            (-FAR, 2.0),
            (0.0, 0.0),
        ];
        let row = |y: usize| Rows {
            start: taps.at(3 * y, 0),
            ..taps
        };
        let taps = [row(if i == SIDE - 1 { 2 } else { 0 }), row(1), row(2)];
        Self {
            taps,
            point: V::splat(POINTS[i].0),
            square: V::splat(POINTS[i].1),
        }
    }

    /// The transforms of the next kernels. The ones after them are `step` floats on.
    ///
    /// # Safety
    /// Each of the nine taps must be readable for a vector at the current position.
    #[inline(always)]
    pub unsafe fn next(&mut self, is_edge: bool, step: usize) -> [V; SIDE] {
        let mut row = [V::zero(); 3];
        for x in 0..3 {
            row[x] = V::load(self.taps[0].at(x, 0));
            if !is_edge {
                row[x] = V::load(self.taps[1].at(x, 0)).mul_add(self.point, row[x]);
                row[x] = V::load(self.taps[2].at(x, 0)).mul_add(self.square, row[x]);
            }
        }
        for y in 0..3 {
            self.taps[y].start = self.taps[y].at(0, step);
        }
        weight_transform(row)
    }
}

/// Writes row `i` of the transformed kernels, in the order `[point, channel, column]`.
///
/// # Safety
/// `width` must be one vector or two, and `taps` readable for nine rows of `depth * width` floats.
/// `depth` must be at most [`SLAB`], and `to` writable for `SIDE * SLAB` rows of two vectors.
#[inline(always)]
pub unsafe fn transform_weights<V: Vector>(
    taps: Rows,
    depth: usize,
    width: usize,
    i: usize,
    to: *mut f32,
) {
    let mut transform = RowTransform::<V>::new(taps, i);
    // A last panel of one vector fills every second one.
    let spacing = 2 * V::LANES / width;
    for at in (0..depth * width).step_by(V::LANES) {
        let values = transform.next(i == 0 || i == SIDE - 1, V::LANES);
        for j in 0..SIDE {
            values[j].store(to.add(j * SLAB * 2 * V::LANES + at * spacing));
        }
    }
}

/// Transforms a row or a column of a tile: `Bᵀ d`.
#[inline(always)]
fn input_transform<V: Vector>(d: [V; SIDE]) -> [V; SIDE] {
    let times = |factor: f32| d[0].all(factor);
    let near_even = d[2].mul_add(times(-2.0), d[4]);
    let near_odd = d[1].mul_add(times(-2.0), d[3]);
    let far_even = d[2].mul_add(times(-0.5), d[4]);
    let far_odd = d[1].mul_add(times(-0.5), d[3]);
    [
        d[2].mul_add(times(-2.5), d[0] + d[4]),
        near_odd.mul_add(times(NEAR), near_even),
        near_odd.mul_add(times(-NEAR), near_even),
        far_odd.mul_add(times(FAR), far_even),
        far_odd.mul_add(times(-FAR), far_even),
        d[3].mul_add(times(-2.5), d[1] + d[5]),
    ]
}

/// Transforms all channels of one tile of the image. Says whether the [`Screen`] clears it.
///
/// # Safety
/// The tile must exist, and the image and its pixel of zeros be readable. `to` must be the tile's
/// place in the first point of a batch's inputs, which has `batch_length` floats.
#[inline(always)]
pub unsafe fn transform_input<V: Vector>(
    winograd: &Winograd<'_>,
    tile: usize,
    to: *mut f32,
) -> bool {
    let geometry = winograd.tiling.geometry;
    let stride = winograd.input_stride;
    let pixels = winograd.tiling.pixels_of(tile);
    let mut screen = Screen::new(V::zero());
    for channel in (0..geometry.channels).step_by(V::LANES) {
        let lanes = geometry.channels - channel;
        let to = to.add(channel / SLAB * POINTS * stride + channel % SLAB);

        // Transform the rows, and then the columns.
        let mut rows = [[V::zero(); SIDE]; SIDE];
        for i in 0..SIDE {
            let mut row = [V::zero(); SIDE];
            for j in 0..SIDE {
                row[j] = V::load_up_to(pixels[i][j].add(channel), lanes);
                screen.add_pixel(i, j, row[j]);
            }
            rows[i] = input_transform(row);
        }
        for j in 0..SIDE {
            let column = input_transform([
                rows[0][j], rows[1][j], rows[2][j], rows[3][j], rows[4][j], rows[5][j],
            ]);
            for i in 0..SIDE {
                column[i].store(to.add((i * SIDE + j) * stride));
            }
            if j == 0 || j == SIDE - 1 {
                screen.add_corner(column[0]);
                screen.add_corner(column[SIDE - 1]);
            }
        }
    }
    let (_, height, width) = winograd.tiling.outputs_of(tile);
    screen.clears(height, width)
}

/// Interpolates a row or a column of outputs: `Aᵀ m`. The divisors of Lagrange's formula, -3/2 for
/// the near points and 6 for the far, are applied here.
#[inline(always)]
fn output_transform<V: Vector>(m: [V; SIDE]) -> [V; OUT] {
    let times = |factor: f32| m[0].all(factor);
    let near_even = m[1] + m[2];
    let near_odd = m[1] - m[2];
    let far_even = m[3] + m[4];
    let far_odd = m[3] - m[4];
    [
        near_even.mul_add(times(-2.0 / 3.0), far_even.mul_add(times(1.0 / 6.0), m[0])),
        near_odd.mul_add(times(-NEAR * 2.0 / 3.0), far_odd * times(FAR / 6.0)),
        (far_even - near_even) * times(1.0 / 3.0),
        near_odd.mul_add(times(-NEAR / 3.0), far_odd.mul_add(times(FAR / 3.0), m[5])),
    ]
}

/// Transforms one panel's sums for these tiles, applies the epilogue and stores them. Says whether
/// all sums were finite.
///
/// # Safety
/// `sums` must hold, for each point, two vectors for each of `tiles`. The target and the epilogue
/// must be as for [`Winograd::run`], and no other thread may write these tiles' columns.
#[inline(always)]
pub unsafe fn transform_outputs<V: Vector>(
    winograd: &Winograd<'_>,
    isa: Isa,
    sums: *const f32,
    tiles: Range<usize>,
    first_column: usize,
    epilogue: &BoundEpilogue,
    target: Rows,
) -> bool {
    let x_axis = winograd.tiling.geometry.axes[2];
    let stride = winograd.sum_stride;
    let columns = (2 * V::LANES).min(winograd.weights.columns - first_column);
    // Zero times each sum is added to this, so it becomes NaN if any sum is not finite.
    let mut witness = V::zero();
    for (index, tile) in tiles.enumerate() {
        let (pixel, height, width) = winograd.tiling.outputs_of(tile);
        let epilogue = epilogue.from(pixel, first_column);
        let target = target.from(pixel, first_column);

        // Prefetch for the tile after the next.
        for i in 0..height {
            for j in 0..width {
                for column in (0..2 * V::LANES).step_by(LINE_FLOATS) {
                    prefetch(target.at(i * x_axis.output + j + 2 * OUT, column));
                    if !epilogue.residual.start.is_null() {
                        prefetch(
                            epilogue
                                .residual
                                .at(i * x_axis.output + j + 2 * OUT, column),
                        );
                    }
                }
            }
        }

        // Transform the columns, and then the rows.
        for column in (0..columns).step_by(V::LANES) {
            let from = sums.add(index * 2 * V::LANES + column);
            let lanes = columns - column;
            let mut half = [[V::zero(); OUT]; SIDE];
            for j in 0..SIDE {
                let mut points = [V::zero(); SIDE];
                for i in 0..SIDE {
                    points[i] = V::load(from.add((i * SIDE + j) * stride));
                }
                half[j] = output_transform(points);
            }
            for i in 0..height {
                let [a, b, c, d] = output_transform([
                    half[0][i], half[1][i], half[2][i], half[3][i], half[4][i], half[5][i],
                ]);
                witness = ((a + b) + (c + d)).mul_add(V::zero(), witness);
                let mut row = [[a], [b], [c], [d]];
                epilogue.apply(&mut row, (i * x_axis.output, column), (width, lanes));
                for j in 0..OUT {
                    if j < width {
                        row[j][0].store_up_to(target.at(i * x_axis.output + j, column), lanes);
                    }
                }
            }
        }
        for i in 0..height {
            epilogue.activate(isa, target.from(i * x_axis.output, 0), width, columns);
        }
    }
    witness.sum() == 0.0
}
