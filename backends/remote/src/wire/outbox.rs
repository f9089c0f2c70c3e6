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

/// The later, the more urgent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Background,
    Priority(i32),
    /// Short messages that free something or stop it.
    Control,
}

/// Where a letter is in its outbox.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(Reverse<Rank>, u64);

/// A message with the tensors that follow it.
pub struct Letter<F> {
    id: u64,
    /// `None` once it is sent.
    head: Option<F>,
    later: VecDeque<Constant>,
    sent: usize,
    fault: Option<Arc<OnceLock<tindra_ir::Error>>>,
    _held: Option<Box<dyn Any + Send>>,
}

impl<F> Letter<F> {
    pub fn new(id: u64, head: F, packer: Packer) -> Self {
        Self {
            id,
            head: Some(head),
            later: packer.later,
            sent: 0,
            fault: None,
            _held: None,
        }
    }

    /// Keeps something, such as a claim on memory, until the letter is gone.
    pub fn holding(self, held: impl Any + Send) -> Self {
        Self {
            _held: Some(Box::new(held)),
            ..self
        }
    }

    /// Where to say that a weight could not be read.
    pub fn reporting_to(self, fault: Arc<OnceLock<tindra_ir::Error>>) -> Self {
        Self {
            fault: Some(fault),
            ..self
        }
    }

    pub fn is_begun(&self) -> bool {
        self.head.is_none()
    }

    fn next_piece(&mut self) -> Option<Piece<F>> {
        if let Some(head) = self.head.take() {
            return Some(Piece::Head(head));
        }
        let constant = self.later.front()?.clone();
        let range = self.sent..constant.byte_length().min(self.sent + CHUNK);
        self.sent = range.end;
        if range.end == constant.byte_length() {
            self.sent = 0;
            self.later.pop_front();
        }
        Some(Piece::Chunk {
            id: self.id,
            constant,
            range,
            fault: self.fault.clone(),
        })
    }
}

enum Piece<F> {
    Head(F),
    Chunk {
        id: u64,
        constant: Constant,
        range: Range<usize>,
        fault: Option<Arc<OnceLock<tindra_ir::Error>>>,
    },
}

pub struct Outbox<F> {
    state: Mutex<State<F>>,
    /// Rung when a letter leaves, and when the stream goes.
    changed: Notify,
}

struct State<F> {
    letters: BTreeMap<Place, Letter<F>>,
    posted: u64,
    turns: u64,
    waker: Option<Waker>,
    is_closed: bool,
    is_abandoned: bool,
}

impl<F> Outbox<F> {
    /// An outbox, and the stream that empties it.
    pub fn open() -> (Arc<Self>, Outgoing<F>) {
        let state = State {
            letters: BTreeMap::new(),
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
        (outbox.clone(), Outgoing(outbox))
    }

    /// After closing, the letter is dropped.
    pub fn post(&self, rank: Rank, letter: Letter<F>) -> Place {
        let mut state = lock(&self.state);
        state.posted += 1;
        let place = Place(Reverse(rank), state.posted);
        if !state.is_closed {
            state.letters.insert(place, letter);
        }
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        place
    }

    /// Takes back what has not yet been sent of a letter.
    pub fn withdraw(&self, place: Place) -> Option<Letter<F>> {
        lock(&self.state).letters.remove(&place)
    }

    /// Ends the stream after the letters that it has.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        state.waker.take().into_iter().for_each(Waker::wake);
    }

    /// Ends the stream now.
    pub fn abandon(&self) {
        self.close();
        let mut state = lock(&self.state);
        state.is_abandoned = true;
        let letters = std::mem::take(&mut state.letters);
        drop(state);
        drop(letters);
        self.changed.notify_waiters();
    }

    pub async fn until_abandoned(&self) {
        self.until(|state| state.is_abandoned).await;
    }

    pub async fn until_shorter_than(&self, letters: usize) {
        self.until(|state| state.letters.len() < letters).await;
    }

    async fn until(&self, holds: impl Fn(&State<F>) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(&lock(&self.state)) {
                return;
            }
            changed.await;
        }
    }
}

impl<F> State<F> {
    fn whose_turn(&mut self) -> Option<Place> {
        let first = *self.letters.first_key_value()?.0;
        self.turns += 1;
        let is_shared = self.turns.is_multiple_of(BACKGROUND_SHARE) && first.0.0 != Rank::Control;
        let background = is_shared.then(|| {
            self.letters
                .range(Place(Reverse(Rank::Background), 0)..)
                .next()
        });
        Some(background.flatten().map_or(first, |(place, _)| *place))
    }
}

/// An outbox's messages. Dropping it abandons the outbox.
pub struct Outgoing<F>(Arc<Outbox<F>>);

impl<F: Frame> tokio_stream::Stream for Outgoing<F> {
    type Item = F;

    fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<F>> {
        let mut state = lock(&self.0.state);
        let Some(place) = state.whose_turn() else {
            state.waker = Some(task.waker().clone());
            return if state.is_closed {
                Poll::Ready(None)
            } else {
                Poll::Pending
            };
        };
        let letter = state.letters.get_mut(&place).expect("it was just found");
        let piece = letter.next_piece();
        let finished = letter
            .later
            .is_empty()
            .then(|| state.letters.remove(&place));
        let has_backlog = !state.letters.is_empty();
        drop(state);
        // Nobody waits for a short queue to get shorter.
        if finished.is_some() && has_backlog {
            self.0.changed.notify_waiters();
        }
        Poll::Ready(piece.map(|piece| match piece {
            Piece::Head(head) => head,
            Piece::Chunk {
                id,
                constant,
                range,
                fault,
            } => match packer::read(&constant, range) {
                Ok(bytes) => F::chunk(id, bytes),
                Err(error) => {
                    fault.inspect(|fault| _ = fault.set(error));
                    self.0.withdraw(place);
                    F::abort(id)
                }
            },
        }))
    }
}

impl<F> Drop for Outgoing<F> {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

#[cfg(test)]
mod tests {
    use tindra_ir::Tensor;
    use tokio_stream::Stream;

    use super::*;

    fn post(outbox: &Outbox<Request>, id: u64, rank: Rank, chunks: usize) {
        let mut packer = Packer::default();
        packer.tensor(&Tensor::vector(vec![0u8; chunks * CHUNK]));
        outbox.post(rank, Letter::new(id, Request { id, kind: None }, packer));
    }

    fn take(outgoing: &mut Outgoing<Request>, most: usize) -> Vec<u64> {
        let next =
            || match Pin::new(&mut *outgoing).poll_next(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(request) => request.map(|request| request.id),
                Poll::Pending => None,
            };
        std::iter::from_fn(next).take(most).collect()
    }

    #[test]
    fn an_urgent_letter_overtakes_one_that_is_half_sent() {
        loom::model(|| {
            let (outbox, mut outgoing) = Outbox::open();
            post(&outbox, 1, Rank::Priority(0), 3);
            post(&outbox, 2, Rank::Priority(0), 0);
            assert_eq!(take(&mut outgoing, 2), [1, 1]);
            post(&outbox, 3, Rank::Priority(1), 1);
            post(&outbox, 4, Rank::Control, 0);
            assert_eq!(take(&mut outgoing, 9), [4, 3, 3, 1, 1, 2]);
        });
    }

    #[test]
    fn a_load_gets_a_share_of_a_busy_link() {
        loom::model(|| {
            let (outbox, mut outgoing) = Outbox::open();
            post(&outbox, 0, Rank::Background, 5);
            (1..100).for_each(|id| post(&outbox, id, Rank::Priority(0), 0));
            assert_eq!(
                take(&mut outgoing, 48)
                    .iter()
                    .filter(|&&id| id == 0)
                    .count(),
                3
            );
        });
    }
}
