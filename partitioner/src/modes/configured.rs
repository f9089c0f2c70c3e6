//! Cuts where a [`Config`] says, and only then rewrites, so that no rewrite reaches across a cut.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use tindra_ir::{Graph, NodeId};

use super::choose_backends;
use crate::cut::{Cut, is_copied, is_sent};
use crate::device::{backends, devices_of};
use crate::error::unknown;
use crate::partitioner::Rewrite;
use crate::{
    BackendSpec, Config, Error, Outline, Partition, PartitionConfig, Partitioner, Result, Source,
    validate,
};

/// Returns the partitions, and the sources of the network's outputs.
pub(crate) fn configured(
    settings: &Partitioner,
    graph: Graph,
    config: &Config,
    rewrite: Rewrite<'_>,
) -> Result<(Vec<Partition>, Vec<Source>)> {
    config.check()?;
    let mut outlines = Vec::new();
    let mut backends = Vec::new();
    for partition in &config.partitions {
        let backend = backend_of(settings, partition)?;
        outlines.push(outline_of(settings, partition, backend));
        backends.push(backend);
    }

    // Gather each partition's nodes, and the partitions that it reads from.
    let owners = owners(&graph, config)?;
    let mut sets = vec![Vec::new(); outlines.len()];
    for node in graph.nodes() {
        let Some(owner) = owners[node.index()] else {
            continue;
        };
        sets[owner].push(node);
        for &operand in graph.operands(node) {
            if is_sent(&graph, operand)
                && let Some(producer) = graph.producer(operand)
                && let Some(sender) = owners[producer.index()]
                && sender != owner
            {
                outlines[owner].producers.push(sender);
            }
        }
    }
    // A partition without nodes is no entry, so that validation refuses it, unless it is alone.
    for (outline, nodes) in outlines.iter_mut().zip(&sets) {
        outline.entry = outline.producers.is_empty() && (!nodes.is_empty() || sets.len() == 1);
    }

    // Cut, with each partition after its producers.
    let order = validate::topological_order(&outlines)?;
    let cut = if order.len() == 1 {
        Cut::whole(graph)
    } else {
        let ordered: Vec<&[NodeId]> = order.iter().map(|&index| sets[index].as_slice()).collect();
        let cut = Cut::new(&graph, &ordered)?;
        // This leaves the partitions as the only owners of the constants, which rewriting may
        // replace.
        drop(graph);
        cut
    };

    // Rewrite each partition, and check that its backend takes the result.
    let mut partitions = Vec::new();
    for ((graph, inputs), index) in cut.graphs.into_iter().zip(order) {
        let ports = |graph: &Graph| (graph.inputs().len(), graph.outputs().len());
        let before = ports(&graph);
        let graph = rewrite(graph)?;
        if ports(&graph) != before {
            let name = outlines[index].name();
            return Err(Error::Settings(format!(
                "rewriting partition {name:?} changed its inputs or outputs"
            )));
        }
        let backend = backends[index];
        choose_backends(&graph, &[backend])?;
        let outline = outlines[index].clone();
        partitions.push(settings.complete(outline, backend, graph, inputs, None)?);
    }
    assign_logical_devices(settings, &mut partitions);
    Ok((partitions, cut.outputs))
}

/// The backend that a partition names, or else that of the device which it names, or else that of
/// the first device.
fn backend_of<'a>(
    settings: &'a Partitioner,
    partition: &PartitionConfig,
) -> Result<&'a BackendSpec> {
    let devices = &settings.devices;
    let named_device = devices
        .iter()
        .find(|device| Some(device.name()) == partition.device.as_deref());
    let default = named_device.unwrap_or(&devices[0]).backend();
    let name = partition.backend.as_deref().unwrap_or(default.name());
    let backends = backends(devices);
    if let Some(backend) = backends.iter().find(|backend| backend.name() == name) {
        return Ok(backend);
    }
    let known = backends.iter().map(|backend| backend.name());
    Err(refusal(partition, &unknown("backend", name, known)))
}

/// If the partition was given no logical devices, its outline has none yet.
fn outline_of(
    settings: &Partitioner,
    partition: &PartitionConfig,
    backend: &BackendSpec,
) -> Outline {
    Outline {
        device: partition.device.clone(),
        logical_devices: partition.logical_devices.clone(),
        replication: partition.replication.unwrap_or(settings.replication),
        ..Outline::new(&partition.name, backend.name())
    }
}

fn refusal(partition: &PartitionConfig, problem: &str) -> Error {
    Error::Settings(format!("partition {:?}: {problem}", partition.name))
}

/// The names of all of a node's results. Any of them may stand for the node, since the importer may
/// have changed their order.
fn result_names(graph: &Graph, node: NodeId) -> impl Iterator<Item = &str> {
    graph
        .results(node)
        .iter()
        .filter_map(|&result| graph.value_name(result))
}

/// Finds nodes by their own names, or by those of their results.
struct NodeNames<'a> {
    graph: &'a Graph,
    /// One node of a model file may have become several, which all bear its name.
    by_name: HashMap<&'a str, Vec<NodeId>>,
    by_result: HashMap<&'a str, NodeId>,
}

impl<'a> NodeNames<'a> {
    fn new(graph: &'a Graph) -> Self {
        let mut by_name: HashMap<&str, Vec<NodeId>> = HashMap::new();
        let mut by_result = HashMap::new();
        for node in graph.nodes() {
            if let Some(name) = graph.node_name(node) {
                by_name.entry(name).or_default().push(node);
            }
            by_result.extend(result_names(graph, node).map(|name| (name, node)));
        }
        Self {
            graph,
            by_name,
            by_result,
        }
    }

    /// The nodes that `name` stands for, or else a message that suggests the nearest name.
    fn find(&self, name: &str) -> Result<&[NodeId], String> {
        let graph = self.graph;
        if let Some(nodes) = self.by_name.get(name) {
            return Ok(nodes);
        }
        let Some(producer) = self.by_result.get(name) else {
            let nodes = graph.nodes().filter_map(|node| graph.node_name(node));
            let results = graph.nodes().flat_map(|node| result_names(graph, node));
            return Err(unknown("node", name, nodes.chain(results)));
        };
        match graph.node_name(*producer) {
            Some(node_name) => Ok(&self.by_name[node_name]),
            None => Ok(std::slice::from_ref(producer)),
        }
    }
}

/// By node: its partition, or `None` if it is copied.
fn owners(graph: &Graph, config: &Config) -> Result<Vec<Option<usize>>> {
    // Map the nodes that the configuration lists.
    let names = NodeNames::new(graph);
    let mut owners: Vec<Option<usize>> = vec![None; graph.nodes().len()];
    let mut has_nodes = vec![false; config.partitions.len()];
    for &(ref name, index) in &config.nodes {
        let partition = &config.partitions[index];
        let nodes = names
            .find(name)
            .map_err(|problem| refusal(partition, &problem))?;
        has_nodes[index] = true;
        for node in nodes.iter().filter(|&&node| !is_copied(graph, node)) {
            if let Some(other) = owners[node.index()]
                && other != index
            {
                let first = &config.partitions[other].name;
                let second = &partition.name;
                return Err(Error::Settings(format!(
                    "node {name:?} is mapped to both {first:?} and {second:?}"
                )));
            }
            owners[node.index()] = Some(index);
        }
    }

    // The rest go to the one partition that lists none.
    let spare: Vec<usize> = (0..has_nodes.len())
        .filter(|&index| !has_nodes[index])
        .collect();
    for node in graph.nodes() {
        if is_copied(graph, node) || owners[node.index()].is_some() {
            continue;
        }
        let [rest] = spare[..] else {
            return Err(Error::Settings(format!(
                "{} is mapped to no partition, and {} partitions have no nodes; map it, or leave \
                 exactly one partition without nodes to take the rest",
                graph.describe(node),
                spare.len()
            )));
        };
        owners[node.index()] = Some(rest);
    }
    Ok(owners)
}

/// What a logical device holds so far.
struct Occupancy {
    backend: String,
    bytes: usize,
    partitions: usize,
}

/// Gives each partition that has no logical device one of its own while its backend has devices to
/// spare, and after that the emptiest. Partitions that name the same physical device share a
/// logical one.
fn assign_logical_devices(settings: &Partitioner, partitions: &mut [Partition]) {
    let slots = settings.slots();
    let mut outlines: Vec<&mut Outline> = partitions
        .iter_mut()
        .map(|partition| &mut partition.outline)
        .collect();
    // Those with the least freedom go first, and among them the largest.
    outlines.sort_by_key(|outline| {
        (
            outline.logical_devices.is_empty(),
            outline.device.is_none(),
            Reverse(outline.bytes(slots)),
        )
    });

    let mut taken: BTreeMap<usize, Occupancy> = BTreeMap::new();
    // By the name of a physical device: the logical one that stands for it.
    let mut pinned: HashMap<String, usize> = HashMap::new();
    for outline in outlines {
        if outline.logical_devices.is_empty() {
            let id = choose_logical_device(settings, outline, &taken, &pinned);
            outline.logical_devices.push(id);
        }
        for &id in &outline.logical_devices {
            let occupancy = taken.entry(id).or_insert_with(|| Occupancy {
                backend: outline.backend.clone(),
                bytes: 0,
                partitions: 0,
            });
            occupancy.bytes = occupancy.bytes.saturating_add(outline.bytes(slots));
            occupancy.partitions += 1;
            if let Some(device) = &outline.device {
                pinned.insert(device.clone(), id);
            }
        }
    }
}

fn choose_logical_device(
    settings: &Partitioner,
    outline: &Outline,
    taken: &BTreeMap<usize, Occupancy>,
    pinned: &HashMap<String, usize>,
) -> usize {
    if let Some(device) = &outline.device
        && let Some(&id) = pinned.get(device)
    {
        return id;
    }

    // Once every device of the backend is in use, share the emptiest.
    let in_use = taken
        .iter()
        .filter(|(_, occupancy)| occupancy.backend == outline.backend);
    let device_count = devices_of(&settings.devices, &outline.backend).len();
    if in_use.clone().count() >= device_count {
        // One logical device cannot stand for two physical ones.
        let is_pinned = |id: &usize| pinned.values().any(|other| other == id);
        let emptiest = in_use
            .filter(|(id, _)| outline.device.is_none() || !is_pinned(id))
            .min_by_key(|(_, occupancy)| (occupancy.bytes, occupancy.partitions));
        if let Some((&id, _)) = emptiest {
            return id;
        }
    }

    let mut unused = 0;
    while taken.contains_key(&unused) {
        unused += 1;
    }
    unused
}
