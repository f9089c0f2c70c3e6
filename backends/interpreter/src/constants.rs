//! Reads deferred constants into memory, so that a compiled program no longer depends on its file.

use std::collections::hash_map::{Entry, HashMap};

use tindra_backend::Result;
use tindra_ir::{Builder, Constant, Graph, Op, ValueId};

/// Reads each constant once, however many nested graphs hold it.
#[derive(Default)]
pub struct ConstantLoader {
    loaded: HashMap<usize, Constant>,
}

impl ConstantLoader {
    /// The same operator, with its constant or those of its nested graphs in memory.
    fn op(&mut self, op: &Op) -> Result<Op> {
        if let Op::Constant(constant) = op {
            let loaded = match self.loaded.entry(constant.identity()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(constant.load()?.into()),
            };
            return Ok(Op::Constant(loaded.clone()));
        }
        let mut op = op.clone();
        for body in op.bodies_mut() {
            *body = self.graph(body)?.into();
        }
        Ok(op)
    }

    /// A copy of the graph whose constants are all in memory.
    pub fn graph(&mut self, graph: &Graph) -> Result<Graph> {
        let mut builder = Builder::new();
        builder.inherit_assumptions(graph);
        let mut copies: HashMap<ValueId, ValueId> = HashMap::new();
        for (port, &input) in graph.signature().inputs().iter().zip(graph.inputs()) {
            copies.insert(input, builder.input(port.name(), port.ty().clone())?);
        }
        for node in graph.nodes() {
            let operands: Vec<ValueId> = graph
                .operands(node)
                .iter()
                .map(|operand| copies[operand])
                .collect();
            let copy = builder
                .node(self.op(graph.op(node))?, &operands)
                .map_err(|e| e.at(graph.describe(node)))?;
            if let Some(label) = graph.label(node) {
                builder.name_node(copy, label);
            }
            let new_results = builder.graph().results(copy);
            for (&old, &new) in graph.results(node).iter().zip(new_results) {
                copies.insert(old, new);
            }
        }
        for (port, output) in graph.named_outputs() {
            builder.output(port.name(), copies[&output])?;
        }
        Ok(builder.finish()?)
    }
}
