//! The figures of a loaded network, at one set of sizes.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use tindra::backend::{Memory, Step};
use tindra::ir::{Bindings, Dim, Port, Symbol};
use tindra::partitioner::{Footprint, Source};
use tindra::runtime::PartitionInfo;
use tindra::scheduler::{Buffer, check};

use super::size;

pub struct PlanReport {
    pub dims: BTreeMap<String, usize>,
    /// The symbols that were given no size, and count as 1.
    pub assumed: Vec<String>,
    pub partitions: Vec<PartitionReport>,
}

pub struct PartitionReport {
    pub name: String,
    pub backend: String,
    pub devices: Vec<String>,
    pub replication: usize,
    /// Its footprint on each device.
    pub bytes: usize,
    pub estimated_ms: f64,
    pub memory: Memory,
    pub peak_live_bytes: usize,
    pub steps: Vec<Step>,
    pub cuts: Vec<Cut>,
}

/// What a partition receives from an earlier one.
pub struct Cut {
    /// The index of the earlier partition.
    pub from: usize,
    pub tensors: Vec<String>,
    pub bytes: usize,
}

impl PlanReport {
    /// `slots` counts only where the host has not fixed their number.
    pub fn new(loaded: &[PartitionInfo], given: &[(String, usize)], slots: usize) -> Result<Self> {
        let mut dims = BTreeMap::from_iter(given.iter().cloned());
        let mut assumed = Vec::new();
        for name in loaded.iter().flat_map(input_symbols) {
            if !dims.contains_key(name) {
                dims.insert(name.to_owned(), 1);
                assumed.push(name.to_owned());
            }
        }
        let mut sizes = Bindings::new();
        for (name, &size) in &dims {
            sizes.set(&Symbol::named(name), size)?;
        }
        let partition = |info: &PartitionInfo| {
            PartitionReport::new(info, &sizes, slots).with_context(|| {
                format!(
                    "cannot plan partition {:?}; check the sizes set by --dim",
                    info.outline.name()
                )
            })
        };
        Ok(Self {
            dims,
            assumed,
            partitions: loaded.iter().map(partition).collect::<Result<_>>()?,
        })
    }

    pub fn arena_bytes(&self) -> usize {
        total(
            self.partitions
                .iter()
                .map(|partition| partition.memory.arena()),
        )
    }

    pub fn peak_live_bytes(&self) -> usize {
        total(
            self.partitions
                .iter()
                .map(|partition| partition.peak_live_bytes),
        )
    }

    pub fn sizes_in_words(&self) -> String {
        self.dims
            .iter()
            .map(|(name, size)| format!("{name} = {size}"))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// A partition in a few lines, for the terminal and the picture.
    pub fn describe(&self, partition: &PartitionReport) -> Vec<String> {
        let replicas = if partition.replication > 1 {
            format!(", {} replicas", partition.replication)
        } else {
            "".into()
        };
        let mut lines = vec![
            format!(
                "{} backend on {}{replicas}",
                partition.backend,
                partition.devices.join(", ")
            ),
            format!("{} on each device", size(partition.bytes)),
            format!("{} of weights", size(partition.memory.constants())),
            format!(
                "{} of arena, {} live at most",
                size(partition.memory.arena()),
                size(partition.peak_live_bytes)
            ),
            format!(
                "{} steps, estimated at {:.2} ms",
                partition.steps.len(),
                partition.estimated_ms
            ),
        ];
        let receives = |cut: &Cut| {
            format!(
                "receives {} from {}",
                size(cut.bytes),
                self.partitions[cut.from].name
            )
        };
        lines.extend(partition.cuts.iter().map(receives));
        lines
    }
}

impl PartitionReport {
    fn new(info: &PartitionInfo, sizes: &Bindings, slots: usize) -> Result<Self> {
        let outline = &info.outline;
        let memory = info.program.memory(sizes)?;
        // A size that depends on data is not known beforehand, and counts as nothing.
        let bytes = |port: &Port| {
            port.ty()
                .tensor()
                .and_then(|ty| ty.bytes(sizes))
                .unwrap_or(0)
        };

        // Group the inputs that come from other partitions by where they come from.
        let mut cuts = BTreeMap::new();
        for (port, source) in info.signature.inputs().iter().zip(&info.sources) {
            if let Source::Output {
                partition: from, ..
            } = *source
            {
                let cut = cuts.entry(from).or_insert(Cut {
                    from,
                    tensors: Vec::new(),
                    bytes: 0,
                });
                cut.tensors.push(port.name().to_owned());
                cut.bytes = cut.bytes.saturating_add(bytes(port));
            }
        }

        // Each request in flight takes the inputs, the outputs and an arena.
        let signature = &info.signature;
        let ports = signature.inputs().iter().chain(signature.outputs());
        let request_bytes = total(ports.map(bytes).chain([memory.arena()]));
        let footprint = Footprint::new(memory.constants(), request_bytes);
        Ok(Self {
            name: outline.name().to_owned(),
            backend: outline.backend().to_owned(),
            devices: info.devices.clone(),
            replication: outline.replication(),
            bytes: info
                .bytes
                .max(footprint.bytes(slots, outline.replication())),
            estimated_ms: info.estimated_seconds * 1e3,
            peak_live_bytes: peak_live_bytes(&memory)?,
            memory,
            steps: info.program.steps(),
            cuts: cuts.into_values().collect(),
        })
    }
}

/// The names of the symbolic sizes in a partition's inputs.
fn input_symbols(info: &PartitionInfo) -> impl Iterator<Item = &str> {
    let ports = info.signature.inputs().iter();
    let dims = ports.filter_map(|port| port.ty().shape()).flatten();
    dims.filter_map(Dim::as_symbol).filter_map(Symbol::name)
}

/// The most bytes that are live at once, as the scheduler's checker counts them. A backend without
/// a plan frees each tensor after its last use, so its arena is its peak.
fn peak_live_bytes(memory: &Memory) -> Result<usize> {
    if memory.buffers().is_empty() {
        return Ok(memory.arena());
    }
    let placed = memory.buffers().iter().map(|buffer| {
        let lifetime = *buffer.steps().start() as u64..*buffer.steps().end() as u64 + 1;
        (
            Buffer::new(lifetime, buffer.bytes().len()),
            buffer.bytes().start,
        )
    });
    let (buffers, offsets): (Vec<Buffer>, Vec<usize>) = placed.unzip();
    check::packing(&buffers, &offsets, memory.arena()).context("the backend's plan is unsound")
}

fn total(bytes: impl Iterator<Item = usize>) -> usize {
    bytes.fold(0, usize::saturating_add)
}
