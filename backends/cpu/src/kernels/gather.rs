//! Copies the slices that indices pick. Indices are checked before anything is read.

use tindra_backend::{Error, Result};

use super::gemm::Weights;
use super::{Call, Kernel, Operand};

/// Contiguous `i32` or `i64` indices. Each method requires that they are readable, and that a
/// position is less than their count.
#[derive(Clone, Copy)]
struct Indices<'a>(Operand<'a>);

impl Indices<'_> {
    /// An index as it is stored, which may count from the end.
    #[inline(always)]
    unsafe fn raw(&self, position: usize) -> i64 {
        if self.0.element_bytes == 8 {
            *self.0.start::<i64>().add(position)
        } else {
            (*self.0.start::<i32>().add(position)).into()
        }
    }

    /// Checks each index against its axis, where the indices take `sizes` in turn.
    unsafe fn check(&self, sizes: &[usize]) -> Result<()> {
        for (position, &size) in (0..self.0.count()).zip(sizes.iter().cycle()) {
            let index = self.raw(position);
            if index < -(size as i64) || index >= size as i64 {
                return Err(Error::invalid(format!(
                    "index {index} is out of range for an axis of size {size}"
                )));
            }
        }
        Ok(())
    }

    /// A checked index, counted from the start of an axis of this size.
    #[inline(always)]
    unsafe fn get(&self, position: usize, size: usize) -> usize {
        let index = self.raw(position);
        (if index < 0 {
            index + size as i64
        } else {
            index
        }) as usize
    }
}

#[inline(always)]
unsafe fn copy_bytes(from: *const u8, to: *mut u8, bytes: usize) {
    // Single elements are common, and must not cost a call each.
    match bytes {
        1 => *to = *from,
        4 => to.copy_from_nonoverlapping(from, 4),
        8 => to.copy_from_nonoverlapping(from, 8),
        _ => to.copy_from_nonoverlapping(from, bytes),
    }
}

/// `(data [outer, size, inner], indices [count], output [outer, count, inner])`, contiguous in
/// their last axes.
pub struct Gather;

impl Kernel for Gather {
    /// # Safety
    /// The data and the output have elements of one size, agree in `outer` and `inner`, and do not
    /// overlap. The indices are `i32` or `i64`, and may have any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let data = call.operand(0);
        let indices = Indices(call.operand(1));
        let output = call.operand(2);
        let [outer, count, inner] = output.sizes();
        let size = data.shape[1];
        let element_bytes = data.element_bytes;
        indices.check(&[size])?;
        call.for_ranges(outer * count, inner + 4, |slices, _| {
            let mut row = slices.start / count;
            let mut position = slices.start % count;
            for _ in slices {
                let from = row * data.strides[0] + indices.get(position, size) * data.strides[1];
                let to = row * output.strides[0] + position * output.strides[1];
                copy_bytes(
                    data.start::<u8>().add(from * element_bytes),
                    output.start::<u8>().add(to * element_bytes),
                    inner * element_bytes,
                );
                position += 1;
                if position == count {
                    row += 1;
                    position = 0;
                }
            }
        })
    }
}

/// `(data [batch, sizes..., inner], indices [batch, count, sizes.len()], output [batch, count,
/// inner])`. The indices and the output are contiguous, and so is the data's last axis.
pub struct GatherNd;

impl Kernel for GatherNd {
    /// # Safety
    /// The data and the output have elements of one size, agree in `batch` and `inner`, and do not
    /// overlap. The indices are `i32` or `i64`, and may have any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let data = call.operand(0);
        let indices = Indices(call.operand(1));
        let output = call.operand(2);
        let [batch, count, inner] = output.sizes();
        let element_bytes = data.element_bytes;
        let sizes = &data.shape[1..data.shape.len() - 1];
        indices.check(sizes)?;
        call.for_ranges(batch * count, inner + 4 * sizes.len(), |slices, _| {
            for slice in slices {
                let mut from = slice / count * data.strides[0];
                for (axis, &size) in sizes.iter().enumerate() {
                    let index = indices.get(slice * sizes.len() + axis, size);
                    from += index * data.strides[1 + axis];
                }
                copy_bytes(
                    data.start::<u8>().add(from * element_bytes),
                    output.start::<u8>().add(slice * inner * element_bytes),
                    inner * element_bytes,
                );
            }
        })
    }
}

/// `(indices [count], output [count, k_len])`, contiguous. Looks embeddings up in the packed
/// weights of the GEMM that they are tied to, so that the table exists once.
pub struct GatherColumns(pub Weights);

impl Kernel for GatherColumns {
    /// # Safety
    /// The output is `f32`, with a row of the weights' `k_len` for each index. The indices are
    /// `i32` or `i64`, and may have any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let indices = Indices(call.operand(0));
        let output = call.operand(1);
        let size = self.0.columns;
        indices.check(&[size])?;
        call.for_ranges(output.shape[0], 16 * self.0.k_len, |rows, _| {
            for row in rows {
                let column = indices.get(row, size);
                self.0.unpack_column(column, output.rows().at(row, 0));
            }
        })
    }
}
