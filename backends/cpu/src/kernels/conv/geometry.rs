//! Where each tap of each window lies.

use std::ops::Range;

use tindra_backend::{Error, Result};
use tindra_ir::op::{AxisWindow, Window};

use crate::kernels::gemm::RowSource;
use crate::kernels::int8::QuantParams;
use crate::kernels::{Call, Operand, Operands};

/// A convolution's or pool's kernel size, strides, dilations and padding, over three spatial axes.
#[derive(Clone)]
pub struct Stencil {
    pub kernel: [usize; 3],
    pub window: Window,
}

impl Stencil {
    pub fn taps(&self) -> usize {
        self.kernel.iter().product()
    }
}

/// A stencil on an image of known size. A *window* is the inputs of one output pixel. A *line* is
/// the output pixels that differ only in the last spatial axis.
pub struct Geometry<T = f32> {
    pub batch: usize,
    pub channels: usize,
    pub axes: [AxisWindow; 3],
    pub image: *const T,
    /// Of the batch and of each spatial axis.
    pub strides: [usize; 4],
    /// A pixel that stands for the padding.
    pub zeros: *const T,
}

/// The index in the image of a tap of a window, if it is not in the padding.
#[inline(always)]
pub fn tap_index(axis: &AxisWindow, window: usize, tap: usize) -> Option<usize> {
    // An index in the padding before the image wraps around, and so is too large as well.
    let index = (window * axis.stride + tap * axis.dilation).wrapping_sub(axis.before);
    if index < axis.input {
        Some(index)
    } else {
        None
    }
}

impl<T> Geometry<T> {
    pub fn new(stencil: &Stencil, image: Operand<'_>, zeros: *const T) -> Result<Self> {
        let [batch, depth, height, width, channels] = image.sizes();
        let along =
            |axis: usize, size: usize| stencil.window.along(axis, size, stencil.kernel[axis]);
        let axes = [along(0, depth)?, along(1, height)?, along(2, width)?];
        Ok(Self {
            batch,
            channels,
            axes,
            image: image.start(),
            strides: std::array::from_fn(|k| image.strides[k]),
            zeros,
        })
    }

    /// As [`Self::new`], and checks that the output has a row for each window.
    pub fn for_output(stencil: &Stencil, operands: Operands<'_>, zeros: *const T) -> Result<Self> {
        let geometry = Self::new(stencil, operands.get(0), zeros)?;
        let rows = operands.last().shape[0];
        let pixels = geometry.pixels();
        if pixels != rows {
            return Err(Error::invalid(format!(
                "the image has {pixels} windows, but the result has room for {rows}"
            )));
        }
        Ok(geometry)
    }

    /// The lines of the output, over the whole batch.
    pub fn lines(&self) -> usize {
        self.batch * self.axes[0].output * self.axes[1].output
    }

    /// The pixels of the output, over the whole batch.
    pub fn pixels(&self) -> usize {
        self.lines() * self.axes[2].output
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    /// A line's image in the batch, and its windows along the first two spatial axes.
    #[inline]
    pub fn locate(&self, line: usize) -> [usize; 3] {
        let plane = line / self.axes[1].output;
        let row = line % self.axes[1].output;
        [
            plane / self.axes[0].output,
            plane % self.axes[0].output,
            row,
        ]
    }

    /// The row of the image that a line's windows meet with these taps of the first two axes, if it
    /// is not padding.
    #[inline(always)]
    pub fn image_row(
        &self,
        [image, plane, row]: [usize; 3],
        tap_z: usize,
        tap_y: usize,
    ) -> Option<*const T> {
        let z = tap_index(&self.axes[0], plane, tap_z)?;
        let y = tap_index(&self.axes[1], row, tap_y)?;
        let offset = image * self.strides[0] + z * self.strides[1] + y * self.strides[2];
        Some(self.image.wrapping_add(offset))
    }

    /// Writes `count` pointers to pixels of a row, `step` apart from `first`, which counts from the
    /// padding's start. Pixels in the padding, and all if there is no row, point to `zeros`.
    ///
    /// # Safety
    /// `to` must be writable for `count` pointers. The image is not read here.
    #[inline(always)]
    pub unsafe fn list_pixels(
        &self,
        row: Option<*const T>,
        first: usize,
        step: usize,
        count: usize,
        to: *mut *const T,
    ) {
        let (start, width) = row.map_or((self.zeros, 0), |start| (start, self.axes[2].input));
        let mut x = first.wrapping_sub(self.axes[2].before);
        let mut pixel = start.wrapping_add(x.wrapping_mul(self.strides[3]));
        for i in 0..count {
            *to.add(i) = if x < width { pixel } else { self.zeros };
            x = x.wrapping_add(step);
            pixel = pixel.wrapping_add(step * self.strides[3]);
        }
    }

    /// Writes, for each of `taps` in turn, a pointer for each of the output's `pixels`.
    ///
    /// # Safety
    /// `table` must be writable for `pixels.len() * taps.len()` pointers, and those pixels and taps
    /// must exist. The image is not read here.
    pub unsafe fn list_taps(&self, pixels: Range<usize>, taps: Range<usize>, table: *mut *const T) {
        let [_, y_axis, x_axis] = &self.axes;
        let first_tap = [
            taps.start / (y_axis.kernel * x_axis.kernel),
            taps.start / x_axis.kernel % y_axis.kernel,
            taps.start % x_axis.kernel,
        ];
        let mut line = pixels.start / x_axis.output;
        let mut x = pixels.start % x_axis.output;
        let mut done = 0;

        // Take the pixels a line at a time.
        while done < pixels.len() {
            let location = self.locate(line);
            let count = (x_axis.output - x).min(pixels.len() - done);
            let [mut tap_z, mut tap_y, mut tap_x] = first_tap;
            for slot in 0..taps.len() {
                let row = self.image_row(location, tap_z, tap_y);
                let first = x * x_axis.stride + tap_x * x_axis.dilation;
                self.list_pixels(
                    row,
                    first,
                    x_axis.stride,
                    count,
                    table.add(slot * pixels.len() + done),
                );

                // Count on to the next tap.
                tap_x += 1;
                if tap_x == x_axis.kernel {
                    tap_x = 0;
                    tap_y += 1;
                }
                if tap_y == y_axis.kernel {
                    tap_y = 0;
                    tap_z += 1;
                }
            }
            line += 1;
            x = 0;
            done += count;
        }
    }
}

impl Geometry<u8> {
    /// As [`Self::for_output`], for a kernel whose second operand is the image's zero point. Fills
    /// the start of the shared scratch with a pixel of that, which stands for the padding.
    ///
    /// # Safety
    /// The second operand must be one readable byte, and the shared scratch must have a byte for
    /// each channel.
    pub unsafe fn of_bytes(
        stencil: &Stencil,
        call: &Call<'_>,
        flip: u8,
    ) -> Result<(Self, QuantParams)> {
        let padding = call.shared_scratch::<u8>();
        let zero_byte = *call.operand(1).start::<u8>();
        let geometry = Self::for_output(stencil, call.operands, padding)?;
        padding.write_bytes(zero_byte, geometry.channels);
        let quant_params = QuantParams {
            scale: 1.0,
            zero_point: zero_byte ^ flip,
            flip,
        };
        Ok((geometry, quant_params))
    }
}

impl RowSource for Geometry {
    unsafe fn list(&self, rows: Range<usize>, taps: Range<usize>, table: *mut *const f32) {
        self.list_taps(rows, taps, table);
    }
}
