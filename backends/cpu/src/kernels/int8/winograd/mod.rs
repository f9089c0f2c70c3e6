//! Winograd's F(4x4, 3x3) in integers, and exact.
//!
//! With the points 0, ±1, ±2 and infinity, a transformed input is at most 100 × 255 and a
//! transformed weight at most 49 × 128, so even their sum fits 16 bits. All divisions are put off:
//! the output's transform gives 576 times the result, modulo 2³². Multiplying by the inverse of 9
//! leaves 64 times the result, which is right if that is below 2²⁵.

mod transforms;

use tindra_backend::Result;
use transforms::{transform_input, transform_outputs, transform_weights};

use super::word_tile::{WordTileRun, Words};
use super::{BoundInt8Epilogue, Int8Weights, Method, OutputRows, PANEL, QUAD, QuantParams};
use crate::kernels::conv::{Batching, Geometry, OUT, POINTS, SIDE, WinogradTiling};
use crate::kernels::cuts::share;
use crate::kernels::{Call, Rows, Scratch};
use crate::simd::{Isa, dispatch_native};

/// The input channels whose weights are transformed at once, and the steps that they make.
const SLAB: usize = 64;
const STEPS: usize = SLAB / QUAD;
/// The most tiles that share one transform of the weights.
const BATCH: usize = 52;
/// The tiles whose outputs go through the epilogue together.
const EPILOGUE_TILES: usize = 8;

pub struct Int8Winograd<'a> {
    tiling: WinogradTiling<'a, u8>,
    weights: &'a Int8Weights,
    /// The bytes between the points of transformed inputs, and the floats between those of sums.
    input_stride: usize,
    sum_stride: usize,
}

/// The start of a thread's scratch. The sums follow it, in the order `[point, tile, column]`.
#[repr(C)]
struct WinogradWorkspace {
    transformed: [[Words; STEPS]; SIDE],
    column_terms: [[i32; PANEL]; SIDE],
    outputs: [[f32; PANEL]; EPILOGUE_TILES * OUT * OUT],
    pixels: [usize; EPILOGUE_TILES * OUT * OUT],
}

/// One batch's transformed inputs.
#[derive(Clone, Copy)]
struct TransformedInputs {
    /// In the order `[slab, point, tile, even or odd, channel / 2]`.
    words: *mut u8,
    /// In the order `[point, tile]`.
    terms: *mut i32,
}

impl<'a> Int8Winograd<'a> {
    /// Whether these weights allow the algorithm, and no input can make it overflow.
    pub fn is_exact(weights: &Int8Weights) -> bool {
        let has_whole_steps = weights.k_len.is_multiple_of(9 * QUAD);
        weights.kernel.widens()
            && has_whole_steps
            && !weights.has_zero_points
            && weights.reach() < 1 << 25
    }

    /// The plan for this image, or `None` if a plain GEMM would be faster.
    pub fn if_faster(
        geometry: &'a Geometry<u8>,
        weights: &'a Int8Weights,
        threads: usize,
    ) -> Option<Self> {
        let largest_private =
            4 * weights.kernel.piece_macs / (POINTS * geometry.channels * weights.columns).max(1);
        let batching = Batching {
            largest: BATCH,
            largest_private,
            panels: weights.panel_count(),
        };
        let tiling = WinogradTiling::new(geometry, &batching, threads);
        // Compare the costs, in units of one row's product with a panel, for each channel.
        let transforms = tiling.tiles.div_ceil(BATCH) * 110
            + tiling.tiles * (20 / weights.panel_count() + 500 / geometry.channels);
        (tiling.tiles * POINTS * 11 / 10 + transforms < geometry.pixels() * 9).then(|| Self {
            weights,
            input_stride: (2 * tiling.largest_batch() + 1) * SLAB,
            sum_stride: (tiling.largest_batch() | 1) * PANEL,
            tiling,
        })
    }

    fn word_bytes(&self) -> usize {
        self.tiling.geometry.channels.div_ceil(SLAB) * POINTS * self.input_stride
    }

    fn batch_bytes(&self) -> usize {
        self.word_bytes() + POINTS * BATCH * size_of::<i32>()
    }

    pub fn scratch(&self) -> Scratch {
        Scratch {
            shared: self.tiling.slots * self.batch_bytes(),
            per_lane: size_of::<WinogradWorkspace>() + POINTS * self.sum_stride * size_of::<f32>(),
        }
    }

    /// Computes the convolution.
    ///
    /// # Safety
    /// The geometry is that of a dense 3×3 convolution without groups, and the weights are
    /// [exact](Self::is_exact). The call has the threads that this was planned for. `shared` and
    /// each lane's scratch are as large as [`Self::scratch`] asks. The epilogue's operands have a
    /// row for each output pixel and the weights' columns.
    pub unsafe fn run(
        &self,
        call: &Call<'_>,
        shared: *mut u8,
        quant_params: QuantParams,
        epilogue: &BoundInt8Epilogue,
    ) -> Result<()> {
        let isa = call.isa;
        let inputs = |slot: usize| {
            let words = shared.add(slot * self.batch_bytes());
            TransformedInputs {
                words,
                terms: words.add(self.word_bytes()).cast(),
            }
        };
        self.tiling.run(
            call,
            &|slot, index, tile| {
                let inputs = inputs(slot);
                dispatch_native!(
                    isa,
                    transform_input(self, quant_params, tile, inputs, index)
                );
            },
            &|slot, tiles, panel, lane| {
                let workspace = call.lane_scratch::<WinogradWorkspace>(lane);
                let sums = Rows {
                    start: workspace.add(1).cast(),
                    stride: self.sum_stride,
                };
                self.multiply(isa, inputs(slot), tiles.len(), panel, workspace, sums);
                let columns = self.weights.columns_of(panel);
                let parts = tiles.len().div_ceil(EPILOGUE_TILES);
                for part in (0..parts).map(|part| share(tiles.len(), parts, part)) {
                    let sums = sums.from(0, part.start * PANEL);
                    let tiles = tiles.start + part.start..tiles.start + part.end;
                    let count =
                        dispatch_native!(isa, transform_outputs(self, sums, tiles, workspace));
                    let outputs = Rows {
                        start: (&raw mut (*workspace).outputs).cast(),
                        stride: PANEL,
                    };
                    let pixels = std::slice::from_raw_parts(
                        (&raw const (*workspace).pixels).cast::<usize>(),
                        count,
                    );
                    epilogue.apply(isa, outputs, &OutputRows::listed(pixels), columns.clone());
                }
            },
        )
    }

    /// Fills `sums` for one panel and a batch of this many `tiles`.
    unsafe fn multiply(
        &self,
        isa: Isa,
        inputs: TransformedInputs,
        tiles: usize,
        panel: usize,
        workspace: *mut WinogradWorkspace,
        sums: Rows,
    ) {
        let Method::Words { tiles: word_tiles } = &self.weights.kernel.method else {
            unreachable!("it is not exact")
        };
        let steps = self.tiling.geometry.channels / QUAD;
        // The next panel is fetched evenly over all tiles of this one.
        let runs = tiles.div_ceil(word_tiles.rows());
        let mut fetch = self.weights.panel(panel + 1).cast_const();
        let fetches = (9 * steps).div_ceil(steps.div_ceil(STEPS) * POINTS * runs);
        for first in (0..steps).step_by(STEPS) {
            let taps = Rows {
                start: self.weights.panel(panel).add(first),
                stride: steps,
            };
            let count = STEPS.min(steps - first);

            // Transform the weights for one row of points, and multiply all tiles by them.
            for i in 0..SIDE {
                match i {
                    0 => dispatch_native!(isa, transform_weights::<0>(taps, count, workspace)),
                    1 => dispatch_native!(isa, transform_weights::<1>(taps, count, workspace)),
                    2 => dispatch_native!(isa, transform_weights::<2>(taps, count, workspace)),
                    3 => dispatch_native!(isa, transform_weights::<3>(taps, count, workspace)),
                    4 => dispatch_native!(isa, transform_weights::<4>(taps, count, workspace)),
                    _ => dispatch_native!(isa, transform_weights::<5>(taps, count, workspace)),
                }
                for j in 0..SIDE {
                    let point = i * SIDE + j;
                    let start = inputs
                        .words
                        .add((first / STEPS * POINTS + point) * self.input_stride);
                    let mut job = WordTileRun {
                        inputs: Rows {
                            start,
                            stride: 2 * SLAB,
                        },
                        odd_offset: SLAB,
                        weights: (&raw const (*workspace).transformed[j]).cast(),
                        steps: count,
                        column_terms: (&raw const (*workspace).column_terms[j]).cast(),
                        row_terms: if first == 0 {
                            inputs.terms.add(point * BATCH)
                        } else {
                            std::ptr::null()
                        },
                        sums: Rows {
                            start: sums.at(point, 0),
                            stride: PANEL,
                        },
                        fetch,
                        fetches,
                        row: 0,
                        rows: 0,
                        tiles: 0,
                    };
                    job.cover(word_tiles, tiles, PANEL);
                    fetch = job.fetch;
                }
            }
        }
    }
}
