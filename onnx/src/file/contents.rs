//! Lists of what a file holds, which need no import.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::{iter, ptr};

use super::source::Concatenation;
use super::{ModelFile, tensor};
use crate::proto::{Functions, NodeProto, STANDARD};

impl ModelFile {
    /// How often the file uses each operator, nested graphs and functions included. Operators
    /// outside the standard domain are named `domain.Name`.
    pub fn operator_counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for node in self.all_nodes() {
            let name = match node.domain() {
                STANDARD => node.op_type.clone(),
                domain => format!("{domain}.{}", node.op_type),
            };
            *counts.entry(name).or_default() += 1;
        }
        counts
    }

    /// What each node goes by, which is its name or else its first output's, and its operator.
    /// Nested graphs are included. The nodes of a function go by its caller's name, so a call is
    /// also listed once with each operator that it reaches.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, &str)> {
        let functions = Functions::of(&self.proto);
        with_nested(&self.graph().node).flat_map(move |node| {
            operators_reached(node, &functions)
                .into_iter()
                .map(|operator| (node.label(), operator))
        })
    }

    /// The files in which the model says that it has external data, used or not, each once. There
    /// are none unless it was opened from a path or given a directory.
    pub fn data_files(&self) -> Vec<PathBuf> {
        self.locations()
            .iter()
            .filter_map(|location| self.storage.external.path(location))
            .collect()
    }

    /// Reads the bytes of the model and then of each file of its external data, for instance to
    /// hash them. Files that an import would not open, because they are absent or forbidden, are
    /// left out.
    pub fn reader(&self) -> impl Read + use<> {
        // One file may go by any number of spellings.
        let mut seen = HashSet::new();
        let mut sources = vec![self.storage.own.clone()];
        for location in self.locations() {
            let parts = Path::new(&*location).components();
            let path: PathBuf = parts.filter(|part| *part != Component::CurDir).collect();
            let is_new = seen.insert(path);
            if is_new && let Ok(source) = self.storage.external.open(&location) {
                sources.push(source);
            }
        }
        Concatenation::of(sources.into_iter())
    }

    /// The locations of all external tensors, wherever in the model they are.
    pub(super) fn locations(&self) -> BTreeSet<Cow<'_, str>> {
        let of_nodes = self.all_nodes().flat_map(|node| &node.attribute);
        let functions = self.proto.functions.iter();
        let defaults = functions.flat_map(|function| &function.attribute_proto);

        let mut graphs = vec![self.graph()];
        let mut dense = Vec::new();
        let mut sparse = Vec::new();
        for attribute in of_nodes.chain(defaults) {
            graphs.extend(attribute.g.as_deref());
            dense.extend(attribute.t.as_deref());
            sparse.extend(attribute.sparse_tensor.as_deref());
        }
        for graph in graphs {
            dense.extend(&graph.initializer);
            sparse.extend(&graph.sparse_initializer);
        }
        for tensor in sparse {
            dense.extend(&tensor.values);
            dense.extend(&tensor.indices);
        }
        dense.into_iter().filter_map(tensor::location).collect()
    }

    fn all_nodes(&self) -> impl Iterator<Item = &NodeProto> {
        let functions = self
            .proto
            .functions
            .iter()
            .flat_map(|function| &function.node);
        with_nested(self.graph().node.iter().chain(functions))
    }
}

/// These nodes, and then those of the graphs nested in them.
fn with_nested<'a>(
    nodes: impl IntoIterator<Item = &'a NodeProto>,
) -> impl Iterator<Item = &'a NodeProto> {
    let mut pending = VecDeque::from_iter(nodes);
    iter::from_fn(move || {
        let node = pending.pop_front()?;
        pending.extend(node.graphs().flat_map(|graph| &graph.node));
        Some(node)
    })
}

/// A node's operator and, if it calls a function, all that the call reaches. Calls may go in
/// circles here.
fn operators_reached<'a>(node: &'a NodeProto, functions: &Functions<'a>) -> BTreeSet<&'a str> {
    let mut operators = BTreeSet::new();
    let mut entered = HashSet::new();
    let mut pending = vec![node];
    while let Some(node) = pending.pop() {
        operators.insert(node.op_type.as_str());
        if let Some(function) = functions.called_by(node)
            && entered.insert(ptr::from_ref(function))
        {
            pending.extend(with_nested(&function.node));
        }
    }
    operators
}
