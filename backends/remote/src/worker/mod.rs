//! The worker: devices behind a socket.
//!
//! One thread does all the talking. It hands runs to a pool that every client shares, by priority,
//! and loads to threads of their own. Whatever a client makes it hold is first charged to a ledger.

mod builder;
mod call;
mod ledger;
mod models;
mod peers;
mod runs;
mod server;
mod session;
mod station;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;

pub use builder::WorkerBuilder;
pub(crate) use peers::allows;
use server::{Phase, Shared};

/// Serves devices to other processes. Dropping it cuts its clients off; [shutting it
/// down](Self::shut_down) drains it.
pub struct Worker {
    address: SocketAddr,
    shared: Arc<Shared>,
    /// `None` once it has ended.
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// Starts from the default settings, with no devices.
    pub fn builder() -> WorkerBuilder {
        WorkerBuilder::default()
    }

    /// Where it listens, with the port that was picked if it was given 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Tells its clients to turn elsewhere, finishes the requests that it has, and ends.
    pub fn shut_down(self) {
        self.shared.advance(Phase::Draining);
        self.wait();
    }

    /// Serves until it has [drained on a signal](WorkerBuilder::drain_on_signal).
    pub fn wait(mut self) {
        self.join();
    }

    fn join(&mut self) {
        if let Some(thread) = self.thread.take() {
            // The panic hook has reported any panic.
            drop(thread.join());
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.advance(Phase::Stopped);
        self.join();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}
