use tindra_backend::Run;
use tindra_ir::{Bindings, Graph, Op, Value};

/// Constant folding may always use this many bytes. It may use more only if the operands together
/// are as large, so that a small model cannot fold into a huge one.
const MIN_FOLD_BYTES: usize = 1 << 20;

/// [Rewrites](tindra_ir::rewrite) a graph as a [`Model`](crate::Model) does, folding constants on
/// the interpreter.
pub fn optimize(graph: Graph) -> Graph {
    tindra_ir::rewrite(graph, &fold_constants)
}

/// Evaluates a node whose operands are all constants. `None` leaves it to be computed at run time.
fn fold_constants(op: &Op, operands: &[Value]) -> Option<Vec<Value>> {
    let operand_bytes: usize = operands
        .iter()
        .filter_map(|value| value.tensor().ok())
        .map(|tensor| tensor.bytes().len())
        .sum();
    let memory_limit = operand_bytes.max(MIN_FOLD_BYTES);
    let no_sizes = Bindings::new();
    tindra_interpreter::evaluate(op, operands, &no_sizes, memory_limit, &Run::default()).ok()
}
