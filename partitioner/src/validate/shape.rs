//! The rule about how partitions connect.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::{Error, Outline, Result};

/// The partitions in the order given, with an edge from each producer to its consumer.
type Dependencies<'a> = DiGraph<&'a Outline, (), usize>;

/// Checks that there are partitions, that they form no cycle, and that an entry leads to each.
pub fn shape(outlines: &[Outline]) -> Result<()> {
    topological_order(outlines).map(drop)
}

/// Checks the shape, and lists each partition after its producers, otherwise as given.
pub(crate) fn topological_order(outlines: &[Outline]) -> Result<Vec<usize>> {
    if outlines.is_empty() {
        return Err(Error::Empty);
    }
    let dag = dependencies(outlines)?;
    refuse_cycles(&dag)?;

    // Kahn's algorithm, taking the lowest index that is ready.
    let mut waiting: Vec<usize> = dag
        .node_indices()
        .map(|id| dag.neighbors_directed(id, Incoming).count())
        .collect();
    let mut ready: BinaryHeap<_> = dag
        .node_indices()
        .filter(|id| waiting[id.index()] == 0)
        .map(Reverse)
        .collect();
    let mut order = Vec::with_capacity(outlines.len());
    while let Some(Reverse(id)) = ready.pop() {
        let mut consumers = dag.neighbors_directed(id, Outgoing).peekable();
        // Every partition descends from one that has no producers, so those must all be entries.
        if dag[id].producers.is_empty() && !dag[id].entry {
            let name = dag[id].name.clone();
            return Err(match consumers.peek() {
                None => Error::Isolated(name),
                Some(_) => Error::Unreachable(name),
            });
        }
        order.push(id.index());
        for consumer in consumers {
            waiting[consumer.index()] -= 1;
            if waiting[consumer.index()] == 0 {
                ready.push(Reverse(consumer));
            }
        }
    }
    Ok(order)
}

fn dependencies(outlines: &[Outline]) -> Result<Dependencies<'_>> {
    let mut dag = Dependencies::default();
    for outline in outlines {
        dag.add_node(outline);
    }
    for (consumer, outline) in outlines.iter().enumerate() {
        for &producer in &outline.producers {
            if producer >= outlines.len() {
                return Err(Error::Settings(format!(
                    "partition {:?} reads from partition {producer}, which does not exist",
                    outline.name
                )));
            }
            dag.add_edge(NodeIndex::new(producer), NodeIndex::new(consumer), ());
        }
    }
    Ok(dag)
}

/// Fails with the partitions of the cycle that has the earliest member.
fn refuse_cycles(dag: &Dependencies<'_>) -> Result<()> {
    // Unlike petgraph's other algorithm for components, this one does not recurse.
    let cycles = kosaraju_scc(dag)
        .into_iter()
        .filter(|members| members.len() > 1 || dag.contains_edge(members[0], members[0]));
    let Some(mut members) = cycles.min_by_key(|members| members.iter().min().copied()) else {
        return Ok(());
    };
    members.sort_unstable();
    let names = members.into_iter().map(|id| dag[id].name.clone());
    Err(Error::Cycle(names.collect()))
}
