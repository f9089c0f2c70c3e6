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

/// A block's start, and its strides by row and by column.
type Plane<T> = (*mut T, usize, usize);

impl Kernel for Copy {
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        match call.operand(0).element_bytes {
            1 => copy::<u8>(call),
            2 => copy::<u16>(call),
            4 => copy::<u32>(call),
            _ => copy::<u64>(call),
        }
    }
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
            let from = (
                source.add(patch.offsets[0]),
                walk.row_stride(0),
                walk.column_stride(0),
            );
            let to = (
                target.add(patch.offsets[1]),
                walk.row_stride(1),
                walk.column_stride(1),
            );
            let rows = patch.rows;
            let columns = patch.columns;
            if size_of::<T>() == 4 && is_gathering && from.1 == 1 && to.2 == 1 {
                let from = Rows {
                    start: from.0.cast(),
                    stride: from.2,
                };
                let to = Rows {
                    start: to.0.cast(),
                    stride: to.1,
                };
                transpose(call.isa, from, to, rows, columns);
            } else {
                copy_block(from, to, rows, columns);
            }
        });
    })
}

unsafe fn copy_block<T: std::marker::Copy>(
    from: Plane<T>,
    to: Plane<T>,
    rows: usize,
    columns: usize,
) {
    // A call for each short row costs more than it copies, so then the long way round is innermost.
    if columns < SHORT_ROW && rows > columns {
        return copy_block((from.0, from.2, from.1), (to.0, to.2, to.1), columns, rows);
    }
    for row in 0..rows {
        let source = from.0.add(row * from.1);
        let target = to.0.add(row * to.1);
        match (from.2, to.2) {
            (1, 1) => target.copy_from_nonoverlapping(source, columns),
            (0, 1) => std::slice::from_raw_parts_mut(target, columns).fill(*source),
            (read, write) => (0..columns)
                .for_each(|column| *target.add(column * write) = *source.add(column * read)),
        }
    }
}
