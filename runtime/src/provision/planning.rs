//! Tells the partitioner about a host's devices and backends.

use std::sync::Arc;

use tindra_backend::{Backend, Parallel, Serial};
use tindra_ir::{Bindings, Graph, NodeId};
use tindra_partitioner::{self as partitioner, Capabilities, Cost, Memory, Partitioner, Plan};

use crate::devices::{Devices, HostDevice};
use crate::error::guarded;
use crate::sync::lock;
use crate::{Error, LoadOptions, Result};

/// The slots with resident transfers, unless set. The partitioner chooses the same in the other
/// cases.
const RESIDENT_SLOTS: usize = 2;

/// Plans for the devices that can be reached, and the memory that they have left.
pub(super) fn plan(
    devices: &Devices,
    threads: usize,
    graph: Graph,
    options: &LoadOptions,
) -> Result<Plan> {
    let is_known = |name: &str| {
        devices
            .all
            .iter()
            .any(|device| device.backend.name() == name)
    };
    if let Some((name, _)) = options
        .allowed
        .iter()
        .chain(&options.denied)
        .find(|(name, _)| !is_known(name))
    {
        return Err(Error::Settings(format!(
            "operators are listed for backend {name:?}, which no device has"
        )));
    }
    let reserved = lock(&devices.reserved).clone();
    let usable = devices
        .all
        .iter()
        .zip(reserved)
        .filter(|(host, _)| !host.is_lost());
    let described = usable.map(|(host, reserved)| {
        let device = partitioner::DeviceSpec::new(
            host.device.name(),
            &describe_backend(host, threads, options),
        );
        host.free(reserved)
            .into_iter()
            .fold(device, partitioner::DeviceSpec::with_memory)
    });

    let mut partitioner = Partitioner::new(described)
        .with_mode(options.mode.clone())
        .with_sizes(options.sizes.clone())
        .with_replication(options.replication)
        .with_peer_transfers(options.peer)
        .with_measured_footprints(options.measure);
    if let Some(slots) = options.slots.or(options.resident.then_some(RESIDENT_SLOTS)) {
        partitioner = partitioner.with_slots(slots);
    }
    if let Some(most_devices) = options.saturation {
        partitioner = partitioner.with_saturation_up_to(most_devices);
    }
    Ok(match &options.rewrite {
        Some(rewrite) => partitioner.partition_with(graph, |graph| (rewrite.0)(graph)),
        None => partitioner.partition(graph),
    }?)
}

fn describe_backend(
    host: &HostDevice,
    threads: usize,
    options: &LoadOptions,
) -> partitioner::BackendSpec {
    let name = host.backend.name();
    let capabilities = Arc::new(Asker {
        backend: host.backend.clone(),
        threads: Lanes(threads),
        options: options.clone(),
    });
    let mut backend = partitioner::BackendSpec::new(name).with_capabilities(capabilities);
    if let Some(operators) = options.allowed.get(name) {
        backend = backend.with_allowed(operators);
    }
    if let Some(operators) = options.denied.get(name) {
        backend = backend.with_denied(operators);
    }
    if let Some((operations, bytes)) = host.info.speed() {
        backend = backend.with_speed(operations, bytes);
    }
    host.info
        .peer_inputs()
        .into_iter()
        .fold(backend, partitioner::BackendSpec::with_peer_inputs)
}

/// Whether a backend runs a node, given the sizes that would be set if it wants fixed shapes.
pub(crate) fn supports(
    backend: &dyn Backend,
    graph: &Graph,
    node: NodeId,
    sizes: &Bindings,
) -> Result<(), String> {
    guarded(|| Ok(backend.supports(graph, node))).map_err(|error| error.to_string())??;
    if !backend.wants_fixed_shapes() {
        return Ok(());
    }
    let unfixed = |reason: &dyn std::fmt::Display| format!("it needs fixed shapes, but {reason}");
    for &value in graph.operands(node).iter().chain(graph.results(node)) {
        let ty = graph
            .fact(value)
            .ty()
            .tensor()
            .map_err(|error| unfixed(&error))?;
        ty.bytes(sizes).map_err(|error| unfixed(&error))?;
    }
    Ok(())
}

/// Puts the partitioner's questions to a backend.
struct Asker {
    backend: Arc<dyn Backend>,
    threads: Lanes,
    options: LoadOptions,
}

/// Has the host's number of threads, on which scratch memory depends, but runs everything on the
/// caller.
struct Lanes(usize);

impl Parallel for Lanes {
    fn threads(&self) -> usize {
        self.0
    }

    fn for_each(
        &self,
        pieces: usize,
        work: &(dyn Fn(usize, usize) + Sync),
    ) -> tindra_backend::Result<()> {
        Serial.for_each(pieces, work)
    }
}

impl Capabilities for Asker {
    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        supports(&*self.backend, graph, node, &self.options.sizes)
    }

    fn memory(&self, graph: &Graph, sizes: &Bindings) -> Result<Memory, String> {
        let options = self
            .options
            .for_compiling()
            .with_sizes(sizes.clone())
            .with_parallel(&self.threads);
        let memory = guarded(|| match self.backend.wants_fixed_shapes() {
            true => self
                .backend
                .estimate_memory(&graph.with_sizes(sizes)?, &options),
            false => self.backend.estimate_memory(graph, &options),
        });
        memory
            .map(|memory| Memory::new(memory.constants(), memory.arena()))
            .map_err(|error| error.to_string())
    }

    fn cost(&self, graph: &Graph, node: NodeId, estimate: Cost) -> Cost {
        let (operations, bytes) =
            guarded(|| Ok(self.backend.cost_factors(graph, node))).unwrap_or((1.0, 1.0));
        let scaled = |plain: f64, factor: f64| {
            if factor.is_finite() && factor >= 0.0 {
                plain * factor
            } else {
                plain
            }
        };
        Cost::new(
            scaled(estimate.operations(), operations),
            scaled(estimate.bytes(), bytes),
        )
    }
}
