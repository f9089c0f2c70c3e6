//! Graphs in which a shortcut's rounding would show.
//!
//! The inputs are small whole numbers, and so is every value that follows, so each plain algorithm
//! is exact in any order. A comparison, cast or rounding ends the graph, and its results must equal
//! the interpreter's. Other graphs have trained weights and a few huge inputs, which must spoil
//! only the results that depend on them.

use tindra::backend::{Backend, CompileOptions};
use tindra::ir::op::{BinaryOp, Cast, Conv, MatMul, Padding, Pool, PoolOp, UnaryOp, Window};
use tindra::ir::{Bindings, Builder, DType, Graph, Op, Tensor, TensorType, ValueId};
use tindra::{Cpu, Interpreter};

use super::dice::Dice;
use super::{run, seeds};

/// Floats hold every whole number up to this one.
const EXACT_RANGE: f32 = (1 << 24) as f32;

#[test]
fn whole_numbers_stay_exact() {
    for seed in seeds(60) {
        let mut chain = Chain::new(seed);
        let x = chain.whole_numbers(&chain.shape(), chain.bound as usize);
        for _ in 0..1 + chain.dice.below(4) {
            chain.exact_step();
        }
        chain.end();
        let [expected, actual] = chain.run(x);
        assert!(expected == actual, "seed {seed}");
    }
}

#[test]
fn outliers_spoil_only_what_depends_on_them() {
    for seed in seeds(30) {
        let mut chain = Chain::new(seed);
        let mut x = chain.dice.tensor(&chain.shape(), 1.0);
        let elements = x.as_mut_slice::<f32>().unwrap();
        elements.iter_mut().for_each(|element| *element += 1.0);
        for _ in 0..1 + chain.dice.below(3) {
            elements[chain.dice.below(elements.len())] = chain.dice.pick(&[1e5, 1e12, 1e30]);
        }
        for _ in 0..1 + chain.dice.below(2) {
            chain.positive_step();
        }
        // No terms cancel, so each element is judged against its own size.
        let [expected, actual] = chain.run(x);
        for (e, a) in expected.into_iter().zip(actual) {
            assert!((e - a).abs() <= 1e-3 * e, "seed {seed}: {a} is not {e}");
        }
    }
}

/// An image, and the steps applied to it so far.
struct Chain {
    dice: Dice,
    builder: Builder,
    last: ValueId,
    /// No element of `last` has a greater magnitude.
    bound: f32,
}

impl Chain {
    fn new(seed: u64) -> Self {
        let mut dice = Dice::new(seed);
        // Winograd's algorithm needs 32 channels and a few tiles.
        let shape = [1, dice.pick(&[3, 32, 33]), 6 + dice.below(8), 8];
        let mut builder = Builder::new();
        let last = builder.input("x", TensorType::new(DType::F32, shape));
        Self {
            bound: dice.pick(&[1.0, 9.0]),
            dice,
            builder,
            last: last.unwrap(),
        }
    }

    fn shape(&self) -> Vec<usize> {
        let shape = self.builder.fact(self.last).shape().unwrap();
        shape.iter().map(|size| size.size().unwrap()).collect()
    }

    /// Dense like counts, or sparse like a mask.
    fn whole_numbers(&mut self, shape: &[usize], bound: usize) -> Tensor {
        let one_in = self.dice.pick(&[1, 1, 10, 300]);
        let element = |_| match self.dice.below(one_in) {
            0 => self.dice.below(2 * bound + 1) as f32 - bound as f32,
            _ => 0.0,
        };
        Tensor::from_vec(shape, (0..shape.iter().product()).map(element).collect()).unwrap()
    }

    fn apply(&mut self, op: Op, constant: Option<Tensor>) {
        let mut operands = vec![self.last];
        operands.extend(constant.map(|tensor| self.builder.constant(tensor).unwrap()));
        self.last = self.builder.add(op, &operands).unwrap();
    }

    fn with_number(&mut self, op: BinaryOp, number: f32) {
        self.apply(Op::Binary(op), Some(Tensor::scalar(number)));
    }

    /// A product or a convolution, the shape of its weights, and the terms in each sum.
    fn layer(&mut self) -> (Op, Vec<usize>, usize) {
        let shape = self.shape();
        if self.dice.chance(25) {
            return (Op::MatMul(MatMul::default()), vec![shape[3], 8], shape[3]);
        }
        let (side, channels) = (self.dice.pick(&[1, 3, 3, 3]), shape[1]);
        let (groups, filters) = self.dice.pick(&[(1, 16), (1, 32), (channels, channels)]);
        let depth = channels / groups;
        let op = Op::Conv(Conv::new(padded(), groups));
        (op, vec![filters, depth, side, side], depth * side * side)
    }

    /// Appends a step whose results are whole, unless they could leave the exact range.
    fn exact_step(&mut self) {
        let number = self.dice.pick(&[3.0, 7.0, 10.0, 41.0, 49.0, 255.0]);
        match self.dice.below(8) {
            0..4 => {
                let (op, shape, terms) = self.layer();
                if self.grows_by(2.0 * terms as f32) {
                    let weights = self.whole_numbers(&shape, 2);
                    self.apply(op, Some(weights));
                }
            }
            4 if self.bound * number < EXACT_RANGE => {
                self.with_number(BinaryOp::Mul, number);
                self.with_number(BinaryOp::Div, number);
            }
            5 if self.grows_by(number + 1.0) => {
                let op = self.dice.pick(&[BinaryOp::Add, BinaryOp::Mul]);
                self.with_number(op, number);
            }
            6 => self.apply(Op::Pool(Pool::new(PoolOp::Max, &[3, 3], padded())), None),
            _ => self.apply(Op::Unary(UnaryOp::Relu), None),
        }
    }

    fn grows_by(&mut self, factor: f32) -> bool {
        let fits = self.bound * factor < EXACT_RANGE;
        if fits {
            self.bound *= factor;
        }
        fits
    }

    /// Appends an operator that turns the least error into a different answer.
    fn end(&mut self) {
        if self.dice.chance(50) {
            let divisor = self.dice.pick(&[2.0, 3.0, 7.0, 10.0, 41.0]);
            self.with_number(BinaryOp::Div, divisor);
        }
        let threshold = self.dice.pick(&[0.0, 0.0, 1.0, 3.0]);
        match self.dice.below(3) {
            0 => {
                use UnaryOp::{Ceil, Floor, Round, Sign};
                let function = self.dice.pick(&[Floor, Ceil, Round, Sign]);
                self.apply(Op::Unary(function), None);
            }
            1 => {
                let to = self.dice.pick(&[DType::I32, DType::I64, DType::Bool]);
                self.apply(Op::Cast(Cast::to(to)), None);
            }
            _ => {
                use BinaryOp::{Equal, Greater, Less};
                let comparison = self.dice.pick(&[Equal, Greater, Less]);
                self.with_number(comparison, threshold);
            }
        }
    }

    /// Appends a step that keeps all elements positive.
    fn positive_step(&mut self) {
        if self.dice.chance(20) {
            let kernel = self.dice.pick(&[[3, 3], [7, 9]]);
            let pool = Pool::new(PoolOp::Average, &kernel, padded());
            return self.apply(Op::Pool(pool), None);
        }
        let (op, shape, terms) = self.layer();
        let mut weights = self.dice.tensor(&shape, 0.5);
        for weight in weights.as_mut_slice::<f32>().unwrap() {
            *weight = (*weight + 1.0) / terms as f32;
        }
        self.apply(op, Some(weights));
    }

    /// The results of the interpreter, and of the rewritten graph on the CPU backend.
    fn run(mut self, x: Tensor) -> [Vec<f64>; 2] {
        self.builder.output("y", self.last).unwrap();
        let graph = self.builder.finish().unwrap();
        let requests = [(Bindings::new(), vec![x.into()])];
        let result = |backend: &dyn Backend, graph: Graph| {
            let outcome = run(backend, graph, &CompileOptions::default(), &requests).remove(0);
            outcome.unwrap()[0].tensor().unwrap().to_floats().unwrap()
        };
        [
            result(&Interpreter::new(), graph.clone()),
            result(&Cpu::new(), tindra::optimize(graph)),
        ]
    }
}

fn padded() -> Window {
    let mut window = Window::default();
    window.padding = Padding::SameUpper;
    window
}
