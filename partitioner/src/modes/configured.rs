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
    BackendSpec, Config, Error, Outline, Partition, Partitioner, Result, Source, validate,
};

pub(crate) fn configured(
    settings: &Partitioner,
    graph: Graph,
    config: &Config,
    rewrite: Rewrite<'_>,
) -> Result<(Vec<Partition>, Vec<Source>)> {
    let (mut outlines, backends): (Vec<Outline>, Vec<&BackendSpec>) = outlines(settings, config)?;
    let owners = owners(&graph, config)?;
    let mut sets = vec![Vec::new(); outlines.len()];
    for (node, owner) in graph
        .nodes()
        .filter_map(|node| Some((node, owners[node.index()]?)))
    {
        sets[owner].push(node);
        let sent = graph
            .operands(node)
            .iter()
            .filter(|&&operand| is_sent(&graph, operand));
        let producers = sent.filter_map(|&operand| owners[graph.producer(operand)?.index()]);
        outlines[owner]
            .producers
            .extend(producers.filter(|&producer| producer != owner));
    }
    for (outline, nodes) in outlines.iter_mut().zip(&sets) {
        outline.entry = outline.producers.is_empty() && (!nodes.is_empty() || sets.len() == 1);
    }
    let order = validate::topological_order(&outlines)?;
    let cut = match order.len() {
        1 => Cut::whole(graph),
        _ => Cut::new(
            &{ graph },
            &order
                .iter()
                .map(|&index| sets[index].as_slice())
                .collect::<Vec<_>>(),
        )?,
    };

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
        choose_backends(&graph, &[backends[index]])?;
        partitions.push(settings.complete(
            outlines[index].clone(),
            backends[index],
            graph,
            inputs,
            None,
        )?);
    }
    deal_logical_devices(settings, &mut partitions);
    Ok((partitions, cut.outputs))
}

/// A partition that was given no logical devices has none yet.
fn outlines<'a>(
    settings: &'a Partitioner,
    config: &Config,
) -> Result<(Vec<Outline>, Vec<&'a BackendSpec>)> {
    config.check()?;
    let (devices, backends) = (&settings.devices, backends(&settings.devices));
    let outline = |partition: &crate::PartitionConfig| {
        let named = devices
            .iter()
            .find(|device| Some(device.name()) == partition.device.as_deref());
        let name = partition
            .backend
            .as_deref()
            .unwrap_or(named.unwrap_or(&devices[0]).backend().name());
        let backend = backends
            .iter()
            .find(|backend| backend.name() == name)
            .ok_or_else(|| {
                let problem = unknown(
                    "backend",
                    name,
                    backends.iter().map(|backend| backend.name()),
                );
                Error::Settings(format!("partition {:?}: {problem}", partition.name))
            })?;
        let outline = Outline {
            device: partition.device.clone(),
            ..Outline::new(&partition.name, name)
        };
        let outline =
            outline.with_replication(partition.replication.unwrap_or(settings.replication));
        Ok((
            outline.with_logical_devices(partition.logical_devices.clone()),
            *backend,
        ))
    };
    config.partitions.iter().map(outline).collect()
}

/// All of them, since which output of a model file's node comes first in the graph is the
/// importer's choice.
fn result_names(graph: &Graph, node: NodeId) -> impl Iterator<Item = &str> {
    graph
        .results(node)
        .iter()
        .filter_map(|&result| graph.value_name(result))
}

/// By node: its partition, or `None` if it is copied.
fn owners(graph: &Graph, config: &Config) -> Result<Vec<Option<usize>>> {
    // One node of a model file may have become several, which all bear its name.
    let mut by_name: HashMap<&str, Vec<NodeId>> = HashMap::new();
    let mut by_result: HashMap<&str, NodeId> = HashMap::new();
    for node in graph.nodes() {
        if let Some(name) = graph.node_name(node) {
            by_name.entry(name).or_default().push(node);
        }
        by_result.extend(result_names(graph, node).map(|name| (name, node)));
    }
    let mut owners = vec![None; graph.nodes().len()];
    let mut given_nodes = vec![false; config.partitions.len()];
    for (name, partition) in &config.nodes {
        let producer = by_result.get(name.as_str());
        let named = by_name
            .get(name.as_str())
            .or_else(|| by_name.get(graph.node_name(*producer?)?));
        let Some(nodes) = named
            .map(Vec::as_slice)
            .or(producer.map(std::slice::from_ref))
        else {
            let results = graph.nodes().flat_map(|node| result_names(graph, node));
            let problem = unknown(
                "node",
                name,
                graph
                    .nodes()
                    .filter_map(|node| graph.node_name(node))
                    .chain(results),
            );
            return Err(Error::Settings(format!(
                "partition {:?}: {problem}",
                config.partitions[*partition].name
            )));
        };
        given_nodes[*partition] = true;
        for node in nodes.iter().filter(|&&node| !is_copied(graph, node)) {
            if let Some(other) = owners[node.index()]
                .replace(*partition)
                .filter(|other| other != partition)
            {
                let [first, second] =
                    [other, *partition].map(|index| &config.partitions[index].name);
                return Err(Error::Settings(format!(
                    "node {name:?} is mapped to both {first:?} and {second:?}"
                )));
            }
        }
    }
    let spare: Vec<usize> = (0..given_nodes.len())
        .filter(|&partition| !given_nodes[partition])
        .collect();
    for node in graph.nodes().filter(|&node| !is_copied(graph, node)) {
        match (&mut owners[node.index()], spare.as_slice()) {
            (Some(_), _) => {}
            (owner, &[rest]) => *owner = Some(rest),
            _ => {
                return Err(Error::Settings(format!(
                    "{} is mapped to no partition, and {} partitions have no nodes; map it, or leave exactly one \
                     partition without nodes to take the rest",
                    graph.describe(node),
                    spare.len()
                )));
            }
        }
    }
    Ok(owners)
}

/// Gives each partition that has no logical device one of its own while its backend has devices to
/// spare, and after that the emptiest. Partitions that name the same physical device share a
/// logical one.
fn deal_logical_devices(settings: &Partitioner, partitions: &mut [Partition]) {
    let slots = settings.slots();
    let mut outlines: Vec<&mut Outline> = partitions
        .iter_mut()
        .map(|partition| &mut partition.outline)
        .collect();
    outlines.sort_by_key(|outline| {
        (
            outline.logical_devices.is_empty(),
            outline.device.is_none(),
            Reverse(outline.bytes(slots)),
        )
    });
    // By logical device: its backend, bytes and partitions.
    let mut taken: BTreeMap<usize, (String, usize, usize)> = BTreeMap::new();
    let mut pinned: HashMap<String, usize> = HashMap::new();
    for outline in outlines {
        if outline.logical_devices.is_empty() {
            let own = taken
                .iter()
                .filter(|(_, (backend, ..))| *backend == outline.backend);
            let scarce =
                own.clone().count() >= devices_of(&settings.devices, &outline.backend).len();
            let emptiest = own
                .filter(|_| scarce)
                .map(|(&id, &(_, bytes, count))| (bytes, count, id));
            let shared = match &outline.device {
                Some(device) => pinned.get(device).copied().or_else(|| {
                    emptiest
                        .filter(|(.., id)| !pinned.values().any(|other| other == id))
                        .min()
                        .map(|(.., id)| id)
                }),
                None => emptiest.min().map(|(.., id)| id),
            };
            outline
                .logical_devices
                .extend(shared.or_else(|| (0..).find(|id| !taken.contains_key(id))));
        }
        for &id in &outline.logical_devices {
            let (_, bytes, count) = taken
                .entry(id)
                .or_insert_with(|| (outline.backend.clone(), 0, 0));
            (*bytes, *count) = (bytes.saturating_add(outline.bytes(slots)), *count + 1);
            pinned.extend(outline.device.clone().map(|device| (device, id)));
        }
    }
}
