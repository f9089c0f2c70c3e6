use std::sync::Arc;

use tindra_backend::{Backend, CompileOptions, Memory, Program, Result, Run, Runner, Step};
use tindra_ir::{Bindings, Graph, NodeId, Value, ValueId};

use crate::constants::ConstantLoader;
use crate::execute::{execute, has_foreseeable_size, is_intermediate, is_last_read, step};

/// The backend that runs each node as written, on the calling thread.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Interpreter;

impl Interpreter {
    /// The interpreter. It has no settings.
    pub fn new() -> Self {
        Self
    }
}

impl Backend for Interpreter {
    fn name(&self) -> &str {
        "interpreter"
    }

    fn supports(&self, _: &Graph, _: NodeId) -> Result<(), String> {
        Ok(())
    }

    fn compile(&self, graph: Graph, options: &CompileOptions<'_>) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(InterpretedProgram {
            graph: ConstantLoader::default().graph(&graph)?,
            largest_tensor: options.largest_tensor(),
        }))
    }

    fn estimate_memory(&self, graph: &Graph, options: &CompileOptions<'_>) -> Result<Memory> {
        memory(graph, options.sizes())
    }
}

/// A graph whose constants are all in memory.
struct InterpretedProgram {
    graph: Graph,
    largest_tensor: usize,
}

impl Program for InterpretedProgram {
    fn runner(self: Arc<Self>) -> Box<dyn Runner> {
        Box::new(InterpretedRunner(self))
    }

    fn memory(&self, sizes: &Bindings) -> Result<Memory> {
        memory(&self.graph, sizes)
    }

    fn constant_bytes(&self) -> usize {
        self.graph.constant_bytes()
    }

    fn steps(&self) -> Vec<Step> {
        self.graph
            .nodes()
            .filter_map(|node| step(&self.graph, node))
            .collect()
    }
}

struct InterpretedRunner(Arc<InterpretedProgram>);

impl Runner for InterpretedRunner {
    fn run(&mut self, inputs: &[Value], outputs: &mut [Value], run: &Run<'_>) -> Result<()> {
        let InterpretedProgram {
            graph,
            largest_tensor,
        } = &*self.0;
        let wanted = graph.outputs().len();
        ensure!(
            outputs.len() == wanted,
            "the graph has {wanted} outputs, but there is room for {}",
            outputs.len()
        );
        outputs.fill(Value::None);
        execute(graph, inputs, outputs, *largest_tensor, run)
    }
}

/// The most bytes of intermediates alive at once. Those whose size depends on data, and the
/// kernels' working memory, are left to the run's limit.
fn memory(graph: &Graph, sizes: &Bindings) -> Result<Memory> {
    let bytes = |value: ValueId| {
        let ty = graph.fact(value).ty();
        if is_intermediate(graph, value) && has_foreseeable_size(ty) {
            ty.tensor()?.bytes(sizes)
        } else {
            Ok(0)
        }
    };
    let mut held = vec![0; graph.values().len()];
    let mut live = 0usize;
    let mut peak = 0;
    for node in graph.nodes() {
        for &result in graph.results(node) {
            held[result.index()] = bytes(result)?;
            live = live.saturating_add(held[result.index()]);
        }
        peak = peak.max(live);
        for &value in graph.operands(node).iter().chain(graph.results(node)) {
            if is_last_read(graph, node, value) {
                live = live.saturating_sub(std::mem::take(&mut held[value.index()]));
            }
        }
    }
    Ok(Memory::new(graph.constant_bytes(), peak))
}
