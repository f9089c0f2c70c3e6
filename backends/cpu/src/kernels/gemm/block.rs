//! Covers a block of a GEMM with tiles, on one thread.

use std::ops::Range;

use super::tile::TileRun;
use super::{Panels, Tile, Tiles, heights};
use crate::kernels::Rows;
use crate::kernels::epilogue::BoundEpilogue;
use crate::simd::Isa;

/// How many bytes of weights a single row of tiles, which uses each weight once, prefetches ahead.
const STREAM_AHEAD: usize = 2048;

/// The left side of a GEMM. Row `i` is, for each tap in turn, `depth` floats from
/// `table[tap * stride + i] + offset`. So K is `taps * depth`.
#[derive(Clone, Copy)]
pub struct Lhs {
    pub table: *const *const f32,
    pub stride: usize,
    pub taps: usize,
    pub offset: usize,
    pub depth: usize,
    /// The distance from one float of a row to the next. It must be 1 unless the panels are `f32`.
    pub step: usize,
}

impl Lhs {
    /// Lists the rows of a matrix in `table`.
    ///
    /// # Safety
    /// `table` must be writable for `rows` pointers. The matrix is not read here.
    pub unsafe fn of_rows(matrix: Rows, rows: usize, depth: usize, table: *mut *const f32) -> Self {
        for row in 0..rows {
            *table.add(row) = matrix.at(row, 0);
        }
        Self {
            table,
            stride: rows,
            taps: 1,
            offset: 0,
            depth,
            step: 1,
        }
    }
}

/// `target = epilogue(lhs * weights + addend)`, in the columns of some panels. All matrices start
/// at column 0.
#[derive(Clone)]
pub struct GemmBlock {
    pub lhs: Lhs,
    pub rows: usize,
    pub weights: Panels,
    pub panels: Range<usize>,
    /// The row of the weights that meets the first float of `lhs`.
    pub first_k: usize,
    /// May be absent, and may be the target.
    pub addend: Rows,
    pub epilogue: BoundEpilogue,
    pub target: Rows,
    /// Whether each tile of rows crosses all panels, which suits few weights. Otherwise each panel
    /// meets all rows.
    pub goes_across: bool,
    /// The weights that will be wanted after the last panel, or null if the panels are in the cache
    /// anyway.
    pub next: *const u8,
    /// Rows to prefetch in place of the next part of the target; may be absent.
    pub ahead: Rows,
    /// Room for one panel as `f32`, or null. With it, a 16-bit panel is widened once for all rows,
    /// not by each tile.
    pub widened: *mut f32,
}

impl GemmBlock {
    /// A block without an epilogue, whose operands are in the cache.
    pub fn new(lhs: Lhs, rows: usize, weights: Panels, target: Rows) -> Self {
        Self {
            lhs,
            rows,
            weights,
            panels: 0..weights.count(),
            first_k: 0,
            addend: Rows::NONE,
            epilogue: BoundEpilogue::NONE,
            target,
            goes_across: false,
            next: std::ptr::null(),
            ahead: Rows::NONE,
            widened: std::ptr::null_mut(),
        }
    }

    fn k_len(&self) -> usize {
        self.lhs.taps * self.lhs.depth
    }
}

/// The tiles that a block can use.
#[derive(Clone, Copy)]
struct TileChoice<'a> {
    general: &'a Tiles<TileRun>,
    /// Faster than the general tiles, but only for whole tiles of `f32`. May be empty.
    lean: &'a Tiles<TileRun>,
}

impl TileChoice<'_> {
    /// The best tile for `rows` by `columns`, in a panel that is `width` wide with its padding.
    #[inline]
    fn tile(&self, rows: usize, columns: usize, width: usize) -> &Tile<TileRun> {
        if columns == width
            && let Some(lean) = self.lean.exactly(rows, columns)
        {
            return lean;
        }
        self.general.covering(rows, width)
    }
}

/// Computes a block, on this thread.
///
/// # Safety
/// - `lhs.table` holds `rows` pointers for each tap. From `lhs.offset` on, each is readable for
///   `lhs.depth` floats, `lhs.step` apart.
/// - The weights were packed for `isa`, and have at least `first_k + lhs.taps * lhs.depth` rows.
///   `panels` is not empty, and they all exist.
/// - `target` is writable, and the addend and the epilogue's operands are readable, for `rows` rows
///   and the columns of those panels. The addend or the residual may be exactly the target.
/// - `widened` is null, or writable for `lhs.taps * lhs.depth * weights.width` floats.
pub unsafe fn multiply(isa: Isa, block: &GemmBlock) {
    let mut tiles = match block.lhs.step {
        1 => TileChoice {
            general: &block.weights.kernel.tiles,
            lean: &isa.floats.lean,
        },
        _ => TileChoice {
            general: &isa.floats.strided,
            lean: &isa.floats.lean_strided,
        },
    };

    // Lean tiles read only `f32` weights, and add no residual.
    let widens = !block.widened.is_null() && block.rows > tiles.general.rows();
    let is_f32 = widens || std::ptr::eq(block.weights.kernel, isa.floats.f32);
    if !block.epilogue.residual.start.is_null() || !is_f32 {
        tiles.lean = &Tiles(&[]);
    }

    let job = &mut first_job(isa, block, tiles.general.rows());
    // A run of one or two lean tiles takes less time than the call that starts it.
    let is_too_narrow = !tiles.lean.0.is_empty() && block.panels.len() <= 2;
    if (block.goes_across && !is_too_narrow) || block.rows <= tiles.general.rows() {
        go_across(block, tiles, job);
    } else {
        go_down(block, tiles, job);
    }
}

/// The parts of a [`TileRun`] that are the same for the whole block.
fn first_job(isa: Isa, block: &GemmBlock, tile_rows: usize) -> TileRun {
    let mut epilogue = block.epilogue;
    let start = epilogue.take_bias();

    // A tile stalls on what it reads, but not on what it stores, so it prefetches the former if
    // there is any. With a small K it ends before its own cache lines could arrive, so each tile
    // prefetches for the one below it.
    let ahead = if !block.ahead.start.is_null() {
        block.ahead
    } else if !block.addend.start.is_null() {
        block.addend.from(tile_rows, 0)
    } else if !epilogue.residual.start.is_null() {
        epilogue.residual.from(tile_rows, 0)
    } else {
        block.target.from(tile_rows, 0)
    };

    TileRun {
        isa,
        lhs: block.lhs,
        start,
        addend: block.addend,
        epilogue,
        target: block.target,
        panel: std::ptr::null(),
        panel_step: 0,
        row: 0,
        column: 0,
        rows: 0,
        columns: 0,
        tiles: 0,
        fetch: block.weights.start,
        fetch_step: 0,
        ahead,
        widened: block.widened,
    }
}

/// Takes one tile of rows at a time across all panels. It requires what [`multiply`] does.
unsafe fn go_across(block: &GemmBlock, tiles: TileChoice<'_>, job: &mut TileRun) {
    let GemmBlock {
        weights,
        ref panels,
        ..
    } = *block;
    // The last panel may be narrower, and then has a tile of its own.
    let last = panels.end - 1;
    let whole_end = if weights.columns_of(last).len() == weights.width {
        panels.end
    } else {
        last
    };
    let columns = weights.columns_of(panels.start).start..weights.columns_of(last).end;
    job.panel_step = weights.kernel.bytes(weights.k_len, weights.width).max(1);

    // Weights that come from memory are prefetched. If they are in the cache, the next rows are.
    let streams_weights = !block.next.is_null();
    job.fetch_step = if streams_weights {
        weights.kernel.bytes(1, weights.width)
    } else if block.goes_across && block.lhs.taps == 1 {
        (tiles.general.rows() * size_of::<f32>()).div_ceil(panels.len())
    } else {
        0
    };

    for (height, count) in heights(block.rows, tiles.general.rows()) {
        let whole_tile = tiles.tile(height, weights.width, weights.width);
        let last_tile = tiles.tile(
            height,
            weights.columns_of(last).len(),
            weights.width_of(last),
        );
        job.rows = height;
        for _ in 0..count {
            if !streams_weights {
                job.fetch = after_rows(&block.lhs, job.row + height).cast();
            }
            for (tile, run) in [
                (whole_tile, panels.start..whole_end),
                (last_tile, whole_end..panels.end),
            ] {
                if run.is_empty() {
                    continue;
                }
                job.panel = weights.at(run.start, block.first_k);
                job.column = run.start * weights.width;
                job.columns = weights.columns_of(run.start).len();
                job.tiles = run.len();
                if streams_weights {
                    job.fetch = job.panel.wrapping_add(STREAM_AHEAD);
                }
                (tile.run)(job);
            }
            block.epilogue.activate(
                job.isa,
                block.target.from(job.row, columns.start),
                height,
                columns.len(),
            );
            job.row += height;
        }
    }
}

/// Where the row after the first `rows` starts, if the rows are dense. The table must have those
/// rows, and at least one.
unsafe fn after_rows(lhs: &Lhs, rows: usize) -> *const f32 {
    (*lhs.table.add(rows - 1)).wrapping_add(lhs.offset + lhs.depth)
}

/// Takes one panel at a time down all rows. It requires what [`multiply`] does.
unsafe fn go_down(block: &GemmBlock, tiles: TileChoice<'_>, job: &mut TileRun) {
    let GemmBlock { weights, rows, .. } = *block;
    let widening = if block.widened.is_null() {
        None
    } else {
        weights.kernel.widening.as_ref()
    };
    for panel in block.panels.clone() {
        let columns = weights.columns_of(panel);
        let width = weights.width_of(panel);
        // The next panel is prefetched evenly over all tiles of this one, so that its first tile
        // takes no misses.
        if !block.next.is_null() && block.k_len() > 0 {
            job.fetch = if panel + 1 < block.panels.end {
                weights.at(panel + 1, block.first_k)
            } else {
                block.next
            };
            let tile_count = rows.div_ceil(tiles.general.rows());
            job.fetch_step = weights.kernel.bytes(1, width).div_ceil(tile_count);
        }
        job.panel = weights.at(panel, block.first_k);
        job.row = 0;
        job.column = columns.start;
        job.columns = columns.len();

        let mut tiles = tiles;
        for (height, count) in heights(rows, tiles.general.rows()) {
            job.rows = height;
            let mut remaining = count;
            // The first tile widens the panel to `f32`, and the others read that copy.
            if let Some(widening) = widening
                && job.row == 0
            {
                job.tiles = 1;
                (widening.first_tile.covering(height, width).run)(job);
                job.panel = block.widened.cast();
                tiles.general = &job.isa.floats.f32.tiles;
                remaining -= 1;
            }
            job.tiles = remaining;
            (tiles.tile(height, columns.len(), width).run)(job);
        }
        block.epilogue.activate(
            job.isa,
            block.target.from(0, columns.start),
            rows,
            columns.len(),
        );
    }
}
