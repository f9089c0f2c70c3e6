//! Takes one band of an image at a time through all parts of a [`FusedDepthwise`].

use std::ops::Range;

use tindra_backend::Result;

use super::{AFTER, BEFORE, Bands, DEPTHWISE, FusedDepthwise};
use crate::kernels::conv::{Conv, Geometry};
use crate::kernels::cuts::share;
use crate::kernels::epilogue::BoundEpilogue;
use crate::kernels::gemm::{BoundGemm, Gemm, RowSource};
use crate::kernels::{Call, Rows};
use crate::simd::CACHE_LINE;

/// The start of a thread's scratch: which rows of which image its band holds, for the next band to
/// keep.
struct HeldRows {
    image: usize,
    rows: Range<usize>,
}

impl FusedDepthwise {
    /// Computes the output, with one band in each piece.
    ///
    /// # Safety
    /// As for [`Kernel::run`](crate::kernels::Kernel::run). `bands` must have been made for this
    /// call's operands and threads.
    pub(super) unsafe fn run_in_bands(&self, call: &Call<'_>, bands: &Bands) -> Result<()> {
        let unplaced = [std::ptr::null_mut(); 2];
        let parts =
            [BEFORE, DEPTHWISE, AFTER].map(|part| self.operands_of(part, call.operands, unplaced));
        let [before, own, after] = parts.each_ref().map(|part| part.within(call.operands));

        // Bind each part that is there. The last one writes the output.
        let mut source = None;
        let mut epilogues = [BoundEpilogue::NONE; 3];
        if let Some(conv) = &self.before {
            source = Some(Geometry::for_output(
                &conv.stencil,
                before,
                conv.zeros.start(),
            )?);
            epilogues[BEFORE] = conv.epilogue.bind(before);
        }
        let depthwise = &self.depthwise;
        let geometry = Geometry::for_output(&depthwise.stencil, own, depthwise.zeros.start())?;
        epilogues[DEPTHWISE] = depthwise.epilogue.bind(own);
        let mut target = own.last().rows();
        if let Some(conv) = &self.after {
            epilogues[AFTER] = conv.epilogue.bind(after);
            target = after.last().rows();
        }
        let job = BandJob {
            fused: self,
            call,
            bands,
            source,
            geometry,
            epilogues,
            target,
        };

        // No thread holds any rows yet.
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

/// One call's operands.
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
    /// Computes some `lines` of one image's output, with a lane's `scratch`.
    unsafe fn run_band(&self, image: usize, lines: Range<usize>, scratch: *mut u8) {
        let [_, y_axis, x_axis] = self.geometry.axes;
        let table = scratch.add(CACHE_LINE);

        // The convolution before fills the input band.
        let mut geometry = Geometry { ..self.geometry };
        if let (Some(conv), Some(source)) = (&self.fused.before, &self.source) {
            geometry.image = self.fill_input(conv, source, image, &lines, scratch);
        }

        // The depthwise one fills the output band, or the output itself if it is the last part.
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
            (self.epilogues[DEPTHWISE], filtered),
            table,
        );

        // The convolution after reads that band.
        if let Some(conv) = &self.fused.after {
            multiply(
                conv,
                &filtered,
                pixels,
                (self.epilogues[AFTER], self.target),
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

    /// Computes the rows that these lines read, except for those that the thread's last band left.
    /// Returns where the whole image would start.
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

        // Move the rows that this band shares with the last one to its start.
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

        // Compute the others.
        let band = self.band_at(start, first_pixel(rows.start));
        let pixels = first_pixel(computed.start)..first_pixel(computed.end);
        multiply(
            conv,
            source,
            pixels,
            (self.epilogues[BEFORE], band),
            scratch.add(CACHE_LINE),
        );
        band.start
    }
}

/// Computes some pixels of a convolution, on this thread. It requires what [`BoundGemm::run_rows`]
/// does.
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
