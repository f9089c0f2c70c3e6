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
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::{Stream, StreamExt};
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::InterceptorLayer;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Response, Status, Streaming};
use tonic_health::ServingStatus;

use super::ledger::{Charge, Ledger};
use super::peers::{self, Peers};
use super::session::{self, Session};
use super::station::Station;
use crate::sync::Mutex;
use crate::wire::proto::worker_server::{self, SERVICE_NAME, WorkerServer};
use crate::wire::proto::{self, Failure, Reply, Request, failure::Code};
use crate::wire::{LARGEST_REQUEST, Outbox};

const MOST_SESSIONS: u32 = 1024;
const MOST_LOADS: usize = 4;
/// For the records of requests, tensors and nodes, which are no device's memory.
const BOOKKEEPING: usize = 2 << 30;
/// How long requests that were sent before the notice of draining have to arrive.
const GRACE: Duration = Duration::from_millis(500);
/// Importing recurses into nested graphs and functions.
const LOADING_STACK: usize = 8 << 20;

pub type Rewrite = Box<dyn Fn(Graph) -> Graph + Send + Sync>;
pub type Key = [u8; 16];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    /// Clients have been told, and no session is opened.
    Draining,
    /// No new work is taken, and each session ends once it is idle.
    Closing,
    Stopped,
}

pub struct Shared {
    pub stations: Vec<Arc<Station>>,
    pub pool: Pool,
    pub rewrite: Rewrite,
    pub peers: Peers,
    pub sessions: Mutex<HashMap<Key, Weak<Session>>>,
    pub loads: Arc<Semaphore>,
    seats: Arc<Semaphore>,
    bookkeeping: Arc<Ledger>,
    phase: watch::Sender<Phase>,
}

impl Shared {
    pub fn new(stations: Vec<Arc<Station>>, pool: Pool, rewrite: Rewrite, peers: Peers) -> Self {
        let (loads, seats) = (
            Semaphore::new(MOST_LOADS).into(),
            Semaphore::new(MOST_SESSIONS as usize).into(),
        );
        let (bookkeeping, phase) = (Ledger::new(BOOKKEEPING), watch::Sender::new(Phase::Serving));
        Self {
            stations,
            pool,
            rewrite,
            peers,
            sessions: Mutex::default(),
            loads,
            seats,
            bookkeeping,
            phase,
        }
    }

    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub fn advance(&self, to: Phase) {
        self.phase.send_modify(|phase| *phase = to.max(*phase));
    }

    pub async fn reach(&self, wanted: Phase) {
        _ = self
            .phase
            .subscribe()
            .wait_for(|phase| *phase >= wanted)
            .await;
    }

    pub fn describe(&self) -> proto::Description {
        let devices = self
            .stations
            .iter()
            .map(|station| station.describe())
            .collect();
        proto::Description {
            devices,
            peers: self.peers.patterns.clone(),
        }
    }

    /// Counts a kilobyte for each of so many requests, tensors or nodes, and `bytes` besides.
    pub fn record(&self, things: usize, bytes: usize) -> Result<Charge, Failure> {
        let mut charge = self.bookkeeping.open();
        let full = |_| {
            Failure::new(
                Code::TooLarge,
                "the worker holds too many requests, tensors and nodes",
            )
        };
        charge
            .resize(things.saturating_mul(1024).saturating_add(bytes))
            .map_err(full)?;
        Ok(charge)
    }
}

type Replies = Pin<Box<dyn Stream<Item = Result<Reply, Status>> + Send>>;

struct Service(Arc<Shared>);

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
        let full =
            |_| Status::resource_exhausted(format!("it has {MOST_SESSIONS} sessions already"));
        let seat = self.0.seats.clone().try_acquire_owned().map_err(full)?;
        let ((outbox, outgoing), (end, mut ended)) = (Outbox::open(), oneshot::channel());
        let shared = self.0.clone();
        tokio::spawn(async move {
            _ = end.send(session::serve(shared, requests.into_inner(), &outbox).await);
            outbox.close();
        });
        // The seat is kept until the last reply has left, which is what draining waits for.
        let status = tokio_stream::once(()).filter_map(move |()| {
            let _seat = &seat;
            ended.try_recv().ok()?.err().map(Err)
        });
        Ok(Response::new(Box::pin(outgoing.map(Ok).chain(status))))
    }

    async fn fetch(
        &self,
        source: tonic::Request<proto::Source>,
    ) -> Result<Response<Replies>, Status> {
        Ok(Response::new(Box::pin(
            peers::serve(&self.0, source.get_ref()).map(Ok),
        )))
    }
}

pub struct Listener {
    pub shared: Arc<Shared>,
    pub server: Server,
    pub authorization: Option<MetadataValue<Ascii>>,
    pub drain_limit: Duration,
    pub drains_on_signal: bool,
}

impl Listener {
    /// Reports once whether it has started, and returns when it has stopped.
    pub fn serve(self, socket: TcpListener, report: &mpsc::Sender<io::Result<()>>) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let outcome = runtime
            .thread_name("tindra-load")
            .thread_stack_size(LOADING_STACK)
            .enable_all()
            .build();
        let outcome = outcome.and_then(|runtime| {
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
            shared,
            server,
            authorization,
            drain_limit,
            drains_on_signal,
        } = self;
        socket.set_nonblocking(true)?;
        let incoming =
            TcpIncoming::from(tokio::net::TcpListener::from_std(socket)?).with_nodelay(Some(true));
        if drains_on_signal {
            tokio::spawn(obey_signals(shared.clone())?);
        }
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
                WorkerServer::new(Service(shared.clone()))
                    .max_decoding_message_size(LARGEST_REQUEST),
            )
            .serve_with_incoming_shutdown(incoming, async { _ = closed.await });
        let serving = tokio::spawn(serving);
        _ = report.send(Ok(()));

        let drain = async {
            shared.reach(Phase::Draining).await;
            for service in ["", SERVICE_NAME] {
                health
                    .set_service_status(service, ServingStatus::NotServing)
                    .await;
            }
            let until_empty = || shared.seats.acquire_many(MOST_SESSIONS);
            _ = timeout(GRACE, until_empty()).await;
            shared.advance(Phase::Closing);
            _ = timeout(drain_limit, until_empty()).await;
            drop(close);
            // Connections close once their last bytes are out. One that watches our health would
            // stay for ever.
            tokio::select! { _ = serving => {}, () = sleep(4 * GRACE) => {} }
        };
        tokio::select! { () = drain => {}, () = shared.reach(Phase::Stopped) => {} }
        Ok(())
    }
}

fn authorize(
    request: tonic::Request<()>,
    wanted: Option<&MetadataValue<Ascii>>,
) -> Result<tonic::Request<()>, Status> {
    match (wanted, request.metadata().get("authorization")) {
        (None, _) => Ok(request),
        (Some(wanted), Some(given)) if given.as_bytes().ct_eq(wanted.as_bytes()).into() => {
            Ok(request)
        }
        (Some(_), Some(_)) => Err(Status::unauthenticated("the token is wrong")),
        (Some(_), None) => Err(Status::unauthenticated("it needs a token")),
    }
}

/// The handlers are in place when this returns.
fn obey_signals(shared: Arc<Shared>) -> io::Result<impl Future<Output = ()>> {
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
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            shared.advance(phase);
        }
    })
}
