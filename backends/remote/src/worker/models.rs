//! Measuring and loading a client's model, away from the network thread.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tindra_backend::{Error, Memory, Parallel, PlannedBuffer, Step};
use tindra_ir::{Bindings, ByteSource, Constant, DType, Dim, Graph, Op, Port};
use tindra_pool::LoadingThreads;
use tindra_pool::memory::{Charge, MemoryHistory, has_unplanned_memory};

use super::call::Call;
use super::dispatch::Announcement;
use super::import::{PreparedGraph, computed_nodes, count_nodes, prepare};
use super::loading_memory::CompilingMemory;
use super::program::ServedProgram;
use super::upload::Upload;
use super::values::TensorCharges;
use crate::wire::proto::{self, Failure, failure::Code, reply};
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

/// A graph for whose compilation there is room.
struct Compilable<'a> {
    prepared: PreparedGraph<'a>,
    /// With a size for every symbol.
    sizes: Bindings,
    temporary: Charge,
}

/// Prepares a model, and turns `memory`, the charge for it as it was sent, into one for compiling
/// it. The upload must be dropped before compiling, so that packing can free each weight.
fn make_room<'a>(
    call: &'a Call,
    model: &proto::Model,
    upload: &Upload,
    memory: &mut Charge,
) -> Result<Compilable<'a>, Failure> {
    let device = &call.session.device;
    let mut prepared = prepare(call, model, upload, device.budget.limit(), true)?;
    let graph = &prepared.graph;
    let sizes = complete_sizes(prepared.options.sizes(), graph)?;
    let sized_options = prepared.options.clone().with_sizes(sizes.clone());
    let packed_bytes = match device.backend.estimate_memory(graph, &sized_options) {
        Ok(estimate) => estimate.constants(),
        Err(_) => graph.constant_bytes(),
    };

    // Weights that lie in the protobuf keep all of it until the last is packed.
    let compiling = CompilingMemory::of(graph, packed_bytes);
    let protobuf_bytes = match upload.protobuf_bytes() {
        ..=LARGEST_STRUCTURE => 0,
        long => long,
    };
    let peak_bytes = compiling.weights.saturating_add(protobuf_bytes);
    drop(prepared.folded.take());
    device.resize(memory, peak_bytes.max(memory.bytes()))?;
    let temporary = call.session.charge_bookkeeping(compiling.temporary)?;
    Ok(Compilable {
        prepared,
        sizes,
        temporary,
    })
}

/// As [`make_room`], with the model in temporary files if it does not fit otherwise.
fn make_room_or_spool<'a>(
    call: &'a Call,
    model: &proto::Model,
    mut upload: Upload,
    memory: &mut Charge,
) -> Result<Compilable<'a>, Failure> {
    let shortage = match make_room(call, model, &upload, memory) {
        Err(failure) if failure.code() == Code::OutOfMemory => failure,
        result => return result,
    };
    if upload.spool().is_err() {
        return Err(shortage);
    }
    call.session.device.resize(memory, 0)?;
    make_room(call, model, &upload, memory)
}

/// Compiles a model, loads it onto the session's device, and keeps it under a new handle.
pub fn load(call: Call, load: proto::Load, tensors: Unpacker, charges: TensorCharges) {
    in_turn(call, move |call| {
        let TensorCharges {
            mut memory,
            records: _request_records,
        } = charges;
        let session = &call.session;
        let device = &session.device;
        let model = load.model.unwrap_or_default();
        let Compilable {
            prepared,
            sizes,
            temporary,
        } = make_room_or_spool(call, &model, Upload::new(tensors), &mut memory)?;

        // Compile, and correct the charges to what the program really holds.
        let graph = prepared.graph;
        let node_count = count_nodes(&graph);
        let signature = graph.signature().clone();
        let has_steady_time = has_steady_time(&graph);
        let is_planned = !has_unplanned_memory(&graph);
        let history = MemoryHistory::new(&graph, is_planned, device.budget.limit());
        let program = device.backend.compile(graph, &prepared.options)?;
        drop(temporary);
        drop(prepared.structure);
        let records = session.charge_records(node_count, 0)?;
        let (constant_bytes, arena_bytes) = match program.memory(&sizes) {
            Ok(planned) => (planned.constants(), planned.arena()),
            Err(_) => (memory.bytes(), 0),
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
            history,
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
    let is_plain = |node| !matches!(graph.op(node), Op::RoiPool(_) | Op::Custom(_));
    !has_unplanned_memory(graph) && graph.nodes().all(is_plain)
}

/// Repeated, these bytes make small numbers that differ and are not round, in every type of float.
/// A backend may plan differently for weights that look hand-made.
const FLOAT_STAND_IN: &[u8] = &[
    0x3b, 0x39, 0x38, 0x3a, 0x35, 0x37, 0x36, 0x33, 0x34, 0x31, 0x32,
];

/// A few bytes, repeated in place of a weight that was not sent. A client can claim weights of any
/// size at no cost, so only so many bytes may be read of them all.
struct StandIn {
    pattern: &'static [u8],
    bytes_left: Arc<AtomicUsize>,
}

impl ByteSource for StandIn {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let spend = |left: usize| left.checked_sub(into.len());
        let spent = self.bytes_left.fetch_update(Relaxed, Relaxed, spend);
        if spent.is_err() {
            return Err(io::Error::other(
                "they are too large for the worker to measure",
            ));
        }
        let first = (offset % self.pattern.len() as u64) as usize;
        for (byte, &repeated) in into.iter_mut().zip(self.pattern.iter().cycle().skip(first)) {
            *byte = repeated;
        }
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

        // A model that is only measured may well be too large for this device.
        let largest_constant = device.budget.limit().max(STAND_IN_BYTES);
        let bytes_left = Arc::new(AtomicUsize::new(largest_constant));
        let mut upload = Upload::new(tensors);
        for weight in &model.weights {
            let (dtype, shape, _) = layout(weight)?;
            let source = Arc::new(StandIn {
                pattern: if dtype.is_float() {
                    FLOAT_STAND_IN
                } else {
                    &[0]
                },
                bytes_left: bytes_left.clone(),
            });
            let stand_in = Constant::deferred(dtype, &shape, source, 0)?;
            upload.weights.push(stand_in);
        }
        let prepared = prepare(call, &model, &upload, largest_constant, examine.measure)?;
        let graph = &prepared.graph;

        // Cost factors belong to one node, so only a graph of one node has them.
        let nodes: Vec<_> = computed_nodes(graph)
            .filter(|&node| !matches!(graph.op(node), Op::Dims(_)))
            .take(2)
            .collect();
        let (operations_factor, bytes_factor) = match nodes[..] {
            [only] => device.backend.cost_factors(graph, only),
            _ => (1.0, 1.0),
        };
        let memory = if examine.measure {
            device.backend.estimate_memory(graph, &prepared.options)?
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
