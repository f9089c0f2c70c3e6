use std::{fmt, ops::Deref, sync::Arc};

use crate::Graph;

/// A graph nested in an operator. Like any graph it is closed: what it needs from outside is passed
/// as an argument, and its symbols are its own.
#[derive(Clone)]
pub struct Body {
    graph: Arc<Graph>,
    has_effect: bool,
}

impl Body {
    pub(crate) fn has_effect(&self) -> bool {
        self.has_effect
    }
}

impl From<Graph> for Body {
    fn from(graph: Graph) -> Self {
        Self {
            has_effect: graph.nodes().any(|node| graph.op(node).has_effect()),
            graph: Arc::new(graph),
        }
    }
}

impl Deref for Body {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

/// Bodies are equal only if one is a clone of the other.
impl PartialEq for Body {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.graph, &other.graph)
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} nodes>", self.graph.nodes().len())
    }
}
