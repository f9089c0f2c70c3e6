//! Copies the slices that indices pick. Indices are checked before anything is read.

use tindra_backend::{Error, Result};

use super::gemm::Weights;
use super::{Call, Kernel, Operand};

/// Contiguous `i32` or `i64` indices.
#[derive(Clone, Copy)]
struct Indices<'a>(Operand<'a>);

impl Indices<'_> {
    #[inline(always)]
    unsafe fn written(&self, position: usize) -> i64 {
        if self.0.element_bytes == 8 {
            *self.0.start::<i64>().add(position)
        } else {
            (*self.0.start::<i32>().add(position)).into()
        }
    }

    /// Checks each index against its axis, where the indices take `sizes` in turn.
    unsafe fn check(&self, sizes: &[usize]) -> Result<()> {
        for (position, &size) in (0..self.0.count()).zip(sizes.iter().cycle()) {
            let index = self.written(position);
            if index < -(size as i64) || index >= size as i64 {
                return Err(Error::invalid(format!(
                    "index {index} is out of range for an axis of size {size}"
                )));
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn get(&self, position: usize, size: usize) -> usize {
        let index = self.written(position);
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
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let data = call.operand(0);
        let indices = Indices(call.operand(1));
        let output = call.operand(2);
        let [outer, count, inner] = output.sizes();
        let size = data.shape[1];
        let width = data.element_bytes;
        indices.check(&[size])?;
        call.for_ranges(outer * count, inner + 4, |slices, _| {
            let mut row = slices.start / count;
            let mut position = slices.start % count;
            for _ in slices {
                let from = row * data.strides[0] + indices.get(position, size) * data.strides[1];
                let to = row * output.strides[0] + position * output.strides[1];
                copy_bytes(
                    data.start::<u8>().add(from * width),
                    output.start::<u8>().add(to * width),
                    inner * width,
                );
                (row, position) = if position + 1 == count {
                    (row + 1, 0)
                } else {
                    (row, position + 1)
                };
            }
        })
    }
}

/// `(data [batch, sizes..., inner], indices [batch, count, sizes.len()], output [batch, count,
/// inner])`. The indices and the output are contiguous, and so is the data's last axis.
pub struct GatherNd;

impl Kernel for GatherNd {
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let data = call.operand(0);
        let indices = Indices(call.operand(1));
        let output = call.operand(2);
        let [batch, count, inner] = output.sizes();
        let width = data.element_bytes;
        let sizes = &data.shape[1..data.shape.len() - 1];
        indices.check(sizes)?;
        call.for_ranges(batch * count, inner + 4 * sizes.len(), |slices, _| {
            for slice in slices {
                let along = |(k, &size): (usize, &usize)| {
                    indices.get(slice * sizes.len() + k, size) * data.strides[1 + k]
                };
                let from = slice / count * data.strides[0]
                    + sizes.iter().enumerate().map(along).sum::<usize>();
                copy_bytes(
                    data.start::<u8>().add(from * width),
                    output.start::<u8>().add(slice * inner * width),
                    inner * width,
                );
            }
        })
    }
}

/// `(indices [count], output [count, lines])`, contiguous: looks embeddings up in the weights of a
/// product that they are tied to, so that the table exists once.
pub struct GatherColumns(pub Weights);

impl Kernel for GatherColumns {
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let indices = Indices(call.operand(0));
        let output = call.operand(1);
        let size = self.0.columns;
        indices.check(&[size])?;
        call.for_ranges(output.shape[0], 16 * self.0.k_len, |rows, _| {
            rows.for_each(|row| {
                self.0
                    .unpack_column(indices.get(row, size), output.rows().at(row, 0))
            });
        })
    }
}
