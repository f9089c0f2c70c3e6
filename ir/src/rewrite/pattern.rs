//! Questions that several rules ask of a graph.

use crate::op::{BinaryOp, UnaryOp};
use crate::{DType, Dim, Graph, Op, Tensor, ValueId};

/// Larger constants are not searched for a pattern.
pub const LARGEST_SEARCHED: usize = 64 << 10;

impl Graph {
    pub(super) fn shape_of(&self, value: ValueId) -> Option<Vec<Dim>> {
        self.fact(value).shape().map(<[Dim]>::to_vec)
    }

    /// Whether two tensors have one element type and provably one shape.
    pub(super) fn same_type(&self, a: ValueId, b: ValueId) -> bool {
        self.fact(a).rank().is_some() && self.fact(a).ty() == self.fact(b).ty()
    }

    /// The operand, if the value is this function of it.
    pub(super) fn as_unary(&self, value: ValueId, function: UnaryOp) -> Option<ValueId> {
        self.first_operand_if(value, |op| *op == Op::Unary(function))
    }

    /// The operands, if the value is this function of them.
    pub(super) fn as_binary(&self, value: ValueId, function: BinaryOp) -> Option<[ValueId; 2]> {
        match self.definition(value)? {
            (&Op::Binary(op), &[a, b]) if op == function => Some([a, b]),
            _ => None,
        }
    }

    /// The first operand, if the value's operator passes the test.
    pub(super) fn first_operand_if(
        &self,
        value: ValueId,
        test: impl Fn(&Op) -> bool,
    ) -> Option<ValueId> {
        let (op, operands) = self.definition(value)?;
        test(op).then(|| operands[0])
    }

    /// The element of an integer tensor that has just one, if it is known.
    pub(super) fn single_element(&self, value: ValueId) -> Option<Dim> {
        let [element] = <[Dim; 1]>::try_from(self.fact(value).elements()?).ok()?;
        Some(element)
    }

    /// What the value is a broadcast of, or else the value.
    pub(super) fn unexpanded(&self, value: ValueId) -> ValueId {
        self.first_operand_if(value, |op| *op == Op::Expand)
            .unwrap_or(value)
    }

    /// `x` and `factor`, if the value is `x * factor` or `x / (1 / factor)` and has the shape of
    /// `x`.
    pub(super) fn as_scaled(&self, value: ValueId) -> Option<(ValueId, f64)> {
        let (x, factor) = match self.definition(value)? {
            (Op::Binary(BinaryOp::Mul), &[a, b]) => {
                either_order([a, b], |x, factor| Some((x, self.fact(factor).scalar()?)))?
            }
            (Op::Binary(BinaryOp::Div), &[x, divisor]) => (x, self.fact(divisor).scalar()?.recip()),
            _ => return None,
        };
        self.same_type(x, value).then_some((x, factor))
    }

    /// The number that fills a constant, if one does.
    pub(super) fn fill_value(&self, value: ValueId) -> Option<f64> {
        let tensor = self.constant(value)?.in_memory()?;
        if tensor.bytes().len() > LARGEST_SEARCHED {
            return None;
        }
        let width = tensor.dtype().bits().div_ceil(8);
        let (first, rest) = tensor.bytes().split_at_checked(width)?;
        if !rest.chunks(width).all(|element| element == first) {
            return None;
        }
        let scalar = Tensor::from_bytes(tensor.dtype(), &[], first).ok()?;
        scalar.to_floats().ok()?.first().copied()
    }
}

/// Tries a match on two operands in both orders.
pub fn either_order<T>(
    [a, b]: [ValueId; 2],
    mut test: impl FnMut(ValueId, ValueId) -> Option<T>,
) -> Option<T> {
    test(a, b).or_else(|| test(b, a))
}

/// Whether two numbers differ by no more than a few roundings to this type.
pub fn is_near(dtype: DType, found: f64, wanted: f64) -> bool {
    let tolerance = match dtype {
        DType::BF16 => 1e-2,
        DType::F16 => 1e-3,
        DType::F32 => 1e-6,
        _ => 1e-14,
    };
    (found - wanted).abs() <= tolerance * wanted.abs()
}

/// A number as an attribute, if a computation in this type loses nothing by that.
pub fn as_attribute(dtype: DType, number: f64) -> Option<f32> {
    is_near(dtype, f64::from(number as f32), number).then_some(number as f32)
}

/// Whether the operator combines the elements that share a position, after broadcasting.
pub fn is_elementwise(op: &Op) -> bool {
    matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Where | Op::Cast(_))
}
