//! Seeded numbers that are the same on every machine and in every version, so that a case never
//! changes under a backend.

use tindra_backend::Run;
use tindra_ir::op::Cast;
use tindra_ir::{Bindings, DType, Op, Tensor, Value};

use crate::cases::Checked;

/// SplitMix64.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub(crate) fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub(crate) fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Floats between `low` and `high`.
    pub(crate) fn floats(&mut self, shape: &[usize], low: f64, high: f64) -> Checked<Tensor> {
        let numbers = (0..shape.iter().product())
            .map(|_| self.between(low, high) as f32)
            .collect();
        Ok(Tensor::from_vec(shape, numbers)?)
    }
}

/// The nearest values of another type.
pub(crate) fn convert(shape: &[usize], numbers: Vec<f64>, dtype: DType) -> Checked<Tensor> {
    let numbers = Value::from(Tensor::from_vec(shape, numbers)?);
    let cast = Op::Cast(Cast::to(dtype));
    let mut results = tindra_interpreter::evaluate(
        &cast,
        &[numbers],
        &Bindings::new(),
        usize::MAX,
        &Run::default(),
    )?;
    Ok(results.remove(0).into_tensor()?)
}
