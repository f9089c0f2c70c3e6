//! Collecting a request's answer: by blocking, by computing it, or by polling.

use std::task::{Poll, Waker};

use super::{Request, take_span};
use crate::sync::{has_passed, lock, wait};
use crate::{Completion, Error};

impl Request {
    /// Blocks until the answer. A blocking submitter is given stages to compute meanwhile, which
    /// spares a wake-up.
    pub(crate) fn wait(&self) -> Completion {
        let mut state = lock(&self.state);
        let mut queued = Some(take_span(&mut state.queue_span).entered());
        let mut is_prepared = false;
        loop {
            if let Some(work) = state.callers_work.take() {
                let (threads, span) = (state.threads(), state.span.clone());
                let mut next = state.callers_stage.zip(Some(work));
                drop(state);
                threads.run(|seat| {
                    queued = None;
                    // A chain of stages keeps its place.
                    while let Some((stage, work)) = next.take() {
                        self.compute_in(seat, stage, work, &span);
                        let mut state = lock(&self.state);
                        next = state.callers_stage.zip(state.callers_work.take());
                    }
                });
                is_prepared = false;
            } else if let Some(completion) = state.completion.take() {
                drop(state);
                return completion;
            } else if state.context.is_some() && has_passed(self.deadline) {
                drop(state);
                self.stop(Error::Timeout);
            } else if is_prepared {
                let deadline = self.deadline.filter(|_| state.context.is_some());
                state.is_watched = true;
                state = wait(&self.changed, state, deadline);
                state.is_watched = false;
                continue;
            } else {
                drop(state);
                self.host.pool.before_waiting();
                is_prepared = true;
            }
            state = lock(&self.state);
        }
    }

    pub(crate) fn poll(&self, waker: &Waker) -> Poll<Completion> {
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
