//! What a profile calls each tensor.
//!
//! A saved profile must serve later releases, whose rewrites add, drop and move nodes. So nothing
//! goes by its position: a tensor goes by its name, and one without by a hash of how it is computed
//! from those that have one. A tensor that is computed in a new way is then missing from an old
//! profile, rather than mistaken for another.

use std::collections::HashMap;

use tindra_ir::{Graph, NodeId, ValueId};
use xxhash_rust::xxh64::{Xxh64, xxh64};

use crate::copier::stored_constant;

/// Small constants say which part of a tensor an operator takes. Larger ones are weights, and have
/// names.
const LARGEST_HASHED: usize = 1024;

/// The keys that were handed out, over a graph and all its bodies, and how often each was asked
/// for.
#[derive(Default)]
pub struct UsedKeys(HashMap<String, usize>);

impl UsedKeys {
    /// Takes `key`, or if that is taken then `key#2`, `key#3` and so on.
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
pub struct BodyLocation {
    /// The prefix of its keys, such as `loop.0/`.
    path: String,
    /// The hash of the node that holds it.
    holder: u64,
}

/// Names the values of one graph.
pub struct Namer<'g> {
    graph: &'g Graph,
    location: Option<BodyLocation>,
    /// For each value, a hash of its name or else of how it is computed.
    hashes: Vec<u64>,
}

impl<'g> Namer<'g> {
    pub fn new(graph: &'g Graph, location: Option<BodyLocation>) -> Self {
        let seed = location.as_ref().map_or(0, |location| location.holder);
        let mut namer = Self {
            graph,
            location,
            hashes: vec![0; graph.values().len()],
        };
        for (port, input) in graph.signature().inputs().iter().zip(graph.inputs()) {
            namer.hashes[input.index()] = xxh64(port.name().as_bytes(), seed);
        }
        for node in graph.nodes() {
            let of_node = namer.hash(node);
            for (index, &result) in graph.results(node).iter().enumerate() {
                let seed = of_node.wrapping_add(index as u64);
                namer.hashes[result.index()] = namer.hash_result(result, seed);
            }
        }
        namer
    }

    /// The key of a computed float tensor.
    pub fn key(&self, value: ValueId, taken: &mut UsedKeys) -> Option<String> {
        let dtype = self.graph.fact(value).ty().tensor().ok()?.dtype();
        let is_profiled =
            dtype.is_float() && dtype.bits() >= 16 && stored_constant(self.graph, value).is_none();
        if !is_profiled {
            return None;
        }
        let key = match self.name(value) {
            Some(name) => format!("{}{name}", self.path()),
            None => format!("{}#{:016x}", self.path(), self.hashes[value.index()]),
        };
        Some(taken.distinct(key))
    }

    /// Where a node's body of this index stands.
    pub fn locate_body(&self, node: NodeId, index: usize) -> BodyLocation {
        let holder = self.hash(node);
        let label = match self.graph.label(node) {
            Some(label) => label.to_owned(),
            None => format!("#{holder:016x}"),
        };
        BodyLocation {
            path: format!("{}{label}.{index}/", self.path()),
            holder,
        }
    }

    fn path(&self) -> &str {
        self.location.as_ref().map_or("", |location| &location.path)
    }

    /// A body's inputs are named by their positions, so they count as unnamed.
    fn name(&self, value: ValueId) -> Option<&'g str> {
        let is_argument = self.location.is_some() && self.graph.producer(value).is_none();
        self.graph
            .value_name(value)
            .filter(|name| !name.is_empty() && !is_argument)
    }

    /// A hash of a result's name. Without one, it is a hash of `seed`, which says how the result is
    /// computed, and of its bytes if it is a small constant.
    fn hash_result(&self, result: ValueId, seed: u64) -> u64 {
        if let Some(name) = self.name(result) {
            return xxh64(name.as_bytes(), 0);
        }
        match self.graph.fact(result).tensor() {
            Some(tensor) if tensor.bytes().len() <= LARGEST_HASHED => xxh64(tensor.bytes(), seed),
            _ => xxh64(&[], seed),
        }
    }

    /// A hash of a node's operator, name and operands.
    fn hash(&self, node: NodeId) -> u64 {
        let mut hasher = Xxh64::new(1);
        hasher.update(self.graph.op(node).name().as_bytes());
        hasher.update(self.graph.node_name(node).unwrap_or_default().as_bytes());
        for operand in self.graph.operands(node) {
            hasher.update(&self.hashes[operand.index()].to_le_bytes());
        }
        hasher.digest()
    }
}
