//! The micro-kernel: a few rows by one panel, summed in registers. Each instruction set picks its
//! own shapes of it.

use super::Lhs;
use super::format::Encoding;
use crate::kernels::Rows;
use crate::kernels::epilogue::BoundEpilogue;
use crate::simd::{CACHE_LINE, Isa, MAX_LANES, Vector, dispatch, opaque, prefetch, prefetch_l2};

/// The steps of K in one turn of the loop.
const UNROLL: usize = 4;

/// A run of tiles, down one panel or across several. Running it leaves `row`, `column` and `fetch`
/// at its end.
///
/// # Safety
/// For each of the run's tiles:
/// - `lhs` has its `rows` rows, at least one, as [`multiply`](super::multiply) requires;
/// - its panel is readable for `lhs.taps * lhs.depth` rows of the tile's whole width, in the tile's
///   format;
/// - `target` is writable, and `start`, `addend` and the epilogue's operands are readable, for its
///   `rows` and `columns`. The addend or the residual may be exactly the target;
/// - if the tile widens, `widened` is writable for that panel as `f32`.
///
/// `fetch` and `ahead` are only prefetched.
pub struct TileRun {
    pub isa: Isa,
    pub lhs: Lhs,
    /// What each column's sums start from; null for 0.
    pub start: *const f32,
    /// Added to the sums before the epilogue; may be absent.
    pub addend: Rows,
    /// It has a bias only if it has a scale.
    pub epilogue: BoundEpilogue,
    pub target: Rows,

    pub panel: *const u8,
    /// The bytes from one tile's panel to the next, or 0 to go down.
    pub panel_step: usize,
    pub row: usize,
    pub column: usize,
    /// The rows and columns of each tile that lie within the output.
    pub rows: usize,
    pub columns: usize,
    pub tiles: usize,

    /// What will be read next, and how many bytes of it are prefetched with each step of K.
    pub fetch: *const u8,
    pub fetch_step: usize,
    /// A matrix of which each tile prefetches the part that lies where the tile does.
    pub ahead: Rows,
    /// Where a widening tile leaves its panel.
    pub widened: *mut f32,
}

/// What else a tile does with its operands.
pub mod mode {
    pub const PLAIN: u8 = 0;
    /// It writes [`TileRun::widened`](super::TileRun::widened).
    pub const WIDENING: u8 = 1;
    /// It heeds [`Lhs::step`](super::Lhs::step).
    pub const STRIDED: u8 = 2;
}

/// Runs tiles of `ROWS` rows and `WIDE` vectors.
///
/// A small tile has too few sums to hide the latency of a multiply-add, so it keeps `SETS` sets of
/// them, which take turns. That changes the rounding, and threads decide which tile a row gets. So
/// all tiles of one width that have three rows or more must agree in `SETS`; only a GEMM of fewer
/// rows uses the others.
///
/// # Safety
/// `job` must be as [`TileRun`] states, with panels of `WIDE` vectors in the encoding `E`, and at
/// most `ROWS` rows.
#[inline(always)]
pub unsafe fn run_tiles<
    V: Vector,
    E: Encoding,
    const ROWS: usize,
    const WIDE: usize,
    const SETS: usize,
    const MODE: u8,
>(
    job: &mut TileRun,
) {
    for _ in 0..job.tiles {
        let sums = accumulate::<V, E, ROWS, WIDE, SETS, MODE>(job);
        let fewest_columns = if V::HAS_MASKS {
            (WIDE - 1) * V::LANES + 1
        } else {
            WIDE * V::LANES
        };
        if job.rows == ROWS && job.columns >= fewest_columns {
            store(job, sums);
        } else {
            let spilled = sums;
            store_edge(
                job,
                Rows {
                    start: (&raw const spilled).cast_mut().cast(),
                    stride: WIDE * V::LANES,
                },
            );
        }
        if job.panel_step == 0 {
            job.row += job.rows;
        } else {
            job.column += WIDE * V::LANES;
            job.panel = job.panel.wrapping_add(job.panel_step);
        }
    }
}

/// Sums one tile over all of K. It requires what [`run_tiles`] does.
#[inline(always)]
unsafe fn accumulate<
    V: Vector,
    E: Encoding,
    const ROWS: usize,
    const WIDE: usize,
    const SETS: usize,
    const MODE: u8,
>(
    job: &mut TileRun,
) -> [[V; WIDE]; ROWS] {
    let Lhs {
        table,
        stride,
        taps,
        offset,
        depth,
        step,
    } = job.lhs;
    let row_bytes = WIDE * V::LANES * E::BYTES;
    let is_avx512 = V::LANES == MAX_LANES;
    let turn_bytes = UNROLL * job.fetch_step;

    // Narrow vectors prefetch the rows of `ahead` at once. AVX-512 spreads them over the loop.
    let mut ahead = job.ahead.at(job.row, job.column);
    let ahead_end = ahead.wrapping_add(ROWS * job.ahead.stride);
    if !is_avx512 {
        for i in 0..ROWS {
            prefetch(ahead.wrapping_add(i * job.ahead.stride));
        }
    }

    // Start the sums from the bias, or from 0.
    let mut sets = [[[V::zero(); WIDE]; ROWS]; SETS];
    if !job.start.is_null() {
        for j in 0..WIDE {
            let from = job.start.wrapping_add(job.column + j * V::LANES);
            let start = V::load_up_to(from, job.columns.saturating_sub(j * V::LANES));
            for i in 0..ROWS {
                sets[0][i][j] = start;
            }
        }
    }

    let mut weight_row = job.panel;
    let mut widened = job.widened;
    let mut fetch = job.fetch;
    for tap in 0..taps {
        let mut inputs = [std::ptr::null(); ROWS];
        for i in 0..ROWS {
            // Rows that do not exist repeat the last.
            inputs[i] = (*table.add(tap * stride + job.row + i.min(job.rows - 1))).add(offset);
        }

        // One step of K: a row of the panel times one input of each row.
        macro_rules! multiply_step {
            ($set:expr, |$i:ident| $input:expr) => {{
                let mut weights = [V::zero(); WIDE];
                for j in 0..WIDE {
                    weights[j] = E::load(weight_row, j);
                    if MODE == mode::WIDENING {
                        weights[j].store(widened);
                        widened = widened.add(V::LANES);
                    }
                }
                for $i in 0..ROWS {
                    let input: V = $input;
                    for j in 0..WIDE {
                        sets[$set % SETS][$i][j] =
                            input.mul_add(weights[j], sets[$set % SETS][$i][j]);
                    }
                }
                weight_row = weight_row.add(row_bytes);
                V::keep_order(&mut sets[$set % SETS]);
            }};
        }

        let mut k = 0;
        let mut strided = 0;
        macro_rules! multiply_by_splats {
            ($step_in_turn:literal) => {
                if MODE == mode::STRIDED {
                    multiply_step!($step_in_turn, |i| V::splat(*inputs[i].add(strided)));
                    strided = opaque(strided + step);
                } else {
                    multiply_step!($step_in_turn, |i| V::splat(
                        *inputs[i].add(k + $step_in_turn)
                    ));
                }
            };
        }

        while k < depth / UNROLL * UNROLL {
            fetch = fetch_turn::<V, ROWS>(fetch, turn_bytes, UNROLL * row_bytes);
            if is_avx512 && ROWS > 2 && ahead != ahead_end {
                // All rows at once would fill the queue of misses, and stall the loads of weights.
                (0..WIDE).for_each(|j| prefetch_l2(ahead.wrapping_add(j * V::LANES)));
                ahead = ahead.wrapping_add(job.ahead.stride);
            }
            if ROWS * WIDE <= V::MAX_SUMS_BY_LANE && MODE != mode::STRIDED {
                // One load serves four steps of a row.
                let mut fours = [V::zero(); ROWS];
                for i in 0..ROWS {
                    fours[i] = V::load_four(inputs[i].add(k));
                }
                multiply_step!(0, |i| fours[i].splat_lane::<0>());
                multiply_step!(1, |i| fours[i].splat_lane::<1>());
                multiply_step!(2, |i| fours[i].splat_lane::<2>());
                multiply_step!(3, |i| fours[i].splat_lane::<3>());
            } else {
                multiply_by_splats!(0);
                multiply_by_splats!(1);
                multiply_by_splats!(2);
                multiply_by_splats!(3);
            }
            k += UNROLL;
        }
        while k < depth {
            multiply_by_splats!(0);
            k += 1;
        }
    }
    job.fetch = fetch;

    // Add the sets up.
    let mut sums = sets[0];
    for set in 1..SETS {
        for i in 0..ROWS {
            for j in 0..WIDE {
                sums[i][j] = sums[i][j] + sets[set][i][j];
            }
        }
    }
    sums
}

/// Prefetches the `wanted` bytes in a turn of the loop that itself reads `used`. Returns their end.
#[inline(always)]
fn fetch_turn<V: Vector, const ROWS: usize>(
    from: *const u8,
    wanted: usize,
    used: usize,
) -> *const u8 {
    let end = from.wrapping_add(wanted);
    if V::LANES == MAX_LANES {
        let mut line = from;
        loop {
            prefetch_l2(line);
            line = line.wrapping_add(CACHE_LINE);
            if line >= end {
                return end;
            }
        }
    }
    // A tile of few rows waits for memory, and asks for all that it will need. A tall one has time
    // for two prefetches.
    let count = if ROWS <= 2 {
        used.div_ceil(CACHE_LINE)
    } else {
        2
    };
    (0..count).for_each(|index| prefetch(from.wrapping_add(index * (wanted / count))));
    end
}

/// Applies the epilogue to a tile and stores it. All its rows exist and all its vectors are whole,
/// except that the last may be partial if the set has masks.
#[inline(always)]
unsafe fn store<V: Vector, const ROWS: usize, const WIDE: usize>(
    job: &TileRun,
    mut sums: [[V; WIDE]; ROWS],
) {
    let TileRun {
        row,
        column,
        addend,
        target,
        ..
    } = *job;
    let last_lanes = if V::HAS_MASKS {
        job.columns - (WIDE - 1) * V::LANES
    } else {
        V::LANES
    };
    // The addend is added as a residual would be.
    let addend = BoundEpilogue {
        residual: addend,
        ..BoundEpilogue::NONE
    };
    addend.apply(&mut sums, (row, column), (ROWS, last_lanes));
    job.epilogue
        .apply(&mut sums, (row, column), (ROWS, last_lanes));
    for i in 0..ROWS {
        for j in 0..WIDE - 1 {
            sums[i][j].store(target.at(row + i, column + j * V::LANES));
        }
        sums[i][WIDE - 1].store_up_to(
            target.at(row + i, column + (WIDE - 1) * V::LANES),
            last_lanes,
        );
    }
}

/// As [`store`], to the same bits, for any tile whose sums lie in memory. Edges are rare enough to
/// share one loop.
#[inline(never)]
unsafe fn store_edge(job: &TileRun, sums: Rows) {
    #[inline(always)]
    unsafe fn by_vectors<V: Vector>(job: &TileRun, sums: Rows) {
        let addend = BoundEpilogue {
            residual: job.addend,
            ..BoundEpilogue::NONE
        };
        for i in 0..job.rows {
            for j in (0..job.columns).step_by(V::LANES) {
                let place = (job.row + i, job.column + j);
                let remaining = job.columns - j;
                let mut sum = [[V::load(sums.at(i, j))]];
                addend.apply(&mut sum, place, (1, remaining));
                job.epilogue.apply(&mut sum, place, (1, remaining));
                sum[0][0].store_up_to(job.target.at(place.0, place.1), remaining);
            }
        }
    }
    dispatch!(job.isa, by_vectors(job, sums));
}
