//! Starting and stopping.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};

use crate::net::budget::Budget;
use crate::net::listener::{self, Port};
use crate::repository::Repository;
use crate::shared::{Phase, Shared};
use crate::{Error, Result, ServerBuilder};

/// One thread for the network keeps about this many busy with small models.
const CORES_PER_NETWORK_THREAD: usize = 3;
/// The most threads that parse large bodies, and tokenize urgent texts.
const OFFLOAD_THREADS: usize = 16;

/// A running server. Dropping it stops it at once.
pub struct Server {
    shared: Arc<Shared>,
    address: SocketAddr,
    /// It ends when the server has stopped.
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Starts from the default settings, with no models.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }

    pub(crate) fn start(builder: ServerBuilder, address: &str) -> Result<Self> {
        let cannot_start = |error| Error::Network(format!("cannot start the server: {error}"));
        // The port is reserved first, so that a mistake shows before the models have loaded.
        let port = Port::reserve(address, &builder)?;
        let limits = builder.limits;
        let most_buffered = limits
            .buffered_bytes
            .max(limits.body_bytes.saturating_mul(8));
        let shared = Arc::new(Shared {
            repository: Repository::open(&builder)?,
            allows_loading: builder.allows_loading,
            token: builder.token.clone(),
            limits,
            budget: Arc::new(Budget::new(most_buffered)),
            tokenizers: Arc::new(Semaphore::new(network_threads())),
            connections: 0.into(),
            responses: Default::default(),
            phase: watch::Sender::new(Phase::Serving),
        });

        // The caller may be inside an async runtime, where ours could be neither run nor dropped.
        let (report, started) = mpsc::channel();
        let theirs = shared.clone();
        let serve = move || {
            if let Err(error) = run(&theirs, &builder, port, &report) {
                _ = report.send(Err(error));
            }
        };
        let thread = thread::Builder::new().name("tindra-server".into());
        let thread = thread.spawn(serve).map_err(cannot_start)?;
        let address = started
            .recv()
            .unwrap_or_else(|e| Err(std::io::Error::other(e)));
        Ok(Self {
            shared,
            address: address.map_err(cannot_start)?,
            thread: Some(thread),
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Fails readiness, goes on serving for the [delay](ServerBuilder::drain_delay), and then
    /// closes the port and lets open requests finish. This does not wait.
    pub fn drain(&self) {
        self.shared.advance(Phase::Leaving);
    }

    /// Blocks until it has stopped.
    pub fn wait(mut self) {
        self.join();
    }

    /// Closes the port now, and waits for open requests.
    pub fn shut_down(self) {
        self.shared.advance(Phase::Draining);
        self.wait();
    }

    fn join(&mut self) {
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.advance(Phase::Stopped);
        self.join();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}

/// The server's own thread. It reports the address as soon as it listens.
fn run(
    shared: &Arc<Shared>,
    builder: &ServerBuilder,
    port: Port,
    report: &mpsc::Sender<std::io::Result<SocketAddr>>,
) -> std::io::Result<()> {
    let runtime = network_runtime()?;
    let context = runtime.enter();
    if builder.drains_on_signal {
        runtime.spawn(drain_on_signal(shared.clone())?);
    }
    let _keeps_watching = watch_models(shared, builder.poll_interval)?;
    let listener = port.listen()?;
    _ = report.send(listener.address());
    drop(context);

    runtime.block_on(async {
        let stopping = stop_in_steps(shared, builder.drain_delay, builder.drain_limit);
        // On a thread of the runtime, so that a new connection needs no further wake-up.
        let serving = tokio::spawn(listener::serve(listener, shared.clone()));
        tokio::select! {
            _ = serving => {}
            () = stopping => {}
            () = shared.reached(Phase::Stopped) => {}
        }
    });
    shared.advance(Phase::Stopped);
    runtime.shutdown_timeout(Duration::from_secs(1));
    tracing::info!("stopped");
    Ok(())
}

fn network_threads() -> usize {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    cores.div_ceil(CORES_PER_NETWORK_THREAD)
}

fn network_runtime() -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(network_threads())
        .max_blocking_threads(network_threads() + OFFLOAD_THREADS)
        .thread_name("tindra-network")
        .enable_all()
        .build()
}

/// Ends when the time for open requests is up.
async fn stop_in_steps(shared: &Shared, delay: Duration, limit: Duration) {
    shared.reached(Phase::Leaving).await;
    tracing::info!("draining");
    _ = tokio::time::timeout(delay, shared.reached(Phase::Draining)).await;
    shared.advance(Phase::Draining);
    tokio::time::sleep(limit).await;
    tracing::warn!("giving up on open requests");
}

/// Looks for changes until the result is dropped. Nobody waits for the thread, which may be in the
/// middle of a long load.
fn watch_models(shared: &Arc<Shared>, interval: Option<Duration>) -> std::io::Result<impl Sized> {
    let (keeps_watching, stopped) = mpsc::channel::<()>();
    let shared = Arc::downgrade(shared);
    let pause = interval.unwrap_or(Duration::from_secs(1));
    let watch = move || {
        while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let Some(shared) = shared.upgrade() else {
                return;
            };
            if interval.is_some() {
                shared.repository.poll();
            }
            shared.repository.free_retired();
        }
    };
    thread::Builder::new()
        .name("tindra-models".into())
        .spawn(watch)?;
    Ok(keeps_watching)
}

fn drain_on_signal(shared: Arc<Shared>) -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let (mut terminate, mut interrupt) = {
        use tokio::signal::unix::{SignalKind, signal};
        (
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        )
    };
    #[cfg(windows)]
    let (mut terminate, mut interrupt) = (
        tokio::signal::windows::ctrl_break()?,
        tokio::signal::windows::ctrl_c()?,
    );
    Ok(async move {
        // Whoever presses Ctrl-C has no load balancer to wait for.
        shared.advance(tokio::select! {
            _ = terminate.recv() => Phase::Leaving,
            _ = interrupt.recv() => Phase::Draining,
        });
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        shared.advance(Phase::Stopped);
    })
}
