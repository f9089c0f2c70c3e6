//! The requests that wait for a reply. Each ends exactly once: whoever takes it out of the table
//! ends it.

use std::collections::HashMap;
use std::sync::Arc;

use tindra_backend::{Error, Result};

use crate::sync::{Mutex, lock};
use crate::wire::proto::{Empty, Request, request};
use crate::wire::{Outbox, OutboxKey, OutgoingMessage, Packer, Urgency};

pub type Callback<T> = Box<dyn FnOnce(Result<T>) + Send>;

/// By id: where each call's message is in the outbox, and what to call at its end.
type OpenCalls<T> = HashMap<u64, (OutboxKey, Callback<T>)>;

pub struct Calls<T> {
    outbox: Arc<Outbox<Request>>,
    /// The open calls, or the reason why the connection is lost.
    open: Mutex<Result<OpenCalls<T>>>,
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

    /// The message is posted under the lock, so that its reply finds the call.
    pub fn send(
        &self,
        id: u64,
        urgency: Urgency,
        message: Result<OutgoingMessage<Request>>,
        then: Callback<T>,
    ) {
        let mut open = lock(&self.open);
        let error = match (&mut *open, message) {
            (Ok(open), Ok(message)) => {
                let key = self.outbox.post(urgency, message);
                open.insert(id, (key, then));
                return;
            }
            (Err(error), _) => error.clone(),
            (_, Err(error)) => error,
        };
        drop(open);
        then(Err(error));
    }

    /// Sends a short request ahead of the others, and expects no reply.
    pub fn post_control(&self, id: u64, kind: request::Kind) {
        let request = Request {
            id,
            kind: Some(kind),
        };
        let message = OutgoingMessage::new(id, request, Packer::default());
        self.outbox.post(Urgency::Control, message);
    }

    /// Cancels a call, if it is open. One that the worker has not heard of ends now. Any other ends
    /// with the worker's reply.
    pub fn cancel(&self, id: u64) {
        let mut guard = lock(&self.open);
        let Ok(open) = &mut *guard else { return };
        let Some(&(key, _)) = open.get(&id) else {
            return;
        };
        let worker_has_heard = match self.outbox.withdraw(key) {
            Some(unsent) => unsent.is_begun(),
            None => true,
        };
        if worker_has_heard {
            return self.post_control(id, request::Kind::Cancel(Empty {}));
        }
        let call = open.remove(&id);
        // Callbacks run outside the lock, since they may send requests.
        drop(guard);
        if let Some((_, then)) = call {
            then(Err(Error::Stopped));
        }
    }

    /// Ends the call, if it is open.
    pub fn end(&self, id: u64, answer: impl FnOnce() -> Result<T>) {
        let call = match &mut *lock(&self.open) {
            Ok(open) => open.remove(&id),
            Err(_) => None,
        };
        let Some((key, then)) = call else { return };
        let answer = answer();
        if answer.is_err() {
            // An upload may be refused before it has all been sent.
            self.outbox.withdraw(key);
        }
        then(answer);
    }

    /// Fails every open call, and every later one.
    pub fn lose(&self, error: &Error) {
        let open = std::mem::replace(&mut *lock(&self.open), Err(error.clone()));
        self.outbox.abandon();
        let Ok(open) = open else { return };
        for (_, then) in open.into_values() {
            then(Err(error.clone()));
        }
    }
}
