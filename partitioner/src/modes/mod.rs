//! The ways to choose a cut, and what they share.
//!
//! Automatic and balanced cuts are *stretches*, or runs of consecutive nodes, of one topological
//! order, so their partitions can form no cycle.

mod automatic;
mod balanced;
mod configured;

use std::collections::BTreeSet;

use tindra_ir::{Graph, NodeId, ValueId};
use tindra_scheduler::{Dataflow, Strategy};

use crate::cut::{extract, is_copied};
use crate::{BackendSpec, Error, Footprint, Partitioner, Result};
pub(crate) use {automatic::automatic, balanced::balanced, configured::configured};

/// A partition that is not yet a graph.
pub(crate) struct Draft<'a> {
    /// In topological order, without copied nodes. A lone draft stands for the whole graph, and
    /// need not list any.
    pub nodes: Vec<NodeId>,
    pub backend: &'a BackendSpec,
    /// The index among its backend's devices, the largest first.
    pub device: usize,
    pub footprint: Option<Footprint>,
}

/// By node: the index of the first backend that accepts it.
fn choose_backends(graph: &Graph, backends: &[&BackendSpec]) -> Result<Vec<usize>> {
    let mut choices = vec![0; graph.nodes().len()];
    let mut refused = Vec::new();
    'nodes: for node in graph.nodes().filter(|&node| !is_copied(graph, node)) {
        let mut reasons = Vec::new();
        for (index, backend) in backends.iter().enumerate() {
            match backend.accepts(graph, node) {
                Ok(()) => {
                    choices[node.index()] = index;
                    continue 'nodes;
                }
                Err(reason) => reasons.push(format!("{}: {reason}", backend.name())),
            }
        }
        refused.push(format!("{} ({})", graph.describe(node), reasons.join(", ")));
    }
    if refused.is_empty() {
        Ok(choices)
    } else {
        Err(Error::Unsupported(refused))
    }
}

/// The nodes that are not copied, depth first, which keeps each next to those that it exchanges
/// tensors with.
fn depth_first(graph: &Graph) -> Vec<NodeId> {
    let nodes: Vec<NodeId> = graph
        .nodes()
        .filter(|&node| !is_copied(graph, node))
        .collect();
    let mut flow = Dataflow::new();
    let data: Vec<_> = graph.values().map(|_| flow.external()).collect();
    let data_of = |value: &ValueId| data[value.index()];
    for &node in &nodes {
        let reads = graph.operands(node).iter().map(data_of);
        let writes = graph.results(node).iter().map(data_of);
        flow.step(reads, writes);
    }
    match flow.order(Strategy::Topological) {
        Ok(steps) => steps.into_iter().map(|step| nodes[step.index()]).collect(),
        Err(_) => nodes,
    }
}

/// Splits `order` into few runs, each of nodes with one colour, such as a backend or a device.
/// `colours` is by node. Returns each run with its colour.
///
/// The runs together are still in topological order. Each starts at the first node that is left,
/// and goes on for as long as any node of its colour is ready.
fn runs(graph: &Graph, order: &[NodeId], colours: &[usize]) -> Vec<(usize, Vec<NodeId>)> {
    // By node, the positions of its readers; and by position, how many producers are still to come.
    let mut readers = vec![Vec::new(); colours.len()];
    let mut waiting = vec![0; order.len()];
    for (position, &node) in order.iter().enumerate() {
        let producers = graph
            .operands(node)
            .iter()
            .filter_map(|&operand| graph.producer(operand));
        for producer in producers.filter(|&producer| !is_copied(graph, producer)) {
            readers[producer.index()].push(position);
            waiting[position] += 1;
        }
    }

    // The ready nodes are sorted by colour, and then by position.
    let key = |position: usize| (colours[order[position].index()], position);
    let mut ready: BTreeSet<_> = (0..order.len())
        .filter(|&position| waiting[position] == 0)
        .map(key)
        .collect();
    let mut done = vec![false; order.len()];
    let mut runs = Vec::new();
    for first in 0..order.len() {
        if done[first] {
            continue;
        }
        let colour = colours[order[first].index()];
        let mut run = Vec::new();
        while let Some(&(_, position)) = ready.range((colour, 0)..(colour + 1, 0)).next() {
            ready.remove(&key(position));
            done[position] = true;
            run.push(order[position]);
            for &reader in &readers[order[position].index()] {
                waiting[reader] -= 1;
                if waiting[reader] == 0 {
                    ready.insert(key(reader));
                }
            }
        }
        runs.push((colour, run));
    }
    runs
}

impl Partitioner {
    /// The footprint that `nodes` would have as a partition.
    fn measure_nodes(
        &self,
        graph: &Graph,
        nodes: &[NodeId],
        backend: &BackendSpec,
        is_last: bool,
    ) -> Result<Footprint> {
        self.measure(&extract(graph, nodes, is_last)?.graph, backend)
    }

    /// The bytes that `footprint` takes on a device, with all slots and replicas.
    fn bytes(&self, footprint: Footprint) -> usize {
        footprint.bytes(self.slots(), self.replication)
    }
}
