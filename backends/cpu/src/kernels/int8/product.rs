//! The kernel for integer convolutions, and for matrix products as convolutions of one tap.

use std::ops::Range;
use std::sync::Arc;

use tindra_backend::Result;

use super::byte_tile::ByteTiles;
use super::rows::{Staged, layout, stage};
use super::weights::Method;
use super::winograd::Winograd;
use super::word_tile::{WordTiles, Words, widen};
use super::{ByteEpilogue, ByteWeights, Ending, Grid, QUAD, TILE_ROWS, load_pair, store_pair};
use crate::kernels::conv::{Geometry, Stencil};
use crate::kernels::gemm::PANEL;
use crate::kernels::{Call, Kernel, Operands, PIECE_PRODUCTS, Rows, Scratch, piece_count, share, share_tiles};
use crate::simd::{Vector, dispatch};

/// The most rows in a block, and the fewest that pay for widening the weights.
const TALLEST: usize = 32 * TILE_ROWS;
const SHORTEST: usize = 13 * TILE_ROWS;
/// The bytes of staged rows that stay in the second cache.
const RESIDENT_INPUTS: usize = 256 << 10;
/// The most steps that are widened at once, over all panels. They stay in the first cache.
const DEEPEST: usize = 128;
/// The most panels that are multiplied at once.
const WIDEST: usize = 2;
/// Reading a weight from memory takes as long as multiplying it with this many rows.
const ROWS_PER_FETCH: usize = 8;

/// `(image [batch, depth, height, width, channels], zero point [], epilogue..., output [pixels, filters])`. Channels and
/// filters are contiguous, and the zero point has the image's type.
pub struct ByteProduct {
    pub stencil: Stencil,
    /// What makes the image's bytes unsigned.
    pub flip: u8,
    /// Tap-major.
    pub weights: Arc<ByteWeights>,
    pub epilogue: ByteEpilogue,
    pub suits_winograd: bool,
}

/// How a call is cut into blocks of rows, and where the parts of a thread's scratch start.
struct Blocking {
    rows: usize,
    blocks: usize,
    tallest: usize,
    row_bytes: usize,
    odd_offset: usize,
}

/// The start of a thread's scratch. The staged rows follow it.
#[repr(C)]
struct Workspace {
    widened: [Words; DEEPEST],
    sums: [[f32; WIDEST * PANEL]; TALLEST],
    column_terms: [[i32; PANEL]; WIDEST],
    row_terms: [i32; TALLEST],
    totals: [i32; TALLEST],
    table: [*const u8; TALLEST],
    /// The block that is staged, since successive pieces often share one.
    staged_block: usize,
}

impl Blocking {
    fn new(weights: &ByteWeights, rows: usize) -> Self {
        let (row_bytes, odd_offset) = layout(weights.lines, weights.method == Method::Words);
        let most = (RESIDENT_INPUTS / row_bytes).clamp(SHORTEST, TALLEST) / TILE_ROWS;
        let blocks = rows.div_ceil(TILE_ROWS).div_ceil(most).max(1);
        let tallest = (rows.div_ceil(TILE_ROWS).div_ceil(blocks) * TILE_ROWS).min(rows);
        Self { rows, blocks, tallest, row_bytes, odd_offset }
    }
}

impl ByteProduct {
    /// Whether Winograd's algorithm may be used, given that the convolution's shape suits it.
    pub fn allows_winograd(weights: &ByteWeights) -> bool {
        Winograd::is_exact(weights)
    }

    fn winograd<'a>(&'a self, geometry: &'a Geometry<u8>, threads: usize) -> Option<Winograd<'a>> {
        self.suits_winograd.then(|| Winograd::if_faster(geometry, &self.weights, threads)).flatten()
    }
}

/// The shared scratch starts with a pixel of padding.
fn padding_bytes(operands: Operands<'_>) -> usize {
    operands.get(0).shape[4].next_multiple_of(64)
}

impl Kernel for ByteProduct {
    fn scratch(&self, operands: Operands<'_>, threads: usize) -> Scratch {
        let Ok(geometry) = Geometry::new(&self.stencil, operands.get(0), std::ptr::null()) else {
            return Scratch::default();
        };
        let own = self.winograd(&geometry, threads).map(|winograd| winograd.scratch()).unwrap_or_else(|| {
            let Blocking { tallest, row_bytes, .. } = Blocking::new(&self.weights, geometry.pixels());
            Scratch { shared: 0, per_lane: size_of::<Workspace>() + tallest * row_bytes }
        });
        Scratch { shared: padding_bytes(operands) + own.shared, ..own }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.last().count() * self.weights.lines
    }

    fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let (geometry, grid) = &Geometry::of_bytes(&self.stencil, call, self.flip)?;
        let (weights, ending) = (&*self.weights, &self.epilogue.bind(call.operands, false));
        if let Some(winograd) = self.winograd(geometry, call.threads) {
            return winograd.run(call, call.shared_scratch::<u8>().add(padding_bytes(call.operands)), *grid, ending);
        }

        let job =
            Job { call, geometry, grid: *grid, weights, ending, blocking: Blocking::new(weights, geometry.pixels()) };
        (0..call.threads).for_each(|lane| (*call.lane_scratch::<Workspace>(lane)).staged_block = usize::MAX);
        // An item is one or two panels of one block of one group.
        let width = if weights.method == Method::Words && call.isa.favours_memory_operands() { WIDEST } else { 1 };
        let (panels, blocks) = (weights.panel_count(), job.blocking.blocks * weights.groups);
        let (across, rows) = (panels.div_ceil(width), job.blocking.tallest.max(ROWS_PER_FETCH));
        let work = (blocks * panels).saturating_mul(rows * (weights.lines + 16) * PANEL);
        let pieces = piece_count(blocks * across, work, PIECE_PRODUCTS * 3 / 2, call.threads);
        call.for_each(pieces, |piece, lane| {
            for (block, first) in
                share(blocks * across, pieces, piece).map(|item| (item / across, item % across * width))
            {
                job.run(block, first..panels.min(first + width), call.lane_scratch(lane));
            }
        })
    }
}

struct Job<'a> {
    call: &'a Call<'a>,
    geometry: &'a Geometry<u8>,
    grid: Grid,
    weights: &'a ByteWeights,
    ending: &'a Ending,
    blocking: Blocking,
}

impl Job<'_> {
    unsafe fn run(&self, block: usize, panels: Range<usize>, space: *mut Workspace) {
        let Job { call: &Call { isa, .. }, geometry, grid, weights, .. } = *self;
        let group = block % weights.groups;
        let rows = share_tiles(self.blocking.rows, TILE_ROWS, self.blocking.blocks, block / weights.groups);
        let staged = &Staged {
            inputs: Rows { start: space.add(1).cast(), stride: self.blocking.row_bytes },
            odd_offset: self.blocking.odd_offset,
            terms: (&raw mut (*space).row_terms).cast(),
            totals: if weights.has_zero_points { (&raw mut (*space).totals).cast() } else { std::ptr::null_mut() },
            table: (&raw mut (*space).table).cast(),
        };
        if (*space).staged_block != block {
            let (pixels, depth) = (rows.clone(), geometry.channels / weights.groups);
            dispatch!(isa, stage(geometry, grid, pixels, group * depth..(group + 1) * depth, staged));
            (*space).staged_block = block;
        }

        let (panel, count) = (group * weights.panel_count() + panels.start, panels.len());
        let sums = Rows { start: (&raw mut (*space).sums).cast(), stride: count * PANEL };
        match weights.method {
            Method::Bytes => {
                ByteTiles { weights, panel, inputs: staged.inputs, zero_point: grid.zero_point, sums }
                    .multiply(isa, rows.len());
            }
            Method::Words => self.multiply_words(panel..panel + count, rows.len(), staged, sums, space),
        }
        for p in (0..count).filter(|_| weights.has_zero_points) {
            let (zero_points, totals, count) = (&weights.panels[panel + p].zero_points, staged.totals, rows.len());
            dispatch!(isa, subtract_products(sums.from(0, p * PANEL), count, totals, zero_points));
        }
        let columns = weights.columns_of(panel).start..weights.columns_of(panel + count - 1).end;
        self.ending.end(isa, sums, rows, columns.start, columns.len());
    }

    unsafe fn multiply_words(
        &self,
        panels: Range<usize>,
        rows: usize,
        staged: &Staged,
        sums: Rows,
        space: *mut Workspace,
    ) {
        let (isa, steps, count) = (self.call.isa, self.weights.lines.div_ceil(QUAD), panels.len());
        let widened = Rows { start: (&raw mut (*space).widened).cast(), stride: count };
        let (column_terms, slabs) = ((&raw mut (*space).column_terms).cast::<i32>(), steps.div_ceil(DEEPEST / count));
        for slab in (0..slabs).map(|slab| share(steps, slabs, slab)) {
            for (p, panel) in panels.clone().enumerate() {
                let (from, length) = (self.weights.panel(panel).add(slab.start), slab.len());
                dispatch!(isa, widen(from, length, widened.from(0, p), column_terms.add(p * PANEL)));
            }
            let tiles = WordTiles {
                inputs: staged.inputs.from(0, slab.start * QUAD),
                odd_offset: staged.odd_offset,
                weights: widened.start,
                panels: count,
                steps: slab.len(),
                column_terms,
                row_terms: if slab.start == 0 { staged.terms } else { std::ptr::null() },
                sums,
                // The next panels are fetched evenly over all tiles of these.
                fetch: self.weights.panel(panels.end).wrapping_add(slab.start * count),
                // Too few tiles would wait for their fetches, where the processor's own run ahead of the widening.
                fetches: if rows < ROWS_PER_FETCH { 0 } else { slab.len().div_ceil(rows / TILE_ROWS) },
            };
            tiles.multiply(isa, rows);
        }
    }
}

/// Takes from each sum its row's total times its column's zero point.
#[inline(always)]
unsafe fn subtract_products<V: Vector>(sums: Rows, rows: usize, totals: *const i32, zero_points: &[i32; PANEL]) {
    let zero_points = load_pair::<V, _>(zero_points);
    for row in 0..rows {
        let (pair, total) = (load_pair::<V, _>(sums.at(row, 0)), V::splat_bits(*totals.add(row)));
        let products = [zero_points[0].mul_i32(total), zero_points[1].mul_i32(total)];
        store_pair([pair[0].sub_i32(products[0]), pair[1].sub_i32(products[1])], sums.at(row, 0));
    }
}
