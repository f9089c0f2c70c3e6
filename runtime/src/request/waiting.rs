//! Collecting a request's answer: by blocking, by computing it, or by polling.

use std::task::{Poll, Waker};

use super::{HostRequest, take_span};
use crate::sync::{has_passed, lock, wait};
use crate::{Completion, Error};

impl HostRequest {
    /// Blocks until the answer. A blocking submitter is given stages to compute meanwhile, which
    /// spares a wake-up.
    pub(crate) fn wait(&self) -> Completion {
        let mut state = lock(&self.state);
        let mut queue_span = Some(take_span(&mut state.queue_span).entered());
        let mut is_ready_to_sleep = false;
        loop {
            if let Some(work) = state.callers_work.take() {
                // We have been given a stage to compute.
                let pool_request = state.pool_request();
                let span = state.span.clone();
                let mut next = state.callers_stage.zip(Some(work));
                drop(state);
                pool_request.run(|seat| {
                    queue_span = None;
                    // Ending one stage may give us the next, for which we keep our place.
                    while let Some((stage, work)) = next.take() {
                        self.compute_in(seat, stage, work, &span);
                        let mut state = lock(&self.state);
                        next = state.callers_stage.zip(state.callers_work.take());
                    }
                });
                is_ready_to_sleep = false;
            } else if let Some(completion) = state.completion.take() {
                drop(state);
                return completion;
            } else if !state.is_answered() && has_passed(self.deadline) {
                drop(state);
                self.stop(Error::Timeout);
            } else if !is_ready_to_sleep {
                // This may run tasks, so it needs the lock released and another look afterwards.
                drop(state);
                self.host.pool.before_waiting();
                is_ready_to_sleep = true;
            } else {
                // Once someone is answering, the answer is about to come whatever the time.
                let deadline = if state.is_answered() {
                    None
                } else {
                    self.deadline
                };
                state.is_watched = true;
                state = wait(&self.changed, state, deadline);
                state.is_watched = false;
                continue;
            }
            state = lock(&self.state);
        }
    }

    /// Takes the answer if it is there, and otherwise has `waker` woken when it comes.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<Completion> {
        // Cloning and dropping a waker run the async runtime's code, so neither is under the lock.
        let waker = waker.clone();
        let mut state = lock(&self.state);
        if let Some(completion) = state.completion.take() {
            return Poll::Ready(completion);
        }
        let earlier = state.waker.replace(waker);
        drop(state);
        drop(earlier);
        Poll::Pending
    }

    pub(crate) fn has_completion(&self) -> bool {
        lock(&self.state).completion.is_some()
    }
}
