//! Bytes that are counted against a limit before they are allocated, and the queue for them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use tindra_backend::{Error, Result};

use super::Demand;
use crate::sync::{Mutex, MutexGuard, lock};

/// A loan leaves one part in so many of the free memory, for the inputs of other requests.
const HEADROOM: usize = 16;

/// A limit in bytes, and how much of it the live [`Charge`]s and [`Loan`]s take.
pub struct MemoryBudget {
    limit: usize,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// Weights and tensors, which may stay for good.
    held: usize,
    /// What runs have borrowed, and will give back.
    lent: usize,
    /// Arenas that are kept for later runs. They count as free, since their owner can free them.
    idle: usize,
    /// What has been given back since [`MemoryBudget::is_time_to_release`] last said yes.
    freed: usize,
    waiters: BTreeMap<WaiterId, Waiter>,
    arrivals: u64,
}

/// A place in the queue. It sorts by priority, then arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaiterId(Reverse<i32>, u64);

struct Waiter {
    demand: Demand,
    then: Box<dyn FnOnce(Result<Loan>) + Send>,
}

/// What came of asking for a loan.
pub enum Borrowed {
    /// The loan, or why there can be none.
    Now(Result<Loan>),
    /// The run is in the queue.
    Later(WaiterId),
}

impl MemoryBudget {
    /// A budget of which nothing is used.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            ledger: Mutex::new(Ledger::default()),
        })
    }

    /// The most bytes that can be charged and lent.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// All that is charged and lent, idle memory included.
    pub fn used(&self) -> usize {
        lock(&self.ledger).used()
    }

    /// What could be charged now.
    pub fn free(&self) -> usize {
        let ledger = lock(&self.ledger);
        self.limit - ledger.held - ledger.lent
    }

    /// Whether idle memory has been promised to others, and so must be freed before they allocate.
    pub fn is_overdrawn(&self) -> bool {
        self.used() > self.limit
    }

    /// Whether the limit could be exceeded by more than `slack` if the allocator has kept all that
    /// was freed. The caller must then [release](super::release_freed_memory) that.
    pub fn is_time_to_release(&self, slack: usize) -> bool {
        let mut ledger = lock(&self.ledger);
        let at_worst = ledger.used().saturating_add(ledger.freed);
        let is_time = at_worst > self.limit.saturating_add(slack);
        if is_time {
            ledger.freed = 0;
        }
        is_time
    }

    /// Charges for bytes that may stay for good.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge> {
        let mut charge = Charge {
            budget: self.clone(),
            bytes: 0,
            is_idle: false,
        };
        charge.resize(bytes)?;
        Ok(charge)
    }

    /// Asks for a loan. If the run has to wait, `then` is called later with the outcome, on the
    /// thread that ends another loan or [withdraws](Self::withdraw) a waiter.
    pub fn borrow(
        self: &Arc<Self>,
        demand: Demand,
        then: impl FnOnce(Result<Loan>) + Send + 'static,
    ) -> Borrowed {
        let mut ledger = lock(&self.ledger);
        ledger.arrivals += 1;
        let id = WaiterId(Reverse(demand.priority), ledger.arrivals);
        // Small loans must not overtake a large one for ever.
        let is_first = ledger.waiters.keys().next().is_none_or(|&first| id < first);
        if (is_first || demand.wanted == 0)
            && let Some(outcome) = self.try_lend(&mut ledger, demand)
        {
            drop(ledger);
            return Borrowed::Now(outcome);
        }
        let then = Box::new(then);
        ledger.waiters.insert(id, Waiter { demand, then });
        Borrowed::Later(id)
    }

    /// Ends a wait with [`Error::Stopped`], unless it is over.
    pub fn withdraw(self: &Arc<Self>, id: WaiterId) {
        let mut ledger = lock(&self.ledger);
        let waiter = ledger.waiters.remove(&id);
        self.serve_waiters(ledger);
        if let Some(waiter) = waiter {
            (waiter.then)(Err(Error::Stopped));
        }
    }

    /// `None` if the demand can be met only once other loans have ended.
    fn try_lend(self: &Arc<Self>, ledger: &mut Ledger, demand: Demand) -> Option<Result<Loan>> {
        let attainable = self.limit - ledger.held;
        if demand.least > attainable {
            let needed = ledger.held.saturating_add(demand.least);
            return Some(Err(Error::out_of_memory(needed, self.limit)));
        }
        let free = attainable - ledger.lent;
        let share_of = |room: usize| room - room.saturating_sub(demand.least) / HEADROOM;
        let largest = share_of(attainable);
        let room = if demand.insists {
            largest
        } else {
            share_of(free)
        };
        let bytes = demand.wanted.min(room).max(demand.least);
        if bytes > free {
            return None;
        }
        ledger.lent += bytes;
        Some(Ok(Loan {
            budget: self.clone(),
            bytes,
            demand,
            is_largest: bytes >= largest,
        }))
    }

    /// Lends to the waiters in turn, for as long as there is memory, and unlocks.
    fn serve_waiters(self: &Arc<Self>, mut ledger: MutexGuard<'_, Ledger>) {
        let mut served = Vec::new();
        while let Some(demand) = ledger.waiters.values().next().map(|first| first.demand)
            && let Some(outcome) = self.try_lend(&mut ledger, demand)
            && let Some((_, waiter)) = ledger.waiters.pop_first()
        {
            served.push((waiter.then, outcome));
        }
        drop(ledger);
        for (then, outcome) in served {
            then(outcome);
        }
    }
}

impl Ledger {
    fn used(&self) -> usize {
        (self.held + self.lent).saturating_add(self.idle)
    }
}

/// Bytes of a budget, which dropping it gives back.
pub struct Charge {
    budget: Arc<MemoryBudget>,
    bytes: usize,
    is_idle: bool,
}

impl Charge {
    /// How many bytes it stands for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes it a charge of `bytes`. If that would exceed the limit, nothing changes.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        debug_assert!(!self.is_idle, "idle memory is only ever freed");
        let limit = self.budget.limit;
        let mut ledger = lock(&self.budget.ledger);
        let held = (ledger.held - self.bytes).saturating_add(bytes);
        let total = held.saturating_add(ledger.lent);
        if total > limit {
            return Err(Error::out_of_memory(total, limit));
        }
        ledger.held = held;
        let freed = self.bytes.saturating_sub(bytes);
        ledger.freed = ledger.freed.saturating_add(freed);
        self.bytes = bytes;
        Ok(())
    }

    /// Moves up to `bytes` into a charge of their own.
    #[must_use]
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self {
            budget: self.budget.clone(),
            bytes,
            is_idle: self.is_idle,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        // Waiters wait for loans, so none is served here, where the caller may hold any lock.
        let mut ledger = lock(&self.budget.ledger);
        if self.is_idle {
            ledger.idle -= self.bytes;
        } else {
            ledger.held -= self.bytes;
        }
        ledger.freed = ledger.freed.saturating_add(self.bytes);
    }
}

/// The memory of one run. Dropping it starts the runs that waited for it, so hold no lock.
pub struct Loan {
    budget: Arc<MemoryBudget>,
    bytes: usize,
    pub(super) demand: Demand,
    /// Whether no larger one could have been had by waiting.
    pub(super) is_largest: bool,
}

impl Loan {
    /// How many bytes the run may use.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Grows to at least `bytes`, if they are free. Returns whether they are.
    pub fn cover(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let mut ledger = lock(&self.budget.ledger);
        let is_free = more <= self.budget.limit - ledger.held - ledger.lent;
        if is_free {
            ledger.lent += more;
            self.bytes += more;
        }
        is_free
    }

    /// Ends the loan, and keeps up to `output_bytes` of it charged. The rest is charged as idle
    /// memory, which `keep_idle` gets before any waiter starts.
    pub fn settle(mut self, output_bytes: usize, keep_idle: impl FnOnce(Charge)) -> Charge {
        let bytes = std::mem::take(&mut self.bytes);
        let output_bytes = output_bytes.min(bytes);
        let charge = |bytes, is_idle| Charge {
            budget: self.budget.clone(),
            bytes,
            is_idle,
        };
        let mut ledger = lock(&self.budget.ledger);
        ledger.lent -= bytes;
        ledger.held += output_bytes;
        ledger.idle += bytes - output_bytes;
        drop(ledger);
        keep_idle(charge(bytes - output_bytes, true));
        charge(output_bytes, false)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut ledger = lock(&self.budget.ledger);
        ledger.lent -= self.bytes;
        ledger.freed = ledger.freed.saturating_add(self.bytes);
        self.budget.serve_waiters(ledger);
    }
}
