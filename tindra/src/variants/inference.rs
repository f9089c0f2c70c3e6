//! Types a graph again at one request's sizes. A node whose type rule fails would fail in the run
//! too, provided that it is sure to run.

use std::collections::HashMap;

use tindra_ir::{Builder, DType, Dim, Error, Fact, Graph, NodeId, Op, Result, Symbol};
use tindra_ir::{Tensor, ValueId};

/// Fails only if `graph` cannot run on inputs of which these facts are known.
pub fn check(graph: &Graph, inputs: &[Fact]) -> Result<()> {
    let mut builder = Builder::new();
    let mut copies: HashMap<ValueId, ValueId> = HashMap::new();
    let mut sizes: HashMap<&Symbol, Dim> = HashMap::new();
    for (index, (&input, given)) in graph.inputs().iter().zip(inputs).enumerate() {
        let declared = graph.fact(input);
        let Ok(copy) = add_input(&mut builder, index, declared, given) else {
            return Ok(());
        };
        copies.insert(input, copy);
        let actual = builder.fact(copy).shape().unwrap_or_default();
        for (dim, size) in declared.shape().unwrap_or_default().iter().zip(actual) {
            if let Some(symbol) = dim.as_symbol() {
                sizes.entry(symbol).or_insert_with(|| size.clone());
            }
        }
    }

    let size_of = |symbol: &Symbol| Some(sizes.get(symbol).cloned().unwrap_or(Dim::UNKNOWN));
    for node in needed_nodes(graph) {
        let operands: Vec<_> = graph.operands(node).iter().map(|x| copies[x]).collect();
        let op = match graph.op(node) {
            Op::Dims(dims) => Op::Dims(dims.map(|dim| dim.substitute(&size_of))),
            op => op.clone(),
        };
        let facts: Vec<&Fact> = operands.iter().map(|&x| builder.fact(x)).collect();
        let at_node = |error: Error| error.at(graph.describe(node));
        check_bodies(&op, &facts).map_err(at_node)?;

        // The results of control flow are typed from bodies that may never run.
        let is_certain = op.bodies().is_empty() && !operands.is_empty();
        let copy = match builder.node(op, &operands) {
            Ok(copy) => copy,
            Err(error @ Error::Invalid(_)) if is_certain => return Err(at_node(error)),
            Err(_) => return Ok(()),
        };
        let results = graph.results(node).iter().copied();
        copies.extend(results.zip(builder.graph().results(copy).iter().copied()));
    }
    Ok(())
}

/// Adds a value that stands for an input, and is as definite as `given`.
fn add_input(
    builder: &mut Builder,
    index: usize,
    declared: &Fact,
    given: &Fact,
) -> Result<ValueId> {
    let name = format!("input {index}");
    let (Ok(_), Ok(ty)) = (declared.ty().tensor(), given.ty().tensor()) else {
        return builder.input(&name, declared.ty().clone());
    };
    if let Some(tensor) = given.tensor() {
        return builder.constant(tensor.clone());
    }
    match (ty.dtype(), ty.fixed_shape(), given.ints()) {
        (DType::I64, Some(shape), Some(ints)) => builder.constant(Tensor::from_vec(&shape, ints)?),
        _ => {
            // The caller's symbols mean nothing here.
            let fixed = |_, dim: &Dim| dim.fixed().map_or(Dim::UNKNOWN, Dim::from);
            builder.input(&name, given.ty().clone().map_dims(fixed))
        }
    }
}

/// Fails if every nested graph that `op` may run first would fail.
fn check_bodies(op: &Op, operands: &[&Fact]) -> Result<()> {
    let number = |operand: usize| operands[operand].ints()?.first().copied();
    let from = |first: usize| operands[first..].iter().map(|&fact| fact.clone());
    match op {
        Op::If { then, otherwise } => {
            let arguments: Vec<Fact> = from(1).collect();
            match number(0) {
                Some(0) => check(otherwise, &arguments),
                Some(_) => check(then, &arguments),
                None => check(otherwise, &arguments).or_else(|_| check(then, &arguments)),
            }
        }
        Op::Loop { body, .. } if number(0) > Some(0) && number(1) > Some(0) => {
            let first_turn = [Tensor::scalar(0i64).into(), Tensor::scalar(true).into()];
            let arguments: Vec<Fact> = first_turn.into_iter().chain(from(2)).collect();
            check(body, &arguments)
        }
        _ => Ok(()),
    }
}

/// The nodes that have an effect or lead to an output, in order. Rewriting removes the others.
fn needed_nodes(graph: &Graph) -> Vec<NodeId> {
    let mut is_needed = vec![false; graph.values().len()];
    for output in graph.outputs() {
        is_needed[output.index()] = true;
    }
    let mut nodes = Vec::new();
    for node in graph.nodes().rev() {
        let is_read = graph.results(node).iter().any(|x| is_needed[x.index()]);
        if is_read || graph.op(node).has_effect() {
            for operand in graph.operands(node) {
                is_needed[operand.index()] = true;
            }
            nodes.push(node);
        }
    }
    nodes.reverse();
    nodes
}
