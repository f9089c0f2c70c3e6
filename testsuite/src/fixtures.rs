//! The small graphs that host cases run. They use only `Pow`, `Add`, `Neg`, `MatMul` and
//! `Identity`, on `f32`.

use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{Builder, DType, Dim, Graph, Op, Tensor, TensorType, Value, ValueId};
use tindra_runtime::{Config, Context, LoadOptions, Mode, PartitionConfig};

use crate::cases::Checked;
use crate::random::Random;

pub(crate) const X: [f32; 3] = [1.0, 2.0, 3.0];
pub(crate) const SQUARES: [f32; 3] = [1.0, 4.0, 9.0];
pub(crate) const FOURTH_POWERS: [f32; 3] = [1.0, 16.0, 81.0];

/// A builder whose nodes go by the names of their results.
pub(crate) struct Sketch(pub(crate) Builder);

impl Sketch {
    /// Starts with the input `x`.
    pub(crate) fn with_input(
        shape: impl IntoIterator<Item = impl Into<Dim>>,
    ) -> Checked<(Self, ValueId)> {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorType::new(DType::F32, shape))?;
        Ok((Self(builder), x))
    }

    pub(crate) fn node(&mut self, name: &str, op: Op, operands: &[ValueId]) -> Checked<ValueId> {
        let value = self.0.add(op, operands)?;
        self.0.name_value(value, name);
        Ok(value)
    }

    pub(crate) fn constant(&mut self, tensor: Tensor) -> Checked<ValueId> {
        Ok(self.0.constant(tensor)?)
    }

    pub(crate) fn matmul(&mut self, name: &str, a: ValueId, b: ValueId) -> Checked<ValueId> {
        self.node(name, Op::MatMul(Default::default()), &[a, b])
    }

    pub(crate) fn pow(&mut self, name: &str, x: ValueId, exponent: f32) -> Checked<ValueId> {
        let exponent = self.constant(Tensor::scalar(exponent))?;
        self.node(name, Op::Binary(BinaryOp::Pow), &[x, exponent])
    }

    pub(crate) fn add(&mut self, name: &str, a: ValueId, b: ValueId) -> Checked<ValueId> {
        self.node(name, Op::Binary(BinaryOp::Add), &[a, b])
    }

    /// Ends with a node named `output`, whose result is the output `y`.
    pub(crate) fn finish(mut self, y: ValueId) -> Checked<Graph> {
        let y = self.node("output", Op::Identity, &[y])?;
        self.0.output("y", y)?;
        Ok(self.0.finish()?)
    }
}

/// `x`, raised to each exponent in turn by nodes named `pow0`, `pow1`, and so on.
pub(crate) fn powers(length: impl Into<Dim>, exponents: &[f32]) -> Checked<Graph> {
    let (mut sketch, mut x) = Sketch::with_input([length])?;
    for (index, &exponent) in exponents.iter().enumerate() {
        x = sketch.pow(&format!("pow{index}"), x, exponent)?;
    }
    sketch.finish(x)
}

pub(crate) fn square() -> Checked<Graph> {
    powers(3, &[2.0])
}

/// `left = x²` and `right = x³` from `top = x`, then `y = left + right`.
pub(crate) fn diamond() -> Checked<Graph> {
    let (mut sketch, x) = Sketch::with_input([3])?;
    let top = sketch.pow("top", x, 1.0)?;
    let left = sketch.pow("left", top, 2.0)?;
    let right = sketch.pow("right", top, 3.0)?;
    let sum = sketch.add("sum", left, right)?;
    sketch.finish(sum)
}

/// `y` is the sum of each row of `a`, as a matrix product, and `z = -y`. The options put `a` on
/// device 1, the product on device 0 and the rest on device 1.
pub(crate) fn product(a: [f32; 4]) -> Checked<(Graph, LoadOptions)> {
    let mut sketch = Sketch(Builder::new());
    // A constant would be copied into its reader's partition, so `a` is computed.
    let a = sketch.constant(Tensor::from_vec(&[2, 2], a.map(|a| -a).to_vec())?)?;
    let a = sketch.node("a", Op::Unary(UnaryOp::Neg), &[a])?;
    let ones = sketch.constant(Tensor::from_vec(&[2, 1], vec![1f32; 2])?)?;
    let y = sketch.matmul("y", a, ones)?;
    let negated = sketch.node("negated", Op::Unary(UnaryOp::Neg), &[y])?;
    let z = sketch.node("z", Op::Identity, &[negated])?;
    sketch.0.output("y", y)?;
    sketch.0.output("z", z)?;
    let options = cut(&[(&["a"], &[1]), (&["y"], &[0]), (&["negated", "z"], &[1])]);
    Ok((sketch.0.finish()?, options))
}

/// `x[1, 64]` times `count` distinct random `[64, 64]` constants.
pub(crate) fn products(count: usize) -> Checked<Graph> {
    let (mut sketch, mut x) = Sketch::with_input([1, 64])?;
    let mut random = Random::new(4);
    for index in 0..count {
        let weights = sketch.constant(random.floats(&[64, 64], -0.2, 0.2)?)?;
        x = sketch.matmul(&format!("product{index}"), x, weights)?;
    }
    sketch.0.output("y", x)?;
    Ok(sketch.0.finish()?)
}

/// Partitions named `p0`, `p1` and so on, each given as its nodes and its logical devices. Nothing
/// is fused.
pub(crate) fn cut(partitions: &[(&[&str], &[usize])]) -> LoadOptions {
    cut_with(partitions, |_, partition| partition)
}

/// As [`cut`], with each partition passed through `adjust` together with its index.
pub(crate) fn cut_with(
    partitions: &[(&[&str], &[usize])],
    adjust: impl Fn(usize, PartitionConfig) -> PartitionConfig,
) -> LoadOptions {
    let mut configs = Vec::new();
    for (index, (_, devices)) in partitions.iter().enumerate() {
        let partition = PartitionConfig::new(&format!("p{index}"))
            .with_logical_devices(devices.iter().copied());
        configs.push(adjust(index, partition));
    }
    let mut config = Config::new(configs);
    for (index, &(nodes, _)) in partitions.iter().enumerate() {
        for node in nodes {
            config = config.with_node(node, index);
        }
    }
    LoadOptions::new()
        .with_optimize(false)
        .with_partitioning(Mode::Configured(config))
}

pub(crate) fn context(x: &[f32]) -> Context {
    Context::from_iter([("x", Tensor::vector(x.to_vec()))])
}

/// Whether the output `y` is `expected`, within 1e-5 of each element's size.
pub(crate) fn has_y(context: &Context, expected: &[f32]) -> bool {
    let is_near = |(actual, expected): (&f32, &f32)| {
        (actual - expected).abs() <= 1e-5 * expected.abs().max(1.0)
    };
    let Ok(Value::Tensor(y)) = context.output("y") else {
        return false;
    };
    let Ok(y) = y.as_slice::<f32>() else {
        return false;
    };
    y.len() == expected.len() && y.iter().zip(expected).all(is_near)
}

#[track_caller]
pub(crate) fn assert_y(context: &Context, expected: &[f32]) {
    assert!(
        has_y(context, expected),
        "y is {:?}, not {expected:?}",
        context.output("y")
    );
}
