//! Reductions and running totals.

use super::axes::{rank_without, resolve_axis_set};
use super::checks::{axis_count, axis_of, expect_float, expect_number, like, of_rank, required};
use super::properties::Schema;
use crate::{DType, Dim, Fact, Result, TensorType};

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum; 0 of nothing.
    Sum,
    /// The sum over the count.
    Mean,
    /// The product; 1 of nothing.
    Product,
    /// The least, or NaN if there is one; the type's greatest of nothing.
    Min,
    /// The greatest, or NaN if there is one; the type's least of nothing.
    Max,
}

impl ReduceOp {
    /// The operator's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "ReduceSum",
            Self::Mean => "ReduceMean",
            Self::Product => "ReduceProd",
            Self::Min => "ReduceMin",
            Self::Max => "ReduceMax",
        }
    }
}

/// A reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reduce {
    /// How elements are combined.
    pub op: ReduceOp,
    /// Whether reduced axes stay, with size 1.
    pub keep_dims: bool,
    /// Whether an empty list of axes means all of them, rather than none.
    pub empty_means_all: bool,
}

impl Reduce {
    /// A reduction of exactly the listed axes.
    pub fn new(op: ReduceOp, keep_dims: bool) -> Self {
        Self {
            op,
            keep_dims,
            empty_means_all: false,
        }
    }

    /// The positions that are reduced, ascending, given the `axes` operand if there is one. An
    /// axis that is listed twice counts once. Fails if one is out of range.
    pub fn axes(&self, listed: Option<&[i64]>, rank: usize) -> crate::Result<Vec<usize>> {
        match listed {
            Some(axes) if !(axes.is_empty() && self.empty_means_all) => {
                resolve_axis_set(axes, rank)
            }
            _ => Ok((0..rank).collect()),
        }
    }
}

/// How running totals combine elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CumulateOp {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The logarithm of the sum of exponentials, without overflow.
    LogSumExp,
}

impl CumulateOp {
    /// The operator's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "CumSum",
            Self::Product => "CumProd",
            Self::LogSumExp => "LogCumSumExp",
        }
    }
}

/// Running totals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cumulate {
    /// How elements are combined.
    pub op: CumulateOp,
    /// Whether an element is left out of its own total.
    pub exclusive: bool,
    /// Whether the totals run from the end.
    pub reverse: bool,
}

impl Cumulate {
    /// Totals from the start up to and with each element.
    pub fn new(op: CumulateOp) -> Self {
        Self {
            op,
            exclusive: false,
            reverse: false,
        }
    }
}

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Reduction<'a> {
    Reduce(&'a Reduce),
    Cumulate(&'a Cumulate),
}

impl Reduction<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Reduce(reduce) => Schema::new(reduce.op.name(), 1..=2),
            Self::Cumulate(cumulate) => Schema::new(cumulate.op.name(), 2..=2),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(vec![match self {
            Self::Reduce(attributes) => reduce(attributes, operands)?,
            Self::Cumulate(attributes) => cumulate(attributes, required(operands))?,
        }])
    }
}

fn reduce(reduce: &Reduce, operands: &[&Fact]) -> Result<Fact> {
    let [x] = required(operands);
    let axes = operands.get(1).copied();
    let dtype = x.dtype();
    let takes_bools = matches!(reduce.op, ReduceOp::Min | ReduceOp::Max);
    if !(dtype == DType::Bool && takes_bools) {
        expect_number(dtype)?;
    }
    let axis_count = axis_count(axes)?;
    let Some(x_shape) = x.shape() else {
        let is_scalar = axes.is_none() && !reduce.keep_dims;
        return Ok(of_rank(dtype, is_scalar.then_some(0)));
    };
    let rank = x_shape.len();
    let known_axes = axes.and_then(Fact::ints);
    // Axes that are computed at run time leave at most the rank known.
    if axes.is_some() && known_axes.is_none() {
        let result_rank = if reduce.keep_dims {
            Some(rank)
        } else {
            rank_without(rank, axis_count)
        };
        return Ok(of_rank(dtype, result_rank));
    }
    let reduced = reduce.axes(known_axes.as_deref(), rank)?;
    let mut shape = Vec::new();
    for (axis, size) in x_shape.iter().enumerate() {
        if !reduced.contains(&axis) {
            shape.push(size.clone());
        } else if reduce.keep_dims {
            shape.push(Dim::from(1));
        }
    }
    // Graphs compute sizes as the sum or the product of other sizes.
    let is_total = reduced.len() == rank;
    let elements = match (reduce.op, x.elements()) {
        (ReduceOp::Sum, Some(sizes)) if is_total => Some(vec![sizes.into_iter().sum()]),
        (ReduceOp::Product, Some(sizes)) if is_total => Some(vec![sizes.into_iter().product()]),
        _ => None,
    };
    Ok(Fact::with_elements(TensorType::new(dtype, shape), elements))
}

fn cumulate(cumulate: &Cumulate, [x, axis]: [&Fact; 2]) -> Result<Fact> {
    if cumulate.op == CumulateOp::LogSumExp {
        expect_float(x.dtype())?;
    } else {
        expect_number(x.dtype())?;
    }
    axis_of(x, axis)?;
    Ok(like(x))
}
