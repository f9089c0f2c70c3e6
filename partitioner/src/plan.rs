//! The result of partitioning.

use tindra_ir::{Graph, Signature, Symbol};

use crate::Outline;

/// Where a partition's input, or the network's output, comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The network's input at this index.
    Input(usize),
    /// An output of an earlier partition.
    Output {
        /// The partition's index.
        partition: usize,
        /// The index among its graph's outputs.
        output: usize,
    },
    /// An empty `f32` tensor of shape `[0, n]`, where `n` is this symbol's size in the request. It
    /// tells a partition a size that none of its other inputs has.
    Size(Symbol),
}

/// A closed graph for one backend.
#[derive(Clone, Debug)]
pub struct Partition {
    pub(crate) outline: Outline,
    pub(crate) graph: Graph,
    pub(crate) inputs: Vec<Source>,
    pub(crate) estimated_seconds: f64,
}

impl Partition {
    /// Its name, devices, footprint and producers.
    pub fn outline(&self) -> &Outline {
        &self.outline
    }

    /// Its nodes, with their constants.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Gives up the graph, so that compiling can consume its constants.
    pub fn into_graph(self) -> Graph {
        self.graph
    }

    /// The source of each of its graph's inputs.
    pub fn inputs(&self) -> &[Source] {
        &self.inputs
    }

    /// The cost model's time for one run, with 1 for each symbol that has no size.
    pub fn estimated_seconds(&self) -> f64 {
        self.estimated_seconds
    }
}

/// A DAG of partitions that has passed every rule of [`validate`](crate::validate).
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) signature: Signature,
    pub(crate) partitions: Vec<Partition>,
    pub(crate) outputs: Vec<Source>,
    pub(crate) slots: Option<usize>,
}

impl Plan {
    /// The whole network's inputs and outputs.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// The partitions, each after its producers.
    pub fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    /// Gives up the partitions.
    pub fn into_partitions(self) -> Vec<Partition> {
        self.partitions
    }

    /// The source of each of the network's outputs: always a [`Source::Output`], and never the same
    /// one twice.
    pub fn outputs(&self) -> &[Source] {
        &self.outputs
    }

    /// The slots that were planned for: as set, or else 2 where memory is limited or with peer
    /// transfers. `None` means that they are made on demand.
    pub fn slots(&self) -> Option<usize> {
        self.slots
    }
}
