//! How long a step may still be running, when any steps that do not wait for one another can
//! overlap.
//!
//! A node's *horizon* is the last position in the order whose node does not wait for it, directly
//! or not. Holding each buffer until its users' horizons turns concurrency into plain intervals:
//! whoever starts later waits for them all.

use crate::dag::{Dag, positions};

/// How many positions ahead to look. A node whose horizon is still unknown by then is taken to run
/// until the end, which is always sound.
const LOOK_AHEAD: usize = 4096;

/// Horizons are found for this many nodes at a time, each of which has one bit of a mask.
const BATCH: usize = u64::BITS as usize;

/// By position in `order`: the horizon of the node there.
pub(crate) fn horizons(dag: &Dag, order: &[usize]) -> Vec<usize> {
    let count = order.len();
    let positions = positions(order);
    let anchors = anchors(dag, order, &positions);
    let mut horizons: Vec<usize> = (0..count).collect();
    // By position from the batch's start: a mask of the batch's nodes that it waits for, or is.
    let mut ancestors: Vec<u64> = Vec::new();
    for start in (0..count).step_by(BATCH) {
        let batch = &mut horizons[start..count.min(start + BATCH)];
        let scan_end = count.min(start + LOOK_AHEAD);

        // Scan forward. The nodes after `latest_horizon` wait for the whole batch. Once all that
        // remain are anchored to such nodes, they wait for it too.
        let mut next = start;
        let mut latest_horizon = start + batch.len() - 1;
        ancestors.clear();
        while next < scan_end && anchors[next] <= Some(latest_horizon) {
            let mut mask = 0;
            if next - start < BATCH {
                mask = 1 << (next - start);
            }
            for &predecessor in &dag.predecessors[order[next]] {
                if let Some(index) = positions[predecessor].checked_sub(start) {
                    mask |= ancestors[index];
                }
            }
            ancestors.push(mask);
            for (bit, horizon) in batch.iter_mut().enumerate() {
                let is_awaited = (mask >> bit) & 1 == 1;
                if !is_awaited {
                    *horizon = next.max(*horizon);
                    latest_horizon = latest_horizon.max(next);
                }
            }
            next += 1;
        }

        // A horizon stands only if the nodes that were not scanned are sure to wait for its node.
        for (index, horizon) in batch.iter_mut().enumerate() {
            // From here to `next`, each node is this one or waits for it.
            let first_sure = if *horizon == start + index {
                *horizon
            } else {
                *horizon + 1
            };
            if next < count && anchors[next] < Some(first_sure) {
                *horizon = count - 1;
            }
        }
    }
    horizons
}

/// By position p: the latest position a such that every node from p on has a predecessor at a or
/// later. `None`, which compares below every position, if one of them has no predecessor.
fn anchors(dag: &Dag, order: &[usize], positions: &[usize]) -> Vec<Option<usize>> {
    let count = order.len();
    let mut anchors = vec![Some(count); count + 1];
    for position in (0..count).rev() {
        let predecessors = &dag.predecessors[order[position]];
        let latest = predecessors.iter().map(|&node| positions[node]).max();
        anchors[position] = latest.min(anchors[position + 1]);
    }
    anchors
}
