use std::sync::Arc;

use tindra_ir::{Bindings, Graph, NodeId, Value};

use crate::{CompileOptions, Memory, Result, Run, Step};

/// Compiles graphs for one kind of device.
pub trait Backend: Send + Sync {
    /// A short name, such as `cpu`, by which users choose it.
    fn name(&self) -> &str;

    /// Whether it can run `node`, or else the reason why not.
    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String>;

    /// Compiles a graph whose nodes it supports. The program must hold every weight that it needs:
    /// their file may change afterwards. Fails if a weight cannot be read or held, or a node is not
    /// supported.
    fn compile(&self, graph: Graph, options: &CompileOptions<'_>) -> Result<Arc<dyn Program>>;

    /// The memory that the compiled graph would need at these sizes, or more. It should not keep
    /// any weights.
    ///
    /// The default compiles the graph and asks the program.
    fn estimate_memory(&self, graph: &Graph, options: &CompileOptions<'_>) -> Result<Memory> {
        self.compile(graph.clone(), options)?
            .memory(options.sizes())
    }

    /// How much of a node's plain cost this backend really pays, as factors on its arithmetic and
    /// on the bytes that it moves. A node that is fused away costs neither. It guides the balancing
    /// of a graph over devices.
    fn cost_factors(&self, _graph: &Graph, _node: NodeId) -> (f64, f64) {
        (1.0, 1.0)
    }

    /// Whether it compiles only graphs without symbols. It is then handed graphs with their symbols
    /// set.
    fn wants_fixed_shapes(&self) -> bool {
        false
    }
}

/// A compiled graph with its weights, shared by all requests and replicas.
pub trait Program: std::any::Any + Send + Sync {
    /// Makes the state for running one request at a time. This is cheap: memory is taken by the
    /// first run.
    fn runner(self: Arc<Self>) -> Box<dyn Runner>;

    /// The memory that the program holds, and that a request of these sizes needs. The error names
    /// a symbol whose size would have to be known.
    fn memory(&self, sizes: &Bindings) -> Result<Memory>;

    /// The bytes of weights that it holds: [`Memory::constants`], whatever the sizes.
    ///
    /// The default asks [`Self::memory`] without any sizes, and gives 0 if that fails. So a program
    /// that takes graphs with symbols should override it.
    fn constant_bytes(&self) -> usize {
        self.memory(&Bindings::new())
            .map_or(0, |memory| memory.constants())
    }

    /// What a run does, in order.
    fn steps(&self) -> Vec<Step> {
        Vec::new()
    }
}

/// Runs a program, and keeps its working memory from one request to the next. Dropping it frees
/// that memory.
pub trait Runner: Send {
    /// Computes the graph's outputs from its inputs, both in the order of its signature.
    ///
    /// `outputs` arrives holding [`Value::None`] or the results of an earlier run, whose memory may
    /// be reused. After an error its contents are unspecified, and the runner can run again.
    fn run(&mut self, inputs: &[Value], outputs: &mut [Value], run: &Run<'_>) -> Result<()>;
}
