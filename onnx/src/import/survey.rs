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
struct Extent {
    nodes: usize,
    nesting: usize,
    call_depth: usize,
}

struct Survey<'a> {
    importer: &'a Importer<'a>,
    /// `None` while a function's own nodes are being visited.
    functions: HashMap<*const FunctionProto, Option<Extent>>,
    /// The number of uses of each domain, operator and reason.
    missing: BTreeMap<(&'a str, &'a str, String), usize>,
    path: Extent,
}

pub fn survey<'a>(importer: &'a Importer<'a>) -> Result<()> {
    let mut survey = Survey {
        importer,
        functions: HashMap::new(),
        missing: BTreeMap::new(),
        path: Extent::default(),
    };
    survey.nodes(&importer.file.graph().node, None)?;
    let describe = |((domain, name, reason), count): ((&str, &str, String), usize)| {
        let nodes = if count == 1 {
            "1 node".to_owned()
        } else {
            format!("{count} nodes")
        };
        let description = format!(
            "{}.{}{reason} ({nodes})",
            domain.escape_debug(),
            name.escape_debug()
        );
        Missing {
            operator: Some((domain.to_owned(), name.to_owned())),
            description,
        }
    };
    if survey.missing.is_empty() {
        Ok(())
    } else {
        Err(Error::Unsupported(
            survey.missing.into_iter().map(describe).collect(),
        ))
    }
}

impl<'a> Survey<'a> {
    fn check(&self, extent: Extent) -> Result<()> {
        let limits = &self.importer.file.storage.limits;
        limits.check_nodes(extent.nodes)?;
        limits.check_nesting(self.path.nesting + extent.nesting)?;
        limits.check_call_depth(self.path.call_depth + extent.call_depth)
    }

    fn nodes(
        &mut self,
        nodes: &'a [NodeProto],
        within: Option<&'a FunctionProto>,
    ) -> Result<Extent> {
        let mut extent = Extent {
            nodes: nodes.len(),
            ..Extent::default()
        };
        self.check(extent)?;
        for node in nodes {
            let mut inner = Vec::new();
            for graph in node.graphs() {
                self.path.nesting += 1;
                let nested = self.nodes(&graph.node, within)?;
                self.path.nesting -= 1;
                inner.push(Extent {
                    nesting: nested.nesting + 1,
                    ..nested
                });
            }
            match self.importer.functions.called_by(node) {
                _ if self.importer.custom(node).is_some() => {}
                Some(function) => inner.push(self.function(function)?),
                None => self.operator(node, within)?,
            }
            for inner in inner {
                extent.nodes = extent.nodes.saturating_add(inner.nodes);
                extent.nesting = extent.nesting.max(inner.nesting);
                extent.call_depth = extent.call_depth.max(inner.call_depth);
            }
            self.check(extent)?;
        }
        Ok(extent)
    }

    fn function(&mut self, function: &'a FunctionProto) -> Result<Extent> {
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

    fn operator(&mut self, node: &'a NodeProto, within: Option<&FunctionProto>) -> Result<()> {
        let opsets = &self.importer.opsets;
        let reason = match operators::find(node.domain(), &node.op_type) {
            None => Some(String::new()),
            Some(_) if node.domain == PRIVATE && opsets.is_from_newer_tindra() => {
                Some(" as a newer Tindra wrote it".to_owned())
            }
            Some(operator) => {
                let undeclared = || {
                    invalid!(
                        "{}: the model imports no opset of {}",
                        node.describe(),
                        node.domain()
                    )
                };
                operator.objection(
                    node,
                    opsets
                        .version(within, node.domain())
                        .ok_or_else(undeclared)?,
                )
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
