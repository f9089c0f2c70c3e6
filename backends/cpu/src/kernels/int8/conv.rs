//! The kernel for integer convolutions, and for integer GEMMs as convolutions of one tap.

use std::sync::Arc;

use tindra_backend::Result;

use super::job::{Int8Job, Int8Workspace, WORD_STRIP};
use super::outliers::Outlier;
use super::rows::{MAX_BYTES, layout};
use super::winograd::Int8Winograd;
use super::{Int8Epilogue, Int8Weights, PANEL, STRIP};
use crate::kernels::conv::{Geometry, Stencil};
use crate::kernels::cuts::{by_owner, piece_count, row_blocks, share};
use crate::kernels::{Call, Kernel, Operands, Scratch};
use crate::simd::{CACHE_LINE, l2_bytes};

/// The most rows in a block, and the fewest that pay for fetching the weights again.
pub const MAX_BLOCK_ROWS: usize = 216;
const MIN_BLOCK_ROWS: usize = 54;
/// A sum's epilogue takes as long as this many of its multiply-adds.
const EPILOGUE_COST: usize = 32;
/// Reading a weight from memory takes as long as multiplying it with this many rows.
pub const ROWS_PER_FETCH: usize = 8;

/// `(image [batch, depth, height, width, channels], zero point [], epilogue..., output [pixels,
/// filters])`. Channels and filters are contiguous, and the zero point has the image's type.
pub struct Int8Conv {
    pub stencil: Stencil,
    /// What makes the image's bytes unsigned.
    pub flip: u8,
    /// K is in the order `[tap, channel]`.
    pub weights: Arc<Int8Weights>,
    pub epilogue: Int8Epilogue,
    pub suits_winograd: bool,
}

/// How a call is cut. An item of work is a strip of one group's columns, in one block of rows.
pub struct Blocking {
    pub rows: usize,
    pub blocks: usize,
    /// The most rows in a block.
    pub tallest: usize,
    pub strip_panels: usize,
    /// In each group.
    pub strips: usize,
    pub pieces: usize,
    /// Of a staged row; see [`layout`].
    pub row_bytes: usize,
    pub second_half: usize,
}

impl Blocking {
    fn new(weights: &Int8Weights, rows: usize, threads: usize) -> Self {
        let kernel = weights.kernel;
        let (row_bytes, second_half) = layout(weights.k_len, kernel.widens() || kernel.narrows());
        let tile_rows = kernel.tile_rows();
        let tiles = rows.div_ceil(tile_rows).max(1);

        // Estimate the work, in multiply-adds. Too little of it stays on one thread.
        let panels = weights.groups * weights.panel_count();
        let work = (panels * PANEL)
            .saturating_mul(rows.max(ROWS_PER_FETCH) * (weights.k_len + EPILOGUE_COST));
        let threads = if work < kernel.piece_macs / 12 {
            1
        } else {
            threads
        };

        // Cut the columns into strips, and the rows into blocks that fill half of L2 at most.
        let strip_panels = if kernel.widens() { WORD_STRIP } else { STRIP } / PANEL;
        let strips = weights.panel_count().div_ceil(strip_panels);
        let items_each = weights.groups * strips;
        let resident_rows = (l2_bytes() / 2 / row_bytes).clamp(MIN_BLOCK_ROWS, MAX_BLOCK_ROWS);
        let fewest = tiles.div_ceil(resident_rows / tile_rows);
        let blocks = row_blocks(
            tiles,
            fewest,
            items_each,
            ROWS_PER_FETCH.div_ceil(tile_rows),
            threads,
        );
        let tallest = (tiles.div_ceil(blocks) * tile_rows).min(rows);
        let pieces = piece_count(blocks * items_each, work, kernel.piece_macs, threads);
        Self {
            rows,
            blocks,
            tallest,
            strip_panels,
            strips,
            pieces,
            row_bytes,
            second_half,
        }
    }

    /// Each thread has a workspace, a block of staged rows, and room for their outliers.
    fn scratch(&self, weights: &Int8Weights) -> Scratch {
        let outlier_bytes = if weights.kernel.narrows() {
            weights.steps() * size_of::<Outlier>()
        } else {
            0
        };
        Scratch {
            shared: 0,
            per_lane: size_of::<Int8Workspace>() + self.tallest * (self.row_bytes + outlier_bytes),
        }
    }
}

impl Int8Conv {
    /// Whether Winograd's algorithm may be used, given that the convolution's shape suits it.
    pub fn allows_winograd(weights: &Int8Weights) -> bool {
        Int8Winograd::is_exact(weights)
    }

    fn winograd<'a>(
        &'a self,
        geometry: &'a Geometry<u8>,
        threads: usize,
    ) -> Option<Int8Winograd<'a>> {
        if !self.suits_winograd {
            return None;
        }
        Int8Winograd::if_faster(geometry, &self.weights, threads)
    }
}

/// The shared scratch starts with a pixel of padding, and a vector's room after it.
fn padding_bytes(operands: Operands<'_>) -> usize {
    operands.get(0).shape[4].next_multiple_of(CACHE_LINE) + MAX_BYTES
}

impl Kernel for Int8Conv {
    fn scratch(&self, operands: Operands<'_>, threads: usize) -> Scratch {
        let Ok(geometry) = Geometry::new(&self.stencil, operands.get(0), std::ptr::null()) else {
            return Scratch::default();
        };
        let own = match self.winograd(&geometry, threads) {
            Some(winograd) => winograd.scratch(),
            None => Blocking::new(&self.weights, geometry.pixels(), threads).scratch(&self.weights),
        };
        Scratch {
            shared: padding_bytes(operands) + own.shared,
            ..own
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.last().count() * self.weights.k_len
    }

    fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }

    /// # Safety
    /// The image is bytes with contiguous channels, as many as the weights' groups read, and
    /// everything from its first byte to its last is readable. The zero point is one byte. The
    /// output has the columns of all groups; its rows are checked here. The output and the residual
    /// are as [`Int8Epilogue`] states.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let (geometry, quant_params) = &Geometry::of_bytes(&self.stencil, call, self.flip)?;
        let weights = &*self.weights;
        let epilogue = &self.epilogue.bind(call.operands, false);
        if let Some(winograd) = self.winograd(geometry, call.threads) {
            let shared = call
                .shared_scratch::<u8>()
                .add(padding_bytes(call.operands));
            return winograd.run(call, shared, *quant_params, epilogue);
        }

        let image = call.operand(0);
        let image_end = image.start::<u8>().wrapping_add(image.span());
        let blocking = Blocking::new(weights, geometry.pixels(), call.threads);
        let Blocking {
            blocks,
            strips,
            pieces,
            ..
        } = blocking;
        let job = Int8Job {
            isa: call.isa,
            geometry,
            image_end,
            quant_params: *quant_params,
            weights,
            epilogue,
            blocking,
        };

        // No thread has staged any rows yet.
        let lanes = if pieces == 1 { 1 } else { call.threads };
        for lane in 0..lanes {
            (*call.lane_scratch::<Int8Workspace>(lane)).staged = usize::MAX;
        }
        let items = blocks * weights.groups * strips;
        call.for_each(pieces, |piece, lane| {
            for (owner, own_strips) in by_owner(share(items, pieces, piece), strips) {
                job.run(owner, own_strips, call.lane_scratch(lane));
            }
        })
    }
}
