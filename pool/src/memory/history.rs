//! How much a run asks to borrow.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tindra_backend::Error;
use tindra_backend::ir::{Dim, Graph, Op, Value};

use super::Loan;

/// A program's first guess is one part in so many of its device, up to [`LARGEST_FIRST_GUESS`].
const FIRST_GUESS_PARTS: usize = 16;
const LARGEST_FIRST_GUESS: usize = 256 << 20;

/// What one attempt at a run asks for.
#[derive(Clone, Copy)]
pub struct Demand {
    pub(super) priority: i32,
    /// The bytes that it is known to need.
    pub(super) least: usize,
    /// Those, and a guess at the rest.
    pub(super) wanted: usize,
    /// Whether it waits for all that it wants, rather than start with what is free.
    pub(super) insists: bool,
}

impl Demand {
    /// Wants no more than `bytes`, unless it is known to need them.
    #[must_use]
    pub fn at_most(self, bytes: usize) -> Self {
        Self {
            wanted: self.wanted.min(bytes).max(self.least),
            ..self
        }
    }
}

/// How much the runs of one program have needed, beyond what was known in advance.
pub struct MemoryHistory {
    /// Only a hint, so it is never loom's.
    enough: AtomicUsize,
    first_guess: usize,
    is_planned: bool,
    can_repeat: bool,
}

impl MemoryHistory {
    /// For a program of this graph, on a device with so many bytes. `is_planned` says whether its
    /// runs are expected to need nothing more than is known.
    pub fn new(graph: &Graph, is_planned: bool, device_bytes: usize) -> Self {
        let first_guess = (device_bytes / FIRST_GUESS_PARTS).clamp(1, LARGEST_FIRST_GUESS);
        let can_repeat = !has_users_effects(graph);
        let enough = match (is_planned, can_repeat) {
            (true, true) => 0,
            (true, false) | (false, true) => first_guess,
            (false, false) => usize::MAX,
        };
        Self {
            enough: enough.into(),
            first_guess,
            is_planned,
            can_repeat,
        }
    }

    /// See [`Self::new`].
    pub fn is_planned(&self) -> bool {
        self.is_planned
    }

    /// The first attempt at a run that is known to need `least` bytes.
    pub fn demand(&self, priority: i32, least: usize) -> Demand {
        Demand {
            priority,
            least,
            wanted: least.saturating_add(self.enough.load(Relaxed)),
            // A run that gets only one attempt must have all that it can.
            insists: !self.can_repeat && !self.is_planned,
        }
    }

    /// The next attempt after one that had `loan` and failed, if more memory may help.
    pub fn next_demand(&self, loan: &Loan, error: &Error) -> Option<Demand> {
        let Error::OutOfMemory { needed, limit, .. } = *error else {
            return None;
        };
        if loan.is_largest || !self.can_repeat {
            return None;
        }
        let guess = loan.bytes() - loan.demand.least;
        let shortfall = needed.saturating_sub(limit);
        let more = guess.max(shortfall).max(self.first_guess);
        Some(Demand {
            wanted: loan.bytes().saturating_add(more),
            insists: true,
            ..loan.demand
        })
    }

    /// Notes that a run has succeeded with `loan`.
    pub fn note_success(&self, loan: &Loan) {
        if !self.can_repeat {
            return;
        }
        let guess = loan.bytes() - loan.demand.least;
        if loan.demand.insists {
            self.enough.fetch_max(guess, Relaxed);
        } else {
            // It made do with what was free. This is how one huge request is forgotten, as soon as
            // others have to share.
            self.enough.fetch_min(guess.max(self.first_guess), Relaxed);
        }
    }
}

/// Whether a run may need memory that the shapes of its inputs do not tell: for a size that depends
/// on data, a sequence, or a nested graph.
pub fn has_unplanned_memory(graph: &Graph) -> bool {
    let is_sized = |value| {
        let shape = graph.fact(value).shape();
        shape.is_some_and(|dims| dims.iter().all(Dim::follows_from_inputs))
    };
    let is_flat = |node| graph.op(node).bodies().is_empty();
    !(graph.values().all(is_sized) && graph.nodes().all(is_flat))
}

/// Whether a user's code would notice that a run is repeated. Random numbers are only drawn anew.
fn has_users_effects(graph: &Graph) -> bool {
    graph.nodes().any(|node| match graph.op(node) {
        op @ (Op::Custom(_) | Op::Probe(_)) => op.has_effect(),
        op => op.bodies().iter().any(|body| has_users_effects(body)),
    })
}

/// The size of a tensor, or of all those in a sequence.
pub fn value_bytes(value: &Value) -> usize {
    value.parts().map(|tensor| tensor.bytes().len()).sum()
}
