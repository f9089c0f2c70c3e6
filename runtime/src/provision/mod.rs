//! From a graph to a deployment: partition, reserve, compile, load.
//!
//! Each step's product frees itself when dropped, so a failure at any step undoes the ones before
//! it.

mod placement;
mod planning;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

pub(crate) use planning::supports;
use tindra_backend::{CompileOptions, Program};
use tindra_ir::{Graph, Port, Symbol};
use tindra_partitioner::{Partition, Plan, Source};
use tindra_pool::LoadingThreads;
use tindra_pool::memory::{MemoryHistory, has_unplanned_memory};

use crate::batching::{self, BatchingMode};
use crate::context::Ports;
use crate::deployment::{Consumers, Deployment, DeviceResources, ReplicaSet, Stage, StageInput};
use crate::devices::{Devices, HostDevice};
use crate::error::catch_panic;
use crate::metering::{MemoryPlan, known_bytes};
use crate::shared::SharedHost;
use crate::sync::Mutex;
use crate::{Error, LoadOptions, Result};

/// The most slots, and the most replicas of a partition.
const MAX_COPIES: usize = 4096;

/// Partitions a graph over the host's devices, reserves their memory, and compiles and loads each
/// partition.
pub(crate) fn provision(
    host: &SharedHost,
    graph: Graph,
    options: &LoadOptions,
) -> Result<Deployment> {
    let blame = |error| host.devices.blame_lost_device(error);
    let rows_as_written = check_rows(&graph, options);
    let plan = planning::plan(&host.devices, host.pool.threads(), graph, options).map_err(blame)?;
    check_copies(&plan)?;
    // Rewrites remove some of what stands in the proof's way.
    let independent_rows = rows_as_written.or_else(|refusal| match plan.partitions() {
        [whole] if whole.graph().signature() == plan.signature() => {
            check_rows(whole.graph(), options).map_err(|_| refusal)
        }
        _ => Err(refusal),
    });
    let (reservation, placements) = placement::reserve(&host.devices, &plan).map_err(blame)?;

    // Make a stage of each partition.
    let mut deployment = Deployment::without_stages(&plan, options);
    let results = plan.outputs().to_vec();
    let mut programs = Vec::new();
    for (partition, placement) in plan.into_partitions().into_iter().zip(placements) {
        let mut stage = deployment.wire(&partition, &placement, &host.devices)?;
        // A partition's devices all have the same backend, so any of them can compile it.
        let compiler = &host.devices.all[placement.devices[0]];
        let graph = partition.into_graph();
        let program = compile(
            host,
            compiler,
            graph,
            options,
            &mut deployment.fixed_symbols,
        )?;
        for &device in &placement.devices {
            let replicas = load(&host.devices, device, &program, stage.outline.replication())?;
            stage.replica_sets.push(replicas);
        }
        deployment.stages.push(stage);
        programs.push(program);
    }

    // Connect the network's outputs to their sources.
    for (result, source) in results.iter().enumerate() {
        deployment.consumers(source)?.results.push(result);
    }
    // Bound slots are all made now, so that they are spread over the devices. Others are made on
    // demand.
    if deployment.binds_slots() {
        let slots = (0..deployment.max_slots).map(|number| deployment.new_slot(number));
        deployment.idle_slots = Mutex::new(slots.collect());
    }
    deployment.most_runs = batching::most_runs(&deployment, options.batching, host.pool.threads());
    deployment.max_rows =
        independent_rows.and_then(|()| batching::max_rows(&deployment, options.batching));
    deployment.resources = Mutex::new(Some(DeviceResources {
        programs,
        _reservation: reservation,
    }));
    Ok(deployment)
}

/// Whether the options let the rows of this graph count as independent.
fn check_rows(graph: &Graph, options: &LoadOptions) -> Result<()> {
    match options.batching.mode {
        BatchingMode::Off => Err(Error::invalid("batching is off")),
        BatchingMode::Proved => Ok(graph.check_independent_rows()?),
        BatchingMode::Assumed => Ok(()),
    }
}

/// Refuses a plan with too many slots, or too many replicas of a partition.
fn check_copies(plan: &Plan) -> Result<()> {
    let replications = plan
        .partitions()
        .iter()
        .map(|partition| partition.outline().replication());
    for count in replications.chain(plan.slots()) {
        if count > MAX_COPIES {
            return Err(Error::Settings(format!(
                "there can be at most {MAX_COPIES} slots or replicas, not {count}"
            )));
        }
    }
    Ok(())
}

impl Deployment {
    fn without_stages(plan: &Plan, options: &LoadOptions) -> Self {
        Self {
            ports: Arc::new(Ports::new(plan.signature())),
            stages: Vec::new(),
            inputs: vec![Consumers::default(); plan.signature().inputs().len()],
            size_readers: Vec::new(),
            sizes: options.sizes.clone(),
            fixed_symbols: Vec::new(),
            resident: options.resident,
            peer: options.peer,
            max_slots: plan.slots().unwrap_or(usize::MAX),
            most_runs: None,
            max_rows: Err(Error::invalid("it is not loaded yet")),
            idle_slots: Mutex::default(),
            resources: Mutex::new(None),
        }
    }

    /// Connects the next stage to its sources, and describes it. It is not yet loaded anywhere.
    fn wire(
        &mut self,
        partition: &Partition,
        placement: &placement::PartitionPlacement,
        devices: &Devices,
    ) -> Result<Stage> {
        for (input, source) in partition.inputs().iter().enumerate() {
            let reader = StageInput {
                stage: self.stages.len(),
                input,
            };
            match source {
                Source::Size(symbol) => self.size_readers.push((symbol.clone(), reader)),
                source => self.consumers(source)?.readers.push(reader),
            }
        }

        let graph = partition.graph();
        let outline = partition.outline();
        let limits = placement.devices.iter();
        let limit = limits
            .filter_map(|&device| devices.all[device].info.memory())
            .min();
        let memory = outline.footprint().zip(limit).map(|(footprint, limit)| {
            Arc::new(self.plan_memory(graph, footprint.per_slot(), limit))
        });
        Ok(Stage {
            replica_sets: Vec::new(),
            awaited: outline.producers().len(),
            outputs: vec![Consumers::default(); graph.outputs().len()],
            has_effect: graph.nodes().any(|node| graph.op(node).has_effect()),
            memory,
            reserved_bytes: placement.bytes,
            outline: outline.clone(),
            signature: Arc::new(graph.signature().clone()),
            sources: partition.inputs().to_vec(),
            estimated_seconds: partition.estimated_seconds(),
        })
    }

    /// What the runs of a partition may use, on a device that has `device_bytes`.
    fn plan_memory(&self, graph: &Graph, slot_bytes: usize, device_bytes: usize) -> MemoryPlan {
        let signature = graph.signature();
        let has_known_size = |port: &Port| {
            let ty = port.ty().tensor();
            ty.is_ok_and(|ty| ty.bytes(&self.sizes).is_ok())
        };
        let is_planned =
            signature.inputs().iter().all(has_known_size) && !has_unplanned_memory(graph);
        let input_bytes = known_bytes(signature.inputs(), &self.sizes);
        let output_bytes = known_bytes(signature.outputs(), &self.sizes);
        MemoryPlan {
            slot_bytes,
            port_bytes: input_bytes.saturating_add(output_bytes),
            signature: (!is_planned).then(|| Arc::new(signature.clone())),
            history: MemoryHistory::new(graph, is_planned, device_bytes),
        }
    }

    /// The consumers of a network's input or of an earlier stage's output, to add one to them.
    fn consumers(&mut self, source: &Source) -> Result<&mut Consumers> {
        match *source {
            Source::Input(input) => Ok(&mut self.inputs[input]),
            Source::Output { partition, output } => Ok(&mut self.stages[partition].outputs[output]),
            _ => Err(Error::Unsupported(format!(
                "the host cannot take a value from {source:?}"
            ))),
        }
    }
}

/// Compiles a partition once, for all its devices. Symbols that get compiled in are added to
/// `fixed`.
pub(crate) fn compile(
    host: &SharedHost,
    device: &HostDevice,
    mut graph: Graph,
    options: &LoadOptions,
    fixed: &mut Vec<Symbol>,
) -> Result<Arc<dyn Program>> {
    if device.backend.wants_fixed_shapes() {
        let dims = graph
            .signature()
            .inputs()
            .iter()
            .filter_map(|port| port.ty().shape())
            .flatten();
        for dim in dims {
            dim.visit_symbols(&mut |symbol| fixed.push(symbol.clone()));
        }
        fixed.sort_unstable();
        fixed.dedup();
        graph = graph
            .with_sizes(&options.sizes)
            .map_err(|error| device.error(error.into()))?;
    }
    let threads = LoadingThreads(&host.pool);
    let options = options.for_compiling().with_parallel(&threads);
    catch_panic(|| device.backend.compile(graph, &options)).map_err(|cause| device.error(cause))
}

/// Loads `replication` instances of a program on the device at `index`.
fn load(
    devices: &Devices,
    index: usize,
    program: &Arc<dyn Program>,
    replication: usize,
) -> Result<ReplicaSet> {
    let target = &devices.all[index];
    let replica = |_| match catch_panic(|| target.device.load(program)) {
        Ok(instance) => Ok(instance.into()),
        Err(cause) => Err(target.error(cause)),
    };
    Ok(ReplicaSet {
        device: index,
        replicas: (0..replication).map(replica).collect::<Result<_>>()?,
        turn: AtomicUsize::new(0),
        reaches: (0..devices.all.len())
            .map(|peer| devices.are_peers(peer, index))
            .collect(),
    })
}

impl LoadOptions {
    /// Those of the options that concern a backend.
    fn for_compiling<'a>(&self) -> CompileOptions<'a> {
        let options = CompileOptions::default()
            .with_optimize(self.optimize)
            .with_sizes(self.sizes.clone());
        match self.largest_tensor {
            Some(bytes) => options.with_largest_tensor(bytes),
            None => options,
        }
    }
}
