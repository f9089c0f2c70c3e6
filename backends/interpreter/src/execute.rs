//! Runs a graph's nodes in order, and drops each value after its last reader.

use tindra_backend::{Error, Result, Run, Step};
use tindra_ir::{Bindings, Graph, NodeId, Op, Tensor, Value, ValueId};

use crate::context::Context;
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
    let mut live = 0;
    for node in graph.nodes() {
        run.parallel().checkpoint()?;
        let operands: Vec<Value> = graph
            .operands(node)
            .iter()
            .map(|id| values[id.index()].clone())
            .collect();
        // The limit is on intermediates, so a node that only gives outputs is free of it.
        let is_limited = graph
            .results(node)
            .iter()
            .any(|&id| is_intermediate(graph, id));
        let is_limited = is_limited || !graph.op(node).bodies().is_empty();
        let inner = Run::new(run.parallel()).with_memory_limit(if is_limited {
            run.memory_limit()
        } else {
            usize::MAX
        });
        let results = observed(graph, node, run, &|| {
            evaluate(graph.op(node), &operands, &sizes, largest_tensor, &inner)
        })
        .map_err(|error| error.at(graph.describe(node)))?;
        for (&id, result) in graph.results(node).iter().zip(results) {
            live += held(id, &result);
            values[id.index()] = result;
        }
        Context {
            largest_tensor,
            run: *run,
        }
        .check_memory(live)?;
        for &id in graph.operands(node).iter().chain(graph.results(node)) {
            if is_last_read(graph, node, id) {
                live -= held(id, &std::mem::replace(&mut values[id.index()], Value::None));
            }
        }
    }
    Ok(graph
        .outputs()
        .iter()
        .map(|id| values[id.index()].clone())
        .collect())
}

fn observed(
    graph: &Graph,
    node: NodeId,
    run: &Run<'_>,
    work: &dyn Fn() -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let Some((observer, step)) = run
        .observer()
        .and_then(|observer| Some((observer, step(graph, node)?)))
    else {
        return work();
    };
    let mut results = None;
    observer.step(&step, &mut || results = Some(work()));
    results.unwrap_or_else(|| Err(Error::Failed("the observer did not run the step".into())))
}

/// How a node appears in profiles. Constants do not.
pub fn step(graph: &Graph, node: NodeId) -> Option<Step> {
    let op = graph.op(node);
    (!matches!(op, Op::Constant(_)))
        .then(|| Step::new(op.name(), graph.label(node).unwrap_or_default()))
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
    let tensors = value
        .tensor()
        .map(std::slice::from_ref)
        .or_else(|_| value.sequence())
        .unwrap_or_default();
    tensors.iter().map(Tensor::bytes).map(<[u8]>::len).sum()
}
