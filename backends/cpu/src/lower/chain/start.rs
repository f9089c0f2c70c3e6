//! Decides which GEMMs and convolutions can head a chain. Group norms have
//! [their own rule](crate::lower::group_norm::start_chain).

use tindra_backend::Result;
use tindra_ir::{NodeId, Op};

use super::{Chain, PerColumn};
use crate::kernels::convert::is_float;
use crate::lower::Compiler;
use crate::lower::constants::constant_shape;
use crate::lower::gemm::transposes_b;
use crate::lower::int8::Int8Operands;
use crate::lower::stages::NodeStage;

impl Chain {
    /// The chain of `node` alone, if it is a GEMM or a convolution whose weights can be packed.
    pub fn start(compiler: &mut Compiler<'_>, node: NodeId) -> Result<Option<Self>> {
        let graph = compiler.graph;
        let op = graph.op(node);
        let Some((column_axis, columns)) = packable_columns(compiler, node) else {
            return Ok(None);
        };
        let mut chain = Self::new(vec![node], graph, column_axis, columns, [None, None]);

        // An integer operator has no float kernel to fall back on, and no bias.
        if matches!(op, Op::ConvInteger(_) | Op::MatMulInteger) {
            chain.int8 = Int8Operands::of_integer_operator(compiler, node);
            return Ok(chain.int8.is_some().then_some(chain));
        }
        if !is_float(graph.fact(chain.result).dtype()) {
            return Ok(None);
        }

        // If both operands were just dequantized, multiply their integers and scale the sums.
        let weights_are_k_by_n = matches!(op, Op::MatMul(_)) && !transposes_b(op);
        let weights_column_axis = usize::from(weights_are_k_by_n);
        if compiler.stages.is_constant(graph, graph.operands(node)[1])
            && let Some((int8, scales)) =
                Int8Operands::of_float_operator(compiler, node, weights_column_axis)?
        {
            chain.int8 = Some(int8);
            chain.scale = Some(PerColumn::Fixed(scales));
        }

        // A convolution's own bias is the first part of its epilogue.
        if let (Op::Conv(_), &[_x, _weights, bias]) = (op, graph.operands(node)) {
            chain.bias = Some(if compiler.stages.is_constant(graph, bias) {
                PerColumn::Fixed(compiler.constants.floats(graph, bias)?)
            } else {
                PerColumn::Computed(bias)
            });
        }
        Ok(Some(chain))
    }
}

/// The axis of the result that holds the columns, and their number, if `node` is a GEMM or a
/// convolution whose shapes suit the kernels for packed weights.
fn packable_columns(compiler: &Compiler<'_>, node: NodeId) -> Option<(usize, usize)> {
    let graph = compiler.graph;
    if !matches!(compiler.stages.of(node), NodeStage::Segment(_)) {
        return None;
    }
    let conv = match graph.op(node) {
        Op::Conv(conv) | Op::ConvInteger(conv) => Some(conv),
        Op::MatMul(_) | Op::MatMulInteger => None,
        _ => return None,
    };

    // Only a float convolution packs weights that are computed, and an empty matrix has nothing to
    // pack.
    let weights = graph.operands(node)[1];
    let weight_shape = match graph.op(node) {
        Op::Conv(_) => graph.fact(weights).ty().tensor().ok()?.fixed_shape()?,
        _ => constant_shape(graph, compiler.stages, weights)?,
    };
    if weight_shape.contains(&0) {
        return None;
    }

    let result = graph.results(node)[0];
    let shape = graph.fact(result).shape()?;
    let column_axis = match conv {
        // The kernels take up to three spatial axes, after the batch and the channels.
        Some(conv) if shape.len() <= 5 && !conv.window.ceil_mode => 1,
        None if weight_shape.len() == 2 => shape.len().saturating_sub(1),
        _ => return None,
    };
    Some((column_axis, shape[column_axis].size()?))
}
