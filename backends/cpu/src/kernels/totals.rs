//! Running totals, and the reductions that [`Reduce`](super::reduce::Reduce) does not have.
//!
//! Both go down the middle axis of `[outer, size, inner]`, whose inner axis is contiguous. An item
//! of work is a strip of columns.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use tindra_backend::{Error, Result};
use tindra_ir::DType;
use tindra_ir::op::{self, CumulateOp, ReduceOp};

use super::number::{Number, by_number};
use super::{Call, Kernel, Operands, Scratch};
use crate::simd::{Vector, dispatch};

/// The most columns in a strip.
const STRIP: usize = 1024;

/// Calls `work(outer, columns, steps)` for the steps of each strip, in their order.
unsafe fn for_strips(
    call: &Call<'_>,
    work: impl Fn(usize, Range<usize>, Range<usize>),
) -> Result<()> {
    let [outer, size, inner] = call.operand(0).sizes();
    let strips = inner.div_ceil(STRIP);
    call.in_phases(outer * strips, size, 2 * inner.min(STRIP), |item, steps| {
        let first = item % strips * STRIP;
        work(item / strips, first..inner.min(first + STRIP), steps);
    })
}

/// `(input [outer, size, inner], output [outer, size, inner])`.
pub struct Cumulate {
    /// That of a [`Number`].
    pub dtype: DType,
    pub op: op::Cumulate,
}

impl Cumulate {
    pub fn supports(op: CumulateOp) -> bool {
        matches!(op, CumulateOp::Sum | CumulateOp::Product)
    }
}

impl Kernel for Cumulate {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let [outer, _, inner] = operands.get(0).sizes();
        Scratch {
            shared: outer * inner * size_of::<f64>(),
            per_lane: 0,
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.last().count()
    }

    /// # Safety
    /// Both operands are of `dtype`, have one shape, and do not overlap.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        unsafe fn run_as<T: Number>(call: &Call<'_>, op: &op::Cumulate) -> Result<()> {
            match op.op {
                CumulateOp::Sum => cumulate::<T>(call, op, T::Total::default(), Number::plus),
                _ => cumulate::<T>(call, op, T::Total::ONE, Number::times),
            }
        }
        by_number!(self.dtype, run_as(call, &self.op))
    }
}

unsafe fn cumulate<T: Number>(
    call: &Call<'_>,
    op: &op::Cumulate,
    neutral: T::Total,
    combine: impl Fn(T::Total, T::Total) -> T::Total,
) -> Result<()> {
    let [input, output] = [0, 1].map(|k| call.operand(k));
    let [_, size, inner] = input.sizes();
    let (exclusive, reverse) = (op.exclusive, op.reverse);
    let advance = move |total: &mut T::Total, element: T| {
        let before = *total;
        *total = combine(before, element.widen());
        T::narrow(if exclusive { before } else { *total })
    };
    for_strips(call, |outer, columns, steps| {
        // The totals stay in the scratch from one part of the axis to the next.
        let first_total = outer * inner + columns.start;
        let totals = call.shared_scratch::<T::Total>().add(first_total);
        let totals = from_raw_parts_mut(totals, columns.len());
        if steps.start == 0 {
            totals.fill(neutral);
        }
        let from = input
            .start::<T>()
            .add(outer * input.strides[0] + columns.start);
        let to = output
            .start::<T>()
            .add(outer * output.strides[0] + columns.start);
        let (read, write) = (input.strides[1], output.strides[1]);
        let positions = steps.map(|step| if reverse { size - 1 - step } else { step });

        // A single total stays in a register.
        if let [kept] = totals {
            let mut total = *kept;
            for position in positions {
                *to.add(position * write) = advance(&mut total, *from.add(position * read));
            }
            *kept = total;
            return;
        }
        for position in positions {
            let elements = from_raw_parts(from.add(position * read), columns.len());
            let results = from_raw_parts_mut(to.add(position * write), columns.len());
            let (totals, advance) = (&mut *totals, &advance);
            dispatch!(
                call.isa,
                advance_all::<T>(totals, elements, results, advance)
            );
        }
    })
}

/// `V` only chooses the instructions that the compiler may use.
#[inline(always)]
unsafe fn advance_all<V: Vector, T: Number>(
    totals: &mut [T::Total],
    elements: &[T],
    results: &mut [T],
    advance: &impl Fn(&mut T::Total, T) -> T,
) {
    let _ = V::LANES;
    for ((result, total), &element) in results.iter_mut().zip(totals).zip(elements) {
        *result = advance(total, element);
    }
}

/// `(input [outer, size, inner], output [outer, inner])`, of `f64` or `i64`.
pub struct ReduceScalars<T> {
    pub op: ReduceOp,
    /// The least and the greatest value of the elements' original type.
    pub range: (T, T),
}

impl<T: Number> Kernel for ReduceScalars<T> {
    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.get(0).count()
    }

    /// # Safety
    /// Both operands are of `T`, and do not overlap.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let is_mean = self.op == ReduceOp::Mean;
        if is_mean && !T::IS_FLOAT && call.operand(0).shape[1] == 0 {
            return Err(Error::invalid("integer division by zero"));
        }
        match self.op {
            ReduceOp::Max => reduce(call, self.range.0, T::greater, false),
            ReduceOp::Min => reduce(call, self.range.1, T::lesser, false),
            ReduceOp::Product => reduce(call, T::ONE, T::times, false),
            _ => reduce(call, T::default(), T::plus, is_mean),
        }
    }
}

unsafe fn reduce<T: Number>(
    call: &Call<'_>,
    neutral: T,
    combine: impl Fn(T, T) -> T,
    is_mean: bool,
) -> Result<()> {
    const INTERLEAVED: usize = 8;
    let input = call.operand(0);
    let size = input.shape[1];
    let read = input.strides[1];
    for_strips(call, |outer, columns, steps| {
        let totals = call.operand(1).rows::<T>().at(outer, columns.start);
        let totals = from_raw_parts_mut(totals, columns.len());
        if steps.start == 0 {
            totals.fill(neutral);
        }
        let from = input
            .start::<T>()
            .wrapping_add(outer * input.strides[0] + columns.start);
        let is_last = steps.end == size;

        // Along a contiguous axis, several totals in turn hide each other's latency.
        let mut rest = steps.clone();
        if let [total] = totals
            && read == 1
            && steps.len() >= INTERLEAVED
        {
            let elements = from_raw_parts(from.add(steps.start), steps.len());
            let (blocks, left) = elements.as_chunks::<INTERLEAVED>();
            let mut partial = [neutral; INTERLEAVED];
            for block in blocks {
                partial = std::array::from_fn(|k| combine(partial[k], block[k]));
            }
            *total = partial.into_iter().fold(*total, &combine);
            rest.start = steps.end - left.len();
        }
        for step in rest {
            let elements = from_raw_parts(from.add(step * read), columns.len());
            for (total, &element) in totals.iter_mut().zip(elements) {
                *total = combine(*total, element);
            }
        }
        if is_mean && is_last {
            totals
                .iter_mut()
                .for_each(|total| *total = total.divided(size));
        }
    })
}
