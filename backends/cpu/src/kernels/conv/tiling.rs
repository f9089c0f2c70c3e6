//! Covers the output of a 3×3 convolution with the tiles of Winograd's F(4x4, 3x3), and shares them among threads.

use std::ops::Range;

use tindra_backend::Result;

use super::Geometry;
use crate::kernels::{Call, share};

/// The sides of a tile's input and output.
pub const SIDE: usize = 6;
pub const OUT: usize = 4;
pub const POINTS: usize = SIDE * SIDE;

pub struct Tiling<'a, T> {
    pub geometry: &'a Geometry<T>,
    down: usize,
    across: usize,
    pub tiles: usize,
    /// The tiles of a batch share one transform of the weights.
    pub batches: usize,
    /// The batches whose inputs are transformed together, so that there are pieces for all threads.
    pub batches_at_once: usize,
}

impl<'a, T> Tiling<'a, T> {
    pub fn new(geometry: &'a Geometry<T>, largest_batch: usize, panels: usize, threads: usize) -> Self {
        let [deep, tall, wide] = geometry.axes;
        let (down, across) = (tall.output.div_ceil(OUT), wide.output.div_ceil(OUT));
        let tiles = geometry.batch * deep.output * down * across;
        let batches = tiles.div_ceil(largest_batch);
        let batches_at_once = (2 * threads).div_ceil(panels).min(threads).min(batches);
        Self { geometry, down, across, tiles, batches, batches_at_once }
    }

    /// The most tiles in a batch.
    pub fn tallest(&self) -> usize {
        self.tiles.div_ceil(self.batches.max(1))
    }

    /// For the batches in each slot, calls `transform(slot, index in the batch, tile)` for each tile, and then
    /// `multiply(slot, tiles, panel, lane)` for each panel.
    #[inline]
    pub unsafe fn run(
        &self,
        call: &Call<'_>,
        panels: usize,
        transform: impl Fn(usize, usize, usize),
        multiply: impl Fn(usize, Range<usize>, usize, usize),
    ) -> Result<()> {
        let (tallest, cost) = (self.tallest(), POINTS * self.geometry.channels * size_of::<T>().max(2) / 4);
        for first in (0..self.batches).step_by(self.batches_at_once) {
            let count = self.batches_at_once.min(self.batches - first);
            let tiles = |slot: usize| share(self.tiles, self.batches, first + slot);
            call.for_ranges(count * tallest, cost, |items, _| {
                for (slot, index) in items.map(|item| (item / tallest, item % tallest)) {
                    tiles(slot).nth(index).into_iter().for_each(|tile| transform(slot, index, tile));
                }
            })?;
            call.for_each(count * panels, |piece, lane| {
                multiply(piece / panels, tiles(piece / panels), piece % panels, lane)
            })?;
        }
        Ok(())
    }

    /// The line of the output in which a tile starts, its row within its image, and its column.
    #[inline(always)]
    fn locate(&self, tile: usize) -> (usize, usize, usize) {
        let (strip, x) = (tile / self.across, tile % self.across * OUT);
        let y = strip % self.down * OUT;
        (strip / self.down * self.geometry.axes[1].output + y, y, x)
    }

    /// The pixels that a tile reads.
    #[inline(always)]
    pub unsafe fn pixels_of(&self, tile: usize) -> [[*const T; SIDE]; SIDE] {
        let (line, _, x) = self.locate(tile);
        let (place, mut pixels) = (self.geometry.locate(line), [[std::ptr::null(); SIDE]; SIDE]);
        for i in 0..SIDE {
            self.geometry.list_pixels(self.geometry.image_row(place, 0, i), x, 1, SIDE, pixels[i].as_mut_ptr());
        }
        pixels
    }

    /// The first pixel that a tile writes, and the height and width of its part of the output.
    #[inline(always)]
    pub fn outputs_of(&self, tile: usize) -> (usize, usize, usize) {
        let ([_, tall, wide], (line, y, x)) = (&self.geometry.axes, self.locate(tile));
        (line * wide.output + x, OUT.min(tall.output - y), OUT.min(wide.output - x))
    }
}
