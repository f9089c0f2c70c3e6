//! Importing, measuring and loading a client's model, away from the thread that talks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tindra_backend::{CompileOptions, Error, Parallel, PlannedBuffer, Step};
use tindra_ir::{Bindings, ByteSource, Constant, DType, Dim, Graph, Op, Port, Symbol};
use tindra_onnx::{ImportOptions, ModelFile, ModelLimits};
use tindra_runtime::LoadingThreads;

use super::call::Call;
use super::runs::Loaded;
use super::session::Payment;
use crate::wire::proto::{self, Failure, reply};
use crate::wire::{Manifest, Unpacker, layout, size};

/// A protobuf up to this size counts as structure. A longer one holds weights, which are the
/// device's memory.
const LARGEST_STRUCTURE: usize = 16 << 20;
/// What measuring may read of weights that it was not sent, unless the device has more memory than
/// that.
const STAND_IN_BYTES: usize = 1 << 30;

/// The protobuf and the weights; how many things the request lists; and how many of the bytes are
/// structure.
pub fn manifest(
    model: &mut proto::Model,
    has_weights: bool,
) -> Result<(Manifest, usize, usize), Failure> {
    let length = if model.onnx.is_empty() {
        size(model.onnx_size)
    } else {
        model.onnx.len()
    };
    let mut manifest = Manifest::default();
    let data = std::mem::take(&mut model.onnx);
    manifest.add(&mut proto::Tensor {
        data,
        ..proto::Tensor::outline(DType::U8, &[length])
    })?;
    model
        .weights
        .iter_mut()
        .filter(|_| has_weights)
        .try_for_each(|weight| manifest.add(weight))?;
    Ok((
        manifest,
        model.weights.len() + model.sizes.len(),
        if length <= LARGEST_STRUCTURE {
            length
        } else {
            0
        },
    ))
}

fn in_turn(call: Call, work: impl FnOnce(&Call) -> Result<reply::Kind, Failure> + Send + 'static) {
    tokio::spawn(async move {
        let turn = call.session.shared.loads.clone().acquire_owned().await;
        tokio::task::spawn_blocking(move || {
            let answer = call
                .checkpoint()
                .map_err(Into::into)
                .and_then(|()| work(&call));
            drop(turn);
            call.answer(answer.map(Into::into));
        });
    });
}

/// A load computes as it does on a host, and can also be stopped.
impl Parallel for Call {
    fn threads(&self) -> usize {
        self.session.shared.pool.threads()
    }

    fn for_each(
        &self,
        pieces: usize,
        work: &(dyn Fn(usize, usize) + Sync),
    ) -> tindra_backend::Result<()> {
        LoadingThreads(&self.session.shared.pool).for_each(pieces, work)?;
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

/// The graph as the backend is to have it, if the backend supports all of it.
fn prepare<'a>(
    call: &'a Call,
    model: &proto::Model,
    mut tensors: Unpacker,
    stand_ins: Option<Vec<Constant>>,
    sets_sizes: bool,
) -> Result<(Graph, CompileOptions<'a>), Failure> {
    let (shared, station) = (&call.session.shared, &call.session.station);
    let onnx: Vec<u8> = tensors
        .next()
        .map(tindra_ir::Tensor::into_vec)
        .transpose()?
        .unwrap_or_default();
    // A model that is only measured may well be too large for this device.
    let largest = if stand_ins.is_some() {
        station.ledger.limit.max(STAND_IN_BYTES)
    } else {
        station.ledger.limit
    };
    let weights = stand_ins.unwrap_or_else(|| tensors.map(Constant::from).collect());
    let file = ModelFile::from_bytes(onnx, &ModelLimits::default().with_largest_constant(largest))?;
    let mut graph = { file.with_weights(weights) }.import(&ImportOptions::new())?;

    let mut sizes = Bindings::new();
    let mut named: Vec<_> = model
        .sizes
        .iter()
        .map(|(name, &number)| (Symbol::named(name), size(number)))
        .collect();
    named.sort_unstable();
    named
        .iter()
        .try_for_each(|(symbol, size)| sizes.set(symbol, *size))?;
    if station.backend.wants_fixed_shapes() && sets_sizes {
        graph = graph.with_sizes(&sizes)?;
    }
    if !model.as_written {
        graph = (shared.rewrite)(graph);
    }
    for node in computed(&graph) {
        let refused = |reason| Error::Unsupported(reason).at(graph.describe(node));
        station.backend.supports(&graph, node).map_err(refused)?;
    }
    let largest_tensor = model
        .largest_tensor
        .map_or(largest, |wanted| size(wanted).min(largest));
    let options = CompileOptions::default()
        .with_optimize(!model.as_written)
        .with_largest_tensor(largest_tensor);
    Ok((graph, options.with_sizes(sizes).with_parallel(call)))
}

fn computed(graph: &Graph) -> impl Iterator<Item = tindra_ir::NodeId> {
    graph
        .nodes()
        .filter(|&node| !matches!(graph.op(node), Op::Constant(_)))
}

fn count_nodes(graph: &Graph) -> usize {
    graph
        .nodes()
        .map(|node| {
            1 + graph
                .op(node)
                .bodies()
                .into_iter()
                .map(|body| count_nodes(body))
                .sum::<usize>()
        })
        .sum()
}

/// The sizes that were given, and 1 for the other symbols: enough to learn what the weights take.
fn complete(sizes: &Bindings, graph: &Graph) -> Result<Bindings, Failure> {
    let mut complete = sizes.clone();
    let dims = graph
        .signature()
        .inputs()
        .iter()
        .filter_map(|port| port.ty().shape())
        .flatten();
    for symbol in dims
        .filter_map(Dim::as_symbol)
        .filter(|symbol| sizes.get(symbol).is_none())
    {
        complete.set(symbol, 1)?;
    }
    Ok(complete)
}

pub fn load(
    call: Call,
    load: proto::Load,
    tensors: Unpacker,
    Payment {
        mut memory,
        records,
    }: Payment,
) {
    in_turn(call, move |call| {
        let (session, station) = (&call.session, &call.session.station);
        let (graph, options) = prepare(call, &load.model.unwrap_or_default(), tensors, None, true)?;
        let records = session
            .shared
            .record(count_nodes(&graph), records.bytes())?;
        // Packing frees each weight as it goes, so the larger of the two forms is what must fit.
        let sizes = complete(options.sizes(), &graph)?;
        let estimate = station
            .backend
            .estimate_memory(&graph, &options.clone().with_sizes(sizes.clone()));
        let expected =
            estimate.map_or_else(|_| graph.constant_bytes(), |estimate| estimate.constants());
        let peak = memory.bytes().max(expected);
        station.resize(&mut memory, peak)?;

        let (signature, is_steady) = (graph.signature().clone(), is_steady(&graph));
        let program = station.backend.compile(graph, &options)?;
        let planned = program.memory(&sizes).ok();
        station.resize(
            &mut memory,
            planned.as_ref().map_or(peak, |planned| planned.constants()),
        )?;
        let instance = station.device.load(&program)?;

        let port = |port: &Port| proto::Port {
            name: port.name().to_owned(),
            r#type: port.ty().to_string(),
        };
        let step = |step: Step| proto::Step {
            operator: step.operator().to_owned(),
            label: step.label().to_owned(),
            is_fallback: step.is_fallback(),
        };
        let reply = proto::Loaded {
            program: 0,
            inputs: signature.inputs().iter().map(port).collect(),
            outputs: signature.outputs().iter().map(port).collect(),
            bytes: memory.bytes() as u64,
            steps: if load.list_steps {
                program.steps().into_iter().map(step).collect()
            } else {
                Vec::new()
            },
        };
        let arena = planned.map_or(0, |planned| planned.arena());
        let loaded = Loaded::new(
            instance,
            program,
            signature,
            arena,
            is_steady,
            Payment { memory, records },
        );
        Ok(reply::Kind::Loaded(proto::Loaded {
            program: session.keep_program(Arc::new(loaded)),
            ..reply
        }))
    });
}

/// Whether the inputs' shapes alone decide how long a run takes.
fn is_steady(graph: &Graph) -> bool {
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

/// Zeros in place of weights, up to a budget: claiming to have them costs a client nothing.
struct StandIns(AtomicUsize);

impl ByteSource for StandIns {
    fn read_at(&self, _: u64, into: &mut [u8]) -> io::Result<()> {
        let spent = self
            .0
            .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(into.len()));
        spent
            .map(|_| into.fill(0))
            .map_err(|_| io::Error::other("they are too large for the worker to measure"))
    }
}

pub fn examine(call: Call, examine: proto::Examine, tensors: Unpacker, payment: Payment) {
    in_turn(call, move |call| {
        let (station, model, _payment) = (
            &call.session.station,
            examine.model.unwrap_or_default(),
            payment,
        );
        let zeros = Arc::new(StandIns(station.ledger.limit.max(STAND_IN_BYTES).into()));
        let stand_in = |weight| {
            layout(weight)
                .and_then(|(ty, shape, _)| Constant::deferred(ty, &shape, zeros.clone(), 0))
        };
        let stand_ins = model
            .weights
            .iter()
            .map(stand_in)
            .collect::<Result<_, _>>()?;
        let (graph, options) = prepare(call, &model, tensors, Some(stand_ins), examine.measure)?;

        let nodes: Vec<_> = computed(&graph)
            .filter(|&node| !matches!(graph.op(node), Op::Dims(_)))
            .take(2)
            .collect();
        let factors = if let [only] = nodes[..] {
            station.backend.cost_factors(&graph, only)
        } else {
            (1.0, 1.0)
        };
        let memory = examine
            .measure
            .then(|| station.backend.estimate_memory(&graph, &options));
        let memory = memory.transpose()?.unwrap_or_default();
        let buffer = |buffer: &PlannedBuffer| proto::Buffer {
            label: buffer.label().to_owned(),
            start: buffer.bytes().start as u64,
            end: buffer.bytes().end as u64,
            first_step: *buffer.steps().start() as u64,
            last_step: *buffer.steps().end() as u64,
        };
        Ok(reply::Kind::Examined(proto::Examined {
            constants: memory.constants() as u64,
            arena: memory.arena() as u64,
            buffers: memory
                .buffers()
                .iter()
                .filter(|_| examine.list_buffers)
                .map(buffer)
                .collect(),
            operations_factor: factors.0,
            bytes_factor: factors.1,
        }))
    });
}
