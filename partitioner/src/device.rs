//! What the partitioner knows of backends and devices.

use std::fmt;
use std::sync::Arc;

use tindra_ir::{Bindings, Graph, NodeId};
use tindra_scheduler::{Offsets, Scheduler};

use crate::Cost;

/// The memory that a compiled graph needs, beside its inputs and outputs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    constants: usize,
    arena: usize,
}

impl Memory {
    /// `constants` bytes held once, and `arena` bytes of intermediates for each running request.
    pub fn new(constants: usize, arena: usize) -> Self {
        Self { constants, arena }
    }

    /// The bytes of weights.
    pub fn constants(&self) -> usize {
        self.constants
    }

    /// The bytes of intermediates and scratch for one request.
    pub fn arena(&self) -> usize {
        self.arena
    }
}

/// The questions that only a backend can answer.
pub trait Capabilities: Send + Sync {
    /// Whether it can run `node`, or else the reason why not. By default it can.
    fn supports(&self, _graph: &Graph, _node: NodeId) -> Result<(), String> {
        Ok(())
    }

    /// The memory that `graph` takes at these sizes, as the backend will really hold it. It is
    /// asked only where memory matters, but then for some tens of candidate graphs. The default is
    /// the constants as they are, and the scheduler's arena.
    fn memory(&self, graph: &Graph, sizes: &Bindings) -> Result<Memory, String> {
        let mut offsets = Offsets::new();
        Scheduler::new()
            .schedule(graph, sizes)
            .and_then(|schedule| schedule.bind(sizes, &mut offsets))
            .map_err(|error| error.to_string())?;
        Ok(Memory::new(graph.constant_bytes(), offsets.arena_bytes()))
    }

    /// Corrects the general `estimate` of a node's cost, for a backend that fuses it or has a
    /// faster algorithm.
    fn cost(&self, _graph: &Graph, _node: NodeId, estimate: Cost) -> Cost {
        estimate
    }
}

struct DefaultCapabilities;

impl Capabilities for DefaultCapabilities {}

/// A kind of device. Backends of the same name are taken to be the same; the first device's
/// description counts.
#[derive(Clone)]
pub struct BackendSpec {
    name: Arc<str>,
    pub(crate) capabilities: Arc<dyn Capabilities>,
    allowed: Option<Arc<[String]>>,
    denied: Arc<[String]>,
    pub(crate) operations_per_second: f64,
    pub(crate) bytes_per_second: f64,
    pub(crate) peer_input_limit: Option<usize>,
}

impl BackendSpec {
    /// A backend that runs every node, at about the rates of one processor core.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            capabilities: Arc::new(DefaultCapabilities),
            allowed: None,
            denied: Arc::default(),
            operations_per_second: 80e9,
            bytes_per_second: 20e9,
            peer_input_limit: None,
        }
    }

    /// Lets the real backend say what it supports and needs.
    #[must_use]
    pub fn with_capabilities(self, capabilities: Arc<dyn Capabilities>) -> Self {
        Self {
            capabilities,
            ..self
        }
    }

    /// Permits only operators of these names, such as `Conv`. Constants need not be listed.
    #[must_use]
    pub fn with_allowed(self, operators: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            allowed: Some(operators.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// Forbids operators of these names.
    #[must_use]
    pub fn with_denied(self, operators: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            denied: operators.into_iter().map(Into::into).collect(),
            ..self
        }
    }

    /// Sets the peak rate and the memory bandwidth of one device. Both must be positive.
    #[must_use]
    pub fn with_speed(self, operations_per_second: f64, bytes_per_second: f64) -> Self {
        Self {
            operations_per_second,
            bytes_per_second,
            ..self
        }
    }

    /// Limits each device's inputs from other partitions, times the slots. The default is 256 with
    /// peer transfers, and otherwise no limit.
    #[must_use]
    pub fn with_peer_inputs(self, limit: usize) -> Self {
        Self {
            peer_input_limit: Some(limit),
            ..self
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it may and can run `node`, or else the reason why not.
    pub(crate) fn accepts(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        let is_in = |names: &[String]| names.iter().any(|name| name == graph.op(node).name());
        if is_in(&self.denied) {
            return Err("it is on the deny list".into());
        }
        if let Some(allowed) = &self.allowed
            && !is_in(allowed)
        {
            return Err("it is not on the allow list".into());
        }
        self.capabilities.supports(graph, node)
    }
}

impl fmt::Debug for BackendSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackendSpec")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

/// A physical device.
#[derive(Clone, Debug)]
pub struct DeviceSpec {
    name: String,
    backend: BackendSpec,
    memory: Option<usize>,
}

impl DeviceSpec {
    /// A device with unlimited memory.
    pub fn new(name: &str, backend: &BackendSpec) -> Self {
        Self {
            name: name.to_owned(),
            backend: backend.clone(),
            memory: None,
        }
    }

    /// Limits the bytes that a plan may put on it.
    #[must_use]
    pub fn with_memory(self, bytes: usize) -> Self {
        Self {
            memory: Some(bytes),
            ..self
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its backend.
    pub fn backend(&self) -> &BackendSpec {
        &self.backend
    }

    /// Its limit in bytes, if it has one.
    pub fn memory(&self) -> Option<usize> {
        self.memory
    }

    pub(crate) fn capacity(&self) -> usize {
        self.memory.unwrap_or(usize::MAX)
    }
}

/// The distinct backends, in device order.
pub(crate) fn backends(devices: &[DeviceSpec]) -> Vec<&BackendSpec> {
    let mut seen = std::collections::HashSet::new();
    devices
        .iter()
        .map(DeviceSpec::backend)
        .filter(|backend| seen.insert(backend.name()))
        .collect()
}

/// A backend's devices, the largest first.
pub(crate) fn devices_of<'a>(devices: &'a [DeviceSpec], backend: &str) -> Vec<&'a DeviceSpec> {
    let mut own: Vec<&DeviceSpec> = devices
        .iter()
        .filter(|device| device.backend.name() == backend)
        .collect();
    own.sort_by_key(|device| std::cmp::Reverse(device.capacity()));
    own
}
