use std::sync::Arc;

use tindra_backend::{Backend, CompileOptions, Memory, Program, Result};
use tindra_ir::{Graph, NodeId, Op};

use crate::{InstructionSet, lower};

/// The time of a convolution by Winograd's algorithm, relative to a plain one.
const WINOGRAD_COST: f64 = 0.42;

/// The share of its memory traffic that an element-wise node still causes when it is fused.
const FUSED_TRAFFIC: f64 = 0.1;

/// The CPU backend. It supports every node that the interpreter does, because the interpreter runs
/// those for which it has no kernel.
#[derive(Clone, Debug)]
pub struct Cpu {
    instructions: InstructionSet,
}

impl Cpu {
    /// Uses the fastest instructions that this processor has.
    pub fn new() -> Self {
        Self {
            instructions: InstructionSet::available()[0],
        }
    }

    /// Uses another of the [available](InstructionSet::available) sets.
    ///
    /// Results may differ between sets in the last bits.
    #[must_use]
    pub fn with_instructions(mut self, instructions: InstructionSet) -> Self {
        self.instructions = instructions;
        self
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        tindra_interpreter::Interpreter::new().supports(graph, node)
    }

    fn compile(&self, graph: Graph, options: &CompileOptions<'_>) -> Result<Arc<dyn Program>> {
        let only_counts = false;
        let program = lower::compile(graph, self.instructions.0, options, only_counts)?;
        Ok(Arc::new(program))
    }

    fn estimate_memory(&self, graph: &Graph, options: &CompileOptions<'_>) -> Result<Memory> {
        let only_counts = true;
        let program = lower::compile(graph.clone(), self.instructions.0, options, only_counts)?;
        program.memory(options.sizes())
    }

    fn cost_factors(&self, graph: &Graph, node: NodeId) -> (f64, f64) {
        match graph.op(node) {
            Op::Conv(_) if lower::suits_winograd(graph, node) => (WINOGRAD_COST, 1.0),
            Op::Unary(_) | Op::Binary(_) if is_likely_fused(graph, node) => (1.0, FUSED_TRAFFIC),
            op if becomes_view(op) => (0.0, 0.0),
            _ => (1.0, 1.0),
        }
    }
}

/// Whether an element-wise node reads the result of a node that it can usually share a step with.
fn is_likely_fused(graph: &Graph, node: NodeId) -> bool {
    graph.operands(node).iter().any(|&operand| {
        matches!(
            graph.definition(operand),
            Some((Op::Conv(_) | Op::MatMul(_) | Op::Binary(_), _))
        )
    })
}

/// Whether an operator usually changes only a view's shape and strides, and so costs nothing.
fn becomes_view(op: &Op) -> bool {
    op.only_reshapes() || matches!(op, Op::Transpose(_) | Op::Slice | Op::Expand)
}
