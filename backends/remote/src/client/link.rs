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
use super::instance::Placed;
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

/// Dropping it ends the session and the thread, without waiting.
pub struct Link {
    /// As it was when first reached.
    pub device: proto::Device,
    pub siblings: usize,
    shared: Arc<Shared>,
    runtime: runtime::Handle,
    _stop: oneshot::Sender<()>,
}

struct Shared {
    dialer: Dialer,
    index: usize,
    /// The latest, which may be lost.
    connection: Mutex<Arc<Connection>>,
    is_lost: AtomicBool,
    /// By the address of their program.
    programs: Mutex<HashMap<usize, Weak<Placed>>>,
}

impl Link {
    pub fn open(dialer: Dialer, index: usize) -> Result<Self> {
        let (address, (report, reported)) = (dialer.address.clone(), mpsc::channel());
        let thread = std::thread::Builder::new()
            .name("tindra-link".into())
            .spawn(move || {
                IS_LINK.set(true);
                match runtime::Builder::new_current_thread()
                    .thread_name("tindra-reply")
                    .enable_all()
                    .build()
                {
                    Ok(runtime) => serve(&runtime, dialer, index, &report),
                    Err(error) => _ = report.send(Err(error.to_string())),
                }
            });
        let link = thread
            .map_err(|error| error.to_string())
            .and_then(|_| wait(&reported));
        link.map_err(|reason| Error::Unreachable { address, reason })
    }

    pub fn address(&self) -> &str {
        &self.shared.dialer.address
    }

    pub fn connection(&self) -> Arc<Connection> {
        lock(&self.shared.connection).clone()
    }

    /// Also while the worker drains, and while programs are loaded again.
    pub fn is_lost(&self) -> bool {
        self.shared.is_lost.load(Relaxed)
    }

    /// The program that is on the device under `key`, or else a new one. It is loaded again after
    /// each loss.
    pub fn place(&self, key: usize, new: impl FnOnce() -> Placed) -> Arc<Placed> {
        let mut programs = lock(&self.shared.programs);
        programs
            .get(&key)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let placed = Arc::new(new());
                programs.retain(|_, other| other.strong_count() > 0);
                programs.insert(key, Arc::downgrade(&placed));
                placed
            })
    }

    pub fn in_background(&self, work: impl FnOnce() + Send + 'static) {
        self.runtime.spawn_blocking(work);
    }

    /// The device as it is now.
    pub fn describe(&self) -> Result<proto::Device> {
        let (shared, (report, reported)) = (self.shared.clone(), mpsc::channel());
        let ask = async move {
            let (dialer, mut worker) = (&shared.dialer, shared.dialer.dial().await?);
            let description = dialer
                .in_time(worker.describe(dialer.request(proto::DescribeRequest {})))
                .await?;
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

fn serve(
    runtime: &Runtime,
    dialer: Dialer,
    index: usize,
    report: &mpsc::Sender<Result<Link, String>>,
) {
    let opened = runtime.block_on(Connection::open(&dialer, index));
    let (device, (connection, devices, replies)) =
        match opened.and_then(|all| Ok((device_at(&all.1, index)?, all))) {
            Ok(opened) => opened,
            Err(reason) => return drop(report.send(Err(reason))),
        };
    let (connection, is_lost, programs) = (
        Mutex::new(connection),
        AtomicBool::new(false),
        Mutex::default(),
    );
    let shared = Arc::new(Shared {
        dialer,
        index,
        connection,
        is_lost,
        programs,
    });
    // As a task, it is woken without a system call, which the future of `block_on` is not.
    runtime.spawn(
        shared
            .clone()
            .stay_connected(replies, device.backend.clone()),
    );
    let ((_stop, stopped), siblings) = (oneshot::channel(), devices.len());
    _ = report.send(Ok(Link {
        device,
        siblings,
        shared: shared.clone(),
        runtime: runtime.handle().clone(),
        _stop,
    }));
    _ = runtime.block_on(stopped);
    // The thread has nothing left to notice, so it may as well run the last callbacks.
    IS_LINK.set(false);
    let connection = lock(&shared.connection).clone();
    connection.lose("its device was dropped");
}

impl Shared {
    async fn stay_connected(self: Arc<Self>, mut replies: Streaming<Reply>, backend: String) {
        loop {
            let connection = lock(&self.connection).clone();
            let is_draining = AtomicBool::new(false);
            let receiving = connection.receive(replies, || {
                is_draining.store(true, Relaxed);
                self.is_lost.store(true, Relaxed);
            });
            let restoring = async {
                if self.is_lost.load(Relaxed) {
                    self.restore().await;
                    self.is_lost.store(is_draining.load(Relaxed), Relaxed);
                }
                std::future::pending().await
            };
            let reason =
                tokio::select! { biased; reason = receiving => reason, never = restoring => never };
            self.is_lost.store(true, Relaxed);
            connection.lose(&reason);
            replies = self.reconnect(&backend).await;
        }
    }

    /// A program that fails to load keeps its error for its own runs, so that the others can go on.
    async fn restore(&self) {
        let programs: Vec<_> = lock(&self.programs).values().cloned().collect();
        let load = move || {
            programs
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|placed| _ = placed.ensure_loaded())
        };
        _ = tokio::task::spawn_blocking(load).await;
    }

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
