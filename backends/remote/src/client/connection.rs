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
    IncomingTensors, LARGEST_REQUEST, Manifest, Outbox, OutgoingMessage, Packer, Unpacker, Urgency,
    size,
};

pub struct Connection {
    pub address: String,
    /// The secret by which other sessions and workers can fetch this session's values.
    pub key: Bytes,
    /// The patterns of the addresses that the worker may fetch from.
    pub peers: Vec<String>,
    calls: Calls<ReceivedReply>,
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
        outbox.post(
            Urgency::Control,
            OutgoingMessage::new(0, open, Packer::default()),
        );
        let greeting = async {
            let mut worker = dialer.dial().await?;
            let session = worker.session(dialer.request(outgoing));
            let mut replies = dialer.with_timeout(session).await?.into_inner();
            match dialer.next_reply(&mut replies).await? {
                Some(reply::Kind::Opened(opened)) => Ok((opened, replies)),
                Some(reply::Kind::Failure(failure)) => Err(failure.message),
                _ => Err("it does not follow the protocol".to_owned()),
            }
        };
        let (proto::Opened { worker, key }, replies) =
            greeting.await.inspect_err(|_| outbox.abandon())?;
        let proto::Description { devices, peers } = worker.unwrap_or_default();
        let connection = Self {
            address: dialer.address.clone(),
            key,
            peers,
            calls: Calls::new(outbox),
            // Id 0 opened the session.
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
        // The worker frees all that a lost session held.
        if self.check().is_err() {
            return 0;
        }
        self.bytes_held.load(Relaxed)
    }

    /// `then` is called on the link's thread, or on this one if the request cannot be sent.
    pub fn call(
        &self,
        id: u64,
        urgency: Urgency,
        kind: request::Kind,
        packer: Packer,
        then: impl FnOnce(Result<ReceivedReply>) + Send + 'static,
    ) {
        self.calls.send(
            id,
            urgency,
            request_message(id, kind, packer),
            Box::new(then),
        );
    }

    /// Sends a request about a model, and blocks until it is answered.
    pub fn ask(&self, kind: request::Kind, packer: Packer) -> Result<ReceivedReply> {
        let id = self.next_id();
        let read_error = Arc::new(OnceLock::new());
        let message = request_message(id, kind, packer)
            .map(|message| message.reporting_to(read_error.clone()));
        let (send, receive) = mpsc::channel();
        let then = Box::new(move |answer| _ = send.send(answer));
        self.calls.send(id, Urgency::Background, message, then);

        // If this is a compute thread, another may compute while it waits.
        tindra_pool::step_aside();
        let answer = receive.recv().unwrap_or_else(|_| Err(self.unexpected()));
        // If a weight could not be read here, the worker knows only that the request was cancelled.
        match read_error.get() {
            Some(error) => Err(error.clone().into()),
            None => answer,
        }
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
            let Reply { id, kind } = match replies.message().await {
                Ok(Some(reply)) => reply,
                Ok(None) => return "it ended the session".into(),
                Err(status) => return root_cause(&status),
            };
            if let Some(reply::Kind::Draining(_)) = kind {
                on_draining();
                continue;
            }
            match assemble(&mut arriving, id, kind) {
                Ok(Some(reply)) => self.end(id, reply),
                Ok(None) => {}
                Err(error) => return format!("it sent a malformed reply: {error}"),
            }
        }
    }

    fn end(self: &Arc<Self>, id: u64, IncomingReply { kind, incoming }: IncomingReply) {
        self.calls.end(id, || match kind {
            Some(reply::Kind::Failure(failure)) => Err(match failure.code() {
                proto::failure::Code::Unavailable => self.lost(&failure.message),
                _ => failure.into(),
            }),
            Some(kind) => Ok(ReceivedReply {
                kind,
                contents: ReplyContents {
                    connection: self.clone(),
                    tensors: incoming.unpack(),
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

/// Refuses a request that is too long. The worker would end the session for it, and so fail other
/// requests too.
fn request_message(
    id: u64,
    kind: request::Kind,
    packer: Packer,
) -> Result<OutgoingMessage<Request>> {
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
    Ok(OutgoingMessage::new(id, request, packer))
}

/// A reply whose tensors may still be on their way.
struct IncomingReply {
    kind: Option<reply::Kind>,
    incoming: IncomingTensors,
}

/// Takes one message, and returns the reply that it completes. Others wait in `arriving`.
fn assemble(
    arriving: &mut HashMap<u64, IncomingReply>,
    id: u64,
    mut kind: Option<reply::Kind>,
) -> Result<Option<IncomingReply>> {
    // Anything but a chunk replaces a reply that was begun: that is how a failure cuts one short.
    let begun = arriving.remove(&id);
    let reply = if let Some(reply::Kind::Chunk(chunk)) = &kind {
        let mut reply = begun.ok_or_else(|| Error::invalid("a chunk belongs to no reply"))?;
        reply.incoming.fill(chunk)?;
        reply
    } else {
        let values = match &mut kind {
            Some(reply::Kind::Ran(ran)) => &mut ran.outputs[..],
            Some(reply::Kind::Value(value)) => std::slice::from_mut(value),
            _ => &mut [],
        };
        let incoming = Manifest::of(values)?.allocate()?;
        IncomingReply { kind, incoming }
    };
    if reply.incoming.is_whole() {
        return Ok(Some(reply));
    }
    arriving.insert(id, reply);
    Ok(None)
}

/// A reply that is no failure.
pub struct ReceivedReply {
    pub kind: reply::Kind,
    pub contents: ReplyContents,
}

/// What turns the values of a reply into ours.
pub struct ReplyContents {
    pub connection: Arc<Connection>,
    tensors: Unpacker,
}

impl ReplyContents {
    pub fn datum(&mut self, value: &proto::Value) -> Result<Datum> {
        if let Some(value::Kind::Kept(kept)) = &value.kind {
            let handle = RemoteHandle::new(&self.connection, kept.handle, kept.bytes);
            return Ok(Datum::Device(Resident::new(handle)));
        }
        Ok(Datum::Host(self.tensors.value(value)?))
    }
}

impl ReceivedReply {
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
pub struct RemoteHandle {
    pub connection: Arc<Connection>,
    pub number: u64,
    bytes: usize,
}

impl RemoteHandle {
    pub fn new(connection: &Arc<Connection>, number: u64, bytes: u64) -> Self {
        connection.bytes_held.fetch_add(size(bytes), Relaxed);
        Self {
            connection: connection.clone(),
            number,
            bytes: size(bytes),
        }
    }
}

impl Drop for RemoteHandle {
    fn drop(&mut self) {
        self.connection.bytes_held.fetch_sub(self.bytes, Relaxed);
        self.connection.tell(request::Kind::Release(self.number));
    }
}
