//! Answers requests at their deadlines. Its thread starts with the first that needs it, and sleeps
//! until the earliest.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};

use crate::clock::Instant;
use crate::request::Request;
use crate::sync::thread::{self, JoinHandle};
use crate::sync::{Condvar, Mutex, is_due, lock, wait};
use crate::{Error, RequestId, Result};

pub(crate) struct Timer(Arc<(Mutex<Alarms>, Condvar)>);

#[derive(Default)]
struct Alarms {
    due: BTreeMap<(Instant, RequestId), Weak<Request>>,
    /// When the thread will next look, if not only on being woken.
    next_look: Option<Instant>,
    thread: Option<JoinHandle<()>>,
    closed: bool,
}

impl Timer {
    pub(crate) fn new() -> Self {
        Self(Arc::new((Mutex::new(Alarms::default()), Condvar::new())))
    }

    pub(crate) fn arm(&self, deadline: Instant, request: &Arc<Request>) -> Result<()> {
        let mut alarms = lock(&self.0.0);
        if alarms.thread.is_none() {
            let shared = self.0.clone();
            let thread = thread::Builder::new()
                .name("tindra-timer".into())
                .spawn(move || serve(&shared.0, &shared.1));
            match thread {
                Ok(thread) => alarms.thread = Some(thread),
                // The platform has no threads. The request then runs on its submitter, which checks
                // the deadline between pieces.
                Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(()),
                Err(error) => {
                    return Err(Error::Settings(format!(
                        "cannot start the thread that keeps deadlines: {error}"
                    )));
                }
            }
        }
        alarms
            .due
            .insert((deadline, request.id), Arc::downgrade(request));
        if alarms.next_look.is_none_or(|next| deadline < next) {
            alarms.next_look = Some(deadline);
            self.0.1.notify_one();
        }
        Ok(())
    }

    pub(crate) fn disarm(&self, deadline: Instant, request: RequestId) {
        lock(&self.0.0).due.remove(&(deadline, request));
    }

    pub(crate) fn shut_down(&self) {
        let mut alarms = lock(&self.0.0);
        alarms.closed = true;
        let thread = alarms.thread.take();
        drop(alarms);
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id())
        {
            self.0.1.notify_one();
            drop(thread.join());
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.shut_down();
    }
}

fn serve(alarms: &Mutex<Alarms>, changed: &Condvar) {
    let mut guard = lock(alarms);
    while !guard.closed {
        guard.next_look = guard
            .due
            .first_key_value()
            .map(|(&(deadline, _), _)| deadline);
        match guard.next_look {
            Some(deadline) if is_due(deadline) => {
                let request = guard
                    .due
                    .pop_first()
                    .and_then(|(_, request)| request.upgrade());
                drop(guard);
                if let Some(request) = request {
                    request.expire();
                }
                guard = lock(alarms);
            }
            next => guard = wait(changed, guard, next),
        }
    }
}
