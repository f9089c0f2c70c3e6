use tindra_ir::{Graph, Value};

/// Any error of an [`Engine`] or of [`Samples`](crate::Samples).
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A loaded graph. It takes a value for each input, and gives one for each output, in the order of
/// the signature.
pub type Session<'a> = Box<dyn FnMut(&[Value]) -> Result<Vec<Value>, Failure> + 'a>;

/// A way to run graphs.
pub trait Engine: Send + Sync {
    /// Makes a graph ready to run. It may hold [probes](tindra_ir::Op::Probe).
    fn load(&self, graph: Graph) -> Result<Session<'_>, Failure>;

    /// Simplifies a graph before it is profiled, as [`tindra_ir::rewrite`] does. Weights are found
    /// only where they are constants. The default changes nothing.
    fn rewrite(&self, graph: Graph) -> Graph {
        graph
    }
}
