//! Whenever a graph is proved to treat rows independently, running requests together must give each
//! of them the bits that it gets alone. The graphs are short chains of operators on random axes, so
//! that many mix the rows in ways that their shapes do not show.

use std::collections::BTreeSet;

use tindra_backend::{Backend, CompileOptions, Run, Runner};
use tindra_interpreter::Interpreter;
use tindra_ir::op::{
    Attention, BinaryOp, Cell, Conv, ConvTranspose, Cumulate, CumulateOp, Direction, GridSample,
    Interpolation, MatMul, Norm, PadMode, Pool, PoolOp, Quantization, Recurrent, ReduceOp, Resize,
    ResizeTarget, UnaryOp, Window,
};
use tindra_ir::{Builder, DType, Dim, Graph, Op, Result, Tensor, TensorType, Value, ValueId};

use crate::random::Dice;

/// The size of the symbol `s`.
const LENGTH: usize = 3;

struct Chain {
    dice: Dice,
    builder: Builder,
}

fn batch() -> Dim {
    Dim::symbol("b")
}

fn counts_rows(dim: &Dim) -> bool {
    let mut found = false;
    dim.visit_symbols(&mut |symbol| found |= symbol.name() != Some("s"));
    found
}

impl Chain {
    fn shape(&self, x: ValueId) -> Vec<Dim> {
        self.builder.fact(x).shape().unwrap_or_default().to_vec()
    }

    fn axis(&mut self, x: ValueId) -> i64 {
        let rank = self.shape(x).len().max(1);
        self.dice.below(2 * rank) as i64 - rank as i64
    }

    fn constant(&mut self, shape: &[usize]) -> Result<ValueId> {
        let elements = (0..shape.iter().product()).map(|_| self.dice.below(9) as f32 - 4.0);
        let tensor = Tensor::from_vec(shape, elements.collect())?;
        self.builder.constant(tensor)
    }

    /// A constant that is repeated along the symbolic axes of `shape`.
    fn repeated(&mut self, shape: &[Dim]) -> Result<ValueId> {
        let fixed: Vec<usize> = shape.iter().map(|dim| dim.size().unwrap_or(1)).collect();
        let x = self.constant(&fixed)?;
        if self.dice.below(4) == 0 {
            return Ok(x);
        }
        let shape = self.builder.dims(shape)?;
        self.builder.add(Op::Expand, &[x, shape])
    }

    /// Another operand of about this shape.
    fn partner(&mut self, x: ValueId) -> Result<ValueId> {
        match self.dice.below(4) {
            0 => self.builder.unary(UnaryOp::Neg, x),
            1 => self.repeated(&self.shape(x)),
            2 => self.mirrored(x),
            _ => self.step(x),
        }
    }

    fn mirrored(&mut self, x: ValueId) -> Result<ValueId> {
        let axis = self.axis(x);
        let mut operands = vec![x];
        for bound in [-1, i64::MIN, axis, -1] {
            operands.push(self.builder.ints(&[bound])?);
        }
        self.builder.add(Op::Slice, &operands)
    }

    /// Zeros and minus ones, in the shape of `x`.
    fn indices(&mut self, x: ValueId) -> Result<ValueId> {
        let zero = self.builder.scalar(DType::F32, 0.0)?;
        let is_positive = self.builder.binary(BinaryOp::Greater, x, zero)?;
        let ones = self.builder.cast(is_positive, DType::I64)?;
        self.builder.unary(UnaryOp::Neg, ones)
    }

    /// `0..size`, along `axis` of a tensor of this rank.
    fn range(&mut self, size: &Dim, axis: usize, rank: usize) -> Result<ValueId> {
        let limit = self.builder.dims(std::slice::from_ref(size))?;
        let limit = self.builder.reshape(limit, &[])?;
        let [start, step] = [0i64, 1].map(|n| self.builder.constant(Tensor::scalar(n)).unwrap());
        let range = self.builder.add(Op::Range, &[start, limit, step])?;
        let mut shape = vec![Dim::from(1); rank];
        shape[axis] = size.clone();
        self.builder.reshape(range, &shape)
    }

    fn result(&mut self, op: Op, operands: &[ValueId]) -> Result<ValueId> {
        let node = self.builder.node(op, operands)?;
        let result = self.dice.pick(self.builder.graph().results(node));
        self.builder.cast(result, DType::F32)
    }

    fn step(&mut self, x: ValueId) -> Result<ValueId> {
        if self.shape(x).is_empty() {
            return Ok(x);
        }
        match self.dice.below(4) {
            0 => self.movement(x),
            1 => self.along_an_axis(x),
            2 => self.indexing(x),
            _ => self.layer(x),
        }
    }

    fn movement(&mut self, x: ValueId) -> Result<ValueId> {
        let mut shape = self.shape(x);
        let rank = shape.len();
        let [i, j] = [(); 2].map(|()| self.dice.below(rank));
        match self.dice.below(10) {
            0 | 1 => {
                let mut permutation: Vec<usize> = (0..rank).collect();
                permutation.swap(i, j);
                self.builder.transpose(x, &permutation)
            }
            2 | 3 => {
                // Only the sizes change places, or two are merged.
                if self.dice.flip() || i + 1 == rank {
                    shape.swap(i, j);
                } else {
                    let next = shape.remove(i + 1);
                    shape[i] = &shape[i] * &next;
                }
                self.builder.reshape(x, &shape)
            }
            4 => self.mirrored(x),
            5 => {
                let start = self.dice.pick(&[0.into(), 1.into(), batch() - 1]);
                let end = self.dice.pick(&[2.into(), batch(), shape[i].clone()]);
                self.builder.slice(x, i as i64, start, end)
            }
            6 => {
                let mut pads = vec![0; 2 * rank];
                (pads[i], pads[rank + i]) = self.dice.pick(&[(1, 0), (1, -1), (0, 2)]);
                let pads = self.builder.ints(&pads)?;
                let value = self.builder.scalar(DType::F32, 7.0)?;
                self.builder
                    .add(Op::Pad(PadMode::Constant), &[x, pads, value])
            }
            7 => {
                let mut repeats = vec![Dim::from(1); rank];
                repeats[i] = self.dice.pick(&[2.into(), batch()]);
                let repeats = self.builder.dims(&repeats)?;
                self.builder.add(Op::Tile, &[x, repeats])
            }
            8 => self.builder.unsqueeze(x, &[i as i64]),
            _ => {
                let (axis, other) = (self.axis(x), self.partner(x)?);
                self.builder.add(Op::Concat { axis }, &[x, other])
            }
        }
    }

    fn along_an_axis(&mut self, x: ValueId) -> Result<ValueId> {
        let axis = self.axis(x);
        let axis_operand = self.builder.constant(Tensor::scalar(axis))?;
        let (greatest, last) = (true, false);
        match self.dice.below(11) {
            0 => self.result(Op::Softmax { axis }, &[x]),
            1 => self.result(Op::LayerNorm(Norm::new(axis, 1e-3)), &[x]),
            2 => {
                let scale = self.partner(x)?;
                self.result(Op::RmsNorm(Norm::new(axis, 1e-3)), &[x, scale])
            }
            3 => {
                let op = Op::Cumulate(Cumulate::new(CumulateOp::Sum));
                self.result(op, &[x, axis_operand])
            }
            4 => {
                let k = self.builder.ints(&[1])?;
                self.result(Op::TopK { axis, greatest }, &[x, k])
            }
            5 => {
                let op = Op::ArgExtreme {
                    axis,
                    greatest,
                    last,
                };
                self.result(op, &[x])
            }
            6 => self.result(Op::DynamicQuantize, &[x]),
            7 => {
                // A mean that is spelled out with the size of some axis.
                let size = self.dice.pick(&self.shape(x));
                let size = self.builder.dims(&[size])?;
                let size = self.builder.cast(size, DType::F32)?;
                self.builder.binary(BinaryOp::Div, x, size)
            }
            8 => {
                let other = self.partner(x)?;
                self.builder.binary(BinaryOp::Add, x, other)
            }
            _ => {
                let keeps = self.dice.flip();
                let sum = self.builder.reduce(ReduceOp::Sum, x, &[axis], keeps)?;
                self.builder.binary(BinaryOp::Sub, x, sum).or(Ok(sum))
            }
        }
    }

    fn indexing(&mut self, x: ValueId) -> Result<ValueId> {
        let axis = self.axis(x);
        let shape = self.shape(x);
        let source = self.partner(x)?;
        let indices = self.indices(source)?;
        match self.dice.below(8) {
            0 => self.result(Op::GatherElements { axis }, &[x, indices]),
            1 => {
                let combine = Some(BinaryOp::Add);
                self.result(Op::ScatterElements { axis, combine }, &[x, indices, x])
            }
            2 => {
                let table = self.constant(&[2, 2])?;
                let table = self.dice.pick(&[table, table, x]);
                let axis = self.dice.below(2) as i64;
                self.result(Op::Gather { axis }, &[table, indices])
            }
            3 => {
                let indices = self.builder.ints(&[0, -1])?;
                self.result(Op::Gather { axis }, &[x, indices])
            }
            4 => {
                let coordinates = self.builder.unsqueeze(indices, &[-1])?;
                let batch_dims = self.dice.below(2);
                self.result(Op::GatherNd { batch_dims }, &[x, coordinates])
            }
            5 | 6 if shape.len() > 1 => self.own_rows(x, &shape),
            _ => {
                let rows = self.range(&batch(), 0, 1)?;
                self.result(Op::Gather { axis }, &[x, rows])
            }
        }
    }

    /// `x[arange(rows), arange(columns)]` in either of PyTorch's spellings, often with a slip.
    fn own_rows(&mut self, x: ValueId, shape: &[Dim]) -> Result<ValueId> {
        let rows = self.range(&shape[0], 0, 2)?;
        let columns = self.range(&shape[1], 1, 2)?;
        if self.dice.flip() {
            let grid = self.builder.dims(&shape[..2])?;
            let mut coordinates = Vec::new();
            for part in [rows, columns] {
                let part = self.builder.add(Op::Expand, &[part, grid])?;
                coordinates.push(self.builder.unsqueeze(part, &[-1])?);
            }
            if self.dice.below(4) == 0 {
                coordinates.reverse();
            }
            let indices = self.builder.add(Op::Concat { axis: -1 }, &coordinates)?;
            return self.result(Op::GatherNd { batch_dims: 0 }, &[x, indices]);
        }
        let length = &shape[1] - self.dice.pick(&[0, 0, 1]);
        let length = self.builder.dims(&[length])?;
        let starts = self.builder.binary(BinaryOp::Mul, rows, length)?;
        let shift = self.builder.ints(&[self.dice.pick(&[0, 0, -1])])?;
        let columns = self.builder.binary(BinaryOp::Add, columns, shift)?;
        let indices = self.builder.binary(BinaryOp::Add, columns, starts)?;
        let flat = self.builder.add(Op::Flatten { axis: 2 }, &[x])?;
        self.result(Op::Gather { axis: 0 }, &[flat, indices])
    }

    fn layer(&mut self, x: ValueId) -> Result<ValueId> {
        let shape = self.shape(x);
        let size = |axis: usize| shape.get(axis).and_then(Dim::size).unwrap_or(1);
        let last = size(shape.len() - 1);
        let kernel = vec![1; shape.len().saturating_sub(2)];
        let filters = [&[size(1), size(1)], &kernel[..]].concat();
        let window = Window::default();
        match self.dice.below(12) {
            0 | 1 => {
                let weights = self.constant(&[last, last])?;
                let other = self.partner(x)?;
                let other = self.dice.pick(&[weights, weights, other]);
                let mut product = MatMul::default();
                product.transpose_b = self.dice.flip();
                let operands = self.dice.pick(&[[x, other], [other, x]]);
                self.result(Op::MatMul(product), &operands)
            }
            2 => {
                let vector = self.constant(&[last])?;
                let operands = self.dice.pick(&[[x, vector], [vector, x]]);
                self.result(Op::MatMul(MatMul::default()), &operands)
            }
            3 => {
                let weights = self.constant(&filters)?;
                let weights = self.dice.pick(&[weights, weights, x]);
                let transposed = Op::ConvTranspose(ConvTranspose::new(window.clone(), 1));
                let op = self
                    .dice
                    .pick(&[Op::Conv(Conv::new(window, 1)), transposed]);
                self.result(op, &[x, weights])
            }
            4 => {
                let pool = Pool::new(PoolOp::Max, &kernel, window);
                let located = Op::ArgMaxPool {
                    pool: pool.clone(),
                    column_major: false,
                };
                let op = self.dice.pick(&[Op::Pool(pool), located]);
                self.result(op, &[x])
            }
            5 | 6 => {
                let mut operands = vec![x, self.partner(x)?, self.partner(x)?];
                if self.dice.flip() {
                    operands.push(self.builder.reduce(ReduceOp::Max, x, &[-1], true)?);
                }
                self.result(Op::Attention(Attention::new(0.25)), &operands)
            }
            7 => {
                let mut sizes = shape.clone();
                let axis = self.dice.below(shape.len());
                sizes[axis] = &sizes[axis] * 2;
                let sizes = self.builder.dims(&sizes)?;
                let resize = Resize::new(ResizeTarget::Sizes, Interpolation::Linear);
                self.result(Op::Resize(resize), &[x, sizes])
            }
            8 => {
                let grid = self.partner(x)?;
                let sample = GridSample::new(Interpolation::Linear, PadMode::Edge, false);
                self.result(Op::GridSample(sample), &[x, grid])
            }
            9 => self.recurrence(x, last),
            _ => self.quantized(x, last),
        }
    }

    fn recurrence(&mut self, x: ValueId, features: usize) -> Result<ValueId> {
        let swapped = self.builder.transpose(x, &[1, 0, 2])?;
        let x = self.dice.pick(&[x, swapped]);
        let sequences = self.shape(x)[1].clone();
        let one = self.builder.ints(&[1])?;
        let count = self.builder.dims(std::slice::from_ref(&sequences))?;
        let operands = [
            x,
            self.constant(&[1, 2, features])?,
            self.constant(&[1, 2, 2])?,
            self.constant(&[1, 4])?,
            self.builder.add(Op::Expand, &[one, count])?,
            self.repeated(&[1.into(), sequences, 2.into()])?,
        ];
        let layer = Recurrent::new(Cell::Rnn, Direction::Forward);
        self.result(Op::Recurrent(layer), &operands)
    }

    fn quantized(&mut self, x: ValueId, last: usize) -> Result<ValueId> {
        let count = self.dice.pick(&[1, last]);
        let scale = self.builder.constant(Tensor::vector(vec![0.5f32; count]))?;
        let zero = self.builder.constant(Tensor::vector(vec![9u8; count]))?;
        let layout = Quantization::along(self.axis(x));
        let x = self.builder.add(Op::Quantize(layout), &[x, scale, zero])?;
        let weights = Tensor::from_vec(&[last, 2], (0..2 * last as u8).collect())?;
        let weights = self.builder.constant(weights)?;
        let zero = self.builder.constant(Tensor::scalar(1u8))?;
        self.result(Op::MatMulInteger, &[x, weights, zero, zero])
    }

    /// Gives `x` a shape that starts with the batch, so that only the proof can refuse it.
    fn as_rows(&mut self, mut x: ValueId) -> Result<ValueId> {
        let shape = self.shape(x);
        if let Some(axis) = shape.iter().position(counts_rows)
            && self.dice.below(4) > 0
        {
            let mut permutation: Vec<usize> = (0..shape.len()).collect();
            permutation.swap(0, axis);
            x = self.builder.transpose(x, &permutation)?;
        }
        self.builder.reshape(x, &[batch(), (-1).into()])
    }
}

fn graph(seed: u64) -> Option<Graph> {
    let mut chain = Chain {
        dice: Dice(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)),
        builder: Builder::new(),
    };
    let mut shape = vec![batch()];
    for _ in 0..1 + chain.dice.below(3) {
        let sizes = [1.into(), 2.into(), 2.into(), Dim::symbol("s")];
        shape.push(chain.dice.pick(&sizes));
    }
    let mut input = |name, shape: &[Dim]| {
        let ty = TensorType::new(DType::F32, shape);
        chain.builder.input(name, ty).unwrap()
    };
    let mut x = input("x", &shape);
    // Some exporters give each input a batch of another name.
    if seed.is_multiple_of(4) {
        shape[0] = Dim::symbol("other");
        let other = input("other", &shape);
        x = chain.builder.binary(BinaryOp::Mul, x, other).ok()?;
    }
    for _ in 0..1 + chain.dice.below(4) {
        x = chain.step(x).unwrap_or(x);
    }
    let y = chain.as_rows(x).ok()?;
    chain.builder.output("y", y).ok()?;
    chain.builder.finish().ok()
}

/// Runs the graph on these rows of a fixed batch.
fn run(graph: &Graph, runner: &mut dyn Runner, rows: std::ops::Range<usize>) -> Option<Tensor> {
    let mut inputs = Vec::new();
    for (number, port) in graph.signature().inputs().iter().enumerate() {
        let dims = port.ty().shape().unwrap();
        let mut shape: Vec<usize> = dims.iter().map(|d| d.size().unwrap_or(LENGTH)).collect();
        shape[0] = rows.len();
        let width: usize = shape[1..].iter().product();
        let element = |index: usize| ((index * index + 5 * number) * 37 % 23) as f32 / 4.0 - 2.5;
        let elements = (rows.start * width..rows.end * width).map(element);
        inputs.push(Tensor::from_vec(&shape, elements.collect()).unwrap().into());
    }
    let mut outputs = [Value::None];
    runner.run(&inputs, &mut outputs, &Run::default()).ok()?;
    outputs[0].tensor().ok().cloned()
}

#[test]
fn rows_that_are_proved_independent_get_their_own_answers() {
    let cases = std::env::var("PROPTEST_CASES").map_or(1500, |cases| cases.parse().unwrap());
    let mut proved_operators = BTreeSet::new();
    let (mut proved, mut caught) = (0, 0);
    for graph in (0..cases).filter_map(graph) {
        let program = Interpreter::new().compile(graph.clone(), &CompileOptions::default());
        let mut runner = program.unwrap().runner();
        let results = [0..1, 1..3, 0..3].map(|rows| run(&graph, &mut *runner, rows));
        let [Some(a), Some(b), Some(together)] = results else {
            continue;
        };
        let agrees = together.bytes() == [a.bytes(), b.bytes()].concat();
        if graph.check_independent_rows().is_ok() {
            assert!(agrees, "{together:?} is not {a:?} and {b:?}\n{graph}");
            proved += 1;
            proved_operators.extend(graph.nodes().map(|node| graph.op(node).name().to_owned()));
        } else {
            caught += u64::from(!agrees);
        }
    }
    assert!(proved > cases / 5, "only {proved} were proved");
    assert!(caught > cases / 30, "only {caught} mixed their rows");
    let expected = "ArgMax Attention Concat Conv ConvTranspose CumSum Expand Gather GatherElements \
        GatherND GridSample LayerNorm MatMul MatMulInteger MaxPool Pad Quantize RNN Range Resize \
        RmsNorm ScatterElements Slice Softmax Tile TopK Transpose";
    for name in expected.split(' ') {
        assert!(
            proved_operators.contains(name),
            "{name} is not among {proved_operators:?}"
        );
    }
}

#[test]
fn the_node_that_mixes_rows_is_named() {
    let refusal = |op: Op, first_size: Dim| {
        let mut builder = Builder::new();
        let ty = TensorType::new(DType::F32, [first_size, 4.into()]);
        let x = builder.input("x", ty).unwrap();
        let node = builder.node(op, &[x]).unwrap();
        builder.name_node(node, "culprit");
        let y = builder.cast(builder.graph().results(node)[0], DType::F64);
        builder.output("y", y.unwrap()).unwrap();
        let checked = builder.finish().unwrap().check_independent_rows();
        checked.err().map(|error| error.to_string())
    };
    assert_eq!(refusal(Op::Softmax { axis: 1 }, batch()), None);
    assert_eq!(
        refusal(Op::Softmax { axis: 0 }, batch()).unwrap(),
        "Softmax \"culprit\" may make one row depend on another"
    );
    assert_eq!(
        refusal(Op::DynamicQuantize, batch()).unwrap(),
        "DynamicQuantize \"culprit\" gives all rows one scale"
    );
    assert_eq!(
        refusal(Op::Softmax { axis: 1 }, 1.into()).unwrap(),
        "input \"x\" does not take any number of rows"
    );
}
