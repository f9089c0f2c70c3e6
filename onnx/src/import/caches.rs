//! Finds the inputs that are imported as caches; see [`ImportOptions::with_caches`].
//!
//! [`ImportOptions::with_caches`]: crate::ImportOptions::with_caches

use std::collections::{HashMap, HashSet};

use super::order;
use crate::operators::group_query_caches;
use crate::proto::GraphProto;

/// The past keys and values that only their attention reads, and whose presents are only handed on.
pub fn cached_inputs(graph: &GraphProto) -> HashSet<&str> {
    let mut reads = HashMap::<&str, usize>::new();
    for node in &graph.node {
        let nested = node
            .attribute
            .iter()
            .filter_map(|attribute| attribute.g.as_deref());
        let captured = nested.flat_map(order::captures);
        for name in node.input.iter().map(String::as_str).chain(captured) {
            *reads.entry(name).or_default() += 1;
        }
    }
    let inputs: HashSet<&str> = graph.input.iter().map(|port| port.name.as_str()).collect();
    let outputs: HashSet<&str> = graph.output.iter().map(|port| port.name.as_str()).collect();
    let is_past =
        |name: &&str| inputs.contains(name) && reads[name] == 1 && !outputs.contains(name);
    let is_present = |name: &&str| outputs.contains(name) && !reads.contains_key(name);

    let candidates = graph.node.iter().filter_map(group_query_caches);
    candidates
        .filter(|(pasts, presents)| pasts.iter().all(is_past) && presents.iter().all(is_present))
        .flat_map(|(pasts, _)| pasts)
        .collect()
}
