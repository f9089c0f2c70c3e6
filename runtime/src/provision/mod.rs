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
use tindra_ir::{Graph, Symbol};
use tindra_partitioner::{Partition, Source};
use tindra_pool::LoadingThreads;

use crate::context::Ports;
use crate::deployment::{Deployment, Holdings, Outlet, Reader, Site, Stage};
use crate::devices::{Devices, HostDevice};
use crate::error::guarded;
use crate::shared::Shared;
use crate::sync::Mutex;
use crate::{Error, LoadOptions, Result};

/// The most slots, and the most replicas of a partition.
const MOST_COPIES: usize = 4096;

pub(crate) fn provision(host: &Shared, graph: Graph, options: &LoadOptions) -> Result<Deployment> {
    let blame = |error| host.devices.blame_the_lost(error);
    let plan = planning::plan(&host.devices, host.pool.threads(), graph, options).map_err(blame)?;
    let replications = plan
        .partitions()
        .iter()
        .map(|partition| partition.outline().replication());
    if let Some(count) = replications
        .chain(plan.slots())
        .find(|&count| count > MOST_COPIES)
    {
        return Err(Error::Settings(format!(
            "there can be at most {MOST_COPIES} slots or replicas, not {count}"
        )));
    }
    let (reservation, placements) = placement::reserve(&host.devices, &plan).map_err(blame)?;

    let mut deployment = Deployment {
        ports: Arc::new(Ports::new(plan.signature())),
        stages: Vec::new(),
        inputs: vec![Outlet::default(); plan.signature().inputs().len()],
        size_readers: Vec::new(),
        sizes: options.sizes.clone(),
        fixed_symbols: Vec::new(),
        resident: options.resident,
        peer: options.peer,
        max_slots: plan.slots().unwrap_or(usize::MAX),
        idle_slots: Mutex::default(),
        holdings: Mutex::new(None),
    };
    let (results, mut programs) = (plan.outputs().to_vec(), Vec::new());
    for (partition, placement) in plan.into_partitions().into_iter().zip(placements) {
        let mut stage = deployment.wire(&partition, &placement, &host.devices)?;
        let compiler = &host.devices.all[placement.devices[0]];
        let program = compile(
            host,
            compiler,
            partition.into_graph(),
            options,
            &mut deployment.fixed_symbols,
        )?;
        let load = |&device| load(&host.devices, device, &program, stage.outline.replication());
        stage.sites = placement.devices.iter().map(load).collect::<Result<_>>()?;
        deployment.stages.push(stage);
        programs.push(program);
    }
    for (result, source) in results.iter().enumerate() {
        deployment.outlet(source)?.results.push(result);
    }
    if deployment.binds_slots() {
        deployment.idle_slots = Mutex::new(
            (0..deployment.max_slots)
                .map(|slot| deployment.new_slot(slot))
                .collect(),
        );
    }
    deployment.holdings = Mutex::new(Some(Holdings {
        programs,
        _reservation: reservation,
    }));
    Ok(deployment)
}

impl Deployment {
    /// Connects the next stage to its sources, and describes it. It is not yet loaded anywhere.
    fn wire(
        &mut self,
        partition: &Partition,
        placement: &placement::Placement,
        devices: &Devices,
    ) -> Result<Stage> {
        for (input, source) in partition.inputs().iter().enumerate() {
            let reader = Reader {
                stage: self.stages.len(),
                input,
            };
            match source {
                Source::Size(symbol) => self.size_readers.push((symbol.clone(), reader)),
                source => self.outlet(source)?.readers.push(reader),
            }
        }
        let (graph, outline) = (partition.graph(), partition.outline());
        let is_limited = placement
            .devices
            .iter()
            .any(|&device| devices.all[device].info.memory().is_some());
        Ok(Stage {
            sites: Vec::new(),
            awaited: outline.producers().len(),
            outputs: vec![Outlet::default(); graph.outputs().len()],
            has_effect: graph.nodes().any(|node| graph.op(node).has_effect()),
            slot_bytes: outline
                .footprint()
                .filter(|_| is_limited)
                .map(|footprint| footprint.per_slot()),
            reserved_bytes: placement.bytes,
            outline: outline.clone(),
            signature: Arc::new(graph.signature().clone()),
            sources: partition.inputs().to_vec(),
            estimated_seconds: partition.estimated_seconds(),
        })
    }

    fn outlet(&mut self, source: &Source) -> Result<&mut Outlet> {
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
    host: &Shared,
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
        dims.for_each(|dim| dim.visit_symbols(&mut |symbol| fixed.push(symbol.clone())));
        fixed.sort_unstable();
        fixed.dedup();
        graph = graph
            .with_sizes(&options.sizes)
            .map_err(|error| device.error(error.into()))?;
    }
    let threads = LoadingThreads(&host.pool);
    let options = options.for_compiling().with_parallel(&threads);
    guarded(|| device.backend.compile(graph, &options)).map_err(|cause| device.error(cause))
}

fn load(
    devices: &Devices,
    index: usize,
    program: &Arc<dyn Program>,
    replication: usize,
) -> Result<Site> {
    let host = &devices.all[index];
    let replica = |_| guarded(|| host.device.load(program)).map_err(|cause| host.error(cause));
    Ok(Site {
        device: index,
        replicas: (0..replication).map(replica).collect::<Result<_>>()?,
        turn: AtomicUsize::new(0),
        reaches: (0..devices.all.len())
            .map(|peer| devices.are_peers(peer, index))
            .collect(),
    })
}

impl LoadOptions {
    fn for_compiling<'a>(&self) -> CompileOptions<'a> {
        let options = CompileOptions::default()
            .with_optimize(self.optimize)
            .with_sizes(self.sizes.clone());
        self.largest_tensor
            .into_iter()
            .fold(options, CompileOptions::with_largest_tensor)
    }
}
