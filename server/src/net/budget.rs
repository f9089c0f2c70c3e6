//! Bounds the memory that requests and answers take, over all connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::failure::{Answer, Failure};

/// A request above this size may not use the last eighth of the budget, so that large uploads leave
/// room for small, urgent requests.
const SMALL_REQUEST: usize = 1 << 20;

pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        let used = 0.into();
        Self { limit, used }
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn open(self: &Arc<Self>) -> Charge {
        Charge {
            budget: self.clone(),
            bytes: 0.into(),
        }
    }
}

/// One request's share, which is given back when it is dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

impl Charge {
    /// Asks for memory that is about to be taken.
    pub(crate) fn add(&self, bytes: usize) -> Answer<()> {
        let Budget { limit, used } = &*self.budget;
        let own = self.bytes.load(Relaxed).saturating_add(bytes);
        let allowed = match own {
            ..=SMALL_REQUEST => *limit,
            _ => limit - limit / 8,
        };
        if own > allowed {
            return Err(Failure::too_large(format_args!(
                "the request takes {own} bytes, but the server holds at most {allowed}"
            )));
        }
        let with_more = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= allowed);
        if used.fetch_update(Relaxed, Relaxed, with_more).is_err() {
            let problem = "the server holds as many bytes of requests as it may; try again later";
            return Err(Failure::overloaded(problem));
        }
        self.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    /// Counts memory that has been taken already.
    pub(crate) fn note(&self, bytes: usize) {
        self.budget.used.fetch_add(bytes, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    /// Gives everything back.
    pub(crate) fn clear(&self) {
        let bytes = self.bytes.swap(0, Relaxed);
        self.budget.used.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.clear();
    }
}
