//! The operators that move elements where a tensor of indices says.

use super::checks::{
    expect_indices, expect_shape, like, of_rank, ranked, required, same_dtype, unify,
};
use super::properties::Schema;
use super::{BinaryOp, resolve_axis};
use crate::error::{Result, ensure, invalid};
use crate::{Dim, Fact, TensorType};

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Indexing {
    Gather {
        axis: i64,
    },
    GatherNd {
        batch_dims: usize,
    },
    GatherElements {
        axis: i64,
    },
    ScatterElements {
        axis: i64,
        combine: Option<BinaryOp>,
    },
    ScatterNd {
        combine: Option<BinaryOp>,
    },
}

impl Indexing {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Gather { .. } => Schema::new("Gather", 2..=2),
            Self::GatherNd { .. } => Schema::new("GatherND", 2..=2),
            Self::GatherElements { .. } => Schema::new("GatherElements", 2..=2),
            Self::ScatterElements { .. } => Schema::new("ScatterElements", 3..=3),
            Self::ScatterNd { .. } => Schema::new("ScatterND", 3..=3),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        let [x, indices] = required(operands);
        expect_indices("indices", indices)?;
        Ok(vec![match self {
            Self::Gather { axis } => gather(x, indices, axis)?,
            Self::GatherNd { batch_dims } => gather_nd(x, indices, batch_dims)?,
            Self::GatherElements { axis } => gather_elements(x, indices, axis)?,
            Self::ScatterElements { axis, combine } => {
                scatter(operands, combine, &gather_elements(x, indices, axis)?)?
            }
            Self::ScatterNd { combine } => scatter(operands, combine, &gather_nd(x, indices, 0)?)?,
        }])
    }
}

fn gather(x: &Fact, indices: &Fact, axis: i64) -> Result<Fact> {
    let (Some(x_shape), Some(index_shape)) = (x.shape(), indices.shape()) else {
        return Ok(of_rank(x.dtype(), None));
    };
    let axis = resolve_axis(axis, x_shape.len())?;
    let shape = [&x_shape[..axis], index_shape, &x_shape[axis + 1..]].concat();
    let ty = TensorType::new(x.dtype(), shape);
    Ok(Fact::with_elements(ty, gathered_elements(x, indices)))
}

/// The elements that known indices pick from a known vector, such as a shape.
fn gathered_elements(x: &Fact, indices: &Fact) -> Option<Vec<Dim>> {
    if x.rank() != Some(1) {
        return None;
    }
    let elements = x.elements()?;
    let pick = |index: &Dim| {
        let position = resolve_axis(index.fixed()?, elements.len()).ok()?;
        Some(elements[position].clone())
    };
    indices.elements()?.iter().map(pick).collect()
}

fn gather_nd(x: &Fact, indices: &Fact, batch_dims: usize) -> Result<Fact> {
    let (Some(x_shape), Some(index_shape)) = (x.shape(), indices.shape()) else {
        return Ok(of_rank(x.dtype(), None));
    };
    let misfit = || {
        invalid!(
            "indices {index_shape:?} with {batch_dims} batch axes do not suit data {x_shape:?}"
        )
    };
    // The last axis of the indices holds one coordinate for each indexed axis of `x`.
    let (indexed_axes, outer) = index_shape.split_last().ok_or_else(misfit)?;
    if batch_dims > outer.len() {
        return Err(misfit());
    }
    let Some(indexed_axes) = indexed_axes.size() else {
        return Ok(of_rank(x.dtype(), None));
    };
    let first_inner = batch_dims.saturating_add(indexed_axes);
    let inner = x_shape.get(first_inner..).ok_or_else(misfit)?;
    for axis in 0..batch_dims {
        unify("batch axes", &x_shape[axis], &outer[axis])?;
    }
    Ok(TensorType::new(x.dtype(), [outer, inner].concat()).into())
}

fn gather_elements(x: &Fact, indices: &Fact, axis: i64) -> Result<Fact> {
    let Some(rank) = x.rank().or(indices.rank()) else {
        return Ok(of_rank(x.dtype(), None));
    };
    let x_shape = ranked("the data", x, rank)?;
    let index_shape = ranked("the indices", indices, rank)?;
    let axis = resolve_axis(axis, rank)?;
    let fits = (0..rank).all(|k| k == axis || !x_shape[k].is_below(&index_shape[k]));
    ensure!(
        fits,
        "indices of shape {index_shape:?} exceed data of shape {x_shape:?}"
    );
    Ok(TensorType::new(x.dtype(), index_shape).into())
}

/// `gathered` is what the matching gather would give. The updates must have its shape.
fn scatter(operands: &[&Fact], combine: Option<BinaryOp>, gathered: &Fact) -> Result<Fact> {
    use BinaryOp::{Add, Div, Max, Min, Mul, Sub};
    let [x, _indices, updates] = required(operands);
    let dtype = same_dtype(&[x, updates])?;
    if let Some(op) = combine {
        let can_combine = matches!(op, Add | Sub | Mul | Div | Min | Max) && dtype.bits() >= 8;
        ensure!(can_combine, "cannot combine {dtype} by {combine:?}");
    }
    if let Some(shape) = gathered.shape() {
        expect_shape("the updates", updates, shape)?;
    }
    Ok(like(x))
}
