//! Which names a node needs, and an order of nodes in which they are there.

use std::collections::{HashMap, HashSet};

use crate::error::{Result, ensure, invalid};
use crate::proto::{GraphProto, NodeProto};

/// The names that a node reads, itself or from the graphs nested in it.
fn reads(node: &NodeProto) -> Vec<&str> {
    node.input
        .iter()
        .map(String::as_str)
        .filter(|name| !name.is_empty())
        .chain(node.graphs().flat_map(captures))
        .collect()
}

/// The names that a nested graph takes from those around it, each once.
pub fn captures(graph: &GraphProto) -> Vec<&str> {
    // These are the names that the graph defines itself, and later those already listed too.
    let mut known: HashSet<&str> = HashSet::new();
    known.extend(graph.input.iter().map(|input| input.name.as_str()));
    known.extend(graph.initializer.iter().map(|tensor| tensor.name.as_str()));
    known.extend(graph.sparse_initializer.iter().map(|tensor| tensor.name()));
    for node in &graph.node {
        known.extend(node.output.iter().map(String::as_str));
    }

    let outputs = graph.output.iter().map(|output| output.name.as_str());
    let mut captured = Vec::new();
    for name in graph.node.iter().flat_map(reads).chain(outputs) {
        if known.insert(name) {
            captured.push(name);
        }
    }
    captured
}

/// A measure of the work of walking a graph and those nested in it, in nodes.
pub fn extent(graph: &GraphProto) -> usize {
    /// Looking up so many names takes about as long as lowering a node.
    const NAMES_PER_NODE: usize = 16;
    let graph_names = graph.input.len() + graph.output.len() + graph.initializer.len();
    let mut total = 1 + graph_names / NAMES_PER_NODE;
    for node in &graph.node {
        let names = node.input.len() + node.output.len();
        let nested: usize = node.graphs().map(extent).sum();
        total += 1 + names / NAMES_PER_NODE + nested;
    }
    total
}

/// For each value that these nodes define, the index of its node.
fn producers(nodes: &[NodeProto]) -> Result<HashMap<&str, usize>> {
    let mut producers = HashMap::with_capacity(nodes.len());
    for (index, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            let earlier = producers.insert(name.as_str(), index);
            ensure!(earlier.is_none(), "the value {name:?} is defined twice");
        }
    }
    Ok(producers)
}

/// The nodes, each after those whose outputs it reads, and otherwise in the order given.
pub fn sorted(nodes: &[NodeProto]) -> Result<Vec<&NodeProto>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Visit {
        New,
        OnPath,
        Placed,
    }
    let producers = producers(nodes)?;
    let mut visits = vec![Visit::New; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());

    // A depth-first search. It keeps its own stack, since a graph can be deeper than a thread's.
    // Each entry is a node, and the names that it reads which are still to be followed.
    let mut path = Vec::new();
    for root in 0..nodes.len() {
        if visits[root] == Visit::Placed {
            continue;
        }
        visits[root] = Visit::OnPath;
        path.push((root, reads(&nodes[root]).into_iter()));
        while let Some((index, names)) = path.last_mut() {
            let Some(&producer) = names.find_map(|name| producers.get(name)) else {
                visits[*index] = Visit::Placed;
                order.push(&nodes[*index]);
                path.pop();
                continue;
            };
            match visits[producer] {
                Visit::New => {
                    visits[producer] = Visit::OnPath;
                    path.push((producer, reads(&nodes[producer]).into_iter()));
                }
                Visit::OnPath => {
                    let node = nodes[producer].describe();
                    return Err(invalid!("the graph has a cycle through {node}"));
                }
                Visit::Placed => {}
            }
        }
    }
    Ok(order)
}
