//! One call for each common node, with its constant operands.

use super::{Builder, ValueId};
use crate::error::Result;
use crate::op::{BinaryOp, Cast, Dims, MatMul, Reduce, ReduceOp, UnaryOp};
use crate::{Constant, DType, Dim, Op, Tensor};

impl Builder {
    /// Adds a constant.
    pub fn constant(&mut self, constant: impl Into<Constant>) -> Result<ValueId> {
        self.add(Op::Constant(constant.into()), &[])
    }

    /// Adds a constant `i64` vector.
    pub fn ints(&mut self, values: &[i64]) -> Result<ValueId> {
        self.constant(Tensor::vector(values.to_vec()))
    }

    /// Adds an `i64` vector of sizes that follow from the graph's inputs.
    pub fn dims(&mut self, dims: &[Dim]) -> Result<ValueId> {
        match dims.iter().map(Dim::fixed).collect::<Option<Vec<i64>>>() {
            Some(fixed) => self.constant(Tensor::vector(fixed)),
            None => self.add(Op::Dims(Dims::vector(dims)), &[]),
        }
    }

    /// Adds a number of any type, of rank 0.
    pub fn scalar(&mut self, dtype: DType, value: f64) -> Result<ValueId> {
        let tensor = match dtype {
            DType::F32 => Tensor::scalar(value as f32),
            DType::I64 => Tensor::scalar(value as i64),
            _ => Tensor::scalar(value),
        };
        let constant = self.constant(tensor)?;
        self.cast(constant, dtype)
    }

    /// Applies a function to each element.
    pub fn unary(&mut self, op: UnaryOp, x: ValueId) -> Result<ValueId> {
        self.add(Op::Unary(op), &[x])
    }

    /// Combines two tensors element by element, with broadcasting.
    pub fn binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.add(Op::Binary(op), &[a, b])
    }

    /// Converts the elements, unless they already have that type.
    pub fn cast(&mut self, x: ValueId, to: DType) -> Result<ValueId> {
        if self.fact(x).dtype() == to {
            Ok(x)
        } else {
            self.add(Op::Cast(Cast::to(to)), &[x])
        }
    }

    /// Multiplies matrices, as NumPy's `matmul` does.
    pub fn matmul(&mut self, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.add(Op::MatMul(MatMul::default()), &[a, b])
    }

    /// Gives the elements another shape, in which one size may be -1 and 0 means 0.
    pub fn reshape(&mut self, x: ValueId, shape: &[Dim]) -> Result<ValueId> {
        let shape = self.dims(shape)?;
        self.add(Op::Reshape { zero_copies: false }, &[x, shape])
    }

    /// Makes axis `i` of the result from axis `permutation[i]`.
    pub fn transpose(&mut self, x: ValueId, permutation: &[usize]) -> Result<ValueId> {
        self.add(Op::Transpose(permutation.to_vec()), &[x])
    }

    /// Inserts axes of size 1 at these positions of the result.
    pub fn unsqueeze(&mut self, x: ValueId, axes: &[i64]) -> Result<ValueId> {
        let axes = self.ints(axes)?;
        self.add(Op::Unsqueeze, &[x, axes])
    }

    /// Removes these axes, which have size 1.
    pub fn squeeze(&mut self, x: ValueId, axes: &[i64]) -> Result<ValueId> {
        let axes = self.ints(axes)?;
        self.add(Op::Squeeze, &[x, axes])
    }

    /// Keeps `start..end` of one axis.
    pub fn slice(
        &mut self,
        x: ValueId,
        axis: i64,
        start: impl Into<Dim>,
        end: impl Into<Dim>,
    ) -> Result<ValueId> {
        let operands = [
            x,
            self.dims(&[start.into()])?,
            self.dims(&[end.into()])?,
            self.ints(&[axis])?,
        ];
        self.add(Op::Slice, &operands)
    }

    /// Reduces these axes.
    pub fn reduce(
        &mut self,
        op: ReduceOp,
        x: ValueId,
        axes: &[i64],
        keep_dims: bool,
    ) -> Result<ValueId> {
        let axes = self.ints(axes)?;
        self.add(Op::Reduce(Reduce::new(op, keep_dims)), &[x, axes])
    }
}
