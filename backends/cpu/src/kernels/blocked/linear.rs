//! The steps that read block-quantized weights.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use tindra_backend::Result;

use super::activations::{ActivationBlock, quantize};
use super::floats::{decode, for_codes, multiply_row};
use super::int8::BlockedTileRun;
use super::weights::{BLOCK, BlockedWeights};
use crate::kernels::cuts::{by_owner, piece_count, share, share_tiles};
use crate::kernels::epilogue::{BoundEpilogue, Epilogue};
use crate::kernels::gemm::{GemmBlock, Lhs, Panels, heights, multiply};
use crate::kernels::indices::IndexCheck;
use crate::kernels::{Call, Kernel, Operands, Rows, Scratch};
use crate::simd::{Isa, Vector, dispatch};

/// The columns of one item of work. They are whole panels on every instruction set.
const STRIP: usize = 32;
/// So many rows or fewer take several strips in one item, or else its upkeep would show.
const WIDE_ITEM_ROWS: usize = 8;
/// The most rows in an item.
const MAX_ROWS: usize = 128;
/// Up to so many rows of floats each decode the weights for themselves.
const FEW_ROWS: usize = 2;
/// The steps of K that are decoded at once.
const SLAB: usize = 256;
/// Reading a weight from memory costs about as much as multiplying it by so many rows.
const READING_COST: usize = 2;

/// GEMMs of one input by block-quantized weights, which run as one. Its operands are those of
/// [`Linear`](crate::kernels::matmul::Linear), but no output may lie over its residual.
pub struct BlockedLinear {
    pub parts: Vec<(Arc<BlockedWeights>, Epilogue)>,
    /// Whether the input is rounded to 8 bits. All parts must then suit that, and have the same
    /// zero point in their layout.
    pub rounds_input: bool,
}

/// A thread's scratch.
#[repr(C, align(64))]
struct Workspace {
    sums: [f32; MAX_ROWS * STRIP],
    slab: [f32; SLAB * STRIP],
    row_starts: [*const f32; MAX_ROWS],
}

/// Some rows of the input, times some strips of one part's weights.
struct Item<'a> {
    isa: Isa,
    weights: &'a BlockedWeights,
    rows: Range<usize>,
    columns: Range<usize>,
    workspace: *mut Workspace,
}

impl BlockedLinear {
    /// Whether one step can compute both.
    pub fn can_join(&self, other: &Self) -> bool {
        let zero_point = |linear: &Self| linear.parts[0].0.layout.zero_point;
        self.rounds_input == other.rounds_input && zero_point(self) == zero_point(other)
    }
}

impl Kernel for BlockedLinear {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let blocks = if self.rounds_input {
            operands.get(0).count() / BLOCK
        } else {
            0
        };
        Scratch {
            shared: blocks * size_of::<ActivationBlock>(),
            per_lane: size_of::<Workspace>(),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        let columns: usize = self.parts.iter().map(|(weights, _)| weights.columns).sum();
        2 * operands.get(0).count() * columns
    }

    fn weight_bytes(&self) -> usize {
        self.parts
            .iter()
            .map(|(weights, _)| weights.block.len())
            .sum()
    }

    /// # Safety
    /// All operands are `f32`. For each part, the input has `weights.k_len` columns and the output
    /// `weights.columns`.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let isa = call.isa;
        let [rows, k_len] = call.operand(0).sizes();
        let input = call.operand(0).rows::<f32>();
        let rounded = Rows {
            start: call.shared_scratch::<ActivationBlock>(),
            stride: k_len / BLOCK,
        };
        if self.rounds_input {
            let zero_point = f32::from(self.parts[0].0.layout.zero_point.unwrap_or(1));
            call.for_ranges(rows, 2 * k_len, |rows, _| {
                for row in rows {
                    let (from, to) = (input.at(row, 0), rounded.at(row, 0));
                    dispatch!(isa, quantize(from, to, k_len / BLOCK, zero_point));
                }
            })?;
        }

        // The strips of all parts are numbered consecutively.
        let first_output = call.operands.len() - self.parts.len();
        let mut parts = SmallVec::<[_; 4]>::new();
        let mut strips = 0;
        let mut epilogue_end = 1;
        for (index, (weights, epilogue)) in self.parts.iter().enumerate() {
            epilogue_end += epilogue.operands();
            let own = strips..strips + weights.columns.div_ceil(STRIP);
            strips = own.end;
            let target = call.operand(first_output + index).rows::<f32>();
            parts.push((
                weights,
                own,
                epilogue.bind_before(call.operands, epilogue_end),
                target,
            ));
        }

        // An item must fit a piece, and its rows of the input L2. Threads do not change the cut.
        let (piece_macs, tile_rows) = if self.rounds_input {
            (isa.blocked.piece_macs, isa.blocked.tiles(4).rows())
        } else {
            (isa.floats.piece_macs, isa.floats.f32.tiles.rows())
        };
        let most_tiles =
            (2 * piece_macs / (k_len * STRIP * tile_rows)).clamp(4, MAX_ROWS / tile_rows);
        let row_blocks = rows.div_ceil(most_tiles * tile_rows);
        let items = row_blocks * strips;
        let work = (rows + READING_COST).saturating_mul(k_len * strips * STRIP);
        let pieces = piece_count(items, work, piece_macs, call.threads);

        let width = match rows {
            ..=WIDE_ITEM_ROWS => STRIP * MAX_ROWS / WIDE_ITEM_ROWS,
            _ => STRIP,
        };

        call.for_each(pieces, |piece, lane| {
            for (row_block, wanted) in by_owner(share(items, pieces, piece), strips) {
                let own_rows = share_tiles(rows, tile_rows, row_blocks, row_block);
                for (weights, own, epilogue, target) in &parts {
                    let column_of = |strip: usize| {
                        let strip = strip.clamp(own.start, own.end) - own.start;
                        weights.columns.min(strip * STRIP)
                    };
                    let columns = column_of(wanted.start)..column_of(wanted.end);
                    for first in columns.clone().step_by(width) {
                        let item = &Item {
                            isa,
                            weights,
                            rows: own_rows.clone(),
                            columns: first..columns.end.min(first + width),
                            workspace: call.lane_scratch(lane),
                        };
                        match rows {
                            _ if self.rounds_input => item.multiply_bytes(rounded),
                            ..=FEW_ROWS => item.multiply_rows(input),
                            _ => item.multiply_slabs(input),
                        }
                        dispatch!(isa, store(item, epilogue, *target));
                    }
                    if !columns.is_empty() {
                        let block = target.from(own_rows.start, columns.start);
                        epilogue.activate(isa, block, own_rows.len(), columns.len());
                    }
                }
            }
        })
    }
}

impl Item<'_> {
    /// Where the sums of the panel that starts at `column` go.
    unsafe fn sums(&self, column: usize) -> Rows {
        let start = (&raw mut (*self.workspace).sums).cast::<f32>();
        Rows {
            start: start.add(column - self.columns.start),
            stride: self.columns.len().next_multiple_of(STRIP),
        }
    }

    /// The first column of each panel.
    fn panels(&self) -> impl Iterator<Item = usize> {
        self.columns.clone().step_by(self.weights.layout.width)
    }

    unsafe fn multiply_bytes(&self, input: Rows<ActivationBlock>) {
        let layout = self.weights.layout;
        let tiles = self.isa.blocked.tiles(layout.bits);
        let with_tile = |(height, count)| (tiles.covering(height, layout.width), height, count);
        let runs: SmallVec<[_; 2]> = heights(self.rows.len(), tiles.rows())
            .map(with_tile)
            .collect();
        let mut panel = self.weights.panel_of(self.columns.start);
        for column in self.panels() {
            let mut row = 0;
            for &(tile, height, count) in &runs {
                for _ in 0..count {
                    (tile.run)(&mut BlockedTileRun {
                        inputs: input.at(self.rows.start + row, 0),
                        rows: height,
                        panel,
                        records: input.stride,
                        layout,
                        sums: self.sums(column).from(row, 0),
                    });
                    row += height;
                }
            }
            panel = panel.add(input.stride * layout.bytes());
        }
    }

    unsafe fn multiply_rows(&self, input: Rows) {
        let weights = self.weights;
        for column in self.panels() {
            for (index, row) in self.rows.clone().enumerate() {
                let (from, to) = (input.at(row, 0), self.sums(column).at(index, 0));
                for_codes!(self.isa, weights, multiply_row(weights, column, from, to));
            }
        }
    }

    unsafe fn multiply_slabs(&self, input: Rows) {
        let Self { isa, weights, .. } = *self;
        let layout = weights.layout;
        let slab = (&raw mut (*self.workspace).slab).cast::<f32>();
        let row_starts = (&raw mut (*self.workspace).row_starts).cast();
        let mut lhs = Lhs::of_rows(
            input.from(self.rows.start, 0),
            self.rows.len(),
            0,
            row_starts,
        );
        for column in self.panels() {
            for first_k in (0..weights.k_len).step_by(SLAB) {
                lhs.offset = first_k;
                lhs.depth = SLAB.min(weights.k_len - first_k);
                let records = first_k / layout.depth..(first_k + lhs.depth) / layout.depth;
                let to = Rows {
                    start: slab,
                    stride: layout.width,
                };
                for_codes!(isa, weights, decode(weights, column, records, to));

                // Every set has a tile of floats that is two vectors wide.
                let panel = Panels::of_floats(isa, slab, lhs.depth, layout.width);
                let sums = self.sums(column);
                let block = GemmBlock {
                    addend: if first_k == 0 { Rows::NONE } else { sums },
                    ..GemmBlock::new(lhs, self.rows.len(), panel, sums)
                };
                multiply(isa, &block);
            }
        }
    }
}

/// Takes an item's sums through the epilogue, but for its activation, into the output.
#[inline(always)]
unsafe fn store<V: Vector>(item: &Item<'_>, epilogue: &BoundEpilogue, target: Rows) {
    let epilogue = *epilogue;
    for (index, row) in item.rows.clone().enumerate() {
        for column in item.columns.clone().step_by(V::LANES) {
            let remaining = item.columns.end - column;
            let mut sums = [[V::load(item.sums(column).at(index, 0))]];
            epilogue.apply(&mut sums, (row, column), (1, remaining));
            sums[0][0].store_up_to(target.at(row, column), remaining);
        }
    }
}

/// `(indices [count], output [count, k_len])`, contiguous. Looks embeddings up in packed weights,
/// where each is a column.
pub struct GatherBlocked(pub Arc<BlockedWeights>);

impl Kernel for GatherBlocked {
    /// # Safety
    /// The output is `f32`, with a row of the weights' `k_len` for each index. The indices may have
    /// any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let indices = call.operand(0).start::<i64>();
        let output = call.operand(1);
        let check = IndexCheck::default();
        call.for_ranges(output.shape[0], 4 * self.0.k_len, |rows, _| {
            for row in rows {
                if let Some(column) = check.position(*indices.add(row), self.0.columns) {
                    self.0.unpack_column(column, output.rows().at(row, 0));
                }
            }
        })?;
        check.outcome()
    }
}
