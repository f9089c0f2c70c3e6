use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::checks::required;
use super::movement::expand;
use super::properties::Schema;
use crate::error::{Result, ensure};
use crate::{DType, Fact, TensorType};

/// What random numbers are drawn from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distribution {
    /// Uniform from 0 up to but without 1.
    Uniform,
    /// Normal, with mean 0 and variance 1.
    Normal,
}

/// A stream of random tensors. Each run draws the next; clones share the stream.
#[derive(Clone)]
pub struct Random {
    /// What is drawn from.
    pub distribution: Distribution,
    /// The type of the result: `f32` or `f64`.
    pub dtype: DType,
    /// With a seed, the stream is the same each time that the operator is made.
    pub seed: Option<f32>,
    draws: Arc<AtomicU64>,
}

impl Random {
    pub(super) const SCHEMA: Schema<'static> = Schema::new("Random", 1..=1).with_effect();

    /// A stream from which nothing has been drawn.
    pub fn new(distribution: Distribution, dtype: DType, seed: Option<f32>) -> Self {
        Self {
            distribution,
            dtype,
            seed,
            draws: Arc::default(),
        }
    }

    /// Counts a draw, and gives the number of those before it.
    pub fn next_draw(&self) -> u64 {
        self.draws.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn infer(&self, operands: &[&Fact]) -> Result<Fact> {
        let [shape] = required(operands);
        ensure!(
            matches!(self.dtype, DType::F32 | DType::F64),
            "cannot draw elements of type {}",
            self.dtype
        );
        expand(&TensorType::scalar(self.dtype).into(), shape)
    }
}

impl PartialEq for Random {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.draws, &other.draws)
            && (self.distribution, self.dtype) == (other.distribution, other.dtype)
    }
}

impl fmt::Debug for Random {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?}, {}, seed: {:?}",
            self.distribution, self.dtype, self.seed
        )
    }
}
