//! What rewriting and compiling a graph take, beside the program that they make.

use std::collections::HashMap;

use tindra_ir::{Bindings, Graph, Op, ValueId};

/// The rewrites fold a result of up to so many bytes, even if its operands are smaller.
const ALWAYS_FOLDED: usize = 64 << 10;

/// A node whose operands are all known before the graph runs.
struct ConstantNode {
    bytes_read: usize,
    bytes_made: usize,
}

/// Lists such nodes, with those of nested graphs. `known_inputs` says which of the graph's last
/// inputs are known.
fn constant_nodes(graph: &Graph, known_inputs: &[bool], found: &mut Vec<ConstantNode>) {
    let mut is_known = vec![false; graph.values().len()];
    for (input, &known) in graph.inputs().iter().rev().zip(known_inputs.iter().rev()) {
        is_known[input.index()] = known;
    }
    let no_sizes = Bindings::new();
    let bytes = |values: &[ValueId]| {
        let each = values.iter().map(|&value| {
            let ty = graph.fact(value).ty().tensor();
            ty.and_then(|ty| ty.bytes(&no_sizes))
                .unwrap_or(ALWAYS_FOLDED)
        });
        each.fold(0, usize::saturating_add)
    };

    for node in graph.nodes() {
        let op = graph.op(node);
        let operands = graph.operands(node);
        let known: Vec<bool> = operands.iter().map(|x| is_known[x.index()]).collect();
        for body in op.bodies() {
            constant_nodes(body, &known, found);
        }
        let is_constant = match op {
            Op::Constant(_) => true,
            Op::Dims(_) => false,
            _ => known.iter().all(|&known| known),
        };
        if is_constant && !operands.is_empty() && !op.only_reshapes() {
            found.push(ConstantNode {
                bytes_read: bytes(operands),
                bytes_made: bytes(graph.results(node)),
            });
        }
        for &result in graph.results(node) {
            is_known[result.index()] = is_constant || graph.fact(result).ints().is_some();
        }
    }
}

/// The most that folding constants can take: every result, and the operands of one node.
pub fn folding_bytes(graph: &Graph) -> usize {
    let mut nodes = Vec::new();
    constant_nodes(graph, &[], &mut nodes);
    nodes.retain(|node| node.bytes_made <= node.bytes_read.max(ALWAYS_FOLDED));
    let operands = nodes.iter().map(|node| node.bytes_read).max().unwrap_or(0);
    let results = nodes.iter().map(|node| node.bytes_made);
    results.fold(operands, usize::saturating_add)
}

/// The memory that compiling takes at its peak.
pub struct CompilingMemory {
    /// The weights. Packing frees each as it goes, so this is the larger of the two forms.
    pub weights: usize,
    /// The one weight that exists in both forms.
    pub temporary: usize,
}

impl CompilingMemory {
    /// For a graph whose weights take `packed_bytes` once it is compiled.
    pub fn of(graph: &Graph, packed_bytes: usize) -> Self {
        let mut in_memory = HashMap::new();
        let mut pending = vec![graph];
        while let Some(graph) = pending.pop() {
            for node in graph.nodes() {
                if let Op::Constant(constant) = graph.op(node)
                    && constant.in_memory().is_some()
                {
                    in_memory.insert(constant.identity(), constant.byte_length());
                }
                for body in graph.op(node).bodies() {
                    pending.push(body);
                }
            }
        }
        let largest = in_memory.values().copied().max().unwrap_or(0);

        // A backend may compute a weight that was not folded, and then pack it. If that is larger
        // than its source, it at least doubles, and so shows in how much the weights have grown.
        let growth = packed_bytes.saturating_sub(graph.constant_bytes());
        let mut nodes = Vec::new();
        constant_nodes(graph, &[], &mut nodes);
        let computed = nodes.iter().map(|node| {
            if node.bytes_made <= node.bytes_read {
                node.bytes_made.saturating_add(node.bytes_read)
            } else {
                let with_source = node.bytes_made.saturating_add(node.bytes_read);
                with_source.min(growth.saturating_mul(3))
            }
        });
        Self {
            weights: packed_bytes.max(in_memory.values().sum()),
            temporary: computed.fold(largest, usize::max),
        }
    }
}
