//! A depthwise convolution together with the convolutions before and after it, a band of rows at a
//! time.
//!
//! Mobile networks widen an image about six times, filter each channel, and narrow it again. The
//! wide images are too large for L2, and the arithmetic on them too light to hide that. Here only a
//! band of each exists, in one thread's cache. Small images, which stay there anyway, go through
//! the three kernels in turn.

use std::ops::Range;

use smallvec::SmallVec;
use tindra_backend::Result;

use super::depthwise::table_bytes;
use super::{Conv, Depthwise, Geometry};
use crate::kernels::cuts::share;
use crate::kernels::epilogue::BoundEpilogue;
use crate::kernels::gemm::{BoundGemm, Gemm, RowSource};
use crate::kernels::{Call, Extent, Kernel, Operands, Rows, Scratch};
use crate::simd::{CACHE_LINE, l2_bytes};

/// A tile of fewer rows rounds differently, and threads decide how many a band has.
const MIN_WIDTH: usize = 3;
/// The rows that two threads' bands share are computed twice, so a thread needs this many for each
/// of those.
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

/// The start of a thread's scratch: which rows of which image its band holds, for the next band to
/// keep.
struct HeldRows {
    image: usize,
    rows: Range<usize>,
}

impl FusedDepthwise {
    fn parts(&self) -> impl Iterator<Item = (usize, &dyn Kernel)> {
        let before = self.before.as_ref().map(|conv| (0, conv as &dyn Kernel));
        let after = self.after.as_ref().map(|conv| (2, conv as &dyn Kernel));
        before
            .into_iter()
            .chain([(1, &self.depthwise as &dyn Kernel)])
            .chain(after)
    }

    /// `between` says where the depthwise convolution's input and output lie, if they are not
    /// operands of the whole.
    fn operands_of(&self, part: usize, all: Operands<'_>, between: [*mut u8; 2]) -> PartOperands {
        let mut own = PartOperands::default();
        for (position, &number) in self.operands[part].iter().enumerate() {
            let extent = all.extents[number];
            own.extents.push(Extent {
                buffer: position as u32,
                ..extent
            });
            own.buffers.push(
                all.buffers
                    .get(extent.buffer as usize)
                    .copied()
                    .unwrap_or_default(),
            );
        }
        if part > 0 && (part == 2 || self.before.is_some()) && !own.buffers.is_empty() {
            own.buffers[0] = between[part - 1];
        }
        if let Some(output) = own
            .buffers
            .last_mut()
            .filter(|_| part == 0 || (part == 1 && self.after.is_some()))
        {
            *output = between[part];
        }
        own
    }

    /// The bytes of the depthwise convolution's input and output, where they lie in scratch.
    fn bytes_between(&self, operands: Operands<'_>) -> [usize; 2] {
        let own = &self.operands[1];
        let bytes = |number: usize| {
            (operands.get(number).count() * size_of::<f32>()).next_multiple_of(CACHE_LINE)
        };
        [
            self.before.as_ref().map_or(0, |_| bytes(own[0])),
            self.after.as_ref().map_or(0, |_| bytes(own[own.len() - 1])),
        ]
    }

    /// `None` if bands would not pay.
    fn bands(&self, operands: Operands<'_>, threads: usize) -> Option<Bands> {
        let image = operands.get(self.operands[1][0]);
        let geometry =
            Geometry::<f32>::new(&self.depthwise.stencil, image, std::ptr::null()).ok()?;
        let [z_axis, y_axis, x_axis] = geometry.axes;
        let pixel_bytes = geometry.channels * size_of::<f32>();
        let input_row = if self.before.is_some() {
            x_axis.input * pixel_bytes
        } else {
            0
        };
        let output_row = if self.after.is_some() {
            x_axis.output * pixel_bytes
        } else {
            0
        };
        let input_rows =
            |lines: usize| (lines - 1) * y_axis.stride + (y_axis.kernel - 1) * y_axis.dilation + 1;

        // A deeper product would sum in another order in bands, and the threads decide whether
        // there are any.
        let is_shallow = |conv: &Conv| conv.weights.k_len <= conv.weights.isa.floats.max_k;
        let threads_each = threads.div_ceil(geometry.batch.max(1));
        let shared_rows = if self.before.is_some() {
            input_rows(1).saturating_sub(y_axis.stride)
        } else {
            0
        };
        let fills_threads =
            y_axis.input >= threads_each * (ROWS_PER_SHARED_ROW * shared_rows).max(y_axis.stride);
        if !fills_threads || !self.before.iter().chain(&self.after).all(is_shallow) {
            return None;
        }

        let is_flat =
            z_axis.input == 1 && z_axis.output == 1 && z_axis.kernel == 1 && z_axis.before == 0;
        let is_large = self.bytes_between(operands).iter().sum::<usize>() > l2_bytes() / 2;
        let fits =
            self.weight_bytes() + input_rows(1) * input_row + output_row <= l2_bytes() * 3 / 4;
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
            .saturating_sub(input_rows(1) * input_row);
        let line_work = self.operations(operands) / 2 / geometry.lines();
        let piece = self
            .before
            .as_ref()
            .or(self.after.as_ref())?
            .weights
            .isa
            .floats
            .piece_macs;
        let most_lines = (1 + room / (y_axis.stride * input_row + output_row))
            .min(piece / line_work.max(1))
            .max(1);
        let count = y_axis
            .output
            .div_ceil(most_lines)
            .next_multiple_of(threads_each)
            .min(y_axis.output);
        let lines = y_axis.output.div_ceil(count);

        let gemm_table = |conv: &Conv| {
            Gemm::resident(&conv.weights, usize::MAX, conv.stencil.taps()).lane_bytes()
        };
        let tables = self.before.iter().chain(&self.after).map(gemm_table);
        let input_offset =
            CACHE_LINE + tables.fold(table_bytes(&self.depthwise.stencil), usize::max);
        let output_offset =
            input_offset + (input_rows(lines) * input_row).next_multiple_of(CACHE_LINE);
        Some(Bands {
            count,
            input_offset,
            output_offset,
            lane_bytes: output_offset + lines * output_row,
        })
    }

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

    unsafe fn run_in_bands(&self, call: &Call<'_>, bands: &Bands) -> Result<()> {
        let owned =
            [0, 1, 2].map(|part| self.operands_of(part, call.operands, [std::ptr::null_mut(); 2]));
        let [before, own, after] = owned.each_ref().map(|own| own.within(call.operands));
        let source = |conv: &Conv| Geometry::for_output(&conv.stencil, before, conv.zeros.start());
        let job = BandJob {
            fused: self,
            call,
            bands,
            source: self.before.as_ref().map(source).transpose()?,
            geometry: Geometry::for_output(
                &self.depthwise.stencil,
                own,
                self.depthwise.zeros.start(),
            )?,
            epilogues: [
                self.before
                    .as_ref()
                    .map_or(BoundEpilogue::NONE, |conv| conv.epilogue.bind(before)),
                self.depthwise.epilogue.bind(own),
                self.after
                    .as_ref()
                    .map_or(BoundEpilogue::NONE, |conv| conv.epilogue.bind(after)),
            ],
            target: if self.after.is_some() {
                after.last().rows()
            } else {
                own.last().rows()
            },
        };
        for lane in 0..call.threads {
            call.lane_scratch::<HeldRows>(lane).write(HeldRows {
                image: 0,
                rows: 0..0,
            });
        }
        call.for_each(job.geometry.batch * bands.count, |piece, lane| {
            let lines = share(
                job.geometry.axes[1].output,
                bands.count,
                piece % bands.count,
            );
            job.run_band(piece / bands.count, lines, call.lane_scratch(lane));
        })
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

    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        match self.bands(call.operands, call.threads) {
            Some(bands) => self.run_in_bands(call, &bands),
            None => self.run_in_turn(call),
        }
    }
}

struct BandJob<'a> {
    fused: &'a FusedDepthwise,
    call: &'a Call<'a>,
    bands: &'a Bands,
    /// Of the convolution before.
    source: Option<Geometry>,
    /// Of the depthwise one.
    geometry: Geometry,
    epilogues: [BoundEpilogue; 3],
    target: Rows,
}

impl BandJob<'_> {
    unsafe fn run_band(&self, image: usize, lines: Range<usize>, scratch: *mut u8) {
        let [_, y_axis, x_axis] = self.geometry.axes;
        let table = scratch.add(CACHE_LINE);
        let mut geometry = Geometry { ..self.geometry };
        if let (Some(conv), Some(source)) = (&self.fused.before, &self.source) {
            geometry.image = self.fill_input(conv, source, image, &lines, scratch);
        }

        let lines = image * y_axis.output + lines.start..image * y_axis.output + lines.end;
        let pixels = lines.start * x_axis.output..lines.end * x_axis.output;
        let filtered = match self.fused.after {
            Some(_) => self.band_at(scratch.add(self.bands.output_offset), pixels.start),
            None => self.target,
        };
        self.fused.depthwise.run_lines(
            self.call.isa,
            &geometry,
            lines,
            (self.epilogues[1], filtered),
            table,
        );
        if let Some(conv) = &self.fused.after {
            multiply(
                conv,
                &filtered,
                pixels,
                (self.epilogues[2], self.target),
                table,
            );
        }
    }

    /// Where a whole image would lie, if the band at `start` begins with this pixel of it.
    fn band_at(&self, start: *mut u8, first_pixel: usize) -> Rows {
        let stride = self.geometry.channels;
        Rows {
            start: start.cast::<f32>().wrapping_sub(first_pixel * stride),
            stride,
        }
    }

    /// Computes the rows that these lines read, but for those that the thread's last band left.
    unsafe fn fill_input(
        &self,
        conv: &Conv,
        source: &Geometry,
        image: usize,
        lines: &Range<usize>,
        scratch: *mut u8,
    ) -> *const f32 {
        let [_, y_axis, x_axis] = self.geometry.axes;
        let inside = |padded_row: usize| padded_row.saturating_sub(y_axis.before).min(y_axis.input);
        let last_read = (lines.end - 1) * y_axis.stride + (y_axis.kernel - 1) * y_axis.dilation;
        let rows = inside(lines.start * y_axis.stride)..inside(last_read + 1);
        let first_pixel = |row: usize| (image * y_axis.input + row) * x_axis.input;
        let start = scratch.add(self.bands.input_offset);

        let held = scratch.cast::<HeldRows>().replace(HeldRows {
            image,
            rows: rows.clone(),
        });
        let mut computed = rows.clone();
        if held.image == image && held.rows.contains(&rows.start) {
            let row_bytes = x_axis.input * self.geometry.channels * size_of::<f32>();
            computed.start = held.rows.end.min(rows.end);
            start.copy_from(
                start.add((rows.start - held.rows.start) * row_bytes),
                (computed.start - rows.start) * row_bytes,
            );
        }
        let band = self.band_at(start, first_pixel(rows.start));
        let pixels = first_pixel(computed.start)..first_pixel(computed.end);
        multiply(
            conv,
            source,
            pixels,
            (self.epilogues[0], band),
            scratch.add(CACHE_LINE),
        );
        band.start
    }
}

unsafe fn multiply(
    conv: &Conv,
    source: &dyn RowSource,
    pixels: Range<usize>,
    (epilogue, target): (BoundEpilogue, Rows),
    table: *mut u8,
) {
    let gemm = Gemm::resident(&conv.weights, usize::MAX, conv.stencil.taps());
    BoundGemm {
        gemm,
        epilogue,
        target,
    }
    .run_rows(source, pixels, table);
}
