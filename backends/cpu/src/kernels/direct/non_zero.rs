//! The coordinates of the elements that are not zero. One pass counts them in each chunk, and a
//! second writes each chunk's where the counts before it end.

use std::ops::{BitAnd, Range};

use tindra_backend::Result;
use tindra_ir::{DType, Tensor};

use super::DirectCall;
use crate::kernels::MAX_RANK;
use crate::kernels::cuts::chunk_count;

/// The elements whose offsets are listed before their coordinates are written.
const BLOCK: usize = 512;

pub fn non_zero(direct: &DirectCall<'_>, x: &Tensor) -> Result<Tensor> {
    // A float's sign does not count.
    let ignored = u32::from(x.dtype().is_float());
    match x.dtype().bits() {
        8 => find(direct, x, u8::MAX),
        16 => find(direct, x, u16::MAX >> ignored),
        32 => find(direct, x, u32::MAX >> ignored),
        _ => find(direct, x, u64::MAX >> ignored),
    }
}

fn find<T: bytemuck::Pod + BitAnd<Output = T> + PartialEq>(
    direct: &DirectCall<'_>,
    x: &Tensor,
    mask: T,
) -> Result<Tensor> {
    let DirectCall { call, cx } = direct;
    if x.is_empty() {
        return cx.zeros(DType::I64, &[x.shape().len(), 0]);
    }
    let elements: &[T] = bytemuck::cast_slice(x.bytes());
    let is_set = |element: T| element & mask != T::zeroed();

    let mut starts = cx.scratch(chunk_count(elements.len()), |_| 0)?;
    let counts = starts.as_mut_ptr();
    // SAFETY: each chunk writes its own count.
    unsafe {
        call.for_chunks(1, elements.len(), 1, |_, chunk, range| {
            let count: u32 = elements[range].iter().map(|&x| u32::from(is_set(x))).sum();
            *counts.add(chunk) = count as usize;
        })?;
    }
    let mut total = 0;
    for start in starts.iter_mut() {
        total += std::mem::replace(start, total);
    }

    let mut result = cx.zeros(DType::I64, &[x.shape().len(), total])?;
    let to = result.as_mut_slice::<i64>()?.as_mut_ptr();
    let write_chunk = |chunk: usize, range: Range<usize>| {
        let mut column = starts[chunk];
        // A tensor that its caller shares could change meanwhile, which must not lead beyond this.
        let end = starts.get(chunk + 1).copied().unwrap_or(total);
        let mut walker = Coordinates::new(x.shape());
        let mut offsets = [0; BLOCK];
        for first in range.clone().step_by(BLOCK) {
            // Which elements are set cannot be predicted, so this has no branch on it.
            let mut found = 0;
            for offset in first..range.end.min(first + BLOCK) {
                offsets[found % BLOCK] = offset;
                found += usize::from(is_set(elements[offset]));
            }
            for &offset in &offsets[..found.min(end - column)] {
                for (axis, &coordinate) in walker.advance_to(offset).iter().enumerate() {
                    // SAFETY: the column is one of this chunk's, in a row that the result has.
                    unsafe { *to.add(axis * total + column) = coordinate as i64 };
                }
                column += 1;
            }
        }
    };
    // SAFETY: each chunk writes its own columns.
    unsafe {
        call.for_chunks(1, elements.len(), 3, |_, chunk, range| {
            write_chunk(chunk, range)
        })?
    };
    Ok(result)
}

/// The coordinates of ascending offsets. It divides only when an axis overflows.
struct Coordinates<'a> {
    shape: &'a [usize],
    coordinates: [usize; MAX_RANK],
    offset: usize,
}

impl<'a> Coordinates<'a> {
    fn new(shape: &'a [usize]) -> Self {
        Self {
            shape,
            coordinates: [0; MAX_RANK],
            offset: 0,
        }
    }

    #[inline(always)]
    fn advance_to(&mut self, offset: usize) -> &[usize] {
        let mut carry = offset - self.offset;
        self.offset = offset;
        let coordinates = &mut self.coordinates[..self.shape.len()];
        for (coordinate, &size) in coordinates.iter_mut().zip(self.shape).rev() {
            *coordinate += carry;
            if *coordinate < size {
                break;
            }
            carry = *coordinate / size;
            *coordinate %= size;
        }
        coordinates
    }
}
