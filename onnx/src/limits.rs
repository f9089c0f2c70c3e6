use crate::error::{Error, Result};

/// How much a model may ask of the importer. The defaults lie far above what real models need.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelLimits {
    nodes: usize,
    nesting: usize,
    call_depth: usize,
    largest_constant: usize,
}

/// The protobuf decoder follows 100 nested messages, and each graph takes three.
pub(crate) const DEEPEST_NESTING: usize = 30;

impl Default for ModelLimits {
    fn default() -> Self {
        let largest_constant = usize::try_from(16u64 << 30).unwrap_or(usize::MAX);
        Self {
            nodes: 1_000_000,
            nesting: DEEPEST_NESTING,
            call_depth: 64,
            largest_constant,
        }
    }
}

impl ModelLimits {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most nodes, in the file and again once functions are expanded and operators lowered. The
    /// default is 1,000,000.
    #[must_use]
    pub fn with_nodes(self, nodes: usize) -> Self {
        Self { nodes, ..self }
    }

    /// How deep the graphs of `If`, `Loop` and `Scan` may nest. The default, 30, is also the most.
    #[must_use]
    pub fn with_nesting(self, nesting: usize) -> Self {
        Self {
            nesting: nesting.min(DEEPEST_NESTING),
            ..self
        }
    }

    /// How deep local functions may call each other. The default is 64. Each level takes some
    /// stack, so a much higher limit lets a model overflow it.
    #[must_use]
    pub fn with_call_depth(self, call_depth: usize) -> Self {
        Self { call_depth, ..self }
    }

    /// The most bytes that one stored tensor may take. The default is 16 GiB.
    #[must_use]
    pub fn with_largest_constant(self, largest_constant: usize) -> Self {
        Self {
            largest_constant,
            ..self
        }
    }

    pub(crate) fn check_nodes(&self, count: usize) -> Result<()> {
        check(
            count,
            self.nodes,
            "the model, with its functions expanded, has more nodes",
            "with_nodes",
        )
    }

    /// A message takes far more memory than its two bytes in a file, so all kinds count.
    pub(crate) fn check_messages(&self, count: usize) -> Result<()> {
        let most = self.nodes.saturating_mul(4).saturating_add(1 << 16);
        check(
            count,
            most,
            "the file has more nodes, attributes and tensors",
            "with_nodes",
        )
    }

    pub(crate) fn check_nesting(&self, depth: usize) -> Result<()> {
        check(
            depth,
            self.nesting,
            "graphs are nested deeper",
            "with_nesting",
        )
    }

    pub(crate) fn check_call_depth(&self, depth: usize) -> Result<()> {
        check(
            depth,
            self.call_depth,
            "functions call each other deeper",
            "with_call_depth",
        )
    }

    pub(crate) fn check_constant(&self, bytes: usize) -> Result<()> {
        check(
            bytes,
            self.largest_constant,
            "the tensor has more bytes",
            "with_largest_constant",
        )
    }
}

fn check(count: usize, limit: usize, what: &str, setting: &str) -> Result<()> {
    if count > limit {
        return Err(Error::TooLarge(format!(
            "{what} than the limit of {limit} (see ModelLimits::{setting})"
        )));
    }
    Ok(())
}
