//! Convolution of each channel with its own kernel, for floats and for bytes. The loops are in
//! [`job`].

mod job;

use std::ops::Range;

use job::{DepthwiseJob, LISTED_RUNS, SumTarget, WINDOWS};
use tindra_backend::Result;

use super::{Geometry, Stencil};
use crate::kernels::epilogue::{BoundEpilogue, Epilogue};
use crate::kernels::int8::{Int8Epilogue, QuantParams, STRIP};
use crate::kernels::{Call, Kernel, Operands, Rows, Scratch};
use crate::memory::StoreBlock;
use crate::simd::{CACHE_LINE, Isa, MAX_LANES};

/// A depthwise convolution of floats, with one filter for each channel.
#[derive(Clone)]
pub struct Depthwise {
    pub stencil: Stencil,
    /// See [`Self::arrange`].
    pub weights: StoreBlock,
    /// A pixel of zeros, which taps in the padding point to.
    pub zeros: StoreBlock,
    pub epilogue: Epilogue,
}

/// Takes the operands of an [`Int8Conv`](crate::kernels::int8::Int8Conv). Its integers are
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
            for (tap, &weight) in kernel.iter().enumerate() {
                if !weight.is_subnormal() {
                    arranged[first + tap * lanes] = weight;
                }
            }
        }
        arranged
    }

    /// Computes whole lines from an image that is in the cache, on this thread.
    ///
    /// # Safety
    /// The image must be readable wherever these lines' windows meet it. The target and the
    /// epilogue's operands must be valid for these lines' pixels, which count from the start of the
    /// whole output. `table` must be writable for [`table_bytes`].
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

/// The scratch that a thread needs for pointers to pixels.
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

    /// # Safety
    /// The image is `f32` with contiguous channels. The weights, `zeros` and the output have as
    /// many channels; the output's rows are checked here. The output may lie exactly over the
    /// residual, but must not overlap the image.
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

    /// # Safety
    /// The image is bytes with contiguous channels, and its zero point one byte. The weights and
    /// the output have as many channels; the output's rows are checked here. The output and the
    /// residual are as [`Int8Epilogue`] states.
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
