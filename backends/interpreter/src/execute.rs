//! Runs a graph's nodes in order, and drops each value after its last reader.

use tindra_backend::{Error, Result, Run, Step};
use tindra_ir::{Bindings, Graph, NodeId, Op, Value, ValueId};

use crate::context::NodeContext;
use crate::evaluate;

pub fn execute(
    graph: &Graph,
    inputs: &[Value],
    largest_tensor: usize,
    run: &Run<'_>,
) -> Result<Vec<Value>> {
    let mut sizes = Bindings::new();
    graph.signature().bind(inputs, &mut sizes)?;
    let mut values = vec![Value::None; graph.values().len()];
    for (input, value) in graph.inputs().iter().zip(inputs) {
        values[input.index()] = value.clone();
    }
    let held = |id: ValueId, value: &Value| {
        if is_intermediate(graph, id) {
            bytes(value)
        } else {
            0
        }
    };
    let cx = NodeContext {
        largest_tensor,
        run: *run,
    };
    let mut live = 0;
    for node in graph.nodes() {
        run.parallel().checkpoint()?;
        let operands: Vec<Value> = graph
            .operands(node)
            .iter()
            .map(|id| values[id.index()].clone())
            .collect();
        let node_run = Run::new(run.parallel()).with_memory_limit(memory_limit(graph, node, run));
        let work = || evaluate(graph.op(node), &operands, &sizes, largest_tensor, &node_run);
        let results = observed(graph, node, run, &work)
            .map_err(|error| explained(graph, node, &sizes, error))?;
        for (&id, result) in graph.results(node).iter().zip(results) {
            live += held(id, &result);
            values[id.index()] = result;
        }
        cx.check_memory(live)?;
        // Drop what no later node reads.
        for &id in graph.operands(node).iter().chain(graph.results(node)) {
            if is_last_read(graph, node, id) {
                let value = std::mem::replace(&mut values[id.index()], Value::None);
                live -= held(id, &value);
            }
        }
    }
    Ok(graph
        .outputs()
        .iter()
        .map(|id| values[id.index()].clone())
        .collect())
}

/// A node's error, with its place. If one of the inputs' sizes is at fault, it says so.
fn explained(graph: &Graph, node: NodeId, sizes: &Bindings, mut error: Error) -> Error {
    if let Error::Ir(tindra_ir::Error::Invalid(reason)) = &mut error
        && let Some(advice) = graph.advise(node, sizes)
    {
        *reason = format!("{advice} ({reason})");
    }
    error.at(graph.describe(node))
}

/// The limit is on intermediates, so a node that only gives outputs is free of it.
fn memory_limit(graph: &Graph, node: NodeId, run: &Run<'_>) -> usize {
    let results = graph.results(node);
    let gives_intermediates = results.iter().any(|&id| is_intermediate(graph, id));
    let has_nested_graphs = !graph.op(node).bodies().is_empty();
    if gives_intermediates || has_nested_graphs {
        run.memory_limit()
    } else {
        usize::MAX
    }
}

/// Does a node's work, as a step of the run's observer if it has one.
fn observed(
    graph: &Graph,
    node: NodeId,
    run: &Run<'_>,
    work: &dyn Fn() -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let Some(observer) = run.observer() else {
        return work();
    };
    let Some(step) = step(graph, node) else {
        return work();
    };
    let mut results = None;
    observer.step(&step, &mut || results = Some(work()));
    results.unwrap_or_else(|| Err(Error::Failed("the observer did not run the step".into())))
}

/// How a node appears in profiles. Constants do not.
pub fn step(graph: &Graph, node: NodeId) -> Option<Step> {
    match graph.op(node) {
        Op::Constant(_) => None,
        op => Some(Step::new(op.name(), graph.label(node).unwrap_or_default())),
    }
}

/// Whether the value is neither an input, a constant nor an output.
pub fn is_intermediate(graph: &Graph, value: ValueId) -> bool {
    graph.producer(value).is_some() && graph.constant(value).is_none() && !graph.is_output(value)
}

/// Whether nothing needs the value once `node` has run.
pub fn is_last_read(graph: &Graph, node: NodeId, value: ValueId) -> bool {
    !graph.is_output(value)
        && graph
            .readers(value)
            .last()
            .is_none_or(|&reader| reader == node)
}

fn bytes(value: &Value) -> usize {
    match value {
        Value::Tensor(tensor) => tensor.bytes().len(),
        Value::Sequence(_, tensors) => tensors.iter().map(|tensor| tensor.bytes().len()).sum(),
        _ => 0,
    }
}
