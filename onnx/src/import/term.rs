//! A value of the graph under construction, with operators and methods that add nodes.

use std::ops;

use tindra_ir::op::{BinaryOp, Cast, MatMul, PadMode, Reduce, ReduceOp, UnaryOp};
use tindra_ir::{Constant, DType, Fact, Op, Tensor, ValueId};

use super::Emitter;
use crate::error::{Result, unsupported};

/// A value of the graph being built. Arithmetic on terms adds nodes: `x * (x * alpha).sigmoid()`
/// adds three.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub(super) emitter: &'a Emitter,
    /// `None` once the emitter has failed.
    pub(super) id: Option<ValueId>,
}

/// A term, or a number that takes the element type of the term that it meets.
pub trait Operand<'a> {
    fn term(&self, emitter: &'a Emitter, dtype: DType) -> Term<'a>;

    /// As a trait object, so that [`list!`] can mix numbers and terms.
    fn erased(&self) -> &dyn Operand<'a>
    where
        Self: Sized,
    {
        self
    }

    /// The elements, if they are integers known at import.
    fn ints(&self) -> Option<Vec<i64>> {
        None
    }
}

impl<'a> Operand<'a> for Term<'a> {
    fn term(&self, _: &'a Emitter, _: DType) -> Term<'a> {
        *self
    }

    fn ints(&self) -> Option<Vec<i64>> {
        self.fact().ints()
    }
}

impl<'a> Operand<'a> for f64 {
    fn term(&self, emitter: &'a Emitter, dtype: DType) -> Term<'a> {
        emitter.number(dtype, *self)
    }
}

impl<'a> Operand<'a> for i64 {
    fn term(&self, emitter: &'a Emitter, dtype: DType) -> Term<'a> {
        match dtype {
            DType::F32 => emitter.number(dtype, *self as f64),
            _ => emitter.constant(Tensor::scalar(*self)).cast(dtype),
        }
    }

    fn ints(&self) -> Option<Vec<i64>> {
        Some(vec![*self])
    }
}

impl<'a> Operand<'a> for Vec<i64> {
    fn term(&self, emitter: &'a Emitter, dtype: DType) -> Term<'a> {
        emitter.vector(self).cast(dtype)
    }

    fn ints(&self) -> Option<Vec<i64>> {
        Some(self.clone())
    }
}

/// The pieces of a shape or another list of integers: numbers, and terms of rank 0 or 1.
macro_rules! list {
    ($($piece:expr),* $(,)?) => { &[$($crate::import::Operand::erased(&$piece)),*] };
}
pub(crate) use list;

macro_rules! arithmetic {
    ($($name:ident $method:ident,)*) => {$(
        impl<'a, T: Operand<'a>> ops::$name<T> for Term<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$name, other)
            }
        }
    )*};
}

arithmetic! { Add add, Sub sub, Mul mul, Div div, }

macro_rules! unary_methods {
    ($($method:ident => $op:ident,)*) => {$(
        pub fn $method(self) -> Self {
            self.unary(UnaryOp::$op)
        }
    )*};
}

macro_rules! binary_methods {
    ($($method:ident => $op:ident,)*) => {$(
        pub fn $method(self, other: impl Operand<'a>) -> Self {
            self.binary(BinaryOp::$op, other)
        }
    )*};
}

impl<'a> Term<'a> {
    unary_methods! {
        abs => Abs,
        exp => Exp,
        ln => Log,
        negated => Neg,
        recip => Reciprocal,
        sigmoid => Sigmoid,
        sqrt => Sqrt,
        tanh => Tanh,
    }

    binary_methods! {
        and => And,
        at_least => GreaterOrEqual,
        at_most => LessOrEqual,
        equals => Equal,
        greater => Greater,
        less => Less,
        max => Max,
        min => Min,
        or => Or,
        pow => Pow,
    }

    pub fn fact(self) -> Fact {
        self.emitter.fact(self.id)
    }

    pub fn constant(self) -> Option<Constant> {
        self.emitter.constant_of(self.id?)
    }

    /// The constant that has these elements, perhaps under another shape.
    pub fn stored(self) -> Option<Constant> {
        self.emitter.constant_behind(self.id?)
    }

    /// A number in the same graph.
    pub fn number(self, dtype: DType, value: f64) -> Self {
        self.emitter.number(dtype, value)
    }

    /// Zeros of this element type.
    pub fn zeros(self, shape: &[&dyn Operand<'a>]) -> Self {
        self.number(self.dtype(), 0.0).expand(shape)
    }

    pub fn dtype(self) -> DType {
        self.fact().dtype()
    }

    pub fn rank(self) -> Option<usize> {
        self.fact().rank()
    }

    /// The rank, for a lowering that cannot do without.
    pub fn known_rank(self) -> Result<i64> {
        self.rank()
            .map(|rank| rank as i64)
            .ok_or_else(|| unsupported!("an input whose rank is not known at load"))
    }

    /// The size of an axis, if it is fixed.
    pub fn fixed_size(self, axis: i64) -> Option<i64> {
        let fact = self.fact();
        let shape = fact.shape()?;
        let axis = tindra_ir::op::resolve_axis(axis, shape.len()).ok()?;
        shape[axis].fixed()
    }

    /// Whether the first axis is known to have no elements.
    pub fn is_empty_list(self) -> bool {
        self.fixed_size(0) == Some(0)
    }

    /// Whether this is known at import to hold the one integer `value`.
    pub fn is_known_to_be(self, value: i64) -> bool {
        self.ints().is_some_and(|known| known == [value])
    }

    /// Adds a node whose first operand this is.
    pub fn apply(self, op: Op, others: &[Self]) -> Self {
        self.emitter.apply(op, &[&[self], others].concat())
    }

    /// Adds a node whose only operand this is, and gives all its results; none after an error.
    pub fn results(self, op: Op) -> Vec<Self> {
        self.emitter.node(op, &[self])
    }

    /// As [`apply`](Self::apply), with a last operand that may be left out.
    pub fn apply_with_optional(self, op: Op, others: &[Self], last: Option<Self>) -> Self {
        self.apply(op, &[others, last.as_slice()].concat())
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        self.apply(Op::Unary(op), &[])
    }

    pub fn binary(self, op: BinaryOp, other: impl Operand<'a>) -> Self {
        self.apply(Op::Binary(op), &[other.term(self.emitter, self.dtype())])
    }

    /// This where the condition holds, and `other` elsewhere.
    pub fn when(self, condition: Self, other: impl Operand<'a>) -> Self {
        condition.apply(Op::Where, &[self, other.term(self.emitter, self.dtype())])
    }

    /// Multiplies by a factor, unless it is 1. Integers are scaled as floats, and truncated.
    pub fn scaled(self, factor: f64) -> Self {
        match self.dtype() {
            _ if factor == 1.0 => self,
            dtype if dtype.is_float() || factor.fract() == 0.0 => self * factor,
            dtype => (self.cast(DType::F64) * factor).cast(dtype),
        }
    }

    /// Adds `other`, if there is one.
    pub fn plus(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| self + other)
    }

    pub fn cast(self, to: DType) -> Self {
        if self.dtype() == to {
            self
        } else {
            self.apply(Op::Cast(Cast::to(to)), &[])
        }
    }

    /// In a float type in which a formula of several steps loses nothing: `f32` for narrower
    /// floats, `f64` for integers.
    pub fn widened(self) -> Self {
        let dtype = self.dtype();
        let fits_f32 = dtype.is_float() && dtype != DType::F64;
        self.cast(if fits_f32 { DType::F32 } else { DType::F64 })
    }

    pub fn shape(self) -> Self {
        self.apply(Op::Shape, &[])
    }

    /// The size of an axis, as a scalar.
    pub fn size(self, axis: i64) -> Self {
        match self.fixed_size(axis) {
            Some(size) => size.term(self.emitter, DType::I64),
            None => self.shape().gather(axis, 0),
        }
    }

    /// The sizes of the axes `start..end`, which count from the back if negative.
    pub fn sizes(self, start: i64, end: i64) -> Self {
        self.shape().slice(0, start, end)
    }

    /// A 1 for each axis from this one on.
    pub fn ones_from(self, axis: i64) -> Self {
        self.emitter
            .vector(&[1])
            .expand(list![self.sizes(axis, i64::MAX).shape()])
    }

    /// The product of all elements, as a scalar.
    pub fn product(self) -> Self {
        self.apply(Op::Reduce(Reduce::new(ReduceOp::Product, false)), &[])
    }

    pub fn reshape(self, shape: &[&dyn Operand<'a>]) -> Self {
        self.apply(
            Op::Reshape { zero_copies: false },
            &[self.emitter.join(shape)],
        )
    }

    pub fn expand(self, shape: &[&dyn Operand<'a>]) -> Self {
        self.apply(Op::Expand, &[self.emitter.join(shape)])
    }

    pub fn flatten(self, axis: i64) -> Self {
        self.apply(Op::Flatten { axis }, &[])
    }

    pub fn unsqueeze(self, axes: &[i64]) -> Self {
        if axes.is_empty() {
            self
        } else {
            self.apply(Op::Unsqueeze, &[self.emitter.vector(axes)])
        }
    }

    pub fn squeeze(self, axes: &[i64]) -> Self {
        if axes.is_empty() {
            self
        } else {
            self.apply(Op::Squeeze, &[self.emitter.vector(axes)])
        }
    }

    pub fn transpose(self, permutation: &[usize]) -> Self {
        let is_identity = permutation.is_sorted() && self.rank() == Some(permutation.len());
        if is_identity {
            self
        } else {
            self.apply(Op::Transpose(permutation.to_vec()), &[])
        }
    }

    pub fn slice(self, axis: i64, start: impl Operand<'a>, end: impl Operand<'a>) -> Self {
        let starts = self.emitter.join(list![start]);
        let ends = self.emitter.join(list![end]);
        let axes = self.emitter.vector(&[axis]);
        self.apply(Op::Slice, &[starts, ends, axes])
    }

    pub fn reversed(self, axis: i64) -> Self {
        let starts = self.emitter.vector(&[-1]);
        let ends = self.emitter.vector(&[i64::MIN]);
        let axes = self.emitter.vector(&[axis]);
        let steps = self.emitter.vector(&[-1]);
        self.apply(Op::Slice, &[starts, ends, axes, steps])
    }

    /// The same tensor, if an axis has this size; otherwise an error, at load where possible.
    pub fn with_size(self, axis: i64, size: Self) -> Self {
        if (self.size(axis) - size).is_known_to_be(0) {
            return self;
        }
        // A reshape fails if the number of elements changes.
        let before = self.sizes(0, axis);
        let after = self.sizes(axis, i64::MAX).slice(0, 1, i64::MAX);
        self.reshape(list![before, size, after])
    }

    pub fn pad(self, pads: Self, value: impl Operand<'a>, axes: Option<Self>) -> Self {
        let value = value.term(self.emitter, self.dtype());
        self.apply_with_optional(Op::Pad(PadMode::Constant), &[pads, value], axes)
    }

    pub fn gather(self, indices: impl Operand<'a>, axis: i64) -> Self {
        self.apply(
            Op::Gather { axis },
            &[indices.term(self.emitter, DType::I64)],
        )
    }

    pub fn reduce(self, op: ReduceOp, axes: &[i64], keep_dims: bool) -> Self {
        self.apply(
            Op::Reduce(Reduce::new(op, keep_dims)),
            &[self.emitter.vector(axes)],
        )
    }

    pub fn matmul(self, other: Self) -> Self {
        self.apply(Op::MatMul(MatMul::default()), &[other])
    }

    /// The product with the transpose of `other`.
    pub fn matmul_transposed(self, other: Self) -> Self {
        self.apply(Op::MatMul(MatMul::transposed_b()), &[other])
    }

    /// The integers from `start` up to but without this scalar.
    pub fn range_from(self, start: i64) -> Self {
        let start = start.term(self.emitter, DType::I64);
        let step = 1.term(self.emitter, DType::I64);
        start.apply(Op::Range, &[self, step])
    }

    /// With axes of size 1 added at the end, so that this tensor's first axis meets `axis` of `x`
    /// in a broadcast.
    pub fn aligned(self, x: Self, axis: i64) -> Self {
        if let (Some(own_rank), Some(rank)) = (self.rank(), x.rank()) {
            let axis = if axis < 0 {
                axis.saturating_add(rank as i64)
            } else {
                axis
            };
            let wanted_rank = rank as i64 - axis.max(0);
            let new_axes: Vec<i64> = (own_rank as i64..wanted_rank).collect();
            return self.unsqueeze(&new_axes);
        }
        // Without the ranks, the number of new axes is computed when the graph runs.
        let ones = x.ones_from(axis).slice(0, self.shape().shape(), i64::MAX);
        self.reshape(list![self.shape(), ones])
    }
}
