//! Packs constants once, straight from their file: each thread reads a piece that fits its cache
//! and writes it where it belongs. A matrix is kept in 16 bits if that loses nothing, which halves
//! the time to stream it.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::{Parallel, Result};
use tindra_ir::{Constant, DType};

use super::{FloatKernel, Format, Panels, WeightMatrix, Weights};
use crate::kernels::convert::{is_float, read_floats};
use crate::kernels::transpose::transpose;
use crate::kernels::{Rows, look_hand_made};
use crate::memory::{Store, StoreBlock, prefault};
use crate::pieces::for_each_once;
use crate::simd::Isa;

/// The elements that a thread reads at once.
const PIECE_ELEMENTS: usize = 48 << 10;
/// About how many rows of a panel are transposed at once.
const TRANSPOSED_K: usize = 64;
/// The elements that are looked at before a 16-bit format is tried.
const SAMPLE: usize = 256;

/// Moves constants into a program's store.
pub struct Packer<'a> {
    pub store: Store,
    pub isa: Isa,
    parallel: &'a dyn Parallel,
    /// For each thread.
    buffers: Vec<Mutex<PackingBuffers>>,
}

/// A piece of a constant on its way into panels.
#[derive(Default)]
struct PackingBuffers {
    as_read: Vec<f32>,
    widened: Vec<f32>,
    transposed: Vec<f32>,
}

impl<'a> Packer<'a> {
    pub fn new(isa: Isa, store: Store, parallel: &'a dyn Parallel) -> Self {
        Self {
            store,
            isa,
            parallel,
            buffers: (0..parallel.threads()).map(|_| Mutex::default()).collect(),
        }
    }

    /// Runs fallible pieces on all threads, and gives the first error.
    pub fn try_each(
        &self,
        pieces: usize,
        work: impl Fn(usize, usize) -> Result<()> + Sync,
    ) -> Result<()> {
        if pieces == 1 {
            return work(0, 0);
        }
        let failure = std::sync::OnceLock::new();
        for_each_once(self.parallel, pieces, &|piece, lane| {
            if failure.get().is_none()
                && let Err(error) = work(piece, lane)
            {
                failure.get_or_init(|| error);
            }
        })?;
        match failure.into_inner() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Copies the constant's bytes as they are. A *table* is a constant of which each run reads
    /// only a few rows, and a large one gets pages of its own.
    pub fn copy(&mut self, constant: &Constant, is_table: bool) -> Result<StoreBlock> {
        const PIECE_BYTES: usize = 256 << 10;
        let length = constant.byte_length();
        let store = &mut self.store;
        let is_apart = is_table && length > PIECE_BYTES;
        let block = if is_apart {
            store.allocate_apart(length)?
        } else {
            store.allocate(length)?
        };
        if !self.store.only_counts() {
            self.try_each(block.len().div_ceil(PIECE_BYTES), |piece, _| {
                let start = piece * PIECE_BYTES;
                let end = block.len().min((piece + 1) * PIECE_BYTES);
                // SAFETY: the block is new, and each piece has its own part of it.
                let part = unsafe {
                    std::slice::from_raw_parts_mut(block.start::<u8>().add(start), end - start)
                };
                if is_apart {
                    prefault(part);
                }
                constant.read(start, part)?;
                if constant.dtype() == DType::Bool {
                    for byte in part {
                        *byte = u8::from(*byte != 0);
                    }
                }
                Ok(())
            })?;
        }
        Ok(block)
    }

    /// Packs a float constant into panels, in the smallest format that holds it exactly.
    pub fn pack(&mut self, constant: &Constant, matrix: WeightMatrix) -> Result<Weights> {
        let WeightMatrix {
            groups,
            k_len,
            columns,
            ..
        } = matrix;
        assert_eq!(
            groups * k_len * columns,
            constant.shape().iter().product::<usize>()
        );
        let isa = self.isa;
        let floats = self.isa.floats;

        // Find the 16-bit formats that are worth trying.
        let narrow = if matrix.is_for_winograd {
            Vec::new()
        } else {
            self.promising_formats(constant)?
        };
        let padded = |kernel: &FloatKernel| columns.next_multiple_of(kernel.column_step);
        // A 16-bit kernel has only wide panels, and few columns would leave them mostly empty.
        let is_dense = |kernel: &&FloatKernel| padded(kernel) * 7 <= padded(floats.f32).max(16) * 8;
        let narrow = narrow
            .into_iter()
            .map(|format| floats.of(format))
            .filter(is_dense);

        // Pack in each format in turn, until one has lost nothing.
        for kernel in narrow.chain([floats.f32]) {
            let mut weights = Weights::layout_for(isa, kernel, matrix);
            weights.block = self.store.allocate(weights.bytes())?;
            if self.store.only_counts()
                || weights.bytes() == 0
                || self.fill(constant, matrix, &weights)?
            {
                // Large matrices of 16 bits are mostly those of decoders, which wait for memory.
                if kernel.block_bytes < size_of::<f32>() && weights.bytes() >= 256 << 10 {
                    self.store.insist_on_huge_pages();
                }
                return Ok(weights);
            }
            self.store.give_back(weights.block);
        }
        unreachable!("f32 holds every weight exactly")
    }

    /// Whether all parts of a constant [look hand-made](look_hand_made).
    pub fn is_hand_made(&self, constant: &Constant) -> Result<bool> {
        if !is_float(constant.dtype()) {
            return Ok(!constant.dtype().is_float());
        }
        let count: usize = constant.shape().iter().product();
        // Trained weights show at once, so the parts start small.
        let mut first = 0;
        while first < count {
            let usual = first.clamp(4 * SAMPLE, PIECE_ELEMENTS / 2);
            // A short last part would be no fair sample, so it joins the one before.
            let left = count - first;
            let length = if left < 2 * usual { left } else { usual };
            let judge = |part: &mut [f32], _: &mut _| look_hand_made(part);
            if !self.with_floats(constant, first, length, 0, judge)? {
                return Ok(false);
            }
            first += length;
        }
        Ok(true)
    }

    /// The 16-bit formats that hold a sample from the middle.
    fn promising_formats(&self, constant: &Constant) -> Result<Vec<Format>> {
        let count: usize = constant.shape().iter().product();
        let first = count / 2;
        let length = (count - first).min(SAMPLE);
        let (in_bf16, in_f16) = self.with_floats(constant, first, length, 0, |sample, _| {
            let in_bf16 = sample.iter().all(|x| x.to_bits() & 0xffff == 0);
            let in_f16 = sample.iter().all(|&x| half::f16::from_f32(x).to_f32() == x);
            (in_bf16, in_f16)
        })?;

        // Packing checks every element. An estimate of memory reads only the sample, which proves
        // nothing, so it counts on a format only if the constant has that type.
        let may_try = |dtype: DType| constant.dtype() == dtype || !self.store.only_counts();
        let mut formats = Vec::new();
        if in_bf16 && may_try(DType::BF16) {
            formats.push(Format::Bf16);
        }
        if in_f16 && may_try(DType::F16) {
            formats.push(Format::F16);
        }
        Ok(formats)
    }

    /// Reads `count` elements from `first` on as `f32`, for `visit`, which also gets a spare
    /// buffer.
    fn with_floats<R>(
        &self,
        constant: &Constant,
        first: usize,
        count: usize,
        lane: usize,
        visit: impl FnOnce(&mut [f32], &mut Vec<f32>) -> R,
    ) -> Result<R> {
        let mut buffers = self.buffers[lane]
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        let PackingBuffers {
            as_read: raw,
            widened,
            transposed,
        } = &mut *buffers;
        let width = constant.dtype().bits() / 8;
        raw.resize(raw.len().max(count), 0.0);
        constant.read(
            first * width,
            &mut bytemuck::cast_slice_mut(raw)[..count * width],
        )?;
        if constant.dtype() == DType::F32 {
            return Ok(visit(&mut raw[..count], transposed));
        }
        widened.resize(count, 0.0);
        // SAFETY: both buffers hold `count` elements.
        unsafe {
            read_floats(
                constant.dtype(),
                raw.as_ptr().cast(),
                1,
                widened.as_mut_ptr(),
                count,
            )
        };
        Ok(visit(widened, transposed))
    }

    /// Packs the constant into `weights`, and says whether their format held every element.
    fn fill(&self, constant: &Constant, matrix: WeightMatrix, weights: &Weights) -> Result<bool> {
        let WeightMatrix {
            groups,
            k_len,
            columns,
            transposed_taps,
            ..
        } = matrix;

        // The constant is stored as `outer` runs of `inner` elements for each group. A piece takes
        // whole runs.
        let (outer, inner) = if transposed_taps.is_some() {
            (columns, k_len)
        } else {
            (k_len, columns)
        };
        let runs_per_piece = if transposed_taps.is_some() {
            (PIECE_ELEMENTS / inner)
                .max(1)
                .next_multiple_of(weights.width)
        } else {
            (PIECE_ELEMENTS / inner)
                .max(8)
                .next_multiple_of(weights.kernel.block_k)
        };
        let per_group = outer.div_ceil(runs_per_piece);
        let is_exact = AtomicBool::new(true);
        self.try_each(groups * per_group, |piece, lane| {
            let group = piece / per_group;
            let first = piece % per_group * runs_per_piece;
            let count = runs_per_piece.min(outer - first);
            if !is_exact.load(Ordering::Relaxed) {
                return Ok(());
            }
            let start = (group * outer + first) * inner;
            self.with_floats(constant, start, count * inner, lane, |floats, spare| {
                let from = Rows {
                    start: floats.as_mut_ptr(),
                    stride: inner,
                };
                let panels = weights.group(group);
                let runs = first..first + count;
                // SAFETY: `floats` has `count` runs, the block has room for all panels, and no two
                // pieces write the same part of a panel.
                let exact = unsafe {
                    match transposed_taps {
                        Some(taps) => pack_columns(self.isa, from, runs, taps, &panels, spare),
                        None => pack_rows(from, runs, &panels),
                    }
                };
                is_exact.fetch_and(exact, Ordering::Relaxed);
            })
        })?;
        Ok(is_exact.into_inner())
    }
}

/// Packs the rows `k_range` of every panel. Says whether that lost nothing.
///
/// # Safety
/// `from` must be readable for that many rows of all columns, and those rows of the panels
/// writable.
unsafe fn pack_rows(from: Rows, k_range: Range<usize>, panels: &Panels) -> bool {
    (0..panels.count()).all(|panel| {
        let from = from.from(0, panel * panels.width);
        panels.pack(panel, k_range.clone(), from, true)
    })
}

/// Packs the panels of these columns from a row for each. Says whether that lost nothing.
///
/// Such a row is in the order `[channel, tap]`, as a convolution's filters are. K is in the order
/// `[tap, channel]`.
///
/// # Safety
/// `columns` must be those of whole panels, which are writable. `from` must be readable for
/// `columns.len()` rows of `panels.k_len` floats.
pub unsafe fn pack_columns(
    isa: Isa,
    from: Rows,
    columns: Range<usize>,
    taps: usize,
    panels: &Panels,
    spare: &mut Vec<f32>,
) -> bool {
    let channels = panels.k_len / taps;
    let at_once = TRANSPOSED_K
        .div_ceil(taps)
        .next_multiple_of(panels.kernel.block_k);
    spare.resize(spare.len().max(at_once * taps * panels.width), 0.0);
    let transposed = Rows {
        start: spare.as_mut_ptr(),
        stride: panels.width,
    };

    let mut is_exact = true;
    for panel in columns.start / panels.width..columns.end.div_ceil(panels.width) {
        let own = panels.columns_of(panel);
        for channel in (0..channels).step_by(at_once) {
            let count = at_once.min(channels - channel);
            transpose(
                isa,
                from.from(own.start - columns.start, channel * taps),
                transposed,
                count * taps,
                own.len(),
            );
            for tap in 0..taps {
                let of_tap = Rows {
                    start: transposed.at(tap, 0),
                    stride: taps * transposed.stride,
                };
                let first_k = tap * channels + channel;
                is_exact &= panels.pack(panel, first_k..first_k + count, of_tap, true);
            }
        }
    }
    is_exact
}
