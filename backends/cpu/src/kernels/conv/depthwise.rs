//! Convolution of each channel with its own kernel. Several neighbouring windows are summed together, with a row of
//! the kernel in registers, so that each pixel that is loaded serves every window that covers it.

use std::ops::Range;

use tindra_backend::Result;

use super::{Geometry, Pixel, Stencil};
use crate::kernels::epilogue::{Epilogue, Finish};
use crate::kernels::gemm::PANEL;
use crate::kernels::int8::{ByteEpilogue, Decoder, Ending, Grid};
use crate::kernels::{Call, Kernel, Operands, Rows, Scratch};
use crate::memory::Block;
use crate::simd::{LANES, Vector, dispatch, prefetch};

/// The windows that are summed together. The sides of most networks' images are multiples of seven.
const WINDOWS: usize = 7;

/// A larger image does not stay in the second cache, and is read in an order that processors do not foresee.
const CACHED_BYTES: usize = 384 << 10;

pub struct Depthwise {
    pub stencil: Stencil,
    /// See [`Self::arrange`].
    pub weights: Block,
    pub zeros: Block,
    pub epilogue: Epilogue,
}

/// Takes the operands of a [`ByteProduct`](crate::kernels::int8::ByteProduct). Its integers are summed as floats, which
/// is exact up to [`Self::MOST_TAPS`], and needs no more instructions.
pub struct ByteDepthwise {
    pub stencil: Stencil,
    /// What makes the image's bytes unsigned.
    pub flip: u8,
    /// Less their zero points; see [`Depthwise::arrange`].
    pub weights: Block,
    pub epilogue: ByteEpilogue,
}

impl ByteDepthwise {
    pub const MOST_TAPS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

    /// The floats between the sums of two windows.
    fn sum_stride(operands: Operands<'_>) -> usize {
        (operands.get(0).shape[4].div_ceil(PANEL) | 1) * PANEL
    }
}

impl Depthwise {
    /// Brings `[channels, taps]` weights into the order `[channels / 8, taps, 8]`, without subnormal numbers.
    pub fn arrange(weights: &[f32], taps: usize) -> Vec<f32> {
        let mut arranged = vec![0.0; (weights.len() / taps).next_multiple_of(LANES) * taps];
        for (channel, kernel) in weights.chunks_exact(taps).enumerate() {
            for (tap, &weight) in kernel.iter().enumerate().filter(|(_, weight)| !weight.is_subnormal()) {
                arranged[(channel / LANES * taps + tap) * LANES + channel % LANES] = weight;
            }
        }
        arranged
    }
}

fn table_bytes(stencil: &Stencil) -> usize {
    (stencil.taps() * WINDOWS * size_of::<*const f32>()).next_multiple_of(64)
}

impl Kernel for Depthwise {
    fn scratch(&self, _: Operands<'_>, _: usize) -> Scratch {
        Scratch { shared: 0, per_lane: table_bytes(&self.stencil) }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.last().count() * self.stencil.taps()
    }

    fn weight_bytes(&self) -> usize {
        self.weights.len()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let geometry = &Geometry::<f32>::for_output(&self.stencil, call.operands, self.zeros.start())?;
        let (finish, target) = (self.epilogue.bind(call.operands), call.operands.last().rows());
        Job { call, geometry, weights: self.weights.start(), grid: Grid::UNSIGNED, finish, target, ending: None }.run()
    }
}

impl Kernel for ByteDepthwise {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let sums = WINDOWS * Self::sum_stride(operands) * size_of::<f32>();
        Scratch { shared: operands.get(0).shape[4], per_lane: table_bytes(&self.stencil) + sums }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.last().count() * self.stencil.taps()
    }

    fn weight_bytes(&self) -> usize {
        self.weights.len()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let (geometry, grid) = &Geometry::of_bytes(&self.stencil, call, self.flip)?;
        let sums = call.lane_scratch::<f32>(0).byte_add(table_bytes(&self.stencil));
        let target = Rows { start: sums, stride: Self::sum_stride(call.operands) };
        let ending = Some(&self.epilogue.bind(call.operands, true));
        Job { call, geometry, weights: self.weights.start(), grid: *grid, finish: Finish::NONE, target, ending }.run()
    }
}

struct Job<'a, T> {
    call: &'a Call<'a>,
    geometry: &'a Geometry<T>,
    weights: *const f32,
    grid: Grid,
    finish: Finish,
    /// The output or, if there is an `ending`, the first thread's room for one run's sums.
    target: Rows,
    ending: Option<&'a Ending>,
}

impl<T: Pixel> Job<'_, T> {
    unsafe fn run(&self) -> Result<()> {
        let Self { call, geometry, .. } = *self;
        let (wide, cost) = (geometry.axes[2], WINDOWS * geometry.channels * geometry.taps().div_ceil(8));
        // Runs of windows are numbered through all lines.
        call.for_ranges(geometry.lines() * wide.output.div_ceil(WINDOWS), cost, |runs, lane| {
            match (wide.kernel, wide.stride, wide.dilation) {
                (3, 1, 1) => dispatch!(call.isa, convolve::<T, 3, 1>(self, runs, lane)),
                (3, 2, 1) => dispatch!(call.isa, convolve::<T, 3, 2>(self, runs, lane)),
                (5, 1, 1) => dispatch!(call.isa, convolve::<T, 5, 1>(self, runs, lane)),
                (5, 2, 1) => dispatch!(call.isa, convolve::<T, 5, 2>(self, runs, lane)),
                (7, 1, 1) => dispatch!(call.isa, convolve::<T, 7, 1>(self, runs, lane)),
                _ => dispatch!(call.isa, convolve::<T, 1, 1>(self, runs, lane)),
            }
        })
    }
}

/// `TAPS` and `STRIDE` are those of the last axis. With `TAPS` of 1, any geometry is taken one tap at a time.
#[inline(always)]
unsafe fn convolve<V: Vector, T: Pixel, const TAPS: usize, const STRIDE: usize>(
    job: &Job<'_, T>,
    runs: Range<usize>,
    lane: usize,
) {
    let Job { call, geometry, finish, .. } = *job;
    let ([deep, tall, wide], channels, table) = (geometry.axes, geometry.channels, call.lane_scratch::<*const T>(lane));
    let (decoder, own_sums) =
        (job.grid.decoder::<V>(), job.target.from(0, lane * call.scratch.per_lane / size_of::<f32>()));
    let (span, runs_each, kernel_rows) =
        ((WINDOWS - 1) * STRIDE + TAPS, wide.output.div_ceil(WINDOWS), geometry.taps() / TAPS);
    let (mut line, mut x) = (runs.start / runs_each, runs.start % runs_each * WINDOWS);
    let mut place = geometry.locate(line);
    let is_large =
        job.ending.is_none() && geometry.batch * tall.input * wide.input * channels * size_of::<T>() > CACHED_BYTES;
    for _ in runs {
        let mut next = table;
        for z in 0..deep.kernel {
            for y in 0..tall.kernel {
                let row = geometry.image_row(place, z, y);
                for tap in 0..if TAPS == 1 { wide.kernel } else { 1 } {
                    let step = if TAPS == 1 { wide.stride } else { 1 };
                    geometry.list_pixels(row, x * wide.stride + tap * wide.dilation, step, span, next);
                    next = next.add(span);
                }
            }
        }
        let (pixel, count, whole) = (line * wide.output + x, WINDOWS.min(wide.output - x), channels / LANES * LANES);
        let (finish, target) =
            (finish.from(pixel, 0), if job.ending.is_some() { own_sums } else { job.target.from(pixel, 0) });
        let run = Run { table, kernel_rows, weights: job.weights, decoder, finish, target, count };
        // The image's rows that this line is the first to read, and the output, from where the next run begins.
        let ahead = |down: usize| {
            geometry.image_row(place, deep.kernel - 1, tall.kernel.saturating_sub(down)).unwrap_or(geometry.zeros)
        };
        let skipped = ((x + WINDOWS) * wide.stride + TAPS / 2) * geometry.strides[3];
        let mut fetch =
            [ahead(1).wrapping_add(skipped), ahead(STRIDE).wrapping_add(skipped), target.at(WINDOWS, 0).cast()];
        for channel in (0..whole).step_by(LANES) {
            if is_large {
                for (stream, pixels) in [(0, WINDOWS * STRIDE), (1, WINDOWS * STRIDE * (STRIDE - 1)), (2, WINDOWS)] {
                    (0..pixels.div_ceil(2)).for_each(|line| prefetch(fetch[stream].wrapping_add(line * 2 * LANES)));
                    fetch[stream] = fetch[stream].wrapping_add(pixels * LANES);
                }
            }
            run.sum::<TAPS, STRIDE, true>(channel, LANES);
        }
        if whole < channels {
            run.sum::<TAPS, STRIDE, false>(whole, channels - whole);
        }
        match job.ending {
            Some(ending) => ending.end(call.isa, target, pixel..pixel + count, 0, channels),
            None => finish.activate(call.isa, target, count, channels),
        }
        x += WINDOWS;
        if x >= wide.output {
            (line, x) = (line + 1, 0);
            place = geometry.locate(line);
        }
    }
}

struct Run<V, T> {
    table: *const *const T,
    kernel_rows: usize,
    weights: *const f32,
    decoder: Decoder<V>,
    finish: Finish,
    target: Rows,
    count: usize,
}

impl<V: Vector, T: Pixel> Run<V, T> {
    #[inline(always)]
    unsafe fn sum<const TAPS: usize, const STRIDE: usize, const FULL: bool>(&self, channel: usize, lanes: usize) {
        let span = (WINDOWS - 1) * STRIDE + TAPS;
        let mut sums = [[V::zero(); 1]; WINDOWS];
        for row in 0..self.kernel_rows {
            let (pixels, mut weights) = (self.table.add(row * span), [V::zero(); TAPS]);
            for tap in 0..TAPS {
                weights[tap] =
                    V::load(self.weights.add((channel * self.kernel_rows + row * LANES) * TAPS + tap * LANES));
            }
            // Unrolled by hand, because the sums stay in registers only if every index is a constant.
            macro_rules! take_pixels {
                ($($x:literal)*) => {$(
                    if $x < span {
                        let from = (*pixels.add($x)).add(channel);
                        let pixel = T::load(from, if FULL { LANES } else { lanes }, self.decoder);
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
        self.finish.apply::<V, WINDOWS, 1, FULL>(&mut sums, (0, channel), (self.count, lanes));
        for window in 0..WINDOWS {
            if window < self.count {
                sums[window][0].store_up_to(self.target.at(window, channel), lanes);
            }
        }
    }
}
