//! A depthwise convolution together with the convolutions before and after it, a band of rows at a
//! time.
//!
//! Mobile networks widen an image about six times, filter each channel, and narrow it again. The
//! wide images are too large for L2, and the arithmetic on them too light to hide that. Here only a
//! band of each exists, in one thread's cache. Small images, which stay there anyway, go through
//! the three kernels in turn.

mod band;

use smallvec::SmallVec;
use tindra_backend::Result;

use super::depthwise::table_bytes;
use super::{Conv, Depthwise, Geometry};
use crate::kernels::gemm::Gemm;
use crate::kernels::{Call, Extent, Kernel, Operands, Scratch};
use crate::simd::{CACHE_LINE, l2_bytes};

/// A GEMM tile of fewer rows than this rounds differently. Threads decide how many pixels a band
/// has, so even one row of the image must have this many.
const MIN_WIDTH: usize = 3;
/// Rows that two threads' bands share are computed twice. So a thread must have this many rows for
/// each one that it shares.
const ROWS_PER_SHARED_ROW: usize = 3;
/// In bytes. Smaller bands spend too long moving the rows that they share.
const SMALLEST_BAND: usize = 256 << 10;

/// Its operands are those of its parts, in any order. The images between the parts are dense, and
/// only their shapes are given: they lie in scratch. At least one of the two convolutions is there.
pub struct FusedDepthwise {
    /// Without groups, and not for Winograd's algorithm.
    pub before: Option<Conv>,
    pub depthwise: Depthwise,
    /// Of one tap, without strides, padding or groups.
    pub after: Option<Conv>,
    /// For each of the three, the numbers of its operands.
    pub operands: [Vec<usize>; 3],
}

/// The numbers of the parts.
const BEFORE: usize = 0;
const DEPTHWISE: usize = 1;
const AFTER: usize = 2;

/// The operands of one part.
#[derive(Default)]
struct PartOperands {
    extents: SmallVec<[Extent; 5]>,
    buffers: SmallVec<[*mut u8; 5]>,
}

/// How a call is cut into bands, and where the parts of a thread's scratch start.
struct Bands {
    /// In each image.
    count: usize,
    input_offset: usize,
    output_offset: usize,
    lane_bytes: usize,
}

impl FusedDepthwise {
    /// The parts that are there, with their numbers.
    fn parts(&self) -> impl Iterator<Item = (usize, &dyn Kernel)> {
        let before = self
            .before
            .as_ref()
            .map(|conv| (BEFORE, conv as &dyn Kernel));
        let after = self.after.as_ref().map(|conv| (AFTER, conv as &dyn Kernel));
        before
            .into_iter()
            .chain([(DEPTHWISE, &self.depthwise as &dyn Kernel)])
            .chain(after)
    }

    /// Picks one part's operands out of `all`. `between` says where the depthwise convolution's
    /// input and output lie, if they are not operands of the whole.
    fn operands_of(&self, part: usize, all: Operands<'_>, between: [*mut u8; 2]) -> PartOperands {
        let mut own = PartOperands::default();
        for (position, &number) in self.operands[part].iter().enumerate() {
            let extent = all.extents[number];
            own.extents.push(Extent {
                buffer: position as u32,
                ..extent
            });
            let buffer = all.buffers.get(extent.buffer as usize);
            own.buffers.push(buffer.copied().unwrap_or_default());
        }

        // Redirect the images that pass from one part to the next.
        let reads_between = part == AFTER || (part == DEPTHWISE && self.before.is_some());
        if reads_between && let Some(input) = own.buffers.first_mut() {
            *input = between[part - 1];
        }
        let writes_between = part == BEFORE || (part == DEPTHWISE && self.after.is_some());
        if writes_between && let Some(output) = own.buffers.last_mut() {
            *output = between[part];
        }
        own
    }

    /// The bytes of the depthwise convolution's input and output, where they lie in scratch.
    fn bytes_between(&self, operands: Operands<'_>) -> [usize; 2] {
        let own = &self.operands[DEPTHWISE];
        let bytes = |number: usize| {
            (operands.get(number).count() * size_of::<f32>()).next_multiple_of(CACHE_LINE)
        };
        [
            self.before.as_ref().map_or(0, |_| bytes(own[0])),
            self.after.as_ref().map_or(0, |_| bytes(own[own.len() - 1])),
        ]
    }

    /// How to cut a call into bands, or `None` if they would not pay.
    fn bands(&self, operands: Operands<'_>, threads: usize) -> Option<Bands> {
        let image = operands.get(self.operands[DEPTHWISE][0]);
        let geometry =
            Geometry::<f32>::new(&self.depthwise.stencil, image, std::ptr::null()).ok()?;
        let [z_axis, y_axis, x_axis] = geometry.axes;

        // Only the images between two parts lie in a band.
        let pixel_bytes = geometry.channels * size_of::<f32>();
        let input_row_bytes = if self.before.is_some() {
            x_axis.input * pixel_bytes
        } else {
            0
        };
        let output_row_bytes = if self.after.is_some() {
            x_axis.output * pixel_bytes
        } else {
            0
        };
        let input_rows =
            |lines: usize| (lines - 1) * y_axis.stride + (y_axis.kernel - 1) * y_axis.dilation + 1;

        // A GEMM with several slabs would sum in another order in bands. That must not happen,
        // since the threads decide whether there are bands.
        let has_one_slab = |conv: &Conv| conv.weights.k_len <= conv.weights.isa.floats.max_k;
        let threads_per_image = threads.div_ceil(geometry.batch.max(1));
        let shared_rows = if self.before.is_some() {
            input_rows(1).saturating_sub(y_axis.stride)
        } else {
            0
        };
        let fills_threads = y_axis.input
            >= threads_per_image * (ROWS_PER_SHARED_ROW * shared_rows).max(y_axis.stride);
        if !fills_threads || !self.before.iter().chain(&self.after).all(has_one_slab) {
            return None;
        }

        // Bands are for flat images that overflow L2, where one line and the weights fit it.
        let is_flat =
            z_axis.input == 1 && z_axis.output == 1 && z_axis.kernel == 1 && z_axis.before == 0;
        let is_large = self.bytes_between(operands).iter().sum::<usize>() > l2_bytes() / 2;
        let fits = self.weight_bytes() + input_rows(1) * input_row_bytes + output_row_bytes
            <= l2_bytes() * 3 / 4;
        if !is_flat
            || !is_large
            || !fits
            || x_axis.input.min(x_axis.output) < MIN_WIDTH
            || y_axis.output == 0
        {
            return None;
        }

        // A band fits a part of L2, and takes no longer than a piece should.
        let room = (l2_bytes() / 3)
            .max(SMALLEST_BAND)
            .saturating_sub(input_rows(1) * input_row_bytes);
        let line_work = self.operations(operands) / 2 / geometry.lines();
        let conv = self.before.as_ref().or(self.after.as_ref())?;
        let piece_macs = conv.weights.isa.floats.piece_macs;
        let fitting_lines = 1 + room / (y_axis.stride * input_row_bytes + output_row_bytes);
        let most_lines = fitting_lines.min(piece_macs / line_work.max(1)).max(1);
        let count = y_axis
            .output
            .div_ceil(most_lines)
            .next_multiple_of(threads_per_image)
            .min(y_axis.output);
        let lines = y_axis.output.div_ceil(count);

        // Lay out a thread's scratch: `HeldRows`, a table of pointers, and the two bands.
        let gemm_table = |conv: &Conv| {
            Gemm::resident(&conv.weights, usize::MAX, conv.stencil.taps()).lane_bytes()
        };
        let tables = self.before.iter().chain(&self.after).map(gemm_table);
        let input_offset =
            CACHE_LINE + tables.fold(table_bytes(&self.depthwise.stencil), usize::max);
        let output_offset =
            input_offset + (input_rows(lines) * input_row_bytes).next_multiple_of(CACHE_LINE);
        Some(Bands {
            count,
            input_offset,
            output_offset,
            lane_bytes: output_offset + lines * output_row_bytes,
        })
    }

    /// Runs the parts one after another, with whole images between them in the shared scratch.
    unsafe fn run_in_turn(&self, call: &Call<'_>) -> Result<()> {
        let [input_bytes, output_bytes] = self.bytes_between(call.operands);
        let between = [
            call.shared_scratch::<u8>(),
            call.shared_scratch::<u8>().add(input_bytes),
        ];
        let taken = input_bytes + output_bytes;
        let scratch = Scratch {
            shared: call.scratch.shared - taken,
            ..call.scratch
        };
        for (part, kernel) in self.parts() {
            let own = self.operands_of(part, call.operands, between);
            let operands = own.within(call.operands);
            if operands.last().count() > 0 {
                kernel.run(&Call {
                    operands,
                    scratch,
                    scratch_start: call.scratch_start.add(taken),
                    ..*call
                })?;
            }
        }
        Ok(())
    }
}

impl PartOperands {
    fn within<'a>(&'a self, all: Operands<'a>) -> Operands<'a> {
        Operands {
            extents: &self.extents,
            numbers: all.numbers,
            buffers: &self.buffers,
        }
    }
}

impl Kernel for FusedDepthwise {
    fn scratch(&self, operands: Operands<'_>, threads: usize) -> Scratch {
        if let Some(bands) = self.bands(operands, threads) {
            return Scratch {
                shared: 0,
                per_lane: bands.lane_bytes,
            };
        }
        let mut most = Scratch::default();
        for (part, kernel) in self.parts() {
            let own = self.operands_of(part, operands, [std::ptr::null_mut(); 2]);
            let needed = kernel.scratch(own.within(operands), threads);
            most = Scratch {
                shared: most.shared.max(needed.shared),
                per_lane: most.per_lane.max(needed.per_lane),
            };
        }
        Scratch {
            shared: most.shared + self.bytes_between(operands).iter().sum::<usize>(),
            ..most
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        let own = |part: usize| self.operands_of(part, operands, [std::ptr::null_mut(); 2]);
        self.parts()
            .map(|(part, kernel)| kernel.operations(own(part).within(operands)))
            .sum()
    }

    fn weight_bytes(&self) -> usize {
        self.parts().map(|(_, kernel)| kernel.weight_bytes()).sum()
    }

    /// # Safety
    /// Each part's operands are as its own kernel requires, except that the images between parts
    /// have only shapes, and offsets of 0. The output must not overlap the first part's image.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        match self.bands(call.operands, call.threads) {
            Some(bands) => self.run_in_bands(call, &bands),
            None => self.run_in_turn(call),
        }
    }
}
