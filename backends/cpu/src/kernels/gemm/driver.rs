//! Cuts a GEMM with packed weights into pieces for the threads, and into blocks for the caches.
//!
//! Small weights stay in L2 while the rows stream past them. Large weights stream, once, past a
//! block of rows that stays in L2. K is then cut into *slabs*, so that the part of a panel that is
//! in use stays in the cache too.

use std::ops::Range;

use smallvec::SmallVec;
use tindra_backend::Result;

use super::bound::ThreadState;
use super::{BoundGemm, Lhs, Weights};
use crate::kernels::cuts::{by_owner, piece_count, row_blocks, share, share_tiles};
use crate::kernels::epilogue::BoundEpilogue;
use crate::kernels::{Call, Rows};
use crate::simd::{MAX_LANES, l2_bytes};

/// The most tiles in a block that weights stream past.
const MAX_BLOCK_TILES: usize = 34;
/// The tiles whose pointers are listed at once, when rows stream.
pub const STREAMED_TILES: usize = 8;
/// Reading a weight from memory takes as long as multiplying it with this many tiles of rows.
const TILES_PER_FETCH: usize = 2;

/// The most terms in one running sum. Its rounding errors add up, and drift if the terms are alike.
const LONGEST_SUM: usize = 8192;

/// Says where the rows of the left side lie.
pub trait RowSource {
    /// Writes, for each of `taps` in turn, a pointer for each of `rows`.
    ///
    /// # Safety
    /// `table` must be writable for `rows.len() * taps.len()` pointers, and the rows and taps must
    /// exist.
    unsafe fn list(&self, rows: Range<usize>, taps: Range<usize>, table: *mut *const f32);
}

impl RowSource for Rows {
    unsafe fn list(&self, rows: Range<usize>, _: Range<usize>, table: *mut *const f32) {
        Lhs::of_rows(self.from(rows.start, 0), rows.len(), 0, table);
    }
}

/// The plan for multiplying `rows` rows by the weights. A row is one run of floats for each of
/// `taps`. Each group of the weights takes the next `depth` floats of each run, and gives the next
/// columns of the result.
///
/// The slabs decide the order of each sum, so they must not depend on the threads.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pub(super) weights: &'a Weights,
    pub(super) rows: usize,
    taps: usize,
    /// The floats that one group reads in one tap.
    pub(super) depth: usize,
    pub(super) tile_rows: usize,
    /// Whether the weights stay in L2 while the rows stream past them.
    pub(super) streams_rows: bool,
    /// Whether each slab of a 16-bit panel is widened to `f32` once for a block of rows.
    pub(super) widens: bool,
    /// K is cut into `tap_cuts * depth_cuts` slabs. A slab is some whole taps, or a part of one
    /// tap.
    tap_cuts: usize,
    depth_cuts: usize,
}

impl<'a> Gemm<'a> {
    pub fn new(weights: &'a Weights, rows: usize, taps: usize) -> Self {
        let kernel = weights.kernel;
        let max_k = weights.isa.floats.max_k;
        let tile_rows = kernel.tiles.rows();
        let depth = weights.k_len / taps;
        let widens = kernel
            .widening
            .as_ref()
            .is_some_and(|widening| rows >= widening.fewest_rows);
        let is_resident = weights.bytes() / weights.groups <= l2_bytes().min(1 << 20) * 5 / 16;
        let streams_rows = is_resident && rows > STREAMED_TILES * tile_rows && !widens;

        // Slabs pay only if several tiles of rows use each while it is in the cache.
        let uses_once = streams_rows || rows <= tile_rows;
        let slab = match (uses_once, weights.k_len > LONGEST_SUM) {
            (true, false) => LONGEST_SUM,
            (true, true) if !widens => LONGEST_SUM / 4,
            _ => max_k,
        };
        let tap_cuts = taps.div_ceil((slab / depth.max(1)).max(1));
        let depth_cuts = depth.div_ceil(slab).max(1);
        Self {
            weights,
            rows,
            taps,
            depth,
            tile_rows,
            streams_rows,
            widens,
            tap_cuts,
            depth_cuts,
        }
    }

    /// As [`Self::new`], for a caller that comes back with more rows while the weights are still in
    /// L2.
    pub fn resident(weights: &'a Weights, rows: usize, taps: usize) -> Self {
        Self {
            streams_rows: true,
            widens: false,
            tap_cuts: 1,
            depth_cuts: 1,
            ..Self::new(weights, rows, taps)
        }
    }

    /// The plan for this many threads, with the same slabs. Each thread that streams rows fetches
    /// all the weights, which pays only if it has enough rows.
    fn shared_by(self, threads: usize) -> Self {
        let has_enough = self.rows >= threads * STREAMED_TILES * self.tile_rows;
        Self {
            streams_rows: self.streams_rows && has_enough,
            ..self
        }
    }

    /// The bytes of scratch that each thread needs.
    pub fn lane_bytes(&self) -> usize {
        let widened_k = if self.widens {
            self.weights.k_len.min(self.weights.isa.floats.max_k)
        } else {
            0
        };
        self.table_bytes() + widened_k * self.weights.width * size_of::<f32>()
    }

    fn max_block_tiles(&self) -> usize {
        if self.streams_rows {
            STREAMED_TILES
        } else {
            MAX_BLOCK_TILES
        }
    }

    pub(super) fn table_bytes(&self) -> usize {
        let rows = self.rows.min(MAX_BLOCK_TILES * self.tile_rows);
        (rows * self.taps.div_ceil(self.tap_cuts) * size_of::<*const f32>()).next_multiple_of(64)
    }

    pub(super) fn slabs(&self) -> usize {
        self.tap_cuts * self.depth_cuts
    }

    /// The taps of a slab, and its part of each.
    pub(super) fn slab(&self, slab: usize) -> (Range<usize>, Range<usize>) {
        if self.slabs() == 1 {
            return (0..self.taps, 0..self.depth);
        }
        // A tap is cut only between vectors of the widest kind.
        let taps = share(self.taps, self.tap_cuts, slab / self.depth_cuts);
        let vectors = share(
            self.depth.div_ceil(MAX_LANES),
            self.depth_cuts,
            slab % self.depth_cuts,
        );
        let floats = vectors.start * MAX_LANES..self.depth.min(vectors.end * MAX_LANES);
        (taps, floats)
    }

    /// The items of work in one block of rows: whole groups if rows stream, and otherwise panels.
    pub(super) fn items(&self) -> usize {
        if self.streams_rows {
            self.weights.groups
        } else {
            self.weights.groups * self.weights.panel_count()
        }
    }

    /// Whether the two can [run together](Self::run_all).
    pub fn is_like(&self, other: &Self) -> bool {
        let shape = |x: &Self| {
            (
                x.rows,
                x.taps,
                x.depth,
                x.streams_rows,
                x.tap_cuts,
                x.depth_cuts,
            )
        };
        shape(self) == shape(other)
    }

    /// Computes `target = epilogue(source * weights)` on the threads of `call`.
    ///
    /// # Safety
    /// - `source` lists `rows` rows of `taps` taps, and each pointer is readable for the floats of
    ///   all groups.
    /// - `target` is writable, and the epilogue's operands are readable, for `rows` rows and the
    ///   columns of all groups. If there is no scale, the residual may be exactly the target.
    /// - Each lane's scratch has [`Self::lane_bytes`] bytes that nothing else uses.
    pub unsafe fn run(
        &self,
        call: &Call<'_>,
        source: &dyn RowSource,
        epilogue: &BoundEpilogue,
        target: Rows,
    ) -> Result<()> {
        let part = BoundGemm {
            gemm: *self,
            epilogue: *epilogue,
            target,
        };
        Self::run_all(call, source, &[part])
    }

    /// Runs several GEMMs of the same rows as one.
    ///
    /// # Safety
    /// There must be at least one part. They must all be [alike](Self::is_like), and each meet the
    /// requirements of [`Self::run`]. Their targets must not overlap.
    pub unsafe fn run_all(
        call: &Call<'_>,
        source: &dyn RowSource,
        parts: &[BoundGemm<'a>],
    ) -> Result<()> {
        let shared = |part: &BoundGemm<'a>| BoundGemm {
            gemm: part.gemm.shared_by(call.threads),
            ..*part
        };
        let parts: SmallVec<[BoundGemm<'a>; 4]> = parts.iter().map(shared).collect();

        // Estimate the work, in multiply-adds.
        let first = &parts[0].gemm;
        let Self {
            rows, tile_rows, ..
        } = *first;
        let tiles = rows.div_ceil(tile_rows);
        let k_len = first.weights.k_len;
        let items_per_block: usize = parts.iter().map(|part| part.gemm.items()).sum();
        let columns: usize = parts
            .iter()
            .map(|part| part.gemm.weights.padded_columns())
            .sum();
        let work = (tiles.max(TILES_PER_FETCH) * tile_rows * k_len.max(1)).saturating_mul(columns);
        let per_piece = call.isa.floats.piece_macs;

        // Cut the rows into blocks: as few as the cache allows, unless that leaves threads idle.
        let fewest = tiles.div_ceil(first.max_block_tiles());
        let threads = if work < per_piece / 12 {
            1
        } else {
            call.threads
        };
        let overhead_tiles = usize::from(!first.streams_rows);
        let blocks = row_blocks(tiles, fewest, items_per_block, overhead_tiles, threads);
        let items = blocks * items_per_block;

        // Successive pieces read the same rows. So K is taken in phases, each so short that its
        // part of those rows stays in L2.
        let slabs = first.slabs();
        let slab_bytes = (rows.div_ceil(blocks) * k_len.div_ceil(slabs) * size_of::<f32>()).max(1);
        let resident_slabs = (l2_bytes() * 5 / 8 / slab_bytes).max(1);
        let shares_rows = first.taps == 1 && items_per_block > threads && work / blocks > per_piece;
        let cached_phases = if shares_rows {
            slabs.div_ceil(resident_slabs)
        } else {
            1
        };
        // An item with a very long K must not keep its thread from urgent requests either.
        let phases = cached_phases.max((work / items / (4 * per_piece)).min(slabs));

        let pieces = piece_count(items, work / phases, per_piece, call.threads);
        for phase in 0..phases {
            if phase > 0 {
                call.run.parallel().checkpoint()?;
            }
            call.for_each(pieces, |piece, lane| {
                let thread = &mut ThreadState::new(source, call.lane_scratch(lane));
                for (block, items) in by_owner(share(items, pieces, piece), items_per_block) {
                    let rows = share_tiles(rows, tile_rows, blocks, block);
                    // A block's items are numbered through all parts.
                    let mut earlier = 0;
                    for part in &parts {
                        let own =
                            items.start.saturating_sub(earlier)..items.end.saturating_sub(earlier);
                        part.run_items(thread, &rows, own, &share(slabs, phases, phase));
                        earlier += part.gemm.items();
                    }
                }
            })?;
        }
        Ok(())
    }
}
