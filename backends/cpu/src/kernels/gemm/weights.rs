//! Packs constants once, straight from their file: each thread reads a piece that fits its cache
//! and writes it where it belongs. A matrix is kept in 16 bits if that loses nothing, which halves
//! the time to stream it.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::{Parallel, Result};
use tindra_ir::{Constant, DType};

use super::{FloatKernel, Format, Panels};
use crate::kernels::Rows;
use crate::kernels::convert::read_floats;
use crate::kernels::transpose::transpose;
use crate::memory::{Store, StoreBlock, prefault};
use crate::simd::Isa;

/// The elements that a thread reads at once.
const PIECE_ELEMENTS: usize = 48 << 10;
/// About how many lines of a panel are transposed at once.
const TRANSPOSED_K: usize = 64;

/// Packed weights: for each of `groups` matrices of `k_len` by `columns`, its panels.
#[derive(Clone)]
pub struct Weights {
    block: StoreBlock,
    pub isa: Isa,
    pub kernel: &'static FloatKernel,
    /// Of each panel but a group's last.
    pub width: usize,
    pub groups: usize,
    pub k_len: usize,
    pub columns: usize,
}

impl Weights {
    /// The panels in one group.
    pub fn panel_count(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// The columns that tiles compute, over all groups.
    pub fn padded_columns(&self) -> usize {
        self.groups * self.columns.next_multiple_of(self.kernel.column_step)
    }

    pub fn bytes(&self) -> usize {
        self.block.len()
    }

    pub fn group(&self, group: usize) -> Panels {
        let Self {
            kernel,
            k_len,
            columns,
            width,
            ..
        } = *self;
        let first = Panels {
            kernel,
            start: self.block.start(),
            k_len,
            columns,
            width,
        };
        if group == 0 {
            first
        } else {
            Panels {
                start: first.start.wrapping_add(group * first.bytes()),
                ..first
            }
        }
    }

    /// Writes one column of the first group to `to`.
    pub unsafe fn unpack_column(&self, column: usize, to: *mut f32) {
        let panels = self.group(0);
        let panel = column / self.width;
        let start = panels.at(panel, 0);
        let width = panels.width_of(panel);
        let place = column % self.width;
        for k in 0..self.k_len {
            *to.add(k) = (self.kernel.weight)(start, width, (k, place));
        }
    }
}

/// How a constant is to be read as matrices.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WeightMatrix {
    pub groups: usize,
    pub k_len: usize,
    pub columns: usize,
    /// `None` if it is stored line by line. Otherwise column by column, with this many taps for
    /// each channel.
    pub transposed_taps: Option<usize>,
    /// Whether Winograd's algorithm may read it, which understands only the plainest layout.
    pub is_for_winograd: bool,
}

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
        self.parallel.for_each(pieces, &|piece, lane| {
            assert!(piece < pieces, "`Parallel` gave piece {piece} of {pieces}");
            if failure.get().is_none()
                && let Err(error) = work(piece, lane)
            {
                failure.get_or_init(|| error);
            }
        })?;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// The constant's bytes as they are. Of a table, each run reads only a few rows.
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
                    part.iter_mut()
                        .for_each(|byte| *byte = u8::from(*byte != 0));
                }
                Ok(())
            })?;
        }
        Ok(block)
    }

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
        for kernel in narrow.chain([floats.f32]) {
            let width = if matrix.is_for_winograd {
                floats.winograd.columns
            } else {
                kernel.panel_width(columns)
            };
            let block = self
                .store
                .allocate(groups * kernel.bytes(k_len, padded(kernel)))?;
            let weights = Weights {
                block,
                isa,
                kernel,
                width,
                groups,
                k_len,
                columns,
            };
            if self.store.only_counts()
                || weights.bytes() == 0
                || self.fill(constant, matrix, &weights)?
            {
                return Ok(weights);
            }
            self.store.give_back(weights.block);
        }
        unreachable!("f32 holds every weight exactly")
    }

    /// The 16-bit formats that hold a sample from the middle.
    fn promising_formats(&self, constant: &Constant) -> Result<Vec<Format>> {
        let count: usize = constant.shape().iter().product();
        self.with_floats(
            constant,
            count / 2,
            (count - count / 2).min(256),
            0,
            |sample, _| {
                let in_bf16 = sample.iter().all(|x| x.to_bits() & 0xffff == 0);
                let in_f16 = sample.iter().all(|&x| half::f16::from_f32(x).to_f32() == x);
                // A sample proves nothing, so an estimate, which reads no more, must not count on
                // it.
                let is_certain =
                    |dtype: DType| constant.dtype() == dtype || !self.store.only_counts();
                let candidates = [
                    (Format::Bf16, in_bf16 && is_certain(DType::BF16)),
                    (Format::F16, in_f16 && is_certain(DType::F16)),
                ];
                candidates
                    .into_iter()
                    .filter(|(_, holds)| *holds)
                    .map(|(format, _)| format)
                    .collect()
            },
        )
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

    /// Whether the format held every element.
    fn fill(&self, constant: &Constant, matrix: WeightMatrix, weights: &Weights) -> Result<bool> {
        let WeightMatrix {
            groups,
            k_len,
            columns,
            transposed_taps,
            ..
        } = matrix;
        let (outer, inner) = if transposed_taps.is_some() {
            (columns, k_len)
        } else {
            (k_len, columns)
        };
        let each = if transposed_taps.is_some() {
            (PIECE_ELEMENTS / inner)
                .max(1)
                .next_multiple_of(weights.width)
        } else {
            (PIECE_ELEMENTS / inner)
                .max(8)
                .next_multiple_of(weights.kernel.block_k)
        };
        let per_group = outer.div_ceil(each);
        let is_exact = AtomicBool::new(true);
        self.try_each(groups * per_group, |piece, lane| {
            let group = piece / per_group;
            let first = piece % per_group * each;
            let count = each.min(outer - first);
            if !is_exact.load(Ordering::Relaxed) {
                return Ok(());
            }
            self.with_floats(
                constant,
                (group * outer + first) * inner,
                count * inner,
                lane,
                |floats, spare| {
                    let from = Rows {
                        start: floats.as_mut_ptr(),
                        stride: inner,
                    };
                    let panels = weights.group(group);
                    // SAFETY: `floats` has `count` rows, the block has room for all panels, and no
                    // two pieces share a line.
                    let exact = unsafe {
                        match transposed_taps {
                            Some(taps) => pack_columns(
                                self.isa,
                                from,
                                first..first + count,
                                taps,
                                &panels,
                                spare,
                            ),
                            None => pack_rows(from, first..first + count, &panels),
                        }
                    };
                    is_exact.fetch_and(exact, Ordering::Relaxed);
                },
            )
        })?;
        Ok(is_exact.into_inner())
    }
}

/// Packs these lines of every panel from a row for each. Says whether that lost nothing.
unsafe fn pack_rows(from: Rows, k_len: Range<usize>, panels: &Panels) -> bool {
    (0..panels.count()).all(|panel| {
        panels.pack(
            panel,
            k_len.clone(),
            from.from(0, panel * panels.width),
            true,
        )
    })
}

/// Packs the panels of these columns from a row for each. Says whether that lost nothing.
///
/// A row is in the order `[channel, tap]`, as a convolution's filters are, and the lines in
/// `[tap, channel]`.
unsafe fn pack_columns(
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
