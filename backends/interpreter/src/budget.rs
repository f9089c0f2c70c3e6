//! Counts the memory that a run holds, so that it stays within its limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tindra_backend::{Error, Result};

/// One run's memory limit, and how much of it is in use. Nested graphs share their run's.
pub struct Budget {
    limit: usize,
    /// `None` without a limit, so that nothing is counted.
    used: Option<Arc<AtomicUsize>>,
}

/// Some bytes of a [`Budget`], which are given back when this is dropped.
pub struct Charge {
    bytes: usize,
    used: Arc<AtomicUsize>,
}

impl Budget {
    /// A budget of which nothing is used. `usize::MAX` is no limit.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            used: (limit < usize::MAX).then(Arc::default),
        }
    }

    /// Whether there is a limit.
    pub fn is_limited(&self) -> bool {
        self.used.is_some()
    }

    /// Whether there is a limit, and more than half of it is in use.
    pub fn is_half_used(&self) -> bool {
        self.check(self.limit / 2).is_err()
    }

    /// Fails unless so many further bytes would fit.
    pub fn check(&self, bytes: usize) -> Result<()> {
        let Some(used) = &self.used else {
            return Ok(());
        };
        let needed = used.load(Ordering::Relaxed).saturating_add(bytes);
        if needed > self.limit {
            return Err(Error::out_of_memory(needed, self.limit));
        }
        Ok(())
    }

    /// Takes bytes, if they fit. Only the thread that drives the run may call this.
    pub fn charge(&self, bytes: usize) -> Result<Option<Charge>> {
        self.check(bytes)?;
        let Some(used) = self.used.clone() else {
            return Ok(None);
        };
        used.fetch_add(bytes, Ordering::Relaxed);
        Ok(Some(Charge { bytes, used }))
    }
}

impl Charge {
    /// The bytes that it holds.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
