//! The thread that talks to one device of a worker, and dials it again whenever it is lost.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use tokio::runtime::{self, Runtime};
use tokio::sync::oneshot;
use tonic::Streaming;

use super::connection::Connection;
use super::instance::DeviceProgram;
use crate::connector::Dialer;
use crate::sync::{Mutex, lock};
use crate::wire::proto::{self, Reply};
use crate::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

thread_local! {
    static IS_LINK: Cell<bool> = const { Cell::new(false) };
}

/// Runs code that may block: here, unless this is a link's thread.
pub fn off_the_link(work: impl FnOnce() + Send + 'static) {
    if IS_LINK.get() {
        tokio::task::spawn_blocking(work);
    } else {
        work();
    }
}

/// The way to one device of a worker. Dropping it ends the session and the thread, without waiting.
pub struct Link {
    /// The device as it was when first reached.
    pub device: proto::Device,
    /// How many devices the worker has.
    pub worker_devices: usize,
    shared: Arc<LinkState>,
    runtime: runtime::Handle,
    _stop: oneshot::Sender<()>,
}

/// What a link shares with its thread.
struct LinkState {
    dialer: Dialer,
    /// The device's number on the worker.
    index: usize,
    /// The latest, which may be lost.
    connection: Mutex<Arc<Connection>>,
    is_lost: AtomicBool,
    /// By the address of their program.
    programs: Mutex<HashMap<usize, Weak<DeviceProgram>>>,
}

impl Link {
    pub fn open(dialer: Dialer, index: usize) -> Result<Self> {
        let address = dialer.address.clone();
        let (report, reported) = mpsc::channel();
        let run_thread = move || {
            IS_LINK.set(true);
            // On a host without threads, passing on a reply would otherwise run whatever is queued,
            // which may wait for the next reply.
            tindra_pool::delegate_tasks(off_the_link);
            // The name is that of the blocking threads, which run the callers' callbacks.
            let runtime = runtime::Builder::new_current_thread()
                .thread_name("tindra-reply")
                .enable_all()
                .build();
            match runtime {
                Ok(runtime) => serve(&runtime, dialer, index, &report),
                Err(error) => _ = report.send(Err(error.to_string())),
            }
        };
        let thread = std::thread::Builder::new().name("tindra-link".into());
        let link = match thread.spawn(run_thread) {
            Ok(_) => wait(&reported),
            Err(error) => Err(error.to_string()),
        };
        link.map_err(|reason| Error::Unreachable { address, reason })
    }

    pub fn address(&self) -> &str {
        &self.shared.dialer.address
    }

    pub fn connection(&self) -> Arc<Connection> {
        lock(&self.shared.connection).clone()
    }

    /// It also counts as lost while the worker drains, and while programs are loaded again.
    pub fn is_lost(&self) -> bool {
        self.shared.is_lost.load(Relaxed)
    }

    /// The program that is on the device under `key`, or else a new one. It is loaded again after
    /// each loss.
    pub fn place(&self, key: usize, new: impl FnOnce() -> DeviceProgram) -> Arc<DeviceProgram> {
        let mut programs = lock(&self.shared.programs);
        if let Some(placed) = programs.get(&key).and_then(Weak::upgrade) {
            return placed;
        }
        let placed = Arc::new(new());
        programs.retain(|_, other| other.strong_count() > 0);
        programs.insert(key, Arc::downgrade(&placed));
        placed
    }

    pub fn in_background(&self, work: impl FnOnce() + Send + 'static) {
        self.runtime.spawn_blocking(work);
    }

    /// The device as it is now.
    pub fn describe(&self) -> Result<proto::Device> {
        let shared = self.shared.clone();
        let (report, reported) = mpsc::channel();
        let ask = async move {
            let dialer = &shared.dialer;
            let mut worker = dialer.dial().await?;
            let request = dialer.request(proto::DescribeRequest {});
            let description = dialer.with_timeout(worker.describe(request)).await?;
            device_at(&description.get_ref().devices, shared.index)
        };
        self.runtime.spawn(async move { report.send(ask.await) });
        wait(&reported).map_err(|reason| Error::Unreachable {
            address: self.address().to_owned(),
            reason,
        })
    }
}

fn wait<T>(reported: &mpsc::Receiver<Result<T, String>>) -> Result<T, String> {
    tindra_pool::step_aside();
    reported
        .recv()
        .unwrap_or_else(|_| Err("the thread that talks to it has ended".into()))
}

fn device_at(devices: &[proto::Device], index: usize) -> Result<proto::Device, String> {
    devices
        .get(index)
        .cloned()
        .ok_or_else(|| format!("it has no device number {index}"))
}

/// The life of a link's thread: connects, reports the link, and serves it until it is dropped.
fn serve(
    runtime: &Runtime,
    dialer: Dialer,
    index: usize,
    report: &mpsc::Sender<Result<Link, String>>,
) {
    let (stop, stopped) = oneshot::channel();
    let link = match connect(runtime, dialer, index, stop) {
        Ok(link) => link,
        Err(reason) => {
            _ = report.send(Err(reason));
            return;
        }
    };
    let shared = link.shared.clone();
    _ = report.send(Ok(link));
    _ = runtime.block_on(stopped);

    // The thread need no longer watch the worker, so it can run the last callbacks itself.
    IS_LINK.set(false);
    let connection = lock(&shared.connection).clone();
    connection.lose("its device was dropped");
}

/// Opens the first session, and starts the task that keeps one open.
fn connect(
    runtime: &Runtime,
    dialer: Dialer,
    index: usize,
    stop: oneshot::Sender<()>,
) -> Result<Link, String> {
    let (connection, devices, replies) = runtime.block_on(Connection::open(&dialer, index))?;
    let device = device_at(&devices, index)?;
    let shared = Arc::new(LinkState {
        dialer,
        index,
        connection: Mutex::new(connection),
        is_lost: AtomicBool::new(false),
        programs: Mutex::default(),
    });
    // This is a task of its own because waking the future of `block_on` takes a system call.
    let backend = device.backend.clone();
    runtime.spawn(shared.clone().stay_connected(replies, backend));
    Ok(Link {
        device,
        worker_devices: devices.len(),
        shared,
        runtime: runtime.handle().clone(),
        _stop: stop,
    })
}

impl LinkState {
    async fn stay_connected(self: Arc<Self>, mut replies: Streaming<Reply>, backend: String) {
        loop {
            let connection = lock(&self.connection).clone();
            let is_draining = AtomicBool::new(false);
            let receiving = connection.receive(replies, || {
                is_draining.store(true, Relaxed);
                self.is_lost.store(true, Relaxed);
            });
            // After a loss the programs are loaded again. That needs replies, so it runs beside
            // `receiving`, which alone can end the session.
            let restoring = async {
                if self.is_lost.load(Relaxed) {
                    self.restore().await;
                    self.is_lost.store(is_draining.load(Relaxed), Relaxed);
                }
                std::future::pending().await
            };
            let reason = tokio::select! {
                biased;
                reason = receiving => reason,
                never = restoring => never,
            };
            self.is_lost.store(true, Relaxed);
            connection.lose(&reason);
            replies = self.reconnect(&backend).await;
        }
    }

    /// A program that fails to load keeps its error for its own runs, so that the others can go on.
    async fn restore(&self) {
        let programs: Vec<_> = lock(&self.programs).values().cloned().collect();
        let load = move || {
            for program in programs.iter().filter_map(Weak::upgrade) {
                _ = program.ensure_loaded();
            }
        };
        _ = tokio::task::spawn_blocking(load).await;
    }

    /// Dials, with exponential backoff, until the device is there again with the same backend.
    async fn reconnect(&self, backend: &str) -> Streaming<Reply> {
        let mut pause = FIRST_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
            let Ok((connection, devices, replies)) =
                Connection::open(&self.dialer, self.index).await
            else {
                continue;
            };
            if device_at(&devices, self.index).is_ok_and(|device| device.backend == backend) {
                *lock(&self.connection) = connection;
                return replies;
            }
            connection.lose("it has another backend");
        }
    }
}
