//! The operators that move elements where a tensor of indices says.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::family::Indexing;
use tindra_ir::op::{BinaryOp, resolve_axis};

use super::KernelCall;
use super::scalar::{binary_float, binary_int};
use crate::element::{Input, Output};
use crate::walk::{AxisView, Offsets, position, strides};

pub fn run(call: &KernelCall<'_>, op: Indexing) -> Result<Vec<Tensor>> {
    call.fill(|y| match op {
        Indexing::Gather { axis } => gather(axis, call.required(), y),
        Indexing::GatherNd { batch_dims } => gather_nd(batch_dims, call.required(), y),
        Indexing::GatherElements { axis } => gather_elements(axis, call.required(), y),
        Indexing::ScatterElements { .. } | Indexing::ScatterNd { .. } => {
            let [x, indices, updates] = call.required();
            y.copy(0, x, 0, x.len())?;
            scatter(op, [indices, updates], y)
        }
    })
}

fn gather(axis: i64, [x, indices]: [Input<'_>; 2], y: &mut Output<'_>) -> Result<()> {
    let AxisView { outer, size, inner } = AxisView::new(x.shape, axis)?;
    let count = indices.len();
    for k in 0..count {
        let picked = position(indices.int(k), size)?;
        for row in 0..outer {
            let to = (row * count + k) * inner;
            let from = (row * size + picked) * inner;
            y.copy(to, x, from, inner)?;
        }
    }
    Ok(())
}

/// The row-major offset, within `shape`, of the coordinates that make up row `row` of `indices`.
fn locate(indices: Input<'_>, row: usize, shape: &[usize]) -> Result<usize> {
    let mut offset = 0;
    for (axis, &size) in shape.iter().enumerate() {
        let coordinate = indices.int(row * shape.len() + axis);
        offset = offset * size + position(coordinate, size)?;
    }
    Ok(offset)
}

fn gather_nd(batch_dims: usize, [x, indices]: [Input<'_>; 2], y: &mut Output<'_>) -> Result<()> {
    let last = indices.shape.len() - 1;
    let (indexed_shape, slice_shape) = x.shape[batch_dims..].split_at(indices.shape[last]);
    let slice_length: usize = slice_shape.iter().product();
    let slices_per_batch: usize = indexed_shape.iter().product();
    let rows_per_batch: usize = indices.shape[batch_dims..last].iter().product();
    for row in 0..y.len() / slice_length {
        let batch = row / rows_per_batch;
        let slice = batch * slices_per_batch + locate(indices, row, indexed_shape)?;
        y.copy(row * slice_length, x, slice * slice_length, slice_length)?;
    }
    Ok(())
}

/// For each index, the offset of the element that it stands for in a tensor of this shape.
fn element_offsets(
    axis: i64,
    shape: &[usize],
    indices: Input<'_>,
) -> Result<impl Iterator<Item = Result<usize>>> {
    let axis = resolve_axis(axis, shape.len())?;
    // Along `axis` the index moves through the tensor, and along the others the walk itself does.
    let mut steps = strides(shape);
    let axis_stride = steps[axis] as usize;
    steps[axis] = 0;
    let bases = Offsets::new(indices.shape, &steps, 0);
    let offset = move |(k, base)| Ok(base + position(indices.int(k), shape[axis])? * axis_stride);
    Ok(bases.enumerate().map(offset))
}

fn gather_elements(axis: i64, [x, indices]: [Input<'_>; 2], y: &mut Output<'_>) -> Result<()> {
    for (index, offset) in element_offsets(axis, x.shape, indices)?.enumerate() {
        y.cx.tick(2)?;
        y.set_bits(index, x.bits(offset?));
    }
    Ok(())
}

/// Applies a scatter's updates to `y`, which holds its first operand.
pub fn scatter(op: Indexing, [indices, updates]: [Input<'_>; 2], y: &mut Output<'_>) -> Result<()> {
    let shape = y.shape.clone();
    match op {
        Indexing::ScatterElements { axis, combine } => {
            let mut offsets = element_offsets(axis, &shape, indices)?;
            apply_updates(combine, updates, &mut offsets, y)
        }
        Indexing::ScatterNd { combine } => {
            let indexed_axes = indices.shape[indices.shape.len() - 1];
            let (indexed_shape, slice_shape) = shape.split_at(indexed_axes);
            let slice_length: usize = slice_shape.iter().product();
            let mut offsets = (0..updates.len()).map(|index| {
                let slice = locate(indices, index / slice_length, indexed_shape)?;
                Ok(slice * slice_length + index % slice_length)
            });
            apply_updates(combine, updates, &mut offsets, y)
        }
        _ => unreachable!("a gather updates nothing"),
    }
}

fn apply_updates(
    combine: Option<BinaryOp>,
    updates: Input<'_>,
    offsets: &mut dyn Iterator<Item = Result<usize>>,
    y: &mut Output<'_>,
) -> Result<()> {
    for (index, offset) in offsets.enumerate() {
        y.cx.tick(4)?;
        let offset = offset?;
        let old = y.written(updates);
        match combine {
            None => y.set_bits(offset, updates.bits(index)),
            Some(op) if y.dtype.is_float() => y.set_float(
                offset,
                binary_float(op, old.float(offset), updates.float(index))?,
            ),
            Some(op) => y.set_int(offset, binary_int(op, old.int(offset), updates.int(index))?),
        }
    }
    Ok(())
}
