//! A workload and its costs as tables. Tied nodes are one *group*, and alike devices are one
//! *kind*.
//!
//! A value is a *net*: the groups that produce or read it. A device pays for a net exactly if it
//! holds some of its groups but not all, so from here on edges have no direction.

use petgraph::unionfind::UnionFind;

use super::{CostModel, Workload};
use crate::{Error, Result};

#[derive(PartialEq)]
pub(super) struct Kind {
    /// By group; infinite where it cannot run.
    pub times: Vec<f64>,
    /// By net.
    pub transfers: Vec<f64>,
    pub capacity: f64,
}

pub(super) struct Problem {
    /// By node.
    pub group_of: Vec<usize>,
    /// By group.
    pub sizes: Vec<f64>,
    pub nets_of: Vec<Vec<usize>>,
    /// By net: its groups, of which there are at least two.
    pub nets: Vec<Vec<usize>>,
    pub kinds: Vec<Kind>,
    /// By device.
    pub kind_of: Vec<usize>,
}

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
        let mut tied = UnionFind::<usize>::new(nodes);
        for &(node, other) in &workload.ties {
            tied.union(node, other);
        }
        let (mut numbers, mut sizes, mut group_of) = (vec![None; nodes], Vec::new(), Vec::new());
        for (node, leader) in tied.into_labeling().into_iter().enumerate() {
            let group = *numbers[leader].get_or_insert(sizes.len());
            sizes.resize(sizes.len().max(group + 1), 0.0);
            sizes[group] += checked(model.size(node), "size of node", node)?;
            group_of.push(group);
        }

        let (mut nets, mut producers, mut nets_of) =
            (Vec::new(), Vec::new(), vec![Vec::new(); sizes.len()]);
        for (producer, consumers) in workload.consumers.iter().enumerate() {
            let mut groups: Vec<usize> = consumers
                .iter()
                .chain([&producer])
                .map(|&node| group_of[node])
                .collect();
            groups.sort_unstable();
            groups.dedup();
            if groups.len() > 1 {
                groups
                    .iter()
                    .for_each(|&group| nets_of[group].push(nets.len()));
                nets.push(groups);
                producers.push(producer);
            }
        }

        let (mut kinds, mut kind_of) = (Vec::new(), Vec::new());
        for device in 0..model.devices() {
            let mut times = vec![0.0; sizes.len()];
            for (node, &group) in group_of.iter().enumerate() {
                let time = model.time(node, device);
                times[group] += time.map_or(Ok(f64::INFINITY), |time| {
                    checked(time, "time of node", node)
                })?;
            }
            let transfer = |&node: &usize| {
                checked(model.transfer(node, device), "transfer cost of node", node)
            };
            let capacity = model.capacity(device);
            if capacity != f64::INFINITY {
                checked(capacity, "capacity of device", device)?;
            }
            let kind = Kind {
                times,
                transfers: producers.iter().map(transfer).collect::<Result<_>>()?,
                capacity,
            };
            let known = kinds.iter().position(|other| *other == kind);
            kind_of.push(known.unwrap_or(kinds.len()));
            kinds.extend(known.is_none().then_some(kind));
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

    pub fn kind(&self, device: usize) -> &Kind {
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
        times
            .clone()
            .fold(times.sum::<f64>() / self.kind_of.len() as f64, f64::max)
    }

    /// A placement that heeds only what must hold, for when no cut into single stretches does.
    pub fn fit_largest_first(&self) -> Result<Vec<usize>> {
        let options = |group: usize| {
            self.kinds
                .iter()
                .filter(|kind| kind.times[group].is_finite())
                .count()
        };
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
                kind.times[group].is_finite() && used[device] + self.sizes[group] <= kind.capacity
            };
            let node = || {
                self.group_of
                    .iter()
                    .position(|&other| other == group)
                    .unwrap_or(0)
            };
            devices[group] = (0..used.len())
                .find(takes)
                .ok_or_else(|| Error::Unplaceable(node()))?;
            used[devices[group]] += self.sizes[group];
        }
        Ok(devices)
    }
}
