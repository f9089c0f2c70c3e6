//! Places a profiled graph in the format of msr-fiddle/dnn-partitioning, and prints a JSON object
//! from node id to device number. Accelerators are numbered first, and CPUs after them.
//!
//! `cargo run --release -p tindra-partitioner --example place -- FILE.json [EFFORT]`

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::process::ExitCode;

use serde::Deserialize;
use tindra_partitioner::place::{CostModel, Placer, Workload};

const DEFAULT_EFFORT: u32 = 700;
const MOST_DEVICES: usize = 1024;

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

#[derive(Deserialize)]
struct Profile {
    #[serde(rename = "maxSizePerFPGA")]
    accelerator_memory: f64,
    #[serde(rename = "maxFPGAs")]
    accelerators: usize,
    #[serde(rename = "maxCPUs")]
    cpus: usize,
    nodes: Vec<Node>,
    edges: Vec<Edge>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    id: i64,
    supported_on_fpga: Option<Flag>,
    cpu_latency: f64,
    fpga_latency: f64,
    color_class: Option<i64>,
    #[serde(default)]
    size: f64,
    /// The cost of its outgoing edges.
    #[serde(skip)]
    transfer: f64,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Flag {
    Bool(bool),
    Number(u8),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Edge {
    source_id: i64,
    dest_id: i64,
    cost: f64,
}

impl CostModel for Profile {
    fn devices(&self) -> usize {
        self.accelerators.saturating_add(self.cpus)
    }

    fn time(&self, node: usize, device: usize) -> Option<f64> {
        let node = &self.nodes[node];
        let supported = !matches!(
            node.supported_on_fpga,
            Some(Flag::Bool(false) | Flag::Number(0))
        );
        if device < self.accelerators {
            supported.then_some(node.fpga_latency)
        } else {
            Some(node.cpu_latency)
        }
    }

    fn transfer(&self, producer: usize, device: usize) -> f64 {
        if device < self.accelerators {
            self.nodes[producer].transfer
        } else {
            0.0
        }
    }

    fn size(&self, node: usize) -> f64 {
        self.nodes[node].size
    }

    fn capacity(&self, device: usize) -> f64 {
        if device < self.accelerators {
            self.accelerator_memory
        } else {
            f64::INFINITY
        }
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let effort = arguments
        .get(1)
        .map_or(Ok(DEFAULT_EFFORT), |effort| effort.parse());
    let ([path] | [path, _], Ok(effort)) = (arguments.as_slice(), effort) else {
        eprintln!(
            "usage: place FILE.json [EFFORT]    (EFFORT is a whole number, {DEFAULT_EFFORT} by \
             default)"
        );
        return ExitCode::from(2);
    };
    if let Err(error) = place(path, effort) {
        eprintln!("{path}: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn place(path: &str, effort: u32) -> Fallible<()> {
    let mut profile: Profile = serde_json::from_str(&std::fs::read_to_string(path)?)?;
    if profile.devices() > MOST_DEVICES {
        return Err(format!(
            "there are {} devices, but the limit is {MOST_DEVICES}",
            profile.devices()
        )
        .into());
    }
    let workload = workload(&mut profile)?;
    let placement = Placer::new()
        .with_effort(effort)
        .place(&workload, &profile)?;

    let devices: BTreeMap<i64, &usize> = profile
        .nodes
        .iter()
        .map(|node| node.id)
        .zip(placement.devices())
        .collect();
    writeln!(std::io::stdout(), "{}", serde_json::to_string(&devices)?)?;
    eprintln!(
        "the busiest device's load is {:.3}",
        placement.loads().iter().copied().fold(0.0, f64::max)
    );
    Ok(())
}

fn workload(profile: &mut Profile) -> Fallible<Workload> {
    let mut workload = Workload::new(profile.nodes.len());
    let mut indices = HashMap::new();
    let mut first_of_class = HashMap::new();
    for (index, node) in profile.nodes.iter().enumerate() {
        if indices.insert(node.id, index).is_some() {
            return Err(format!("two nodes have id {}", node.id).into());
        }
        if let Some(class) = node.color_class {
            // Nodes of one colour class must share a device.
            let first = *first_of_class.entry(class).or_insert(index);
            workload.tie(index, first)?;
        }
    }
    for edge in &profile.edges {
        let index = |id: i64| {
            indices
                .get(&id)
                .copied()
                .ok_or_else(|| format!("an edge names the unknown node {id}"))
        };
        let producer = index(edge.source_id)?;
        workload.connect(producer, index(edge.dest_id)?)?;
        profile.nodes[producer].transfer = profile.nodes[producer].transfer.max(edge.cost);
    }
    Ok(workload)
}
