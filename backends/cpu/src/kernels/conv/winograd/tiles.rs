//! The products of transformed inputs and transformed weights, one for each of the 36 points.

use super::{LINE_FLOATS, SLAB};
use crate::kernels::Rows;
use crate::kernels::conv::SIDE;
use crate::kernels::gemm::Tiles;
use crate::simd::{MAX_LANES, Vector, prefetch, prefetch_l2};

/// An instruction set's tiles for the products of points.
pub struct WinogradKernel {
    /// Two vectors.
    pub columns: usize,
    /// So many tiles share one transform of the weights, even if they overflow L2.
    pub smallest_batch: usize,
    /// Every height up to the greatest.
    pub tiles: Tiles<Points>,
    /// For batches of up to [`FUSED_TILES`](super::FUSED_TILES), if the set has the registers for
    /// that.
    pub fused: Option<Tiles<FusedPoints>>,
}

/// The products for one row of points, over `count` runs of tiles.
pub struct Points {
    pub(super) inputs: Rows,
    pub(super) weights: *const f32,
    pub(super) sums: Rows,
    /// The channels in this slab.
    pub(super) depth: usize,
    pub(super) count: usize,
    /// Whether `sums` holds those of earlier slabs.
    pub(super) resumes: bool,
    /// The next slab's taps. Each of the 36 products prefetches a quarter of one.
    pub(super) fetch: Rows,
    pub(super) first_fetch: usize,
}

/// For [`WinogradKernel::tiles`].
///
/// # Safety
/// For each of the [`SIDE`] points of the row, `inputs` must be readable for `count * ROWS` tiles
/// of `depth` floats, [`SLAB`] apart. `weights` must be readable for `SLAB` rows of two vectors,
/// and `sums` valid for `count * ROWS` rows of two vectors.
#[inline(always)]
pub unsafe fn multiply_points<V: Vector, const ROWS: usize, const WIDE: usize>(job: &Points) {
    const { assert!(WIDE == 2) };
    let Points {
        inputs,
        weights,
        sums,
        depth,
        count,
        resumes,
        fetch,
        first_fetch,
    } = *job;
    let width = 2 * V::LANES;
    for point in 0..SIDE {
        let point_weights = weights.add(point * SLAB * width);
        let quarter = first_fetch + point;
        let fetch = fetch.at(quarter / 4, quarter % 4 * (SLAB / 4) * width);
        for run in 0..count {
            let from = inputs.at(point, run * ROWS * SLAB);
            let to = sums.at(point, run * ROWS * width);
            let mut tile = [[V::zero(); 2]; ROWS];
            if resumes {
                for i in 0..ROWS {
                    tile[i] = [
                        V::load(to.add(i * width)),
                        V::load(to.add(i * width + V::LANES)),
                    ];
                }
            }
            macro_rules! step {
                ($k:expr, |$i:ident| $input:expr) => {{
                    let weight_row = [
                        V::load(point_weights.add($k * width)),
                        V::load(point_weights.add($k * width + V::LANES)),
                    ];
                    for $i in 0..ROWS {
                        let input: V = $input;
                        tile[$i] = [
                            input.mul_add(weight_row[0], tile[$i][0]),
                            input.mul_add(weight_row[1], tile[$i][1]),
                        ];
                    }
                    if V::MAX_SUMS_BY_LANE > 0 {
                        V::keep_order(&mut tile);
                    }
                }};
                ($k:expr) => {
                    step!($k, |i| V::splat(*from.add(i * SLAB + $k)))
                };
            }
            let mut k = 0;
            while k + 4 <= depth {
                let ahead = fetch.wrapping_add(k / 4 * width);
                if V::LANES == MAX_LANES {
                    prefetch_l2(ahead);
                    prefetch_l2(ahead.wrapping_add(LINE_FLOATS));
                } else {
                    prefetch(ahead);
                }
                if ROWS * WIDE <= V::MAX_SUMS_BY_LANE {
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

/// The products for row `i` of the points and one vector of columns, over a few tiles.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub struct FusedPoints {
    pub(super) inputs: *const f32,
    /// A row for each tap, with `width` floats for each channel.
    pub(super) taps: Rows,
    pub(super) width: usize,
    pub(super) i: usize,
    pub(super) sums: Rows,
    /// The channels in this slab.
    pub(super) depth: usize,
    /// Whether `sums` holds those of earlier slabs.
    pub(super) resumes: bool,
    /// One tap of the next slab.
    pub(super) fetch: *const f32,
}

/// For [`WinogradKernel::fused`]. Storing transformed weights does not pay for so few tiles, so
/// they are used from their registers. The sums have the same bits as from [`multiply_points`].
///
/// # Safety
/// `inputs` must be readable for [`SIDE`] points, `FUSED_STRIDE` floats apart, each with `ROWS`
/// tiles of `depth` floats, [`SLAB`] apart. `taps` must be readable for nine rows of `depth`
/// vectors, `width` floats apart. `sums` must be valid for `SIDE` rows of `ROWS` vectors, two
/// vectors apart.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub unsafe fn transform_and_multiply<V: Vector, const ROWS: usize, const WIDE: usize>(
    job: &FusedPoints,
) {
    let FusedPoints {
        mut inputs,
        taps,
        width,
        i,
        sums,
        depth,
        resumes,
        mut fetch,
    } = *job;
    let mut transform = super::transforms::RowTransform::<V>::new(taps, i);
    let mut tiles = [[V::zero(); ROWS]; SIDE];
    if resumes {
        for point in 0..SIDE {
            for tile in 0..ROWS {
                tiles[point][tile] = V::load(sums.at(point, tile * 2 * V::LANES));
            }
        }
    }
    macro_rules! take_channels {
        (is_edge: $is_edge:literal) => {
            for _ in 0..depth {
                prefetch_l2(fetch);
                prefetch_l2(fetch.wrapping_add(V::LANES));
                let weights = transform.next($is_edge, width);
                for point in 0..SIDE {
                    for tile in 0..ROWS {
                        let input =
                            V::splat(*inputs.add(point * super::FUSED_STRIDE + tile * SLAB));
                        tiles[point][tile] = input.mul_add(weights[point], tiles[point][tile]);
                    }
                }
                inputs = inputs.add(1);
                fetch = fetch.wrapping_add(2 * V::LANES);
            }
        };
    }
    if i == 0 || i == SIDE - 1 {
        take_channels!(is_edge: true);
    } else {
        take_channels!(is_edge: false);
    }
    for point in 0..SIDE {
        for tile in 0..ROWS {
            tiles[point][tile].store(sums.at(point, tile * 2 * V::LANES));
        }
    }
}
