//! Recognises the nodes that have weights.

use tindra_ir::op::{BinaryOp, resolve_axis};
use tindra_ir::{Constant, DType, Graph, NodeId, Op, Result, ValueId};

use crate::copier::stored;

/// A smaller table saves little, and may well be a lookup that must be exact.
const LEAST_TABLE: usize = 1 << 16;
/// With shorter rows, their scales would take as much room as is saved.
const LEAST_ROW: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A convolution or a product by a matrix, which engines compute in integers.
    Integer,
    /// Another product, which they compute in floats.
    Stored,
    /// A lookup of rows in a large table.
    Table,
}

/// A node with constant float weights.
pub struct Layer {
    pub node: NodeId,
    pub role: Role,
    /// Which operand the weights are.
    pub slot: usize,
    pub weights: Constant,
    /// The weights' axis of output channels, or of a table's rows.
    pub axis: usize,
}

impl Layer {
    pub fn at(graph: &Graph, node: NodeId) -> Option<Self> {
        let weights = |slot: usize| {
            stored(graph, *graph.operands(node).get(slot)?)
                .filter(|weights| weights.dtype().is_float() && weights.dtype().bits() >= 16)
                .filter(|weights| weights.shape().len() >= 2 && !weights.shape().contains(&0))
        };
        let rank = |slot: usize| Some(weights(slot)?.shape().len());
        let (role, slot, axis) = match graph.op(node) {
            Op::Conv(_) => (Role::Integer, 1, 0),
            Op::ConvTranspose(_) => (Role::Stored, 1, 1),
            Op::MatMul(matmul) => match rank(1) {
                Some(2) => (Role::Integer, 1, usize::from(!matmul.transpose_b)),
                Some(rank) => (Role::Stored, 1, rank - 1 - usize::from(matmul.transpose_b)),
                None => (Role::Stored, 0, rank(0)? - 2),
            },
            Op::Gather { axis } => {
                let shape = weights(0)?.shape();
                let (axis, count) = (
                    resolve_axis(*axis, shape.len()).ok()?,
                    shape.iter().product::<usize>(),
                );
                (count >= LEAST_TABLE && count / shape[axis] >= LEAST_ROW).then_some((
                    Role::Table,
                    0,
                    axis,
                ))?
            }
            _ => return None,
        };
        Some(Self {
            node,
            role,
            slot,
            weights: weights(slot)?.clone(),
            axis,
        })
    }

    pub fn result(&self, graph: &Graph) -> ValueId {
        graph.results(self.node)[0]
    }

    pub fn is_f32(&self, graph: &Graph) -> bool {
        graph.fact(self.result(graph)).dtype() == DType::F32
    }

    pub fn is_convolution(&self, graph: &Graph) -> bool {
        matches!(graph.op(self.node), Op::Conv(_) | Op::ConvTranspose(_))
    }

    /// The groups whose output channels share each position along the weights' axis.
    pub fn groups(&self, graph: &Graph) -> usize {
        if let Op::ConvTranspose(conv) = graph.op(self.node) {
            conv.groups
        } else {
            1
        }
    }

    /// The number of positions along the weights' axis, and of consecutive elements at each.
    pub fn runs(&self) -> (usize, usize) {
        let shape = self.weights.shape();
        (shape[self.axis], shape[self.axis + 1..].iter().product())
    }

    /// A number for each output channel of a convolution or a product by a matrix, if `value` is a
    /// constant that broadcasts against its result as just that.
    pub fn per_channel(&self, graph: &Graph, value: ValueId) -> Option<Vec<f32>> {
        let constant = graph.constant(value)?;
        let (rank, from_back) = match self.is_convolution(graph) {
            true => (self.weights.shape().len(), self.weights.shape().len() - 2),
            false => (graph.fact(self.result(graph)).rank().unwrap_or(1), 0),
        };
        let channels = self.runs().0 * self.groups(graph);
        let fits =
            |(axis, &size): (usize, &usize)| size == 1 || (axis, size) == (from_back, channels);
        if constant.shape().len() > rank || !constant.shape().iter().rev().enumerate().all(fits) {
            return None;
        }
        Some(
            floats(constant)
                .ok()?
                .into_iter()
                .cycle()
                .take(channels)
                .collect(),
        )
    }

    /// The node that alone reads `value`, if it combines it with a number for each channel, with
    /// those numbers.
    pub fn step_after(
        &self,
        graph: &Graph,
        value: ValueId,
    ) -> Option<(NodeId, BinaryOp, Vec<f32>)> {
        let reader = graph.sole_reader(value)?;
        let (&Op::Binary(op), &[a, b]) = (graph.op(reader), graph.operands(reader)) else {
            return None;
        };
        let other = if a == value {
            b
        } else {
            op.is_commutative().then_some(a)?
        };
        Some((reader, op, self.per_channel(graph, other)?))
    }

    /// The node that adds a constant bias, with that bias: a convolution itself, or the `Add` after
    /// a product.
    pub fn bias(&self, graph: &Graph) -> Option<(NodeId, Vec<f32>)> {
        if self.is_convolution(graph) {
            return Some((
                self.node,
                floats(stored(graph, *graph.operands(self.node).get(2)?)?).ok()?,
            ));
        }
        let (node, op, bias) = self.step_after(graph, self.result(graph))?;
        (op == BinaryOp::Add).then_some((node, bias))
    }
}

pub fn floats(constant: &Constant) -> Result<Vec<f32>> {
    let tensor = constant.load()?;
    match tensor.dtype() {
        DType::F32 => tensor.into_vec(),
        _ => Ok(tensor.to_floats()?.into_iter().map(|x| x as f32).collect()),
    }
}
