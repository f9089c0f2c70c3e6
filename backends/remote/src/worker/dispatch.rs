//! Reads a session's stream of requests, and hands each to the code that serves it.
//!
//! `Get`, `Release` and `Trim` are answered at once. Every other request takes three steps:
//!
//! 1. It is admitted: the tensors that it announces are charged, and then allocated.
//! 2. Its chunks fill those tensors. Messages of other requests may come in between.
//! 3. Once it is whole, it is started.

use std::collections::HashMap;
use std::sync::Arc;

use tindra_backend::Error;
use tonic::{Status, Streaming};

use super::call::{Call, PackedReply, reply_message};
use super::server::{Phase, SessionKey, WorkerState};
use super::session::Session;
use super::values::{KeptValue, TensorCharges};
use super::{models, peers, runs};
use crate::sync::lock;
use crate::wire::proto::{
    self, Empty, Failure, Reply, Request, failure::Code, reply, request::Kind,
};
use crate::wire::{IncomingTensors, Manifest, Outbox, Unpacker, Urgency};

/// A client with this many replies waiting for it is not listened to until it reads some.
const MOST_UNSENT: usize = 4096;

/// Serves a stream to its end, and returns the status that it ends with.
pub async fn serve(
    worker: Arc<WorkerState>,
    mut requests: Streaming<Request>,
    outbox: &Arc<Outbox<Reply>>,
) -> Result<(), Status> {
    let first = tokio::select! {
        first = requests.message() => first?,
        () = worker.until_phase(Phase::Draining) => {
            return Err(Status::unavailable("it is shutting down"));
        }
    };
    let Some(first) = first else { return Ok(()) };
    let guard = open_session(&worker, first, outbox)?;

    // The session ends when the client has finished, the worker has drained, or nobody is left to
    // read the replies.
    tokio::select! {
        biased;
        end = read_requests(&guard.session, &mut requests, outbox) => end,
        status = drain_when_told(&guard.session, outbox) => Err(status),
        () = outbox.until_abandoned() => Ok(()),
    }
}

/// Unregisters a session and stops its requests when its stream ends, however that happens.
struct SessionGuard {
    session: Arc<Session>,
    key: SessionKey,
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        lock(&self.session.worker.sessions).remove(&self.key);
        self.session.stop_all_calls();
    }
}

/// Answers the first request of a stream, which must be `Open`.
fn open_session(
    worker: &Arc<WorkerState>,
    first: Request,
    outbox: &Arc<Outbox<Reply>>,
) -> Result<SessionGuard, Status> {
    let Some(Kind::Open(proto::Open { device: number })) = first.kind else {
        return Err(Status::invalid_argument(
            "the first request of a session must be `open`",
        ));
    };
    let Some(device) = worker.devices.get(number as usize) else {
        return Err(Status::invalid_argument(format!(
            "it has no device number {number}"
        )));
    };

    // Whoever has the key can fetch the session's values, so it must not be guessable.
    let mut key = SessionKey::default();
    getrandom::fill(&mut key)
        .map_err(|error| Status::internal(format!("it has no random numbers: {error}")))?;
    let session = Arc::new(Session::new(worker.clone(), device.clone(), outbox.clone()));
    lock(&worker.sessions).insert(key, Arc::downgrade(&session));

    let opened = reply::Kind::Opened(proto::Opened {
        worker: Some(worker.describe()),
        key: key.to_vec().into(),
    });
    outbox.post(Urgency::Control, reply_message(first.id, Ok(opened.into())));
    Ok(SessionGuard { session, key })
}

/// Serves requests until the client has sent its last, and all have been answered.
async fn read_requests(
    session: &Arc<Session>,
    requests: &mut Streaming<Request>,
    outbox: &Outbox<Reply>,
) -> Result<(), Status> {
    let mut dispatcher = Dispatcher {
        session,
        incomplete: HashMap::new(),
    };
    while let Some(request) = requests.message().await? {
        dispatcher.receive(request)?;
        outbox.until_shorter_than(MOST_UNSENT).await;
        // All sessions share this thread, and a client that never pauses must not keep it.
        tokio::task::coop::consume_budget().await;
    }
    for request in dispatcher.incomplete.into_values() {
        let failure = Failure::invalid("the stream ended before the request's last chunk");
        request.call.answer(Err(failure));
    }
    session.until_idle().await;
    Ok(())
}

/// Warns the client when the worker starts to drain, and returns when the session may be closed.
async fn drain_when_told(session: &Session, outbox: &Outbox<Reply>) -> Status {
    session.worker.until_phase(Phase::Draining).await;
    let notice = reply::Kind::Draining(Empty {});
    outbox.post(Urgency::Control, reply_message(0, Ok(notice.into())));
    session.worker.until_phase(Phase::Closing).await;
    session.until_idle().await;
    Status::unavailable("it has shut down")
}

/// A request that has been charged for. Its tensors may still be on their way.
struct AdmittedRequest {
    call: Call,
    kind: Kind,
    incoming: IncomingTensors,
    charges: TensorCharges,
}

/// An error from any of its methods means that the client broke the protocol, and ends the
/// session. A request that merely fails gets a reply.
struct Dispatcher<'a> {
    session: &'a Arc<Session>,
    /// The requests that wait for chunks, by id.
    incomplete: HashMap<u64, AdmittedRequest>,
}

impl Dispatcher<'_> {
    fn receive(&mut self, Request { id, kind }: Request) -> Result<(), Status> {
        match kind {
            Some(Kind::Cancel(_)) => self.cancel(id),
            Some(Kind::Chunk(chunk)) => self.add_chunk(id, &chunk)?,
            kind => self.begin(id, kind)?,
        }
        Ok(())
    }

    fn cancel(&mut self, id: u64) {
        if let Some(request) = self.incomplete.remove(&id) {
            request.call.answer(Err(Error::Stopped.into()));
        }
        self.session.stop_call(id);
    }

    fn add_chunk(&mut self, id: u64, chunk: &[u8]) -> Result<(), Status> {
        // The chunks of a request that was refused may have been on their way already.
        let Some(request) = self.incomplete.get_mut(&id) else {
            return Ok(());
        };
        request
            .incoming
            .fill(chunk)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        if request.incoming.is_whole()
            && let Some(request) = self.incomplete.remove(&id)
        {
            start(request);
        }
        Ok(())
    }

    /// Opens a new request, and either answers or admits it.
    fn begin(&mut self, id: u64, kind: Option<Kind>) -> Result<(), Status> {
        let session = self.session;
        let priority = match &kind {
            Some(Kind::Run(run)) => run.priority,
            _ => 0,
        };
        let call = session.begin_call(id, Urgency::Priority(priority))?;
        let done = |()| PackedReply::from(reply::Kind::Done(Empty {}));
        let answer = match kind {
            Some(Kind::Get(handle)) => session.value(handle).and_then(KeptValue::into_reply),
            Some(Kind::Release(handle)) => session.release(handle).map(done),
            Some(Kind::Trim(handle)) => session
                .program(handle)
                .map(|program| program.trim())
                .map(done),
            Some(Kind::Open(_)) => Err(Failure::invalid("the session is open already")),
            None => Err(Failure::new(
                Code::Unsupported,
                "this worker does not know that kind of request",
            )),
            // What remains is new work.
            Some(_) if session.worker.phase() >= Phase::Closing => {
                Err(Failure::new(Code::Unavailable, "it is shutting down"))
            }
            Some(kind) => {
                self.admit(id, call, kind);
                return Ok(());
            }
        };
        call.answer(answer);
        Ok(())
    }

    fn admit(&mut self, id: u64, call: Call, mut kind: Kind) {
        let (incoming, charges) = match charge_and_allocate(self.session, &mut kind) {
            Ok(allocated) => allocated,
            Err(failure) => return call.answer(Err(failure)),
        };
        let request = AdmittedRequest {
            call,
            kind,
            incoming,
            charges,
        };
        if request.incoming.is_whole() {
            start(request);
        } else {
            self.incomplete.insert(id, request);
        }
    }
}

/// What a request says that the worker will have to hold.
#[derive(Default)]
pub struct Announcement {
    pub manifest: Manifest,
    /// How many things it lists. Each takes a record, even if it is no tensor.
    pub entries: usize,
    /// How many of the manifest's bytes are a model's structure. They count as bookkeeping.
    pub structure_bytes: usize,
}

/// Moves the data that came inside a request into the manifest.
fn announcement(kind: &mut Kind) -> Result<Announcement, Failure> {
    Ok(match kind {
        Kind::Run(run) => Announcement {
            manifest: Manifest::of(&mut run.inputs)?,
            entries: run.inputs.len(),
            structure_bytes: 0,
        },
        Kind::Put(value) => Announcement {
            manifest: Manifest::of(std::slice::from_mut(value))?,
            ..Announcement::default()
        },
        Kind::Load(load) => models::announce_with_weights(load.model.get_or_insert_default())?,
        Kind::Examine(examine) => models::announce(examine.model.get_or_insert_default())?,
        _ => Announcement::default(),
    })
}

/// Charges for what a request announces, and only then allocates it.
fn charge_and_allocate(
    session: &Session,
    kind: &mut Kind,
) -> Result<(IncomingTensors, TensorCharges), Failure> {
    let Announcement {
        manifest,
        entries,
        structure_bytes,
    } = announcement(kind)?;
    // The request itself takes one record.
    let record_count = 1 + entries.max(manifest.tensors());
    let record_bytes = kind.encoded_len() + structure_bytes;
    let records = session.charge_records(record_count, record_bytes)?;
    let memory = session.device.charge(manifest.bytes() - structure_bytes)?;
    Ok((manifest.allocate()?, TensorCharges { memory, records }))
}

/// Starts a request whose tensors have all arrived.
fn start(request: AdmittedRequest) {
    let AdmittedRequest {
        call,
        kind,
        incoming,
        charges,
    } = request;
    let tensors = incoming.unpack();
    match kind {
        Kind::Run(run) => runs::start(call, run, tensors, charges),
        Kind::Load(load) => models::load(call, load, tensors, charges),
        Kind::Examine(examine) => models::examine(call, examine, tensors, charges),
        Kind::Pull(pull) => peers::pull(call, pull, charges),
        Kind::Put(value) => put(call, &value, tensors, charges),
        _ => unreachable!("other kinds are answered as they come"),
    }
}

fn put(call: Call, value: &proto::Value, mut tensors: Unpacker, charges: TensorCharges) {
    let answer = match tensors.value(value) {
        Ok(value) => {
            let kept = call.session.keep_value(KeptValue { value, charges });
            Ok(reply::Kind::Value(kept).into())
        }
        Err(error) => {
            // The memory is free before the client hears of the failure.
            drop(charges);
            Err(error.into())
        }
    };
    call.answer(answer);
}
