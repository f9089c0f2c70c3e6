//! What a profile calls each tensor.
//!
//! A saved profile must serve later releases, whose rewrites add, drop and move nodes. So nothing
//! goes by its position: a tensor goes by its name, and one without by a hash of how it is computed
//! from those that have one. A tensor that is computed in a new way is then missing from an old
//! profile, rather than mistaken for another.

use std::collections::HashMap;

use tindra_ir::{Graph, NodeId, ValueId};
use xxhash_rust::xxh64::{Xxh64, xxh64};

use crate::copier::stored;

/// Small constants say which part of a tensor an operator takes. Larger ones are weights, and have
/// names.
const LARGEST_HASHED: usize = 1024;

/// The keys that were handed out, over a graph and all its bodies, and how often each was asked
/// for.
#[derive(Default)]
pub struct Taken(HashMap<String, usize>);

impl Taken {
    fn distinct(&mut self, mut key: String) -> String {
        while let Some(uses) = self.0.get_mut(&key) {
            *uses += 1;
            key = format!("{key}#{uses}");
        }
        self.0.insert(key.clone(), 1);
        key
    }
}

/// Where a body stands.
pub struct Nest {
    path: String,
    /// The hash of the node that holds it.
    holder: u64,
}

/// Names the values of one graph.
pub struct Namer<'g> {
    graph: &'g Graph,
    nest: Option<Nest>,
    /// For each value, a hash of its name or else of how it is computed.
    hashes: Vec<u64>,
}

impl<'g> Namer<'g> {
    pub fn new(graph: &'g Graph, nest: Option<Nest>) -> Self {
        let seed = nest.as_ref().map_or(0, |nest| nest.holder);
        let mut namer = Self {
            graph,
            nest,
            hashes: vec![0; graph.values().len()],
        };
        for (port, input) in graph.signature().inputs().iter().zip(graph.inputs()) {
            namer.hashes[input.index()] = xxh64(port.name().as_bytes(), seed);
        }
        for node in graph.nodes() {
            let of_node = namer.hash(node);
            for (index, &result) in graph.results(node).iter().enumerate() {
                let small = graph
                    .fact(result)
                    .tensor()
                    .filter(|tensor| tensor.bytes().len() <= LARGEST_HASHED);
                namer.hashes[result.index()] = match namer.name(result) {
                    Some(name) => xxh64(name.as_bytes(), 0),
                    None => xxh64(
                        small.map_or(&[], |tensor| tensor.bytes()),
                        of_node.wrapping_add(index as u64),
                    ),
                };
            }
        }
        namer
    }

    /// The key of a computed float tensor.
    pub fn key(&self, value: ValueId, taken: &mut Taken) -> Option<String> {
        let dtype = self.graph.fact(value).ty().tensor().ok()?.dtype();
        let is_profiled =
            dtype.is_float() && dtype.bits() >= 16 && stored(self.graph, value).is_none();
        is_profiled.then(|| taken.distinct(format!("{}{}", self.path(), self.spell(value))))
    }

    /// Where a node's body of this index stands.
    pub fn nest(&self, node: NodeId, index: usize) -> Nest {
        let holder = self.hash(node);
        let label = self
            .graph
            .label(node)
            .map_or_else(|| format!("#{holder:016x}"), str::to_owned);
        Nest {
            path: format!("{}{label}.{index}/", self.path()),
            holder,
        }
    }

    fn path(&self) -> &str {
        self.nest.as_ref().map_or("", |nest| &nest.path)
    }

    fn spell(&self, value: ValueId) -> String {
        self.name(value).map_or_else(
            || format!("#{:016x}", self.hashes[value.index()]),
            str::to_owned,
        )
    }

    /// A body's inputs are named by their positions, so they count as unnamed.
    fn name(&self, value: ValueId) -> Option<&'g str> {
        let is_argument = self.nest.is_some() && self.graph.producer(value).is_none();
        self.graph
            .value_name(value)
            .filter(|name| !name.is_empty() && !is_argument)
    }

    fn hash(&self, node: NodeId) -> u64 {
        let mut hasher = Xxh64::new(1);
        hasher.update(self.graph.op(node).name().as_bytes());
        hasher.update(self.graph.node_name(node).unwrap_or_default().as_bytes());
        self.graph
            .operands(node)
            .iter()
            .for_each(|operand| hasher.update(&self.hashes[operand.index()].to_le_bytes()));
        hasher.digest()
    }
}
