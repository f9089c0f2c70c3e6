//! Cuts a product with packed weights into pieces for the threads, and into blocks for the caches.
//!
//! Few weights stay in the second cache while rows stream past them. Many weights stream, once, past a block of rows
//! that stays there, and the depth is cut so that one panel's part stays in the first cache.

use std::ops::Range;

use tindra_backend::Result;

use super::{Block, Left, PANEL, TILE_ROWS, Weights, multiply};
use crate::kernels::epilogue::Finish;
use crate::kernels::{Call, PIECE_PRODUCTS, Rows, piece_count, share, share_tiles};

/// The most bytes of weights that count as few.
const RESIDENT_WEIGHTS: usize = 160 << 10;
/// The most lines of a panel that are used at once.
const DEEPEST: usize = 384;
/// The most rows in a block that weights stream past.
const TALLEST: usize = 34 * TILE_ROWS;
/// The rows whose pointers are listed at once, when rows stream.
const STREAMED_ROWS: usize = 8 * TILE_ROWS;
/// The floats of the left side that stay in the second cache.
const RESIDENT_INPUTS: usize = 80 << 10;
/// With this many rows, widening a 16-bit panel once is cheaper than doing so in each tile.
const WIDENING_ROWS: usize = 5 * TILE_ROWS;
/// Reading a weight from memory takes as long as multiplying it with this many rows.
const ROWS_PER_FETCH: usize = 12;

/// Says where the rows of the left side lie.
pub trait RowSource {
    /// Writes, for each of `taps` in turn, a pointer for each of `rows`.
    unsafe fn list(&self, rows: Range<usize>, taps: Range<usize>, table: *mut *const f32);
}

impl RowSource for Rows {
    unsafe fn list(&self, rows: Range<usize>, _: Range<usize>, table: *mut *const f32) {
        Left::of_rows(self.from(rows.start, 0), rows.len(), 0, table);
    }
}

/// `rows` rows, each of `taps` runs of floats, times the weights. Each group of the weights takes the next part of
/// each run, and gives the next columns of the result.
pub struct Product<'a> {
    weights: &'a Weights,
    rows: usize,
    taps: usize,
    /// The floats that one group reads in one tap.
    depth: usize,
    streams_rows: bool,
    widens: bool,
    /// The depth is cut into `tap_cuts * depth_cuts` slabs; one of the two is 1, or else `tap_cuts` is `taps`.
    tap_cuts: usize,
    depth_cuts: usize,
    row_blocks: usize,
}

/// What one thread works with during a piece.
struct Job<'a> {
    call: &'a Call<'a>,
    source: &'a dyn RowSource,
    finish: &'a Finish,
    target: Rows,
    scratch: *mut f32,
    /// The rows and taps in the table, which the groups of a convolution share.
    listed: (Range<usize>, Range<usize>),
}

impl<'a> Product<'a> {
    pub fn new(weights: &'a Weights, rows: usize, taps: usize) -> Self {
        let depth = weights.lines / taps;
        let widens = weights.is_narrow() && rows >= WIDENING_ROWS;
        let streams_rows = weights.bytes() / weights.groups <= RESIDENT_WEIGHTS && rows > STREAMED_ROWS && !widens;
        let (tap_cuts, depth_cuts) = if streams_rows || rows <= TILE_ROWS {
            (1, 1)
        } else {
            (taps.div_ceil((DEEPEST / depth.max(1)).max(1)), depth.div_ceil(DEEPEST).max(1))
        };
        let row_blocks = rows.div_ceil(if streams_rows { STREAMED_ROWS } else { TALLEST });
        Self { weights, rows, taps, depth, streams_rows, widens, tap_cuts, depth_cuts, row_blocks }
    }

    /// The bytes of scratch that each thread needs.
    pub fn lane_bytes(&self) -> usize {
        let rows = self.rows.min(if self.streams_rows { STREAMED_ROWS } else { TALLEST });
        self.widened_length() * size_of::<f32>() + rows * self.taps.div_ceil(self.tap_cuts) * size_of::<*const f32>()
    }

    /// The floats at the start of a thread's scratch that hold a widened slab. The table of rows follows them.
    fn widened_length(&self) -> usize {
        if self.widens { self.weights.lines.min(DEEPEST) * PANEL } else { 0 }
    }

    /// The taps of a slab, and its part of each.
    fn slab(&self, slab: usize) -> (Range<usize>, Range<usize>) {
        let part = share(self.depth.div_ceil(PANEL), self.depth_cuts, slab % self.depth_cuts);
        (share(self.taps, self.tap_cuts, slab / self.depth_cuts), part.start * PANEL..self.depth.min(part.end * PANEL))
    }

    pub unsafe fn run(&self, call: &Call<'_>, source: &dyn RowSource, finish: &Finish, target: Rows) -> Result<()> {
        let Weights { groups, lines, .. } = *self.weights;
        let (panels, slabs) = (self.weights.panel_count(), self.tap_cuts * self.depth_cuts);
        let block_rows = self.rows.div_ceil(self.row_blocks);
        let blocks = self.row_blocks * groups;
        let block_work = block_rows.max(ROWS_PER_FETCH) * lines.max(1) * panels * PANEL;
        let piece = |blocks: Range<usize>, panels: Range<usize>, slabs: Range<usize>, lane: usize| {
            let mut job = Job { call, source, finish, target, scratch: call.lane_scratch(lane), listed: (0..0, 0..0) };
            for block in blocks {
                self.run_block(
                    &mut job,
                    share_tiles(self.rows, TILE_ROWS, self.row_blocks, block / groups),
                    block % groups,
                    panels.clone(),
                    slabs.clone(),
                );
            }
        };

        if self.streams_rows || (block_work <= PIECE_PRODUCTS && blocks >= 2 * call.threads) {
            let pieces = piece_count(blocks, blocks * block_work, PIECE_PRODUCTS, call.threads);
            return call.for_each(pieces, |index, lane| {
                piece(share(blocks, pieces, index), 0..panels, 0..slabs, lane);
            });
        }
        // Successive pieces share their rows, so the depth is taken in phases whose part of them stays in the cache.
        let slab_inputs = (block_rows * lines.div_ceil(slabs)).max(1);
        let phases = if self.taps > 1 { 1 } else { slabs.div_ceil((RESIDENT_INPUTS / slab_inputs).max(1)) };
        let threads = if blocks >= 4 * call.threads { 1 } else { call.threads };
        let across = piece_count(panels, block_work / phases, PIECE_PRODUCTS, threads);
        (0..phases).try_for_each(|phase| {
            call.for_each(blocks * across, |index, lane| {
                let block = index / across;
                piece(block..block + 1, share(panels, across, index % across), share(slabs, phases, phase), lane);
            })
        })
    }

    unsafe fn run_block(
        &self,
        job: &mut Job<'_>,
        rows: Range<usize>,
        group: usize,
        panels: Range<usize>,
        slabs: Range<usize>,
    ) {
        let Job { call, source, finish, target, scratch, .. } = *job;
        let table = scratch.add(self.widened_length()).cast();
        let column = group * self.weights.columns + panels.start * PANEL;
        let columns = self.weights.columns.min(panels.end * PANEL) - panels.start * PANEL;
        let (target, mut finish) = (target.from(rows.start, column), finish.from(rows.start, column));
        // Taking the residual first lets the result lie over it.
        let first_addend =
            if finish.scale.is_null() { std::mem::replace(&mut finish.residual, Rows::NONE) } else { Rows::NONE };
        let weights_at = |panel: usize, slab: usize| {
            let (taps, part) = self.slab(slab);
            self.weights.group(group).from(panel, taps.start * self.depth + part.start)
        };
        for slab in slabs.clone() {
            let (taps, part) = self.slab(slab);
            if job.listed != (rows.clone(), taps.clone()) {
                source.list(rows.clone(), taps.clone(), table);
                job.listed = (rows.clone(), taps.clone());
            }
            let offset = group * self.depth + part.start;
            let left = Left { table, stride: rows.len(), taps: taps.len(), offset, depth: part.len() };
            let next = if slab + 1 < slabs.end {
                weights_at(panels.start, slab + 1)
            } else {
                weights_at(panels.end, slabs.start)
            };
            let block = Block {
                addend: if slab == 0 { first_addend } else { target },
                finish: if slab + 1 == self.tap_cuts * self.depth_cuts { finish } else { Finish::NONE },
                goes_across: self.streams_rows,
                widened: if self.widens { scratch } else { std::ptr::null_mut() },
                next: if self.streams_rows { std::ptr::null() } else { next.start },
                ..Block::new(left, rows.len(), weights_at(panels.start, slab), columns, target)
            };
            multiply(call.isa, &block);
        }
    }
}
