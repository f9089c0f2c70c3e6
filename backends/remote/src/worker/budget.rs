//! Bytes that are counted against a limit before they are allocated.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tindra_backend::{Error, Result};

/// A limit in bytes, and how much of it the live [`Charge`]s take.
pub struct MemoryBudget {
    pub limit: usize,
    used: AtomicUsize,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: AtomicUsize::new(0),
        })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn empty_charge(self: &Arc<Self>) -> Charge {
        Charge {
            budget: self.clone(),
            bytes: 0,
        }
    }
}

/// Bytes of a budget, which dropping it gives back.
pub struct Charge {
    budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes it a charge of `bytes`. If that would exceed the limit, nothing changes.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let limit = self.budget.limit;
        let used_after = |used: usize| (used - self.bytes).saturating_add(bytes);
        let resized = self.budget.used.fetch_update(Relaxed, Relaxed, |used| {
            let total = used_after(used);
            (total <= limit).then_some(total)
        });
        if let Err(used) = resized {
            return Err(Error::out_of_memory(used_after(used), limit));
        }
        self.bytes = bytes;
        Ok(())
    }

    /// Moves up to `bytes` into a charge of their own.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self {
            budget: self.budget.clone(),
            bytes,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// What devices without a limit may take together: three quarters of the machine's or the
/// container's memory, or of 16 GiB where the system does not tell.
pub fn machine_memory() -> usize {
    let mut bytes = installed_memory().unwrap_or(16 << 30);
    // A container's limit, in versions 2 and 1 of cgroups.
    for path in [
        "/sys/fs/cgroup/memory.max",
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
    ] {
        if let Ok(text) = std::fs::read_to_string(path)
            && let Ok(limit) = text.trim().parse()
        {
            bytes = bytes.min(limit);
        }
    }
    crate::wire::size(bytes / 4 * 3)
}

/// In bytes, from the line `MemTotal: 16384 kB` that Linux provides.
fn installed_memory() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let (_, rest) = text.split_once("MemTotal:")?;
    let kib: u64 = rest.split_whitespace().next()?.parse().ok()?;
    Some(kib.saturating_mul(1024))
}
