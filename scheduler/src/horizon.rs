//! How long a step may still be running, when any steps that do not wait for one another can
//! overlap.
//!
//! A node's *horizon* is the last position in the order whose node does not wait for it, directly
//! or not. Holding each buffer until its users' horizons turns concurrency into plain intervals:
//! whoever starts later waits for them all.

use crate::dag::{Dag, positions};

/// How far ahead to look. A node that is unsettled by then is taken to run until the end, which is
/// always sound.
const LOOK_AHEAD: usize = 4096;
const BATCH: usize = u64::BITS as usize;

/// By position in `order`.
pub(crate) fn horizons(dag: &Dag, order: &[usize]) -> Vec<usize> {
    let count = order.len();
    let positions = positions(order);
    // Every node from position p on has a predecessor at `anchor[p]` or later; `None` if one of
    // them has none.
    let mut anchor = vec![Some(count); count + 1];
    for position in (0..count).rev() {
        let latest = dag.predecessors[order[position]]
            .iter()
            .map(|&node| positions[node])
            .max();
        anchor[position] = latest.min(anchor[position + 1]);
    }
    let mut horizons: Vec<usize> = (0..count).collect();
    // By position from the batch's start: which nodes of the batch it waits for, or is.
    let mut ancestors: Vec<u64> = Vec::new();
    for start in (0..count).step_by(BATCH) {
        let batch = &mut horizons[start..count.min(start + BATCH)];
        let mut next = start;
        let mut latest_stranger = start + batch.len() - 1;
        ancestors.clear();
        while next < count.min(start + LOOK_AHEAD) && anchor[next] < Some(latest_stranger + 1) {
            let inherited = dag.predecessors[order[next]]
                .iter()
                .filter_map(|&node| positions[node].checked_sub(start));
            let own = if next - start < BATCH {
                1 << (next - start)
            } else {
                0
            };
            let mask = inherited.fold(own, |mask, index| mask | ancestors[index]);
            ancestors.push(mask);
            for (_, horizon) in batch
                .iter_mut()
                .enumerate()
                .filter(|(bit, _)| mask >> bit & 1 == 0)
            {
                *horizon = next.max(*horizon);
                latest_stranger = latest_stranger.max(next);
            }
            next += 1;
        }
        for (index, horizon) in batch.iter_mut().enumerate() {
            let first_sure = if *horizon == start + index {
                *horizon
            } else {
                *horizon + 1
            };
            if next < count && anchor[next] < Some(first_sure) {
                *horizon = count - 1;
            }
        }
    }
    horizons
}
