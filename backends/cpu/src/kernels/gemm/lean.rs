//! A tile for `f32` weights, with no edges. With a small K on narrow vectors, the general tile
//! spends as long on bookkeeping as on its sums. This one has next to no bookkeeping.

use super::tile::{TileRun, mode};
use crate::kernels::Rows;
use crate::kernels::epilogue::BoundEpilogue;
use crate::simd::{MAX_LANES, Vector, opaque, prefetch};

/// Runs whole tiles, to the same bits as the general ones.
///
/// # Safety
/// `job` must be as [`TileRun`] states, with `f32` panels. Each tile must have exactly `ROWS` rows
/// and `WIDE` whole vectors, and the epilogue no residual.
#[inline(always)]
pub unsafe fn run_tiles<V: Vector, const ROWS: usize, const WIDE: usize, const MODE: u8>(
    job: &mut TileRun,
) {
    static ZEROS: [f32; 2 * MAX_LANES] = [0.0; 2 * MAX_LANES];
    let TileRun {
        lhs,
        row,
        column,
        panel_step,
        tiles,
        ..
    } = *job;
    let (row_step, column_step) = if panel_step == 0 {
        (ROWS, 0)
    } else {
        (0, WIDE * V::LANES)
    };
    let (mut start, start_step) = if job.start.is_null() {
        (ZEROS[..WIDE * V::LANES].as_ptr(), 0)
    } else {
        (job.start.add(column), column_step)
    };
    let mut table = lhs.table.add(row);
    let mut panel = job.panel;
    let mut target = job.target.from(row, column);
    let mut addend = job.addend.from(row, column);
    let mut ahead = job.ahead.from(row, column);
    let mut fetch = job.fetch;
    let half_turn_bytes = 2 * job.fetch_step;
    let clamp = job.epilogue.clamp;
    let step = if MODE == mode::STRIDED { lhs.step } else { 1 };

    for tile in 0..tiles {
        // Start the sums from the bias, or from 0.
        let mut sums = [[V::zero(); WIDE]; ROWS];
        for j in 0..WIDE {
            let first = V::load(start.add(j * V::LANES));
            for i in 0..ROWS {
                sums[i][j] = first;
            }
        }
        if !ahead.start.is_null() {
            for row in rows_of::<ROWS>(ahead) {
                prefetch(row);
            }
            ahead.start = ahead.at(row_step, column_step);
        }

        // Sum over K, four steps at a time after the odd ones.
        let mut weight_row = panel.cast::<f32>();
        for tap in 0..lhs.taps {
            let inputs: [*const f32; ROWS] = table.add(tap * lhs.stride).cast::<[_; ROWS]>().read();
            macro_rules! multiply_step {
                ($at:expr) => {{
                    let mut weights = [V::zero(); WIDE];
                    for j in 0..WIDE {
                        weights[j] = V::load(weight_row.add(j * V::LANES));
                    }
                    for i in 0..ROWS {
                        let input = V::splat(*inputs[i].add($at));
                        for j in 0..WIDE {
                            sums[i][j] = input.mul_add(weights[j], sums[i][j]);
                        }
                    }
                    weight_row = weight_row.add(WIDE * V::LANES);
                    V::keep_order(&mut sums);
                }};
            }
            let mut at = lhs.offset;
            for _ in 0..lhs.depth % 4 {
                multiply_step!(at);
                at = opaque(at + step);
            }
            for _ in 0..lhs.depth / 4 {
                for k in 0..4 {
                    if k % 2 == 0 && MODE != mode::STRIDED {
                        prefetch(fetch);
                        fetch = fetch.wrapping_add(half_turn_bytes);
                    }
                    if MODE == mode::STRIDED {
                        multiply_step!(at);
                        at = opaque(at + step);
                    } else {
                        multiply_step!(at + k);
                    }
                }
                if MODE != mode::STRIDED {
                    at = opaque(at + 4);
                }
            }
        }

        // Apply the epilogue, and store.
        macro_rules! update {
            (|$i:ident, $j:ident| $new:expr) => {
                for $i in 0..ROWS {
                    for $j in 0..WIDE {
                        sums[$i][$j] = $new;
                    }
                }
            };
        }
        if !addend.start.is_null() {
            let rows = rows_of::<ROWS>(addend);
            update!(|i, j| sums[i][j] + V::load(rows[i].add(j * V::LANES)));
            addend.start = addend.at(row_step, column_step);
        }
        if !job.epilogue.scale.is_null() {
            let scaling = BoundEpilogue {
                residual: Rows::NONE,
                clamp: None,
                ..job.epilogue
            };
            scaling.apply(
                &mut sums,
                (0, column + tile * column_step),
                (ROWS, V::LANES),
            );
        }
        if let Some((low, high)) = clamp {
            update!(|i, j| sums[i][j].at_least(V::splat(low)));
            if high < f32::INFINITY {
                update!(|i, j| sums[i][j].at_most(V::splat(high)));
            }
        }
        let rows = rows_of::<ROWS>(target);
        for i in 0..ROWS {
            for j in 0..WIDE {
                sums[i][j].store(rows[i].add(j * V::LANES));
            }
        }

        // Move on to the next tile.
        target.start = target.at(row_step, column_step);
        table = table.add(row_step);
        start = start.add(start_step);
        panel = panel.wrapping_add(panel_step);
    }
    job.fetch = fetch;
    job.row += tiles * row_step;
}

/// Where the first rows start. They are found anew for each tile, since there are no registers to
/// keep them in.
#[inline(always)]
fn rows_of<const ROWS: usize>(matrix: Rows) -> [*mut f32; ROWS] {
    let stride = opaque(matrix.stride);
    std::array::from_fn(|i| matrix.start.wrapping_add(i * stride))
}
