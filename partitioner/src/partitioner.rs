//! The settings, and the steps that every mode shares: cut, measure, validate, saturate.

use std::collections::{BTreeSet, HashMap};

use tindra_ir::{Bindings, Dim, Graph, Symbol};

use crate::cost::Costs;
use crate::cut::{Cut, input_dims};
use crate::device::{backends, devices_of};
use crate::modes::{self, Draft};
use crate::{
    BackendSpec, Config, DeviceSpec, Error, Footprint, Outline, Partition, Plan, Result, Source,
    validate,
};

/// The slots where memory is limited or with peer transfers, unless set.
const DEFAULT_SLOTS: usize = 2;

/// How to choose the cut.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Mode {
    /// Cuts only where a backend or its memory demands it, and then where few bytes cross.
    #[default]
    Automatic,
    /// Evens out the estimated time over all devices, even for a graph that fits one.
    Balanced,
    /// Cuts where the user says.
    Configured(Config),
}

/// Rewrites a graph, keeping its inputs and outputs.
pub(crate) type Rewrite<'a> = &'a mut dyn FnMut(Graph) -> tindra_ir::Result<Graph>;

/// Cuts graphs for a list of devices.
#[derive(Clone, Debug)]
pub struct Partitioner {
    pub(crate) devices: Vec<DeviceSpec>,
    mode: Mode,
    pub(crate) sizes: Bindings,
    slots: Option<usize>,
    pub(crate) replication: usize,
    /// The most devices to copy the plan across, if it is to be copied.
    saturation: Option<usize>,
    peer_transfers: bool,
    always_measures: bool,
    /// The symbols in the inputs of the graph that is being cut. Any other symbol in a partition's
    /// inputs stands for a size that depends on data.
    pub(crate) input_symbols: BTreeSet<Symbol>,
}

impl Partitioner {
    /// Automatic mode. Earlier devices' backends are preferred.
    pub fn new(devices: impl IntoIterator<Item = DeviceSpec>) -> Self {
        Self {
            devices: devices.into_iter().collect(),
            mode: Mode::Automatic,
            sizes: Bindings::new(),
            slots: None,
            replication: 1,
            saturation: None,
            peer_transfers: false,
            always_measures: false,
            input_symbols: BTreeSet::new(),
        }
    }

    /// Sets how the cut is chosen.
    #[must_use]
    pub fn with_mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Sets the largest size of each symbol. Where memory is limited, every symbol of the inputs
    /// needs one.
    #[must_use]
    pub fn with_sizes(self, sizes: Bindings) -> Self {
        Self { sizes, ..self }
    }

    /// Sets the requests in flight to plan for; see [`Plan::slots`].
    #[must_use]
    pub fn with_slots(self, slots: usize) -> Self {
        Self {
            slots: Some(slots),
            ..self
        }
    }

    /// Sets the instances on each device, for partitions whose configuration does not.
    #[must_use]
    pub fn with_replication(self, replication: usize) -> Self {
        Self {
            replication,
            ..self
        }
    }

    /// Copies the plan across the devices that are large enough, using at most `most_devices` in
    /// all (`usize::MAX` for no cap). A plan that names a physical device is not copied.
    #[must_use]
    pub fn with_saturation_up_to(self, most_devices: usize) -> Self {
        Self {
            saturation: Some(most_devices),
            ..self
        }
    }

    /// Says that tensors will go directly from device to device, which limits how many may.
    #[must_use]
    pub fn with_peer_transfers(self, peer_transfers: bool) -> Self {
        Self {
            peer_transfers,
            ..self
        }
    }

    /// Measures footprints even where memory is unlimited. That takes time, and a size for every
    /// symbol.
    #[must_use]
    pub fn with_measured_footprints(self, always_measures: bool) -> Self {
        Self {
            always_measures,
            ..self
        }
    }

    /// Cuts the graph as it is. One that stays whole is moved into the plan untouched.
    ///
    /// # Errors
    /// If a setting is out of range, no backend takes some node, memory is limited and a symbol has
    /// no size, or no cut passes the rules of [`validate`].
    pub fn partition(&self, graph: Graph) -> Result<Plan> {
        self.partition_with(graph, Ok)
    }

    /// Cuts and optimises. `rewrite` must keep a graph's inputs and outputs. It is given the whole
    /// graph before cutting; or, in configured mode, where names refer to the graph as written,
    /// each partition afterwards.
    ///
    /// # Errors
    /// As for [`Self::partition`], and those of `rewrite`.
    pub fn partition_with(
        &self,
        graph: Graph,
        mut rewrite: impl FnMut(Graph) -> tindra_ir::Result<Graph>,
    ) -> Result<Plan> {
        self.check_settings()?;
        let symbols = input_dims(&graph).filter_map(Dim::as_symbol);
        let for_graph = Self {
            input_symbols: symbols.cloned().collect(),
            ..self.clone()
        };
        for_graph.plan(graph, &mut rewrite)
    }

    fn plan(&self, graph: Graph, rewrite: Rewrite<'_>) -> Result<Plan> {
        let graph = if matches!(self.mode, Mode::Configured(_)) {
            graph
        } else {
            rewrite(graph)?
        };

        let signature = graph.signature().clone();
        let (partitions, outputs) = match &self.mode {
            Mode::Automatic => self.assemble(graph, modes::automatic)?,
            Mode::Balanced => self.assemble(graph, modes::balanced)?,
            Mode::Configured(config) => modes::configured(self, graph, config, rewrite)?,
        };
        let mut plan = Plan {
            signature,
            partitions,
            outputs,
            slots: self.fixed_slots(),
        };

        // Validate the cut, and then copy it across spare devices.
        let outlines: Vec<Outline> = plan
            .partitions
            .iter()
            .map(|partition| partition.outline.clone())
            .collect();
        self.validate(&outlines)?;
        for (partition, outline) in plan.partitions.iter_mut().zip(self.saturate(outlines)) {
            partition.outline = outline;
        }
        Ok(plan)
    }

    fn check_settings(&self) -> Result<()> {
        let refuse = |problem: &str| Err(Error::Settings(problem.to_owned()));
        if self.devices.is_empty() {
            return refuse("there are no devices to partition for");
        }
        if self.slots == Some(0) {
            return refuse("the number of slots must be at least 1");
        }
        if self.replication == 0 {
            return refuse("replication must be at least 1");
        }
        let is_rate = |rate: f64| rate > 0.0 && rate.is_finite();
        for backend in backends(&self.devices) {
            if !is_rate(backend.operations_per_second) || !is_rate(backend.bytes_per_second) {
                let name = backend.name();
                return refuse(&format!(
                    "the rates of backend {name:?} must be positive and finite"
                ));
            }
        }
        Ok(())
    }

    /// The number of slots, or `None` if they are made on demand.
    fn fixed_slots(&self) -> Option<usize> {
        let limited = self.devices.iter().any(|device| device.memory().is_some());
        match self.slots {
            None if limited || self.peer_transfers => Some(DEFAULT_SLOTS),
            slots => slots,
        }
    }

    /// The slots that a footprint counts. Those made on demand count as one.
    pub(crate) fn slots(&self) -> usize {
        self.fixed_slots().unwrap_or(1)
    }

    fn validate(&self, outlines: &[Outline]) -> Result<()> {
        validate::all(outlines, &self.devices, self.slots(), self.peer_transfers)
    }

    /// Cuts the graph as `mode` drafts it. Returns the partitions, and the sources of the network's
    /// outputs.
    fn assemble(
        &self,
        graph: Graph,
        mode: for<'a> fn(&'a Self, &Graph) -> Result<Vec<Draft<'a>>>,
    ) -> Result<(Vec<Partition>, Vec<Source>)> {
        let drafts = mode(self, &graph)?;
        let sets: Vec<_> = drafts.iter().map(|draft| draft.nodes.as_slice()).collect();
        let cut = if sets.len() == 1 {
            Cut::whole(graph)
        } else {
            Cut::new(&graph, &sets)?
        };

        // Logical devices are numbered in the order of their first use.
        let mut logical_of = HashMap::new();
        let mut partitions = Vec::new();
        for ((graph, inputs), draft) in cut.graphs.into_iter().zip(drafts) {
            let backend = draft.backend;
            let unused = logical_of.len();
            let logical = *logical_of
                .entry((backend.name(), draft.device))
                .or_insert(unused);
            let name = format!("p{}", partitions.len());
            let outline = Outline::new(&name, backend.name())
                .with_logical_devices([logical])
                .with_replication(self.replication);
            partitions.push(self.complete(outline, backend, graph, inputs, draft.footprint)?);
        }
        Ok((partitions, cut.outputs))
    }

    /// Makes a partition, filling in its producers, its estimated time and its footprint. That is
    /// measured only if it matters and is not `known`.
    pub(crate) fn complete(
        &self,
        mut outline: Outline,
        backend: &BackendSpec,
        graph: Graph,
        inputs: Vec<Source>,
        known: Option<Footprint>,
    ) -> Result<Partition> {
        let producers = inputs.iter().filter_map(|source| match source {
            Source::Output { partition, .. } => Some(*partition),
            _ => None,
        });
        outline.producers = producers.collect();
        outline.entry = outline.producers.is_empty();
        outline.footprint = known;
        if known.is_none() && (self.always_measures || self.is_limited(backend)) {
            outline.footprint = Some(self.measure(&graph, backend)?);
        }
        let costs = Costs::new(&graph, &self.sizes);
        let mut estimated_seconds = 0.0;
        for node in graph.nodes() {
            estimated_seconds += costs.seconds(node, backend);
        }
        Ok(Partition {
            outline,
            graph,
            inputs,
            estimated_seconds,
        })
    }

    /// Whether any device of `backend` has limited memory.
    pub(crate) fn is_limited(&self, backend: &BackendSpec) -> bool {
        devices_of(&self.devices, backend.name())
            .iter()
            .any(|device| device.memory().is_some())
    }

    /// Copies the plan as often as it stays valid. If its logical devices are below L, then copy k
    /// of logical device i is i + kL.
    fn saturate(&self, outlines: Vec<Outline>) -> Vec<Outline> {
        let Some(most_devices) = self.saturation else {
            return outlines;
        };
        let mut logical: Vec<usize> = outlines
            .iter()
            .flat_map(|outline| outline.logical_devices.clone())
            .collect();
        logical.sort_unstable();
        logical.dedup();
        let stride = logical.last().map_or(0, |last| last + 1);
        let with_copies = |copies: usize| {
            let mut copied = outlines.clone();
            for (copy, original) in copied.iter_mut().zip(&outlines) {
                for k in 1..copies {
                    let shifted = original.logical_devices.iter().map(|id| id + k * stride);
                    copy.logical_devices.extend(shifted);
                }
            }
            copied
        };

        // If some number of copies is valid then so are fewer, which allows a binary search.
        let most_copies = most_devices.min(self.devices.len()) / logical.len();
        let counts: Vec<usize> = (2..=most_copies).collect();
        let is_valid = |&copies: &usize| self.validate(&with_copies(copies)).is_ok();
        with_copies(1 + counts.partition_point(is_valid))
    }
}
