use super::{Graph, NodeId, ValueId};

impl Graph {
    /// Removes the nodes that have no effect and lead to no output. Ids change.
    pub(crate) fn prune(&mut self) {
        let mut is_needed: Vec<bool> = self.values.iter().map(|value| value.is_output).collect();
        let mut is_live = vec![false; self.nodes.len()];
        for (node, is_live) in self.nodes.iter().zip(&mut is_live).rev() {
            *is_live =
                node.results.iter().any(|result| is_needed[result.index()]) || node.op.has_effect();
            if *is_live {
                node.operands
                    .iter()
                    .for_each(|operand| is_needed[operand.index()] = true);
            }
        }
        let is_kept: Vec<bool> = self
            .values
            .iter()
            .map(|value| value.producer.is_none_or(|node| is_live[node.index()]))
            .collect();
        let (node_ids, value_ids) = (
            compact(&mut self.nodes, &is_live),
            compact(&mut self.values, &is_kept),
        );

        for value in &mut self.values {
            value.readers.retain(|reader| is_live[reader.index()]);
            value
                .readers
                .iter_mut()
                .chain(&mut value.producer)
                .for_each(|id| *id = NodeId(node_ids[id.index()]));
        }
        let in_nodes = self
            .nodes
            .iter_mut()
            .flat_map(|node| node.operands.iter_mut().chain(&mut node.results));
        for id in in_nodes.chain(&mut self.inputs).chain(&mut self.outputs) {
            *id = ValueId(value_ids[id.index()]);
        }
    }
}

/// Drops the items that are not kept, and gives the new position of each that is.
fn compact<T>(items: &mut Vec<T>, is_kept: &[bool]) -> Vec<u32> {
    let mut flags = is_kept.iter();
    items.retain(|_| flags.next() == Some(&true));
    is_kept
        .iter()
        .scan(0, |next, &kept| {
            Some(std::mem::replace(next, *next + u32::from(kept)))
        })
        .collect()
}
