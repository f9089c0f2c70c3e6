//! Softmax and the norms, which scale each element by a statistic of those along some axes.

use super::checks::{expect_broadcasts_to, expect_float, like, required, same_dtype};
use super::properties::Schema;
use super::resolve_axis;
use crate::{Fact, Result};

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

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Normalization<'a> {
    Softmax { axis: i64 },
    LayerNorm(&'a Norm),
    RmsNorm(&'a Norm),
}

impl Normalization<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::Softmax { .. } => Schema::new("Softmax", 1..=1),
            Self::LayerNorm(_) => Schema::new("LayerNorm", 1..=3),
            Self::RmsNorm(_) => Schema::new("RmsNorm", 1..=2),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(vec![match self {
            Self::Softmax { axis } => normalize(axis, operands)?,
            Self::LayerNorm(norm) | Self::RmsNorm(norm) => normalize(norm.axis, operands)?,
        }])
    }
}

/// The result is like the first operand, to which any others must broadcast.
fn normalize(axis: i64, operands: &[&Fact]) -> Result<Fact> {
    let [x] = required(operands);
    expect_float(same_dtype(operands)?)?;
    if let Some(shape) = x.shape() {
        resolve_axis(axis, shape.len())?;
        for parameter in &operands[1..] {
            expect_broadcasts_to("a scale or bias", parameter, shape)?;
        }
    }
    Ok(like(x))
}
