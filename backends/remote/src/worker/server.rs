//! The gRPC services, and a worker's life from listening to having drained.

use std::collections::HashMap;
use std::io;
use std::net::TcpListener;
use std::pin::Pin;
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use subtle::ConstantTimeEq;
use tindra_ir::Graph;
use tindra_pool::Pool;
use tindra_pool::memory::MemoryBudget;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::timeout;
use tokio_stream::{Stream, StreamExt};
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::InterceptorLayer;
use tonic::transport::Server;
use tonic::{Response, Status, Streaming};
use tonic_health::ServingStatus;

use super::device::ServedDevice;
use super::peers::{self, Peers};
use super::session::Session;
use super::{dispatch, sockets};
use crate::sync::Mutex;
use crate::wire::proto::worker_server::{self, SERVICE_NAME, WorkerServer};
use crate::wire::proto::{self, Reply, Request};
use crate::wire::{LARGEST_REQUEST, Outbox};

const MOST_SESSIONS: u32 = 1024;
const MOST_LOADS: usize = 4;
/// The allowance for what is neither tensors nor arenas, beside the devices' memory. It is small if
/// each device was given a limit, since the process is then meant to stay near their sum.
const BOOKKEEPING: usize = 2 << 30;
const LIMITED_BOOKKEEPING: usize = 32 << 20;
/// How long requests that were sent before the notice of draining have to arrive.
const GRACE: Duration = Duration::from_millis(500);
/// Importing recurses into nested graphs and functions.
const LOADING_STACK: usize = 8 << 20;

pub type Rewrite = Box<dyn Fn(Graph) -> Graph + Send + Sync>;
/// The secret by which other sessions and workers name a session, to fetch its values.
pub type SessionKey = [u8; 16];

/// How far a worker is in shutting down. It only ever moves forward.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    /// Clients have been told, and no session is opened.
    Draining,
    /// No new work is taken, and each session ends once it is idle.
    Closing,
    Stopped,
}

/// What all the sessions of a worker share.
pub struct WorkerState {
    pub devices: Vec<Arc<ServedDevice>>,
    pub pool: Pool,
    pub rewrite: Rewrite,
    pub peers: Peers,
    pub sessions: Mutex<HashMap<SessionKey, Weak<Session>>>,
    pub load_permits: Arc<Semaphore>,
    /// Held while a model is imported.
    pub importing: Mutex<()>,
    session_permits: Arc<Semaphore>,
    pub bookkeeping: Arc<MemoryBudget>,
    phase: watch::Sender<Phase>,
}

impl WorkerState {
    pub fn new(
        devices: Vec<Arc<ServedDevice>>,
        pool: Pool,
        rewrite: Rewrite,
        peers: Peers,
    ) -> Self {
        let bookkeeping = if devices.iter().all(|device| device.is_limited()) {
            LIMITED_BOOKKEEPING
        } else {
            BOOKKEEPING
        };
        Self {
            devices,
            pool,
            rewrite,
            peers,
            sessions: Mutex::default(),
            load_permits: Arc::new(Semaphore::new(MOST_LOADS)),
            session_permits: Arc::new(Semaphore::new(MOST_SESSIONS as usize)),
            bookkeeping: MemoryBudget::new(bookkeeping),
            importing: Mutex::default(),
            phase: watch::Sender::new(Phase::Serving),
        }
    }

    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub fn advance(&self, to: Phase) {
        self.phase.send_modify(|phase| *phase = to.max(*phase));
    }

    /// Waits until the worker is in this phase, or a later one.
    pub async fn until_phase(&self, wanted: Phase) {
        let mut phases = self.phase.subscribe();
        _ = phases.wait_for(|phase| *phase >= wanted).await;
    }

    pub fn describe(&self) -> proto::Description {
        let devices = self
            .devices
            .iter()
            .map(|device| device.describe())
            .collect();
        proto::Description {
            devices,
            peers: self.peers.patterns.clone(),
        }
    }
}

type Replies = Pin<Box<dyn Stream<Item = Result<Reply, Status>> + Send>>;

struct Service(Arc<WorkerState>);

#[tonic::async_trait]
impl worker_server::Worker for Service {
    type SessionStream = Replies;
    type FetchStream = Replies;

    async fn describe(
        &self,
        _: tonic::Request<proto::DescribeRequest>,
    ) -> Result<Response<proto::Description>, Status> {
        Ok(Response::new(self.0.describe()))
    }

    async fn session(
        &self,
        requests: tonic::Request<Streaming<Request>>,
    ) -> Result<Response<Replies>, Status> {
        if self.0.phase() > Phase::Serving {
            return Err(Status::unavailable("it is shutting down"));
        }
        let Ok(permit) = self.0.session_permits.clone().try_acquire_owned() else {
            return Err(Status::resource_exhausted(format!(
                "it has {MOST_SESSIONS} sessions already"
            )));
        };

        // A task serves the requests, and posts the replies to the outbox.
        let (outbox, replies) = Outbox::open();
        let (send_outcome, mut outcome) = oneshot::channel();
        let worker = self.0.clone();
        tokio::spawn(async move {
            let outcome = dispatch::serve(worker, requests.into_inner(), &outbox).await;
            _ = send_outcome.send(outcome);
            outbox.close();
        });

        // After the last reply comes the session's error, if it has one.
        let final_error = tokio_stream::once(()).filter_map(move |()| {
            // Draining waits for the permits, so this one is held until the last reply has left.
            let _permit = &permit;
            match outcome.try_recv() {
                Ok(Err(status)) => Some(Err(status)),
                _ => None,
            }
        });
        Ok(Response::new(Box::pin(replies.map(Ok).chain(final_error))))
    }

    async fn fetch(
        &self,
        source: tonic::Request<proto::Source>,
    ) -> Result<Response<Replies>, Status> {
        let replies = peers::serve(&self.0, source.get_ref());
        Ok(Response::new(Box::pin(replies.map(Ok))))
    }
}

pub struct Listener {
    pub worker: Arc<WorkerState>,
    pub server: Server,
    pub authorization: Option<MetadataValue<Ascii>>,
    pub patience: Duration,
    pub drain_limit: Duration,
    pub drains_on_signal: bool,
}

impl Listener {
    /// Reports once whether it has started, and returns when it has stopped.
    pub fn serve(self, socket: TcpListener, report: &mpsc::Sender<io::Result<()>>) {
        // The name and the stack are those of the blocking threads, on which models load.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .thread_name("tindra-load")
            .thread_stack_size(LOADING_STACK)
            .enable_all()
            .build();
        let outcome = runtime.and_then(|runtime| {
            let outcome = runtime.block_on(self.run(socket, report));
            runtime.shutdown_background();
            outcome
        });
        _ = report.send(outcome);
    }

    async fn run(
        self,
        socket: TcpListener,
        report: &mpsc::Sender<io::Result<()>>,
    ) -> io::Result<()> {
        let Self {
            worker,
            server,
            authorization,
            patience,
            drain_limit,
            drains_on_signal,
        } = self;
        socket.set_nonblocking(true)?;
        let socket = tokio::net::TcpListener::from_std(socket)?;
        let incoming = sockets::accept(socket, patience);
        if drains_on_signal {
            tokio::spawn(obey_signals(worker.clone())?);
        }

        // Start the services, behind the check of the token.
        let (health, health_service) = tonic_health::server::health_reporter();
        health
            .set_service_status(SERVICE_NAME, ServingStatus::Serving)
            .await;
        let (close, closed) = oneshot::channel::<()>();
        let serving = server
            .layer(InterceptorLayer::new(move |request| {
                authorize(request, authorization.as_ref())
            }))
            .add_service(health_service)
            .add_service(
                WorkerServer::new(Service(worker.clone()))
                    .max_decoding_message_size(LARGEST_REQUEST),
            )
            .serve_with_incoming_shutdown(incoming, async { _ = closed.await });
        let serving = tokio::spawn(serving);
        _ = report.send(Ok(()));

        let drain = async {
            worker.until_phase(Phase::Draining).await;
            // The empty name stands for the server as a whole.
            for service in ["", SERVICE_NAME] {
                health
                    .set_service_status(service, ServingStatus::NotServing)
                    .await;
            }

            // Let requests that are on their way arrive, then refuse new ones and finish the rest.
            let until_no_session = || worker.session_permits.acquire_many(MOST_SESSIONS);
            _ = timeout(GRACE, until_no_session()).await;
            worker.advance(Phase::Closing);
            _ = timeout(drain_limit, until_no_session()).await;

            // Connections close once their last bytes are out. One that watches our health would
            // stay for ever, hence the timeout.
            drop(close);
            _ = timeout(4 * GRACE, serving).await;
        };
        tokio::select! {
            () = drain => {}
            () = worker.until_phase(Phase::Stopped) => {}
        }
        Ok(())
    }
}

fn authorize(
    request: tonic::Request<()>,
    wanted: Option<&MetadataValue<Ascii>>,
) -> Result<tonic::Request<()>, Status> {
    let Some(wanted) = wanted else {
        return Ok(request);
    };
    let Some(given) = request.metadata().get("authorization") else {
        return Err(Status::unauthenticated("it needs a token"));
    };
    // Comparing in constant time does not reveal how much of a guess is right.
    let is_right = bool::from(given.as_bytes().ct_eq(wanted.as_bytes()));
    if !is_right {
        return Err(Status::unauthenticated("the token is wrong"));
    }
    Ok(request)
}

/// Returns a task that drains the worker on the first signal, and stops it on the second. The
/// handlers are in place before that task runs.
fn obey_signals(worker: Arc<WorkerState>) -> io::Result<impl Future<Output = ()>> {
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
        for phase in [Phase::Draining, Phase::Stopped] {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            worker.advance(phase);
        }
    })
}
