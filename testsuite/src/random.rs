//! Seeded numbers that are the same on every machine and in every version, so that a case never
//! changes under a backend.

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use tindra_backend::Run;
use tindra_ir::op::Cast;
use tindra_ir::{Bindings, DType, Op, Tensor, Value};

use crate::cases::Checked;

/// Only raw bits come from the library: SplitMix64 fixes those, whereas a library's ranges and
/// distributions may change between its versions.
pub(crate) struct Random(SplitMix64);

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        Self(SplitMix64::seed_from_u64(seed))
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        (self.0.next_u64() % bound as u64) as usize
    }

    pub(crate) fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub(crate) fn between(&mut self, low: f64, high: f64) -> f64 {
        // An `f64` holds 53 bits exactly.
        let bits = self.0.next_u64() >> 11;
        low + (high - low) * bits as f64 / (1u64 << 53) as f64
    }

    /// Floats between `low` and `high`.
    pub(crate) fn floats(&mut self, shape: &[usize], low: f64, high: f64) -> Checked<Tensor> {
        let numbers = (0..shape.iter().product())
            .map(|_| self.between(low, high) as f32)
            .collect();
        Ok(Tensor::from_vec(shape, numbers)?)
    }
}

/// A tensor of `dtype` with these numbers, converted as `Cast` converts them.
pub(crate) fn convert(shape: &[usize], numbers: Vec<f64>, dtype: DType) -> Checked<Tensor> {
    let numbers = Value::from(Tensor::from_vec(shape, numbers)?);
    let cast = Op::Cast(Cast::to(dtype));
    let no_sizes = Bindings::new();
    let mut results =
        tindra_interpreter::evaluate(&cast, &[numbers], &no_sizes, usize::MAX, &Run::default())?;
    Ok(results.remove(0).into_tensor()?)
}
