//! Covers the output of a 3×3 convolution with the tiles of Winograd's F(4x4, 3x3), and shares them
//! among threads.

use std::ops::Range;

use tindra_backend::Result;

use super::Geometry;
use crate::kernels::Call;
use crate::kernels::cuts::{row_blocks, share};

/// The side of a tile's input.
pub const SIDE: usize = 6;
/// The side of a tile's output.
pub const OUT: usize = 4;
/// The elements of a transformed tile. Each is a small GEMM of its own over the channels.
pub const POINTS: usize = SIDE * SIDE;

/// Transforming the weights for a batch takes as long as multiplying them with this many tiles.
const TILES_PER_TRANSFORM: usize = 3;
/// With fewer tiles than this in a batch, threads do better to share batches and take a panel each.
const SHORTEST_PRIVATE: usize = 12;

pub struct WinogradTiling<'a, T> {
    pub geometry: &'a Geometry<T>,
    /// The tiles along the height and the width of an image, and in the whole output.
    down: usize,
    across: usize,
    pub tiles: usize,
    panels: usize,
    /// The tiles of a batch share one transform of the weights.
    batches: usize,
    /// Whether one piece does all of a batch, so that its transformed inputs never leave that
    /// thread's cache.
    is_private: bool,
    /// The batches whose transformed inputs exist at once.
    pub slots: usize,
}

/// What decides the size of a batch.
pub struct Batching {
    /// The most tiles that the cache holds.
    pub largest: usize,
    /// The most that one piece may multiply with all panels.
    pub largest_private: usize,
    pub panels: usize,
}

impl<'a, T> WinogradTiling<'a, T> {
    pub fn new(geometry: &'a Geometry<T>, batching: &Batching, threads: usize) -> Self {
        let Batching {
            largest,
            largest_private,
            panels,
        } = *batching;
        let [z_axis, y_axis, x_axis] = geometry.axes;
        let down = y_axis.output.div_ceil(OUT);
        let across = x_axis.output.div_ceil(OUT);
        let tiles = geometry.batch * z_axis.output * down * across;

        // Give each batch to one thread, if there are enough batches of a good size.
        let fewest_private = tiles.div_ceil(largest.min(largest_private).max(1));
        let private_batches = row_blocks(tiles, fewest_private, 1, TILES_PER_TRANSFORM, threads);
        let fills_threads =
            private_batches >= threads && tiles >= SHORTEST_PRIVATE * private_batches;
        let is_private = fills_threads && 2 * largest_private >= largest;
        let (batches, slots) = if is_private {
            (private_batches, threads)
        } else {
            let batches = row_blocks(
                tiles,
                tiles.div_ceil(largest),
                panels,
                TILES_PER_TRANSFORM,
                threads,
            );
            // Enough batches at once that their panels go evenly among the threads.
            let even = (1..=threads)
                .find(|slots| (slots * panels).is_multiple_of(threads))
                .unwrap_or(threads);
            (batches, even.min(batches).max(1))
        };
        Self {
            geometry,
            down,
            across,
            tiles,
            panels,
            batches,
            is_private,
            slots,
        }
    }

    /// The most tiles in a batch.
    pub fn largest_batch(&self) -> usize {
        self.tiles.div_ceil(self.batches.max(1))
    }

    /// For the batches in each slot, calls `transform(slot, index in the batch, tile)` for each
    /// tile, and then `multiply(slot, tiles, panel, lane)` for each panel.
    ///
    /// # Safety
    /// The calls run on several threads. Those of `transform` must write only their own tile's part
    /// of the slot, and those of `multiply` only their lane's scratch and their tiles' part of that
    /// panel's output.
    pub unsafe fn run(
        &self,
        call: &Call<'_>,
        transform: &dyn Fn(usize, usize, usize),
        multiply: &dyn Fn(usize, Range<usize>, usize, usize),
    ) -> Result<()> {
        let panels = self.panels;
        if self.is_private {
            return call.for_each(self.batches, |batch, lane| {
                let tiles = share(self.tiles, self.batches, batch);
                for (index, tile) in tiles.clone().enumerate() {
                    transform(lane, index, tile);
                }
                for panel in 0..panels {
                    multiply(lane, tiles.clone(), panel, lane);
                }
            });
        }

        // Otherwise all threads first transform a few batches, and then share their panels.
        let largest_batch = self.largest_batch();
        let cost = POINTS * self.geometry.channels * size_of::<T>().max(2) / 4;
        for first in (0..self.batches).step_by(self.slots) {
            let count = self.slots.min(self.batches - first);
            let tiles = |slot: usize| share(self.tiles, self.batches, first + slot);
            call.for_ranges(count * largest_batch, cost, |items, _| {
                for item in items {
                    let slot = item / largest_batch;
                    let index = item % largest_batch;
                    if let Some(tile) = tiles(slot).nth(index) {
                        transform(slot, index, tile);
                    }
                }
            })?;
            call.for_each(count * panels, |piece, lane| {
                let slot = piece / panels;
                multiply(slot, tiles(slot), piece % panels, lane)
            })?;
        }
        Ok(())
    }

    /// The line of the output in which a tile starts, its row within its image, and its column.
    #[inline(always)]
    fn locate(&self, tile: usize) -> (usize, usize, usize) {
        let strip = tile / self.across;
        let x = tile % self.across * OUT;
        let y = strip % self.down * OUT;
        (strip / self.down * self.geometry.axes[1].output + y, y, x)
    }

    /// The pixels that a tile reads. Those outside the image point to the pixel of padding.
    ///
    /// # Safety
    /// `tile` must be less than `self.tiles`. The image is not read here.
    #[inline(always)]
    pub unsafe fn pixels_of(&self, tile: usize) -> [[*const T; SIDE]; SIDE] {
        let (line, _, x) = self.locate(tile);
        let location = self.geometry.locate(line);
        let mut pixels = [[std::ptr::null(); SIDE]; SIDE];
        for i in 0..SIDE {
            self.geometry.list_pixels(
                self.geometry.image_row(location, 0, i),
                x,
                1,
                SIDE,
                pixels[i].as_mut_ptr(),
            );
        }
        pixels
    }

    /// The first pixel that a tile writes, and the height and width of its part of the output.
    #[inline(always)]
    pub fn outputs_of(&self, tile: usize) -> (usize, usize, usize) {
        let [_, y_axis, x_axis] = &self.geometry.axes;
        let (line, y, x) = self.locate(tile);
        (
            line * x_axis.output + x,
            OUT.min(y_axis.output - y),
            OUT.min(x_axis.output - x),
        )
    }
}
