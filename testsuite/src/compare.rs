//! Comparing a result with the expected one.

use tindra_ir::{DType, Tensor, Value};

use crate::cases::Checked;

#[derive(Clone, Copy)]
pub(crate) struct Tolerance {
    pub(crate) relative: f64,
    pub(crate) absolute: f64,
}

impl Tolerance {
    fn usual(dtype: DType) -> Self {
        let both = match dtype {
            DType::F64 => 1e-10,
            DType::F32 => 1e-5,
            DType::F16 => 2e-3,
            DType::BF16 => 2e-2,
            _ => 0.0,
        };
        Self {
            relative: both,
            absolute: both,
        }
    }

    fn admits(self, actual: f64, expected: f64) -> bool {
        let is_near = expected.is_finite()
            && (actual - expected).abs() <= self.absolute + self.relative * expected.abs();
        actual == expected || (actual.is_nan() && expected.is_nan()) || is_near
    }
}

pub(crate) fn compare(actual: &Value, expected: &Value, tolerance: Option<Tolerance>) -> Checked {
    match (actual, expected) {
        (Value::None, Value::None) => Ok(()),
        (_, Value::Tensor(expected)) => compare_tensors(actual.tensor()?, expected, tolerance),
        (Value::Sequence(a, actual), Value::Sequence(b, expected))
            if a == b && actual.len() == expected.len() =>
        {
            actual
                .iter()
                .zip(&**expected)
                .try_for_each(|(actual, expected)| compare_tensors(actual, expected, tolerance))
        }
        _ => Err(format!("got {actual:?}, but expected {expected:?}").into()),
    }
}

fn compare_tensors(actual: &Tensor, expected: &Tensor, tolerance: Option<Tolerance>) -> Checked {
    let (dtype, shape) = (expected.dtype(), expected.shape());
    if (actual.dtype(), actual.shape()) != (dtype, shape) {
        return Err(format!(
            "got {}{:?}, but expected {dtype}{shape:?}",
            actual.dtype(),
            actual.shape()
        )
        .into());
    }
    if actual == expected {
        return Ok(());
    }
    let tolerance = tolerance
        .filter(|_| dtype.is_float())
        .unwrap_or(Tolerance::usual(dtype));
    let mut pairs = actual
        .to_floats()?
        .into_iter()
        .zip(expected.to_floats()?)
        .enumerate();
    match pairs.find(|&(_, (actual, expected))| !tolerance.admits(actual, expected)) {
        Some((at, (actual, expected))) => {
            Err(format!("element {at} of {shape:?} is {actual}, not {expected}").into())
        }
        None if dtype.is_float() => Ok(()),
        None => Err("integers differ in bits that a float does not hold".into()),
    }
}
