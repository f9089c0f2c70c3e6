//! Bounds the memory that requests and answers take, over all connections.
//!
//! The first bytes of each request come from a reserve, and the rest from the main share. So large
//! uploads and answers cannot shut out small, urgent requests.

use std::sync::{Arc, Mutex};

use crate::failure::{Answer, Failure};
use crate::shared::lock;

/// What each request may take from the reserve.
const RESERVED_BYTES: usize = 64 << 10;
/// The reserve is one part in so many of the budget.
const RESERVE_PARTS: usize = 8;

pub(crate) struct Budget {
    limits: Shares,
    used: Mutex<Shares>,
}

#[derive(Clone, Copy, Default)]
struct Shares {
    reserve: usize,
    main: usize,
}

impl Shares {
    /// Where so many bytes of one request come from.
    fn of(bytes: usize) -> Self {
        let reserve = bytes.min(RESERVED_BYTES);
        let main = bytes - reserve;
        Self { reserve, main }
    }

    /// With one request's bytes changed.
    fn after(self, old: Self, new: Self) -> Self {
        Self {
            reserve: self.reserve - old.reserve + new.reserve,
            main: (self.main - old.main).saturating_add(new.main),
        }
    }
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        let reserve = (limit / RESERVE_PARTS).max(RESERVED_BYTES);
        let main = limit.saturating_sub(reserve);
        Self {
            limits: Shares { reserve, main },
            used: Mutex::default(),
        }
    }

    pub(crate) fn used(&self) -> usize {
        let used = lock(&self.used);
        used.reserve + used.main
    }

    pub(crate) fn open(self: &Arc<Self>) -> Charge {
        Charge {
            budget: self.clone(),
            bytes: Mutex::new(0),
        }
    }
}

/// One request's share, which is given back when it is dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: Mutex<usize>,
}

impl Charge {
    /// Asks for memory that is about to be taken.
    pub(crate) fn add(&self, more: usize) -> Answer<()> {
        let limits = self.budget.limits;
        let mut bytes = lock(&self.bytes);
        let total = bytes.saturating_add(more);
        let (old, new) = (Shares::of(*bytes), Shares::of(total));
        if new.main > limits.main {
            return Err(Failure::too_large(format_args!(
                "the request takes {total} bytes, but the server holds at most {}",
                limits.main
            )));
        }
        let mut used = lock(&self.budget.used);
        let after = used.after(old, new);
        let is_reserve_full = new.reserve > old.reserve && after.reserve > limits.reserve;
        if is_reserve_full || (new.main > old.main && after.main > limits.main) {
            let problem = "the server holds as many bytes of requests as it may; try again later";
            return Err(Failure::overloaded(problem));
        }
        *used = after;
        *bytes = total;
        Ok(())
    }

    /// Counts the memory of an answer, which has been taken already.
    pub(crate) fn note(&self, more: usize) {
        self.change(|bytes| bytes + more);
    }

    /// Counts an answer, unless it is large and others already fill the budget. Otherwise small
    /// requests for large answers could take any amount.
    pub(crate) fn keep_answer(&self, more: usize) -> Answer<()> {
        let is_full = lock(&self.budget.used).main > self.budget.limits.main;
        if is_full && more > RESERVED_BYTES {
            let problem = "the server holds as many bytes of answers as it may; try again later";
            return Err(Failure::overloaded(problem));
        }
        self.note(more);
        Ok(())
    }

    /// Gives everything back.
    pub(crate) fn clear(&self) {
        self.change(|_| 0);
    }

    fn change(&self, new: impl FnOnce(usize) -> usize) {
        let mut bytes = lock(&self.bytes);
        let old = Shares::of(*bytes);
        *bytes = new(*bytes);
        let mut used = lock(&self.budget.used);
        *used = used.after(old, Shares::of(*bytes));
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.clear();
    }
}
