//! Linear orders of the groups, in which neighbours stand close together.

use tindra_scheduler::{Dataflow, Strategy};

use super::{Problem, Workload};
use crate::{Error, Result};

/// Depth-first orders from the sinks and from the sources, each with branches taken in both
/// directions. There is at least one.
pub(super) fn linear_orders(workload: &Workload, problem: &Problem) -> Result<Vec<Vec<usize>>> {
    let mut producers = vec![Vec::new(); workload.consumers.len()];
    for (producer, consumers) in workload.consumers.iter().enumerate() {
        for &consumer in consumers {
            producers[consumer].push(producer);
        }
    }
    let mut orders = Vec::new();
    for (edges, from_sources) in [(&producers, false), (&workload.consumers, true)] {
        for mirrored in [false, true] {
            let mut nodes = post_order(edges, mirrored)?;
            if from_sources {
                nodes.reverse();
            }
            let order = group_order(problem, &nodes);
            if !orders.contains(&order) {
                orders.push(order);
            }
        }
    }
    Ok(orders)
}

/// Each group stands where its last node does: the others are typically the weights that it reads.
fn group_order(problem: &Problem, nodes: &[usize]) -> Vec<usize> {
    let mut listed = vec![false; problem.sizes.len()];
    let mut order = Vec::with_capacity(listed.len());
    for &node in nodes.iter().rev() {
        let group = problem.group_of[node];
        if !listed[group] {
            listed[group] = true;
            order.push(group);
        }
    }
    order.reverse();
    order
}

/// Lists each node after those that its `edges` lead to, taken left to right unless `mirrored`.
fn post_order(edges: &[Vec<usize>], mirrored: bool) -> Result<Vec<usize>> {
    let mut flow = Dataflow::new();
    let values: Vec<_> = edges.iter().map(|_| flow.external()).collect();
    for (before, &value) in edges.iter().zip(&values) {
        let reads = before.iter().map(|&node| values[node]);
        if mirrored {
            flow.step(reads.rev(), [value]);
        } else {
            flow.step(reads, [value]);
        }
    }
    match flow.order(Strategy::Topological) {
        Ok(steps) => Ok(steps.into_iter().map(|step| step.index()).collect()),
        Err(tindra_scheduler::Error::Cycle(step)) => Err(Error::Settings(format!(
            "the workload has a cycle through node {}",
            step.index()
        ))),
        Err(error) => Err(Error::Settings(error.to_string())),
    }
}
