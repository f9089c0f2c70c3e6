//! One session with a worker: its requests, and the values that their replies make.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};

use prost::Message;
use prost::bytes::Bytes;
use tindra_backend::device::{Datum, Resident};
use tindra_backend::{Error, Result};
use tindra_ir::Value;
use tonic::Streaming;

use super::calls::Calls;
use crate::connector::Dialer;
use crate::error::root_cause;
use crate::wire::proto::{self, Reply, Request, reply, request, value};
use crate::wire::{
    LARGEST_REQUEST, Letter, Manifest, Outbox, Packer, Parcel, Rank, Unpacker, size,
};

pub struct Connection {
    pub address: String,
    pub key: Bytes,
    pub peers: Vec<String>,
    calls: Calls<Answer>,
    ids: AtomicU64,
    bytes_held: AtomicUsize,
}

impl Connection {
    /// Also gives the worker's devices, and the replies, which the caller must
    /// [receive](Self::receive).
    pub async fn open(
        dialer: &Dialer,
        device: usize,
    ) -> Result<(Arc<Self>, Vec<proto::Device>, Streaming<Reply>), String> {
        let (outbox, outgoing) = Outbox::open();
        let open = Request {
            id: 0,
            kind: Some(request::Kind::Open(proto::Open {
                device: device as u32,
            })),
        };
        outbox.post(Rank::Control, Letter::new(0, open, Packer::default()));
        let greeting = async {
            let mut worker = dialer.dial().await?;
            let mut replies = dialer
                .in_time(worker.session(dialer.request(outgoing)))
                .await?
                .into_inner();
            match dialer
                .in_time(replies.message())
                .await?
                .and_then(|reply| reply.kind)
            {
                Some(reply::Kind::Opened(opened)) => Ok((opened, replies)),
                Some(reply::Kind::Failure(failure)) => Err(failure.message),
                _ => Err("it does not follow the protocol".to_owned()),
            }
        };
        let (proto::Opened { worker, key }, replies) =
            greeting.await.inspect_err(|_| outbox.abandon())?;
        let proto::Description { devices, peers } = worker.unwrap_or_default();
        let (address, calls) = (dialer.address.clone(), Calls::new(outbox));
        let connection = Self {
            address,
            key,
            peers,
            calls,
            ids: 1.into(),
            bytes_held: 0.into(),
        };
        Ok((Arc::new(connection), devices, replies))
    }

    pub fn next_id(&self) -> u64 {
        self.ids.fetch_add(1, Relaxed)
    }

    /// An error if it is lost.
    pub fn check(&self) -> Result<()> {
        self.calls.check()
    }

    pub fn bytes_held(&self) -> usize {
        self.check().map_or(0, |()| self.bytes_held.load(Relaxed))
    }

    /// `then` is called on the link's thread, or on this one if the request cannot be sent.
    pub fn call(
        &self,
        id: u64,
        rank: Rank,
        kind: request::Kind,
        packer: Packer,
        then: impl FnOnce(Result<Answer>) + Send + 'static,
    ) {
        self.calls
            .send(id, rank, letter(id, kind, packer), Box::new(then));
    }

    /// Sends a request about a model, and waits for the answer without holding a place to compute
    /// in.
    pub fn ask(&self, kind: request::Kind, packer: Packer) -> Result<Answer> {
        let (id, fault, (send, receive)) =
            (self.next_id(), Arc::new(OnceLock::new()), mpsc::channel());
        let letter = letter(id, kind, packer).map(|letter| letter.reporting_to(fault.clone()));
        self.calls.send(
            id,
            Rank::Background,
            letter,
            Box::new(move |answer| _ = send.send(answer)),
        );
        tindra_pool::step_aside();
        let answer = receive.recv().unwrap_or_else(|_| Err(self.unexpected()));
        fault
            .get()
            .map_or(answer, |fault| Err(fault.clone().into()))
    }

    /// Sends a request whose reply does not matter.
    pub fn tell(&self, kind: request::Kind) {
        self.calls.post_control(self.next_id(), kind);
    }

    /// Has the call end soon, if it is open.
    pub fn cancel(&self, id: u64) {
        self.calls.cancel(id);
    }

    /// Hands out replies until the session ends, and says why it did.
    pub async fn receive(
        self: &Arc<Self>,
        mut replies: Streaming<Reply>,
        on_draining: impl Fn(),
    ) -> String {
        let mut arriving = HashMap::new();
        loop {
            let (id, kind) = match replies.message().await {
                Ok(Some(Reply {
                    kind: Some(reply::Kind::Draining(_)),
                    ..
                })) => {
                    on_draining();
                    continue;
                }
                Ok(Some(Reply { id, kind })) => (id, kind),
                Ok(None) => return "it ended the session".into(),
                Err(status) => return root_cause(&status),
            };
            match assemble(&mut arriving, id, kind) {
                Ok(Some((kind, parcel))) => self.end(id, kind, parcel),
                Ok(None) => {}
                Err(error) => return format!("it sent a malformed reply: {error}"),
            }
        }
    }

    fn end(self: &Arc<Self>, id: u64, kind: Option<reply::Kind>, parcel: Parcel) {
        self.calls.end(id, || match kind {
            Some(reply::Kind::Failure(failure)) => Err(match failure.code() {
                proto::failure::Code::Unavailable => self.lost(&failure.message),
                _ => failure.into(),
            }),
            Some(kind) => Ok(Answer {
                kind,
                contents: Contents {
                    connection: self.clone(),
                    tensors: parcel.unpack(),
                },
            }),
            None => Err(self.unexpected()),
        });
    }

    /// Fails every open call, and every later one.
    pub fn lose(&self, reason: &str) {
        self.calls.lose(&self.lost(reason));
    }

    fn lost(&self, reason: &str) -> Error {
        Error::Lost(format!("worker {}: {reason}", self.address))
    }

    pub fn unexpected(&self) -> Error {
        Error::Failed(format!(
            "worker {} sent a reply that does not fit the request",
            self.address
        ))
    }
}

/// The worker would end the session for a message that is too long, which would fail other requests
/// too.
fn letter(id: u64, kind: request::Kind, packer: Packer) -> Result<Letter<Request>> {
    let request = Request {
        id,
        kind: Some(kind),
    };
    if request.encoded_len() > LARGEST_REQUEST {
        let problem = format!(
            "the request has so many tensors that listing them takes over {LARGEST_REQUEST} bytes"
        );
        return Err(tindra_ir::Error::TooLarge(problem).into());
    }
    Ok(Letter::new(id, request, packer))
}

type Arrival = (Option<reply::Kind>, Parcel);

/// Takes one message, and gives the reply that it completes.
fn assemble(
    arriving: &mut HashMap<u64, Arrival>,
    id: u64,
    mut kind: Option<reply::Kind>,
) -> Result<Option<Arrival>> {
    let begun = arriving.remove(&id);
    let arrival = match &mut kind {
        Some(reply::Kind::Chunk(chunk)) => {
            let (kind, mut parcel) =
                begun.ok_or_else(|| Error::invalid("a chunk belongs to no reply"))?;
            parcel.fill(chunk)?;
            (kind, parcel)
        }
        other => {
            let values = match other {
                Some(reply::Kind::Ran(ran)) => &mut ran.outputs[..],
                Some(reply::Kind::Value(value)) => std::slice::from_mut(value),
                _ => &mut [],
            };
            let parcel = Manifest::of(values)?.allocate()?;
            (kind, parcel)
        }
    };
    if arrival.1.is_whole() {
        return Ok(Some(arrival));
    }
    arriving.insert(id, arrival);
    Ok(None)
}

/// A reply that is no failure.
pub struct Answer {
    pub kind: reply::Kind,
    pub contents: Contents,
}

/// What turns the values of a reply into ours.
pub struct Contents {
    pub connection: Arc<Connection>,
    tensors: Unpacker,
}

impl Contents {
    pub fn datum(&mut self, value: &proto::Value) -> Result<Datum> {
        Ok(match &value.kind {
            Some(value::Kind::Kept(kept)) => Datum::Device(Resident::new(Handle::new(
                &self.connection,
                kept.handle,
                kept.bytes,
            ))),
            _ => Datum::Host(self.tensors.value(value)?),
        })
    }
}

impl Answer {
    fn datum(&mut self) -> Result<Datum> {
        let reply::Kind::Value(value) = &self.kind else {
            return Err(self.contents.connection.unexpected());
        };
        self.contents.datum(value)
    }

    pub fn into_value(mut self) -> Result<Value> {
        let Datum::Host(value) = self.datum()? else {
            return Err(self.contents.connection.unexpected());
        };
        Ok(value)
    }

    pub fn into_resident(mut self) -> Result<Resident> {
        let Datum::Device(value) = self.datum()? else {
            return Err(self.contents.connection.unexpected());
        };
        Ok(value)
    }
}

/// A program or value on the worker, which is released when this is dropped.
pub struct Handle {
    pub connection: Arc<Connection>,
    pub number: u64,
    bytes: usize,
}

impl Handle {
    pub fn new(connection: &Arc<Connection>, number: u64, bytes: u64) -> Self {
        connection.bytes_held.fetch_add(size(bytes), Relaxed);
        Self {
            connection: connection.clone(),
            number,
            bytes: size(bytes),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.connection.bytes_held.fetch_sub(self.bytes, Relaxed);
        self.connection.tell(request::Kind::Release(self.number));
    }
}
