//! One thread's part of an [`Int8Conv`](super::Int8Conv). It [stages](super::stage) a block of
//! rows, and then multiplies them by strips of columns.

use std::ops::Range;

use super::byte_tile::ByteTileRun;
use super::conv::{Blocking, MAX_BLOCK_ROWS, ROWS_PER_FETCH};
use super::outliers::{add_remainders, base_for};
use super::weights::{PanelInfo, Quads};
use super::word_tile::{WordTileRun, Words, widen};
use super::{BoundInt8Epilogue, Int8Weights, Method, OutputRows, PANEL, QUAD, QuantParams, STRIP};
use crate::kernels::Rows;
use crate::kernels::conv::Geometry;
use crate::kernels::cuts::{share, share_tiles};
use crate::kernels::gemm::{Tiles, heights};
use crate::simd::{Isa, Vector, dispatch, dispatch_native};

/// The most rows of bytes that are summed before their epilogue.
const CHUNK_ROWS: usize = 36;
/// The columns of words that are summed before their epilogue.
pub const WORD_STRIP: usize = 2 * PANEL;
/// The most steps that are widened at once, over all panels. They stay in L1.
const MAX_WIDENED_STEPS: usize = 128;

/// The start of a thread's scratch. The staged rows follow it, and then any outliers.
#[repr(C)]
pub struct Int8Workspace {
    widened: [Words; MAX_WIDENED_STEPS],
    sums: [[f32; WORD_STRIP]; MAX_BLOCK_ROWS],
    column_terms: [[i32; PANEL]; 2],
    pub row_terms: [i32; MAX_BLOCK_ROWS],
    /// The sum of each row's inputs, if the weights have zero points.
    pub totals: [i32; MAX_BLOCK_ROWS],
    pub table: [*const u8; MAX_BLOCK_ROWS],
    pub outlier_count: usize,
    /// The block and group that are staged, since successive pieces often share them.
    pub staged: usize,
}

/// One call's operands.
pub struct Int8Job<'a> {
    pub isa: Isa,
    pub geometry: &'a Geometry<u8>,
    pub image_end: *const u8,
    pub quant_params: QuantParams,
    pub weights: &'a Int8Weights,
    pub epilogue: &'a BoundInt8Epilogue,
    pub blocking: Blocking,
}

impl Int8Job<'_> {
    /// Runs some strips of one block and group. `owner` is `block * groups + group`.
    ///
    /// # Safety
    /// The operands must be as [`Int8Conv`](super::Int8Conv) requires. `workspace` must be this
    /// thread's scratch, of the size that `blocking` asks for. Its `staged` must be `usize::MAX`,
    /// or what an earlier run of this job left.
    pub unsafe fn run(&self, owner: usize, strips: Range<usize>, workspace: *mut Int8Workspace) {
        let weights = self.weights;
        let blocking = &self.blocking;
        let block = owner / weights.groups;
        let group = owner % weights.groups;
        let rows = share_tiles(
            blocking.rows,
            weights.kernel.tile_rows(),
            blocking.blocks,
            block,
        );
        if (*workspace).staged != owner {
            self.stage(rows.clone(), group, workspace);
            (*workspace).staged = owner;
        }
        let group_start = group * weights.panel_count();
        for strip in strips {
            let first = strip * blocking.strip_panels;
            let end = weights.panel_count().min(first + blocking.strip_panels);
            let panels = group_start + first..group_start + end;
            match &weights.kernel.method {
                Method::Bytes { tiles, flip, .. } => {
                    self.multiply_bytes(tiles, *flip, panels, rows.clone(), workspace)
                }
                Method::Words { tiles } => {
                    self.multiply_words(tiles, panels, rows.clone(), workspace)
                }
            }
        }
    }

    /// Computes a strip of `panels` for the staged block of `rows`, with tiles of bytes.
    unsafe fn multiply_bytes(
        &self,
        tiles: &Tiles<ByteTileRun>,
        flip: u8,
        panels: Range<usize>,
        rows: Range<usize>,
        workspace: *mut Int8Workspace,
    ) {
        let weights = self.weights;
        let sums = Rows {
            start: (&raw mut (*workspace).sums).cast(),
            stride: STRIP,
        };
        let table = (&raw const (*workspace).table).cast::<*const u8>();
        // The next strip is fetched evenly over all tiles of this one. After the last comes the
        // next block's first.
        let comes_back = panels.end == weights.panels.len() && rows.end < self.blocking.rows;
        let mut job = ByteTileRun {
            table,
            rows: 0,
            tiles: 0,
            weights: std::ptr::null(),
            info: std::ptr::null(),
            steps: weights.steps(),
            zero_point: i32::from(self.quant_params.zero_point) - i32::from(flip),
            base: if weights.kernel.narrows() {
                base_for(self.quant_params.zero_point).into()
            } else {
                0
            },
            whole_offset: self.blocking.second_half,
            sums,
            fetch: weights
                .panel(if comes_back { 0 } else { panels.end })
                .cast(),
            fetch_step: (2 * size_of::<Quads>()).div_ceil(rows.len().div_ceil(tiles.rows())),
        };

        // Take a chunk of rows at a time, so that its sums are still in L1 for the epilogue.
        let tile_panels = tiles.columns() / PANEL;
        let chunks = rows.len().div_ceil(CHUNK_ROWS);
        for chunk in (0..chunks).map(|chunk| share_tiles(rows.len(), tiles.rows(), chunks, chunk)) {
            for panel in panels.clone().step_by(tile_panels) {
                job.table = table.add(chunk.start);
                job.sums = sums.from(0, (panel - panels.start) * PANEL);
                job.weights = weights.panel(panel);
                job.info = weights.panels.as_ptr().add(panel);
                for (height, count) in heights(chunk.len(), tiles.rows()) {
                    job.rows = height;
                    job.tiles = count;
                    let columns = tile_panels.min(panels.end - panel) * PANEL;
                    (tiles.covering(height, columns).run)(&mut job);
                }
            }
            if weights.kernel.narrows() {
                self.add_outliers(sums, &chunk, &panels, workspace);
            }
            self.apply_epilogue(sums, rows.start, chunk, panels.clone(), workspace);
        }
    }

    /// Completes the sums of some `rows` of a narrowed block.
    unsafe fn add_outliers(
        &self,
        sums: Rows,
        rows: &Range<usize>,
        panels: &Range<usize>,
        workspace: *mut Int8Workspace,
    ) {
        let all = std::slice::from_raw_parts(self.outliers(workspace), (*workspace).outlier_count);
        let before = |row: usize| all.partition_point(|outlier| outlier.row() < row);
        let outliers = &all[before(rows.start)..before(rows.end)];
        let block = &self.narrowed(workspace);
        let weights = Rows {
            start: self.weights.panel(panels.start),
            stride: self.weights.steps(),
        };
        // Outliers count their rows from the block's start.
        let sums = Rows {
            start: sums.start.wrapping_sub(rows.start * sums.stride),
            ..sums
        };
        dispatch_native!(
            self.isa,
            add_remainders(block, outliers, weights, panels.len(), sums)
        );
    }

    /// As [`Self::multiply_bytes`], with tiles of words.
    unsafe fn multiply_words(
        &self,
        tiles: &Tiles<WordTileRun>,
        panels: Range<usize>,
        rows: Range<usize>,
        workspace: *mut Int8Workspace,
    ) {
        let sums = Rows {
            start: (&raw mut (*workspace).sums).cast(),
            stride: WORD_STRIP,
        };
        let tile_panels = tiles.columns() / PANEL;
        for first in panels.clone().step_by(tile_panels) {
            let sums = sums.from(0, (first - panels.start) * PANEL);
            self.sum_words(
                tiles,
                first..panels.end.min(first + tile_panels),
                rows.len(),
                sums,
                workspace,
            );
        }
        self.apply_epilogue(sums, rows.start, 0..rows.len(), panels, workspace);
    }

    /// Sums as many panels as one tile has, widening their weights a slab of K at a time.
    unsafe fn sum_words(
        &self,
        tiles: &Tiles<WordTileRun>,
        panels: Range<usize>,
        rows: usize,
        sums: Rows,
        workspace: *mut Int8Workspace,
    ) {
        let steps = self.weights.k_len.div_ceil(QUAD);
        let count = panels.len();
        let widened = Rows {
            start: (&raw mut (*workspace).widened).cast(),
            stride: count,
        };
        let column_terms = (&raw mut (*workspace).column_terms).cast::<i32>();
        let slabs = steps.div_ceil(MAX_WIDENED_STEPS / count).max(1);
        for slab in (0..slabs).map(|slab| share(steps, slabs, slab)) {
            for (p, panel) in panels.clone().enumerate() {
                let from = self.weights.panel(panel).add(slab.start);
                let length = slab.len();
                dispatch_native!(
                    self.isa,
                    widen(
                        from,
                        length,
                        widened.from(0, p),
                        column_terms.add(p * PANEL)
                    )
                );
            }
            let mut job = WordTileRun {
                inputs: self.staged_rows(workspace).from(0, slab.start * QUAD),
                odd_offset: self.blocking.second_half,
                weights: widened.start,
                steps: slab.len(),
                column_terms,
                row_terms: if slab.start == 0 {
                    (&raw const (*workspace).row_terms).cast()
                } else {
                    std::ptr::null()
                },
                sums,
                // The next panels are fetched evenly over all tiles of these.
                fetch: self
                    .weights
                    .panel(panels.end)
                    .wrapping_add(slab.start * count),
                // With few rows, the tiles would stall on their prefetches. The hardware's own
                // prefetcher then does better.
                fetches: if rows < ROWS_PER_FETCH {
                    0
                } else {
                    slab.len().div_ceil(rows / tiles.rows())
                },
                row: 0,
                rows: 0,
                tiles: 0,
            };
            job.cover(tiles, rows, count * PANEL);
        }
    }

    /// Turns the sums of some `rows` of the block that starts at row `first` into outputs.
    unsafe fn apply_epilogue(
        &self,
        sums: Rows,
        first: usize,
        rows: Range<usize>,
        panels: Range<usize>,
        workspace: *mut Int8Workspace,
    ) {
        let weights = self.weights;
        if weights.has_zero_points {
            let totals = std::slice::from_raw_parts(
                (&raw const (*workspace).totals)
                    .cast::<i32>()
                    .add(rows.start),
                rows.len(),
            );
            let info = &weights.panels[panels.clone()];
            dispatch!(self.isa, subtract_products(sums, totals, info));
        }
        let columns =
            weights.columns_of(panels.start).start..weights.columns_of(panels.end - 1).end;
        self.epilogue.apply(
            self.isa,
            sums,
            &OutputRows::consecutive(first + rows.start..first + rows.end),
            columns,
        );
    }
}

/// Takes from each sum its row's total times its column's zero point.
#[inline(always)]
unsafe fn subtract_products<V: Vector>(sums: Rows, totals: &[i32], panels: &[PanelInfo]) {
    for column in (0..panels.len() * PANEL).step_by(V::LANES) {
        let zero_points = V::load(
            panels[column / PANEL]
                .zero_points
                .as_ptr()
                .add(column % PANEL)
                .cast(),
        );
        for (row, &total) in totals.iter().enumerate() {
            let sum = sums.at(row, column);
            V::load(sum)
                .sub_i32(zero_points.mul_i32(V::splat_bits(total)))
                .store(sum);
        }
    }
}
