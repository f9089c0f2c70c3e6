//! Runs a graph's nodes in order, and drops each value after its last reader.

use tindra_backend::{Error, Result, Run, Step};
use tindra_ir::{Bindings, Dim, Graph, NodeId, Op, Type, Value, ValueId};

use crate::budget::Budget;
use crate::context::{NodeContext, take};
use crate::dispatch::evaluate_owned;

/// Runs a model's graph. `outputs` has a place for each of its outputs.
pub fn execute(
    graph: &Graph,
    inputs: &[Value],
    outputs: &mut [Value],
    largest_tensor: usize,
    run: &Run<'_>,
) -> Result<()> {
    let mut sizes = Bindings::new();
    graph.signature().bind(inputs, &mut sizes)?;
    let budget = Budget::new(run.memory_limit());
    let cx = NodeContext::new(largest_tensor, *run, &budget);
    let inputs = &mut inputs.to_vec();
    run_nodes(&cx, graph, &sizes, inputs, outputs, false)
}

/// Runs a nested graph, and takes its arguments.
pub fn execute_body(
    cx: &NodeContext<'_>,
    graph: &Graph,
    arguments: &mut [Value],
    results: &mut [Value],
) -> Result<()> {
    let mut sizes = Bindings::new();
    graph.signature().bind_arguments(arguments, &mut sizes)?;
    // A profile shows the node that holds the graph as one step.
    let cx = NodeContext::new(cx.largest_tensor, cx.run.with_observer(None), cx.budget);
    run_nodes(&cx, graph, &sizes, arguments, results, true)
}

fn run_nodes(
    cx: &NodeContext<'_>,
    graph: &Graph,
    sizes: &Bindings,
    inputs: &mut [Value],
    outputs: &mut [Value],
    is_nested: bool,
) -> Result<()> {
    let mut values = vec![Value::None; graph.values().len()];
    for (input, value) in graph.inputs().iter().zip(inputs) {
        values[input.index()] = take(value);
    }
    // The caller can plan for such an output, so it is outside the limit.
    let is_planned = |&id: &ValueId| {
        !is_nested && graph.is_output(id) && has_foreseeable_size(graph.fact(id).ty())
    };

    let mut operands = Vec::new();
    for node in graph.nodes() {
        cx.checkpoint()?;
        // The node gets the only reference to what it reads last, and so may update it in place.
        let ids = graph.operands(node);
        operands.extend(ids.iter().map(|id| values[id.index()].clone()));
        for &id in ids.iter().filter(|&&id| is_last_read(graph, node, id)) {
            values[id.index()] = Value::None;
        }

        let node_cx = cx.counting_results(!graph.results(node).iter().all(is_planned));
        let work = &mut || evaluate_owned(&node_cx, graph.op(node), &mut operands, sizes);
        let results = observed(graph, node, &cx.run, work)
            .map_err(|error| explained(graph, node, sizes, error))?;
        for (&id, result) in graph.results(node).iter().zip(results) {
            // Later nodes rely on the rank, which counts each of a run-time list's axes.
            if let (Some(rank), Value::Tensor(tensor)) = (graph.fact(id).rank(), &result)
                && matches!(graph.op(node), Op::Squeeze | Op::Reduce(_))
                && tensor.shape().len() != rank
            {
                return Err(Error::invalid("an axis is listed twice").at(graph.describe(node)));
            }
            if is_last_read(graph, node, id) {
                cx.release(result);
            } else {
                values[id.index()] = result;
            }
        }
        for operand in operands.drain(..) {
            cx.release(operand);
        }
    }
    for (output, id) in outputs.iter_mut().zip(graph.outputs()) {
        *output = values[id.index()].clone();
    }
    Ok(())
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

/// Whether it is a tensor whose size follows from the shapes of the graph's inputs.
pub fn has_foreseeable_size(ty: &Type) -> bool {
    ty.shape()
        .is_some_and(|shape| shape.iter().all(Dim::follows_from_inputs))
}

/// Does a node's work, as a step of the run's observer if it has one.
fn observed(
    graph: &Graph,
    node: NodeId,
    run: &Run<'_>,
    work: &mut dyn FnMut() -> Result<Vec<Value>>,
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
