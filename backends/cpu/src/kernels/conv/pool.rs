//! Maximum and average pools.

use std::marker::PhantomData;
use std::ops::Range;

use tindra_backend::Result;
use tindra_ir::op::{AxisWindow, PoolOp};

use super::geometry::tap_index;
use super::{Geometry, Pixel, Stencil};
use crate::kernels::int8::QuantParams;
use crate::kernels::{Call, Kernel, Operands, Rows, Scratch};
use crate::simd::{MAX_LANES, Vector, dispatch};

/// A pool has no epilogue, and never reads its padding.
pub struct Pool {
    pub op: PoolOp,
    pub stencil: Stencil,
    /// Of the image, if it is bytes. The greatest of them are bytes too, and their averages floats.
    pub quant_params: Option<QuantParams>,
}

impl Pool {
    pub fn supports(op: PoolOp) -> bool {
        matches!(
            op,
            PoolOp::Max | PoolOp::Average | PoolOp::AverageWithPadding
        )
    }
}

impl Kernel for Pool {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        // The scratch holds a pointer for each tap of a window that is inside the image.
        let inside = self
            .stencil
            .kernel
            .iter()
            .zip(&operands.get(0).shape[1..])
            .map(|(&taps, &size)| taps.min(size));
        Scratch {
            shared: 0,
            per_lane: inside.product::<usize>() * size_of::<*const f32>(),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        self.stencil
            .kernel
            .iter()
            .fold(operands.last().count(), |count, &taps| {
                count.saturating_mul(taps)
            })
    }

    /// # Safety
    /// The image has contiguous channels, of bytes if there are `quant_params` and otherwise of
    /// `f32`. The output has as many channels, of the type that `quant_params` describes, and does
    /// not overlap it. Its rows are checked here.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        match (self.op, self.quant_params) {
            (PoolOp::Max, None) => self.run_as::<MaxOfFloats>(call),
            (PoolOp::Max, Some(_)) => self.run_as::<MaxOfBytes>(call),
            (_, None) => self.run_as::<Average<f32>>(call),
            (_, Some(_)) => self.run_as::<Average<u8>>(call),
        }
    }
}

impl Pool {
    unsafe fn run_as<C: Combination>(&self, call: &Call<'_>) -> Result<()> {
        let geometry = &Geometry::for_output(&self.stencil, call.operands, std::ptr::null())?;
        let target = call.operands.last().rows();
        let cost = self.operations(call.operands) / geometry.pixels() / 4 + MAX_LANES;
        call.for_ranges(geometry.pixels(), cost, |pixels, lane| {
            let table = call.lane_scratch(lane);
            dispatch!(call.isa, pool::<C>(self, geometry, pixels, table, target));
        })
    }
}

/// The taps of a window from the first that is not before `start` to the last before `end`, in
/// padded coordinates.
#[inline(always)]
pub(super) fn taps_within(
    axis: &AxisWindow,
    window: usize,
    start: usize,
    end: usize,
) -> Range<usize> {
    let reaching = |limit: usize| {
        let distance = limit.saturating_sub(window * axis.stride);
        (if axis.dilation == 1 {
            distance
        } else {
            distance.div_ceil(axis.dilation)
        })
        .min(axis.kernel)
    };
    reaching(start)..reaching(end)
}

/// Computes some `pixels` of the output. `table` is room for the pointers of one window.
#[inline(always)]
unsafe fn pool<V: Vector, C: Combination>(
    kernel: &Pool,
    geometry: &Geometry<C::Input>,
    pixels: Range<usize>,
    table: *mut *const C::Input,
    target: Rows<C::Output>,
) {
    let op = kernel.op;
    let quant_params = kernel.quant_params.unwrap_or(QuantParams::UNSIGNED);
    let axes = &geometry.axes;
    let channels = geometry.channels;
    let mut line = pixels.start / axes[2].output;
    let mut x = pixels.start % axes[2].output;
    let mut location = geometry.locate(line);
    for pixel in pixels {
        let windows = [location[1], location[2], x];

        // List the pixels of the window that are inside the image.
        let inside = |k: usize| {
            taps_within(
                &axes[k],
                windows[k],
                axes[k].before,
                axes[k].before + axes[k].input,
            )
        };
        let mut count = 0;
        for tap_z in inside(0) {
            for row in inside(1).filter_map(|tap_y| geometry.image_row(location, tap_z, tap_y)) {
                for index in inside(2).filter_map(|tap_x| tap_index(&axes[2], x, tap_x)) {
                    *table.add(count) = row.add(index * geometry.strides[3]);
                    count += 1;
                }
            }
        }

        // Combine them. An average may count the padding too.
        let padded = |k: usize| {
            taps_within(
                &axes[k],
                windows[k],
                0,
                axes[k].before + axes[k].input + axes[k].after,
            )
            .len() as f32
        };
        let divisor = if op == PoolOp::AverageWithPadding {
            padded(0) * padded(1) * padded(2)
        } else {
            count as f32
        };
        C::combine::<V>(
            std::slice::from_raw_parts(table, count),
            channels,
            quant_params,
            divisor,
            target.at(pixel, 0),
        );
        x += 1;
        if x == axes[2].output {
            line += 1;
            x = 0;
            location = geometry.locate(line);
        }
    }
}

/// Makes one pixel of those in a window.
trait Combination {
    type Input;
    type Output;

    /// # Safety
    /// Each of `taps` must be readable, and `to` writable, for `channels` elements.
    unsafe fn combine<V: Vector>(
        taps: &[*const Self::Input],
        channels: usize,
        quant_params: QuantParams,
        divisor: f32,
        to: *mut Self::Output,
    );
}

struct MaxOfFloats;
struct MaxOfBytes;
struct Average<T>(PhantomData<T>);

impl Combination for MaxOfFloats {
    type Input = f32;
    type Output = f32;

    #[inline(always)]
    unsafe fn combine<V: Vector>(
        taps: &[*const f32],
        channels: usize,
        quant_params: QuantParams,
        _: f32,
        to: *mut f32,
    ) {
        combine_floats::<V, f32, true>(taps, channels, quant_params, 1.0, to);
    }
}

impl<T: Pixel> Combination for Average<T> {
    type Input = T;
    type Output = f32;

    #[inline(always)]
    unsafe fn combine<V: Vector>(
        taps: &[*const T],
        channels: usize,
        quant_params: QuantParams,
        divisor: f32,
        to: *mut f32,
    ) {
        combine_floats::<V, T, false>(
            taps,
            channels,
            quant_params,
            divisor / quant_params.scale,
            to,
        );
    }
}

impl Combination for MaxOfBytes {
    type Input = u8;
    type Output = u8;

    #[inline(always)]
    unsafe fn combine<V: Vector>(
        taps: &[*const u8],
        channels: usize,
        quant_params: QuantParams,
        _: f32,
        to: *mut u8,
    ) {
        let flip = V::splat_byte(quant_params.flip);
        for channel in (0..channels).step_by(V::BYTES) {
            let remaining = channels - channel;
            let mut greatest = V::zero();
            for tap in taps {
                greatest =
                    greatest.maximum_u8(V::load_bytes_up_to(tap.add(channel), remaining).xor(flip));
            }
            greatest
                .xor(flip)
                .store_bytes_up_to(to.add(channel), remaining);
        }
    }
}

#[inline(always)]
unsafe fn combine_floats<V: Vector, T: Pixel, const IS_MAX: bool>(
    taps: &[*const T],
    channels: usize,
    quant_params: QuantParams,
    divisor: f32,
    to: *mut f32,
) {
    const STRIP: usize = 4;
    let decoder = quant_params.decoder::<V>();
    let mut channel = 0;
    macro_rules! strip {
        ($wide:expr, $lanes:expr) => {{
            let mut results = [V::splat(if IS_MAX { f32::NEG_INFINITY } else { 0.0 }); $wide];
            for tap in taps {
                for j in 0..$wide {
                    let x = T::load(tap.add(channel + j * V::LANES), $lanes, decoder);
                    results[j] = if IS_MAX {
                        results[j].maximum(x)
                    } else {
                        results[j] + x
                    };
                }
            }
            for j in 0..$wide {
                let result = if IS_MAX {
                    results[j]
                } else {
                    results[j] / V::splat(divisor)
                };
                result.store_up_to(to.add(channel + j * V::LANES), $lanes);
            }
            channel += $wide * V::LANES;
        }};
    }
    while channel + STRIP * V::LANES <= channels {
        strip!(STRIP, V::LANES);
    }
    while channel < channels {
        strip!(1, channels - channel);
    }
}
