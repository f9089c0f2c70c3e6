//! The inputs that a graph is profiled and measured on.

use tindra_ir::{Bindings, Signature, Tensor, Value};

use crate::{Error, Failure, Result};

/// Inputs that are typical of a model's work. They are read one at a time and several times over,
/// so they need not fit in memory together.
///
/// A vector of samples is one, if each sample is an array or a vector of `(name, tensor)`.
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
pub fn blame(samples: &dyn Samples, index: usize, failure: &Failure) -> Error {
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
        .map_err(|failure| blame(samples, index, &failure))
}

fn arrange(mut given: Vec<(String, Tensor)>, signature: &Signature) -> Result<Vec<Value>, Failure> {
    let held: Vec<String> = given.iter().map(|(name, _)| name.clone()).collect();
    let mut values = Vec::new();
    for name in signature.inputs().iter().map(|port| port.name()) {
        let position = given.iter().position(|(own, _)| own == name);
        let tensor = given
            .swap_remove(
                position.ok_or_else(|| format!("input {name:?} is missing; it has {held:?}"))?,
            )
            .1;
        let numbers = if tensor.dtype().is_float() {
            tensor.to_floats().unwrap_or_default()
        } else {
            Vec::new()
        };
        if let Some(at) = numbers.iter().position(|x| !x.is_finite()) {
            return Err(format!(
                "input {name:?} is not finite: element {at} is {}",
                numbers[at]
            )
            .into());
        }
        values.push(tensor.into());
    }
    if let Some((name, _)) = given.first() {
        let taken: Vec<&str> = signature.inputs().iter().map(|port| port.name()).collect();
        return Err(
            match signature.folded_inputs().any(|folded| folded == name) {
                true => format!(
                    "input {name:?} has a default, which is quantized as a constant; leave it out"
                )
                .into(),
                false => {
                    format!("it has a further {name:?}, but the model takes only {taken:?}").into()
                }
            },
        );
    }
    signature.bind(&values, &mut Bindings::new())?;
    Ok(values)
}

/// At most so many indices, spread over all the samples.
pub fn spread(samples: &dyn Samples, most: usize) -> Vec<usize> {
    let taken = samples.count().min(most);
    // The offset within each stretch varies, in case the samples repeat with the stretches' period.
    let stretch = |k: usize| k * samples.count() / taken;
    (0..taken)
        .map(|k| stretch(k) + k % (stretch(k + 1) - stretch(k)))
        .collect()
}
