use std::sync::Arc;

use tindra_backend::{Backend, CompileOptions, Memory, Program, Result};
use tindra_ir::{Graph, NodeId, Op};

use crate::{InstructionSet, lower};

/// The backend. It supports all that the interpreter does, and hands that the nodes for which it
/// has no kernel.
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
        Ok(Arc::new(lower::compile(
            graph,
            self.instructions.0,
            options,
            false,
        )?))
    }

    fn estimate_memory(&self, graph: &Graph, options: &CompileOptions<'_>) -> Result<Memory> {
        lower::compile(graph.clone(), self.instructions.0, options, true)?.memory(options.sizes())
    }

    fn cost_factors(&self, graph: &Graph, node: NodeId) -> (f64, f64) {
        let follows_product = || {
            let is_product = |op: &Op| matches!(op, Op::Conv(_) | Op::MatMul(_) | Op::Binary(_));
            graph
                .operands(node)
                .iter()
                .any(|&x| graph.definition(x).is_some_and(|(op, _)| is_product(op)))
        };
        match graph.op(node) {
            Op::Conv(_) if lower::suits_winograd(graph, node) => (0.42, 1.0),
            Op::Unary(_) | Op::Binary(_) if follows_product() => (1.0, 0.1),
            op if op.only_reshapes() || matches!(op, Op::Transpose(_) | Op::Slice | Op::Expand) => {
                (0.0, 0.0)
            }
            _ => (1.0, 1.0),
        }
    }
}
