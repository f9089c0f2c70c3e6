//! Importing, measuring and loading a client's model, away from the network thread.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tindra_backend::{CompileOptions, Error, Memory, Parallel, PlannedBuffer, Step};
use tindra_ir::{Bindings, ByteSource, Constant, DType, Dim, Graph, Op, Port, Symbol};
use tindra_onnx::{ImportOptions, ModelFile, ModelLimits};
use tindra_pool::LoadingThreads;

use super::call::Call;
use super::dispatch::Announcement;
use super::program::ServedProgram;
use super::values::TensorCharges;
use crate::wire::proto::{self, Failure, reply};
use crate::wire::{Manifest, Unpacker, layout, size};

/// A protobuf up to this size counts as structure. A longer one holds weights, which are the
/// device's memory.
const LARGEST_STRUCTURE: usize = 16 << 20;
/// Measuring a model may read this many bytes of weights that were not sent, or as many as the
/// device has memory if that is more.
const STAND_IN_BYTES: usize = 1 << 30;

/// What a model announces if only its protobuf is sent. That travels as a tensor of bytes.
pub fn announce(model: &mut proto::Model) -> Result<Announcement, Failure> {
    // A short protobuf is inside the message, and a long one follows in chunks.
    let length = if model.onnx.is_empty() {
        size(model.onnx_size)
    } else {
        model.onnx.len()
    };
    let mut protobuf = proto::Tensor::outline(DType::U8, &[length]);
    protobuf.data = std::mem::take(&mut model.onnx);
    let mut manifest = Manifest::default();
    manifest.add(&mut protobuf)?;
    let is_structure = length <= LARGEST_STRUCTURE;
    Ok(Announcement {
        manifest,
        entries: model.weights.len() + model.sizes.len(),
        structure_bytes: if is_structure { length } else { 0 },
    })
}

/// What a model announces if its weights follow its protobuf.
pub fn announce_with_weights(model: &mut proto::Model) -> Result<Announcement, Failure> {
    let mut announcement = announce(model)?;
    for weight in &mut model.weights {
        announcement.manifest.add(weight)?;
    }
    Ok(announcement)
}

/// Answers `call` with the result of `work`, which runs on a thread of its own once fewer than the
/// most loads are under way.
fn in_turn(call: Call, work: impl FnOnce(&Call) -> Result<reply::Kind, Failure> + Send + 'static) {
    tokio::spawn(async move {
        let permits = call.session.worker.load_permits.clone();
        let permit = permits.acquire_owned().await;
        tokio::task::spawn_blocking(move || {
            // The request may have been cancelled while it waited.
            let checked = call.checkpoint().map_err(Failure::from);
            let answer = checked.and_then(|()| work(&call));
            drop(permit);
            call.answer(answer.map(Into::into));
        });
    });
}

/// A load computes as it does on a host, and can also be stopped.
impl Parallel for Call {
    fn threads(&self) -> usize {
        self.session.worker.pool.threads()
    }

    fn for_each(
        &self,
        pieces: usize,
        work: &(dyn Fn(usize, usize) + Sync),
    ) -> tindra_backend::Result<()> {
        LoadingThreads(&self.session.worker.pool).for_each(pieces, work)?;
        self.checkpoint()
    }

    fn checkpoint(&self) -> tindra_backend::Result<()> {
        if self.stop.is_set() {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }
}

/// Imports and rewrites a model, and checks that the backend supports all of it.
///
/// `tensors` are the protobuf and then the weights, unless `stand_ins` take their place.
/// `fixes_sizes` says whether a backend that wants fixed shapes gets them.
fn prepare<'a>(
    call: &'a Call,
    model: &proto::Model,
    mut tensors: Unpacker,
    stand_ins: Option<Vec<Constant>>,
    fixes_sizes: bool,
) -> Result<(Graph, CompileOptions<'a>), Failure> {
    let device = &call.session.device;

    // Import.
    let onnx: Vec<u8> = match tensors.next() {
        Some(protobuf) => protobuf.into_vec()?,
        None => Vec::new(),
    };
    let (weights, largest_constant) = match stand_ins {
        // A model that is only measured may well be too large for this device.
        Some(stand_ins) => (stand_ins, device.budget.limit.max(STAND_IN_BYTES)),
        None => (tensors.map(Constant::from).collect(), device.budget.limit),
    };
    let limits = ModelLimits::default().with_largest_constant(largest_constant);
    let file = ModelFile::from_bytes(onnx, &limits)?.with_weights(weights);
    let mut graph = file.import(&ImportOptions::new())?;
    // The graph must be the weights' only owner, so that packing can free them.
    drop(file);

    // Rewrite.
    let sizes = given_sizes(model)?;
    if device.backend.wants_fixed_shapes() && fixes_sizes {
        graph = graph.with_sizes(&sizes)?;
    }
    if !model.as_written {
        graph = (call.session.worker.rewrite)(graph);
    }

    for node in computed_nodes(&graph) {
        let refused = |reason| Error::Unsupported(reason).at(graph.describe(node));
        device.backend.supports(&graph, node).map_err(refused)?;
    }
    let wanted_largest = model.largest_tensor.map_or(usize::MAX, size);
    let options = CompileOptions::default()
        .with_optimize(!model.as_written)
        .with_largest_tensor(wanted_largest.min(largest_constant))
        .with_sizes(sizes)
        .with_parallel(call);
    Ok((graph, options))
}

fn given_sizes(model: &proto::Model) -> Result<Bindings, Failure> {
    let mut named: Vec<_> = model
        .sizes
        .iter()
        .map(|(name, &number)| (Symbol::named(name), size(number)))
        .collect();
    // They arrive in a hash map, whose order must not decide which error is reported.
    named.sort_unstable();
    let mut sizes = Bindings::new();
    for (symbol, size) in &named {
        sizes.set(symbol, *size)?;
    }
    Ok(sizes)
}

fn computed_nodes(graph: &Graph) -> impl Iterator<Item = tindra_ir::NodeId> {
    graph
        .nodes()
        .filter(|&node| !matches!(graph.op(node), Op::Constant(_)))
}

/// With those of nested graphs.
fn count_nodes(graph: &Graph) -> usize {
    let mut count = 0;
    for node in graph.nodes() {
        count += 1;
        for body in graph.op(node).bodies() {
            count += count_nodes(body);
        }
    }
    count
}

/// The sizes that were given, and 1 for the other symbols: enough to learn what the weights take.
fn complete_sizes(sizes: &Bindings, graph: &Graph) -> Result<Bindings, Failure> {
    let mut complete = sizes.clone();
    for port in graph.signature().inputs() {
        let dims = port.ty().shape().unwrap_or_default();
        for symbol in dims.iter().filter_map(Dim::as_symbol) {
            if sizes.get(symbol).is_none() {
                complete.set(symbol, 1)?;
            }
        }
    }
    Ok(complete)
}

/// Compiles a model, loads it onto the session's device, and keeps it under a new handle.
pub fn load(call: Call, load: proto::Load, tensors: Unpacker, charges: TensorCharges) {
    let TensorCharges {
        mut memory,
        records,
    } = charges;
    in_turn(call, move |call| {
        let session = &call.session;
        let device = &session.device;
        let (graph, options) = prepare(call, &load.model.unwrap_or_default(), tensors, None, true)?;

        // Charge for compiling. Packing frees each weight as it goes, so what must fit is the
        // larger of the weights as sent and as packed.
        let node_count = count_nodes(&graph);
        let records = session.worker.charge_records(node_count, records.bytes())?;
        let sizes = complete_sizes(options.sizes(), &graph)?;
        let sized_options = options.clone().with_sizes(sizes.clone());
        let packed_bytes = match device.backend.estimate_memory(&graph, &sized_options) {
            Ok(estimate) => estimate.constants(),
            Err(_) => graph.constant_bytes(),
        };
        let peak_bytes = memory.bytes().max(packed_bytes);
        device.resize(&mut memory, peak_bytes)?;

        // Compile, and correct the charge to what the program really holds.
        let signature = graph.signature().clone();
        let has_steady_time = has_steady_time(&graph);
        let program = device.backend.compile(graph, &options)?;
        let (constant_bytes, arena_bytes) = match program.memory(&sizes) {
            Ok(planned) => (planned.constants(), planned.arena()),
            Err(_) => (peak_bytes, 0),
        };
        device.resize(&mut memory, constant_bytes)?;
        let instance = device.inner.load(&program)?;

        // Describe it, and keep it.
        let inputs = signature.inputs().iter().map(describe_port).collect();
        let outputs = signature.outputs().iter().map(describe_port).collect();
        let steps = if load.list_steps {
            program.steps().iter().map(describe_step).collect()
        } else {
            Vec::new()
        };
        let bytes = memory.bytes() as u64;
        let charges = TensorCharges { memory, records };
        let served = ServedProgram::new(
            instance,
            program,
            signature,
            arena_bytes,
            has_steady_time,
            charges,
        );
        Ok(reply::Kind::Loaded(proto::Loaded {
            program: session.keep_program(Arc::new(served)),
            inputs,
            outputs,
            bytes,
            steps,
        }))
    });
}

fn describe_port(port: &Port) -> proto::Port {
    proto::Port {
        name: port.name().to_owned(),
        r#type: port.ty().to_string(),
    }
}

fn describe_step(step: &Step) -> proto::Step {
    proto::Step {
        operator: step.operator().to_owned(),
        label: step.label().to_owned(),
        is_fallback: step.is_fallback(),
    }
}

fn describe_buffer(buffer: &PlannedBuffer) -> proto::Buffer {
    proto::Buffer {
        label: buffer.label().to_owned(),
        start: buffer.bytes().start as u64,
        end: buffer.bytes().end as u64,
        first_step: *buffer.steps().start() as u64,
        last_step: *buffer.steps().end() as u64,
    }
}

/// Whether the inputs' shapes alone decide how long a run takes.
fn has_steady_time(graph: &Graph) -> bool {
    let is_sized = |value| {
        graph
            .fact(value)
            .shape()
            .is_some_and(|dims| dims.iter().all(Dim::follows_from_inputs))
    };
    let is_plain =
        |op: &Op| op.bodies().is_empty() && !matches!(op, Op::RoiPool(_) | Op::Custom(_));
    graph.values().all(is_sized) && graph.nodes().all(|node| is_plain(graph.op(node)))
}

/// Zeros in place of the weights that were not sent. A client can claim weights of any size at no
/// cost, so only so many bytes may be read.
struct StandIns {
    bytes_left: AtomicUsize,
}

impl ByteSource for StandIns {
    fn read_at(&self, _: u64, into: &mut [u8]) -> io::Result<()> {
        let spend = |left: usize| left.checked_sub(into.len());
        let spent = self.bytes_left.fetch_update(Relaxed, Relaxed, spend);
        if spent.is_err() {
            return Err(io::Error::other(
                "they are too large for the worker to measure",
            ));
        }
        into.fill(0);
        Ok(())
    }
}

/// Says whether the backend supports a model, and what it would cost, without its weights.
pub fn examine(call: Call, examine: proto::Examine, tensors: Unpacker, charges: TensorCharges) {
    in_turn(call, move |call| {
        // The request stays charged until this work is done.
        let _charges = charges;
        let device = &call.session.device;
        let model = examine.model.unwrap_or_default();

        let zeros = Arc::new(StandIns {
            bytes_left: device.budget.limit.max(STAND_IN_BYTES).into(),
        });
        let mut stand_ins = Vec::new();
        for weight in &model.weights {
            let (dtype, shape, _) = layout(weight)?;
            stand_ins.push(Constant::deferred(dtype, &shape, zeros.clone(), 0)?);
        }
        let (graph, options) = prepare(call, &model, tensors, Some(stand_ins), examine.measure)?;

        // Cost factors belong to one node, so only a graph of one node has them.
        let nodes: Vec<_> = computed_nodes(&graph)
            .filter(|&node| !matches!(graph.op(node), Op::Dims(_)))
            .take(2)
            .collect();
        let (operations_factor, bytes_factor) = match nodes[..] {
            [only] => device.backend.cost_factors(&graph, only),
            _ => (1.0, 1.0),
        };
        let memory = if examine.measure {
            device.backend.estimate_memory(&graph, &options)?
        } else {
            Memory::default()
        };
        let buffers = if examine.list_buffers {
            memory.buffers().iter().map(describe_buffer).collect()
        } else {
            Vec::new()
        };
        Ok(reply::Kind::Examined(proto::Examined {
            constants: memory.constants() as u64,
            arena: memory.arena() as u64,
            buffers,
            operations_factor,
            bytes_factor,
        }))
    });
}
