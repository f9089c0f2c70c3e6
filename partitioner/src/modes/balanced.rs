//! Evens out estimated time by handing each backend's nodes to [`Placer`].
//!
//! Placement knows only the size of each node's constants. Where the real footprints then overflow
//! a device, its capacity is lowered by the excess and placement runs again.

use tindra_ir::{Graph, NodeId, Op, ValueId};

use super::{Draft, automatic, choose_backends, depth_first, runs};
use crate::cost::{Costs, MOST_SECONDS};
use crate::cut::is_sent;
use crate::device::{backends, devices_of};
use crate::place::{CostModel, Placer, Workload};
use crate::{BackendSpec, Error, Partitioner, Result};

/// How often placement is tried, each time with lower capacities.
const MEMORY_ROUNDS: usize = 8;

/// Each further stretch is a partition to launch, so together they must gain this share of the
/// busiest device's time.
const LEAST_GAIN: f64 = 0.05;

/// Each tensor sent costs at least this share of a device's time, which keeps cheap nodes from
/// being scattered.
const SEND_OVERHEAD: f64 = 0.004;

/// One backend's nodes and devices, as a problem for the placer. Nodes are numbered by their index
/// in `nodes`.
struct BackendProblem {
    nodes: Vec<NodeId>,
    workload: Workload,
    /// By node: the time to run it.
    seconds: Vec<f64>,
    /// By node: the time to send its results.
    transfers: Vec<f64>,
    /// By node: its share of the bytes of the constants that it reads.
    constants: Vec<f64>,
    /// By device: the bytes of constants that it may hold.
    capacities: Vec<f64>,
}

impl CostModel for BackendProblem {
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

impl BackendProblem {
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
        for (index, node) in nodes.iter().enumerate() {
            indices[node.index()] = Some(index);
        }

        let mut workload = Workload::new(nodes.len());
        let mut transfers = Vec::new();
        let mut constants = Vec::new();
        for (index, &node) in nodes.iter().enumerate() {
            let mut transfer = 0.0;
            for &value in graph.results(node) {
                if is_sent(graph, value) {
                    let send_seconds = costs.bytes(value) / backend.bytes_per_second + overhead;
                    // A cut that prevents a fusion costs another pass over the tensor.
                    let passes = if would_fuse(graph, value) { 2.0 } else { 1.0 };
                    transfer += passes * send_seconds.min(MOST_SECONDS);
                }
                for reader in graph.readers(value) {
                    if let Some(reader) = indices[reader.index()] {
                        workload.connect(index, reader)?;
                    }
                }
            }
            transfers.push(transfer);

            // Readers of one constant share its size; if they end up apart, measuring shows it.
            let operands = graph.operands(node).iter();
            let held = operands.filter(|&&value| graph.constant(value).is_some());
            let shares = held.map(|&value| costs.bytes(value) / graph.readers(value).len() as f64);
            constants.push(shares.sum());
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

/// `None` if the graph stays whole, or no balanced cut fits in memory.
fn balance<'a>(settings: &'a Partitioner, graph: &Graph) -> Result<Option<Vec<Draft<'a>>>> {
    let backends = backends(&settings.devices);
    let choices = choose_backends(graph, &backends)?;
    let order = depth_first(graph);
    let mut problems = Vec::with_capacity(backends.len());
    for (index, backend) in backends.iter().enumerate() {
        let nodes = order
            .iter()
            .copied()
            .filter(|node| choices[node.index()] == index);
        problems.push(BackendProblem::new(
            settings,
            graph,
            backend,
            nodes.collect(),
        )?);
    }
    let placer = Placer::new().with_effort(20).with_least_gain(LEAST_GAIN);
    // A colour stands for one device of one backend.
    let stride = settings.devices.len();
    let colour_of = |backend: usize, device: usize| backend * stride + device;
    let colour_count = backends.len() * stride;

    for _ in 0..MEMORY_ROUNDS {
        // Place each backend's nodes, and note by colour the bytes that placement counted.
        let mut colours = vec![0; choices.len()];
        let mut counted = vec![0.0; colour_count];
        for (backend, problem) in problems.iter().enumerate() {
            let placement = placer.place(&problem.workload, problem)?;
            for (index, &device) in placement.devices().iter().enumerate() {
                let colour = colour_of(backend, device);
                colours[problem.nodes[index].index()] = colour;
                counted[colour] += problem.constants[index];
            }
        }

        // Draft a partition for each run of one colour, and note by colour the bytes really needed.
        let runs = runs(graph, &order, &colours);
        let run_count = runs.len();
        if run_count < 2 {
            break;
        }
        let mut drafts = Vec::new();
        let mut needs = vec![0usize; colour_count];
        for (colour, nodes) in runs {
            let backend = backends[colour / stride];
            let mut footprint = None;
            if settings.is_limited(backend) {
                let is_last = drafts.len() + 1 == run_count;
                let measured = settings.measure_nodes(graph, &nodes, backend, is_last)?;
                needs[colour] = needs[colour].saturating_add(settings.bytes(measured));
                footprint = Some(measured);
            }
            drafts.push(Draft {
                nodes,
                backend,
                device: colour % stride,
                footprint,
            });
        }

        // A device that overflows must take fewer constants in the next round.
        let mut fits = true;
        for (backend, problem) in problems.iter_mut().enumerate() {
            let devices = devices_of(&settings.devices, backends[backend].name());
            for (index, device) in devices.iter().enumerate() {
                let colour = colour_of(backend, index);
                let excess = needs[colour].saturating_sub(device.capacity());
                if excess > 0 {
                    problem.capacities[index] = (counted[colour] - excess as f64).max(0.0);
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
