//! The index of a row's greatest or least element.

use std::slice::from_raw_parts;

use tindra_backend::{Error, Result};
use tindra_ir::DType;

use super::cuts::chunk_count;
use super::number::Number;
use super::{Call, Kernel, Operands, Scratch};
use crate::simd::{Vector, dispatch};

/// `(input [rows, length], i64 output [rows])`, contiguous in their last axes. A NaN beats any
/// number.
pub struct Search {
    /// That of a [`Number`].
    pub dtype: DType,
    pub greatest: bool,
    /// Whether the last of equals is chosen.
    pub last: bool,
}

impl Kernel for Search {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        Scratch::for_chunks::<usize>(operands.get(0).sizes())
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.get(0).count()
    }

    /// # Safety
    /// The input is of `dtype`, with contiguous rows. The output has a contiguous `i64` for each
    /// row, and does not overlap it.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let greatest = self.greatest;
        match self.dtype {
            DType::F32 => self.search(call, |elements: &[f32]| {
                // The least element is the greatest of the negated ones.
                let sign = if greatest { 1.0 } else { -1.0 };
                sign * dispatch!(call.isa, greatest_or_nan(elements, sign))
            }),
            DType::F64 => self.search(call, |x: &[f64]| self.extreme(x.iter().copied())),
            _ => self.search(call, |x: &[i64]| self.extreme(x.iter().copied())),
        }
    }
}

impl Search {
    /// `extreme` gives the best of some elements, as [`Self::extreme`] does.
    unsafe fn search<T: Number>(&self, call: &Call<'_>, extreme: impl Fn(&[T]) -> T) -> Result<()> {
        let [rows, length] = call.operand(0).sizes();
        if length == 0 {
            return Err(Error::invalid("cannot search an axis of size 0"));
        }
        let row_of = |row: usize| from_raw_parts(call.operand(0).rows::<T>().at(row, 0), length);
        let output = call.operand(1).start::<i64>();
        let chunks = chunk_count(length);
        let winners = call.shared_scratch::<usize>();

        // Find the winner of each chunk.
        call.for_chunks(rows, length, 2, |row, chunk, range| {
            let elements = &row_of(row)[range.clone()];
            let index = range.start + self.position(elements.iter().copied(), extreme(elements));
            if chunks == 1 {
                *output.add(row) = index as i64;
            } else {
                *winners.add(row * chunks + chunk) = index;
            }
        })?;
        if chunks == 1 {
            return Ok(());
        }

        // Then find the winner among those.
        call.for_ranges(rows, 16 * chunks, |rows, _| {
            for row in rows {
                let winners = from_raw_parts(winners.add(row * chunks), chunks);
                let elements = winners.iter().map(|&index| row_of(row)[index]);
                let chunk = self.position(elements.clone(), self.extreme(elements));
                *output.add(row) = winners[chunk] as i64;
            }
        })
    }

    /// The greatest or least of at least one element, or NaN if there is one.
    fn extreme<T: Number>(&self, elements: impl Iterator<Item = T>) -> T {
        let best = if self.greatest {
            elements.reduce(T::greater)
        } else {
            elements.reduce(T::lesser)
        };
        best.unwrap_or_default()
    }

    fn position<T: Number>(
        &self,
        mut elements: impl DoubleEndedIterator<Item = T> + ExactSizeIterator,
        best: T,
    ) -> usize {
        let is_best = |x: T| x == best || x.is_nan();
        let index = if self.last {
            elements.rposition(is_best)
        } else {
            elements.position(is_best)
        };
        index.unwrap_or(0)
    }
}

/// The greatest of the elements times `sign`, or NaN if there is one.
#[inline(always)]
unsafe fn greatest_or_nan<V: Vector>(elements: &[f32], sign: f32) -> f32 {
    let vectors = elements.chunks_exact(V::LANES);
    let rest = vectors.remainder();
    let mut best = V::splat(f32::NEG_INFINITY);
    for vector in vectors {
        best = best.maximum(V::load(vector.as_ptr()) * V::splat(sign));
    }
    for &element in rest {
        best = best.maximum(V::splat(element * sign));
    }
    if best.to_array().iter().any(|lane| lane.is_nan()) {
        f32::NAN
    } else {
        best.greatest_lane()
    }
}
