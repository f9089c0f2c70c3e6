//! Visits operands of one rank in step, in two-dimensional blocks. Axes that are contiguous in all
//! of them are merged first, so that most walks are over one long row.

use std::ops::Range;

use super::Operands;

/// Nodes with more axes than this go to the interpreter.
pub const MAX_RANK: usize = 8;
/// The most operands of a walk, its output included.
pub const MAX_OPERANDS: usize = 8;

/// The merged axes of some operands. The innermost makes the columns of a block, and the next its
/// rows.
pub struct Walk {
    /// The innermost axis comes first. There are at least two.
    sizes: [usize; MAX_RANK],
    /// By axis, then by operand; 0 where an operand is broadcast.
    strides: [[usize; MAX_OPERANDS]; MAX_RANK],
    rank: usize,
    operands: usize,
}

/// A block of a walk, and where it starts in each operand.
pub struct Patch {
    pub rows: usize,
    pub columns: usize,
    pub offsets: [usize; MAX_OPERANDS],
}

/// How a walk is cut into blocks.
#[derive(Clone, Copy)]
pub struct WalkTiling {
    pub rows: usize,
    pub columns: usize,
    /// The blocks along the columns, along the rows, and in all.
    across: usize,
    down: usize,
    pub count: usize,
}

impl Walk {
    /// Walks the shape of the last operand, to which the others broadcast.
    #[inline]
    pub fn new(operands: Operands<'_>) -> Self {
        let count = operands.len();
        let mut walk = Self {
            sizes: [1; MAX_RANK],
            strides: [[0; MAX_OPERANDS]; MAX_RANK],
            rank: 0,
            operands: count,
        };
        let shape = operands.last().shape;
        for axis in (0..shape.len()).rev().filter(|&axis| shape[axis] != 1) {
            // The axis merges with the one inside it if it continues that one in every operand.
            let mut merges = walk.rank > 0;
            for k in 0..count {
                let operand = operands.get(k);
                let stride = if operand.shape[axis] == 1 {
                    0
                } else {
                    operand.strides[axis]
                };
                walk.strides[walk.rank][k] = stride;
                merges =
                    merges && stride == walk.strides[walk.rank - 1][k] * walk.sizes[walk.rank - 1];
            }
            if merges {
                walk.sizes[walk.rank - 1] *= shape[axis];
            } else {
                walk.sizes[walk.rank] = shape[axis];
                walk.rank += 1;
            }
        }
        walk.rank = walk.rank.max(2);
        walk
    }

    pub fn columns(&self) -> usize {
        self.sizes[0]
    }

    pub fn column_stride(&self, operand: usize) -> usize {
        self.strides[0][operand]
    }

    pub fn row_stride(&self, operand: usize) -> usize {
        self.strides[1][operand]
    }

    /// If some outer axis is contiguous in `operand`, makes it the rows.
    pub fn turn_toward(&mut self, operand: usize) {
        if let Some(axis) =
            (1..self.rank).find(|&axis| self.strides[axis][operand] == 1 && self.sizes[axis] > 1)
        {
            self.sizes.swap(1, axis);
            self.strides.swap(1, axis);
        }
    }

    /// Blocks of at most this size.
    #[inline]
    pub fn tiling(&self, rows: usize, columns: usize) -> WalkTiling {
        let cuts = |size: usize, most: usize| if size <= most { 1 } else { size.div_ceil(most) };
        let across = cuts(self.sizes[0], columns);
        let down = cuts(self.sizes[1], rows);
        let count = across * down * self.sizes[2..self.rank].iter().product::<usize>();
        WalkTiling {
            rows: rows.min(self.sizes[1]),
            columns: columns.min(self.sizes[0]),
            across,
            down,
            count,
        }
    }

    /// Calls `visit` for the blocks with these numbers.
    #[inline(always)]
    pub fn visit(&self, tiling: WalkTiling, blocks: Range<usize>, mut visit: impl FnMut(&Patch)) {
        // Find the first block's index along each axis.
        let mut limits = self.sizes;
        limits[0] = tiling.across;
        limits[1] = tiling.down;
        let mut index = [0; MAX_RANK];
        let mut rest = blocks.start;
        for axis in 0..self.rank {
            if rest > 0 {
                index[axis] = rest % limits[axis];
                rest /= limits[axis];
            }
        }
        for _ in blocks {
            let column = index[0] * tiling.columns;
            let row = index[1] * tiling.rows;
            let rows = tiling.rows.min(self.sizes[1] - row);
            let columns = tiling.columns.min(self.sizes[0] - column);
            let mut patch = Patch {
                rows,
                columns,
                offsets: [0; MAX_OPERANDS],
            };
            for k in 0..self.operands {
                patch.offsets[k] = column * self.strides[0][k] + row * self.strides[1][k];
                for axis in 2..self.rank {
                    patch.offsets[k] += index[axis] * self.strides[axis][k];
                }
            }
            visit(&patch);

            // Count on to the next block.
            for axis in 0..self.rank {
                index[axis] += 1;
                if index[axis] < limits[axis] {
                    break;
                }
                index[axis] = 0;
            }
        }
    }
}
