//! The ways to choose a cut, and what they share.
//!
//! Automatic and balanced cuts are stretches of one topological order, so their partitions can form
//! no cycle.

mod automatic;
mod balanced;
mod configured;

use std::collections::BTreeSet;

use tindra_ir::{Graph, NodeId};
use tindra_scheduler::{Dataflow, Strategy};

use crate::cut::{extract, is_copied};
use crate::{BackendSpec, Error, Footprint, Partitioner, Result};
pub(crate) use {automatic::automatic, balanced::balanced, configured::configured};

/// A partition that is not yet a graph.
pub(crate) struct Draft<'a> {
    /// In topological order, without copied nodes.
    pub nodes: Vec<NodeId>,
    pub backend: &'a BackendSpec,
    /// The index among its backend's devices, the largest first.
    pub device: usize,
    pub footprint: Option<Footprint>,
}

/// By node: the index of the first backend that accepts it.
fn choose_backends(graph: &Graph, backends: &[&BackendSpec]) -> Result<Vec<usize>> {
    let mut refused = Vec::new();
    let mut choose = |node: NodeId| {
        let mut reasons = Vec::new();
        for (index, backend) in backends.iter().enumerate() {
            match backend.accepts(graph, node) {
                Ok(()) => return index,
                Err(reason) => reasons.push(format!("{}: {reason}", backend.name())),
            }
        }
        refused.push(format!("{} ({})", graph.describe(node), reasons.join(", ")));
        0
    };
    let choices = graph
        .nodes()
        .map(|node| {
            if is_copied(graph, node) {
                0
            } else {
                choose(node)
            }
        })
        .collect();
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
    for &node in &nodes {
        let [reads, writes] =
            [graph.operands(node), graph.results(node)].map(|values| values.iter());
        flow.step(
            reads.map(|value| data[value.index()]),
            writes.map(|value| data[value.index()]),
        );
    }
    match flow.order(Strategy::Topological) {
        Ok(steps) => steps.into_iter().map(|step| nodes[step.index()]).collect(),
        Err(_) => nodes,
    }
}

/// Splits `order` into few runs of one colour each, which together are still in topological order:
/// it stays with a colour for as long as a node of it is ready. `colours` is by node.
fn runs(graph: &Graph, order: &[NodeId], colours: &[usize]) -> Vec<(usize, Vec<NodeId>)> {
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
        let (colour, mut positions) = (key(first).0, Vec::new());
        while let Some(&(_, position)) = ready.range((colour, 0)..(colour + 1, 0)).next() {
            ready.remove(&key(position));
            done[position] = true;
            positions.push(position);
            for &reader in &readers[order[position].index()] {
                waiting[reader] -= 1;
                if waiting[reader] == 0 {
                    ready.insert(key(reader));
                }
            }
        }
        runs.push((
            colour,
            positions
                .into_iter()
                .map(|position| order[position])
                .collect(),
        ));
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

    fn bytes(&self, footprint: Footprint) -> usize {
        footprint.bytes(self.slots(), self.replication)
    }
}
