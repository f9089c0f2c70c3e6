//! One open request, which is answered exactly once.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use super::session::Session;
use crate::stop::StopSignal;
use crate::wire::proto::{Failure, Reply, failure::Code, reply};
use crate::wire::{OutgoingMessage, Packer, Urgency};

/// A reply that is ready to send.
pub struct PackedReply {
    pub kind: reply::Kind,
    /// The tensors that follow it in chunks.
    pub packer: Packer,
    /// What must live until they are sent, such as their charges.
    pub held: Option<Box<dyn Any + Send>>,
}

impl From<reply::Kind> for PackedReply {
    fn from(kind: reply::Kind) -> Self {
        Self {
            kind,
            packer: Packer::default(),
            held: None,
        }
    }
}

/// The message that tells a client how its request `id` ended.
pub fn reply_message(id: u64, answer: Result<PackedReply, Failure>) -> OutgoingMessage<Reply> {
    let PackedReply { kind, packer, held } =
        answer.unwrap_or_else(|failure| reply::Kind::Failure(failure).into());
    let reply = Reply {
        id,
        kind: Some(kind),
    };
    let message = OutgoingMessage::new(id, reply, packer);
    match held {
        Some(held) => message.holding(held),
        None => message,
    }
}

/// An open request. Dropping it unanswered, as a panic does, reports a failure to the client.
pub struct Call {
    pub session: Arc<Session>,
    pub stop: Arc<StopSignal>,
    pub arrived: Instant,
    id: u64,
    urgency: Urgency,
    is_answered: bool,
}

impl Call {
    pub fn new(session: Arc<Session>, id: u64, urgency: Urgency, stop: Arc<StopSignal>) -> Self {
        Self {
            session,
            stop,
            arrived: Instant::now(),
            id,
            urgency,
            is_answered: false,
        }
    }

    pub fn answer(mut self, answer: Result<PackedReply, Failure>) {
        self.post(answer);
    }

    fn post(&mut self, answer: Result<PackedReply, Failure>) {
        self.is_answered = true;
        // A failure is short, and lets the client stop sending chunks, so it goes first.
        let urgency = if answer.is_ok() {
            self.urgency
        } else {
            Urgency::Control
        };
        self.session
            .end_call(self.id, urgency, reply_message(self.id, answer));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.is_answered {
            self.post(Err(Failure::new(
                Code::Failed,
                "the worker failed while serving the request",
            )));
        }
    }
}
