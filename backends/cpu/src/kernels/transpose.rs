//! Transposes a block of floats, eight by eight.

use super::Rows;
use crate::simd::{Isa, Vector, dispatch};

const SIDE: usize = 8;

/// Writes `rows` by `columns` elements to `to`, from their transpose.
///
/// # Safety
/// `from` must be readable for `columns` rows of `rows` floats, and `to` writable for `rows` rows
/// of `columns`. They must not overlap.
pub unsafe fn transpose(isa: Isa, from: Rows, to: Rows, rows: usize, columns: usize) {
    if rows >= SIDE && columns >= SIDE {
        return dispatch!(isa, by_squares(from, to, rows, columns));
    }
    // A thin block is copied element by element, with its longer side innermost.
    let outer = rows.min(columns);
    let inner = rows.max(columns);
    let (read, write) = if rows < columns {
        ([1, from.stride], [to.stride, 1])
    } else {
        ([from.stride, 1], [1, to.stride])
    };
    for i in 0..outer {
        for j in 0..inner {
            *to.start.add(i * write[0] + j * write[1]) = *from.start.add(i * read[0] + j * read[1]);
        }
    }
}

/// Both sides must be at least [`SIDE`]. The last square of each direction overlaps the one before
/// it.
#[inline(always)]
unsafe fn by_squares<V: Vector>(from: Rows, to: Rows, rows: usize, columns: usize) {
    for row in (0..rows).step_by(SIDE) {
        let row = row.min(rows - SIDE);
        for column in (0..columns).step_by(SIDE) {
            let column = column.min(columns - SIDE);
            V::transpose_8x8(
                from.at(column, row),
                from.stride,
                to.at(row, column),
                to.stride,
            );
        }
    }
}
