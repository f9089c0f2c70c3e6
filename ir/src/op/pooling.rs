//! Pools: a statistic of each window of an image.

use super::Window;
use super::checks::{expect_float, expect_number, ranked, required, tensor_type};
use super::properties::Schema;
use crate::error::{Result, ensure};
use crate::{DType, Fact, TensorType};

/// What a pool takes from each window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PoolOp {
    /// The greatest element inside the image, or NaN if there is one; the type's least if there is
    /// none.
    Max,
    /// The sum inside the image, over the number of taps inside the image.
    Average,
    /// The sum inside the image, over the number of taps inside the image or its padding.
    AverageWithPadding,
    /// The sum inside the image.
    Sum,
}

impl PoolOp {
    /// The operator's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Max => "MaxPool",
            Self::Average | Self::AverageWithPadding => "AveragePool",
            Self::Sum => "SumPool",
        }
    }
}

/// A pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pool {
    /// What is taken from each window.
    pub op: PoolOp,
    /// The number of taps along each spatial axis.
    pub kernel: Vec<usize>,
    /// How the window moves.
    pub window: Window,
}

impl Pool {
    /// A pool with that many taps along each spatial axis.
    pub fn new(op: PoolOp, kernel: &[usize], window: Window) -> Self {
        Self {
            op,
            kernel: kernel.to_vec(),
            window,
        }
    }
}

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Pooling<'a> {
    Pool(&'a Pool),
    ArgMaxPool { pool: &'a Pool, column_major: bool },
}

impl Pooling<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Pool(pool) => Schema::new(pool.op.name(), 1..=1),
            Self::ArgMaxPool { .. } => Schema::new("ArgMaxPool", 1..=1),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        let [x] = required(operands);
        Ok(vec![match self {
            Self::Pool(attributes) => pool(attributes, x)?,
            Self::ArgMaxPool { pool, .. } => arg_max_pool(pool, x)?,
        }])
    }
}

fn pool(pool: &Pool, x: &Fact) -> Result<Fact> {
    let dtype = if pool.op == PoolOp::Max {
        expect_number(x.dtype())?
    } else {
        expect_float(x.dtype())?
    };
    ensure!(!pool.kernel.is_empty(), "the kernel has no axes");
    let mut shape = ranked("the image", x, pool.kernel.len() + 2)?;
    pool.window.check(pool.kernel.len())?;
    for (axis, (size, &taps)) in shape[2..].iter_mut().zip(&pool.kernel).enumerate() {
        *size = pool.window.count(axis, size, &taps.into())?;
    }
    Ok(TensorType::new(dtype, shape).into())
}

fn arg_max_pool(attributes: &Pool, x: &Fact) -> Result<Fact> {
    ensure!(attributes.op == PoolOp::Max, "only a maximum has an index");
    Ok(tensor_type(DType::I64, pool(attributes, x)?.shape()).into())
}
