//! Runs graphs on the samples, and measures how far their outputs are from the float graph's.

use std::collections::HashMap;

use tindra_ir::{Graph, Tensor, Value};

use crate::samples::{inputs, sample_error};
use crate::{Engine, Error, Result, Samples, Session};

/// The bytes of float outputs that are kept. Those beyond are computed again for each comparison.
const MOST_REMEMBERED: usize = 1 << 30;

/// The two sums of squares of a relative L2 error.
#[derive(Clone, Copy, Default)]
pub struct SquaredError {
    /// Of the float result.
    pub reference: f64,
    /// Of the differences from it.
    pub difference: f64,
}

impl SquaredError {
    fn compare(&mut self, expected: &Value, actual: &Value) {
        let expected = tensors(expected);
        let actual = tensors(actual);
        let expected_shapes = expected.iter().map(Tensor::shape);
        let actual_shapes = actual.iter().map(Tensor::shape);
        if !expected_shapes.eq(actual_shapes) {
            self.difference = f64::INFINITY;
        }
        for (expected, actual) in expected.iter().zip(actual) {
            // A label is the same or not.
            if let (Ok(expected), Ok(actual)) = (expected.strings(), actual.strings()) {
                self.reference += expected.len() as f64;
                self.difference += expected.zip(actual).filter(|(a, b)| a != b).count() as f64;
                continue;
            }
            for (expected, actual) in numbers(expected).into_iter().zip(numbers(actual)) {
                if expected.is_finite() && actual.is_finite() {
                    self.reference += expected * expected;
                    self.difference += (actual - expected) * (actual - expected);
                } else if expected != actual && !(expected.is_nan() && actual.is_nan()) {
                    self.difference = f64::INFINITY;
                }
            }
        }
    }

    /// The relative L2 error.
    pub fn relative(&self) -> f64 {
        if self.difference == 0.0 {
            return 0.0;
        }
        let ratio = self.difference / self.reference;
        if ratio.is_nan() {
            f64::INFINITY
        } else {
            ratio.sqrt()
        }
    }
}

/// A value's tensors: one, a sequence of them, a map's values, or none.
fn tensors(value: &Value) -> &[Tensor] {
    match value.map().map(|map| map.values()).or(value.tensor()) {
        Ok(tensor) => std::slice::from_ref(tensor),
        Err(_) => value.sequence().unwrap_or_default(),
    }
}

/// Types under 16 bits that are no plain integers are compared by their bytes.
fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor
        .to_floats()
        .unwrap_or_else(|_| tensor.bytes().iter().map(|&byte| byte.into()).collect())
}

/// Runs variants of one float graph.
pub struct Evaluator<'a> {
    engine: &'a dyn Engine,
    samples: &'a dyn Samples,
    float: &'a Graph,
    /// The float graph, once it has been loaded.
    reference: Option<Session<'a>>,
    /// By sample: the float graph's outputs.
    remembered: HashMap<usize, Vec<Value>>,
    remembered_bytes: usize,
}

impl<'a> Evaluator<'a> {
    pub fn new(engine: &'a dyn Engine, samples: &'a dyn Samples, float: &'a Graph) -> Self {
        Self {
            engine,
            samples,
            float,
            reference: None,
            remembered: HashMap::new(),
            remembered_bytes: 0,
        }
    }

    /// Reads each sample, so that a bad one is found before any long work.
    pub fn check_samples(&self) -> Result<()> {
        for index in 0..self.samples.count() {
            inputs(self.samples, index, self.float.signature())?;
        }
        Ok(())
    }

    fn load(&self, graph: Graph) -> Result<Session<'a>> {
        self.engine
            .load(graph)
            .map_err(|failure| Error::Engine(format!("{failure:#}")))
    }

    fn run(&self, session: &mut Session<'_>, index: usize) -> Result<Vec<Value>> {
        let inputs = inputs(self.samples, index, self.float.signature())?;
        session(&inputs).map_err(|failure| sample_error(self.samples, index, &failure))
    }

    /// Runs a graph for the sake of its probes. `tick` is called after each sample.
    pub fn observe(&self, graph: Graph, indices: &[usize], mut tick: impl FnMut()) -> Result<()> {
        let mut session = self.load(graph)?;
        for &index in indices {
            self.run(&mut session, index)?;
            tick();
        }
        Ok(())
    }

    /// The relative L2 error of each output.
    pub fn errors(
        &mut self,
        graph: Graph,
        indices: &[usize],
        mut tick: impl FnMut(),
    ) -> Result<Vec<f64>> {
        let mut distances = vec![SquaredError::default(); graph.outputs().len()];
        let mut session = self.load(graph)?;
        for &index in indices {
            let expected = self.expected(index)?;
            let actual = self.run(&mut session, index)?;
            for (distance, (expected, actual)) in
                distances.iter_mut().zip(expected.iter().zip(&actual))
            {
                distance.compare(expected, actual);
            }
            tick();
        }
        Ok(distances.iter().map(SquaredError::relative).collect())
    }

    /// The float graph's outputs on one sample.
    fn expected(&mut self, index: usize) -> Result<Vec<Value>> {
        if let Some(outputs) = self.remembered.get(&index) {
            return Ok(outputs.clone());
        }
        let mut session = match self.reference.take() {
            Some(session) => session,
            None => self.load(self.float.clone())?,
        };
        let outputs = self.run(&mut session, index)?;
        self.reference = Some(session);
        let bytes: usize = outputs
            .iter()
            .flat_map(tensors)
            .map(|tensor| tensor.bytes().len())
            .sum();
        if self.remembered_bytes + bytes <= MOST_REMEMBERED {
            self.remembered_bytes += bytes;
            self.remembered.insert(index, outputs.clone());
        }
        Ok(outputs)
    }
}
