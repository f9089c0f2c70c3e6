//! The innermost loop: a few rows by one panel, summed in registers. Each instruction set picks its
//! own shapes of it.

use super::Left;
use super::format::Encoding;
use crate::kernels::Rows;
use crate::kernels::epilogue::Finish;
use crate::simd::{CACHE_LINE, Isa, MAX_LANES, Vector, dispatch, opaque, prefetch, prefetch_l2};

/// The lines in one turn of the loop.
const UNROLL: usize = 4;

/// A run of tiles, down one panel or across several. Running it leaves `row`, `column` and `fetch`
/// at its end.
pub struct Sweep {
    pub isa: Isa,
    pub left: Left,
    /// What each column's sums start from; null for 0.
    pub start: *const f32,
    /// Added to the sums before they are finished; may be absent.
    pub addend: Rows,
    /// It has a bias only if it has a scale.
    pub finish: Finish,
    pub target: Rows,

    pub panel: *const u8,
    /// The bytes from one tile's panel to the next, or 0 to go down.
    pub panel_step: usize,
    pub row: usize,
    pub column: usize,
    /// Those of each tile that exist.
    pub rows: usize,
    pub columns: usize,
    pub tiles: usize,

    /// What will be read next, and how many bytes of it are prefetched with each line.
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
    /// It writes [`Sweep::widened`](super::Sweep::widened).
    pub const WIDENING: u8 = 1;
    /// It heeds [`Left::step`](super::Left::step).
    pub const STRIDED: u8 = 2;
}

/// Runs tiles of `ROWS` rows and `WIDE` vectors.
///
/// A small tile has too few sums to hide the latency of a multiply-add, so it keeps `SETS` sets of
/// them, which take turns. That changes the rounding, and threads decide which tile a row gets. So
/// all tiles of one width that have three rows or more must agree in `SETS`; only products of fewer
/// rows use the others.
#[inline(always)]
pub unsafe fn sweep<
    V: Vector,
    E: Encoding,
    const ROWS: usize,
    const WIDE: usize,
    const SETS: usize,
    const MODE: u8,
>(
    sweep: &mut Sweep,
) {
    for _ in 0..sweep.tiles {
        let sums = accumulate::<V, E, ROWS, WIDE, SETS, MODE>(sweep);
        let fewest_columns = if V::HAS_MASKS {
            (WIDE - 1) * V::LANES + 1
        } else {
            WIDE * V::LANES
        };
        if sweep.rows == ROWS && sweep.columns >= fewest_columns {
            store(sweep, sums);
        } else {
            let spilled = sums;
            store_edge(
                sweep,
                Rows {
                    start: (&raw const spilled).cast_mut().cast(),
                    stride: WIDE * V::LANES,
                },
            );
        }
        if sweep.panel_step == 0 {
            sweep.row += sweep.rows;
        } else {
            sweep.column += WIDE * V::LANES;
            sweep.panel = sweep.panel.wrapping_add(sweep.panel_step);
        }
    }
}

#[inline(always)]
unsafe fn accumulate<
    V: Vector,
    E: Encoding,
    const ROWS: usize,
    const WIDE: usize,
    const SETS: usize,
    const MODE: u8,
>(
    sweep: &mut Sweep,
) -> [[V; WIDE]; ROWS] {
    let Left {
        table,
        stride,
        taps,
        offset,
        depth,
        step,
    } = sweep.left;
    let line_bytes = WIDE * V::LANES * E::BYTES;
    let is_wide = V::LANES == MAX_LANES;
    let turn_bytes = UNROLL * sweep.fetch_step;

    let mut ahead = sweep.ahead.at(sweep.row, sweep.column);
    let ahead_end = ahead.wrapping_add(ROWS * sweep.ahead.stride);
    if !is_wide {
        for i in 0..ROWS {
            prefetch(ahead.wrapping_add(i * sweep.ahead.stride));
        }
    }

    let mut sets = [[[V::zero(); WIDE]; ROWS]; SETS];
    if !sweep.start.is_null() {
        for j in 0..WIDE {
            let from = sweep.start.wrapping_add(sweep.column + j * V::LANES);
            let start = V::load_up_to(from, sweep.columns.saturating_sub(j * V::LANES));
            for i in 0..ROWS {
                sets[0][i][j] = start;
            }
        }
    }

    let mut line = sweep.panel;
    let mut widened = sweep.widened;
    let mut fetch = sweep.fetch;
    for tap in 0..taps {
        let mut inputs = [std::ptr::null(); ROWS];
        for i in 0..ROWS {
            // Rows that do not exist repeat the last.
            inputs[i] = (*table.add(tap * stride + sweep.row + i.min(sweep.rows - 1))).add(offset);
        }
        macro_rules! multiply_line {
            ($set:expr, |$i:ident| $input:expr) => {{
                let mut weights = [V::zero(); WIDE];
                for j in 0..WIDE {
                    weights[j] = E::load(line, j);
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
                line = line.add(line_bytes);
                V::keep_order(&mut sets[$set % SETS]);
            }};
        }

        let mut k = 0;
        let mut strided = 0;
        macro_rules! multiply_by_splats {
            ($line_in_turn:literal) => {
                if MODE == mode::STRIDED {
                    multiply_line!($line_in_turn, |i| V::splat(*inputs[i].add(strided)));
                    strided = opaque(strided + step);
                } else {
                    multiply_line!($line_in_turn, |i| V::splat(
                        *inputs[i].add(k + $line_in_turn)
                    ));
                }
            };
        }

        while k < depth / UNROLL * UNROLL {
            fetch = fetch_turn::<V, ROWS>(fetch, turn_bytes, UNROLL * line_bytes);
            if is_wide && ROWS > 2 && ahead != ahead_end {
                // All rows at once would fill the queue of misses, and stall the loads of weights.
                (0..WIDE).for_each(|j| prefetch_l2(ahead.wrapping_add(j * V::LANES)));
                ahead = ahead.wrapping_add(sweep.ahead.stride);
            }
            if ROWS * WIDE <= V::MAX_SUMS_BY_LANE && MODE != mode::STRIDED {
                let mut fours = [V::zero(); ROWS];
                for i in 0..ROWS {
                    fours[i] = V::load_four(inputs[i].add(k));
                }
                multiply_line!(0, |i| fours[i].splat_lane::<0>());
                multiply_line!(1, |i| fours[i].splat_lane::<1>());
                multiply_line!(2, |i| fours[i].splat_lane::<2>());
                multiply_line!(3, |i| fours[i].splat_lane::<3>());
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
    sweep.fetch = fetch;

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
    // A flat tile waits for memory, and asks for all that it will need. A tall one has time for two
    // prefetches.
    let count = if ROWS <= 2 {
        used.div_ceil(CACHE_LINE)
    } else {
        2
    };
    (0..count).for_each(|index| prefetch(from.wrapping_add(index * (wanted / count))));
    end
}

/// Finishes a tile whose vectors are all whole, but for the last where the set has masks.
#[inline(always)]
unsafe fn store<V: Vector, const ROWS: usize, const WIDE: usize>(
    sweep: &Sweep,
    mut sums: [[V; WIDE]; ROWS],
) {
    let Sweep {
        row,
        column,
        addend,
        target,
        ..
    } = *sweep;
    let last_lanes = if V::HAS_MASKS {
        sweep.columns - (WIDE - 1) * V::LANES
    } else {
        V::LANES
    };
    let addend = Finish {
        residual: addend,
        ..Finish::NONE
    };
    addend.apply(&mut sums, (row, column), (ROWS, last_lanes));
    sweep
        .finish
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

/// Finishes any tile to the same bits, from memory. Edges are rare enough to share one loop.
#[inline(never)]
unsafe fn store_edge(sweep: &Sweep, sums: Rows) {
    #[inline(always)]
    unsafe fn by_vectors<V: Vector>(sweep: &Sweep, sums: Rows) {
        let addend = Finish {
            residual: sweep.addend,
            ..Finish::NONE
        };
        for i in 0..sweep.rows {
            for j in (0..sweep.columns).step_by(V::LANES) {
                let place = (sweep.row + i, sweep.column + j);
                let remaining = sweep.columns - j;
                let mut sum = [[V::load(sums.at(i, j))]];
                addend.apply(&mut sum, place, (1, remaining));
                sweep.finish.apply(&mut sum, place, (1, remaining));
                sum[0][0].store_up_to(sweep.target.at(place.0, place.1), remaining);
            }
        }
    }
    dispatch!(sweep.isa, by_vectors(sweep, sums));
}
