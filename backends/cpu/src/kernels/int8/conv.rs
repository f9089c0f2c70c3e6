//! The kernel for integer convolutions, and for matrix products as convolutions of one tap.

use std::ops::Range;
use std::sync::Arc;

use tindra_backend::Result;

use super::byte_tile::ByteTileRun;
use super::outliers::{Narrowed, Outlier, add_remainders, base_for, narrow};
use super::rows::{MAX_BYTES, Windows, gather, layout, split, total};
use super::weights::{PanelInfo, Quads};
use super::winograd::Int8Winograd;
use super::word_tile::{WordTileRun, Words, widen};
use super::{
    BoundInt8Epilogue, Int8Epilogue, Int8Weights, Method, OutputRows, PANEL, QUAD, QuantParams,
    STRIP,
};
use crate::kernels::conv::{Geometry, Stencil};
use crate::kernels::cuts::{by_owner, piece_count, row_blocks, share, share_tiles};
use crate::kernels::gemm::{Tiles, heights};
use crate::kernels::{Call, Kernel, Operands, Rows, Scratch};
use crate::simd::{CACHE_LINE, Isa, Vector, dispatch, dispatch_native, l2_bytes};

/// The most rows in a block, and the fewest that pay for fetching the weights again.
const MAX_BLOCK_ROWS: usize = 216;
const MIN_BLOCK_ROWS: usize = 54;
/// The most rows of bytes that are summed before they are ended.
const CHUNK_ROWS: usize = 36;
/// The columns of words that are summed before they are ended.
const WORD_STRIP: usize = 2 * PANEL;
/// The most steps that are widened at once, over all panels. They stay in L1.
const MAX_WIDENED_STEPS: usize = 128;
/// BoundInt8Epilogue a sum takes as long as this many of its multiply-adds.
const EPILOGUE_COST: usize = 32;
/// Reading a weight from memory takes as long as multiplying it with this many rows.
const ROWS_PER_FETCH: usize = 8;

/// `(image [batch, depth, height, width, channels], zero point [], epilogue..., output [pixels,
/// filters])`. Channels and filters are contiguous, and the zero point has the image's type.
pub struct Int8Conv {
    pub stencil: Stencil,
    /// What makes the image's bytes unsigned.
    pub flip: u8,
    /// Tap-major.
    pub weights: Arc<Int8Weights>,
    pub epilogue: Int8Epilogue,
    pub suits_winograd: bool,
}

/// How a call is cut. An item of work is a strip of one group's columns, in one block of rows.
struct Blocking {
    rows: usize,
    blocks: usize,
    tallest: usize,
    strip_panels: usize,
    strips: usize,
    pieces: usize,
    row_bytes: usize,
    second_half: usize,
}

/// The start of a thread's scratch. The staged rows follow it, and then any outliers.
#[repr(C)]
struct Int8Workspace {
    widened: [Words; MAX_WIDENED_STEPS],
    sums: [[f32; WORD_STRIP]; MAX_BLOCK_ROWS],
    column_terms: [[i32; PANEL]; 2],
    row_terms: [i32; MAX_BLOCK_ROWS],
    totals: [i32; MAX_BLOCK_ROWS],
    table: [*const u8; MAX_BLOCK_ROWS],
    outlier_count: usize,
    /// The block and group that are staged, since successive pieces often share them.
    staged: usize,
}

impl Blocking {
    fn new(weights: &Int8Weights, rows: usize, threads: usize) -> Self {
        let kernel = weights.kernel;
        let (row_bytes, second_half) = layout(weights.k_len, kernel.widens() || kernel.narrows());
        let tile_rows = kernel.tile_rows();
        let tiles = rows.div_ceil(tile_rows).max(1);
        let panels = weights.groups * weights.panel_count();
        let work = (panels * PANEL)
            .saturating_mul(rows.max(ROWS_PER_FETCH) * (weights.k_len + EPILOGUE_COST));
        let threads = if work < kernel.piece_macs / 12 {
            1
        } else {
            threads
        };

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
        self.suits_winograd
            .then(|| Int8Winograd::if_faster(geometry, &self.weights, threads))
            .flatten()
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
        let own = self
            .winograd(&geometry, threads)
            .map(|winograd| winograd.scratch())
            .unwrap_or_else(|| {
                let Blocking {
                    tallest, row_bytes, ..
                } = Blocking::new(&self.weights, geometry.pixels(), threads);
                let outliers = if self.weights.kernel.narrows() {
                    self.weights.steps() * size_of::<Outlier>()
                } else {
                    0
                };
                Scratch {
                    shared: 0,
                    per_lane: size_of::<Int8Workspace>() + tallest * (row_bytes + outliers),
                }
            });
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

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let (geometry, quant_params) = &Geometry::of_bytes(&self.stencil, call, self.flip)?;
        let weights = &*self.weights;
        let epilogue = &self.epilogue.bind(call.operands, false);
        if let Some(winograd) = self.winograd(geometry, call.threads) {
            return winograd.run(
                call,
                call.shared_scratch::<u8>()
                    .add(padding_bytes(call.operands)),
                *quant_params,
                epilogue,
            );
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
        let lanes = if pieces == 1 { 1 } else { call.threads };
        (0..lanes).for_each(|lane| (*call.lane_scratch::<Int8Workspace>(lane)).staged = usize::MAX);
        call.for_each(pieces, |piece, lane| {
            for (owner, own_strips) in by_owner(
                share(blocks * weights.groups * strips, pieces, piece),
                strips,
            ) {
                job.run(owner, own_strips, call.lane_scratch(lane));
            }
        })
    }
}

struct Int8Job<'a> {
    isa: Isa,
    geometry: &'a Geometry<u8>,
    image_end: *const u8,
    quant_params: QuantParams,
    weights: &'a Int8Weights,
    epilogue: &'a BoundInt8Epilogue,
    blocking: Blocking,
}

impl Int8Job<'_> {
    /// Runs some strips of the block and group with the number `owner`.
    unsafe fn run(&self, owner: usize, strips: Range<usize>, space: *mut Int8Workspace) {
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
        if (*space).staged != owner {
            self.stage(rows.clone(), group, space);
            (*space).staged = owner;
        }
        let group_start = group * weights.panel_count();
        for first in strips.map(|strip| strip * blocking.strip_panels) {
            let panels = group_start + first
                ..group_start + weights.panel_count().min(first + blocking.strip_panels);
            match &weights.kernel.method {
                Method::Bytes { tiles, flip, .. } => {
                    self.multiply_bytes(tiles, *flip, panels, rows.clone(), space)
                }
                Method::Words { tiles } => self.multiply_words(tiles, panels, rows.clone(), space),
            }
        }
    }

    fn staged_rows(&self, space: *mut Int8Workspace) -> Rows<u8> {
        Rows {
            start: space.wrapping_add(1).cast(),
            stride: self.blocking.row_bytes,
        }
    }

    fn narrowed(&self, space: *mut Int8Workspace) -> Narrowed {
        let narrow = self.staged_rows(space);
        Narrowed {
            whole: narrow.from(0, self.blocking.second_half),
            narrow,
            base: base_for(self.quant_params.zero_point),
        }
    }

    fn outliers(&self, space: *mut Int8Workspace) -> *mut Outlier {
        self.staged_rows(space).at(self.blocking.tallest, 0).cast()
    }

    /// Makes some rows ready for the kernel, and lists them in the workspace's table.
    unsafe fn stage(&self, pixels: Range<usize>, group: usize, space: *mut Int8Workspace) {
        let Int8Job {
            isa,
            geometry,
            image_end,
            quant_params,
            weights,
            ..
        } = *self;
        let depth = geometry.channels / weights.groups;
        let count = pixels.len();
        let table = (&raw mut (*space).table).cast::<*const u8>();
        let kernel_flip = if let Method::Bytes { flip, .. } = weights.kernel.method {
            flip
        } else {
            0
        };

        let is_plain = self.blocking.second_half == 0
            && quant_params.flip == kernel_flip
            && !weights.has_zero_points;
        if is_plain && geometry.taps() == 1 && depth.is_multiple_of(2 * QUAD) {
            geometry.list_taps(pixels, 0..1, table);
            return (0..count)
                .for_each(|row| *table.add(row) = (*table.add(row)).add(group * depth));
        }

        let staged = self.staged_rows(space);
        let second_half = self.blocking.second_half;
        let bytes = staged.from(0, second_half);
        let size = (count, weights.k_len);
        let windows = &Windows {
            geometry,
            image_end,
            pixels,
            channels: group * depth..(group + 1) * depth,
        };
        if depth > 0 {
            dispatch!(
                isa,
                gather(
                    windows,
                    quant_params.flip ^ kernel_flip,
                    quant_params.zero_point ^ kernel_flip,
                    bytes,
                    table
                )
            );
        }
        (0..count).for_each(|row| *table.add(row) = staged.at(row, 0));
        if weights.has_zero_points {
            dispatch!(
                isa,
                total(
                    bytes,
                    size,
                    kernel_flip,
                    quant_params.zero_point,
                    (&raw mut (*space).totals).cast()
                )
            );
        }
        if weights.kernel.widens() {
            let terms = (&raw mut (*space).row_terms).cast();
            dispatch_native!(
                isa,
                split(staged, size, second_half, quant_params.zero_point, terms)
            );
        } else if weights.kernel.narrows() {
            let block = &self.narrowed(space);
            let outliers = self.outliers(space);
            (*space).outlier_count =
                dispatch_native!(isa, narrow(block, count, weights.k_len, outliers));
        }
    }

    unsafe fn multiply_bytes(
        &self,
        tiles: &Tiles<ByteTileRun>,
        flip: u8,
        panels: Range<usize>,
        rows: Range<usize>,
        space: *mut Int8Workspace,
    ) {
        let weights = self.weights;
        let sums = Rows {
            start: (&raw mut (*space).sums).cast(),
            stride: STRIP,
        };
        let table = (&raw const (*space).table).cast::<*const u8>();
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
        let tile_panels = tiles.columns() / PANEL;
        let chunks = rows.len().div_ceil(CHUNK_ROWS);
        for chunk in (0..chunks).map(|chunk| share_tiles(rows.len(), tiles.rows(), chunks, chunk)) {
            for panel in panels.clone().step_by(tile_panels) {
                job.table = table.add(chunk.start);
                job.sums = sums.from(0, (panel - panels.start) * PANEL);
                job.weights = weights.panel(panel);
                job.info = weights.panels.as_ptr().add(panel);
                for (height, count) in heights(chunk.len(), tiles.rows()) {
                    (job.rows, job.tiles) = (height, count);
                    (tiles
                        .covering(height, tile_panels.min(panels.end - panel) * PANEL)
                        .run)(&mut job);
                }
            }
            if weights.kernel.narrows() {
                self.add_outliers(sums, &chunk, &panels, space);
            }
            self.end(sums, rows.start, chunk, panels.clone(), space);
        }
    }

    /// Completes the sums of some `rows` of a narrowed block.
    unsafe fn add_outliers(
        &self,
        sums: Rows,
        rows: &Range<usize>,
        panels: &Range<usize>,
        space: *mut Int8Workspace,
    ) {
        let all = std::slice::from_raw_parts(self.outliers(space), (*space).outlier_count);
        let before = |row: usize| all.partition_point(|outlier| outlier.row() < row);
        let outliers = &all[before(rows.start)..before(rows.end)];
        let block = &self.narrowed(space);
        let weights = Rows {
            start: self.weights.panel(panels.start),
            stride: self.weights.steps(),
        };
        let sums = Rows {
            start: sums.start.wrapping_sub(rows.start * sums.stride),
            ..sums
        };
        dispatch_native!(
            self.isa,
            add_remainders(block, outliers, weights, panels.len(), sums)
        );
    }

    unsafe fn multiply_words(
        &self,
        tiles: &Tiles<WordTileRun>,
        panels: Range<usize>,
        rows: Range<usize>,
        space: *mut Int8Workspace,
    ) {
        let sums = Rows {
            start: (&raw mut (*space).sums).cast(),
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
                space,
            );
        }
        self.end(sums, rows.start, 0..rows.len(), panels, space);
    }

    /// For as many panels as one tile has.
    unsafe fn sum_words(
        &self,
        tiles: &Tiles<WordTileRun>,
        panels: Range<usize>,
        rows: usize,
        sums: Rows,
        space: *mut Int8Workspace,
    ) {
        let steps = self.weights.k_len.div_ceil(QUAD);
        let count = panels.len();
        let widened = Rows {
            start: (&raw mut (*space).widened).cast(),
            stride: count,
        };
        let column_terms = (&raw mut (*space).column_terms).cast::<i32>();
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
                inputs: self.staged_rows(space).from(0, slab.start * QUAD),
                odd_offset: self.blocking.second_half,
                weights: widened.start,
                steps: slab.len(),
                column_terms,
                row_terms: if slab.start == 0 {
                    (&raw const (*space).row_terms).cast()
                } else {
                    std::ptr::null()
                },
                sums,
                // The next panels are fetched evenly over all tiles of these.
                fetch: self
                    .weights
                    .panel(panels.end)
                    .wrapping_add(slab.start * count),
                // Too few tiles would wait for their fetches, where the processor's own run ahead
                // of the widening.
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

    /// Ends the sums of some `rows` of the block that starts at row `first`.
    unsafe fn end(
        &self,
        sums: Rows,
        first: usize,
        rows: Range<usize>,
        panels: Range<usize>,
        space: *mut Int8Workspace,
    ) {
        let weights = self.weights;
        if weights.has_zero_points {
            let totals = std::slice::from_raw_parts(
                (&raw const (*space).totals).cast::<i32>().add(rows.start),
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
