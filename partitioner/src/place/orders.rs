//! Linear orders of the groups, in which neighbours stand close together.

use tindra_scheduler::{Dataflow, Strategy};

use super::{Problem, Workload};
use crate::{Error, Result};

/// Depth-first orders from the sinks and from the sources, each with branches taken in both
/// directions. There is at least one.
pub(super) fn linear_orders(workload: &Workload, problem: &Problem) -> Result<Vec<Vec<usize>>> {
    let mut producers = vec![Vec::new(); workload.consumers.len()];
    for (producer, consumers) in workload.consumers.iter().enumerate() {
        consumers
            .iter()
            .for_each(|&consumer| producers[consumer].push(producer));
    }
    let mut orders = Vec::new();
    for (edges, from_sources) in [(&producers, false), (&workload.consumers, true)] {
        for mirrored in [false, true] {
            let mut nodes = post_order(edges, mirrored)?;
            if from_sources {
                nodes.reverse();
            }
            // A group stands where its last node does: the others are typically the weights that it
            // reads.
            let mut listed = vec![false; problem.sizes.len()];
            let groups = nodes.into_iter().rev().map(|node| problem.group_of[node]);
            let mut order: Vec<usize> = groups
                .filter(|&group| !std::mem::replace(&mut listed[group], true))
                .collect();
            order.reverse();
            if !orders.contains(&order) {
                orders.push(order);
            }
        }
    }
    Ok(orders)
}

fn post_order(edges: &[Vec<usize>], mirrored: bool) -> Result<Vec<usize>> {
    let mut flow = Dataflow::new();
    let values: Vec<_> = edges.iter().map(|_| flow.external()).collect();
    for (before, &value) in edges.iter().zip(&values) {
        let index = |index: usize| {
            if mirrored {
                before.len() - 1 - index
            } else {
                index
            }
        };
        flow.step(
            (0..before.len()).map(|at| values[before[index(at)]]),
            [value],
        );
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
