//! Whether an output is the expected one, by the rule of ONNX's own test runner.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use tindra::ir::{Map, Op, TensorType};
use tindra::{Tensor, Value};

use crate::numbers::{compute, floats, key_names};

#[derive(Clone, Copy)]
pub struct Tolerances {
    rtol: f64,
    atol: f64,
    /// The most that the norm of an output's errors may be, over the norm of its expected elements.
    relative_l2: Option<f64>,
}

impl Default for Tolerances {
    fn default() -> Self {
        Self {
            rtol: 1e-3,
            atol: 1e-7,
            relative_l2: None,
        }
    }
}

impl Tolerances {
    /// Reads a case's `data.json`, which may hold other things too.
    pub fn parse(json: &str) -> Result<Self> {
        let fields: serde_json::Map<_, _> = serde_json::from_str(json)?;
        let field = |name: &str| {
            let Some(value) = fields.get(name) else {
                return Ok(None);
            };
            match value.as_f64() {
                Some(number) if number >= 0.0 => Ok(Some(number)),
                _ => bail!("{name} must be a number that is not negative, but is {value}"),
            }
        };
        let usual = Self::default();
        Ok(Self {
            rtol: field("rtol")?.unwrap_or(usual.rtol),
            atol: field("atol")?.unwrap_or(usual.atol),
            relative_l2: field("relative_l2")?,
        })
    }

    pub fn compare(&self, actual: &Value, expected: &Value) -> Result<()> {
        match (actual, expected) {
            (Value::Tensor(actual), Value::Tensor(expected)) => {
                self.compare_tensors(actual, expected)
            }
            (Value::Sequence(_, actual), Value::Sequence(_, expected)) => {
                ensure!(
                    actual.len() == expected.len(),
                    "it has {} tensors, not {}",
                    actual.len(),
                    expected.len()
                );
                for (index, (actual, expected)) in actual.iter().zip(expected.iter()).enumerate() {
                    self.compare_tensors(actual, expected)
                        .with_context(|| format!("tensor {index}"))?;
                }
                Ok(())
            }
            (Value::Map(actual), Value::Map(expected)) => self.compare_maps(actual, expected),
            (Value::None, Value::None) => Ok(()),
            _ => bail!("it is {actual:?}, not {expected:?}"),
        }
    }

    /// The order of the keys does not matter.
    fn compare_maps(&self, actual: &Map, expected: &Map) -> Result<()> {
        if actual.values().is_empty() && expected.values().is_empty() {
            return Ok(());
        }
        let (own, wanted) = (key_names(actual)?, key_names(expected)?);
        let columns: HashMap<&String, i64> = own.iter().zip(0..).collect();
        let order: Option<Vec<i64>> = wanted.iter().map(|key| columns.get(key).copied()).collect();
        let order = order.filter(|order| order.len() == columns.len());
        let order = order.with_context(|| format!("it has the keys {own:?}, not {wanted:?}"))?;
        let operands = [actual.values().clone(), Tensor::vector(order)];
        self.compare_tensors(
            &compute(&Op::Gather { axis: -1 }, &operands)?,
            expected.values(),
        )
    }

    fn compare_tensors(&self, actual: &Tensor, expected: &Tensor) -> Result<()> {
        let found = TensorType::from(actual);
        let wanted = TensorType::from(expected);
        ensure!(found == wanted, "it has type {found}, not {wanted}");
        if actual == expected {
            return Ok(());
        }
        let shape = actual.shape();
        if let (Ok(actual), Ok(expected)) = (actual.strings(), expected.strings())
            && let Some((index, (found, wanted))) =
                actual.zip(expected).enumerate().find(|(_, (a, b))| a != b)
        {
            bail!(
                "the string at {:?} is {found:?}, not {wanted:?}",
                coordinates(index, shape)
            );
        }
        let actual = floats(actual)?;
        let expected = floats(expected)?;

        // Each element on its own.
        let pairs = || actual.iter().copied().zip(expected.iter().copied());
        let mut wrong = pairs()
            .enumerate()
            .filter(|&(_, (actual, expected))| !self.allows(actual, expected));
        if let Some((index, (found, wanted))) = wrong.next() {
            let count = 1 + wrong.count();
            let place = coordinates(index, shape);
            bail!(
                "{count} of {} elements differ; \
                 the first, at {place:?}, is {found:?}, not {wanted:?}",
                actual.len()
            );
        }

        // All the finite elements together.
        if let Some(limit) = self.relative_l2 {
            let finite = || pairs().filter(|(_, expected)| expected.is_finite());
            let error = finite()
                .map(|(actual, expected)| (actual - expected).powi(2))
                .sum::<f64>()
                .sqrt();
            let norm = finite()
                .map(|(_, expected)| expected.powi(2))
                .sum::<f64>()
                .sqrt();
            ensure!(
                error <= limit * norm,
                "its relative L2 error is {:.4}, above {limit}",
                error / norm
            );
        }
        Ok(())
    }

    fn allows(&self, actual: f64, expected: f64) -> bool {
        if expected.is_finite() {
            (actual - expected).abs() <= self.atol + self.rtol * expected.abs()
        } else {
            actual == expected || (actual.is_nan() && expected.is_nan())
        }
    }
}

fn coordinates(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut coordinates = vec![0; shape.len()];
    for (coordinate, size) in coordinates.iter_mut().zip(shape).rev() {
        *coordinate = index % size;
        index /= size;
    }
    coordinates
}
