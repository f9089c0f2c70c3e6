//! Joining concurrent requests into one run.
//!
//! A network that batches has only as many runs under way as there are threads for. Further
//! requests wait in the queue, where they would otherwise have waited for a thread. When the first
//! of them starts, it takes others along.
//!
//! | File | Decides |
//! |---|---|
//! | This one | Whether a network batches, and which requests are alike |
//! | [`gains`] | How many rows are worth joining |
//! | [`rows`] | How tensors are joined and split |
//! | `directory/joining.rs` | Which waiters go along |
//! | `request/batch.rs` | How a batch runs, stops, fails and is answered |

mod gains;
pub(crate) mod rows;

use std::collections::BTreeSet;

pub(crate) use gains::Gains;
use smallvec::SmallVec;
use tindra_ir::{Dim, Port, Type};

use crate::context::OutputDemand;
use crate::deployment::Deployment;
use crate::{Context, Error, Result};

/// Whether a network joins concurrent requests along the first axis of their inputs.
///
/// A request that finds a free thread starts at once. Those that queue while the threads are busy
/// are joined if they have the same priority, fetch the same outputs, and differ in no size but the
/// first. Batches grow only as far as measured times show a gain.
///
/// Each request keeps its own deadline and can be cancelled alone. If a batch fails, its requests
/// run again one by one. Answers may differ from unbatched ones by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Batching {
    pub(crate) mode: BatchingMode,
    max_rows: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BatchingMode {
    Off,
    Proved,
    Assumed,
}

impl Batching {
    /// Every request runs alone. This is the default.
    pub fn off() -> Self {
        Self {
            mode: BatchingMode::Off,
            max_rows: usize::MAX,
        }
    }

    /// Joins requests if the graph [proves](tindra_ir::Graph::check_independent_rows) that their
    /// rows do not affect each other.
    pub fn proved() -> Self {
        let mode = BatchingMode::Proved;
        Self {
            mode,
            ..Self::off()
        }
    }

    /// Joins requests without that proof. If rows do interact, each answer then depends on other
    /// callers' inputs.
    pub fn assumed() -> Self {
        let mode = BatchingMode::Assumed;
        Self {
            mode,
            ..Self::off()
        }
    }

    /// Joins at most so many rows. A request that has more still runs, alone.
    pub fn with_max_rows(self, max_rows: usize) -> Self {
        Self { max_rows, ..self }
    }
}

impl Default for Batching {
    fn default() -> Self {
        Self::off()
    }
}

/// A request waits while this many of its network, at least as urgent, are running. A worker has
/// threads of its own, so each device gets as many runs as the host's threads would take.
pub(crate) fn most_runs(
    deployment: &Deployment,
    batching: Batching,
    threads: usize,
) -> Option<usize> {
    if batching.mode == BatchingMode::Off {
        return None;
    }
    let replica_sets = deployment
        .stages
        .iter()
        .flat_map(|stage| &stage.replica_sets);
    let devices: BTreeSet<usize> = replica_sets.map(|set| set.device).collect();
    Some(threads * devices.len().max(1))
}

/// The most rows in a batch of a deployment whose rows count as independent. Fails if it still
/// cannot batch.
pub(crate) fn max_rows(deployment: &Deployment, batching: Batching) -> Result<usize> {
    let signature = &deployment.ports.signature;
    let is_divisible = |port: &&Port| {
        matches!(port.ty(), Type::Tensor(_) | Type::Maps(..)) && port.ty().dtype().bits() >= 8
    };
    let mut ports = signature.inputs().iter().chain(signature.outputs());
    if let Some(port) = ports.find(|port| !is_divisible(port)) {
        let problem = format!("{:?} is not a tensor of whole bytes", port.name());
        return Err(Error::invalid(problem));
    }

    let mut max_rows = batching.max_rows;
    for port in signature.inputs() {
        let first = port.ty().shape().and_then(<[Dim]>::first);
        let symbol = first.and_then(Dim::as_symbol);
        let Some(symbol) = symbol.filter(|symbol| !deployment.fixed_symbols.contains(symbol))
        else {
            let problem = format!("input {:?} does not take any number of rows", port.name());
            return Err(Error::invalid(problem));
        };
        max_rows = max_rows.min(deployment.sizes.get(symbol).unwrap_or(usize::MAX));
    }
    if max_rows < 2 {
        return Err(Error::invalid("it is limited to one row"));
    }
    Ok(max_rows)
}

/// What requests must have in common to be joined.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct RowKind {
    /// Each input's sizes but the first. The network fixes their ranks.
    sizes: SmallVec<[usize; 8]>,
    demands: SmallVec<[OutputDemand; 8]>,
}

impl RowKind {
    pub(crate) fn demands(&self) -> &[OutputDemand] {
        &self.demands
    }
}

/// The rows of a request or of a batch.
#[derive(Clone)]
pub(crate) struct Rows {
    pub(crate) kind: RowKind,
    pub(crate) count: usize,
    /// Of the inputs.
    pub(crate) bytes: usize,
}

impl Rows {
    /// `None` unless all inputs of a bound context have equally many rows, and at least one, and it
    /// has no state.
    pub(crate) fn of(context: &Context) -> Option<Self> {
        if context.state.is_some() {
            return None;
        }
        let first = context.bound_inputs.first()?.tensor().ok()?;
        let count = *first.shape().first().filter(|&&count| count > 0)?;
        let mut sizes = SmallVec::new();
        let mut bytes = 0;
        for input in &context.bound_inputs {
            let tensor = input.tensor().ok()?;
            sizes.extend_from_slice(tensor.shape().strip_prefix(&[count])?);
            bytes += tensor.bytes().len();
        }
        let demands = SmallVec::from_slice(&context.demands);
        let kind = RowKind { sizes, demands };
        Some(Self { kind, count, bytes })
    }
}
