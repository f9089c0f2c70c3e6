//! Chooses the order of steps.
//!
//! The memory-aware order starts from the best of a few cheap candidates, and then searches exactly
//! around its peak.

mod depth_first;
mod stretch;
mod usage;

use crate::dag::Dag;
use crate::{Dataflow, Error, StepId};

/// How to order the steps. Each is deterministic, uses no recursion, and takes near-linear time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// Depth-first post-order, operands left to right.
    Topological,
    /// The operand that needs most memory beyond its result goes first; small stretches around the
    /// peak are then searched exactly. The peak never exceeds the topological one, and is the least
    /// possible for up to 12 steps. A step that writes nothing directly follows its producer.
    #[default]
    MemoryAware,
}

impl Dataflow {
    /// Lists every step once, after all that it waits for. Fails for a cycle, data that is read but
    /// never written, another dataflow's id, or sizes too large to address.
    pub fn order(&self, strategy: Strategy) -> Result<Vec<StepId>, Error> {
        let dag = Dag::new(self)?;
        let mut order = depth_first::left_to_right(&dag)?;
        if strategy == Strategy::MemoryAware {
            // The order in which the steps were added is a candidate too, if it is valid.
            let steps: Vec<StepId> = self.steps().collect();
            let as_added = dag.with_joins(&steps).ok();
            order = memory_aware(&dag, order, as_added);
        }
        let without_joins = order.into_iter().filter(|&node| node < dag.steps);
        Ok(without_joins.map(StepId).collect())
    }

    /// The most nominal bytes live at once under `order`, without padding. Fails as
    /// [`layout`](Self::layout) does.
    pub fn peak_bytes(&self, order: &[StepId]) -> Result<usize, Error> {
        let dag = Dag::new(self)?;
        Ok(usage::peak(&dag, &dag.with_joins(order)?))
    }
}

fn memory_aware(dag: &Dag, topological: Vec<usize>, as_added: Option<Vec<usize>>) -> Vec<usize> {
    // Start from the candidate with the lowest peak.
    let mut best = hoist_resultless(dag, &depth_first::largest_need_first(dag, &topological));
    let mut peak = usage::peak(dag, &best);
    for candidate in [Some(topological), as_added].into_iter().flatten() {
        let candidate = hoist_resultless(dag, &candidate);
        let candidate_peak = usage::peak(dag, &candidate);
        if candidate_peak < peak {
            best = candidate;
            peak = candidate_peak;
        }
    }

    // Keep the result of the search only if it is better.
    let mut searched = best.clone();
    if stretch::lower_peak(dag, &mut searched) < peak {
        hoist_resultless(dag, &searched)
    } else {
        best
    }
}

/// Runs each node without a result as soon as it can, which can only shorten lifetimes.
fn hoist_resultless(dag: &Dag, order: &[usize]) -> Vec<usize> {
    let mut waiting = dag.in_degrees();
    let mut hoisted = Vec::with_capacity(order.len());
    for &node in order {
        // Such a node is listed below, directly after its last predecessor.
        if dag.resultless[node] && !dag.predecessors[node].is_empty() {
            continue;
        }
        let mut next = hoisted.len();
        hoisted.push(node);
        while let Some(&done) = hoisted.get(next) {
            next += 1;
            for &successor in &dag.successors[done] {
                waiting[successor] -= 1;
                if waiting[successor] == 0 && dag.resultless[successor] {
                    hoisted.push(successor);
                }
            }
        }
    }
    hoisted
}
