//! Answers requests at their deadlines. Its thread starts with the first that needs it, and sleeps
//! until the earliest.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};

use crate::clock::Instant;
use crate::request::HostRequest;
use crate::sync::thread::{self, JoinHandle};
use crate::sync::{Condvar, Mutex, is_due, lock, wait};
use crate::{Error, RequestId, Result};

pub(crate) struct Timer {
    shared: Arc<SharedTimer>,
}

/// What the timer shares with its thread.
struct SharedTimer {
    alarms: Mutex<Alarms>,
    /// Signalled when there is an earlier alarm, or the timer closes.
    changed: Condvar,
}

#[derive(Default)]
struct Alarms {
    due: BTreeMap<(Instant, RequestId), Weak<HostRequest>>,
    /// When the thread will wake by itself. `None` if it sleeps until it is signalled.
    next_wake_up: Option<Instant>,
    thread: Option<JoinHandle<()>>,
    closed: bool,
}

impl Timer {
    pub(crate) fn new() -> Self {
        let shared = SharedTimer {
            alarms: Mutex::new(Alarms::default()),
            changed: Condvar::new(),
        };
        Self {
            shared: Arc::new(shared),
        }
    }

    /// Has `request` expire at `deadline`. Fails if the thread cannot start.
    pub(crate) fn arm(&self, deadline: Instant, request: &Arc<HostRequest>) -> Result<()> {
        let mut alarms = lock(&self.shared.alarms);
        if alarms.thread.is_none() {
            let shared = self.shared.clone();
            let thread = thread::Builder::new()
                .name("tindra-timer".into())
                .spawn(move || serve(&shared));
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
        // Wake the thread only if it would otherwise sleep past this deadline.
        if alarms.next_wake_up.is_none_or(|next| deadline < next) {
            alarms.next_wake_up = Some(deadline);
            self.shared.changed.notify_one();
        }
        Ok(())
    }

    pub(crate) fn disarm(&self, deadline: Instant, request: RequestId) {
        lock(&self.shared.alarms).due.remove(&(deadline, request));
    }

    /// Ends the thread, and waits for that unless this is that thread.
    pub(crate) fn shut_down(&self) {
        let mut alarms = lock(&self.shared.alarms);
        alarms.closed = true;
        let thread = alarms.thread.take();
        drop(alarms);
        if let Some(thread) = thread
            && thread.thread().id() != thread::current().id()
        {
            self.shared.changed.notify_one();
            drop(thread.join());
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.shut_down();
    }
}

/// The timer thread: expires the earliest request if it is due, and otherwise sleeps until it is.
fn serve(shared: &SharedTimer) {
    let mut alarms = lock(&shared.alarms);
    while !alarms.closed {
        let earliest = alarms.due.keys().next().map(|&(deadline, _)| deadline);
        alarms.next_wake_up = earliest;
        if !earliest.is_some_and(is_due) {
            alarms = wait(&shared.changed, alarms, earliest);
            continue;
        }
        let request = alarms
            .due
            .pop_first()
            .and_then(|(_, request)| request.upgrade());
        // Expiring disarms the alarm, which takes this lock.
        drop(alarms);
        if let Some(request) = request {
            request.expire();
        }
        alarms = lock(&shared.alarms);
    }
}
