//! Comparing a result with the expected one.

use tindra_ir::{DType, Tensor, Value};

use crate::cases::Checked;

#[derive(Clone, Copy)]
pub(crate) struct Tolerance {
    pub(crate) relative: f64,
    pub(crate) absolute: f64,
}

impl Tolerance {
    fn default_for(dtype: DType) -> Self {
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
        if actual == expected || (actual.is_nan() && expected.is_nan()) {
            return true;
        }
        let allowed = self.absolute + self.relative * expected.abs();
        expected.is_finite() && (actual - expected).abs() <= allowed
    }
}

pub(crate) fn compare(actual: &Value, expected: &Value, tolerance: Option<Tolerance>) -> Checked {
    match (actual, expected) {
        (Value::None, Value::None) => Ok(()),
        (Value::Map(actual), Value::Map(expected)) => {
            compare_tensors(actual.keys(), expected.keys(), tolerance)?;
            compare_tensors(actual.values(), expected.values(), tolerance)
        }
        (_, Value::Tensor(expected)) => compare_tensors(actual.tensor()?, expected, tolerance),
        (Value::Sequence(actual_dtype, actual), Value::Sequence(expected_dtype, expected))
            if actual_dtype == expected_dtype && actual.len() == expected.len() =>
        {
            for (actual, expected) in actual.iter().zip(expected.iter()) {
                compare_tensors(actual, expected, tolerance)?;
            }
            Ok(())
        }
        _ => Err(format!("got {actual:?}, but expected {expected:?}").into()),
    }
}

fn compare_tensors(actual: &Tensor, expected: &Tensor, tolerance: Option<Tolerance>) -> Checked {
    let dtype = expected.dtype();
    let shape = expected.shape();
    if dtype == DType::String {
        let differ = || format!("got {actual:?}, but expected {expected:?}").into();
        return if actual == expected {
            Ok(())
        } else {
            Err(differ())
        };
    }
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

    // A declared tolerance applies only to floats.
    let tolerance = match tolerance {
        Some(declared) if dtype.is_float() => declared,
        _ => Tolerance::default_for(dtype),
    };
    let pairs = actual.to_floats()?.into_iter().zip(expected.to_floats()?);
    for (index, (actual, expected)) in pairs.enumerate() {
        if !tolerance.admits(actual, expected) {
            return Err(format!("element {index} of {shape:?} is {actual}, not {expected}").into());
        }
    }
    // Large integers that are unequal can round to the same `f64`.
    if !dtype.is_float() {
        return Err("integers differ in bits that a float does not hold".into());
    }
    Ok(())
}
