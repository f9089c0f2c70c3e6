//! One client's stream, and all that it holds. Handles mean nothing outside their session.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use tindra_backend::Error;
use tindra_ir::{Tensor, Value};
use tokio::sync::Notify;
use tonic::{Status, Streaming};

use super::call::{Answer, Call, letter};
use super::ledger::Charge;
use super::runs::{self, Loaded};
use super::server::{Key, Phase, Shared};
use super::station::Station;
use super::{models, peers};
use crate::stop::Stop;
use crate::sync::{Mutex, lock};
use crate::wire::proto::{
    self, Empty, Failure, Reply, Request, failure::Code, reply, request::Kind,
};
use crate::wire::{Letter, Manifest, Outbox, Packer, Parcel, Rank};

/// A client with this many replies waiting for it is not listened to until it reads some.
const MOST_UNSENT: usize = 4096;

/// A value with the memory that it is charged. Values stay in the worker's own memory, whatever the
/// device.
pub struct Kept {
    pub value: Value,
    pub payment: Payment,
}

/// What is charged for some tensors: their bytes, and their records.
pub struct Payment {
    pub memory: Charge,
    pub records: Charge,
}

impl Kept {
    /// The reply that sends it.
    pub fn answer(self: Arc<Self>) -> Result<Answer, Failure> {
        let mut packer = Packer::default();
        Ok(Answer {
            kind: reply::Kind::Value(packer.value(&self.value)?),
            packer,
            held: Some(Box::new(self)),
        })
    }
}

pub fn tensors(value: &Value) -> &[Tensor] {
    match value {
        Value::Tensor(tensor) => std::slice::from_ref(tensor),
        Value::Sequence(_, tensors) => tensors,
        _ => &[],
    }
}

pub fn bytes(value: &Value) -> usize {
    tensors(value)
        .iter()
        .map(|tensor| tensor.bytes().len())
        .sum()
}

pub struct Session {
    pub shared: Arc<Shared>,
    pub station: Arc<Station>,
    outbox: Arc<Outbox<Reply>>,
    state: Mutex<State>,
    became_idle: Notify,
}

#[derive(Default)]
struct State {
    open: HashMap<u64, Arc<Stop>>,
    programs: HashMap<u64, Arc<Loaded>>,
    values: HashMap<u64, Arc<Kept>>,
    handles: u64,
}

impl Session {
    /// Charges for `tensors` that take `bytes`, with the request or handle that they belong to.
    pub fn pay(&self, tensors: usize, bytes: usize) -> Result<Payment, Failure> {
        Ok(Payment {
            records: self.shared.record(1 + tensors, 0)?,
            memory: self.station.charge(bytes)?,
        })
    }

    pub fn keep(&self, kept: Kept) -> proto::Value {
        let (bytes, mut state) = (kept.payment.memory.bytes(), lock(&self.state));
        state.handles += 1;
        let handle = state.handles;
        state.values.insert(handle, Arc::new(kept));
        proto::Value::kept(handle, bytes)
    }

    pub fn keep_program(&self, program: Arc<Loaded>) -> u64 {
        self.station.register(&program);
        let mut state = lock(&self.state);
        state.handles += 1;
        let handle = state.handles;
        state.programs.insert(handle, program);
        handle
    }

    pub fn value(&self, handle: u64) -> Result<Arc<Kept>, Failure> {
        let kept = lock(&self.state).values.get(&handle).cloned();
        kept.ok_or_else(|| {
            Failure::invalid(format!("the session keeps no value with handle {handle}"))
        })
    }

    pub fn program(&self, handle: u64) -> Result<Arc<Loaded>, Failure> {
        let program = lock(&self.state).programs.get(&handle).cloned();
        program.ok_or_else(|| {
            Failure::invalid(format!("the session has no program with handle {handle}"))
        })
    }

    fn release(&self, handle: u64) -> Result<(), Failure> {
        let mut state = lock(&self.state);
        let released = (state.programs.remove(&handle), state.values.remove(&handle));
        drop(state);
        match released {
            (None, None) => Err(Failure::invalid(format!(
                "the session has nothing with handle {handle}"
            ))),
            _ => Ok(()),
        }
    }

    fn begin_call(self: &Arc<Self>, id: u64, rank: Rank) -> Result<Call, Status> {
        match lock(&self.state).open.entry(id) {
            Entry::Occupied(_) => Err(Status::invalid_argument(format!(
                "a request with id {id} is still open"
            ))),
            Entry::Vacant(entry) => Ok(Call::new(
                self.clone(),
                id,
                rank,
                entry.insert(Arc::default()).clone(),
            )),
        }
    }

    /// Under the lock, so that the id is free once the reply is seen, and the session is not idle
    /// before it is posted.
    pub fn end_call(&self, id: u64, rank: Rank, letter: Letter<Reply>) {
        let mut state = lock(&self.state);
        self.outbox.post(rank, letter);
        let _stop = state.open.remove(&id);
        if state.open.is_empty() {
            self.became_idle.notify_waiters();
        }
        drop(state);
    }

    async fn until_idle(&self) {
        loop {
            let became_idle = self.became_idle.notified();
            if lock(&self.state).open.is_empty() {
                return;
            }
            became_idle.await;
        }
    }
}

/// Stops a session's requests when it ends, however it ends. What it holds goes with the last of
/// them.
struct Registration {
    session: Arc<Session>,
    key: Key,
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.session.shared.sessions).remove(&self.key);
        let open: Vec<_> = lock(&self.session.state).open.values().cloned().collect();
        open.iter().for_each(|stop| stop.set());
    }
}

/// Serves a stream to its end, and gives the status that it ends with.
pub async fn serve(
    shared: Arc<Shared>,
    mut requests: Streaming<Request>,
    outbox: &Arc<Outbox<Reply>>,
) -> Result<(), Status> {
    let first = tokio::select! {
        first = requests.message() => first?,
        () = shared.reach(Phase::Draining) => return Err(Status::unavailable("it is shutting down")),
    };
    let Some(first) = first else { return Ok(()) };
    let registration = open(&shared, first, outbox)?;
    let session = &registration.session;
    let reading = async {
        let mut reader = Reader {
            session,
            arriving: HashMap::new(),
        };
        while let Some(request) = requests.message().await? {
            reader.take(request)?;
            outbox.until_shorter_than(MOST_UNSENT).await;
            tokio::task::coop::consume_budget().await;
        }
        let cut_short = || {
            Err(Failure::invalid(
                "the stream ended before the request's last chunk",
            ))
        };
        reader
            .arriving
            .into_values()
            .for_each(|arrival| arrival.call.answer(cut_short()));
        session.until_idle().await;
        Ok(())
    };
    let draining = async {
        shared.reach(Phase::Draining).await;
        outbox.post(
            Rank::Control,
            letter(0, Ok(reply::Kind::Draining(Empty {}).into())),
        );
        shared.reach(Phase::Closing).await;
        session.until_idle().await;
        Err(Status::unavailable("it has shut down"))
    };
    tokio::select! { biased; end = reading => end, end = draining => end, () = outbox.until_abandoned() => Ok(()) }
}

fn open(
    shared: &Arc<Shared>,
    first: Request,
    outbox: &Arc<Outbox<Reply>>,
) -> Result<Registration, Status> {
    let Some(Kind::Open(proto::Open { device })) = first.kind else {
        return Err(Status::invalid_argument(
            "the first request of a session must be `open`",
        ));
    };
    let station = shared.stations.get(device as usize).cloned();
    let station = station
        .ok_or_else(|| Status::invalid_argument(format!("it has no device number {device}")))?;
    let mut key = Key::default();
    getrandom::fill(&mut key)
        .map_err(|error| Status::internal(format!("it has no random numbers: {error}")))?;
    let (state, became_idle) = Default::default();
    let session = Arc::new(Session {
        shared: shared.clone(),
        station,
        outbox: outbox.clone(),
        state,
        became_idle,
    });
    lock(&shared.sessions).insert(key, Arc::downgrade(&session));
    let opened = proto::Opened {
        worker: Some(shared.describe()),
        key: key.to_vec().into(),
    };
    outbox.post(
        Rank::Control,
        letter(first.id, Ok(reply::Kind::Opened(opened).into())),
    );
    Ok(Registration { session, key })
}

/// A request whose tensors may still be on their way.
struct Arrival {
    call: Call,
    kind: Kind,
    parcel: Parcel,
    payment: Payment,
}

struct Reader<'a> {
    session: &'a Arc<Session>,
    arriving: HashMap<u64, Arrival>,
}

impl Reader<'_> {
    /// An error ends the session.
    fn take(&mut self, Request { id, kind }: Request) -> Result<(), Status> {
        let arrival = match kind {
            Some(Kind::Cancel(_)) => {
                self.arriving
                    .remove(&id)
                    .into_iter()
                    .for_each(|half| half.call.answer(Err(Error::Stopped.into())));
                let stop = lock(&self.session.state).open.get(&id).cloned();
                stop.inspect(|stop| stop.set());
                return Ok(());
            }
            Some(Kind::Chunk(chunk)) => {
                let Some(arrival) = self.arriving.get_mut(&id) else {
                    return Ok(());
                };
                arrival
                    .parcel
                    .fill(&chunk)
                    .map_err(|error| Status::invalid_argument(error.to_string()))?;
                self.arriving.remove(&id)
            }
            kind => self.admit(id, kind)?,
        };
        match arrival {
            Some(arrival) if arrival.parcel.is_whole() => dispatch(arrival),
            arrival => self.arriving.extend(arrival.map(|arrival| (id, arrival))),
        }
        Ok(())
    }

    /// Gives `None` for a request that has been answered already.
    fn admit(&self, id: u64, kind: Option<Kind>) -> Result<Option<Arrival>, Status> {
        let session = self.session;
        let priority = if let Some(Kind::Run(run)) = &kind {
            run.priority
        } else {
            0
        };
        let call = session.begin_call(id, Rank::Priority(priority))?;
        let done = |()| reply::Kind::Done(Empty {}).into();
        let answer = match kind {
            Some(Kind::Get(handle)) => session.value(handle).and_then(Kept::answer),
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
            _ if session.shared.phase() >= Phase::Closing => {
                Err(Failure::new(Code::Unavailable, "it is shutting down"))
            }
            Some(mut kind) => match make_room(session, &mut kind) {
                Ok((parcel, payment)) => {
                    return Ok(Some(Arrival {
                        call,
                        kind,
                        parcel,
                        payment,
                    }));
                }
                Err(failure) => Err(failure),
            },
        };
        call.answer(answer);
        Ok(None)
    }
}

/// Charges for what a request announces, and only then allocates it.
fn make_room(session: &Session, kind: &mut Kind) -> Result<(Parcel, Payment), Failure> {
    let (manifest, values, structure) = match kind {
        Kind::Run(run) => (Manifest::of(&mut run.inputs)?, run.inputs.len(), 0),
        Kind::Put(value) => (Manifest::of(std::slice::from_mut(value))?, 0, 0),
        Kind::Load(proto::Load { model, .. }) => {
            models::manifest(model.get_or_insert_default(), true)?
        }
        Kind::Examine(proto::Examine { model, .. }) => {
            models::manifest(model.get_or_insert_default(), false)?
        }
        _ => (Manifest::default(), 0, 0),
    };
    let size = kind.encoded_len() + structure;
    let records = session
        .shared
        .record(1 + values.max(manifest.tensors()), size)?;
    let memory = session.station.charge(manifest.bytes() - structure)?;
    Ok((manifest.allocate()?, Payment { memory, records }))
}

fn dispatch(
    Arrival {
        call,
        kind,
        parcel,
        payment,
    }: Arrival,
) {
    let mut tensors = parcel.unpack();
    match kind {
        Kind::Run(run) => runs::start(call, run, tensors, payment),
        Kind::Load(load) => models::load(call, load, tensors, payment),
        Kind::Examine(examine) => models::examine(call, examine, tensors, payment),
        Kind::Pull(pull) => peers::pull(call, pull, payment),
        Kind::Put(value) => {
            let kept = tensors
                .value(&value)
                .map(|value| call.session.keep(Kept { value, payment }));
            call.answer(
                kept.map(|kept| reply::Kind::Value(kept).into())
                    .map_err(Into::into),
            );
        }
        _ => unreachable!("other kinds are answered as they come"),
    }
}
