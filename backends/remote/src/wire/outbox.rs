//! The messages that wait for a stream. Any thread posts; the stream takes the most urgent, a chunk
//! at a time.

use std::any::Any;
use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use prost::bytes::Bytes;
use tindra_ir::Constant;
use tokio::sync::Notify;

use super::proto::{Empty, Failure, Reply, Request, failure::Code, reply, request};
use super::{CHUNK, Packer, packer};
use crate::sync::{Mutex, lock};

/// One turn in this many goes to a load, so that a busy link cannot starve it.
const BACKGROUND_SHARE: u64 = 16;

/// A message of either direction.
pub trait Frame {
    fn chunk(id: u64, bytes: Bytes) -> Self;
    /// Tells the other end that the rest will not come.
    fn abort(id: u64) -> Self;
}

impl Frame for Request {
    fn chunk(id: u64, bytes: Bytes) -> Self {
        Self {
            id,
            kind: Some(request::Kind::Chunk(bytes)),
        }
    }

    fn abort(id: u64) -> Self {
        Self {
            id,
            kind: Some(request::Kind::Cancel(Empty {})),
        }
    }
}

impl Frame for Reply {
    fn chunk(id: u64, bytes: Bytes) -> Self {
        Self {
            id,
            kind: Some(reply::Kind::Chunk(bytes)),
        }
    }

    fn abort(id: u64) -> Self {
        Self {
            id,
            kind: Some(reply::Kind::Failure(Failure::new(
                Code::Failed,
                "a value could not be read",
            ))),
        }
    }
}

/// Which message is sent first. Each variant is more urgent than those above it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Loads, and questions about models.
    Background,
    /// Runs and copies, by the priority of their request.
    Priority(i32),
    /// Short messages that free something or stop it.
    Control,
}

/// Where a message is in its outbox. Keys sort in the order of sending: the most urgent first, and
/// among equals the oldest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct OutboxKey {
    urgency: Reverse<Urgency>,
    sequence: u64,
}

/// A message with the tensors that follow it.
pub struct OutgoingMessage<F> {
    id: u64,
    /// `None` once it is sent.
    head: Option<F>,
    /// The tensors whose bytes have yet to follow.
    chunked: VecDeque<Constant>,
    /// How many bytes of the first of them have been sent.
    sent: usize,
    read_error: Option<Arc<OnceLock<tindra_ir::Error>>>,
    _held: Option<Box<dyn Any + Send>>,
}

impl<F> OutgoingMessage<F> {
    pub fn new(id: u64, head: F, packer: Packer) -> Self {
        Self {
            id,
            head: Some(head),
            chunked: packer.chunked,
            sent: 0,
            read_error: None,
            _held: None,
        }
    }

    /// Keeps something, such as a claim on memory, until the message is gone.
    pub fn holding(self, held: impl Any + Send) -> Self {
        Self {
            _held: Some(Box::new(held)),
            ..self
        }
    }

    /// Where to say that a weight could not be read.
    pub fn reporting_to(self, read_error: Arc<OnceLock<tindra_ir::Error>>) -> Self {
        Self {
            read_error: Some(read_error),
            ..self
        }
    }

    pub fn is_begun(&self) -> bool {
        self.head.is_none()
    }

    fn next_part(&mut self) -> Option<MessagePart<F>> {
        if let Some(head) = self.head.take() {
            return Some(MessagePart::Head(head));
        }
        let constant = self.chunked.front()?.clone();
        let range = self.sent..constant.byte_length().min(self.sent + CHUNK);
        self.sent = range.end;
        if range.end == constant.byte_length() {
            self.sent = 0;
            self.chunked.pop_front();
        }
        Some(MessagePart::Chunk {
            id: self.id,
            constant,
            range,
            read_error: self.read_error.clone(),
        })
    }
}

/// What one turn sends of a message. A chunk's bytes are read later, outside the outbox's lock.
enum MessagePart<F> {
    Head(F),
    Chunk {
        id: u64,
        constant: Constant,
        range: Range<usize>,
        read_error: Option<Arc<OnceLock<tindra_ir::Error>>>,
    },
}

pub struct Outbox<F> {
    state: Mutex<OutboxState<F>>,
    /// Notified when a message leaves, and when the outbox is abandoned.
    changed: Notify,
}

struct OutboxState<F> {
    messages: BTreeMap<OutboxKey, OutgoingMessage<F>>,
    /// How many messages have ever been posted.
    posted: u64,
    /// How many parts have ever been taken.
    turns: u64,
    /// Wakes the stream, if it waits for a message.
    waker: Option<Waker>,
    /// No more messages are accepted.
    is_closed: bool,
    /// No more messages are sent either.
    is_abandoned: bool,
}

impl<F> Outbox<F> {
    /// An outbox, and the stream that empties it.
    pub fn open() -> (Arc<Self>, OutboxStream<F>) {
        let state = OutboxState {
            messages: BTreeMap::new(),
            posted: 0,
            turns: 0,
            waker: None,
            is_closed: false,
            is_abandoned: false,
        };
        let outbox = Arc::new(Self {
            state: Mutex::new(state),
            changed: Notify::new(),
        });
        (outbox.clone(), OutboxStream(outbox))
    }

    /// After closing, the message is dropped.
    pub fn post(&self, urgency: Urgency, message: OutgoingMessage<F>) -> OutboxKey {
        let mut state = lock(&self.state);
        state.posted += 1;
        let key = OutboxKey {
            urgency: Reverse(urgency),
            sequence: state.posted,
        };
        if !state.is_closed {
            state.messages.insert(key, message);
        }
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
        key
    }

    /// Takes back what has not yet been sent of a message.
    pub fn withdraw(&self, key: OutboxKey) -> Option<OutgoingMessage<F>> {
        lock(&self.state).messages.remove(&key)
    }

    /// Ends the stream after the messages that it has.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        if let Some(waker) = state.waker.take() {
            waker.wake();
        }
    }

    /// Ends the stream now.
    pub fn abandon(&self) {
        self.close();
        let mut state = lock(&self.state);
        state.is_abandoned = true;
        let messages = std::mem::take(&mut state.messages);
        // A message may hold anything, so it is dropped outside the lock.
        drop(state);
        drop(messages);
        self.changed.notify_waiters();
    }

    pub async fn until_abandoned(&self) {
        self.until(|state| state.is_abandoned).await;
    }

    pub async fn until_shorter_than(&self, messages: usize) {
        self.until(|state| state.messages.len() < messages).await;
    }

    async fn until(&self, holds: impl Fn(&OutboxState<F>) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(&lock(&self.state)) {
                return;
            }
            changed.await;
        }
    }
}

impl<F> OutboxState<F> {
    /// The message that sends its next part: the most urgent, except on the background's turns.
    fn whose_turn(&mut self) -> Option<OutboxKey> {
        let (&most_urgent, _) = self.messages.first_key_value()?;
        self.turns += 1;
        let is_control = most_urgent.urgency == Reverse(Urgency::Control);
        if self.turns.is_multiple_of(BACKGROUND_SHARE) && !is_control {
            let background = OutboxKey {
                urgency: Reverse(Urgency::Background),
                sequence: 0,
            };
            if let Some((&oldest, _)) = self.messages.range(background..).next() {
                return Some(oldest);
            }
        }
        Some(most_urgent)
    }
}

/// An outbox's messages. Dropping it abandons the outbox.
pub struct OutboxStream<F>(Arc<Outbox<F>>);

impl<F: Frame> tokio_stream::Stream for OutboxStream<F> {
    type Item = F;

    fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<F>> {
        let mut state = lock(&self.0.state);
        let Some(key) = state.whose_turn() else {
            state.waker = Some(task.waker().clone());
            return if state.is_closed {
                Poll::Ready(None)
            } else {
                Poll::Pending
            };
        };
        let message = state.messages.get_mut(&key).expect("it was just found");
        let part = message.next_part();
        // A finished message stays alive until this returns, and so is dropped outside the lock.
        let finished = if message.chunked.is_empty() {
            state.messages.remove(&key)
        } else {
            None
        };
        let has_backlog = !state.messages.is_empty();
        drop(state);
        // Only a long queue has anyone waiting for it to get shorter.
        if finished.is_some() && has_backlog {
            self.0.changed.notify_waiters();
        }
        Poll::Ready(part.map(|part| self.frame(key, part)))
    }
}

impl<F: Frame> OutboxStream<F> {
    /// Makes a part ready to send. If its bytes cannot be read, its whole message is given up.
    fn frame(&self, key: OutboxKey, part: MessagePart<F>) -> F {
        match part {
            MessagePart::Head(head) => head,
            MessagePart::Chunk {
                id,
                constant,
                range,
                read_error,
            } => match packer::read(&constant, range) {
                Ok(bytes) => F::chunk(id, bytes),
                Err(error) => {
                    if let Some(read_error) = read_error {
                        _ = read_error.set(error);
                    }
                    self.0.withdraw(key);
                    F::abort(id)
                }
            },
        }
    }
}

impl<F> Drop for OutboxStream<F> {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

#[cfg(test)]
mod tests {
    use tindra_ir::Tensor;
    use tokio_stream::Stream;

    use super::*;

    fn post(outbox: &Outbox<Request>, id: u64, urgency: Urgency, chunks: usize) {
        let mut packer = Packer::default();
        packer.tensor(&Tensor::vector(vec![0u8; chunks * CHUNK]));
        outbox.post(
            urgency,
            OutgoingMessage::new(id, Request { id, kind: None }, packer),
        );
    }

    fn take(outgoing: &mut OutboxStream<Request>, most: usize) -> Vec<u64> {
        let next =
            || match Pin::new(&mut *outgoing).poll_next(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(request) => request.map(|request| request.id),
                Poll::Pending => None,
            };
        std::iter::from_fn(next).take(most).collect()
    }

    #[test]
    fn an_urgent_message_overtakes_one_that_is_half_sent() {
        loom::model(|| {
            let (outbox, mut outgoing) = Outbox::open();
            post(&outbox, 1, Urgency::Priority(0), 3);
            post(&outbox, 2, Urgency::Priority(0), 0);
            assert_eq!(take(&mut outgoing, 2), [1, 1]);
            post(&outbox, 3, Urgency::Priority(1), 1);
            post(&outbox, 4, Urgency::Control, 0);
            assert_eq!(take(&mut outgoing, 9), [4, 3, 3, 1, 1, 2]);
        });
    }

    #[test]
    fn a_load_gets_a_share_of_a_busy_link() {
        loom::model(|| {
            let (outbox, mut outgoing) = Outbox::open();
            post(&outbox, 0, Urgency::Background, 5);
            for id in 1..100 {
                post(&outbox, id, Urgency::Priority(0), 0);
            }
            let ids = take(&mut outgoing, 48);
            assert_eq!(ids.iter().filter(|&&id| id == 0).count(), 3);
        });
    }
}
