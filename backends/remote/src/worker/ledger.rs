//! Bytes that are counted against a limit before they are allocated.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tindra_backend::{Error, Result};

pub struct Ledger {
    pub limit: usize,
    used: AtomicUsize,
}

impl Ledger {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: AtomicUsize::new(0),
        })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// A charge of no bytes yet.
    pub fn open(self: &Arc<Self>) -> Charge {
        Charge {
            ledger: self.clone(),
            bytes: 0,
        }
    }
}

/// Bytes of a ledger, which dropping it gives back.
pub struct Charge {
    ledger: Arc<Ledger>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let (limit, total) = (self.ledger.limit, |used: usize| {
            (used - self.bytes).saturating_add(bytes)
        });
        let resized = self.ledger.used.fetch_update(Relaxed, Relaxed, |used| {
            Some(total(used)).filter(|&n| n <= limit)
        });
        resized.map_err(|used| Error::out_of_memory(total(used), limit))?;
        self.bytes = bytes;
        Ok(())
    }

    /// Moves up to `bytes` into a charge of their own.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self {
            ledger: self.ledger.clone(),
            bytes,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.ledger.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// What devices without a limit may take together: three quarters of the machine's or the
/// container's memory, or of 16 GiB where the system does not tell.
pub fn machine_memory() -> usize {
    let read = |path: &str| std::fs::read_to_string(path).ok();
    let installed = read("/proc/meminfo")
        .and_then(|text| {
            text.split_once("MemTotal:")?
                .1
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        })
        .map_or(16 << 30, |kib| kib.saturating_mul(1024));
    let containers = [
        "/sys/fs/cgroup/memory.max",
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
    ];
    let allowed = containers
        .into_iter()
        .filter_map(|path| read(path)?.trim().parse().ok());
    crate::wire::size(allowed.fold(installed, u64::min) / 4 * 3)
}
