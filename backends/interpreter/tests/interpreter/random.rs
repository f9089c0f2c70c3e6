//! Random operators on tiny and often empty tensors, where shape arithmetic and data meet. Whatever
//! the interpreter computes, the type rules must have foreseen and the rewrites must keep.

use proptest::prelude::{ProptestConfig, Strategy, any, proptest};
use proptest::test_runner::RngSeed;
use tindra_backend::{Backend, CompileOptions, Run};
use tindra_interpreter::Interpreter;
use tindra_ir::op::{
    BinaryOp, Cast, Cumulate, CumulateOp, MatMul, PadMode, Reduce, ReduceOp, UnaryOp,
};
use tindra_ir::{Bindings, Builder, DType, Dim, Op, Symbol, Tensor, TensorType, Value, ValueId};

fn evaluate(op: &Op, operands: &[Value]) -> Option<Vec<Value>> {
    tindra_interpreter::evaluate(op, operands, &Bindings::new(), 4096, &Run::default()).ok()
}

/// A linear congruential generator.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    pub fn flip(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn dtype(&mut self) -> DType {
        self.pick(&[
            DType::I64,
            DType::I64,
            DType::F32,
            DType::F32,
            DType::I32,
            DType::Bool,
            DType::U8,
        ])
    }

    fn shape(&mut self) -> Vec<usize> {
        (0..self.below(4))
            .map(|_| self.pick(&[1, 2, 0, 3, 2]))
            .collect()
    }

    fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Value {
        let numbers = (0..shape.iter().product())
            .map(|_| self.pick(&[0i64, 1, -1, 2, 0, 1, 3, -2]))
            .collect();
        evaluate(
            &Op::Cast(Cast::to(dtype)),
            &[Tensor::from_vec(shape, numbers).unwrap().into()],
        )
        .unwrap()
        .remove(0)
    }

    /// An operator with a letter for each operand: `x` for data, `i` for a list of integers, `s`
    /// for a scalar.
    fn operator(&mut self) -> (Op, &'static str) {
        use BinaryOp::*;
        let (axis, flag) = (self.pick(&[0, -1, 1]), self.flip());
        let binary = self.pick(&[
            Add,
            Sub,
            Mul,
            Div,
            Mod,
            Fmod,
            Min,
            Max,
            Equal,
            Less,
            GreaterOrEqual,
            And,
            Or,
        ]);
        let choices = [
            (Op::Shape, "x"),
            (Op::Shape, "x"),
            (Op::Binary(binary), "xx"),
            (Op::Binary(binary), "xs"),
            (
                Op::Unary(self.pick(&[UnaryOp::Neg, UnaryOp::Abs, UnaryOp::Not, UnaryOp::Relu])),
                "x",
            ),
            (Op::Cast(Cast::to(self.dtype())), "x"),
            (Op::Where, "xxx"),
            (Op::Range, "sss"),
            (Op::Reshape { zero_copies: flag }, "xi"),
            (Op::Flatten { axis }, "x"),
            (Op::Squeeze, if flag { "x" } else { "xi" }),
            (Op::Unsqueeze, "xi"),
            (
                Op::Transpose(self.pick(&[vec![], vec![1, 0], vec![1, 2, 0]])),
                "x",
            ),
            (Op::Expand, "xi"),
            (Op::Slice, if flag { "xii" } else { "xiiii" }),
            (Op::Concat { axis }, "xx"),
            (Op::Gather { axis }, "xi"),
            (
                Op::GatherNd {
                    batch_dims: flag.into(),
                },
                "xx",
            ),
            (Op::GatherElements { axis }, "xx"),
            (Op::ScatterNd { combine: None }, "xix"),
            (
                Op::Pad(self.pick(&[
                    PadMode::Constant,
                    PadMode::Edge,
                    PadMode::Reflect,
                    PadMode::Wrap,
                ])),
                "xis",
            ),
            (Op::Tile, "xi"),
            (
                Op::ArgExtreme {
                    axis,
                    greatest: flag,
                    last: flag,
                },
                "x",
            ),
            (
                Op::TopK {
                    axis,
                    greatest: flag,
                },
                "xi",
            ),
            (Op::Unique { axis, sorted: flag }, "x"),
            (Op::NonZero, "x"),
            (
                Op::Reduce(Reduce::new(
                    self.pick(&[ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max]),
                    flag,
                )),
                "xi",
            ),
            (Op::Cumulate(Cumulate::new(CumulateOp::Sum)), "xi"),
            (Op::MatMul(MatMul::default()), "xx"),
        ];
        self.pick(&choices)
    }
}

/// A graph, with what each of its values is for one set of inputs.
#[derive(Default)]
struct Growth {
    builder: Builder,
    sizes: Bindings,
    known: Vec<(ValueId, Value)>,
}

impl Growth {
    fn input(&mut self, dice: &mut Dice) -> Value {
        let (dtype, shape) = (dice.dtype(), dice.shape());
        let mut dims: Vec<Dim> = shape.iter().map(|&size| size.into()).collect();
        for (dim, &size) in dims.iter_mut().zip(&shape) {
            if dice.flip() {
                let symbol = Symbol::named(&format!("{}{size}", dice.pick(&["m", "n"])));
                self.sizes.set(&symbol, size).unwrap();
                *dim = symbol.into();
            }
        }
        let id = self
            .builder
            .input(
                &format!("x{}", self.known.len()),
                TensorType::new(dtype, dims),
            )
            .unwrap();
        self.known.push((id, dice.tensor(dtype, &shape)));
        self.known[self.known.len() - 1].1.clone()
    }

    /// An earlier value that suits the letter, or a new constant.
    fn operand(&mut self, dice: &mut Dice, letter: char, dtype: DType) -> (ValueId, Value) {
        let suits = |tensor: &Tensor| match letter {
            'i' => tensor.dtype() == DType::I64 && tensor.shape().len() <= 1,
            's' => tensor.dtype() == dtype && tensor.len() == 1,
            _ => true,
        };
        let earlier: Vec<_> = self
            .known
            .iter()
            .filter(|(_, value)| suits(value.tensor().unwrap()))
            .collect();
        if !earlier.is_empty() && dice.below(3) < if letter == 'x' { 2 } else { 1 } {
            return dice.pick(&earlier).clone();
        }
        let (dtype, shape) = match letter {
            'i' => (DType::I64, vec![dice.pick(&[1, 1, 2, 1, 0, 4])]),
            's' => (dtype, Vec::new()),
            _ => (dtype, dice.shape()),
        };
        let value = dice.tensor(dtype, &shape);
        (
            self.builder
                .constant(value.tensor().unwrap().clone())
                .unwrap(),
            value,
        )
    }

    /// Adds a node, unless it would fail.
    fn node(&mut self, dice: &mut Dice) {
        let ((mut op, letters), mut dtype) = (dice.operator(), dice.dtype());
        let (mut ids, mut values) = (Vec::new(), Vec::new());
        for letter in letters.chars() {
            let (id, value) = self.operand(dice, letter, dtype);
            if letter == 'x' {
                dtype = self.builder.fact(id).dtype();
            }
            ids.push(id);
            values.push(value);
        }
        // The type rule takes a symbolic size as it is, even where it comes to 0.
        if let Op::Reshape { zero_copies } = &mut op {
            *zero_copies &= self.builder.fact(ids[1]).ints().is_some();
        }
        let Some(results) = evaluate(&op, &values) else {
            return;
        };
        let node = self
            .builder
            .node(op, &ids)
            .expect("a type rule accepts what may be right");
        let made = self.builder.graph().results(node).to_vec();
        for (id, result) in made.into_iter().zip(results) {
            self.check(id, result.tensor().unwrap());
            self.known.push((id, result));
        }
    }

    fn check(&self, id: ValueId, tensor: &Tensor) {
        let (fact, graph) = (self.builder.fact(id), self.builder.graph());
        let agree = |foreseen: &[Dim], found: Vec<i64>| {
            let agrees = |(dim, &found): (&Dim, &i64)| {
                !dim.follows_from_inputs() || self.sizes.evaluate(dim) == Ok(found)
            };
            foreseen.len() == found.len() && foreseen.iter().zip(&found).all(agrees)
        };
        let is_foreseen = fact.dtype() == tensor.dtype()
            && fact.shape().is_none_or(|dims| {
                agree(
                    dims,
                    tensor.shape().iter().map(|&size| size as i64).collect(),
                )
            })
            && fact
                .elements()
                .is_none_or(|elements| tensor.to_ints().is_ok_and(|found| agree(&elements, found)));
        assert!(
            is_foreseen,
            "{tensor:?} is not {fact:?} where {}, at the end of\n{graph}",
            self.sizes
        );
    }
}

/// As bits, but for the sign of zero and the payload of NaN.
fn is_same(a: &Tensor, b: &Tensor) -> bool {
    let mut pairs = a
        .to_floats()
        .unwrap()
        .into_iter()
        .zip(b.to_floats().unwrap());
    (a.dtype(), a.shape()) == (b.dtype(), b.shape())
        && pairs.all(|(a, b)| a == b || a.is_nan() && b.is_nan())
}

fn check_random_graph(seed: u64, nodes: i32) {
    let mut dice = Dice(seed);
    let mut growth = Growth::default();
    let inputs = [(); 2].map(|()| growth.input(&mut dice));
    for _ in 0..nodes {
        growth.node(&mut dice);
    }
    let Growth {
        mut builder, known, ..
    } = growth;
    for (index, (id, _)) in known.iter().enumerate() {
        builder.output(&format!("y{index}"), *id).unwrap();
    }
    let written = builder.finish().unwrap();
    let rewritten = tindra_ir::rewrite(written.clone(), &evaluate);

    let program = Interpreter::new()
        .compile(rewritten.clone(), &CompileOptions::default())
        .unwrap();
    let mut outputs = vec![Value::None; known.len()];
    let outcome = program.runner().run(&inputs, &mut outputs, &Run::default());
    assert_eq!(
        outcome,
        Ok(()),
        "{inputs:?}\n{written}\nbecame\n{rewritten}"
    );
    for (index, (found, (_, wanted))) in outputs.iter().zip(&known).enumerate() {
        assert!(
            is_same(found.tensor().unwrap(), wanted.tensor().unwrap()),
            "y{index} is {found:?}, not {wanted:?}, for {inputs:?}\n{written}\nbecame\n{rewritten}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn types_foresee_results_and_rewrites_keep_them(
        seed in any::<u64>().no_shrink(),
        nodes in 1..80,
    ) {
        check_random_graph(seed, nodes);
    }
}
