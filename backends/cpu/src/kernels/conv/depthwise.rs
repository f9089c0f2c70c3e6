//! Convolution of each channel with its own kernel. Several neighbouring windows are summed
//! together, with a row of the kernel in registers, so that each pixel that is loaded serves every
//! window that covers it.

use std::ops::Range;

use tindra_backend::Result;

use super::{Geometry, Pixel, Stencil};
use crate::kernels::cuts::by_owner;
use crate::kernels::epilogue::{BoundEpilogue, Epilogue};
use crate::kernels::int8::{
    BoundInt8Epilogue, Decoder, Int8Epilogue, OutputRows, QuantParams, STRIP,
};
use crate::kernels::{Call, Kernel, Operands, Rows, Scratch};
use crate::memory::StoreBlock;
use crate::simd::{CACHE_LINE, Isa, MAX_LANES, Vector, dispatch, l2_bytes, prefetch};

/// The windows that are summed together. The sides of most networks' images are multiples of seven.
const WINDOWS: usize = 7;
/// The runs of windows whose pixels are listed at once.
const LISTED_RUNS: usize = 8;

pub struct Depthwise {
    pub stencil: Stencil,
    /// See [`Self::arrange`].
    pub weights: StoreBlock,
    pub zeros: StoreBlock,
    pub epilogue: Epilogue,
}

/// Takes the operands of a [`Int8Conv`](crate::kernels::int8::Int8Conv). Its integers are
/// summed as floats, which is exact up to [`Self::MAX_TAPS`], and needs no more instructions.
pub struct Int8Depthwise {
    pub stencil: Stencil,
    /// What makes the image's bytes unsigned.
    pub flip: u8,
    /// Less their zero points; see [`Depthwise::arrange`].
    pub weights: StoreBlock,
    pub epilogue: Int8Epilogue,
}

impl Int8Depthwise {
    pub const MAX_TAPS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

    /// The floats between the sums of two windows.
    fn sum_stride(operands: Operands<'_>) -> usize {
        operands.get(0).shape[4].next_multiple_of(STRIP) + MAX_LANES
    }
}

impl Depthwise {
    /// Brings `[channels, taps]` weights into the order `[channels / lanes, taps, lanes]`, without
    /// subnormal numbers.
    pub fn arrange(isa: Isa, weights: &[f32], taps: usize) -> Vec<f32> {
        let lanes = isa.lanes();
        let mut arranged = vec![0.0; (weights.len() / taps).next_multiple_of(lanes) * taps];
        for (channel, kernel) in weights.chunks_exact(taps).enumerate() {
            let first = channel / lanes * taps * lanes + channel % lanes;
            for (tap, &weight) in kernel
                .iter()
                .enumerate()
                .filter(|(_, weight)| !weight.is_subnormal())
            {
                arranged[first + tap * lanes] = weight;
            }
        }
        arranged
    }

    /// Computes whole lines from an image that is in the cache, on this thread. `table` is scratch
    /// as for a call.
    pub(super) unsafe fn run_lines(
        &self,
        isa: Isa,
        geometry: &Geometry,
        lines: Range<usize>,
        (epilogue, target): (BoundEpilogue, Rows),
        table: *mut u8,
    ) {
        let weights = self.weights.start();
        let job = DepthwiseJob {
            isa,
            geometry,
            weights,
            quant_params: QuantParams::UNSIGNED,
            output: SumTarget::Floats(epilogue, target),
        };
        job.convolve(
            lines.start * job.runs_each()..lines.end * job.runs_each(),
            table,
            false,
        );
    }
}

pub(super) fn table_bytes(stencil: &Stencil) -> usize {
    (stencil.taps() * LISTED_RUNS * WINDOWS * size_of::<*const f32>()).next_multiple_of(CACHE_LINE)
}

impl Kernel for Depthwise {
    fn scratch(&self, _: Operands<'_>, _: usize) -> Scratch {
        Scratch {
            shared: 0,
            per_lane: table_bytes(&self.stencil),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.last().count() * self.stencil.taps()
    }

    fn weight_bytes(&self) -> usize {
        self.weights.len()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let geometry =
            &Geometry::<f32>::for_output(&self.stencil, call.operands, self.zeros.start())?;
        let output = SumTarget::Floats(
            self.epilogue.bind(call.operands),
            call.operands.last().rows(),
        );
        DepthwiseJob {
            isa: call.isa,
            geometry,
            weights: self.weights.start(),
            quant_params: QuantParams::UNSIGNED,
            output,
        }
        .run(call)
    }
}

impl Kernel for Int8Depthwise {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let sums = WINDOWS * Self::sum_stride(operands) * size_of::<f32>();
        Scratch {
            shared: operands.get(0).shape[4],
            per_lane: table_bytes(&self.stencil) + sums,
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.last().count() * self.stencil.taps()
    }

    fn weight_bytes(&self) -> usize {
        self.weights.len()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let (geometry, quant_params) = &Geometry::of_bytes(&self.stencil, call, self.flip)?;
        let output = SumTarget::Int8 {
            epilogue: &self.epilogue.bind(call.operands, true),
            sums_offset: table_bytes(&self.stencil),
            sum_stride: Self::sum_stride(call.operands),
        };
        DepthwiseJob {
            isa: call.isa,
            geometry,
            weights: self.weights.start(),
            quant_params: *quant_params,
            output,
        }
        .run(call)
    }
}

struct DepthwiseJob<'a, T> {
    isa: Isa,
    geometry: &'a Geometry<T>,
    weights: *const f32,
    quant_params: QuantParams,
    output: SumTarget<'a>,
}

#[derive(Clone, Copy)]
enum SumTarget<'a> {
    Floats(BoundEpilogue, Rows),
    /// Each run's sums go through the thread's scratch.
    Int8 {
        epilogue: &'a BoundInt8Epilogue,
        sums_offset: usize,
        sum_stride: usize,
    },
}

impl<T: Pixel> DepthwiseJob<'_, T> {
    /// The runs of windows in a line. They are numbered through all lines.
    fn runs_each(&self) -> usize {
        self.geometry.axes[2].output.div_ceil(WINDOWS)
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let geometry = self.geometry;
        let cost = WINDOWS * geometry.channels * geometry.taps().div_ceil(8);
        // A large image does not stay in L2, and is read in an order that processors do not
        // foresee.
        let pixels = geometry.batch * geometry.axes[1].input * geometry.axes[2].input;
        let is_large = pixels * geometry.channels * size_of::<T>() > l2_bytes() * 3 / 4;
        let prefetches = is_large && matches!(self.output, SumTarget::Floats(..));
        call.for_ranges(geometry.lines() * self.runs_each(), cost, |runs, lane| {
            self.convolve(runs, call.lane_scratch(lane), prefetches);
        })
    }

    unsafe fn convolve(&self, runs: Range<usize>, scratch: *mut u8, prefetches: bool) {
        let x_axis = self.geometry.axes[2];
        for (line, runs) in by_owner(runs, self.runs_each()) {
            for first in runs.clone().step_by(LISTED_RUNS) {
                let windows = first * WINDOWS
                    ..x_axis
                        .output
                        .min(runs.end.min(first + LISTED_RUNS) * WINDOWS);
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

    /// Lists the pixels under some windows, for each row of the kernel, or with `taps` of 1 for
    /// each tap. Returns how many each has.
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

struct LinePart {
    line: usize,
    windows: Range<usize>,
    scratch: *mut u8,
    prefetches: bool,
}

/// `TAPS` and `STRIDE` are those of the last axis. With `TAPS` of 1, any geometry is taken one tap
/// at a time.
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

        // The image's rows that this line is the first to read, and the output, from where the next
        // run begins.
        let after = |down: usize| {
            let last_pixel =
                *table.add(kernel_rows.saturating_sub(down) * listed + (WINDOWS - 1) * STRIDE);
            last_pixel.wrapping_add(TAPS * channels).cast::<u8>()
        };
        let mut fetch = [after(1), after(STRIDE), target.at(WINDOWS, 0).cast()];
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
