use std::cmp::Reverse;
use std::collections::BinaryHeap;

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::{Error, Outline, Result};

/// Checks that there are partitions, that they form no cycle, and that an entry leads to each.
pub fn shape(outlines: &[Outline]) -> Result<()> {
    topological_order(outlines).map(drop)
}

/// Checks the shape, and lists each partition after its producers, otherwise as given.
pub(crate) fn topological_order(outlines: &[Outline]) -> Result<Vec<usize>> {
    if outlines.is_empty() {
        return Err(Error::Empty);
    }
    let mut dag = DiGraph::<&Outline, (), usize>::default();
    let ids: Vec<NodeIndex<usize>> = outlines
        .iter()
        .map(|outline| dag.add_node(outline))
        .collect();
    for (outline, &id) in outlines.iter().zip(&ids) {
        for &producer in &outline.producers {
            let missing = || {
                format!(
                    "partition {:?} reads from partition {producer}, which does not exist",
                    outline.name
                )
            };
            dag.add_edge(
                *ids.get(producer)
                    .ok_or_else(|| Error::Settings(missing()))?,
                id,
                (),
            );
        }
    }
    // Unlike petgraph's other algorithm for components, this one does not recurse.
    let cycles = kosaraju_scc(&dag)
        .into_iter()
        .filter(|members| members.len() > 1 || dag.contains_edge(members[0], members[0]));
    if let Some(mut members) = cycles.min_by_key(|members| members.iter().min().copied()) {
        members.sort_unstable();
        return Err(Error::Cycle(
            members.into_iter().map(|id| dag[id].name.clone()).collect(),
        ));
    }

    // Without cycles every partition descends from one that has no producers, so those must all be
    // entries.
    let mut waiting: Vec<usize> = ids
        .iter()
        .map(|&id| dag.neighbors_directed(id, Incoming).count())
        .collect();
    let mut ready: BinaryHeap<_> = ids
        .iter()
        .copied()
        .filter(|id| waiting[id.index()] == 0)
        .map(Reverse)
        .collect();
    let mut order = Vec::with_capacity(outlines.len());
    while let Some(Reverse(id)) = ready.pop() {
        let mut consumers = dag.neighbors_directed(id, Outgoing).peekable();
        if dag[id].producers.is_empty() && !dag[id].entry {
            let error = if consumers.peek().is_none() {
                Error::Isolated
            } else {
                Error::Unreachable
            };
            return Err(error(dag[id].name.clone()));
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
