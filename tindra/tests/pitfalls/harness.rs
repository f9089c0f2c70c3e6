//! Runs a model in every configuration, and compares what comes out.

use tindra::ir::Element;
use tindra::onnx::{ModelFile, ModelLimits};
use tindra::{Interpreter, Model, Result, Tensor};

use crate::writer::{Message, message};

pub fn tensor<T: Element>(shape: &[usize], elements: &[T]) -> Tensor {
    Tensor::from_vec(shape, elements.to_vec()).unwrap()
}

/// Floats of any shape.
pub fn shaped(shape: &[usize], elements: &[f32]) -> Tensor {
    tensor(shape, elements)
}

pub fn floats(elements: &[f32]) -> Tensor {
    Tensor::vector(elements.to_vec())
}

/// An image of one row and one channel.
pub fn row(elements: &[f32]) -> Tensor {
    tensor(&[1, 1, elements.len()], elements)
}

pub fn ints(elements: &[i64]) -> Tensor {
    Tensor::vector(elements.to_vec())
}

pub fn open(model: &Message) -> Result<ModelFile> {
    Ok(ModelFile::from_bytes(
        model.clone(),
        &ModelLimits::default(),
    )?)
}

/// The model on each backend, with rewriting on and off.
pub fn configurations(file: &ModelFile) -> impl Iterator<Item = (String, Result<Model>)> {
    [(false, false), (false, true), (true, false), (true, true)]
        .into_iter()
        .map(|(is_cpu, optimize)| {
            let builder = if is_cpu {
                Model::builder()
            } else {
                Model::builder().backend(Interpreter::new())
            };
            (
                format!("cpu: {is_cpu}, optimize: {optimize}"),
                builder.optimize(optimize).load_file(file.clone()),
            )
        })
}

pub fn run(model: &Model, inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
    let outputs = model.run(inputs.iter().cloned())?;
    model
        .outputs()
        .iter()
        .map(|port| outputs.get(port.name()).cloned())
        .collect()
}

fn is_close(actual: &Tensor, expected: &Tensor) -> bool {
    let (Ok(a), Ok(e)) = (actual.as_slice::<f32>(), expected.as_slice::<f32>()) else {
        return actual == expected;
    };
    let close = |(a, e): (&f32, &f32)| {
        a == e
            || (a.is_nan() && e.is_nan())
            || (e.is_finite() && (a - e).abs() <= 1e-6 + 1e-5 * e.abs())
    };
    actual.shape() == expected.shape() && a.iter().zip(e).all(close)
}

#[track_caller]
pub fn file_gives(file: &ModelFile, inputs: &[(&str, Tensor)], expected: &[Tensor]) {
    for (configuration, model) in configurations(file) {
        let actual = model
            .and_then(|model| run(&model, inputs))
            .unwrap_or_else(|e| panic!("{configuration}: {e}"));
        let agrees = actual.len() == expected.len()
            && actual.iter().zip(expected).all(|(a, e)| is_close(a, e));
        assert!(
            agrees,
            "{configuration}: {actual:?}, but expected {expected:?}"
        );
    }
}

#[track_caller]
pub fn gives(model: &Message, inputs: &[(&str, Tensor)], expected: &[Tensor]) {
    file_gives(&open(model).unwrap(), inputs, expected);
}

#[track_caller]
pub fn mentions<T>(outcome: Result<T>, words: &[&str]) {
    let Err(error) = outcome else {
        panic!("expected an error with {words:?}")
    };
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{words:?} are not all in: {error}"
    );
}

/// Loading is an error with these words.
#[track_caller]
pub fn is_refused(file: Result<ModelFile>, words: &[&str]) {
    match file {
        Ok(file) => configurations(&file).for_each(|(_, model)| mentions(model, words)),
        Err(error) => mentions::<()>(Err(error), words),
    }
}

/// Nodes that read the tensors `a`, `b`, `c` and so on.
pub struct Nodes<'a> {
    opset: i64,
    text: &'a str,
    tensors: Vec<(&'static str, Tensor)>,
}

pub fn nodes<const N: usize>(opset: i64, text: &str, tensors: [Tensor; N]) -> Nodes<'_> {
    Nodes {
        opset,
        text,
        tensors: ["a", "b", "c", "d", "e", "f"]
            .into_iter()
            .zip(tensors)
            .collect(),
    }
}

impl Nodes<'_> {
    /// The tensors are all fed, or only the first, or none: type rules, kernels and folding each
    /// see other facts.
    fn variants(
        &self,
        outputs: usize,
    ) -> impl Iterator<Item = (Message, &[(&'static str, Tensor)])> {
        let mut counts = vec![self.tensors.len(), 1, 0];
        counts.dedup();
        counts.into_iter().map(move |count| {
            let (fed, constant) = self.tensors.split_at(count);
            let shape = |x: &Tensor| {
                x.shape()
                    .iter()
                    .map(usize::to_string)
                    .collect::<Vec<_>>()
                    .join(",")
            };
            let graph = fed.iter().fold(message(), |graph, (name, x)| {
                graph.input(name, x.dtype(), &shape(x))
            });
            let graph = constant
                .iter()
                .fold(graph, |graph, (name, x)| graph.initializer(name, x));
            (
                graph
                    .nodes(self.text)
                    .outputs(&["y", "z", "w"][..outputs].join(" "))
                    .model(self.opset),
                fed,
            )
        })
    }

    /// The values `y`, `z` and `w` are these.
    #[track_caller]
    pub fn give<const N: usize>(&self, expected: [Tensor; N]) {
        for (model, inputs) in self.variants(N) {
            gives(&model, inputs, &expected);
        }
    }

    /// Loading or running is an error with these words.
    #[track_caller]
    pub fn fail(&self, words: &[&str]) {
        for (model, inputs) in self.variants(1) {
            for (_, model) in configurations(&open(&model).unwrap()) {
                mentions(model.and_then(|model| run(&model, inputs)), words);
            }
        }
    }
}
