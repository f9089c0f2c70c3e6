//! Finds where each window's greatest element lies, as unpooling needs it.

use std::hint::select_unpredictable;

use tindra_backend::{Error, Result};

use super::pool::taps_within;
use super::{Geometry, Stencil};
use crate::kernels::{Call, Kernel, Operands};

/// The windows whose best elements so far are kept at once.
const BATCH: usize = 32;

/// `(image [batch, depth, height, width, channels], i64 output [batch, channels, windows])`. The
/// image has any strides, and the output is contiguous.
pub struct ArgMaxPool {
    pub stencil: Stencil,
    /// Whether the first spatial axis counts fastest in an index, rather than the last.
    pub column_major: bool,
}

impl Kernel for ArgMaxPool {
    fn operations(&self, operands: Operands<'_>) -> usize {
        let taps = self.stencil.kernel.iter();
        taps.fold(operands.last().count(), |count, &taps| {
            count.saturating_mul(taps)
        })
    }

    /// # Safety
    /// The image is `f32`. The output has its batch and channels; the windows are checked here.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [image, output] = [0, 1].map(|k| call.operand(k));
        let geometry = Geometry::<f32>::new(&self.stencil, image, std::ptr::null())?;
        let [batch, channels, windows] = output.sizes();
        if geometry.pixels() != batch * windows {
            return Err(Error::invalid(
                "the result has room for another number of windows",
            ));
        }
        let axes = geometry.axes;
        let [depth, height, width] = axes.map(|axis| axis.input);
        let index_steps = if self.column_major {
            [1, depth, depth * height]
        } else {
            [height * width, width, 1]
        };
        // The positions in the image of one window's taps along an axis.
        let positions = |k: usize, window: usize| {
            let axis = axes[k];
            let taps = taps_within(&axis, window, axis.before, axis.before + axis.input);
            taps.map(move |tap| window * axis.stride + tap * axis.dilation - axis.before)
        };

        let line_length = axes[2].output;
        let lines = windows / line_length;
        let cost = 8 + self.operations(call.operands) / output.count();
        call.for_chunks(
            batch * channels * lines,
            line_length,
            cost,
            |line, _, range| {
                let plane = line / lines;
                let [_, z, y] = geometry.locate(line % lines);
                let offset =
                    plane / channels * image.strides[0] + plane % channels * image.strides[4];
                let from = image.start::<f32>().wrapping_add(offset);
                let to = output.start::<i64>().add(line * line_length);
                let pixel_stride = image.strides[3];

                // A batch of windows takes one row of taps after another.
                for first in range.clone().step_by(BATCH) {
                    let windows = first..range.end.min(first + BATCH);
                    let mut best = [(f32::NEG_INFINITY, -1); BATCH];
                    let rows = positions(0, z).flat_map(|i| positions(1, y).map(move |j| (i, j)));
                    for (i, j) in rows {
                        let row = from.wrapping_add(i * image.strides[1] + j * image.strides[2]);
                        let row_index = plane * depth * height * width
                            + i * index_steps[0]
                            + j * index_steps[1];
                        for (x, best) in windows.clone().zip(&mut best) {
                            *best = positions(2, x).fold(*best, |best, k| {
                                let index = (row_index + k * index_steps[2]) as i64;
                                better(best, (*row.add(k * pixel_stride), index))
                            });
                        }
                    }
                    for (x, (_, index)) in windows.zip(best) {
                        *to.add(x) = index;
                    }
                }
            },
        )
    }
}

/// Chooses between two elements with their indices, without a branch. The first NaN beats
/// everything, and an index of -1 stands for no element.
#[inline(always)]
fn better(best: (f32, i64), new: (f32, i64)) -> (f32, i64) {
    let wins = (best.1 < 0) | (new.0 > best.0) | (new.0.is_nan() & !best.0.is_nan());
    let bits = select_unpredictable(wins, new.0.to_bits(), best.0.to_bits());
    (
        f32::from_bits(bits),
        select_unpredictable(wins, new.1, best.1),
    )
}
