//! Tells the partitioner about a host's devices and backends.

use std::sync::Arc;

use tindra_backend::{Backend, Parallel, Serial};
use tindra_ir::{Bindings, Graph, NodeId};
use tindra_partitioner::{self as partitioner, Capabilities, Cost, Memory, Partitioner, Plan};

use crate::devices::{Devices, HostDevice};
use crate::error::catch_panic;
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
    check_backend_names(devices, options)?;
    let described = describe_devices(devices, threads, options);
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
    let plan = match &options.rewrite {
        Some(rewrite) => partitioner.partition_with(graph, |graph| (rewrite.0)(graph))?,
        None => partitioner.partition(graph)?,
    };
    Ok(plan)
}

/// Refuses lists of allowed or denied operators for a backend that no device has.
fn check_backend_names(devices: &Devices, options: &LoadOptions) -> Result<()> {
    for name in options.allowed.keys().chain(options.denied.keys()) {
        let is_known = devices
            .all
            .iter()
            .any(|device| device.backend.name() == name);
        if !is_known {
            return Err(Error::Settings(format!(
                "operators are listed for backend {name:?}, which no device has"
            )));
        }
    }
    Ok(())
}

/// Describes each reachable device, with the memory that is neither reserved nor lent.
fn describe_devices(
    devices: &Devices,
    threads: usize,
    options: &LoadOptions,
) -> Vec<partitioner::DeviceSpec> {
    let mut described = Vec::new();
    for device in &devices.all {
        if device.is_lost() {
            continue;
        }
        let backend = describe_backend(device, threads, options);
        let mut spec = partitioner::DeviceSpec::new(device.device.name(), &backend);
        if let Some(free) = device.free() {
            spec = spec.with_memory(free);
        }
        described.push(spec);
    }
    described
}

/// Describes a device's backend: what it supports, what it may be given, and how fast it is.
fn describe_backend(
    device: &HostDevice,
    threads: usize,
    options: &LoadOptions,
) -> partitioner::BackendSpec {
    let name = device.backend.name();
    let capabilities = Arc::new(BackendCapabilities {
        backend: device.backend.clone(),
        threads: SerialWithLanes(threads),
        options: options.clone(),
    });
    let mut backend = partitioner::BackendSpec::new(name).with_capabilities(capabilities);
    if let Some(operators) = options.allowed.get(name) {
        backend = backend.with_allowed(operators);
    }
    if let Some(operators) = options.denied.get(name) {
        backend = backend.with_denied(operators);
    }
    if let Some((operations, bytes)) = device.info.speed() {
        backend = backend.with_speed(operations, bytes);
    }
    if let Some(limit) = device.info.peer_inputs() {
        backend = backend.with_peer_inputs(limit);
    }
    backend
}

/// Whether a backend runs a node, given the sizes that would be set if it wants fixed shapes.
pub(crate) fn supports(
    backend: &dyn Backend,
    graph: &Graph,
    node: NodeId,
    sizes: &Bindings,
) -> Result<(), String> {
    catch_panic(|| Ok(backend.supports(graph, node)))
        .unwrap_or_else(|panicked| Err(panicked.to_string()))?;
    if !backend.wants_fixed_shapes() {
        return Ok(());
    }
    // A value's shape is fixed if its size in bytes follows from `sizes`.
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
struct BackendCapabilities {
    backend: Arc<dyn Backend>,
    threads: SerialWithLanes,
    options: LoadOptions,
}

/// Has the host's number of threads, on which scratch memory depends, but runs everything on the
/// caller.
struct SerialWithLanes(usize);

impl Parallel for SerialWithLanes {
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

impl Capabilities for BackendCapabilities {
    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        supports(&*self.backend, graph, node, &self.options.sizes)
    }

    fn memory(&self, graph: &Graph, sizes: &Bindings) -> Result<Memory, String> {
        let options = self
            .options
            .for_compiling()
            .with_sizes(sizes.clone())
            .with_parallel(&self.threads);
        let memory = catch_panic(|| {
            if self.backend.wants_fixed_shapes() {
                self.backend
                    .estimate_memory(&graph.with_sizes(sizes)?, &options)
            } else {
                self.backend.estimate_memory(graph, &options)
            }
        });
        memory
            .map(|memory| Memory::new(memory.constants(), memory.arena()))
            .map_err(|error| error.to_string())
    }

    fn cost(&self, graph: &Graph, node: NodeId, estimate: Cost) -> Cost {
        // A backend that panics, or gives a meaningless factor, leaves the estimate as it is.
        let (operations_factor, bytes_factor) =
            catch_panic(|| Ok(self.backend.cost_factors(graph, node))).unwrap_or((1.0, 1.0));
        let scaled = |plain: f64, factor: f64| {
            if factor.is_finite() && factor >= 0.0 {
                plain * factor
            } else {
                plain
            }
        };
        Cost::new(
            scaled(estimate.operations(), operations_factor),
            scaled(estimate.bytes(), bytes_factor),
        )
    }
}
