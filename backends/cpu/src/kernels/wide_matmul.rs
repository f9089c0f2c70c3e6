//! Matrix multiplication of `f64` and of `i64`. The tile is a plain loop over arrays, which the
//! compiler turns into each instruction set's vector code.

use std::marker::PhantomData;

use tindra_backend::Result;

use super::number::Number;
use super::{Call, Kernel, Operand, Operands, Rows, Scratch};
use crate::simd::{Isa, Registers, Vector, dispatch};

const TILE_ROWS: usize = 6;

/// The part of the right side that is packed at once, so that it stays in L2.
const SLAB: usize = 256;
const WAVE_COLUMNS: usize = 128;

/// `(a [..., rows, depth], b [..., depth, columns], output [..., rows, columns])`, of one rank. The
/// leading axes broadcast. The rows of `a` and of the output are contiguous.
#[derive(Default)]
pub struct WideMatMul<T>(PhantomData<T>);

/// Some rows of `a`, times a packed part of `b`.
struct WideBlock<T> {
    a: Rows<T>,
    rows: usize,
    /// Panels of two vectors' width, each with `depth` rows.
    panels: *const T,
    depth: usize,
    target: Rows<T>,
    columns: usize,
    /// Whether the target holds the sums of earlier slabs.
    resumes: bool,
}

impl<T: Number> Kernel for WideMatMul<T> {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let &[.., depth, _] = operands.get(1).shape else {
            unreachable!("lowering gives matrices")
        };
        Scratch {
            shared: depth.min(SLAB) * WAVE_COLUMNS * size_of::<T>(),
            per_lane: 0,
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.get(2).count() * operands.get(0).shape.last().unwrap_or(&0)
    }

    /// # Safety
    /// All three operands are of `T`, and agree in their rows, depth and columns. The output
    /// overlaps neither input.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [a, b, output] = [0, 1, 2].map(|k| call.operand(k));
        let &[ref batch @ .., rows, columns] = output.shape else {
            unreachable!("lowering gives matrices")
        };
        let depth = a.shape[batch.len() + 1];
        let [k_stride, column_stride] = [0, 1].map(|k| b.strides[batch.len() + k]);
        let width = call.isa.lanes();
        let panels = call.shared_scratch::<T>();

        for matrix in 0..batch.iter().product() {
            let matrix_of = |x: &Operand<'_>| Rows {
                start: x.start::<T>().wrapping_add(x.offset_within(batch, matrix)),
                ..x.rows()
            };
            for first_k in (0..depth.max(1)).step_by(SLAB) {
                let slab = SLAB.min(depth - first_k);
                for first_column in (0..columns).step_by(WAVE_COLUMNS) {
                    let wave = WAVE_COLUMNS.min(columns - first_column);
                    call.run.parallel().checkpoint()?;

                    // Pack this part of `b`, with zeros beyond its last column.
                    let source = matrix_of(&b).start;
                    call.for_ranges(slab, 2 * wave, |k_range, _| {
                        for k in k_range {
                            let from =
                                source.add((first_k + k) * k_stride + first_column * column_stride);
                            for start in (0..wave).step_by(width) {
                                let to = panels.add(start * slab + k * width);
                                let count = width.min(wave - start);
                                for j in 0..count {
                                    *to.add(j) = *from.add((start + j) * column_stride);
                                }
                                (count..width).for_each(|j| *to.add(j) = T::default());
                            }
                        }
                    })?;

                    // Multiply all rows by it. Sixteen products take as long as one simple element.
                    let tile_cost = TILE_ROWS * wave * (slab / 16 + 1);
                    call.for_ranges(rows.div_ceil(TILE_ROWS), tile_cost, |tiles, _| {
                        let first_row = tiles.start * TILE_ROWS;
                        let block = WideBlock {
                            a: matrix_of(&a).from(first_row, first_k),
                            rows: rows.min(tiles.end * TILE_ROWS) - first_row,
                            panels,
                            depth: slab,
                            target: matrix_of(&output).from(first_row, first_column),
                            columns: wave,
                            resumes: first_k > 0,
                        };
                        multiply(call.isa, &block);
                    })?;
                }
            }
        }
        Ok(())
    }
}

unsafe fn multiply<T: Number>(isa: Isa, block: &WideBlock<T>) {
    #[inline(always)]
    unsafe fn by_width<V: Vector, T: Number>(block: &WideBlock<T>) {
        // A row of a tile is two vectors, which have as many of these as one has of `f32`.
        match V::LANES {
            16 => tiles::<T, 16, true>(block),
            8 => tiles::<T, 8, true>(block),
            _ => tiles::<T, 4, true>(block),
        }
    }
    if isa.registers == Registers::Portable {
        assert_eq!(isa.lanes(), 4);
        return tiles::<T, 4, false>(block);
    }
    dispatch!(isa, by_width::<T>(block));
}

#[inline(always)]
unsafe fn tiles<T: Number, const WIDTH: usize, const HAS_FMA: bool>(block: &WideBlock<T>) {
    for row in (0..block.rows).step_by(TILE_ROWS) {
        // Rows that do not exist repeat the last.
        let rows = TILE_ROWS.min(block.rows - row);
        let inputs: [*mut T; TILE_ROWS] =
            std::array::from_fn(|i| block.a.at(row + i.min(rows - 1), 0));
        for column in (0..block.columns).step_by(WIDTH) {
            let panel = block.panels.add(column * block.depth).cast::<[T; WIDTH]>();
            let mut sums = [[T::default(); WIDTH]; TILE_ROWS];
            for k in 0..block.depth {
                let weights = *panel.add(k);
                for i in 0..TILE_ROWS {
                    let input = *inputs[i].add(k);
                    for j in 0..WIDTH {
                        sums[i][j] = if HAS_FMA {
                            input.fused(weights[j], sums[i][j])
                        } else {
                            input.times(weights[j]).plus(sums[i][j])
                        };
                    }
                }
            }
            // The sums stay in registers only if nothing indexes them by a variable.
            let spilled = sums;
            store(block, (row, column), std::hint::black_box(&spilled), rows);
        }
    }
}

#[inline(always)]
unsafe fn store<T: Number, const WIDTH: usize>(
    block: &WideBlock<T>,
    (row, column): (usize, usize),
    sums: &[[T; WIDTH]; TILE_ROWS],
    rows: usize,
) {
    for i in 0..rows {
        let to = block.target.at(row + i, column);
        for j in 0..WIDTH.min(block.columns - column) {
            let earlier = if block.resumes {
                *to.add(j)
            } else {
                T::default()
            };
            *to.add(j) = earlier.plus(sums[i][j]);
        }
    }
}
