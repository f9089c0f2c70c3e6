//! The inputs that a graph is profiled and measured on.

use tindra_ir::{Bindings, Signature, Tensor, Value};

use crate::{Error, Failure, Result};

/// Inputs that are typical of a model's work. They are read one at a time and several times over,
/// so they need not fit in memory together.
///
/// A `Vec` of samples implements this, if each sample is an array or a vector of `(name, tensor)`.
pub trait Samples {
    /// How many there are.
    fn count(&self) -> usize;

    /// One of them: a tensor for each of the model's inputs, by name.
    fn read(&self, index: usize) -> Result<Vec<(String, Tensor)>, Failure>;

    /// What errors call one of them. The default is its index.
    fn name(&self, index: usize) -> String {
        index.to_string()
    }
}

impl<Sample, Name> Samples for Vec<Sample>
where
    Sample: Clone + IntoIterator<Item = (Name, Tensor)>,
    Name: Into<String>,
{
    fn count(&self) -> usize {
        self.len()
    }

    fn read(&self, index: usize) -> Result<Vec<(String, Tensor)>, Failure> {
        let sample = self.get(index).ok_or("there is no such sample")?;
        Ok(sample
            .clone()
            .into_iter()
            .map(|(name, tensor)| (name.into(), tensor))
            .collect())
    }
}

/// Says which sample a failure came with.
pub fn sample_error(samples: &dyn Samples, index: usize, failure: &Failure) -> Error {
    Error::Sample {
        name: samples.name(index),
        problem: format!("{failure:#}"),
    }
}

/// A sample's tensors in the order of the inputs, if they suit them and are finite.
pub fn inputs(samples: &dyn Samples, index: usize, signature: &Signature) -> Result<Vec<Value>> {
    samples
        .read(index)
        .and_then(|given| arrange(given, signature))
        .map_err(|failure| sample_error(samples, index, &failure))
}

fn arrange(mut given: Vec<(String, Tensor)>, signature: &Signature) -> Result<Vec<Value>, Failure> {
    let held: Vec<String> = given.iter().map(|(name, _)| name.clone()).collect();
    let wanted: Vec<&str> = signature.inputs().iter().map(|port| port.name()).collect();
    let mut values = Vec::new();
    for &name in &wanted {
        let Some(position) = given.iter().position(|(own, _)| own == name) else {
            return Err(format!("input {name:?} is missing; it has {held:?}").into());
        };
        let (_, tensor) = given.swap_remove(position);
        check_finite(name, &tensor)?;
        values.push(tensor.into());
    }

    // Whatever is left is no input of the graph.
    if let Some((name, _)) = given.first() {
        let problem = if signature.folded_inputs().any(|folded| folded == name) {
            format!("input {name:?} has a default, which is quantized as a constant; leave it out")
        } else {
            format!("it has a further {name:?}, but the model takes only {wanted:?}")
        };
        return Err(problem.into());
    }

    // This checks the types and the shapes.
    signature.bind(&values, &mut Bindings::new())?;
    Ok(values)
}

fn check_finite(name: &str, tensor: &Tensor) -> Result<(), Failure> {
    if !tensor.dtype().is_float() {
        return Ok(());
    }
    let numbers = tensor.to_floats().unwrap_or_default();
    for (at, number) in numbers.iter().enumerate() {
        if !number.is_finite() {
            return Err(format!("input {name:?} is not finite: element {at} is {number}").into());
        }
    }
    Ok(())
}

/// At most so many indices, spread over all the samples.
pub fn spread(samples: &dyn Samples, most: usize) -> Vec<usize> {
    let taken = samples.count().min(most);
    // Take one from each of `taken` equal ranges. The offset within them varies, in case the
    // samples repeat with the same period.
    let start = |range: usize| range * samples.count() / taken;
    let pick = |range: usize| {
        let length = start(range + 1) - start(range);
        start(range) + range % length
    };
    (0..taken).map(pick).collect()
}
