//! Winograd's F(4x4, 3x3): 36 products for a tile of 16 outputs, where the plain way takes 144.
//!
//! The interpolation points are 0, ±1/√2, ±√2 and infinity, which round less than the usual 0, ±1,
//! ±2. Weights are transformed as they are used, a cache's worth at a time. Stored transformed they
//! would be four times as large, and streaming those from memory takes longer than the transform
//! does.
//!
//! The transforms mix all pixels of a tile. Where the [`guard`] finds that this would show, the
//! tile is computed again the plain way.

mod guard;
pub mod tiles;
mod transforms;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use guard::is_uneven as is_uneven_tile;
use tiles::{FusedPoints, Points};
use tindra_backend::Result;
use transforms::{transform_input, transform_outputs, transform_weights};

use super::{Batching, Geometry, OUT, POINTS, SIDE, WinogradTiling};
use crate::kernels::epilogue::BoundEpilogue;
use crate::kernels::gemm::{BoundGemm, Gemm, Weights, heights};
use crate::kernels::{Call, Rows, Scratch};
use crate::simd::{CACHE_LINE, Isa, dispatch, l2_bytes};

/// The input channels whose weights are transformed at once.
const SLAB: usize = 32;
/// The most tiles that share one transform of the weights.
const LARGEST_BATCH: usize = 56;
/// The most tiles in [`FusedPoints`], and the floats between the points of their inputs.
const FUSED_TILES: usize = 4;
const FUSED_STRIDE: usize = FUSED_TILES * SLAB + LINE_FLOATS;
const LINE_FLOATS: usize = CACHE_LINE / size_of::<f32>();

pub struct Winograd<'a> {
    tiling: WinogradTiling<'a, f32>,
    weights: &'a Weights,
    /// The floats between the points of transformed inputs and of sums. Padding spreads them over
    /// the cache's sets.
    input_stride: usize,
    sum_stride: usize,
}

impl<'a> Winograd<'a> {
    /// The plan for this image, or `None` if a plain GEMM would be faster.
    pub fn if_faster(geometry: &'a Geometry, weights: &'a Weights, threads: usize) -> Option<Self> {
        let channels = geometry.channels;
        let panels = weights.panel_count();
        let tile_bytes = POINTS * (channels + weights.width) * size_of::<f32>();
        let batching = Batching {
            largest: (l2_bytes() * 5 / 8 / tile_bytes)
                .clamp(weights.isa.floats.winograd.smallest_batch, LARGEST_BATCH),
            largest_private: 2 * weights.isa.floats.piece_macs
                / (POINTS * channels * panels * weights.width),
            panels,
        };
        let tiling = WinogradTiling::new(geometry, &batching, threads);

        // Compare the costs, in cycles for each channel and panel. The choice changes the rounding,
        // so it must not depend on the threads.
        let transforms = tiling.tiles.div_ceil(LARGEST_BATCH) * 100
            + tiling.tiles * (20 / panels + 300 / channels);
        let is_faster = tiling.tiles * POINTS * 11 / 10 + transforms < geometry.pixels() * 9;
        let pad_to_odd_lines = |floats: usize| (floats.div_ceil(LINE_FLOATS) | 1) * LINE_FLOATS;
        is_faster.then(|| Self {
            weights,
            input_stride: pad_to_odd_lines(tiling.largest_batch() * SLAB).max(FUSED_STRIDE),
            sum_stride: pad_to_odd_lines(tiling.largest_batch().max(FUSED_TILES) * weights.width),
            tiling,
        })
    }

    /// The floats of one batch's transformed inputs, in the order `[slab, point, tile, channel]`.
    fn batch_length(&self) -> usize {
        self.tiling.geometry.channels.div_ceil(SLAB) * POINTS * self.input_stride
    }

    /// The floats of one row of points of a slab's transformed weights.
    fn transformed_length(&self) -> usize {
        SIDE * SLAB * self.weights.width
    }

    /// The bytes of all slots' transformed inputs. After them comes a flag for each tile, which
    /// says whether it is uneven.
    fn input_bytes(&self) -> usize {
        self.tiling.slots * self.batch_length() * size_of::<f32>()
    }

    /// The plan for computing one row of a tile plainly.
    fn plain_row(&self) -> Gemm<'a> {
        Gemm::resident(self.weights, OUT, self.tiling.geometry.taps())
    }

    pub fn scratch(&self) -> Scratch {
        let sums = (self.transformed_length() + POINTS * self.sum_stride) * size_of::<f32>();
        Scratch {
            shared: self.input_bytes() + self.tiling.tiles,
            per_lane: sums.max(self.plain_row().lane_bytes()),
        }
    }

    /// Computes the convolution, or returns false if the plain way must. That is so if many tiles
    /// are uneven, or if a sum was not finite, since the transforms smear that over its neighbours.
    ///
    /// # Safety
    /// The geometry is that of a dense 3×3 convolution, and the weights are `f32` panels that were
    /// packed for Winograd's algorithm. The call has the threads that this was planned for, and
    /// [`Self::scratch`]. `target` and the epilogue's operands have a row for each output pixel and
    /// the weights' columns. The target must not overlap the residual.
    pub unsafe fn run(
        &self,
        call: &Call<'_>,
        epilogue: &BoundEpilogue,
        target: Rows,
    ) -> Result<bool> {
        let isa = call.isa;
        let is_finite = AtomicBool::new(true);
        let is_uneven = call.shared_scratch::<bool>().add(self.input_bytes());
        let uneven_tiles = AtomicUsize::new(0);
        let inputs = |slot: usize| call.shared_scratch::<f32>().add(slot * self.batch_length());
        self.tiling.run(
            call,
            &|slot, index, tile| {
                let to = inputs(slot).add(index * SLAB);
                let is_cleared = dispatch!(isa, transform_input(self, tile, to));
                *is_uneven.add(tile) = !is_cleared && dispatch!(isa, is_uneven_tile(self, tile));
                if *is_uneven.add(tile) {
                    uneven_tiles.fetch_add(1, Ordering::Relaxed);
                }
            },
            &|slot, tiles, panel, lane| {
                let transformed = call.lane_scratch::<f32>(lane);
                let sums = transformed.add(self.transformed_length());
                self.multiply(isa, inputs(slot), tiles.len(), panel, transformed, sums);
                let first_column = panel * self.weights.width;
                let all_finite = dispatch!(
                    isa,
                    transform_outputs(self, isa, sums, tiles, first_column, epilogue, target)
                );
                if !all_finite {
                    is_finite.store(false, Ordering::Relaxed);
                }
            },
        )?;
        let uneven_tiles = uneven_tiles.into_inner();
        if !is_finite.into_inner() || uneven_tiles > self.tiling.tiles / 3 {
            return Ok(false);
        }
        if uneven_tiles > 0 {
            let gemm = BoundGemm {
                gemm: self.plain_row(),
                epilogue: *epilogue,
                target,
            };
            self.redo(call, &gemm, is_uneven)?;
        }
        Ok(true)
    }

    /// Computes the flagged tiles plainly.
    unsafe fn redo(&self, call: &Call<'_>, gemm: &BoundGemm<'_>, flags: *const bool) -> Result<()> {
        let geometry = self.tiling.geometry;
        let cost = OUT * self.weights.k_len * self.weights.columns / 32;
        call.for_ranges(self.tiling.tiles * OUT, cost, |rows, lane| {
            for row in rows.filter(|row| *flags.add(row / OUT)) {
                let (corner, height, width) = self.tiling.outputs_of(row / OUT);
                if row % OUT < height {
                    let first = corner + row % OUT * geometry.axes[2].output;
                    gemm.run_rows(geometry, first..first + width, call.lane_scratch(lane));
                }
            }
        })
    }

    /// Fills `sums`, in the order `[point, tile, column]`, for one panel.
    unsafe fn multiply(
        &self,
        isa: Isa,
        inputs: *mut f32,
        tiles: usize,
        panel: usize,
        transformed: *mut f32,
        sums: *mut f32,
    ) {
        let kernel = isa.floats.winograd;
        let channels = self.tiling.geometry.channels;
        let panels = self.weights.group(0);
        let taps_from = |panel: usize, channel: usize| Rows {
            start: panels.at(panel, channel).cast(),
            stride: channels * panels.width_of(panel),
        };
        let inputs = Rows {
            start: inputs,
            stride: self.input_stride,
        };
        let sums = Rows {
            start: sums,
            stride: self.sum_stride,
        };
        let width = panels.width_of(panel);
        if width < kernel.columns {
            transformed.write_bytes(0, self.transformed_length());
        }

        for first in (0..channels).step_by(SLAB) {
            let depth = SLAB.min(channels - first);
            let taps = taps_from(panel, first);
            let next = if first + SLAB < channels {
                taps_from(panel, first + SLAB)
            } else {
                taps_from(panel + 1, 0)
            };

            // A few tiles use the transformed weights straight from their registers.
            if let Some(fused) = &kernel.fused
                && self.input_stride == FUSED_STRIDE
            {
                for column in (0..width).step_by(isa.lanes()) {
                    for i in 0..SIDE {
                        // The longer rows prefetch a tap each, and the very first row the ninth.
                        let fetched_tap = if (1..SIDE - 1).contains(&i) {
                            column / isa.lanes() * 4 + i
                        } else {
                            0
                        };
                        (fused.covering(tiles, isa.lanes()).run)(&mut FusedPoints {
                            inputs: inputs.at(first / SLAB * POINTS + i * SIDE, 0),
                            taps: taps.from(0, column),
                            width,
                            i,
                            sums: sums.from(i * SIDE, column),
                            depth,
                            resumes: first > 0,
                            fetch: next.at(fetched_tap, 0),
                        });
                    }
                }
                continue;
            }

            // Otherwise transform the weights for one row of points, and multiply all tiles by
            // them.
            for i in 0..SIDE {
                dispatch!(isa, transform_weights(taps, depth, width, i, transformed));
                let mut row = 0;
                for (height, count) in heights(tiles, kernel.tiles.rows()) {
                    (kernel.tiles.0[height - 1].run)(&mut Points {
                        inputs: inputs.from(first / SLAB * POINTS + i * SIDE, row * SLAB),
                        weights: transformed,
                        sums: sums.from(i * SIDE, row * kernel.columns),
                        depth,
                        count,
                        resumes: first > 0,
                        fetch: next,
                        first_fetch: i * SIDE,
                    });
                    row += height * count;
                }
            }
        }
    }
}
