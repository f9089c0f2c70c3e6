//! A workload and its costs as tables. Tied nodes are one *group*, and alike devices are one
//! *kind*.
//!
//! A value is a *net*, as in hypergraph partitioning: the groups that produce or read it. A device
//! pays for a net exactly if it holds some of its groups but not all, so from here on edges have no
//! direction.

use petgraph::unionfind::UnionFind;

use super::{CostModel, Workload};
use crate::{Error, Result};

/// The costs that alike devices share.
#[derive(PartialEq)]
pub(super) struct DeviceKind {
    /// By group; infinite where it cannot run.
    pub times: Vec<f64>,
    /// By net.
    pub transfers: Vec<f64>,
    pub capacity: f64,
}

impl DeviceKind {
    /// Asks `model` about `device`. `producers` has the node that computes each net's value.
    fn new(
        model: &dyn CostModel,
        device: usize,
        group_of: &[usize],
        group_count: usize,
        producers: &[usize],
    ) -> Result<Self> {
        let mut times = vec![0.0; group_count];
        for (node, &group) in group_of.iter().enumerate() {
            times[group] += match model.time(node, device) {
                Some(time) => checked(time, "time of node", node)?,
                None => f64::INFINITY,
            };
        }
        let capacity = model.capacity(device);
        if capacity != f64::INFINITY {
            checked(capacity, "capacity of device", device)?;
        }
        let mut transfers = Vec::with_capacity(producers.len());
        for &node in producers {
            let transfer = model.transfer(node, device);
            transfers.push(checked(transfer, "transfer cost of node", node)?);
        }
        Ok(Self {
            times,
            transfers,
            capacity,
        })
    }

    pub fn can_run(&self, group: usize) -> bool {
        self.times[group].is_finite()
    }
}

pub(super) struct Problem {
    /// By node: its group.
    pub group_of: Vec<usize>,
    /// By group: its memory.
    pub sizes: Vec<f64>,
    /// By group: the nets that it is in.
    pub nets_of: Vec<Vec<usize>>,
    /// By net: its groups, of which there are at least two.
    pub nets: Vec<Vec<usize>>,
    pub kinds: Vec<DeviceKind>,
    /// By device: its index in `kinds`.
    pub kind_of: Vec<usize>,
}

/// Refuses a figure of the cost model that is negative or not finite.
fn checked(figure: f64, what: &str, index: usize) -> Result<f64> {
    if figure >= 0.0 && figure.is_finite() {
        return Ok(figure);
    }
    Err(Error::Settings(format!(
        "the {what} {index} is {figure}, but it must be finite and not negative"
    )))
}

impl Problem {
    pub fn new(workload: &Workload, model: &dyn CostModel) -> Result<Self> {
        let nodes = workload.consumers.len();

        // Merge tied nodes into groups, numbered in the order of their first nodes.
        let mut tied = UnionFind::<usize>::new(nodes);
        for &(node, other) in &workload.ties {
            tied.union(node, other);
        }
        let mut group_of_leader = vec![None; nodes];
        let mut sizes = Vec::new();
        let mut group_of = Vec::new();
        for (node, leader) in tied.into_labeling().into_iter().enumerate() {
            let group = *group_of_leader[leader].get_or_insert(sizes.len());
            if group == sizes.len() {
                sizes.push(0.0);
            }
            sizes[group] += checked(model.size(node), "size of node", node)?;
            group_of.push(group);
        }

        // A value that stays within one group is never transferred, and so needs no net.
        let mut nets = Vec::new();
        let mut producers = Vec::new();
        let mut nets_of = vec![Vec::new(); sizes.len()];
        for (producer, consumers) in workload.consumers.iter().enumerate() {
            let mut groups: Vec<usize> = consumers
                .iter()
                .chain([&producer])
                .map(|&node| group_of[node])
                .collect();
            groups.sort_unstable();
            groups.dedup();
            if groups.len() > 1 {
                for &group in &groups {
                    nets_of[group].push(nets.len());
                }
                nets.push(groups);
                producers.push(producer);
            }
        }

        // Devices with equal costs share a kind.
        let mut kinds = Vec::new();
        let mut kind_of = Vec::new();
        for device in 0..model.devices() {
            let kind = DeviceKind::new(model, device, &group_of, sizes.len(), &producers)?;
            if let Some(known) = kinds.iter().position(|other| *other == kind) {
                kind_of.push(known);
            } else {
                kind_of.push(kinds.len());
                kinds.push(kind);
            }
        }
        Ok(Self {
            group_of,
            sizes,
            nets_of,
            nets,
            kinds,
            kind_of,
        })
    }

    pub fn kind(&self, device: usize) -> &DeviceKind {
        &self.kinds[self.kind_of[device]]
    }

    /// A group's time on the device that suits it best.
    pub fn least_time(&self, group: usize) -> f64 {
        self.kinds
            .iter()
            .map(|kind| kind.times[group])
            .fold(f64::INFINITY, f64::min)
    }

    /// No placement has a lighter busiest device.
    pub fn lower_bound(&self) -> f64 {
        let times = (0..self.sizes.len()).map(|group| self.least_time(group));
        let even_share = times.clone().sum::<f64>() / self.kind_of.len() as f64;
        // No group can be split, so the longest is a bound too.
        times.fold(even_share, f64::max)
    }

    /// First-fit decreasing, which ignores the loads. It is for when no cut into single stretches
    /// respects the capacities and what each device can run.
    pub fn fit_largest_first(&self) -> Result<Vec<usize>> {
        // The groups that the fewest kinds of device can run go first, and among those the largest.
        let options = |group: usize| self.kinds.iter().filter(|kind| kind.can_run(group)).count();
        let mut groups: Vec<usize> = (0..self.sizes.len()).collect();
        groups.sort_by(|&a, &b| {
            options(a)
                .cmp(&options(b))
                .then(self.sizes[b].total_cmp(&self.sizes[a]))
        });
        let mut used = vec![0.0; self.kind_of.len()];
        let mut devices = vec![0; groups.len()];
        for group in groups {
            let takes = |&device: &usize| {
                let kind = self.kind(device);
                kind.can_run(group) && used[device] + self.sizes[group] <= kind.capacity
            };
            let Some(device) = (0..used.len()).find(takes) else {
                let first_node = self.group_of.iter().position(|&other| other == group);
                return Err(Error::Unplaceable(first_node.unwrap_or(0)));
            };
            devices[group] = device;
            used[device] += self.sizes[group];
        }
        Ok(devices)
    }
}
