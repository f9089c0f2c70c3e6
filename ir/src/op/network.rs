//! Attributes of reductions, products, norms and attention.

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

    /// The positions that are reduced, ascending, given the `axes` operand if there is one. Fails
    /// as [`resolve_axes`](super::resolve_axes) does.
    pub fn axes(&self, listed: Option<&[i64]>, rank: usize) -> crate::Result<Vec<usize>> {
        match listed {
            Some(axes) if !(axes.is_empty() && self.empty_means_all) => {
                let mut positions = super::resolve_axes(axes, rank)?;
                positions.sort_unstable();
                Ok(positions)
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

/// A matrix product. Transposing here, not before, lets a backend pack weights from their file as
/// they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MatMul {
    /// Whether the last two axes of `b`, which must have them, are swapped first.
    pub transpose_b: bool,
}

impl MatMul {
    /// The product with the transpose of `b`.
    pub fn transposed_b() -> Self {
        Self { transpose_b: true }
    }
}

/// A normalisation over the trailing axes. Scale and bias broadcast to the shape of `x`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Norm {
    /// The first of the axes that share a mean and a variance.
    pub axis: i64,
    /// Added to the variance.
    pub epsilon: f32,
}

impl Norm {
    /// A normalisation over `axis` and all after it.
    pub fn new(axis: i64, epsilon: f32) -> Self {
        Self { axis, epsilon }
    }
}

/// `softmax(scale * query @ key^T + mask) @ value`.
///
/// The query is `[batch, heads, queries, depth]`, the key `[batch, key_heads, keys, depth]` and the
/// value `[batch, key_heads, keys, value_depth]`. Consecutive groups of `heads / key_heads` heads
/// share a key head. The mask has the query's element type and broadcasts to
/// `[batch, heads, queries, keys]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// Multiplies each score.
    pub scale: f32,
    /// Whether weights that come out as NaN, as those of a fully masked row do, count as 0.
    pub nan_to_zero: bool,
}

impl Attention {
    /// Attention as the formula gives it.
    pub fn new(scale: f32) -> Self {
        Self {
            scale,
            nan_to_zero: false,
        }
    }
}
