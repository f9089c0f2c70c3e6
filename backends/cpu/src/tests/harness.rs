use tindra_backend::{Backend, CompileOptions, Parallel, Program, Result, Run};
use tindra_interpreter::Interpreter;
use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{
    Bindings, Builder, DType, Dim, Element, Graph, Op, Tensor, TensorType, Type, Value, ValueId,
};

use crate::{Cpu, InstructionSet};

/// A graph in the making, with an input for each of its inputs.
pub struct Case {
    pub rng: fastrand::Rng,
    pub builder: Builder,
    inputs: Vec<Value>,
    outputs: usize,
    /// The error allowed in an element, as a share of the largest in its tensor.
    pub tolerance: f64,
    /// Whether the tolerance is instead a share of the element itself, or of this if that is more.
    pub relative_above: Option<f64>,
    pub may_fall_back: bool,
    pub optimizes: bool,
}

impl Case {
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    /// Mostly small, and otherwise near a multiple of a tile or a vector.
    pub fn size(&mut self, most: usize) -> usize {
        let near_edge = self.pick(&[6, 8, 16]) * self.rng.usize(1..=most.div_ceil(8))
            + self.rng.usize(0..3)
            - 1;
        (if self.rng.bool() {
            self.rng.usize(1..10)
        } else {
            near_edge
        })
        .min(most)
    }

    pub fn floats(&mut self, shape: &[usize]) -> Tensor {
        Tensor::from_vec(
            shape,
            (0..shape.iter().product())
                .map(|_| self.rng.f32() * 2.0 - 1.0)
                .collect(),
        )
        .unwrap()
    }

    /// An input, some of whose sizes are symbolic. Equal sizes share a symbol.
    pub fn feed(&mut self, tensor: Tensor) -> ValueId {
        let dim = |&size: &usize| {
            if size % 3 == 2 {
                Dim::symbol(&format!("n{size}"))
            } else {
                size.into()
            }
        };
        let ty = TensorType::new(tensor.dtype(), tensor.shape().iter().map(dim));
        self.feed_as(tensor, ty)
    }

    pub fn feed_as(&mut self, tensor: Tensor, ty: TensorType) -> ValueId {
        self.inputs.push(tensor.into());
        self.builder
            .input(&format!("x{}", self.inputs.len()), ty)
            .unwrap()
    }

    pub fn feed_sequence(&mut self, dtype: DType, tensors: Vec<Tensor>) -> ValueId {
        self.inputs.push(Value::Sequence(dtype, tensors.into()));
        let name = format!("x{}", self.inputs.len());
        self.builder.input(&name, Type::Sequence(dtype)).unwrap()
    }

    /// A random input that reaches its reader with its axes in any order in memory, or as a part of
    /// a larger tensor.
    pub fn input(&mut self, shape: &[usize]) -> ValueId {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        match self.rng.usize(..3) {
            0 if shape.len() > 1 => {
                self.rng.shuffle(&mut order);
                let mut stored = vec![0; shape.len()];
                order
                    .iter()
                    .zip(shape)
                    .for_each(|(&axis, &size)| stored[axis] = size);
                let tensor = self.floats(&stored);
                let x = self.feed(tensor);
                self.builder.transpose(x, &order).unwrap()
            }
            1 if !shape.is_empty() => {
                let (axis, mut stored) = (self.pick(&order), shape.to_vec());
                stored[axis] += 3;
                let tensor = self.floats(&stored);
                let x = self.feed(tensor);
                self.builder
                    .slice(x, axis as i64, 1, 1 + shape[axis])
                    .unwrap()
            }
            _ => {
                let tensor = self.floats(shape);
                self.feed(tensor)
            }
        }
    }

    /// An [input](Self::input) of any type, with whole numbers of at most this magnitude. A small
    /// bound makes ties and zeros common.
    pub fn whole_input(&mut self, shape: &[usize], dtype: DType, bound: f64) -> ValueId {
        let mut x = self.input(shape);
        if matches!(dtype, DType::U8 | DType::U32) {
            x = self.builder.unary(UnaryOp::Abs, x).unwrap();
        }
        let bound = self.builder.scalar(DType::F32, bound).unwrap();
        let scaled = self.builder.binary(BinaryOp::Mul, x, bound).unwrap();
        let whole = self.builder.unary(UnaryOp::Round, scaled).unwrap();
        self.builder.cast(whole, dtype).unwrap()
    }

    /// An input with fixed sizes, whose elements come from a function.
    pub fn input_of<T: Element>(
        &mut self,
        shape: &[usize],
        mut element: impl FnMut(&mut fastrand::Rng) -> T,
    ) -> ValueId {
        let elements = (0..shape.iter().product()).map(|_| element(&mut self.rng));
        let tensor = Tensor::from_vec(shape, elements.collect()).unwrap();
        let ty = TensorType::from(&tensor);
        self.feed_as(tensor, ty)
    }

    /// A shape with one to four axes.
    pub fn any_shape(&mut self) -> Vec<usize> {
        let rank = self.rng.usize(1..5);
        let most = [300, 80, 18, 6][rank - 1];
        (0..rank).map(|_| self.size(most)).collect()
    }

    pub fn constant(&mut self, shape: &[usize]) -> ValueId {
        let tensor = self.floats(shape);
        self.builder.constant(tensor).unwrap()
    }

    /// A constant, or now and then an input.
    pub fn parameter(&mut self, shape: &[usize]) -> ValueId {
        if self.rng.usize(..3) == 0 {
            self.input_of(shape, |rng| rng.f32() * 2.0 - 1.0)
        } else {
            self.constant(shape)
        }
    }

    /// Scaled as trained weights are, so that a sum of `depth` products is about 1.
    pub fn scaled(&mut self, shape: &[usize], depth: usize) -> Tensor {
        let mut tensor = self.floats(shape);
        tensor
            .as_mut_slice::<f32>()
            .unwrap()
            .iter_mut()
            .for_each(|x| *x *= 2.0 / (depth as f32).sqrt());
        tensor
    }

    pub fn weights(&mut self, shape: &[usize], depth: usize) -> ValueId {
        let tensor = self.scaled(shape, depth);
        self.builder.constant(tensor).unwrap()
    }

    pub fn add(&mut self, op: Op, operands: &[ValueId]) -> ValueId {
        self.builder.add(op, operands).unwrap()
    }

    /// The shape that a value has for these inputs.
    pub fn shape(&self, value: ValueId) -> Vec<usize> {
        let mut sizes = Bindings::new();
        self.builder
            .graph()
            .signature()
            .bind(&self.inputs, &mut sizes)
            .unwrap();
        self.builder
            .fact(value)
            .shape()
            .unwrap()
            .iter()
            .map(|dim| sizes.size(dim).unwrap())
            .collect()
    }

    /// Appends some of the nodes that an epilogue can absorb, in any order.
    pub fn epilogue(&mut self, mut y: ValueId, axis: usize) -> ValueId {
        let shape = self.shape(y);
        let per_column: Vec<usize> = (axis..shape.len())
            .map(|k| if k == axis { shape[k] } else { 1 })
            .collect();
        for _ in 0..self.rng.usize(..4) {
            let (op, other) = match self.rng.usize(..6) {
                0 => (
                    self.pick(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul]),
                    self.constant(&per_column),
                ),
                1 => (BinaryOp::Div, self.builder.scalar(DType::F32, 1.5).unwrap()),
                2 => (
                    self.pick(&[BinaryOp::Add, BinaryOp::Mul]),
                    self.input(&per_column),
                ),
                3 | 4 => {
                    // Computed, so that the result may take its place.
                    let ty = self.builder.fact(y).shape().unwrap().to_vec();
                    let x = self.input(&shape);
                    let x = self.builder.reshape(x, &ty).unwrap();
                    (BinaryOp::Add, self.builder.unary(UnaryOp::Neg, x).unwrap())
                }
                _ => {
                    let op = self.pick(&[
                        UnaryOp::Relu,
                        UnaryOp::Clip {
                            min: -0.5,
                            max: 2.0,
                        },
                        UnaryOp::Gelu,
                    ]);
                    y = self.builder.unary(op, y).unwrap();
                    for op in [BinaryOp::Mul, BinaryOp::Add]
                        .into_iter()
                        .skip(self.rng.usize(..4))
                    {
                        let number = self.constant(&[1]);
                        y = self.builder.binary(op, number, y).unwrap();
                    }
                    continue;
                }
            };
            y = self.builder.binary(op, y, other).unwrap();
        }
        // Something after it keeps the result in the arena.
        if self.rng.bool() {
            self.builder
                .reduce(tindra_ir::op::ReduceOp::Max, y, &[], true)
                .unwrap()
        } else {
            y
        }
    }

    /// The names of the steps that the graph so far compiles to.
    pub fn steps(&self) -> Vec<String> {
        let program = Cpu::new()
            .compile(self.builder.graph().clone(), &CompileOptions::default())
            .unwrap();
        program
            .steps()
            .iter()
            .map(|step| step.operator().to_owned())
            .collect()
    }

    /// Adds a node, all of whose results are outputs.
    pub fn output_all(&mut self, op: Op, operands: &[ValueId]) {
        let node = self.builder.node(op, operands).unwrap();
        for result in self.builder.graph().results(node).to_vec() {
            self.output(result);
        }
    }

    pub fn output(&mut self, value: ValueId) {
        self.outputs += 1;
        self.builder
            .output(&format!("y{}", self.outputs), value)
            .unwrap();
    }
}

/// Claims three threads, and runs pieces backward on changing lanes.
pub struct Shuffled;

impl Parallel for Shuffled {
    fn threads(&self) -> usize {
        3
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        (0..pieces).rev().for_each(|piece| work(piece, piece % 3));
        Ok(())
    }
}

pub fn run(backend: &dyn Backend, graph: &Graph, inputs: &[Value]) -> Result<Vec<Value>> {
    let mut outputs = vec![Value::None; graph.outputs().len()];
    backend
        .compile(graph.clone(), &CompileOptions::default())?
        .runner()
        .run(inputs, &mut outputs, &Run::default())?;
    Ok(outputs)
}

/// The fastest set takes every seed, and each of the others every other one.
fn sets_for(seed: u64) -> Vec<InstructionSet> {
    let mut sets = InstructionSet::testable();
    // An emulator is asked only for the sets that the machine lacks.
    if let Ok(names) = std::env::var("TINDRA_TESTED_SETS") {
        sets.retain(|set| names.split(',').any(|name| name == set.name()));
        assert!(
            names
                .split(',')
                .all(|name| sets.iter().any(|set| set.name() == name)),
            "{names}, but only {sets:?}"
        );
    }
    let takes_turn = |&(index, _): &(usize, InstructionSet)| {
        index == 0 || index % 2 == seed.count_ones() as usize % 2
    };
    sets.into_iter()
        .enumerate()
        .filter(takes_turn)
        .map(|(_, set)| set)
        .collect()
}

/// For each seed, builds a case and compares every instruction set with the interpreter, and one
/// thread with several.
pub fn check(seeds: u64, build: impl Fn(&mut Case)) {
    // An emulator is too slow for all of them.
    let stride = std::env::var("TINDRA_EVERY_NTH_SEED").map_or(1, |text| text.parse().unwrap());
    for seed in (0..seeds).step_by(stride) {
        let rng = fastrand::Rng::with_seed(seed);
        let (builder, inputs) = (Builder::new(), Vec::new());
        let mut case = Case {
            rng,
            builder,
            inputs,
            outputs: 0,
            tolerance: 5e-6,
            relative_above: None,
            may_fall_back: false,
            optimizes: seed % 8 != 7,
        };
        build(&mut case);
        let graph = std::mem::take(&mut case.builder).finish().unwrap();
        let expected = run(&Interpreter::new(), &graph, &case.inputs)
            .unwrap_or_else(|error| panic!("seed {seed}: {error}\n{graph}"));
        for instructions in sets_for(seed / stride as u64) {
            let context = format!("seed {seed} on {instructions:?}\n{graph}");
            let options = CompileOptions::default()
                .with_parallel(&Shuffled)
                .with_optimize(case.optimizes);
            let program = Cpu::new()
                .with_instructions(instructions)
                .compile(graph.clone(), &options)
                .expect(&context);
            assert!(
                case.may_fall_back || !program.steps().iter().any(|step| step.is_fallback()),
                "fallback, {context}"
            );
            check_estimate(instructions, &graph, &case, &*program, &context);

            let (mut runner, mut alone) = (program.runner(), vec![Value::None; expected.len()]);
            runner
                .run(&case.inputs, &mut alone, &Run::default())
                .unwrap_or_else(|error| panic!("{error}, {context}"));
            for (actual, expected) in alone.iter().zip(&expected) {
                let (actual, expected) = (tensors(actual), tensors(expected));
                assert_eq!(actual.len(), expected.len(), "{context}");
                for (actual, expected) in actual.iter().zip(expected) {
                    compare(actual, expected, &case, &context);
                }
            }
            let mut together = vec![Value::None; expected.len()];
            runner
                .run(&case.inputs, &mut together, &Run::new(&Shuffled))
                .unwrap();
            assert!(
                together == alone,
                "the bits depend on the threads, {context}"
            );
        }
    }
}

/// The partitioner relies on an estimate, which packs no weights, being no less than the truth.
fn check_estimate(
    instructions: InstructionSet,
    graph: &Graph,
    case: &Case,
    program: &dyn Program,
    context: &str,
) {
    let mut sizes = Bindings::new();
    graph.signature().bind(&case.inputs, &mut sizes).unwrap();
    let options = CompileOptions::default()
        .with_parallel(&Shuffled)
        .with_optimize(case.optimizes)
        .with_sizes(sizes.clone());
    let cpu = Cpu::new().with_instructions(instructions);
    let estimate = cpu.estimate_memory(graph, &options).expect(context);
    let truth = program.memory(&sizes).expect(context);
    let [estimate, truth] = [estimate, truth].map(|memory| memory.constants());
    assert!(estimate >= truth, "{estimate} < {truth} bytes, {context}");
}

fn tensors(value: &Value) -> &[Tensor] {
    value
        .sequence()
        .unwrap_or_else(|_| std::slice::from_ref(value.tensor().unwrap()))
}

fn compare(actual: &Tensor, expected: &Tensor, case: &Case, context: &str) {
    assert_eq!(
        (actual.dtype(), actual.shape()),
        (expected.dtype(), expected.shape()),
        "{context}"
    );
    if !expected.dtype().is_float() {
        return assert!(
            actual == expected,
            "{actual:?} is not {expected:?}, {context}"
        );
    }
    let (actual, expected) = (actual.to_floats().unwrap(), expected.to_floats().unwrap());
    let largest = expected
        .iter()
        .filter(|x| x.is_finite())
        .fold(1.0f64, |largest, x| largest.max(x.abs()));
    for (index, (a, e)) in actual.into_iter().zip(expected).enumerate() {
        let allowed = case.tolerance
            * case
                .relative_above
                .map_or(largest, |floor| e.abs().max(floor));
        let is_close =
            a == e || (a.is_nan() && e.is_nan()) || (e.is_finite() && (a - e).abs() <= allowed);
        assert!(is_close, "element {index} is {a}, not {e}, {context}");
    }
}
