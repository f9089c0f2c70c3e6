//! Copies between layouts: what Transpose, Slice, Expand, Concat and Pad come to when a view will
//! not do.

use tindra_backend::Result;

use super::transpose::transpose;
use super::walk::Walk;
use super::{Call, Kernel, Rows};

/// `(source, target)`, of one rank and element size. The source broadcasts; the target's axes go
/// from outer to inner.
pub struct Copy;

/// A row of fewer elements than this is not worth a call.
const SHORT_ROW: usize = 8;

/// Where a block lies. Strides count elements.
struct Plane<T> {
    start: *mut T,
    row_stride: usize,
    column_stride: usize,
}

impl<T> Plane<T> {
    #[inline(always)]
    fn transposed(self) -> Self {
        Self {
            start: self.start,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }
}

impl Kernel for Copy {
    /// # Safety
    /// Both operands have elements of the same size: 1, 2, 4 or 8 bytes. Each axis of the source
    /// has the target's size or 1. No element of the target is also one of the source, unless it
    /// lies exactly over it.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        // An output that took over an input has this part already.
        if call.operand(0).start::<u8>() == call.operand(1).start() {
            return Ok(());
        }
        match call.operand(0).element_bytes {
            1 => copy::<u8>(call),
            2 => copy::<u16>(call),
            4 => copy::<u32>(call),
            _ => copy::<u64>(call),
        }
    }
}

/// Copies contiguous bytes, in pieces.
///
/// # Safety
/// Both pointers must be valid for `length` bytes, and their ranges apart or the same.
pub unsafe fn copy_bytes(
    call: &Call<'_>,
    from: *const u8,
    to: *mut u8,
    length: usize,
) -> Result<()> {
    const PAGE: usize = 4096;
    if from == to || length == 0 {
        return Ok(());
    }
    call.for_ranges(length.div_ceil(PAGE), PAGE / 8, |pages, _| {
        let start = pages.start * PAGE;
        let count = length.min(pages.end * PAGE) - start;
        to.add(start)
            .copy_from_nonoverlapping(from.add(start), count);
    })
}

unsafe fn copy<T: std::marker::Copy>(call: &Call<'_>) -> Result<()> {
    const BLOCK: usize = 4096;
    let mut walk = Walk::new(call.operands);
    let is_gathering = walk.column_stride(0) > 1;
    if is_gathering {
        walk.turn_toward(0);
    }
    // A transposed block must stay in the cache while it is read one way and written the other.
    let columns = walk.columns().min(if is_gathering { 64 } else { BLOCK });
    let tiling = walk.tiling(BLOCK / columns.next_multiple_of(SHORT_ROW), columns);
    let source = call.operand(0).start::<T>();
    let target = call.operand(1).start::<T>();
    call.for_ranges(tiling.count, tiling.rows * tiling.columns, |blocks, _| {
        walk.visit(tiling, blocks, |patch| {
            let from = Plane {
                start: source.add(patch.offsets[0]),
                row_stride: walk.row_stride(0),
                column_stride: walk.column_stride(0),
            };
            let to = Plane {
                start: target.add(patch.offsets[1]),
                row_stride: walk.row_stride(1),
                column_stride: walk.column_stride(1),
            };
            let is_transpose = is_gathering && from.row_stride == 1 && to.column_stride == 1;
            if size_of::<T>() == 4 && is_transpose {
                let from = Rows {
                    start: from.start.cast(),
                    stride: from.column_stride,
                };
                let to = Rows {
                    start: to.start.cast(),
                    stride: to.row_stride,
                };
                transpose(call.isa, from, to, patch.rows, patch.columns);
            } else {
                copy_block(from, to, patch.rows, patch.columns);
            }
        });
    })
}

/// # Safety
/// Both planes must be valid for `rows` by `columns` elements, and share none.
unsafe fn copy_block<T: std::marker::Copy>(
    from: Plane<T>,
    to: Plane<T>,
    rows: usize,
    columns: usize,
) {
    // A call for each short row costs more than it copies, so then the longer axis goes innermost.
    if columns < SHORT_ROW && rows > columns {
        return copy_block(from.transposed(), to.transposed(), columns, rows);
    }
    for row in 0..rows {
        let source = from.start.add(row * from.row_stride);
        let target = to.start.add(row * to.row_stride);
        match (from.column_stride, to.column_stride) {
            (1, 1) => target.copy_from_nonoverlapping(source, columns),
            (0, 1) => std::slice::from_raw_parts_mut(target, columns).fill(*source),
            (read, write) => {
                for column in 0..columns {
                    *target.add(column * write) = *source.add(column * read);
                }
            }
        }
    }
}
