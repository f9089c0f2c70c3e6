//! Copies the elements or slices that `i64` indices pick. Each is checked before it is followed.

use std::ops::Range;

use tindra_backend::Result;

use super::cuts::by_owner;
use super::gemm::Weights;
use super::indices::{IndexCheck, by_width};
use super::walk::Walk;
use super::{Call, Kernel};

/// `(data [outer, size, inner], indices [count], output [outer, count, inner])`, contiguous in
/// their last axes.
pub struct Gather;

impl Kernel for Gather {
    /// # Safety
    /// The data and the output have elements of one size, agree in `outer` and `inner`, and do not
    /// overlap. The indices may have any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let data = call.operand(0);
        let indices = call.operand(1).start::<i64>();
        let output = call.operand(2);
        let [outer, count, inner] = output.sizes();
        let check = &IndexCheck::default();
        if inner == 1 {
            call.for_ranges(outer * count, 2, |items, _| {
                for (row, picks) in by_owner(items, count) {
                    by_width!(data.element_bytes, pick_in_row(call, check, row, picks));
                }
            })?;
            return check.outcome();
        }
        copy_slices(call, outer * count, |slice| {
            let row = slice / count;
            let pick = slice % count;
            let position = check.position(*indices.add(pick), data.shape[1])?;
            let from = row * data.strides[0] + position * data.strides[1];
            Some((from, row * output.strides[0] + pick * output.strides[1]))
        })?;
        check.outcome()
    }
}

/// Does some of one row's `picks` for [`Gather`], where each is a single element.
unsafe fn pick_in_row<T: Copy>(
    call: &Call<'_>,
    check: &IndexCheck,
    row: usize,
    picks: Range<usize>,
) {
    let [data, indices, output] = [0, 1, 2].map(|k| call.operand(k));
    let from = data.start::<T>().wrapping_add(row * data.strides[0]);
    let to = output.start::<T>().add(row * output.strides[0]);
    let (size, read, write) = (data.shape[1], data.strides[1], output.strides[1]);
    for pick in picks {
        let Some(position) = check.position(*indices.start::<i64>().add(pick), size) else {
            return;
        };
        *to.add(pick * write) = *from.add(position * read);
    }
}

/// Copies `slices` runs, each as long as the last axis of the call's output. `locate` gives the
/// offsets of one in the data and in the output.
unsafe fn copy_slices(
    call: &Call<'_>,
    slices: usize,
    locate: impl Fn(usize) -> Option<(usize, usize)>,
) -> Result<()> {
    let data = call.operand(0);
    let output = call.operand(2);
    let width = data.element_bytes;
    call.for_chunks(slices, output.shape[2], 1, |slice, _, part| {
        let Some((from, to)) = locate(slice) else {
            return;
        };
        let from = data.start::<u8>().add((from + part.start) * width);
        let to = output.start::<u8>().add((to + part.start) * width);
        // Single elements are common, and must not cost a call each.
        match part.len() * width {
            4 => to.copy_from_nonoverlapping(from, 4),
            8 => to.copy_from_nonoverlapping(from, 8),
            bytes => to.copy_from_nonoverlapping(from, bytes),
        }
    })
}

/// `(data [batch, sizes..., inner], indices [batch, count, sizes.len()], output [batch, count,
/// inner])`. The indices and the output are contiguous, and so is the data's last axis.
pub struct GatherNd;

impl Kernel for GatherNd {
    /// # Safety
    /// The data and the output have elements of one size, agree in `batch` and `inner`, and do not
    /// overlap. The indices may have any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let data = call.operand(0);
        let indices = call.operand(1).start::<i64>();
        let [batch, count, inner] = call.operand(2).sizes();
        let sizes = &data.shape[1..data.shape.len() - 1];
        let check = IndexCheck::default();
        copy_slices(call, batch * count, |slice| {
            let mut from = if batch == 1 {
                0
            } else {
                slice / count * data.strides[0]
            };
            for (axis, &size) in sizes.iter().enumerate() {
                let index = *indices.add(slice * sizes.len() + axis);
                from += check.position(index, size)? * data.strides[1 + axis];
            }
            Some((from, slice * inner))
        })?;
        check.outcome()
    }
}

/// `(data, lines, indices, output)`, of one rank. The output's axes go from outer to inner.
///
/// `lines` is the data again, in the shape of the indices and with a stride of 0 along `axis`. So
/// it leads to the start of the line that each index counts along.
pub struct GatherElements {
    pub axis: usize,
}

impl Kernel for GatherElements {
    /// # Safety
    /// The data and the output have elements of one size, and do not overlap. Along all other axes,
    /// the indices are no larger than the data. They may have any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        by_width!(
            call.operand(0).element_bytes,
            pick_elements(call, self.axis)
        )
    }
}

/// The elements that an index counts along.
#[derive(Clone, Copy)]
struct Line<T> {
    from: *mut T,
    size: usize,
    step: usize,
}

impl<T: Copy> Line<T> {
    /// Copies `count` elements. With each, the line, the index and the target move by their
    /// strides.
    #[inline(always)]
    unsafe fn pick(
        self,
        check: &IndexCheck,
        index: *const i64,
        to: *mut T,
        count: usize,
        [line_step, index_step, write]: [usize; 3],
    ) {
        for k in 0..count {
            let Some(position) = check.position(*index.add(k * index_step), self.size) else {
                return;
            };
            *to.add(k * write) = *self.from.add(k * line_step + position * self.step);
        }
    }
}

unsafe fn pick_elements<T: Copy>(call: &Call<'_>, axis: usize) -> Result<()> {
    const BLOCK: usize = 2048;
    let [data, lines, indices, output] = [0, 1, 2, 3].map(|k| call.operand(k));
    let size = data.shape[axis];
    let step = data.strides[axis];
    let walk = Walk::new(call.operands.part(1..4));
    let columns = walk.columns().min(BLOCK);
    let tiling = walk.tiling(BLOCK / columns, columns);
    let check = IndexCheck::default();
    call.for_ranges(
        tiling.count,
        2 * tiling.rows * tiling.columns,
        |blocks, _| {
            walk.visit(tiling, blocks, |patch| {
                let [line_step, index_step, write] = [0, 1, 2].map(|k| walk.column_stride(k));
                for row in 0..patch.rows {
                    let offset = |k: usize| patch.offsets[k] + row * walk.row_stride(k);
                    let from = lines.start::<T>().wrapping_add(offset(0));
                    let index = indices.start::<i64>().add(offset(1));
                    let to = output.start::<T>().add(offset(2));

                    let line = Line { from, size, step };
                    let count = patch.columns;
                    // The usual strides are constants, which leaves a few instructions an element.
                    match [line_step, index_step, write] {
                        // One index for a whole row is how PyTorch gathers slices.
                        [1, 0, 1] => {
                            if let Some(position) = check.position(*index, size) {
                                to.copy_from_nonoverlapping(from.add(position * step), count);
                            }
                        }
                        [0, 1, 1] if step == 1 => {
                            Line { step: 1, ..line }.pick(&check, index, to, count, [0, 1, 1]);
                        }
                        [1, 1, 1] => line.pick(&check, index, to, count, [1, 1, 1]),
                        strides => line.pick(&check, index, to, count, strides),
                    }
                }
            });
        },
    )?;
    check.outcome()
}

/// `(indices [count], output [count, k_len])`, contiguous. Looks embeddings up in the packed
/// weights of the GEMM that they are tied to, so that the table exists once.
pub struct GatherColumns(pub Weights);

impl Kernel for GatherColumns {
    /// # Safety
    /// The output is `f32`, with a row of the weights' `k_len` for each index. The indices may have
    /// any values.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let indices = call.operand(0).start::<i64>();
        let output = call.operand(1);
        let check = IndexCheck::default();
        call.for_ranges(output.shape[0], 16 * self.0.k_len, |rows, _| {
            for row in rows {
                if let Some(column) = check.position(*indices.add(row), self.0.columns) {
                    self.0.unpack_column(column, output.rows().at(row, 0));
                }
            }
        })?;
        check.outcome()
    }
}
