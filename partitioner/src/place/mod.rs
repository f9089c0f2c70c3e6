//! Places the nodes of any weighted DAG on devices, so that the busiest device has the least load.
//!
//! A device's *load* is its nodes' time, plus a transfer for each value that enters or leaves it. A
//! *stretch* is a run of consecutive nodes, in some topological order, on one device.
//!
//! Dynamic programming finds the best cut of several orders into one stretch for each device.
//! Simulated annealing then moves and swaps short stretches, which lets a device hold several.
//! Here, the first and the last node of a chain share a device:
//!
//! ```
//! use tindra_partitioner::place::{CostModel, Placer, Workload};
//!
//! struct Chain([f64; 3]);
//!
//! impl CostModel for Chain {
//!     fn devices(&self) -> usize {
//!         2
//!     }
//!
//!     fn time(&self, node: usize, _device: usize) -> Option<f64> {
//!         Some(self.0[node])
//!     }
//! }
//!
//! let mut workload = Workload::new(3);
//! workload.connect(0, 1)?;
//! workload.connect(1, 2)?;
//! let placement = Placer::new().place(&workload, &Chain([1.0, 2.0, 1.0]))?;
//! assert_eq!(placement.loads(), [2.0, 2.0]);
//! assert_eq!(placement.devices()[0], placement.devices()[2]);
//! # Ok::<(), tindra_partitioner::Error>(())
//! ```

mod anneal;
mod contiguous;
mod ledger;
mod orders;
mod problem;

use crate::{Error, Result};
use ledger::Ledger;
use problem::Problem;

/// What nodes cost on devices. Every figure must be a number that is not negative, and only
/// capacities may be infinite.
pub trait CostModel {
    /// How many devices there are.
    fn devices(&self) -> usize;

    /// The time that `node` takes on `device`, or `None` if it cannot run there.
    fn time(&self, node: usize, device: usize) -> Option<f64>;

    /// The time that `device` spends if `producer`'s value enters or leaves it, however many nodes
    /// read it.
    fn transfer(&self, _producer: usize, _device: usize) -> f64 {
        0.0
    }

    /// The memory that `node` takes.
    fn size(&self, _node: usize) -> f64 {
        0.0
    }

    /// The memory that `device` has.
    fn capacity(&self, _device: usize) -> f64 {
        f64::INFINITY
    }
}

/// Nodes numbered from 0, the edges between them, and which must stay together.
#[derive(Clone, Debug)]
pub struct Workload {
    /// By node: those that read its value.
    consumers: Vec<Vec<usize>>,
    /// Pairs of nodes that must share a device.
    ties: Vec<(usize, usize)>,
}

impl Workload {
    /// So many nodes, without edges.
    pub fn new(nodes: usize) -> Self {
        Self {
            consumers: vec![Vec::new(); nodes],
            ties: Vec::new(),
        }
    }

    /// Says that `consumer` reads `producer`'s value.
    ///
    /// # Errors
    /// If either is no node of the workload.
    pub fn connect(&mut self, producer: usize, consumer: usize) -> Result<()> {
        self.check(producer.max(consumer))?;
        self.consumers[producer].push(consumer);
        Ok(())
    }

    /// Makes two nodes share a device.
    ///
    /// # Errors
    /// If either is no node of the workload.
    pub fn tie(&mut self, node: usize, other: usize) -> Result<()> {
        self.check(node.max(other))?;
        self.ties.push((node, other));
        Ok(())
    }

    fn check(&self, node: usize) -> Result<()> {
        let count = self.consumers.len();
        if node >= count {
            return Err(Error::Settings(format!(
                "there is no node {node} in a workload of {count} nodes"
            )));
        }
        Ok(())
    }
}

/// A device for each node.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    devices: Vec<usize>,
    loads: Vec<f64>,
}

impl Placement {
    /// By node: its device.
    pub fn devices(&self) -> &[usize] {
        &self.devices
    }

    /// By device: its time, transfers included.
    pub fn loads(&self) -> &[f64] {
        &self.loads
    }
}

/// Finds a [`Placement`]. The same workload, costs and settings always give the same one.
#[derive(Clone, Debug)]
pub struct Placer {
    effort: u32,
    least_gain: f64,
}

impl Default for Placer {
    fn default() -> Self {
        Self {
            effort: 100,
            least_gain: 0.0,
        }
    }
}

impl Placer {
    /// An effort of 100, and any gain counts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how long to anneal. A unit is 100,000 looks at a node or an edge, or about a
    /// millisecond. With 0, each device gets one stretch.
    #[must_use]
    pub fn with_effort(self, effort: u32) -> Self {
        Self { effort, ..self }
    }

    /// Keeps one stretch for each device, unless several lower the busiest load by at least this
    /// share of it.
    #[must_use]
    pub fn with_least_gain(self, least_gain: f64) -> Self {
        Self { least_gain, ..self }
    }

    /// Places every node.
    ///
    /// # Errors
    /// If the workload has a cycle, a cost is negative or not finite, or no room is found for some
    /// node.
    pub fn place(&self, workload: &Workload, model: &dyn CostModel) -> Result<Placement> {
        let problem = Problem::new(workload, model)?;
        let orders = orders::linear_orders(workload, &problem)?;

        // Start from the best cut into one stretch for each device, or else from anything that
        // fits.
        let cuts = orders.iter().filter_map(|order| {
            let devices = contiguous::cut(&problem, order)?;
            Some((Ledger::new(&problem, devices), order))
        });
        let best_cut = cuts.min_by(|(a, _), (b, _)| a.busiest().total_cmp(&b.busiest()));
        let (mut best, order) = match best_cut {
            Some(best_cut) => best_cut,
            None => {
                let devices = problem.fit_largest_first()?;
                (Ledger::new(&problem, devices), &orders[0])
            }
        };

        // Anneal, unless no placement could gain enough.
        let worthwhile = best.busiest() * (1.0 - self.least_gain);
        if problem.lower_bound() < worthwhile {
            let work = u64::from(self.effort) * 100_000;
            let annealed = Ledger::new(&problem, anneal::improve(&best, order, work));
            if annealed.busiest() < worthwhile && annealed.fits() {
                best = annealed;
            }
        }

        let devices = problem
            .group_of
            .iter()
            .map(|&group| best.devices[group])
            .collect();
        Ok(Placement {
            devices,
            loads: best.loads,
        })
    }
}
