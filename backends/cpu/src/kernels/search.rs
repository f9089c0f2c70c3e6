//! The index of a row's greatest or least element.

use tindra_backend::{Error, Result};

use super::{Call, Kernel, Operands};
use crate::simd::{MAX_LANES, Vector, dispatch};

/// `(f32 input [rows, length], i64 output [rows])`, contiguous in their last axes. A NaN beats any
/// number.
pub struct Search {
    pub greatest: bool,
    /// Whether the last of equals is chosen.
    pub last: bool,
}

impl Kernel for Search {
    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.get(0).count()
    }

    /// # Safety
    /// The input is `f32` with contiguous rows. The output has a contiguous `i64` for each row, and
    /// does not overlap it.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [rows, length] = call.operand(0).sizes();
        let input = call.operand(0).rows();
        let output = call.operand(1);
        if length == 0 {
            return Err(Error::invalid("cannot search an axis of size 0"));
        }
        call.for_ranges(rows, 2 * length + MAX_LANES, |rows, _| {
            for row in rows {
                let elements = std::slice::from_raw_parts(input.at(row, 0), length);
                // The least element is the greatest of the negated ones.
                let sign = if self.greatest { 1.0 } else { -1.0 };
                let best = sign * dispatch!(call.isa, greatest_or_nan(elements, sign));
                let is_best = |x: &f32| *x == best || x.is_nan();
                let index = if self.last {
                    elements.iter().rposition(is_best)
                } else {
                    elements.iter().position(is_best)
                };
                *output.start::<i64>().add(row) = index.unwrap_or(0) as i64;
            }
        })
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
