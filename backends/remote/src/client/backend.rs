//! A worker's backend. Compiling here only writes the graph as ONNX; the worker does the rest as it
//! loads.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use tindra_backend::{
    Backend, CompileOptions, Error, Memory, PlannedBuffer, Program, Result, Run, Runner, Step,
};
use tindra_ir::{Bindings, Builder, Constant, Graph, NodeId, Op, Tensor, Value};
use tindra_onnx::ExportOptions;

use super::connection::{Connection, RemoteHandle};
use super::link::Link;
use super::probe::Probes;
use crate::wire::proto::{self, reply, request};
use crate::wire::{Packer, size};

pub struct RemoteBackend {
    name: String,
    link: Arc<Link>,
    probes: Probes,
}

impl RemoteBackend {
    pub fn new(link: Arc<Link>) -> Self {
        Self {
            name: format!("remote-{}", link.device.backend),
            link,
            probes: Probes::default(),
        }
    }
}

impl Backend for RemoteBackend {
    fn name(&self) -> &str {
        &self.name
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        self.probes.ask(&self.link, graph, node).map(drop)
    }

    fn compile(&self, graph: Graph, options: &CompileOptions<'_>) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(RemoteProgram {
            model: ExportedModel::export(&graph, options)?,
            sizes: options.sizes().clone(),
            link: self.link.clone(),
            steps: OnceLock::new(),
        }))
    }

    fn estimate_memory(&self, graph: &Graph, options: &CompileOptions<'_>) -> Result<Memory> {
        ExportedModel::export(graph, options)?.measure(&self.link, options.sizes(), false)
    }

    fn cost_factors(&self, graph: &Graph, node: NodeId) -> (f64, f64) {
        self.probes
            .ask(&self.link, graph, node)
            .unwrap_or((1.0, 1.0))
    }

    fn wants_fixed_shapes(&self) -> bool {
        self.link.device.wants_fixed_shapes
    }
}

/// A graph as it travels. Weights that are in a file stay there, and are read again for each load.
pub struct ExportedModel {
    pub onnx: Tensor,
    weights: Vec<Constant>,
    as_written: bool,
    largest_tensor: usize,
}

impl ExportedModel {
    pub fn export(graph: &Graph, options: &CompileOptions<'_>) -> Result<Self> {
        for node in graph.nodes() {
            check_sendable(graph.op(node))
                .map_err(|reason| Error::Unsupported(reason).at(graph.describe(node)))?;
        }
        let padded = if graph.outputs().is_empty() {
            Some(with_an_output(graph)?)
        } else {
            None
        };
        let export = tindra_onnx::export(padded.as_ref().unwrap_or(graph), &ExportOptions::new());
        let export = export.map_err(|error| {
            Error::Unsupported(format!("it cannot be sent to a worker: {error}"))
        })?;
        Ok(Self {
            onnx: Tensor::vector(export.protobuf()),
            weights: export.into_weights(),
            as_written: !options.optimize(),
            largest_tensor: options.largest_tensor(),
        })
    }

    /// The model for a request. Its weights are always described, but sent only `with_weights`.
    fn pack(&self, sizes: &Bindings, with_weights: bool) -> (proto::Model, Packer) {
        let mut packer = Packer::default();
        let onnx = packer.tensor(&self.onnx).data;
        let weight = |weight: &Constant| {
            if with_weights {
                packer.weight(weight)
            } else {
                proto::Tensor::outline(weight.dtype(), weight.shape())
            }
        };
        let model = proto::Model {
            onnx,
            onnx_size: self.onnx.len() as u64,
            weights: self.weights.iter().map(weight).collect(),
            sizes: sizes
                .iter()
                .filter_map(|(symbol, size)| Some((symbol.name()?.to_owned(), size as u64)))
                .collect(),
            as_written: self.as_written,
            largest_tensor: Some(self.largest_tensor as u64),
        };
        (model, packer)
    }

    /// `question` is sent with this model in it.
    pub fn examine(
        &self,
        link: &Link,
        sizes: &Bindings,
        question: proto::Examine,
    ) -> Result<proto::Examined> {
        let (model, packer) = self.pack(sizes, false);
        let request = request::Kind::Examine(proto::Examine {
            model: Some(model),
            ..question
        });
        let connection = link.connection();
        match connection.ask(request, packer)?.kind {
            reply::Kind::Examined(examined) => Ok(examined),
            _ => Err(connection.unexpected()),
        }
    }

    fn measure(&self, link: &Link, sizes: &Bindings, list_buffers: bool) -> Result<Memory> {
        let question = proto::Examine {
            model: None,
            measure: true,
            list_buffers,
        };
        let examined = self.examine(link, sizes, question)?;
        let buffer = |buffer: &proto::Buffer| {
            let steps = size(buffer.first_step)..=size(buffer.last_step);
            PlannedBuffer::new(&buffer.label, size(buffer.start)..size(buffer.end), steps)
        };
        let memory = Memory::new(size(examined.constants), size(examined.arena));
        Ok(memory.with_buffers(examined.buffers.iter().map(buffer).collect()))
    }
}

/// Refuses an operator that is, or has nested in it, code of this process. A user's operator would
/// travel as its name alone, and the worker may have one of its own by that name.
pub fn check_sendable(op: &Op) -> Result<(), String> {
    if matches!(op, Op::Custom(_) | Op::Probe(_)) {
        return Err(format!(
            "the code of {:?} is in this process, and cannot be sent to a worker",
            op.name()
        ));
    }
    for body in op.bodies() {
        for node in body.nodes() {
            check_sendable(body.op(node))?;
        }
    }
    Ok(())
}

/// An ONNX model must have an output, but a partition of nodes that nobody reads has none.
fn with_an_output(graph: &Graph) -> Result<Graph> {
    let mut builder = Builder::new();
    // For each value of the graph, its copy in the builder.
    let mut copies = HashMap::new();
    for (port, &input) in graph.signature().inputs().iter().zip(graph.inputs()) {
        copies.insert(input, builder.input(port.name(), port.ty().clone())?);
    }
    for node in graph.nodes() {
        let operands: Vec<_> = graph
            .operands(node)
            .iter()
            .map(|operand| copies[operand])
            .collect();
        let copy = builder.copy_node(graph, node, &operands)?;
        let copied_results = builder.graph().results(copy);
        for (&result, &copied) in graph.results(node).iter().zip(copied_results) {
            copies.insert(result, copied);
        }
    }
    let nothing = builder.ints(&[])?;
    builder.output("nothing", nothing)?;
    Ok(builder.finish()?)
}

pub struct RemoteProgram {
    model: ExportedModel,
    sizes: Bindings,
    /// Whom to ask about it.
    link: Arc<Link>,
    /// Known once it has been loaded.
    steps: OnceLock<Vec<Step>>,
}

impl RemoteProgram {
    pub fn load(&self, connection: &Arc<Connection>) -> Result<RemoteHandle> {
        let (model, packer) = self.model.pack(&self.sizes, true);
        let request = request::Kind::Load(proto::Load {
            model: Some(model),
            list_steps: self.steps.get().is_none(),
        });
        let answer = connection.ask(request, packer)?;
        let reply::Kind::Loaded(loaded) = answer.kind else {
            return Err(connection.unexpected());
        };
        let step = |step: &proto::Step| {
            let plain = Step::new(&step.operator, &step.label);
            plain.with_fallback(step.is_fallback)
        };
        self.steps
            .get_or_init(|| loaded.steps.iter().map(step).collect());
        Ok(RemoteHandle::new(connection, loaded.program, loaded.bytes))
    }
}

impl Program for RemoteProgram {
    fn runner(self: Arc<Self>) -> Box<dyn Runner> {
        Box::new(RefusingRunner)
    }

    fn memory(&self, sizes: &Bindings) -> Result<Memory> {
        self.model.measure(&self.link, sizes, true)
    }

    fn steps(&self) -> Vec<Step> {
        self.steps.get().cloned().unwrap_or_default()
    }
}

/// Refuses to run. A runner blocks its thread, and a compute thread must not wait for the network.
struct RefusingRunner;

impl Runner for RefusingRunner {
    fn run(&mut self, _: &[Value], _: &mut [Value], _: &Run<'_>) -> Result<()> {
        Err(Error::Unsupported(
            "a program for a worker runs only on a remote device".into(),
        ))
    }
}
