//! Finds the tiles in which Winograd's algorithm would be visibly wrong.
//!
//! Its rounding error is relative to the largest input of the whole tile, whereas a plain sum's is
//! relative to the largest of one window. That matters if some window is far smaller than the rest
//! of its tile: an exact 0 would become noise, and one huge pixel would spoil its neighbours'
//! outputs.

use super::Winograd;
use crate::kernels::conv::SIDE;
use crate::simd::Vector;

/// How many times larger than any of its windows a tile may be. Its outputs then keep about four
/// digits.
const LARGEST_RATIO: f32 = 64.0;

/// A quick test, from what the input's transform has in its registers anyway. It clears nearly all
/// tiles of a trained network.
#[derive(Clone, Copy)]
pub struct Screen<V> {
    /// The greatest magnitude among the four corner points. Between them they hold each pixel once,
    /// with factors from 1 to 6.25.
    tile: V,
    /// That of each of the four middle pixels, one of which is in every window.
    middle: [V; 4],
}

impl<V: Vector> Screen<V> {
    #[inline(always)]
    pub fn new(zero: V) -> Self {
        Self {
            tile: zero,
            middle: [zero; 4],
        }
    }

    #[inline(always)]
    pub fn add_corner(&mut self, point: V) {
        self.tile = point.abs().at_least(self.tile);
    }

    /// Takes some channels of a pixel in row `i` and column `j`.
    #[inline(always)]
    pub fn add_pixel(&mut self, i: usize, j: usize, pixel: V) {
        if matches!((i, j), (2..=3, 2..=3)) {
            let middle = &mut self.middle[2 * (i - 2) + j - 2];
            *middle = pixel.abs().at_least(*middle);
        }
    }

    /// Whether the tile is surely even. Only `height` by `width` of its windows are used.
    #[inline(always)]
    pub fn clears(&self, height: usize, width: usize) -> bool {
        let least_allowed = self.tile.greatest_lane() / LARGEST_RATIO;
        let mut clears = true;
        for k in 0..4 {
            // Row 2 is in the first three windows, so row 3 matters only to the fourth.
            let matters = (k < 2 || height == 4) && (k % 2 == 0 || width == 4);
            clears &= !matters || self.middle[k].greatest_lane() >= least_allowed;
        }
        clears
    }
}

/// The exact test: whether a window that is used is far smaller than its tile.
///
/// # Safety
/// The tile must exist, and the image and its pixel of zeros be readable.
#[inline(always)]
pub unsafe fn is_uneven<V: Vector>(winograd: &Winograd<'_>, tile: usize) -> bool {
    let channels = winograd.tiling.geometry.channels;
    let pixels = winograd.tiling.pixels_of(tile);
    let mut magnitudes = [[0.0; SIDE]; SIDE];
    for (magnitude, pixel) in magnitudes
        .as_flattened_mut()
        .iter_mut()
        .zip(pixels.as_flattened())
    {
        let mut greatest = V::zero();
        for channel in (0..channels).step_by(V::LANES) {
            greatest = V::load_up_to(pixel.add(channel), channels - channel)
                .abs()
                .at_least(greatest);
        }
        *magnitude = greatest.greatest_lane();
    }
    let (_, height, width) = winograd.tiling.outputs_of(tile);
    has_small_window(&magnitudes, height, width)
}

fn has_small_window(magnitudes: &[[f32; SIDE]; SIDE], height: usize, width: usize) -> bool {
    let greatest = magnitudes
        .as_flattened()
        .iter()
        .copied()
        .fold(0.0, f32::max);
    let is_small = |top: usize, left: usize| {
        let mut window = magnitudes[top..top + 3]
            .iter()
            .flat_map(|row| &row[left..left + 3]);
        window.all(|&magnitude| magnitude < greatest / LARGEST_RATIO)
    };
    (0..height).any(|top| (0..width).any(|left| is_small(top, left)))
}
