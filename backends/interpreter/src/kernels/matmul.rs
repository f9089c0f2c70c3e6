use std::num::Wrapping;
use std::ops::{AddAssign, Mul};

use tindra_backend::Result;
use tindra_ir::op::MatMul;

use crate::context::{Context, scratch};
use crate::element::{Input, Output};
use crate::walk::Offsets;

/// The type in which products are summed: `f64` for floats, and for integers one that wraps as they
/// do.
pub trait Accumulator: Copy + Default + AddAssign + Mul<Output = Self> {
    fn read(x: Input<'_>, index: usize) -> Self;
    fn write(self, y: &mut Output<'_>, index: usize);

    fn read_all(x: Input<'_>) -> Result<Vec<Self>> {
        scratch(x.len(), |index| Self::read(x, index))
    }
}

impl Accumulator for f64 {
    fn read(x: Input<'_>, index: usize) -> Self {
        x.float(index)
    }

    fn write(self, y: &mut Output<'_>, index: usize) {
        y.set_float(index, self);
    }
}

pub type Integer = Wrapping<i64>;

impl Accumulator for Integer {
    fn read(x: Input<'_>, index: usize) -> Self {
        Wrapping(x.int(index) as i64)
    }

    fn write(self, y: &mut Output<'_>, index: usize) {
        y.set_int(index, self.0.into());
    }
}

pub fn matmul(
    cx: &Context<'_>,
    matmul: &MatMul,
    a: Input<'_>,
    b: Input<'_>,
    y: &mut Output<'_>,
) -> Result<()> {
    let (shapes, transpose_b) = ([a.shape, b.shape], matmul.transpose_b);
    match y.dtype.is_float() {
        true => multiply(cx, &a.floats()?, &b.floats()?, shapes, transpose_b, y),
        false => multiply(
            cx,
            &Integer::read_all(a)?,
            &Integer::read_all(b)?,
            shapes,
            transpose_b,
            y,
        ),
    }
}

pub fn matmul_integer(cx: &Context<'_>, operands: &[Input<'_>], y: &mut Output<'_>) -> Result<()> {
    let centred = |side: usize| -> Result<Vec<Integer>> {
        let (x, zero) = (operands[side], operands[side + 2]);
        let is_per_row = side == 0 && zero.shape.len() == 1 && x.shape.len() >= 2;
        let zero_shape = if is_per_row {
            &[zero.shape[0], 1]
        } else {
            zero.shape
        };
        let mut elements = Integer::read_all(x)?;
        for (element, index) in elements
            .iter_mut()
            .zip(Offsets::broadcast(zero_shape, x.shape))
        {
            *element -= Integer::read(zero, index);
        }
        Ok(elements)
    };
    multiply(
        cx,
        &centred(0)?,
        &centred(1)?,
        [operands[0].shape, operands[1].shape],
        false,
        y,
    )
}

fn multiply<T: Accumulator>(
    cx: &Context<'_>,
    a: &[T],
    b: &[T],
    [a_shape, b_shape]: [&[usize]; 2],
    transpose_b: bool,
    y: &mut Output<'_>,
) -> Result<()> {
    let (a_batch, a_matrix) = a_shape.split_at(a_shape.len().saturating_sub(2));
    let (b_batch, b_matrix) = b_shape.split_at(b_shape.len().saturating_sub(2));
    let (rows, depth) = if let [rows, depth] = *a_matrix {
        (rows, depth)
    } else {
        (1, a_matrix[0])
    };
    let columns = if b_matrix.len() == 2 {
        b_matrix[usize::from(!transpose_b)]
    } else {
        1
    };
    if depth == 0 {
        return Ok(());
    }
    let batch = y.shape[..a_batch.len().max(b_batch.len())].to_vec();
    let mut sums = scratch(columns, |_| T::default())?;
    for (matrix, (i, j)) in Offsets::broadcast(a_batch, &batch)
        .zip(Offsets::broadcast(b_batch, &batch))
        .enumerate()
    {
        let b = &b[j * depth * columns..][..depth * columns];
        for (row, a) in a[i * rows * depth..][..rows * depth]
            .chunks(depth)
            .enumerate()
        {
            cx.checkpoint()?;
            sums.fill(T::default());
            if transpose_b {
                for (sum, b) in sums.iter_mut().zip(b.chunks(depth)) {
                    a.iter().zip(b).for_each(|(&a, &b)| *sum += a * b);
                }
            } else {
                for (&a, b) in a.iter().zip(b.chunks(columns)) {
                    sums.iter_mut().zip(b).for_each(|(sum, &b)| *sum += a * b);
                }
            }
            sums.iter()
                .enumerate()
                .for_each(|(column, sum)| sum.write(y, (matrix * rows + row) * columns + column));
        }
    }
    Ok(())
}

/// Gaussian elimination with partial pivoting.
pub fn det(cx: &Context<'_>, x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let n = x.shape[x.shape.len() - 1];
    for matrix in 0..y.len() {
        let (mut a, mut product) = (scratch(n * n, |k| x.float(matrix * n * n + k))?, 1.0);
        for column in 0..n {
            cx.checkpoint()?;
            let larger = |&i: &usize, &j: &usize| {
                a[i * n + column].abs().total_cmp(&a[j * n + column].abs())
            };
            let row = (column..n).max_by(larger).unwrap_or(column);
            (0..n).for_each(|k| a.swap(row * n + k, column * n + k));
            let pivot = a[column * n + column];
            product *= if row == column { pivot } else { -pivot };
            for below in (column + 1..n).filter(|_| pivot != 0.0) {
                let factor = a[below * n + column] / pivot;
                (column..n).for_each(|k| a[below * n + k] -= factor * a[column * n + k]);
            }
        }
        y.set_float(matrix, product);
    }
    Ok(())
}
