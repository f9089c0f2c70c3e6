//! The graph under construction, and the operands that motifs ask for. A motif that cannot go on
//! gives `None`.

use tindra::ir::op::{BinaryOp, UnaryOp};
use tindra::ir::{Builder, DType, Dim, Graph, Op, Tensor, TensorType, ValueId};

use super::dice::Dice;
use super::{attention, layers, spelled, views};

/// Keeps the interpreter quick, with every symbol at [`TYPICAL_SIZE`].
const MOST_ELEMENTS: i64 = 6000;
const TYPICAL_SIZE: i64 = 4;

type Motif = fn(&mut Grower, ValueId) -> Option<ValueId>;

const MOTIFS: &[Motif] = &[
    layers::elementwise,
    layers::linear,
    layers::sibling_products,
    layers::convolution,
    layers::convolution,
    layers::pool,
    layers::reduction,
    layers::quantized_linear,
    layers::concatenation,
    spelled::norm,
    spelled::activation,
    attention::attention,
    views::view,
    views::view,
    views::cut,
    views::positions,
];

pub struct Grower {
    pub dice: Dice,
    pub builder: Builder,
    /// The values that later motifs may read.
    pool: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

pub fn grow(recipe: &[u64]) -> Graph {
    let mut g = Grower {
        dice: Dice::new(0),
        builder: Builder::new(),
        pool: Vec::new(),
        outputs: Vec::new(),
    };
    // This input gives both symbols their sizes, whichever others there are.
    let mut last = g.input(&[Dim::symbol("b"), Dim::symbol("s"), 8.into()]);
    for &seed in recipe {
        g.dice = Dice::new(seed);
        let x = match g.dice.below(10) {
            0..6 => last,
            6..8 => g.dice.pick(&g.pool),
            _ => {
                let shape: Vec<Dim> = (0..1 + g.dice.below(4)).map(|_| g.size()).collect();
                if is_small(&shape) {
                    g.input(&shape)
                } else {
                    last
                }
            }
        };
        if let Some(result) = g.dice.pick(MOTIFS)(&mut g, x) {
            if g.builder.graph().readers(last).is_empty() {
                g.outputs.push(last);
            }
            last = result;
        }
    }
    for (position, &value) in g.outputs.iter().chain([&last]).enumerate() {
        g.builder.output(&format!("y{position}"), value).unwrap();
    }
    g.builder.finish().unwrap()
}

fn is_small(shape: &[Dim]) -> bool {
    let count = shape
        .iter()
        .product::<Dim>()
        .substitute(&|_| Some(TYPICAL_SIZE.into()));
    count.fixed().is_some_and(|count| count <= MOST_ELEMENTS)
}

impl Grower {
    pub fn shape(&self, x: ValueId) -> Vec<Dim> {
        self.builder.fact(x).shape().unwrap().to_vec()
    }

    /// A fixed size on either side of the widths of vectors and tiles.
    pub fn width(&mut self) -> usize {
        self.dice
            .pick(&[1, 2, 3, 4, 6, 7, 8, 8, 9, 12, 16, 16, 17, 24, 32, 33])
    }

    pub fn size(&mut self) -> Dim {
        match self.dice.below(40) {
            0 => 0.into(),
            1..12 => Dim::symbol(self.dice.pick(&["b", "s"])),
            _ => self.width().into(),
        }
    }

    pub fn typed_input(&mut self, dtype: DType, shape: &[Dim]) -> ValueId {
        let name = format!("x{}", self.builder.graph().inputs().len());
        self.builder
            .input(&name, TensorType::new(dtype, shape))
            .unwrap()
    }

    pub fn input(&mut self, shape: &[Dim]) -> ValueId {
        let input = self.typed_input(DType::F32, shape);
        self.pool.push(input);
        input
    }

    /// Adds a node whose result only this motif reads, because it is huge or ill-conditioned.
    pub fn private(&mut self, op: Op, operands: &[ValueId]) -> Option<ValueId> {
        let result = self.builder.add(op, operands).ok()?;
        is_small(self.builder.fact(result).shape()?).then_some(result)
    }

    /// Adds a node whose result later motifs, and the outputs, may read too.
    pub fn add(&mut self, op: Op, operands: &[ValueId]) -> Option<ValueId> {
        let result = self.private(op, operands)?;
        self.pool.push(result);
        self.sometimes_output(result);
        Some(result)
    }

    pub fn sometimes_output(&mut self, value: ValueId) {
        if self.dice.chance(3) {
            self.outputs.push(value);
        }
    }

    pub fn output(&mut self, value: ValueId) {
        self.outputs.push(value);
    }

    pub fn unary(&mut self, function: UnaryOp, x: ValueId) -> Option<ValueId> {
        self.add(Op::Unary(function), &[x])
    }

    pub fn binary(&mut self, function: BinaryOp, a: ValueId, b: ValueId) -> Option<ValueId> {
        let is_swapped = function.is_commutative() && self.dice.chance(50);
        self.add(
            Op::Binary(function),
            &if is_swapped { [b, a] } else { [a, b] },
        )
    }

    /// `x` combined with a number, which may have more axes than `x`.
    pub fn with_number(&mut self, function: BinaryOp, x: ValueId, number: f32) -> Option<ValueId> {
        let rank = if self.dice.chance(6) {
            self.dice.below(5)
        } else {
            0
        };
        let number = self.constant(Tensor::from_vec(&vec![1; rank], vec![number]).unwrap());
        self.binary(function, x, number)
    }

    /// `x * factor`, as a product or a quotient.
    pub fn scaled(&mut self, x: ValueId, factor: f32) -> Option<ValueId> {
        match self.dice.chance(50) {
            true => self.with_number(BinaryOp::Mul, x, factor),
            false => self.with_number(BinaryOp::Div, x, factor.recip()),
        }
    }

    pub fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.builder.constant(tensor).unwrap()
    }

    pub fn weights(&mut self, shape: &[usize], bound: f32) -> ValueId {
        let tensor = self.dice.tensor(shape, bound);
        self.constant(tensor)
    }

    pub fn ints(&mut self, values: &[i64]) -> ValueId {
        self.builder.ints(values).unwrap()
    }

    pub fn reshape(&mut self, x: ValueId, shape: &[Dim]) -> Option<ValueId> {
        let shape = self.builder.dims(shape).ok()?;
        self.add(Op::Reshape { zero_copies: false }, &[x, shape])
    }

    pub fn expand(&mut self, x: ValueId, shape: &[Dim]) -> Option<ValueId> {
        let shape = self.builder.dims(shape).ok()?;
        self.add(Op::Expand, &[x, shape])
    }

    pub fn transpose(&mut self, x: ValueId, permutation: &[usize]) -> Option<ValueId> {
        self.add(Op::Transpose(permutation.to_vec()), &[x])
    }

    /// A shape that broadcasts to this one.
    pub fn thinner(&mut self, shape: &[Dim]) -> Vec<Dim> {
        let skipped = self.dice.below(shape.len() + 1);
        shape[skipped..]
            .iter()
            .map(|size| {
                if self.dice.chance(35) {
                    1.into()
                } else {
                    size.clone()
                }
            })
            .collect()
    }

    /// Constants for one axis of `x`, shaped to broadcast along the others; now and then for
    /// another axis.
    pub fn per_channel(&mut self, x: ValueId, axis: usize) -> Option<ValueId> {
        let shape = self.shape(x);
        let other = self.dice.below(shape.len());
        let axis = self.dice.mostly(axis, other);
        let mut own = vec![1; shape.len()];
        *own.get_mut(axis)? = shape.get(axis)?.size().unwrap_or(1);
        let skipped = if self.dice.chance(70) { axis } else { 0 };
        Some(self.weights(&own[skipped..], 1.5))
    }

    /// An earlier value of the shape of `x`, or else a new input.
    pub fn peer(&mut self, x: ValueId) -> ValueId {
        let shape = self.shape(x);
        let peers: Vec<ValueId> = self
            .pool
            .iter()
            .copied()
            .filter(|&other| self.shape(other) == shape)
            .collect();
        if peers.is_empty() || self.dice.chance(25) {
            self.input(&shape)
        } else {
            self.dice.pick(&peers)
        }
    }

    /// Any second operand for `x`.
    pub fn partner(&mut self, x: ValueId) -> Option<ValueId> {
        let shape = self.shape(x);
        let thinner = self.thinner(&shape);
        let mut fixed: Vec<usize> = thinner
            .iter()
            .map(|size| size.size().unwrap_or(1))
            .collect();
        match self.dice.below(6) {
            0 => Some(self.input(&thinner)),
            1 => Some(self.weights(&fixed, 1.5)),
            2 => {
                if self.dice.chance(30) {
                    fixed.insert(0, 1);
                }
                let neutral = vec![self.dice.pick(&[0.0f32, 1.0]); fixed.iter().product()];
                Some(self.constant(Tensor::from_vec(&fixed, neutral).unwrap()))
            }
            3 => {
                let small = self.input(&thinner);
                self.expand(small, &shape)
            }
            _ => Some(self.peer(x)),
        }
    }
}
