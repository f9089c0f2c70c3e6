//! The loops of a depthwise convolution. A *run* of neighbouring windows is summed together, with a
//! row of the kernel in registers, so that each pixel that is loaded serves every window that
//! covers it.

use std::ops::Range;

use tindra_backend::Result;

use crate::kernels::conv::{Geometry, Pixel};
use crate::kernels::cuts::by_owner;
use crate::kernels::epilogue::BoundEpilogue;
use crate::kernels::int8::{BoundInt8Epilogue, Decoder, OutputRows, QuantParams};
use crate::kernels::{Call, Rows};
use crate::simd::{CACHE_LINE, Isa, Vector, dispatch, l2_bytes, prefetch};

/// The windows in a run. The sides of most networks' images are multiples of seven.
pub const WINDOWS: usize = 7;
/// The runs whose pixels are listed at once.
pub const LISTED_RUNS: usize = 8;

/// One call's operands.
///
/// # Safety
/// The image and its pixel of padding are readable for all channels. The weights are
/// [arranged](super::Depthwise::arrange) for `isa`. The output and the epilogue's operands are
/// valid for all channels of the pixels that are computed.
pub struct DepthwiseJob<'a, T> {
    pub isa: Isa,
    pub geometry: &'a Geometry<T>,
    pub weights: *const f32,
    pub quant_params: QuantParams,
    pub output: SumTarget<'a>,
}

/// Where the sums go.
#[derive(Clone, Copy)]
pub enum SumTarget<'a> {
    Floats(BoundEpilogue, Rows),
    /// Each run's sums go to the epilogue through the thread's scratch, from `sums_offset` on.
    Int8 {
        epilogue: &'a BoundInt8Epilogue,
        sums_offset: usize,
        sum_stride: usize,
    },
}

impl<T: Pixel> DepthwiseJob<'_, T> {
    /// The runs of windows in a line. They are numbered through all lines.
    pub fn runs_each(&self) -> usize {
        self.geometry.axes[2].output.div_ceil(WINDOWS)
    }

    /// Computes the whole output, on the threads of `call`.
    ///
    /// # Safety
    /// The job must be as its type states, and each lane's scratch as [`Self::convolve`] requires.
    pub unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let geometry = self.geometry;
        let cost = WINDOWS * geometry.channels * geometry.taps().div_ceil(8);
        // A large image does not stay in L2, and hardware prefetchers do not foresee the order in
        // which it is read.
        let pixels = geometry.batch * geometry.axes[1].input * geometry.axes[2].input;
        let is_large = pixels * geometry.channels * size_of::<T>() > l2_bytes() * 3 / 4;
        let prefetches = is_large && matches!(self.output, SumTarget::Floats(..));
        call.for_ranges(geometry.lines() * self.runs_each(), cost, |runs, lane| {
            self.convolve(runs, call.lane_scratch(lane), prefetches);
        })
    }

    /// Computes some runs, on this thread.
    ///
    /// # Safety
    /// The job must be as its type states. `scratch` must be writable for
    /// [`table_bytes`](super::table_bytes), and for bytes also for [`WINDOWS`] rows of sums at
    /// `sums_offset`.
    pub unsafe fn convolve(&self, runs: Range<usize>, scratch: *mut u8, prefetches: bool) {
        let x_axis = self.geometry.axes[2];
        for (line, runs) in by_owner(runs, self.runs_each()) {
            for first in runs.clone().step_by(LISTED_RUNS) {
                let end = runs.end.min(first + LISTED_RUNS);
                let windows = first * WINDOWS..x_axis.output.min(end * WINDOWS);
                let part = &LinePart {
                    line,
                    windows,
                    scratch,
                    prefetches,
                };
                match (x_axis.kernel, x_axis.stride, x_axis.dilation) {
                    (3, 1, 1) => dispatch!(self.isa, convolve::<T, 3, 1>(self, part)),
                    (3, 2, 1) => dispatch!(self.isa, convolve::<T, 3, 2>(self, part)),
                    (5, 1, 1) => dispatch!(self.isa, convolve::<T, 5, 1>(self, part)),
                    (5, 2, 1) => dispatch!(self.isa, convolve::<T, 5, 2>(self, part)),
                    (7, 1, 1) => dispatch!(self.isa, convolve::<T, 7, 1>(self, part)),
                    _ => dispatch!(self.isa, convolve::<T, 1, 1>(self, part)),
                }
            }
        }
    }

    /// Writes to the scratch a row of pointers for each row of the kernel, to the pixels under the
    /// part's windows. If `taps` is 1, there is a row for each tap instead. Returns the length of a
    /// row.
    #[inline(never)]
    unsafe fn list(&self, part: &LinePart, taps: usize, stride: usize) -> usize {
        let geometry = self.geometry;
        let [z_axis, y_axis, x_axis] = geometry.axes;
        let location = geometry.locate(part.line);
        let span = (part.windows.len().next_multiple_of(WINDOWS) - 1) * stride + taps;
        let (rows_each, step) = if taps == 1 {
            (x_axis.kernel, x_axis.stride)
        } else {
            (1, 1)
        };
        let mut next = part.scratch.cast::<*const T>();
        for z in 0..z_axis.kernel {
            for y in 0..y_axis.kernel {
                let row = geometry.image_row(location, z, y);
                for tap in 0..rows_each {
                    geometry.list_pixels(
                        row,
                        part.windows.start * x_axis.stride + tap * x_axis.dilation,
                        step,
                        span,
                        next,
                    );
                    next = next.add(span);
                }
            }
        }
        span
    }
}

/// The windows of one line whose pixels are listed at once.
struct LinePart {
    line: usize,
    windows: Range<usize>,
    scratch: *mut u8,
    prefetches: bool,
}

/// Computes a part of a line. `TAPS` and `STRIDE` are those of the last axis. With `TAPS` of 1, any
/// geometry is taken one tap at a time.
#[inline(always)]
unsafe fn convolve<V: Vector, T: Pixel, const TAPS: usize, const STRIDE: usize>(
    job: &DepthwiseJob<'_, T>,
    part: &LinePart,
) {
    let channels = job.geometry.channels;
    let kernel_rows = job.geometry.taps() / TAPS;
    let listed = job.list(part, TAPS, STRIDE);
    let decoder = job.quant_params.decoder::<V>();
    let line_start = part.line * job.geometry.axes[2].output;

    for x in part.windows.clone().step_by(WINDOWS) {
        let pixel = line_start + x;
        let count = WINDOWS.min(part.windows.end - x);
        let (mut epilogue, target) = match job.output {
            SumTarget::Floats(epilogue, target) => (epilogue.from(pixel, 0), target.from(pixel, 0)),
            SumTarget::Int8 {
                sums_offset,
                sum_stride,
                ..
            } => (
                BoundEpilogue::NONE,
                Rows {
                    start: part.scratch.add(sums_offset).cast(),
                    stride: sum_stride,
                },
            ),
        };
        let table = part
            .scratch
            .cast::<*const T>()
            .add((x - part.windows.start) * STRIDE);
        let start = epilogue.take_bias();
        let run = WindowRun {
            table,
            listed,
            kernel_rows,
            weights: job.weights,
            decoder,
            start,
            epilogue,
            target,
            count,
        };

        // Three streams are prefetched, each from where the next run begins: the image's rows that
        // this line is the first to read, of which there may be two, and the output.
        let after = |down: usize| {
            let last_pixel =
                *table.add(kernel_rows.saturating_sub(down) * listed + (WINDOWS - 1) * STRIDE);
            last_pixel.wrapping_add(TAPS * channels).cast::<u8>()
        };
        let mut fetch = [after(1), after(STRIDE), target.at(WINDOWS, 0).cast()];

        // Sum a vector of channels at a time.
        let whole = if V::HAS_MASKS {
            channels
        } else {
            channels / V::LANES * V::LANES
        };
        for channel in (0..whole).step_by(V::LANES) {
            if part.prefetches {
                for (stream, pixels) in [
                    (0, WINDOWS * STRIDE),
                    (1, WINDOWS * STRIDE * (STRIDE - 1)),
                    (2, WINDOWS),
                ] {
                    for line in 0..(pixels * V::BYTES).div_ceil(CACHE_LINE) {
                        prefetch(fetch[stream].wrapping_add(line * CACHE_LINE));
                    }
                    fetch[stream] = fetch[stream].wrapping_add(pixels * V::BYTES);
                }
            }
            run.sum::<TAPS, STRIDE>(
                channel,
                if V::HAS_MASKS {
                    channels - channel
                } else {
                    V::LANES
                },
            );
        }
        if !V::HAS_MASKS && whole < channels {
            run.sum::<TAPS, STRIDE>(whole, channels - whole);
        }
        match job.output {
            SumTarget::Floats(..) => epilogue.activate(job.isa, target, count, channels),
            SumTarget::Int8 { epilogue, .. } => {
                epilogue.apply(
                    job.isa,
                    target,
                    &OutputRows::consecutive(pixel..pixel + count),
                    0..channels,
                );
            }
        }
    }
}

/// One run of `count` windows.
struct WindowRun<V, T> {
    table: *const *const T,
    /// The pixels from one row of the table to the next.
    listed: usize,
    kernel_rows: usize,
    weights: *const f32,
    decoder: Decoder<V>,
    /// What each channel's sums start from; null for 0.
    start: *const f32,
    epilogue: BoundEpilogue,
    target: Rows,
    count: usize,
}

impl<V: Vector, T: Pixel> WindowRun<V, T> {
    /// Sums and stores the vector of channels from `channel` on, of which at most `lanes` exist.
    #[inline(always)]
    unsafe fn sum<const TAPS: usize, const STRIDE: usize>(&self, channel: usize, lanes: usize) {
        let span = (WINDOWS - 1) * STRIDE + TAPS;
        let start = if self.start.is_null() {
            V::zero()
        } else {
            V::load_up_to(self.start.add(channel), lanes)
        };
        let mut sums = [[start; 1]; WINDOWS];
        for row in 0..self.kernel_rows {
            let pixels = self.table.add(row * self.listed);
            let mut weights = [V::zero(); TAPS];
            for tap in 0..TAPS {
                weights[tap] = V::load(
                    self.weights
                        .add((channel * self.kernel_rows + row * V::LANES) * TAPS + tap * V::LANES),
                );
            }
            // Unrolled by hand, because the sums stay in registers only if every index is a
            // constant.
            macro_rules! take_pixels {
                ($($x:literal)*) => {$(
                    if $x < span {
                        let from = (*pixels.add($x)).add(channel);
                        let pixel = T::load(from, lanes, self.decoder);
                        for window in 0..WINDOWS {
                            let tap = usize::wrapping_sub($x, window * STRIDE);
                            if tap < TAPS {
                                sums[window][0] = pixel.mul_add(weights[tap], sums[window][0]);
                            }
                        }
                    }
                )*};
            }
            take_pixels!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
            const { assert!((WINDOWS - 1) * STRIDE + TAPS <= 17) };
        }
        self.epilogue
            .apply(&mut sums, (0, channel), (self.count, lanes));
        for window in 0..WINDOWS {
            if window < self.count {
                sums[window][0].store_up_to(self.target.at(window, channel), lanes);
            }
        }
    }
}
