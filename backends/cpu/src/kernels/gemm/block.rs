//! Covers a block of a product with tiles, on one thread.

use std::ops::Range;

use super::tile::TileRun;
use super::{Panels, Tile, Tiles, heights};
use crate::kernels::Rows;
use crate::kernels::epilogue::BoundEpilogue;
use crate::simd::Isa;

/// How far a single tile, which uses each weight once, prefetches ahead of itself.
const STREAM_AHEAD: usize = 2048;

/// The left side of a product. Row `i` is, for each tap, `depth` floats from
/// `table[tap * stride + i] + offset`.
#[derive(Clone, Copy)]
pub struct Lhs {
    pub table: *const *const f32,
    pub stride: usize,
    pub taps: usize,
    pub offset: usize,
    pub depth: usize,
    /// From one float of a row to the next. Only `f32` panels allow another than 1.
    pub step: usize,
}

impl Lhs {
    /// Lists the rows of a matrix in `table`.
    pub unsafe fn of_rows(matrix: Rows, rows: usize, depth: usize, table: *mut *const f32) -> Self {
        (0..rows).for_each(|row| *table.add(row) = matrix.at(row, 0));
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

/// `target = finish(left * weights + addend)`, in the columns of some panels. All matrices start at
/// column 0.
#[derive(Clone)]
pub struct GemmBlock {
    pub lhs: Lhs,
    pub rows: usize,
    pub weights: Panels,
    pub panels: Range<usize>,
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
    /// A plain product of operands that are in the cache.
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
    lean: &'a Tiles<TileRun>,
}

impl TileChoice<'_> {
    /// For `columns` of a panel that is this wide.
    #[inline]
    fn tile(&self, rows: usize, columns: usize, width: usize) -> &Tile<TileRun> {
        let lean = self
            .lean
            .exactly(rows, columns)
            .filter(|_| columns == width);
        lean.unwrap_or_else(|| self.general.covering(rows, width))
    }
}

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
    let widens = !block.widened.is_null() && block.rows > tiles.general.rows();
    let is_f32 = widens || std::ptr::eq(block.weights.kernel, isa.floats.f32);
    if !block.epilogue.residual.start.is_null() || !is_f32 {
        tiles.lean = &Tiles(&[]);
    }
    let job = &mut first_job(isa, block, tiles.general.rows());
    // A run of one or two lean tiles is shorter than calling it.
    let is_too_narrow = !tiles.lean.0.is_empty() && block.panels.len() <= 2;
    if (block.goes_across && !is_too_narrow) || block.rows <= tiles.general.rows() {
        go_across(block, tiles, job);
    } else {
        go_down(block, tiles, job);
    }
}

fn first_job(isa: Isa, block: &GemmBlock, tile_rows: usize) -> TileRun {
    let mut epilogue = block.epilogue;
    let start = epilogue.take_bias();

    // A tile waits for what it adds, and only queues what it stores. A shallow tile is over before
    // its own lines could arrive, so each asks for those of the tile below it.
    let read = [block.addend, epilogue.residual]
        .into_iter()
        .find(|rows| !rows.start.is_null());
    let ahead = if block.ahead.start.is_null() {
        read.unwrap_or(block.target).from(tile_rows, 0)
    } else {
        block.ahead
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
    job.fetch_step = match streams_weights {
        true => weights.kernel.bytes(1, weights.width),
        false if block.goes_across && block.lhs.taps == 1 => {
            (tiles.general.rows() * size_of::<f32>()).div_ceil(panels.len())
        }
        false => 0,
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

/// Where the row after the first `rows` starts, if the rows are dense.
unsafe fn after_rows(lhs: &Lhs, rows: usize) -> *const f32 {
    (*lhs.table.add(rows - 1)).wrapping_add(lhs.offset + lhs.depth)
}

unsafe fn go_down(block: &GemmBlock, tiles: TileChoice<'_>, job: &mut TileRun) {
    let GemmBlock { weights, rows, .. } = *block;
    let widening = weights
        .kernel
        .widening
        .as_ref()
        .filter(|_| !block.widened.is_null());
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
            job.fetch_step = weights
                .kernel
                .bytes(1, width)
                .div_ceil(rows.div_ceil(tiles.general.rows()));
        }
        job.panel = weights.at(panel, block.first_k);
        job.row = 0;
        job.column = columns.start;
        job.columns = columns.len();

        let mut tiles = tiles;
        for (height, count) in heights(rows, tiles.general.rows()) {
            job.rows = height;
            let mut remaining = count;
            if let (Some(widening), 0) = (widening, job.row) {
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
