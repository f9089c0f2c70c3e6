//! One pass over all that a model can reach, before anything is built. It lists every missing
//! operator, and measures what functions would expand to without expanding them.

use std::collections::{BTreeMap, HashMap};

use prost::Message;

use super::Importer;
use crate::error::{Error, Missing, Result, invalid};
use crate::operators;
use crate::proto::{FunctionProto, NodeProto, PRIVATE};

/// A function's node counts once more for each so many bytes, since each call works through them
/// again.
const BYTES_PER_NODE: usize = 512;

/// What a list of nodes expands to.
#[derive(Clone, Copy, Default)]
struct ExpandedSize {
    nodes: usize,
    nesting: usize,
    call_depth: usize,
}

impl ExpandedSize {
    /// Adds what a nested graph or a call expands to.
    fn include(&mut self, inner: Self) {
        self.nodes = self.nodes.saturating_add(inner.nodes);
        self.nesting = self.nesting.max(inner.nesting);
        self.call_depth = self.call_depth.max(inner.call_depth);
    }
}

struct Survey<'a> {
    importer: &'a Importer<'a>,
    /// `None` while a function's own nodes are being visited.
    functions: HashMap<*const FunctionProto, Option<ExpandedSize>>,
    /// The number of uses of each domain, operator and reason.
    missing: BTreeMap<(&'a str, &'a str, String), usize>,
    /// How deep in graphs and calls the nodes lie that are being visited.
    path: ExpandedSize,
}

pub fn survey<'a>(importer: &'a Importer<'a>) -> Result<()> {
    let mut survey = Survey {
        importer,
        functions: HashMap::new(),
        missing: BTreeMap::new(),
        path: ExpandedSize::default(),
    };
    survey.nodes(&importer.file.graph().node, None)?;
    if survey.missing.is_empty() {
        return Ok(());
    }

    let mut missing = Vec::new();
    for ((domain, name, reason), count) in survey.missing {
        let nodes = if count == 1 { "node" } else { "nodes" };
        let operator = format!("{}.{}", domain.escape_debug(), name.escape_debug());
        missing.push(Missing {
            operator: Some((domain.to_owned(), name.to_owned())),
            description: format!("{operator}{reason} ({count} {nodes})"),
        });
    }
    Err(Error::Unsupported(missing))
}

impl<'a> Survey<'a> {
    fn check(&self, extent: ExpandedSize) -> Result<()> {
        let limits = &self.importer.file.storage.limits;
        limits.check_nodes(extent.nodes)?;
        limits.check_nesting(self.path.nesting + extent.nesting)?;
        limits.check_call_depth(self.path.call_depth + extent.call_depth)
    }

    fn nodes(
        &mut self,
        nodes: &'a [NodeProto],
        within: Option<&'a FunctionProto>,
    ) -> Result<ExpandedSize> {
        let mut extent = ExpandedSize {
            nodes: nodes.len(),
            ..ExpandedSize::default()
        };
        self.check(extent)?;
        for node in nodes {
            for graph in node.graphs() {
                self.path.nesting += 1;
                let mut nested = self.nodes(&graph.node, within)?;
                self.path.nesting -= 1;
                nested.nesting += 1;
                extent.include(nested);
            }
            // The user's own operators need no check.
            if self.importer.custom(node).is_none() {
                match self.importer.functions.called_by(node) {
                    Some(function) => extent.include(self.function(function)?),
                    None => self.operator(node, within)?,
                }
            }
            self.check(extent)?;
        }
        Ok(extent)
    }

    fn function(&mut self, function: &'a FunctionProto) -> Result<ExpandedSize> {
        if let Some(known) = self.functions.get(&std::ptr::from_ref(function)) {
            return known.ok_or_else(|| {
                invalid!(
                    "the function {:?} calls itself, directly or not",
                    function.name
                )
            });
        }
        self.functions.insert(function, None);
        self.path.call_depth += 1;
        let mut extent = self.nodes(&function.node, Some(function))?;
        self.path.call_depth -= 1;
        extent.call_depth += 1;
        extent.nodes = extent
            .nodes
            .saturating_add(function.encoded_len() / BYTES_PER_NODE);
        self.functions.insert(function, Some(extent));
        Ok(extent)
    }

    /// Notes the node's operator as missing, if it cannot be lowered.
    fn operator(&mut self, node: &'a NodeProto, within: Option<&FunctionProto>) -> Result<()> {
        let opsets = &self.importer.opsets;
        let reason = match operators::find(node.domain(), &node.op_type) {
            None => Some(String::new()),
            Some(_) if node.domain == PRIVATE && opsets.is_from_newer_tindra() => {
                Some(" as a newer Tindra wrote it".to_owned())
            }
            Some(operator) => {
                let domain = node.domain();
                let Some(opset) = opsets.version(within, domain) else {
                    let node = node.describe();
                    return Err(invalid!("{node}: the model imports no opset of {domain}"));
                };
                operator.objection(node, opset)
            }
        };
        if let Some(reason) = reason {
            *self
                .missing
                .entry((node.domain(), &node.op_type, reason))
                .or_default() += 1;
        }
        Ok(())
    }
}
