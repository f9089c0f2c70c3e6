use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::DType;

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
