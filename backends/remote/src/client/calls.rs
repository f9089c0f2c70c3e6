//! The requests that wait for a reply. Each ends exactly once: whoever takes it out of the table
//! ends it.

use std::collections::HashMap;
use std::sync::Arc;

use tindra_backend::{Error, Result};

use crate::sync::{Mutex, lock};
use crate::wire::proto::{Empty, Request, request};
use crate::wire::{Letter, Outbox, Packer, Place, Rank};

pub type Callback<T> = Box<dyn FnOnce(Result<T>) + Send>;

type Open<T> = HashMap<u64, (Place, Callback<T>)>;

pub struct Calls<T> {
    outbox: Arc<Outbox<Request>>,
    /// Or else why the connection is lost.
    open: Mutex<Result<Open<T>>>,
}

impl<T> Calls<T> {
    pub fn new(outbox: Arc<Outbox<Request>>) -> Self {
        Self {
            outbox,
            open: Mutex::new(Ok(HashMap::new())),
        }
    }

    /// An error if the connection is lost.
    pub fn check(&self) -> Result<()> {
        lock(&self.open).as_ref().map(drop).map_err(Error::clone)
    }

    /// The letter is posted under the lock, so that its reply finds the call.
    pub fn send(&self, id: u64, rank: Rank, letter: Result<Letter<Request>>, then: Callback<T>) {
        let mut open = lock(&self.open);
        let error = match (&mut *open, letter) {
            (Ok(open), Ok(letter)) => {
                return drop(open.insert(id, (self.outbox.post(rank, letter), then)));
            }
            (Err(error), _) => error.clone(),
            (_, Err(error)) => error,
        };
        drop(open);
        then(Err(error));
    }

    /// Sends a short request ahead of the others, and expects no reply.
    pub fn post_control(&self, id: u64, kind: request::Kind) {
        self.outbox.post(
            Rank::Control,
            Letter::new(
                id,
                Request {
                    id,
                    kind: Some(kind),
                },
                Packer::default(),
            ),
        );
    }

    /// Has the call end soon, if it is open: now, unless the worker has heard of it.
    pub fn cancel(&self, id: u64) {
        let mut guard = lock(&self.open);
        let Ok(open) = &mut *guard else { return };
        let Some(unsent) = open.get(&id).map(|&(place, _)| self.outbox.withdraw(place)) else {
            return;
        };
        if unsent.is_none_or(|letter| letter.is_begun()) {
            return self.post_control(id, request::Kind::Cancel(Empty {}));
        }
        let call = open.remove(&id);
        drop(guard);
        call.into_iter()
            .for_each(|(_, then)| then(Err(Error::Stopped)));
    }

    /// Ends the call, if it is open.
    pub fn end(&self, id: u64, answer: impl FnOnce() -> Result<T>) {
        let Some((place, then)) = lock(&self.open)
            .as_mut()
            .ok()
            .and_then(|open| open.remove(&id))
        else {
            return;
        };
        let answer = answer();
        if answer.is_err() {
            // An upload may be refused before it has all been sent.
            self.outbox.withdraw(place);
        }
        then(answer);
    }

    /// Fails every open call, and every later one.
    pub fn lose(&self, error: &Error) {
        let open = std::mem::replace(&mut *lock(&self.open), Err(error.clone()));
        self.outbox.abandon();
        open.into_iter()
            .flatten()
            .for_each(|(_, (_, then))| then(Err(error.clone())));
    }
}
