//! Covers a block of a product with tiles, on one thread.

use std::ops::Range;

use super::tile::Sweep;
use super::{Panels, Tile, Tiles, heights};
use crate::kernels::Rows;
use crate::kernels::epilogue::Finish;
use crate::simd::Isa;

/// How far a single tile, which uses each weight once, prefetches ahead of itself.
const STREAM_AHEAD: usize = 2048;

/// The left side of a product. Row `i` is, for each tap, `depth` floats from
/// `table[tap * stride + i] + offset`.
#[derive(Clone, Copy)]
pub struct Left {
    pub table: *const *const f32,
    pub stride: usize,
    pub taps: usize,
    pub offset: usize,
    pub depth: usize,
    /// From one float of a row to the next. Only `f32` panels allow another than 1.
    pub step: usize,
}

impl Left {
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
    pub left: Left,
    pub rows: usize,
    pub weights: Panels,
    pub panels: Range<usize>,
    pub first_line: usize,
    /// May be absent, and may be the target.
    pub addend: Rows,
    pub finish: Finish,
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
    pub fn new(left: Left, rows: usize, weights: Panels, target: Rows) -> Self {
        Self {
            left,
            rows,
            weights,
            panels: 0..weights.count(),
            first_line: 0,
            addend: Rows::NONE,
            finish: Finish::NONE,
            target,
            goes_across: false,
            next: std::ptr::null(),
            ahead: Rows::NONE,
            widened: std::ptr::null_mut(),
        }
    }

    fn lines(&self) -> usize {
        self.left.taps * self.left.depth
    }
}

/// The tiles that a block can use.
#[derive(Clone, Copy)]
struct Choice<'a> {
    general: &'a Tiles<Sweep>,
    lean: &'a Tiles<Sweep>,
}

impl Choice<'_> {
    /// For `columns` of a panel that is this wide.
    #[inline]
    fn tile(&self, rows: usize, columns: usize, width: usize) -> &Tile<Sweep> {
        let lean = self
            .lean
            .exactly(rows, columns)
            .filter(|_| columns == width);
        lean.unwrap_or_else(|| self.general.covering(rows, width))
    }
}

pub unsafe fn multiply(isa: Isa, block: &GemmBlock) {
    let mut tiles = match block.left.step {
        1 => Choice {
            general: &block.weights.kernel.tiles,
            lean: &isa.floats.lean,
        },
        _ => Choice {
            general: &isa.floats.strided,
            lean: &isa.floats.lean_strided,
        },
    };
    let widens = !block.widened.is_null() && block.rows > tiles.general.rows();
    let is_f32 = widens || std::ptr::eq(block.weights.kernel, isa.floats.f32);
    if !block.finish.residual.start.is_null() || !is_f32 {
        tiles.lean = &Tiles(&[]);
    }
    let sweep = &mut first_sweep(isa, block, tiles.general.rows());
    // A run of one or two lean tiles is shorter than calling it.
    let is_too_narrow = !tiles.lean.0.is_empty() && block.panels.len() <= 2;
    if (block.goes_across && !is_too_narrow) || block.rows <= tiles.general.rows() {
        go_across(block, tiles, sweep);
    } else {
        go_down(block, tiles, sweep);
    }
}

fn first_sweep(isa: Isa, block: &GemmBlock, tile_rows: usize) -> Sweep {
    let mut finish = block.finish;
    let start = finish.take_bias();

    // A tile waits for what it adds, and only queues what it stores. A shallow tile is over before
    // its own lines could arrive, so each asks for those of the tile below it.
    let read = [block.addend, finish.residual]
        .into_iter()
        .find(|rows| !rows.start.is_null());
    let ahead = match block.ahead.start.is_null() {
        true => read.unwrap_or(block.target).from(tile_rows, 0),
        false => block.ahead,
    };

    Sweep {
        isa,
        left: block.left,
        start,
        addend: block.addend,
        finish,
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

unsafe fn go_across(block: &GemmBlock, tiles: Choice<'_>, sweep: &mut Sweep) {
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
    sweep.panel_step = weights.kernel.bytes(weights.k_len, weights.width).max(1);

    // Weights that come from memory are prefetched. If they are in the cache, the next rows are.
    let streams_weights = !block.next.is_null();
    sweep.fetch_step = match streams_weights {
        true => weights.kernel.bytes(1, weights.width),
        false if block.goes_across && block.left.taps == 1 => {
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
        sweep.rows = height;
        for _ in 0..count {
            if !streams_weights {
                sweep.fetch = after_rows(&block.left, sweep.row + height).cast();
            }
            for (tile, run) in [
                (whole_tile, panels.start..whole_end),
                (last_tile, whole_end..panels.end),
            ] {
                if run.is_empty() {
                    continue;
                }
                sweep.panel = weights.at(run.start, block.first_line);
                sweep.column = run.start * weights.width;
                sweep.columns = weights.columns_of(run.start).len();
                sweep.tiles = run.len();
                if streams_weights {
                    sweep.fetch = sweep.panel.wrapping_add(STREAM_AHEAD);
                }
                (tile.run)(sweep);
            }
            block.finish.activate(
                sweep.isa,
                block.target.from(sweep.row, columns.start),
                height,
                columns.len(),
            );
            sweep.row += height;
        }
    }
}

/// Where the row after the first `rows` starts, if the rows are dense.
unsafe fn after_rows(left: &Left, rows: usize) -> *const f32 {
    (*left.table.add(rows - 1)).wrapping_add(left.offset + left.depth)
}

unsafe fn go_down(block: &GemmBlock, tiles: Choice<'_>, sweep: &mut Sweep) {
    let GemmBlock { weights, rows, .. } = *block;
    let widening = weights
        .kernel
        .widening
        .as_ref()
        .filter(|_| !block.widened.is_null());
    for panel in block.panels.clone() {
        let (columns, width) = (weights.columns_of(panel), weights.width_of(panel));
        // The next panel is prefetched evenly over all tiles of this one, so that its first tile
        // takes no misses.
        if !block.next.is_null() && block.lines() > 0 {
            sweep.fetch = if panel + 1 < block.panels.end {
                weights.at(panel + 1, block.first_line)
            } else {
                block.next
            };
            sweep.fetch_step = weights
                .kernel
                .bytes(1, width)
                .div_ceil(rows.div_ceil(tiles.general.rows()));
        }
        sweep.panel = weights.at(panel, block.first_line);
        sweep.row = 0;
        sweep.column = columns.start;
        sweep.columns = columns.len();

        let mut tiles = tiles;
        for (height, count) in heights(rows, tiles.general.rows()) {
            sweep.rows = height;
            let mut remaining = count;
            if let (Some(widening), 0) = (widening, sweep.row) {
                sweep.tiles = 1;
                (widening.first_tile.covering(height, width).run)(sweep);
                sweep.panel = block.widened.cast();
                tiles.general = &sweep.isa.floats.f32.tiles;
                remaining -= 1;
            }
            sweep.tiles = remaining;
            (tiles.tile(height, columns.len(), width).run)(sweep);
        }
        block.finish.activate(
            sweep.isa,
            block.target.from(0, columns.start),
            rows,
            columns.len(),
        );
    }
}
