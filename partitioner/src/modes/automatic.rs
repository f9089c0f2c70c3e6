//! Cuts by backend, then by memory, and then moves each cut back to where fewer bytes cross.
//!
//! Only the backend knows what a stretch of nodes takes, so each candidate is extracted and
//! measured. Doubling and bisection keep their number logarithmic.

use std::collections::HashMap;
use std::ops::Range;

use tindra_ir::{Graph, NodeId};

use super::{Draft, choose_backends, depth_first, runs};
use crate::cost::Costs;
use crate::cut::{is_copied, is_sent};
use crate::device::{backends, devices_of};
use crate::{BackendSpec, Error, Footprint, Partitioner, Result};

/// How many of the narrowest places are measured before a cut stays where it is.
const NARROWING_TRIES: usize = 8;

/// Which device a run that fits several goes to.
#[derive(Clone, Copy, PartialEq)]
enum Policy {
    /// The emptiest, so that partitions share a device only when devices are scarce.
    Spread,
    /// The fullest, which leaves room for what comes later.
    Compact,
}

struct Stretch {
    nodes: Range<usize>,
    backend: usize,
    device: usize,
}

struct Cutter<'a> {
    settings: &'a Partitioner,
    graph: &'a Graph,
    backends: &'a [&'a BackendSpec],
    order: Vec<NodeId>,
    /// By backend and device: the bytes left.
    room: Vec<Vec<usize>>,
    measured: HashMap<Range<usize>, Footprint>,
}

pub(crate) fn automatic<'a>(settings: &'a Partitioner, graph: &Graph) -> Result<Vec<Draft<'a>>> {
    let backends = backends(&settings.devices);
    let choices = choose_backends(graph, &backends)?;
    let mut used = graph
        .nodes()
        .filter(|&node| !is_copied(graph, node))
        .map(|node| choices[node.index()]);
    let first = used.next();
    if used.all(|choice| Some(choice) == first) {
        let backend = backends[first.unwrap_or(0)];
        let footprint = settings
            .is_limited(backend)
            .then(|| settings.measure(graph, backend))
            .transpose()?;
        let largest = devices_of(&settings.devices, backend.name())[0].capacity();
        if first.is_none() || footprint.is_none_or(|footprint| settings.bytes(footprint) <= largest)
        {
            return Ok(vec![Draft {
                nodes: Vec::new(),
                backend,
                device: 0,
                footprint,
            }]);
        }
    }

    let (mut order, mut by_backend) = (Vec::new(), Vec::new());
    for (backend, nodes) in runs(graph, &depth_first(graph), &choices) {
        by_backend.push((backend, order.len()..order.len() + nodes.len()));
        order.extend(nodes);
    }
    let mut cutter = Cutter {
        settings,
        graph,
        backends: &backends,
        order,
        room: Vec::new(),
        measured: HashMap::new(),
    };
    let mut stretches = match cutter.fill(&by_backend, Policy::Spread) {
        Err(Error::OutOfMemory { .. }) => cutter.fill(&by_backend, Policy::Compact),
        result => result,
    }?;
    cutter.narrow(&mut stretches)?;
    // A lone stretch stands for the whole graph, whose unused inputs and constants count too.
    let is_cut = stretches.len() > 1;
    let draft = |Stretch {
                     nodes,
                     backend,
                     device,
                 }| Draft {
        footprint: cutter.measured.get(&nodes).copied().filter(|_| is_cut),
        nodes: cutter.order[nodes].to_vec(),
        backend: backends[backend],
        device,
    };
    Ok(stretches.into_iter().map(draft).collect())
}

impl Cutter<'_> {
    /// The bytes that a stretch takes; 0 where memory is unlimited.
    fn need(&mut self, nodes: Range<usize>, backend: usize) -> Result<usize> {
        let backend = self.backends[backend];
        if !self.settings.is_limited(backend) {
            return Ok(0);
        }
        let is_last = nodes.end == self.order.len();
        let footprint = match self.measured.get(&nodes) {
            Some(&footprint) => footprint,
            None => self.settings.measure_nodes(
                self.graph,
                &self.order[nodes.clone()],
                backend,
                is_last,
            )?,
        };
        self.measured.insert(nodes, footprint);
        Ok(self.settings.bytes(footprint))
    }

    /// Like [`Self::need`], but `None` for a cut that cannot be made because a size there depends
    /// on data.
    fn need_if_known(&mut self, nodes: Range<usize>, backend: usize) -> Result<Option<usize>> {
        match self.need(nodes, backend) {
            Err(Error::Unbounded(_) | Error::Unmeasurable { .. }) => Ok(None),
            result => result.map(Some),
        }
    }

    fn fits(&mut self, nodes: Range<usize>, backend: usize, room: usize) -> Result<bool> {
        Ok(self
            .need_if_known(nodes, backend)?
            .is_some_and(|need| need <= room))
    }

    fn capacities(&self, backend: usize) -> Vec<usize> {
        let devices = devices_of(&self.settings.devices, self.backends[backend].name());
        devices.iter().map(|device| device.capacity()).collect()
    }

    fn fill(&mut self, runs: &[(usize, Range<usize>)], policy: Policy) -> Result<Vec<Stretch>> {
        self.room = (0..self.backends.len())
            .map(|backend| self.capacities(backend))
            .collect();
        let mut tenants: Vec<Vec<usize>> = self
            .room
            .iter()
            .map(|devices| vec![0; devices.len()])
            .collect();
        let mut stretches = Vec::new();
        for (backend, mut rest) in runs.iter().cloned() {
            while !rest.is_empty() {
                let need = self.need(rest.clone(), backend)?;
                let (room, tenants) = (&self.room[backend], &mut tenants[backend]);
                let fitting = (0..room.len()).filter(|&device| room[device] >= need);
                let whole = match policy {
                    Policy::Spread => fitting.min_by_key(|&device| tenants[device]),
                    Policy::Compact => fitting.min_by_key(|&device| room[device]),
                };
                let device = whole
                    .or((0..room.len()).rev().max_by_key(|&device| room[device]))
                    .unwrap_or(0);
                let room = room[device];
                let end = if whole.is_some() {
                    rest.end
                } else {
                    self.longest(rest.clone(), backend, room)?
                };
                if end == rest.start {
                    return Err(self.shortage(rest, backend, room)?);
                }
                tenants[device] += 1;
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

    /// The end of a long prefix of `nodes` that fits, given that all of them do not.
    fn longest(&mut self, nodes: Range<usize>, backend: usize, room: usize) -> Result<usize> {
        // A longer prefix may fit where a shorter does not, by ending at a smaller tensor; only
        // constants never shrink.
        let (mut fitting, mut length) = (nodes.start, 1);
        while length < nodes.len() {
            let prefix = nodes.start..nodes.start + length;
            if self.fits(prefix.clone(), backend, room)? {
                fitting = prefix.end;
            } else if self
                .measured
                .get(&prefix)
                .is_some_and(|footprint| footprint.constants() > room)
            {
                break;
            }
            length += if length < 4 { 1 } else { length };
        }
        let too_long = nodes.end.min(fitting + (fitting - nodes.start).max(1));
        self.bisect(fitting, too_long, |cutter, end| {
            cutter.fits(nodes.start..end, backend, room)
        })
    }

    /// A position that holds, next to one that does not, between `good` and `bad`.
    fn bisect(
        &mut self,
        mut good: usize,
        mut bad: usize,
        holds: impl Fn(&mut Self, usize) -> Result<bool>,
    ) -> Result<usize> {
        while good.abs_diff(bad) > 1 {
            let middle = good.midpoint(bad);
            *(if holds(self, middle)? {
                &mut good
            } else {
                &mut bad
            }) = middle;
        }
        Ok(good)
    }

    /// The error for when not even the first of `rest` fits in `room`, the most that any device has
    /// left.
    fn shortage(&mut self, rest: Range<usize>, backend: usize, room: usize) -> Result<Error> {
        let capacities = self.capacities(backend);
        let node = self.graph.describe(self.order[rest.start]);
        let (alone, remainder) = (
            self.need_if_known(rest.start..rest.start + 1, backend)?,
            self.need(rest, backend)?,
        );
        let total = |bytes: &[usize]| {
            bytes
                .iter()
                .fold(0usize, |sum, &bytes| sum.saturating_add(bytes))
        };
        let limit = total(&capacities);
        let need = (limit - total(&self.room[backend])).saturating_add(remainder);
        let name = self.backends[backend].name();
        Ok(match alone {
            Some(need) if need > capacities[0] => Error::OutOfMemory {
                what: node,
                needed: need,
                limit: capacities[0],
            },
            _ if need > limit => Error::OutOfMemory {
                what: format!("on all devices of {name:?}, the model"),
                needed: need,
                limit,
            },
            _ => {
                let what = format!("on the emptiest device of {name:?}, the model from {node} on");
                Error::OutOfMemory {
                    what,
                    needed: remainder,
                    limit: room,
                }
            }
        })
    }

    /// Filling leaves the slack in the last stretch of each run. Going backwards, each cut uses
    /// what it needs of it.
    fn narrow(&mut self, stretches: &mut Vec<Stretch>) -> Result<()> {
        let crossing = self.crossing_bytes();
        for index in (1..stretches.len()).rev() {
            let Ok([left, right]) = stretches.get_disjoint_mut([index - 1, index]) else {
                continue;
            };
            let (backend, start, cut, end) = (
                left.backend,
                left.nodes.start,
                left.nodes.end,
                right.nodes.end,
            );
            if backend != right.backend {
                continue;
            }
            self.room[backend][left.device] += self.need(start..cut, backend)?;
            self.room[backend][right.device] += self.need(cut..end, backend)?;
            let room = self.room[backend][right.device];
            if self.fits(start..end, backend, room)? {
                *left = Stretch {
                    nodes: start..end,
                    backend,
                    device: right.device,
                };
                self.room[backend][left.device] -= self.need(start..end, backend)?;
                stretches.remove(index);
                continue;
            }
            let earliest =
                self.bisect(cut, start, |cutter, at| cutter.fits(at..end, backend, room))?;
            let mut narrower: Vec<usize> = (earliest..cut)
                .rev()
                .filter(|&at| crossing[at] < crossing[cut])
                .collect();
            narrower.sort_by_key(|&at| crossing[at]);
            for at in narrower.into_iter().take(NARROWING_TRIES).chain([cut]) {
                let mut room = self.room[backend].clone();
                let mut take = |need: Option<usize>, device: usize| {
                    need.and_then(|need| room[device].checked_sub(need))
                        .map(|left| room[device] = left)
                        .is_some()
                };
                if take(self.need_if_known(start..at, backend)?, left.device)
                    && take(self.need_if_known(at..end, backend)?, right.device)
                {
                    (left.nodes.end, right.nodes.start, self.room[backend]) = (at, at, room);
                    break;
                }
            }
        }
        Ok(())
    }

    /// By position: the bytes that a cut just before it would send.
    fn crossing_bytes(&self) -> Vec<i128> {
        let (graph, costs) = (self.graph, Costs::new(self.graph, &self.settings.sizes));
        let mut positions = vec![0; graph.nodes().len()];
        self.order
            .iter()
            .enumerate()
            .for_each(|(position, node)| positions[node.index()] = position);
        let mut crossing = vec![0; self.order.len() + 1];
        for (position, &node) in self.order.iter().enumerate() {
            for &value in graph
                .results(node)
                .iter()
                .filter(|&&value| is_sent(graph, value))
            {
                let last = graph
                    .readers(value)
                    .iter()
                    .map(|reader| positions[reader.index()])
                    .max();
                let bytes = i128::from(costs.bytes(value) as u64);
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
