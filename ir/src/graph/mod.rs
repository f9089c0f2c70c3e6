//! A graph is two arenas, nodes and values, that refer to each other by typed index.

mod assumptions;
mod builder;
mod copies;
mod dot;
mod prune;
mod shorthand;
mod sizes;
mod text;
mod verify;

use std::collections::HashMap;
use std::sync::Arc;

pub(crate) use assumptions::Assumptions;
pub use builder::Builder;
pub(crate) use copies::Copies;
use smallvec::SmallVec;

use crate::{Constant, Fact, Op, Port, Signature};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(u32);

        impl $name {
            /// The position in its graph, for tables kept beside it.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

id! {
    /// A node of one graph. Ids are in topological order.
    NodeId
}
id! {
    /// A value of one graph: an input, or a result of a node.
    ValueId
}

#[derive(Clone, Debug)]
struct NodeData {
    op: Op,
    name: Option<Arc<str>>,
    operands: SmallVec<[ValueId; 4]>,
    results: SmallVec<[ValueId; 4]>,
}

#[derive(Clone, Debug)]
struct ValueData {
    fact: Fact,
    name: Option<Arc<str>>,
    producer: Option<NodeId>,
    readers: SmallVec<[NodeId; 4]>,
    is_output: bool,
}

/// A typed, acyclic dataflow graph. It is closed: it reads nothing but its inputs, whose shapes
/// give each of its named symbols a size. Clones share their weights.
///
/// Methods panic if given an id from another graph.
#[derive(Clone, Debug)]
pub struct Graph {
    nodes: Vec<NodeData>,
    values: Vec<ValueData>,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    signature: Signature,
}

impl Graph {
    /// Every node, each after those whose results it reads.
    pub fn nodes(
        &self,
    ) -> impl DoubleEndedIterator<Item = NodeId> + ExactSizeIterator + Clone + use<> {
        (0..self.nodes.len() as u32).map(NodeId)
    }

    /// Every value.
    pub fn values(
        &self,
    ) -> impl DoubleEndedIterator<Item = ValueId> + ExactSizeIterator + Clone + use<> {
        (0..self.values.len() as u32).map(ValueId)
    }

    /// The graph's inputs, in the order of its signature.
    pub fn inputs(&self) -> &[ValueId] {
        &self.inputs
    }

    /// The graph's outputs, in the order of its signature. A value may be listed twice, and may be
    /// an input.
    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    /// The names and types of the inputs and outputs.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// Each output with its name and type.
    pub fn named_outputs(&self) -> impl Iterator<Item = (&Port, ValueId)> {
        self.signature
            .outputs
            .iter()
            .zip(self.outputs.iter().copied())
    }

    /// What the node does.
    pub fn op(&self, node: NodeId) -> &Op {
        &self.nodes[node.index()].op
    }

    /// The values that the node reads.
    pub fn operands(&self, node: NodeId) -> &[ValueId] {
        &self.nodes[node.index()].operands
    }

    /// The values that the node gives.
    pub fn results(&self, node: NodeId) -> &[ValueId] {
        &self.nodes[node.index()].results
    }

    /// The node's own name, if it was given one.
    pub fn node_name(&self, node: NodeId) -> Option<&str> {
        self.nodes[node.index()].name.as_deref()
    }

    /// The value's name, if it was given one.
    pub fn value_name(&self, value: ValueId) -> Option<&str> {
        self.values[value.index()].name.as_deref()
    }

    /// What a node goes by: its name, or else its first result's.
    pub fn label(&self, node: NodeId) -> Option<&str> {
        self.node_name(node)
            .or_else(|| self.value_name(*self.results(node).first()?))
    }

    /// The node as an error message names it, such as `Conv "stem"`.
    pub fn describe(&self, node: NodeId) -> String {
        match self.label(node) {
            Some(label) => format!("{} {label:?}", self.op(node).name()),
            None => format!("{} (node {})", self.op(node).name(), node.index()),
        }
    }

    /// What is known about the value.
    pub fn fact(&self, value: ValueId) -> &Fact {
        &self.values[value.index()].fact
    }

    /// The node that gives the value; `None` for an input.
    pub fn producer(&self, value: ValueId) -> Option<NodeId> {
        self.values[value.index()].producer
    }

    /// The operator that gives the value, with its operands; `None` for an input.
    pub fn definition(&self, value: ValueId) -> Option<(&Op, &[ValueId])> {
        self.producer(value)
            .map(|node| (self.op(node), self.operands(node)))
    }

    /// The nodes that read the value, in order, each once.
    pub fn readers(&self, value: ValueId) -> &[NodeId] {
        &self.values[value.index()].readers
    }

    /// Whether the value is one of the graph's outputs.
    pub fn is_output(&self, value: ValueId) -> bool {
        self.values[value.index()].is_output
    }

    /// The one node that reads the value, if nothing else can see it.
    pub fn sole_reader(&self, value: ValueId) -> Option<NodeId> {
        match self.readers(value) {
            [reader] if !self.is_output(value) => Some(*reader),
            _ => None,
        }
    }

    /// The constant that the value is, if it is one.
    pub fn constant(&self, value: ValueId) -> Option<&Constant> {
        match self.op(self.producer(value)?) {
            Op::Constant(constant) => Some(constant),
            _ => None,
        }
    }

    /// The bytes of its distinct constants, those of nested graphs included.
    pub fn constant_bytes(&self) -> usize {
        let mut lengths = HashMap::new();
        let mut pending = vec![self];
        while let Some(graph) = pending.pop() {
            for node in graph.nodes() {
                let op = graph.op(node);
                if let Op::Constant(constant) = op {
                    lengths.insert(constant.identity(), constant.byte_length());
                }
                for body in op.bodies() {
                    pending.push(body);
                }
            }
        }
        lengths.into_values().fold(0, usize::saturating_add)
    }

    /// Moves a constant out, and leaves one of the same type that cannot be read. A backend that
    /// takes each weight as it packs it never holds two copies of the model.
    pub fn take_constant(&mut self, value: ValueId) -> Option<Constant> {
        let node = self.producer(value)?;
        let Op::Constant(constant) = &mut self.nodes[node.index()].op else {
            return None;
        };
        Some(std::mem::replace(constant, constant.placeholder()))
    }
}
