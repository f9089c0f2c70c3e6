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
    let mut known: HashSet<&str> = graph
        .input
        .iter()
        .map(|input| input.name.as_str())
        .collect();
    known.extend(graph.initializer.iter().map(|tensor| tensor.name.as_str()));
    known.extend(graph.sparse_initializer.iter().map(|tensor| tensor.name()));
    known.extend(
        graph
            .node
            .iter()
            .flat_map(|node| &node.output)
            .map(String::as_str),
    );
    let outputs = graph.output.iter().map(|output| output.name.as_str());
    graph
        .node
        .iter()
        .flat_map(reads)
        .chain(outputs)
        .filter(|name| known.insert(name))
        .collect()
}

/// A measure of the work of walking a graph and those nested in it, in nodes.
pub fn extent(graph: &GraphProto) -> usize {
    let names = |node: &NodeProto| node.input.len() + node.output.len();
    let nodes = graph
        .node
        .iter()
        .map(|node| 1 + names(node) / 16 + node.graphs().map(extent).sum::<usize>());
    1 + (graph.input.len() + graph.output.len() + graph.initializer.len()) / 16
        + nodes.sum::<usize>()
}

/// The nodes, each after those whose outputs it reads, and otherwise in the order given.
pub fn sorted(nodes: &[NodeProto]) -> Result<Vec<&NodeProto>> {
    #[derive(Clone, Copy)]
    enum State {
        New,
        Waiting,
        Placed,
    }
    let mut producers = HashMap::with_capacity(nodes.len());
    for (index, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            ensure!(
                producers.insert(name.as_str(), index).is_none(),
                "the value {name:?} is defined twice"
            );
        }
    }
    let mut states = vec![State::New; nodes.len()];
    let (mut order, mut path) = (Vec::with_capacity(nodes.len()), Vec::new());
    for root in 0..nodes.len() {
        let mut next = Some(root);
        loop {
            match next.map(|index| (index, states[index])) {
                Some((index, State::New)) => {
                    states[index] = State::Waiting;
                    path.push((index, reads(&nodes[index]).into_iter()));
                }
                Some((index, State::Waiting)) => {
                    return Err(invalid!(
                        "the graph has a cycle through {}",
                        nodes[index].describe()
                    ));
                }
                _ => {}
            }
            let Some((index, names)) = path.last_mut() else {
                break;
            };
            next = names.find_map(|name| producers.get(name).copied());
            if next.is_none() {
                states[*index] = State::Placed;
                order.push(&nodes[*index]);
                path.pop();
            }
        }
    }
    Ok(order)
}
