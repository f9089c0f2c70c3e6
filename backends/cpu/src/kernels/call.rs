//! What a kernel is handed: its operands, its scratch memory and its threads.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::{Result, Run};
use tindra_interpreter::shared::Budget;
use tindra_ir::Bindings;

use super::cuts::{CHUNK, PIECE_ELEMENTS, by_owner, chunk_count, piece_count, share};
use crate::memory::REDZONE;
use crate::pieces::for_each_once;
use crate::simd::Isa;

/// Where an operand lies: in which buffer, and where its offset, sizes and strides are listed.
#[derive(Clone, Copy)]
pub struct Extent {
    pub buffer: u32,
    pub first_number: u32,
    pub rank: u16,
    pub element_bytes: u16,
}

/// The operands of one step, at one request's sizes.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub extents: &'a [Extent],
    pub numbers: &'a [usize],
    /// The start of each buffer; empty while only shapes are known.
    pub buffers: &'a [*mut u8],
}

/// A strided array. Strides count elements.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    start: *mut u8,
    pub shape: &'a [usize],
    pub strides: &'a [usize],
    pub element_bytes: usize,
}

/// A matrix whose rows are contiguous.
pub struct Rows<T = f32> {
    pub start: *mut T,
    pub stride: usize,
}

impl<T> Clone for Rows<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Rows<T> {}

impl<T> Rows<T> {
    pub const NONE: Self = Self {
        start: std::ptr::null_mut(),
        stride: 0,
    };

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> *mut T {
        self.start.wrapping_add(row * self.stride + column)
    }

    /// The part from `row` and `column` on. What is absent stays so.
    #[inline(always)]
    pub fn from(&self, row: usize, column: usize) -> Self {
        if self.start.is_null() {
            Self::NONE
        } else {
            Self {
                start: self.at(row, column),
                stride: self.stride,
            }
        }
    }
}

impl<'a> Operands<'a> {
    pub const NONE: Self = Self {
        extents: &[],
        numbers: &[],
        buffers: &[],
    };

    /// Those at these positions.
    pub fn part(self, positions: Range<usize>) -> Self {
        Self {
            extents: &self.extents[positions],
            ..self
        }
    }

    pub fn len(&self) -> usize {
        self.extents.len()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Operand<'a> {
        let Extent {
            buffer,
            first_number,
            rank,
            element_bytes,
        } = self.extents[index];
        let (rank, element_bytes) = (usize::from(rank), usize::from(element_bytes));
        let numbers = &self.numbers[first_number as usize..][..1 + 2 * rank];
        let base = self
            .buffers
            .get(buffer as usize)
            .copied()
            .unwrap_or(std::ptr::null_mut());
        let start = base.wrapping_add(numbers[0].wrapping_mul(element_bytes));
        Operand {
            start,
            shape: &numbers[1..=rank],
            strides: &numbers[1 + rank..],
            element_bytes,
        }
    }

    pub fn last(&self) -> Operand<'a> {
        self.get(self.len() - 1)
    }
}

impl<'a> Operand<'a> {
    /// Floats that lie outside any segment.
    pub fn of_floats(start: *const f32, shape: &'a [usize], strides: &'a [usize]) -> Self {
        Self {
            start: start.cast_mut().cast(),
            shape,
            strides,
            element_bytes: size_of::<f32>(),
        }
    }

    #[inline(always)]
    pub fn start<T>(&self) -> *mut T {
        self.start.cast()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements from its first to its last, if it has any.
    pub fn span(&self) -> usize {
        1 + self
            .shape
            .iter()
            .zip(self.strides)
            .map(|(size, stride)| size.saturating_sub(1) * stride)
            .sum::<usize>()
    }

    /// About how many distinct bytes it covers.
    pub fn touched_bytes(&self) -> usize {
        self.count().min(self.span()) * self.element_bytes
    }

    /// The sizes of an operand whose rank is `N`.
    pub fn sizes<const N: usize>(&self) -> [usize; N] {
        self.shape.try_into().expect("lowering fixes the rank")
    }

    /// The last two axes, as a matrix.
    pub fn rows<T>(&self) -> Rows<T> {
        Rows {
            start: self.start(),
            stride: self.strides[self.strides.len() - 2],
        }
    }

    /// The offset of the element whose first `shape.len()` indices are number `position` in
    /// row-major order within `shape`, and whose others are 0. An axis of size 1 is broadcast.
    pub fn offset_within(&self, shape: &[usize], mut position: usize) -> usize {
        let mut offset = 0;
        for axis in (0..shape.len()).rev().filter(|&axis| shape[axis] > 1) {
            if self.shape[axis] > 1 {
                offset += position % shape[axis] * self.strides[axis];
            }
            position /= shape[axis];
        }
        offset
    }
}

/// Bytes of working memory: some for the whole call, and some for each thread.
#[derive(Clone, Copy, Default)]
pub struct Scratch {
    pub shared: usize,
    pub per_lane: usize,
}

impl Scratch {
    /// Shared room for a `T` for each [chunk](CHUNK) of each row, unless rows have only one.
    pub fn for_chunks<T>([rows, length]: [usize; 2]) -> Self {
        let chunks = chunk_count(length);
        Self {
            shared: if chunks > 1 {
                rows * chunks * size_of::<T>()
            } else {
                0
            },
            per_lane: 0,
        }
    }

    /// Each part starts on a cache line of its own.
    pub fn aligned(self) -> Self {
        let align = |bytes: usize| {
            let aligned = bytes.saturating_add(REDZONE).checked_next_multiple_of(64);
            aligned.unwrap_or(usize::MAX)
        };
        Self {
            shared: align(self.shared),
            per_lane: align(self.per_lane),
        }
    }

    pub fn total(self, threads: usize) -> usize {
        self.per_lane
            .saturating_mul(threads)
            .saturating_add(self.shared)
    }
}

/// Whether a piece is running on a lane. Anyone can implement `Parallel`, and two pieces on one
/// lane would follow each other's pointers in its scratch. Each has a cache line of its own, which
/// stays with its thread.
#[derive(Default)]
#[repr(align(128))]
pub struct LaneLock(AtomicBool);

struct HeldLane<'a>(&'a AtomicBool);

impl LaneLock {
    fn hold(&self) -> HeldLane<'_> {
        assert!(
            !self.0.swap(true, Ordering::Acquire),
            "`Parallel` ran two pieces on one lane at once"
        );
        HeldLane(&self.0)
    }
}

impl Drop for HeldLane<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub isa: Isa,
    pub operands: Operands<'a>,
    pub threads: usize,
    /// One for each thread, or none if the call is [alone](Self::alone) on a lane that is held
    /// already.
    pub lanes: &'a [LaneLock],
    pub scratch_start: *mut u8,
    pub scratch: Scratch,
    pub sizes: &'a Bindings,
    pub run: &'a Run<'a>,
    /// For the few kernels that allocate.
    pub budget: &'a Budget,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn operand(&self, index: usize) -> Operand<'a> {
        self.operands.get(index)
    }

    pub fn shared_scratch<T>(&self) -> *mut T {
        self.scratch_start.cast()
    }

    pub fn lane_scratch<T>(&self, lane: usize) -> *mut T {
        self.scratch_start
            .wrapping_add(self.scratch.shared + lane * self.scratch.per_lane)
            .cast()
    }

    /// The same call, for work that stays on the thread of this lane.
    pub fn alone<'b>(&'b self, lane: usize, run: &'b Run<'b>) -> Call<'b> {
        let scratch = Scratch {
            shared: self.scratch.shared + lane * self.scratch.per_lane,
            ..self.scratch
        };
        Call {
            threads: 1,
            lanes: &[],
            scratch,
            run,
            ..*self
        }
    }

    /// Calls `work(piece, lane)` for each piece, on any of the request's threads.
    ///
    /// # Safety
    /// No piece may write what another reads or writes.
    #[inline]
    pub unsafe fn for_each(&self, pieces: usize, work: impl Fn(usize, usize)) -> Result<()> {
        struct Disjoint<'a>(&'a dyn Fn(usize, usize));
        // SAFETY: only raw pointers keep `work` from being `Sync`, and the caller vouches for their
        // use.
        unsafe impl Sync for Disjoint<'_> {}

        if pieces == 1 {
            work(0, 0);
            return Ok(());
        }
        let work = &Disjoint(&work);
        let Self { threads, lanes, .. } = *self;
        for_each_once(self.run.parallel(), pieces, &move |piece, lane| {
            assert!(lane < threads, "`Parallel` gave lane {lane} of {threads}");
            let _held = lanes.get(lane).map(LaneLock::hold);
            (work.0)(piece, lane);
        })
    }

    /// Calls `work(range, lane)` for ranges that cover `0..items`, where an item costs as much as
    /// `elements_each` elements of a simple pass.
    ///
    /// # Safety
    /// As for [`Self::for_each`].
    #[inline]
    pub unsafe fn for_ranges(
        &self,
        items: usize,
        elements_each: usize,
        work: impl Fn(Range<usize>, usize),
    ) -> Result<()> {
        match piece_count(
            items,
            items.saturating_mul(elements_each),
            PIECE_ELEMENTS,
            self.threads,
        ) {
            1 => work(0..items, 0),
            pieces => self.for_each(pieces, |piece, lane| {
                work(share(items, pieces, piece), lane)
            })?,
        }
        Ok(())
    }

    /// Calls `work(item, range)` for ranges that cover `0..length` of each item, in order. That
    /// suits work that is sequential within an item, and may be too long for one piece.
    ///
    /// # Safety
    /// No item may write what another reads or writes.
    #[inline]
    pub unsafe fn in_phases(
        &self,
        items: usize,
        length: usize,
        elements_each: usize,
        work: impl Fn(usize, Range<usize>),
    ) -> Result<()> {
        let step = (2 * PIECE_ELEMENTS / elements_each.max(1)).max(1);
        for start in (0..length.max(1)).step_by(step) {
            let range = start..length.min(start + step);
            self.run.parallel().checkpoint()?;
            self.for_ranges(items, range.len() * elements_each + 8, |items, _| {
                for item in items {
                    work(item, range.clone());
                }
            })?;
        }
        Ok(())
    }

    /// Cuts each row into [chunks](chunk_count), and calls `work(row, chunk, range)` for them in
    /// any order. The cuts do not depend on the threads.
    ///
    /// # Safety
    /// No chunk may write what another reads or writes.
    #[inline]
    pub unsafe fn for_chunks(
        &self,
        rows: usize,
        length: usize,
        elements_each: usize,
        work: impl Fn(usize, usize, Range<usize>),
    ) -> Result<()> {
        let chunks = chunk_count(length);
        let cost = length.min(CHUNK) * elements_each + 8;
        self.run.parallel().checkpoint()?;
        self.for_ranges(rows * chunks, cost, |items, _| {
            for (row, own) in by_owner(items, chunks) {
                for chunk in own {
                    work(row, chunk, chunk * CHUNK..length.min((chunk + 1) * CHUNK));
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;

    use tindra_backend::{Error, Parallel};

    use super::*;

    /// Starts a second piece on the lane of the first, between that one's two waits at the barrier.
    struct OneLane(Barrier);

    impl Parallel for OneLane {
        fn threads(&self) -> usize {
            2
        }

        fn for_each(&self, _: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
            std::thread::scope(|threads| {
                threads.spawn(|| work(0, 0));
                self.0.wait();
                let second = catch_unwind(AssertUnwindSafe(|| work(1, 0)));
                self.0.wait();
                second.map_err(|_| Error::invalid("the second piece panicked"))
            })
        }
    }

    #[test]
    fn a_piece_never_starts_on_a_lane_that_is_in_use() {
        let (parallel, second_ran) = (OneLane(Barrier::new(2)), AtomicBool::new(false));
        let call = Call {
            isa: Isa::PORTABLE,
            operands: Operands::NONE,
            threads: 2,
            lanes: &[LaneLock::default(), LaneLock::default()],
            scratch_start: std::ptr::null_mut(),
            scratch: Scratch::default(),
            sizes: &Bindings::new(),
            run: &Run::new(&parallel),
            budget: &Budget::new(usize::MAX),
        };
        let work = |piece, _| match piece {
            0 => (0..2).for_each(|_| _ = parallel.0.wait()),
            _ => second_ran.store(true, Ordering::Relaxed),
        };
        // SAFETY: the pieces write only an atomic.
        assert!(unsafe { call.for_each(2, work) }.is_err());
        assert!(!second_ran.into_inner());
    }
}
