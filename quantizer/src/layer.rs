//! Recognises the nodes that have weights.

use tindra_ir::op::{BinaryOp, resolve_axis};
use tindra_ir::{Constant, DType, Graph, NodeId, Op, Result, ValueId};

use crate::copier::stored_constant;

/// Which operand of a convolution its bias is.
pub const CONV_BIAS: usize = 2;

/// A smaller table saves little, and may well be a lookup that must be exact.
const LEAST_TABLE: usize = 1 << 16;
/// With shorter rows, their scales would take as much room as is saved.
const LEAST_ROW: usize = 8;

/// What engines do with a layer's int8 weights.
#[derive(Clone, Copy, PartialEq)]
pub enum LayerRole {
    /// A `Conv`, or a `MatMul` by one constant matrix, which engines compute in integers.
    Integer,
    /// A `ConvTranspose` or any other `MatMul`, which they compute in floats.
    WeightsOnly,
    /// A lookup of rows in a large table.
    Table,
}

/// A node with constant float weights.
pub struct Layer {
    pub node: NodeId,
    pub role: LayerRole,
    /// Which operand the weights are.
    pub slot: usize,
    pub weights: Constant,
    /// The weights' axis of output channels, or of a table's rows.
    pub axis: usize,
}

impl Layer {
    /// The layer that `node` is, if any.
    pub fn at(graph: &Graph, node: NodeId) -> Option<Self> {
        let layer = |role: LayerRole, slot: usize, weights: &Constant, axis: usize| Self {
            node,
            role,
            slot,
            weights: weights.clone(),
            axis,
        };
        match (graph.op(node), graph.operands(node)) {
            (Op::Conv(_), &[_, w, ..]) => {
                Some(layer(LayerRole::Integer, 1, float_weights(graph, w)?, 0))
            }
            (Op::ConvTranspose(_), &[_, w, ..]) => Some(layer(
                LayerRole::WeightsOnly,
                1,
                float_weights(graph, w)?,
                1,
            )),
            (Op::MatMul(matmul), &[a, b, ..]) => {
                if let Some(weights) = float_weights(graph, b) {
                    let rank = weights.shape().len();
                    let role = if rank == 2 {
                        LayerRole::Integer
                    } else {
                        LayerRole::WeightsOnly
                    };
                    let n_axis = if matmul.transpose_b {
                        rank - 2
                    } else {
                        rank - 1
                    };
                    return Some(layer(role, 1, weights, n_axis));
                }
                let weights = float_weights(graph, a)?;
                let m_axis = weights.shape().len() - 2;
                Some(layer(LayerRole::WeightsOnly, 0, weights, m_axis))
            }
            (Op::Gather { axis }, &[data, ..]) => {
                let table = float_weights(graph, data)?;
                let shape = table.shape();
                let axis = resolve_axis(*axis, shape.len()).ok()?;
                let elements: usize = shape.iter().product();
                if elements < LEAST_TABLE || elements / shape[axis] < LEAST_ROW {
                    return None;
                }
                Some(layer(LayerRole::Table, 0, table, axis))
            }
            _ => None,
        }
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

    /// The size of the weights' axis of channels.
    pub fn axis_length(&self) -> usize {
        self.weights.shape()[self.axis]
    }

    /// How many consecutive weights share one position along that axis.
    pub fn run_length(&self) -> usize {
        self.weights.shape()[self.axis + 1..].iter().product()
    }

    /// The number of output channels.
    pub fn channels(&self, graph: &Graph) -> usize {
        self.axis_length() * self.groups(graph)
    }

    /// A number for each output channel of a `Conv` or a `MatMul`, if `value` is a constant that
    /// varies only by channel when it is broadcast against the result.
    pub fn per_channel(&self, graph: &Graph, value: ValueId) -> Option<Vec<f32>> {
        let constant = graph.constant(value)?;
        // The result's rank, and its axis of channels. Broadcasting counts axes from the last.
        let (rank, channel_axis) = if self.is_convolution(graph) {
            let rank = self.weights.shape().len();
            (rank, rank - 2)
        } else {
            (graph.fact(self.result(graph)).rank().unwrap_or(1), 0)
        };
        if constant.shape().len() > rank {
            return None;
        }
        let channels = self.channels(graph);
        for (axis, &size) in constant.shape().iter().rev().enumerate() {
            let is_per_channel = axis == channel_axis && size == channels;
            if size != 1 && !is_per_channel {
                return None;
            }
        }
        // A single number stands for every channel.
        let numbers = floats(constant).ok()?;
        Some(numbers.into_iter().cycle().take(channels).collect())
    }

    /// If the only reader of `value` combines it with a number for each channel: that node, its
    /// operator and those numbers.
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
        } else if op.is_commutative() {
            a
        } else {
            return None;
        };
        Some((reader, op, self.per_channel(graph, other)?))
    }

    /// The node that adds a constant bias, with that bias: a convolution itself, or the `Add` after
    /// a `MatMul`.
    pub fn bias(&self, graph: &Graph) -> Option<(NodeId, Vec<f32>)> {
        if self.is_convolution(graph) {
            let &bias = graph.operands(self.node).get(CONV_BIAS)?;
            let bias = floats(stored_constant(graph, bias)?).ok()?;
            return Some((self.node, bias));
        }
        let (node, op, bias) = self.step_after(graph, self.result(graph))?;
        (op == BinaryOp::Add).then_some((node, bias))
    }
}

/// The constant behind `value`, if it is a float tensor of at least two axes and 16 bits, and not
/// empty.
fn float_weights(graph: &Graph, value: ValueId) -> Option<&Constant> {
    let weights = stored_constant(graph, value)?;
    let is_wide_float = weights.dtype().is_float() && weights.dtype().bits() >= 16;
    let has_matrices = weights.shape().len() >= 2 && !weights.shape().contains(&0);
    (is_wide_float && has_matrices).then_some(weights)
}

/// A constant's elements as `f32`.
pub fn floats(constant: &Constant) -> Result<Vec<f32>> {
    let tensor = constant.load()?;
    match tensor.dtype() {
        DType::F32 => tensor.into_vec(),
        _ => Ok(tensor.to_floats()?.into_iter().map(|x| x as f32).collect()),
    }
}
