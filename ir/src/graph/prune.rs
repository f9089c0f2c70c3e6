use super::{Graph, NodeId, ValueId};

impl Graph {
    /// Removes the nodes that have no effect and lead to no output. Ids change.
    pub(crate) fn prune(&mut self) {
        // Readers come after producers, so one backward pass finds all live nodes.
        let mut is_needed: Vec<bool> = self.values.iter().map(|value| value.is_output).collect();
        let mut is_live = vec![false; self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate().rev() {
            let has_needed_result = node.results.iter().any(|result| is_needed[result.index()]);
            if has_needed_result || node.op.has_effect() {
                is_live[index] = true;
                for operand in &node.operands {
                    is_needed[operand.index()] = true;
                }
            }
        }

        // Drop the others, with their results.
        let is_kept: Vec<bool> = self
            .values
            .iter()
            .map(|value| value.producer.is_none_or(|node| is_live[node.index()]))
            .collect();
        let node_ids = compact(&mut self.nodes, &is_live);
        let value_ids = compact(&mut self.values, &is_kept);

        // Renumber every reference.
        for value in &mut self.values {
            value.readers.retain(|reader| is_live[reader.index()]);
            for id in value.readers.iter_mut().chain(&mut value.producer) {
                *id = NodeId(node_ids[id.index()]);
            }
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
    let mut positions = Vec::with_capacity(is_kept.len());
    let mut next = 0;
    for &kept in is_kept {
        positions.push(next);
        next += u32::from(kept);
    }
    positions
}
