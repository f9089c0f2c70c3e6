//! The operators that move elements where a tensor of indices says.

use tindra_backend::Result;
use tindra_ir::op::{BinaryOp, resolve_axis};

use super::scalar::{binary_float, binary_int};
use crate::element::{Input, Output};
use crate::walk::{Around, Offsets, position, strides};

pub fn gather(axis: i64, x: Input<'_>, indices: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let Around { outer, size, inner } = Around::new(x.shape, axis)?;
    let count = indices.len();
    for k in 0..count {
        let from = position(indices.int(k), size)?;
        (0..outer).for_each(|row| {
            y.copy(
                (row * count + k) * inner,
                x,
                (row * size + from) * inner,
                inner,
            )
        });
    }
    Ok(())
}

/// The row-major offset, within `shape`, of the coordinates that make up row `row` of `indices`.
fn locate(indices: Input<'_>, row: usize, shape: &[usize]) -> Result<usize> {
    let mut axes = shape.iter().enumerate();
    axes.try_fold(0, |offset, (k, &size)| {
        Ok(offset * size + position(indices.int(row * shape.len() + k), size)?)
    })
}

pub fn gather_nd(
    batch_dims: usize,
    x: Input<'_>,
    indices: Input<'_>,
    y: &mut Output<'_>,
) -> Result<()> {
    let last = indices.shape.len() - 1;
    let (indexed, inner) = x.shape[batch_dims..].split_at(indices.shape[last]);
    let (slices, inner): (usize, usize) = (indexed.iter().product(), inner.iter().product());
    let per_batch: usize = indices.shape[batch_dims..last].iter().product();
    for row in 0..y.len() / inner {
        y.copy(
            row * inner,
            x,
            (row / per_batch * slices + locate(indices, row, indexed)?) * inner,
            inner,
        );
    }
    Ok(())
}

/// For each index, the offset in `x` of the element that it stands for.
fn elements(
    axis: i64,
    x: Input<'_>,
    indices: Input<'_>,
) -> Result<impl Iterator<Item = Result<usize>>> {
    let (axis, mut steps) = (resolve_axis(axis, x.shape.len())?, strides(x.shape));
    let step = std::mem::take(&mut steps[axis]) as usize;
    let offset = move |(k, base)| Ok(base + position(indices.int(k), x.shape[axis])? * step);
    Ok(Offsets::new(indices.shape, &steps, 0)
        .enumerate()
        .map(offset))
}

pub fn gather_elements(
    axis: i64,
    x: Input<'_>,
    indices: Input<'_>,
    y: &mut Output<'_>,
) -> Result<()> {
    for (index, offset) in elements(axis, x, indices)?.enumerate() {
        y.set_bits(index, x.bits(offset?));
    }
    Ok(())
}

fn scatter(
    combine: Option<BinaryOp>,
    [x, updates]: [Input<'_>; 2],
    offsets: &mut dyn Iterator<Item = Result<usize>>,
    y: &mut Output<'_>,
) -> Result<()> {
    y.copy(0, x, 0, x.len());
    for (index, offset) in offsets.enumerate() {
        let (offset, old) = (offset?, y.written(x));
        match combine {
            None => y.set_bits(offset, updates.bits(index)),
            Some(op) if x.dtype.is_float() => y.set_float(
                offset,
                binary_float(op, old.float(offset), updates.float(index))?,
            ),
            Some(op) => y.set_int(offset, binary_int(op, old.int(offset), updates.int(index))?),
        }
    }
    Ok(())
}

pub fn scatter_elements(
    axis: i64,
    combine: Option<BinaryOp>,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    scatter(
        combine,
        [operands[0], operands[2]],
        &mut elements(axis, operands[0], operands[1])?,
        y,
    )
}

pub fn scatter_nd(
    combine: Option<BinaryOp>,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    let (x, indices, updates) = (operands[0], operands[1], operands[2]);
    let (indexed, inner) = x.shape.split_at(indices.shape[indices.shape.len() - 1]);
    let inner: usize = inner.iter().product();
    let offset =
        |index: usize| Ok(locate(indices, index / inner, indexed)? * inner + index % inner);
    scatter(
        combine,
        [x, updates],
        &mut (0..updates.len()).map(offset),
        y,
    )
}
