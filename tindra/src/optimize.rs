use tindra_backend::Run;
use tindra_ir::{Bindings, Graph, Op, Value};

/// The least that a fold may make. Beyond it, no result is larger than the operands together.
const LEAST_ALLOWANCE: usize = 1 << 20;

/// [Rewrites](tindra_ir::rewrite) a graph as a [`Model`](crate::Model) does, folding constants on
/// the interpreter.
pub fn optimize(graph: Graph) -> Graph {
    tindra_ir::rewrite(graph, &|op: &Op, operands: &[Value]| {
        let read: usize = operands
            .iter()
            .filter_map(|value| value.tensor().ok())
            .map(|x| x.bytes().len())
            .sum();
        tindra_interpreter::evaluate(
            op,
            operands,
            &Bindings::new(),
            read.max(LEAST_ALLOWANCE),
            &Run::default(),
        )
        .ok()
    })
}
