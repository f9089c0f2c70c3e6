//! Linear algebra: matrix products, determinants and Fourier transforms.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::MatMul;
use tindra_ir::op::family::Linear;

use super::accumulator::{Accumulator, Integer};
use super::{KernelCall, fourier};
use crate::context::{NodeContext, Scratch};
use crate::element::{Input, Output};
use crate::walk::Offsets;

/// The most products that are summed between two ticks.
const RUN: usize = 4096;

pub fn run(call: &KernelCall<'_>, op: Linear<'_>) -> Result<Vec<Tensor>> {
    call.fill(|y| match op {
        Linear::MatMul(attributes) if y.dtype.is_float() => matmul::<f64>(call, attributes, y),
        Linear::MatMul(attributes) => matmul::<Integer>(call, attributes, y),
        Linear::MatMulInteger => matmul_integer(call, y),
        Linear::Det => det(call, y),
        Linear::Dft { inverse, onesided } => fourier::dft(call, inverse, onesided, y),
    })
}

fn matmul<T: Accumulator>(
    call: &KernelCall<'_>,
    matmul: &MatMul,
    y: &mut Output<'_>,
) -> Result<()> {
    let [a, b] = call.required();
    let shapes = [a.shape, b.shape];
    let a = T::read_all(call.cx, a)?;
    let b = T::read_all(call.cx, b)?;
    multiply(call.cx, &a, &b, shapes, matmul.transpose_b, y)
}

fn matmul_integer(call: &KernelCall<'_>, y: &mut Output<'_>) -> Result<()> {
    let [a, b, a_zero, b_zero] = call.required();
    let shapes = [a.shape, b.shape];
    // A vector of zero points for `a` has one for each row, so it broadcasts as a column.
    let a = match *a_zero.shape {
        [rows] if a.shape.len() >= 2 => less_zero_points(call.cx, a, a_zero, &[rows, 1])?,
        _ => less_zero_points(call.cx, a, a_zero, a_zero.shape)?,
    };
    let b = less_zero_points(call.cx, b, b_zero, b_zero.shape)?;
    multiply(call.cx, &a, &b, shapes, false, y)
}

fn less_zero_points<'c>(
    cx: &NodeContext<'c>,
    x: Input<'_>,
    zero: Input<'_>,
    zero_shape: &[usize],
) -> Result<Scratch<'c, Integer>> {
    let mut elements = Integer::read_all(cx, x)?;
    let zero_offsets = Offsets::broadcast(zero_shape, x.shape);
    for (element, offset) in elements.iter_mut().zip(zero_offsets) {
        cx.tick(2)?;
        *element -= Integer::read(zero, offset);
    }
    Ok(elements)
}

/// Multiplies each `M x K` matrix of `a` by a `K x N` matrix of `b`.
fn multiply<T: Accumulator>(
    cx: &NodeContext<'_>,
    a: &[T],
    b: &[T],
    [a_shape, b_shape]: [&[usize]; 2],
    transpose_b: bool,
    y: &mut Output<'_>,
) -> Result<()> {
    // A vector counts as one row of `a`, or as one column of `b`.
    let (a_batch, a_matrix) = a_shape.split_at(a_shape.len().saturating_sub(2));
    let (b_batch, b_matrix) = b_shape.split_at(b_shape.len().saturating_sub(2));
    let (m, k) = match *a_matrix {
        [m, k] => (m, k),
        _ => (1, a_matrix[0]),
    };
    let n = match *b_matrix {
        [n, _] if transpose_b => n,
        [_, n] => n,
        _ => 1,
    };
    if k == 0 {
        return Ok(());
    }
    let batch = &y.shape[..a_batch.len().max(b_batch.len())];
    let pairs = Offsets::broadcast(a_batch, batch).zip(Offsets::broadcast(b_batch, batch));
    let mut sums = cx.scratch(n, |_| T::default())?;
    for (matrix, (a_index, b_index)) in pairs.enumerate() {
        let a = &a[a_index * m * k..][..m * k];
        let b = &b[b_index * k * n..][..k * n];
        for (row, a_row) in a.chunks(k).enumerate() {
            sums.fill(T::default());
            // Either way, the innermost loop runs along the memory of `b`.
            if transpose_b {
                for (sum, b_column) in sums.iter_mut().zip(b.chunks(k)) {
                    for (a_part, b_part) in a_row.chunks(RUN).zip(b_column.chunks(RUN)) {
                        cx.tick(1 + a_part.len() / 2)?;
                        for (&a, &b) in a_part.iter().zip(b_part) {
                            *sum += a * b;
                        }
                    }
                }
            } else {
                for (&a, b_row) in a_row.iter().zip(b.chunks(n)) {
                    for (sums, b_part) in sums.chunks_mut(RUN).zip(b_row.chunks(RUN)) {
                        cx.tick(1 + b_part.len() / 4)?;
                        for (sum, &b) in sums.iter_mut().zip(b_part) {
                            *sum += a * b;
                        }
                    }
                }
            }
            for (column, sum) in sums.iter().enumerate() {
                cx.tick(1)?;
                sum.write(y, (matrix * m + row) * n + column);
            }
        }
    }
    Ok(())
}

/// Gaussian elimination with partial pivoting.
fn det(call: &KernelCall<'_>, y: &mut Output<'_>) -> Result<()> {
    let [x] = call.required();
    let n = x.shape[x.shape.len() - 1];
    for matrix in 0..y.len() {
        let mut a = call.cx.scratch(n * n, |k| x.float(matrix * n * n + k))?;
        let mut determinant = 1.0;
        for column in 0..n {
            call.cx.tick(2 * n)?;
            // Bring the row with the largest entry to the diagonal. A swap changes the sign.
            let magnitude = |row: usize| a[row * n + column].abs();
            let by_magnitude = |&i: &usize, &j: &usize| magnitude(i).total_cmp(&magnitude(j));
            let row = (column..n).max_by(by_magnitude).unwrap_or(column);
            for k in 0..n {
                a.swap(row * n + k, column * n + k);
            }
            let pivot = a[column * n + column];
            determinant *= if row == column { pivot } else { -pivot };
            if pivot == 0.0 {
                continue;
            }
            // Clear the column below the diagonal.
            for below in column + 1..n {
                call.cx.tick(n)?;
                let factor = a[below * n + column] / pivot;
                for k in column..n {
                    a[below * n + k] -= factor * a[column * n + k];
                }
            }
        }
        y.set_float(matrix, determinant);
    }
    Ok(())
}
