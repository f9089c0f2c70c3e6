//! The worker: devices behind a socket.
//!
//! One thread does all the network I/O. It hands runs, by priority, to a pool that all clients
//! share, and gives each load a thread of its own. Whatever a client makes the worker hold is
//! charged to a memory budget before it is allocated.
//!
//! A request comes from `server` to `dispatch`, which passes it to `runs`, `models` or `peers`.
//! They keep their results in the client's `session`, and answer through the request's `call`.

mod builder;
mod call;
mod device;
mod dispatch;
mod import;
mod loading_memory;
mod machine;
mod models;
mod operands;
mod peers;
mod program;
mod runs;
mod server;
mod session;
mod sockets;
mod upload;
mod values;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;

pub use builder::WorkerBuilder;
pub(crate) use peers::allows;
use server::{Phase, WorkerState};

/// Serves devices to other processes. Dropping it cuts its clients off; [shutting it
/// down](Self::shut_down) drains it.
pub struct Worker {
    address: SocketAddr,
    state: Arc<WorkerState>,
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
        self.state.advance(Phase::Draining);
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
        self.state.advance(Phase::Stopped);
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
