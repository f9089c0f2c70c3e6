//! Builds graphs with random weights, and quantizes them.

use tindra_backend::{Backend, CompileOptions, Run};
use tindra_interpreter::Interpreter;
use tindra_ir::op::{BinaryOp, Conv, Padding, UnaryOp, Window};
use tindra_ir::{Builder, DType, Dim, Graph, NodeId, Op, Tensor, TensorType, Value, ValueId};
use tindra_quantizer::{Engine, Failure, Outcome, QuantizeOptions, Quantizer, Report, Session};

pub type Sample = Vec<(&'static str, Tensor)>;

pub struct Interpreted;

impl Engine for Interpreted {
    fn load(&self, graph: Graph) -> Result<Session<'_>, Failure> {
        let count = graph.outputs().len();
        let mut runner = Interpreter::new()
            .compile(graph, &CompileOptions::default())?
            .runner();
        Ok(Box::new(move |inputs| {
            let mut outputs = vec![Value::None; count];
            runner.run(inputs, &mut outputs, &Run::default())?;
            Ok(outputs)
        }))
    }
}

/// Numbers from -1 to 1.
pub fn random(seed: u64, shape: &[usize]) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    Tensor::from_vec(
        shape,
        (0..shape.iter().product())
            .map(|_| rng.f32() * 2.0 - 1.0)
            .collect(),
    )
    .unwrap()
}

pub fn edited(mut tensor: Tensor, edit: impl FnOnce(&mut [f32])) -> Tensor {
    edit(tensor.as_mut_slice().unwrap());
    tensor
}

/// Samples for an input `x` whose first axis varies.
pub fn samples(shape: &[usize]) -> Vec<Sample> {
    (1..=4)
        .map(|rows| vec![("x", random(100 + rows as u64, &[&[rows], shape].concat()))])
        .collect()
}

pub struct Net {
    pub builder: Builder,
    pub x: ValueId,
}

impl Net {
    /// Its input has a batch axis before these.
    pub fn new(shape: &[usize]) -> Self {
        let (mut builder, shape) = (Builder::new(), shape.iter().map(|&size| size.into()));
        let x = builder
            .input(
                "x",
                TensorType::new(DType::F32, [Dim::symbol("batch")].into_iter().chain(shape)),
            )
            .unwrap();
        Self { builder, x }
    }

    pub fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.builder.constant(tensor).unwrap()
    }

    pub fn weights(&mut self, shape: &[usize]) -> ValueId {
        self.constant(random(self.builder.graph().nodes().len() as u64, shape))
    }

    /// Adds a node whose result has this name.
    pub fn add(&mut self, name: &str, op: Op, operands: &[ValueId]) -> ValueId {
        let result = self.builder.add(op, operands).unwrap();
        self.builder.name_value(result, name);
        result
    }

    fn size(&self, x: ValueId, axis: impl FnOnce(usize) -> usize) -> usize {
        let shape = self.builder.fact(x).shape().unwrap();
        shape[axis(shape.len())].size().unwrap()
    }

    pub fn product(&mut self, name: &str, x: ValueId, weights: ValueId) -> ValueId {
        self.add(name, Op::MatMul(Default::default()), &[x, weights])
    }

    pub fn dense(&mut self, name: &str, x: ValueId, width: usize) -> ValueId {
        let weights = self.weights(&[self.size(x, |rank| rank - 1), width]);
        self.product(name, x, weights)
    }

    /// A 3 by 3 convolution with a bias, which keeps the size.
    pub fn conv(&mut self, name: &str, x: ValueId, filters: usize) -> ValueId {
        let mut window = Window::default();
        window.padding = Padding::SameUpper;
        let operands = [
            x,
            self.weights(&[filters, self.size(x, |_| 1), 3, 3]),
            self.weights(&[filters]),
        ];
        self.add(name, Op::Conv(Conv::new(window, 1)), &operands)
    }

    pub fn binary(&mut self, name: &str, op: BinaryOp, a: ValueId, b: ValueId) -> ValueId {
        self.add(name, Op::Binary(op), &[a, b])
    }

    pub fn relu(&mut self, name: &str, x: ValueId) -> ValueId {
        self.add(name, Op::Unary(UnaryOp::Relu), &[x])
    }

    pub fn finish(mut self, y: ValueId) -> Graph {
        self.builder.output("y", y).unwrap();
        self.builder.finish().unwrap()
    }
}

pub fn run(graph: &Graph, sample: &Sample) -> Vec<f64> {
    let inputs: Vec<Value> = sample
        .iter()
        .map(|(_, tensor)| tensor.clone().into())
        .collect();
    Interpreted.load(graph.clone()).unwrap()(&inputs).unwrap()[0]
        .tensor()
        .unwrap()
        .to_floats()
        .unwrap()
}

/// The relative L2 error of the first output, found without the quantizer.
pub fn error(float: &Graph, quantized: &Graph, samples: &[Sample]) -> f64 {
    let pairs = samples
        .iter()
        .flat_map(|sample| run(float, sample).into_iter().zip(run(quantized, sample)));
    let sums = pairs.fold((0.0, 0.0), |sums, (a, b)| {
        (sums.0 + (a - b) * (a - b), sums.1 + a * a)
    });
    f64::sqrt(sums.0 / sums.1)
}

pub struct Quantized {
    pub graph: Graph,
    pub report: Report,
    pub error: f64,
}

/// Also checks what holds of every result: its signature is the same, and its report is true.
pub fn quantize(float: &Graph, samples: &Vec<Sample>, options: &QuantizeOptions) -> Quantized {
    let quantizer = Quantizer::new(float.clone(), Interpreted).unwrap();
    let (graph, report) = quantizer
        .quantize(&quantizer.profile(samples).unwrap(), samples, options)
        .unwrap();
    assert_eq!(
        (graph.verify(), graph.signature()),
        (Ok(()), float.signature())
    );
    let (error, reported) = (
        error(float, &graph, samples),
        report.outputs().next().unwrap().1,
    );
    assert!(
        (error - reported).abs() < 1e-6,
        "{error} was reported as {reported}"
    );
    Quantized {
        graph,
        report,
        error,
    }
}

/// Quantizes with the default options, which must lose under 2%.
#[track_caller]
pub fn quantize_well(float: &Graph, samples: &Vec<Sample>) -> Quantized {
    let quantized = quantize(float, samples, &QuantizeOptions::new());
    assert!(
        quantized.error < 0.02,
        "the error is {}:\n{}",
        quantized.error,
        quantized.graph
    );
    quantized
}

impl Quantized {
    pub fn node(&self, label: &str) -> NodeId {
        self.graph
            .nodes()
            .find(|&node| self.graph.label(node) == Some(label))
            .expect(label)
    }

    /// For each operand of a node, the integer type that it is read from, or else its own.
    pub fn reads(&self, label: &str) -> String {
        let graph = &self.graph;
        let dtype = |&operand: &ValueId| match graph.definition(operand) {
            Some((Op::Dequantize(_), from)) => graph.fact(from[0]).dtype().to_string(),
            _ => graph.fact(operand).dtype().to_string(),
        };
        graph
            .operands(self.node(label))
            .iter()
            .map(dtype)
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// The scales and the zero points of a node's operand.
    pub fn parameters(&self, label: &str, operand: usize) -> [Vec<f64>; 2] {
        let (_, from) = self
            .graph
            .definition(self.graph.operands(self.node(label))[operand])
            .unwrap();
        [1, 2].map(|slot| {
            self.graph
                .constant(from[slot])
                .unwrap()
                .load()
                .unwrap()
                .to_floats()
                .unwrap()
        })
    }

    pub fn count(&self, kind: &str) -> usize {
        self.graph
            .nodes()
            .filter(|&node| self.graph.op(node).name() == kind)
            .count()
    }

    /// The element type of each constant of this shape.
    pub fn constants(&self, shape: &[usize]) -> Vec<DType> {
        let constants = self
            .graph
            .values()
            .filter_map(|value| self.graph.constant(value));
        constants
            .filter(|constant| constant.shape() == shape)
            .map(|constant| constant.dtype())
            .collect()
    }

    pub fn outcome(&self, name: &str) -> Outcome {
        self.report
            .layers()
            .iter()
            .find(|layer| layer.name() == name)
            .expect(name)
            .outcome()
    }
}
