//! One thread's part of a GEMM: it lists a block of rows, and multiplies it a slab of K at a time.

use std::ops::Range;

use super::driver::STREAMED_TILES;
use super::{Gemm, GemmBlock, Lhs, RowSource, multiply};
use crate::kernels::Rows;
use crate::kernels::cuts::{by_owner, share_tiles};
use crate::kernels::epilogue::BoundEpilogue;

/// A GEMM with its epilogue and its output.
#[derive(Clone, Copy)]
pub struct BoundGemm<'a> {
    pub gemm: Gemm<'a>,
    pub epilogue: BoundEpilogue,
    pub target: Rows,
}

/// What one thread works with during a piece.
pub struct ThreadState<'a> {
    source: &'a dyn RowSource,
    /// The table of rows, and after it room for a widened slab.
    scratch: *mut u8,
    /// The rows and taps in the table, which the groups of a convolution share.
    listed: (Range<usize>, Range<usize>),
}

impl<'a> ThreadState<'a> {
    #[inline]
    pub fn new(source: &'a dyn RowSource, scratch: *mut u8) -> Self {
        Self {
            source,
            scratch,
            listed: (0..0, 0..0),
        }
    }
}

impl BoundGemm<'_> {
    /// Computes some rows of a [resident](Gemm::resident) GEMM, on this thread.
    ///
    /// # Safety
    /// As for [`Gemm::run`], but `source` and the target need only these `rows`, and `scratch`
    /// takes the place of a lane's.
    pub unsafe fn run_rows(&self, source: &dyn RowSource, rows: Range<usize>, scratch: *mut u8) {
        let thread = &mut ThreadState::new(source, scratch);
        let tile_rows = self.gemm.tile_rows;
        let blocks = rows.len().div_ceil(STREAMED_TILES * tile_rows);
        for index in 0..blocks {
            let part = share_tiles(rows.len(), tile_rows, blocks, index);
            let block = rows.start + part.start..rows.start + part.end;
            self.run_items(thread, &block, 0..self.gemm.items(), &(0..1));
        }
    }

    /// Runs some [items](Gemm::items) of a block of rows. Any beyond its last are ignored.
    ///
    /// # Safety
    /// As for [`Gemm::run`], with a lane's scratch in `thread`. `rows` must be at most a block. The
    /// target must hold the sums of all earlier slabs, and no other thread may use this part of it.
    pub(super) unsafe fn run_items(
        &self,
        thread: &mut ThreadState<'_>,
        rows: &Range<usize>,
        items: Range<usize>,
        slabs: &Range<usize>,
    ) {
        let items = items.start..items.end.min(self.gemm.items());
        let panels = self.gemm.weights.panel_count();
        if self.gemm.streams_rows {
            for group in items {
                self.run_block(thread, rows, group, 0..panels, slabs);
            }
        } else if !items.is_empty() {
            for (group, panels) in by_owner(items, panels) {
                self.run_block(thread, rows, group, panels, slabs);
            }
        }
    }

    /// Multiplies a block of rows by some panels of one group, over some slabs of K. The target
    /// holds the sums between slabs.
    unsafe fn run_block(
        &self,
        thread: &mut ThreadState<'_>,
        rows: &Range<usize>,
        group: usize,
        panels: Range<usize>,
        slabs: &Range<usize>,
    ) {
        let gemm = &self.gemm;
        let weights = gemm.weights.group(group);
        let table = thread.scratch.cast();
        let widened = if gemm.widens {
            thread.scratch.add(gemm.table_bytes()).cast()
        } else {
            std::ptr::null_mut()
        };
        let target = self.target.from(rows.start, group * weights.columns);
        let mut epilogue = self.epilogue.from(rows.start, group * weights.columns);
        // Adding the residual with the first slab lets the target lie over it.
        let first_addend = if epilogue.scale.is_null() {
            std::mem::replace(&mut epilogue.residual, Rows::NONE)
        } else {
            Rows::NONE
        };
        let first_k = |slab: usize| {
            let (taps, part) = gemm.slab(slab);
            taps.start * gemm.depth + part.start
        };

        for slab in slabs.clone() {
            let (taps, part) = gemm.slab(slab);
            if thread.listed != (rows.clone(), taps.clone()) {
                thread.source.list(rows.clone(), taps.clone(), table);
                thread.listed = (rows.clone(), taps.clone());
            }
            let offset = group * gemm.depth + part.start;
            let lhs = Lhs {
                table,
                stride: rows.len(),
                taps: taps.len(),
                offset,
                depth: part.len(),
                step: 1,
            };

            // Say which weights to prefetch after these.
            let next = if gemm.streams_rows {
                std::ptr::null_mut()
            } else if slab + 1 < slabs.end {
                weights.at(panels.start, first_k(slab + 1))
            } else {
                // After the last panel come the next block's, or the next weights in memory.
                let is_last = panels.end == weights.count() && rows.end < gemm.rows;
                let next_panel = if is_last { 0 } else { panels.end };
                weights.at(next_panel, first_k(slabs.start))
            };

            let is_last_slab = slab + 1 == gemm.slabs();
            let block = GemmBlock {
                lhs,
                rows: rows.len(),
                weights,
                panels: panels.clone(),
                first_k: first_k(slab),
                addend: if slab == 0 { first_addend } else { target },
                epilogue: if is_last_slab {
                    epilogue
                } else {
                    BoundEpilogue::NONE
                },
                target,
                goes_across: gemm.streams_rows,
                next,
                ahead: Rows::NONE,
                widened,
            };
            multiply(gemm.weights.isa, &block);
        }
    }
}
