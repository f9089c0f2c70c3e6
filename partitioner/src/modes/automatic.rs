//! Cuts by backend, then by memory, and then moves each cut back to where fewer bytes cross.
//!
//! Only the backend knows what a stretch of nodes takes, so each candidate is extracted and
//! measured. Doubling and bisection keep their number logarithmic.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use tindra_ir::{Dim, Graph, NodeId};

use super::{Draft, choose_backends, depth_first, runs};
use crate::cost::Costs;
use crate::cut::{is_copied, is_sent};
use crate::device::{backends, devices_of};
use crate::{BackendSpec, Error, Footprint, Partitioner, Result};

/// A cut is *narrow* if few bytes cross it. This many of the narrowest places are tried before a
/// cut stays where it is.
const NARROWING_TRIES: usize = 8;

/// What a value whose size depends on data counts as, so that a cut avoids it if it can.
const UNKNOWN_BYTES: i128 = 1 << 40;

/// Which device a run that fits several goes to.
#[derive(Clone, Copy, PartialEq)]
enum Policy {
    /// The emptiest, so that partitions share a device only when devices are scarce.
    Spread,
    /// The fullest, which leaves room for what comes later.
    Compact,
}

/// A future partition.
struct Stretch {
    /// Positions in the order.
    nodes: Range<usize>,
    backend: usize,
    /// The index among its backend's devices.
    device: usize,
}

struct Cutter<'a> {
    settings: &'a Partitioner,
    graph: &'a Graph,
    backends: &'a [&'a BackendSpec],
    /// The nodes that are not copied, in topological order, in runs of one backend each.
    order: Vec<NodeId>,
    /// By backend and device: the bytes left.
    room: Vec<Vec<usize>>,
    /// The footprint of each range of the order that has been measured.
    measured: HashMap<Range<usize>, Footprint>,
}

pub(crate) fn automatic<'a>(settings: &'a Partitioner, graph: &Graph) -> Result<Vec<Draft<'a>>> {
    let backends = backends(&settings.devices);
    let choices = choose_backends(graph, &backends)?;
    if let Some(draft) = uncut(settings, graph, &backends, &choices)? {
        return Ok(vec![draft]);
    }

    // Cut by backend.
    let mut order = Vec::new();
    let mut by_backend = Vec::new();
    for (backend, nodes) in runs(graph, &depth_first(graph), &choices) {
        by_backend.push((backend, order.len()..order.len() + nodes.len()));
        order.extend(nodes);
    }

    // Cut by memory.
    let mut cutter = Cutter {
        settings,
        graph,
        backends: &backends,
        order,
        room: Vec::new(),
        measured: HashMap::new(),
    };
    let mut stretches = match cutter.fill(&by_backend, Policy::Spread) {
        Err(Error::OutOfMemory { .. }) => cutter.fill(&by_backend, Policy::Compact)?,
        result => result?,
    };
    cutter.narrow(&mut stretches)?;

    // A lone stretch becomes the whole graph, whose unused inputs and constants count too, so it
    // must be measured again.
    if stretches.len() <= 1 {
        cutter.measured.clear();
    }
    let draft = |stretch: Stretch| Draft {
        footprint: cutter.measured.get(&stretch.nodes).copied(),
        nodes: cutter.order[stretch.nodes].to_vec(),
        backend: backends[stretch.backend],
        device: stretch.device,
    };
    Ok(stretches.into_iter().map(draft).collect())
}

/// The whole graph as one partition, if one backend takes every node and has a device that is large
/// enough.
fn uncut<'a>(
    settings: &Partitioner,
    graph: &Graph,
    backends: &[&'a BackendSpec],
    choices: &[usize],
) -> Result<Option<Draft<'a>>> {
    let mut used = graph
        .nodes()
        .filter(|&node| !is_copied(graph, node))
        .map(|node| choices[node.index()]);
    let first = used.next();
    if used.any(|choice| Some(choice) != first) {
        return Ok(None);
    }
    let backend = backends[first.unwrap_or(0)];
    let mut draft = Draft {
        nodes: Vec::new(),
        backend,
        device: 0,
        footprint: None,
    };
    if settings.is_limited(backend) {
        let footprint = settings.measure(graph, backend)?;
        let largest = devices_of(&settings.devices, backend.name())[0].capacity();
        // A graph that computes nothing cannot be cut. Validation reports it if it is too large.
        if first.is_some() && settings.bytes(footprint) > largest {
            return Ok(None);
        }
        draft.footprint = Some(footprint);
    }
    Ok(Some(draft))
}

impl Cutter<'_> {
    /// The bytes that a stretch takes; 0 where memory is unlimited.
    fn need(&mut self, nodes: Range<usize>, backend: usize) -> Result<usize> {
        let backend = self.backends[backend];
        if !self.settings.is_limited(backend) {
            return Ok(0);
        }
        if let Some(&footprint) = self.measured.get(&nodes) {
            return Ok(self.settings.bytes(footprint));
        }
        let is_last = nodes.end == self.order.len();
        let members = &self.order[nodes.clone()];
        let footprint = self
            .settings
            .measure_nodes(self.graph, members, backend, is_last)?;
        self.measured.insert(nodes, footprint);
        Ok(self.settings.bytes(footprint))
    }

    /// Like [`Self::need`], but `None` for a stretch that the backend cannot measure.
    fn need_if_known(&mut self, nodes: Range<usize>, backend: usize) -> Result<Option<usize>> {
        match self.need(nodes, backend) {
            Err(Error::Unbounded(_) | Error::Unmeasurable { .. }) => Ok(None),
            result => result.map(Some),
        }
    }

    fn fits(&mut self, nodes: Range<usize>, backend: usize, room: usize) -> Result<bool> {
        let need = self.need_if_known(nodes, backend)?;
        Ok(need.is_some_and(|need| need <= room))
    }

    /// The memory of each of a backend's devices, the largest first.
    fn capacities(&self, backend: usize) -> Vec<usize> {
        let devices = devices_of(&self.settings.devices, self.backends[backend].name());
        devices.iter().map(|device| device.capacity()).collect()
    }

    /// Puts each run on a device that has room for it. Where none has, the device with the most
    /// room takes as much of the run as it can, and the rest is tried again.
    fn fill(&mut self, runs: &[(usize, Range<usize>)], policy: Policy) -> Result<Vec<Stretch>> {
        self.room = (0..self.backends.len())
            .map(|backend| self.capacities(backend))
            .collect();
        let mut partition_counts: Vec<Vec<usize>> = self
            .room
            .iter()
            .map(|devices| vec![0; devices.len()])
            .collect();
        let mut stretches = Vec::new();
        for (backend, mut rest) in runs.iter().cloned() {
            while !rest.is_empty() {
                let need = self.need(rest.clone(), backend)?;
                let room = &self.room[backend];
                let fitting = (0..room.len()).filter(|&device| room[device] >= need);
                let chosen = match policy {
                    Policy::Spread => {
                        fitting.min_by_key(|&device| partition_counts[backend][device])
                    }
                    Policy::Compact => fitting.min_by_key(|&device| room[device]),
                };
                let (device, end) = if let Some(device) = chosen {
                    (device, rest.end)
                } else {
                    let roomiest = (0..room.len()).min_by_key(|&device| Reverse(room[device]));
                    let device = roomiest.unwrap_or(0);
                    (device, self.longest(rest.clone(), backend, room[device])?)
                };
                if end == rest.start {
                    return Err(self.shortage(rest, backend, self.room[backend][device])?);
                }
                partition_counts[backend][device] += 1;
                self.room[backend][device] -= self.need(rest.start..end, backend)?;
                stretches.push(Stretch {
                    nodes: rest.start..end,
                    backend,
                    device,
                });
                rest.start = end;
            }
        }
        Ok(stretches)
    }

    /// The end of a long prefix of `nodes` that fits, given that the whole range does not.
    fn longest(&mut self, nodes: Range<usize>, backend: usize, room: usize) -> Result<usize> {
        // Try the lengths 1, 2, 3, 4, 8, 16 and so on. A longer prefix may fit where a shorter does
        // not, by ending at a smaller tensor, so only an excess of constants ends the search.
        let mut fitting = nodes.start;
        let mut length = 1;
        while length < nodes.len() {
            let prefix = nodes.start..nodes.start + length;
            if self.fits(prefix.clone(), backend, room)? {
                fitting = prefix.end;
            } else if let Some(footprint) = self.measured.get(&prefix)
                && footprint.constants() > room
            {
                break;
            }
            length += if length < 4 { 1 } else { length };
        }
        // The next length that was tried did not fit, so bisect up to there.
        let too_long = nodes.end.min(fitting + (fitting - nodes.start).max(1));
        self.bisect(fitting, too_long, |cutter, end| {
            cutter.fits(nodes.start..end, backend, room)
        })
    }

    /// Given that `holds` is true at `good` and false at `bad`, in either order, finds a position
    /// where it is true next to one where it is false.
    fn bisect(
        &mut self,
        mut good: usize,
        mut bad: usize,
        holds: impl Fn(&mut Self, usize) -> Result<bool>,
    ) -> Result<usize> {
        while good.abs_diff(bad) > 1 {
            let middle = good.midpoint(bad);
            if holds(self, middle)? {
                good = middle;
            } else {
                bad = middle;
            }
        }
        Ok(good)
    }

    /// The error for when not even the first of `rest` fits in `room`, the most that any device has
    /// left.
    fn shortage(&mut self, rest: Range<usize>, backend: usize, room: usize) -> Result<Error> {
        let capacities = self.capacities(backend);
        let name = self.backends[backend].name();
        let node = self.graph.describe(self.order[rest.start]);
        let node_need = self.need_if_known(rest.start..rest.start + 1, backend)?;
        let rest_need = self.need(rest, backend)?;

        // The node is too large for any device.
        let largest = capacities[0];
        if let Some(needed) = node_need
            && needed > largest
        {
            return Ok(Error::OutOfMemory {
                what: node,
                needed,
                limit: largest,
            });
        }

        // The model is too large for all devices together.
        let total = |bytes: &[usize]| bytes.iter().copied().fold(0, usize::saturating_add);
        let limit = total(&capacities);
        let used = limit - total(&self.room[backend]);
        let needed = used.saturating_add(rest_need);
        if needed > limit {
            let what = format!("on all devices of {name:?}, the model");
            return Ok(Error::OutOfMemory {
                what,
                needed,
                limit,
            });
        }

        // There is enough memory in all, but it is scattered.
        let what = format!("on the emptiest device of {name:?}, the model from {node} on");
        Ok(Error::OutOfMemory {
            what,
            needed: rest_need,
            limit: room,
        })
    }

    /// Moves each cut back to where fewer bytes cross, as far as the stretch after it has room to
    /// grow. Filling leaves the spare room in the last stretch of each run, so this goes backwards.
    fn narrow(&mut self, stretches: &mut Vec<Stretch>) -> Result<()> {
        let crossing = self.crossing_bytes();
        for index in (1..stretches.len()).rev() {
            let Ok([left, right]) = stretches.get_disjoint_mut([index - 1, index]) else {
                continue;
            };
            let backend = left.backend;
            if backend != right.backend {
                continue;
            }
            let start = left.nodes.start;
            let cut = left.nodes.end;
            let end = right.nodes.end;

            // Take both stretches off their devices.
            self.room[backend][left.device] += self.need(start..cut, backend)?;
            self.room[backend][right.device] += self.need(cut..end, backend)?;

            // If they fit on the later one's device together, the cut goes away.
            let room = self.room[backend][right.device];
            if self.fits(start..end, backend, room)? {
                left.nodes.end = end;
                left.device = right.device;
                self.room[backend][left.device] -= self.need(start..end, backend)?;
                stretches.remove(index);
                continue;
            }

            // Otherwise put them back with the narrowest cut that fits, or else with the old one.
            let earliest =
                self.bisect(cut, start, |cutter, at| cutter.fits(at..end, backend, room))?;
            let mut narrower: Vec<usize> = (earliest..cut)
                .rev()
                .filter(|&at| crossing[at] < crossing[cut])
                .collect();
            narrower.sort_by_key(|&at| crossing[at]);
            for at in narrower.into_iter().take(NARROWING_TRIES).chain([cut]) {
                let halves = [(start..at, left.device), (at..end, right.device)];
                if self.reserve_both(backend, halves)? {
                    left.nodes.end = at;
                    right.nodes.start = at;
                    break;
                }
            }
        }
        Ok(())
    }

    /// Takes room for two stretches, each on its device, if both fit. Returns whether they do.
    fn reserve_both(
        &mut self,
        backend: usize,
        stretches: [(Range<usize>, usize); 2],
    ) -> Result<bool> {
        let mut room = self.room[backend].clone();
        for (nodes, device) in stretches {
            match self.need_if_known(nodes, backend)? {
                Some(need) if need <= room[device] => room[device] -= need,
                _ => return Ok(false),
            }
        }
        self.room[backend] = room;
        Ok(true)
    }

    /// By position: the bytes that a cut just before it would send.
    fn crossing_bytes(&self) -> Vec<i128> {
        let graph = self.graph;
        let costs = Costs::new(graph, &self.settings.sizes);
        let mut positions = vec![0; graph.nodes().len()];
        for (position, node) in self.order.iter().enumerate() {
            positions[node.index()] = position;
        }

        // A value crosses every cut between its producer and its last reader. Note the changes at
        // both ends, and then sum them up.
        let mut crossing = vec![0; self.order.len() + 1];
        for (position, &node) in self.order.iter().enumerate() {
            for &value in graph.results(node) {
                if !is_sent(graph, value) {
                    continue;
                }
                let readers = graph.readers(value).iter();
                let last = readers.map(|reader| positions[reader.index()]).max();
                let shape = graph.fact(value).shape();
                let bytes = if shape.is_some_and(|dims| dims.iter().all(Dim::follows_from_inputs)) {
                    i128::from(costs.bytes(value) as u64)
                } else {
                    UNKNOWN_BYTES
                };
                crossing[position + 1] += bytes;
                crossing[last.unwrap_or(position) + 1] -= bytes;
            }
        }
        for position in 1..crossing.len() {
            crossing[position] += crossing[position - 1];
        }
        crossing
    }
}
