//! Epilogue fusion: one step computes a GEMM, a convolution or a group norm, and also the
//! element-wise nodes after it.
//!
//! Those nodes form a *chain*, whose first node is its *head*. The head's kernel has a fixed
//! epilogue, which it applies to each element before storing it:
//!
//! ```text
//! activation(x * scale + bias + residual) * factor + term
//! ```
//!
//! Every part is optional. `scale` and `bias` have a number for each *column*, that is, for each
//! column of a GEMM's result or each channel of an image. So `Conv, Mul, Add, Relu` is one chain if
//! the `Mul` and the `Add` take a number for each channel.
//!
//! - [`start`] decides whether a node can be a head.
//! - [`grow`] fits the nodes after it into the epilogue.
//! - [`emit`] turns a finished chain into a step.

mod emit;
mod grow;
mod start;

use tindra_ir::op::UnaryOp;
use tindra_ir::{Graph, NodeId, ValueId};

use super::int8::Int8Operands;
use crate::kernels::int8::EpilogueQuantization;

/// A number for each column.
#[derive(Clone)]
pub enum PerColumn {
    /// Known while compiling.
    Fixed(Vec<f32>),
    /// A value that exists only while the program runs. It may be one number for all columns.
    Computed(ValueId),
}

/// Nodes that run as one step: a head, and those that its epilogue does.
pub struct Chain {
    /// In the order of the graph, so the head comes first.
    pub nodes: Vec<NodeId>,
    /// The result of the last node.
    pub result: ValueId,
    /// The axis of the result that holds the columns.
    pub column_axis: usize,
    /// The head's operands, if it multiplies 8-bit integers.
    pub int8: Option<Int8Operands>,
    /// Where the epilogue reads, rounds to or writes 8-bit integers. Only an `int8` head can.
    pub quantization: EpilogueQuantization,
    columns: usize,
    scale: Option<PerColumn>,
    bias: Option<PerColumn>,
    /// A term with the result's shape, or one row for all of the result's rows.
    residual: Option<ValueId>,
    activation: Option<UnaryOp>,
    /// The factor and the term after the activation.
    rescaling: Option<(f32, f32)>,
}

impl Chain {
    /// A chain of these nodes, head first, whose epilogue has at most a scale and a bias so far.
    /// The last node's result has `columns` columns (or channels), along `column_axis`.
    pub fn new(
        nodes: Vec<NodeId>,
        graph: &Graph,
        column_axis: usize,
        columns: usize,
        [scale, bias]: [Option<PerColumn>; 2],
    ) -> Self {
        let last = nodes[nodes.len() - 1];
        Self {
            nodes,
            result: graph.results(last)[0],
            column_axis,
            int8: None,
            quantization: EpilogueQuantization::default(),
            columns,
            scale,
            bias,
            residual: None,
            activation: None,
            rescaling: None,
        }
    }

    pub fn head(&self) -> NodeId {
        self.nodes[0]
    }

    /// The step's name, such as `Conv3x3+Add+Relu` if the head is called `Conv3x3`.
    pub fn name(&self, graph: &Graph, head_name: &str) -> String {
        let mut name = head_name.to_owned();
        for &node in &self.nodes[1..] {
            name.push('+');
            name.push_str(graph.op(node).name());
        }
        name
    }
}
