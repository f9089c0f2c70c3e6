//! Runs graphs on the samples, and measures how far their outputs are from the float graph's.

use std::collections::HashMap;

use tindra_ir::{Graph, Tensor, Value};

use crate::samples::{blame, inputs};
use crate::{Engine, Error, Result, Samples, Session};

/// The bytes of float outputs that are kept. Those beyond are computed again for each comparison.
const MOST_REMEMBERED: usize = 1 << 30;

/// Sums of squares.
#[derive(Clone, Copy, Default)]
pub struct Distance {
    pub reference: f64,
    pub difference: f64,
}

impl Distance {
    fn compare(&mut self, expected: &Value, actual: &Value) {
        let (expected, actual) = (tensors(expected), tensors(actual));
        if !expected
            .iter()
            .map(Tensor::shape)
            .eq(actual.iter().map(Tensor::shape))
        {
            self.difference = f64::INFINITY;
        }
        for (expected, actual) in expected.iter().zip(actual) {
            let (expected, actual) = (numbers(expected), numbers(actual));
            for (expected, actual) in expected.into_iter().zip(actual) {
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
        let ratio = if self.difference == 0.0 {
            0.0
        } else {
            self.difference / self.reference
        };
        if ratio.is_nan() {
            f64::INFINITY
        } else {
            ratio.sqrt()
        }
    }
}

fn tensors(value: &Value) -> &[Tensor] {
    value
        .tensor()
        .map(std::slice::from_ref)
        .or_else(|_| value.sequence())
        .unwrap_or_default()
}

/// Types under 16 bits that are no plain integers are compared by their bytes.
fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor
        .to_floats()
        .unwrap_or_else(|_| tensor.bytes().iter().map(|&byte| byte.into()).collect())
}

/// Runs variants of one float graph.
pub struct Bench<'a> {
    engine: &'a dyn Engine,
    samples: &'a dyn Samples,
    float: &'a Graph,
    reference: Option<Session<'a>>,
    remembered: HashMap<usize, Vec<Value>>,
    remembered_bytes: usize,
}

impl<'a> Bench<'a> {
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
        (0..self.samples.count())
            .try_for_each(|index| inputs(self.samples, index, self.float.signature()).map(drop))
    }

    fn load(&self, graph: Graph) -> Result<Session<'a>> {
        self.engine
            .load(graph)
            .map_err(|failure| Error::Engine(format!("{failure:#}")))
    }

    fn run(&self, session: &mut Session<'_>, index: usize) -> Result<Vec<Value>> {
        let inputs = inputs(self.samples, index, self.float.signature())?;
        session(&inputs).map_err(|failure| blame(self.samples, index, &failure))
    }

    /// Runs a graph for the sake of its probes. `tick` is called after each sample.
    pub fn observe(&self, graph: Graph, indices: &[usize], mut tick: impl FnMut()) -> Result<()> {
        let mut session = self.load(graph)?;
        indices
            .iter()
            .try_for_each(|&index| self.run(&mut session, index).map(|_| tick()))
    }

    /// The relative L2 error of each output.
    pub fn errors(
        &mut self,
        graph: Graph,
        indices: &[usize],
        mut tick: impl FnMut(),
    ) -> Result<Vec<f64>> {
        let mut distances = vec![Distance::default(); graph.outputs().len()];
        let mut session = self.load(graph)?;
        for &index in indices {
            let (expected, actual) = (self.expected(index)?, self.run(&mut session, index)?);
            for (distance, (expected, actual)) in
                distances.iter_mut().zip(expected.iter().zip(&actual))
            {
                distance.compare(expected, actual);
            }
            tick();
        }
        Ok(distances.iter().map(Distance::relative).collect())
    }

    fn expected(&mut self, index: usize) -> Result<Vec<Value>> {
        if let Some(outputs) = self.remembered.get(&index) {
            return Ok(outputs.clone());
        }
        let mut session = self
            .reference
            .take()
            .map_or_else(|| self.load(self.float.clone()), Ok)?;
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
