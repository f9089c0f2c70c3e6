//! Evens out estimated time by handing each backend's nodes to [`Placer`].
//!
//! Placement knows only the size of each node's constants. Where the real footprints then overflow
//! a device, its capacity is lowered by the excess and placement runs again.

use tindra_ir::{Graph, NodeId, Op, ValueId};

use super::{Draft, automatic, choose_backends, depth_first, runs};
use crate::cost::Costs;
use crate::cut::is_sent;
use crate::device::{backends, devices_of};
use crate::place::{CostModel, Placer, Workload};
use crate::{BackendSpec, Error, Partitioner, Result};

const MEMORY_ROUNDS: usize = 8;

/// Each further stretch is a partition to launch, so together they must gain this share of the
/// busiest device's time.
const LEAST_GAIN: f64 = 0.05;

/// Each tensor sent costs at least this share of a device's time, which keeps cheap nodes from
/// being scattered.
const SEND_OVERHEAD: f64 = 0.004;

/// One backend's nodes and devices.
struct Share {
    nodes: Vec<NodeId>,
    workload: Workload,
    seconds: Vec<f64>,
    transfers: Vec<f64>,
    constants: Vec<f64>,
    capacities: Vec<f64>,
}

impl CostModel for Share {
    fn devices(&self) -> usize {
        self.capacities.len()
    }

    fn time(&self, node: usize, _device: usize) -> Option<f64> {
        Some(self.seconds[node])
    }

    fn transfer(&self, producer: usize, _device: usize) -> f64 {
        self.transfers[producer]
    }

    fn size(&self, node: usize) -> f64 {
        self.constants[node]
    }

    fn capacity(&self, device: usize) -> f64 {
        self.capacities[device]
    }
}

impl Share {
    fn new(
        settings: &Partitioner,
        graph: &Graph,
        backend: &BackendSpec,
        nodes: Vec<NodeId>,
    ) -> Result<Self> {
        let costs = Costs::new(graph, &settings.sizes);
        let devices = devices_of(&settings.devices, backend.name());
        let seconds: Vec<f64> = nodes
            .iter()
            .map(|&node| costs.seconds(node, backend))
            .collect();
        let overhead = SEND_OVERHEAD * seconds.iter().sum::<f64>() / devices.len() as f64;
        let mut indices = vec![None; graph.nodes().len()];
        nodes
            .iter()
            .enumerate()
            .for_each(|(index, node)| indices[node.index()] = Some(index));

        let mut workload = Workload::new(nodes.len());
        let (mut transfers, mut constants) = (Vec::new(), Vec::new());
        for (index, &node) in nodes.iter().enumerate() {
            let mut transfer = 0.0;
            for &value in graph
                .results(node)
                .iter()
                .filter(|&&value| is_sent(graph, value))
            {
                let weight = if would_fuse(graph, value) { 2.0 } else { 1.0 };
                transfer +=
                    weight * (costs.bytes(value) / backend.bytes_per_second + overhead).min(1e30);
            }
            transfers.push(transfer);
            let readers = graph
                .results(node)
                .iter()
                .flat_map(|&value| graph.readers(value));
            readers
                .filter_map(|reader| indices[reader.index()])
                .try_for_each(|reader| workload.connect(index, reader))?;
            // Readers of one constant share its size; if they end up apart, measuring shows it.
            let held = graph
                .operands(node)
                .iter()
                .filter(|&&value| graph.constant(value).is_some());
            constants.push(
                held.map(|&value| costs.bytes(value) / graph.readers(value).len() as f64)
                    .sum(),
            );
        }
        let capacities = devices
            .iter()
            .map(|device| device.memory().map_or(f64::INFINITY, |bytes| bytes as f64));
        Ok(Self {
            nodes,
            workload,
            seconds,
            transfers,
            constants,
            capacities: capacities.collect(),
        })
    }
}

/// Whether backends commonly compute the value's one reader together with the value.
fn would_fuse(graph: &Graph, value: ValueId) -> bool {
    graph
        .sole_reader(value)
        .is_some_and(|reader| matches!(graph.op(reader), Op::Unary(_) | Op::Binary(_)))
}

pub(crate) fn balanced<'a>(settings: &'a Partitioner, graph: &Graph) -> Result<Vec<Draft<'a>>> {
    match balance(settings, graph) {
        Ok(Some(drafts)) => Ok(drafts),
        // Memory leaves no room to balance. Automatic mode finds a cut that fits, or says what is
        // lacking.
        Ok(None)
        | Err(Error::Unplaceable(_) | Error::Unbounded(_) | Error::Unmeasurable { .. }) => {
            automatic(settings, graph)
        }
        Err(error) => Err(error),
    }
}

fn balance<'a>(settings: &'a Partitioner, graph: &Graph) -> Result<Option<Vec<Draft<'a>>>> {
    let backends = backends(&settings.devices);
    let (choices, order) = (choose_backends(graph, &backends)?, depth_first(graph));
    let share = |(index, backend): (usize, &&BackendSpec)| {
        let nodes = order
            .iter()
            .copied()
            .filter(|node| choices[node.index()] == index);
        Share::new(settings, graph, backend, nodes.collect())
    };
    let mut shares = backends
        .iter()
        .enumerate()
        .map(share)
        .collect::<Result<Vec<_>>>()?;
    let stride = settings.devices.len();
    for _ in 0..MEMORY_ROUNDS {
        let mut colours = vec![0; choices.len()];
        // By colour: the sizes that placement counted, and the real footprints.
        let mut counted = vec![0.0; backends.len() * stride];
        let mut needs = vec![0usize; counted.len()];
        for (backend, share) in shares.iter().enumerate() {
            let placement = Placer::new()
                .with_effort(20)
                .with_least_gain(LEAST_GAIN)
                .place(&share.workload, share)?;
            for ((node, device), size) in share
                .nodes
                .iter()
                .zip(placement.devices())
                .zip(&share.constants)
            {
                colours[node.index()] = backend * stride + device;
                counted[backend * stride + device] += size;
            }
        }
        let runs = runs(graph, &order, &colours);
        let count = runs.len();
        if count < 2 {
            break;
        }
        let mut drafts = Vec::new();
        for (colour, nodes) in runs {
            let (backend, is_last) = (backends[colour / stride], drafts.len() + 1 == count);
            let footprint = settings
                .is_limited(backend)
                .then(|| settings.measure_nodes(graph, &nodes, backend, is_last));
            let footprint = footprint.transpose()?;
            needs[colour] = needs[colour]
                .saturating_add(footprint.map_or(0, |footprint| settings.bytes(footprint)));
            drafts.push(Draft {
                nodes,
                backend,
                device: colour % stride,
                footprint,
            });
        }
        let mut fits = true;
        for (backend, share) in shares.iter_mut().enumerate() {
            for (index, device) in devices_of(&settings.devices, backends[backend].name())
                .iter()
                .enumerate()
            {
                let excess = needs[backend * stride + index].saturating_sub(device.capacity());
                if excess > 0 {
                    share.capacities[index] =
                        (counted[backend * stride + index] - excess as f64).max(0.0);
                    fits = false;
                }
            }
        }
        if fits {
            return Ok(Some(drafts));
        }
    }
    Ok(None)
}
