//! Answering a request exactly once, and stopping one early.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Callback, HostRequest, Reply, RequestState, take_span};
use crate::error::ignore_panic;
use crate::nesting::{self, MAX_CALLBACK_DEPTH, nested};
use crate::shared::SharedHost;
use crate::sync::lock;
use crate::{Completion, Context, Error, Outcome, Result};

/// The sole right to answer a request.
#[must_use]
pub(super) struct Answer {
    context: Context,
    reply: Reply,
}

impl Answer {
    /// Gives back this context rather than the one that was submitted.
    pub(super) fn with_context(self, context: Context) -> Self {
        Self { context, ..self }
    }

    pub(super) fn context_mut(&mut self) -> &mut Context {
        &mut self.context
    }

    pub(super) fn into_context(self) -> Context {
        self.context
    }
}

impl HostRequest {
    /// Answers with `reason` now, unless there has been an answer, and has the work stop.
    pub(crate) fn stop(&self, reason: Error) {
        if let Some(answer) = self.halt(&reason) {
            self.deliver(answer, Err(reason));
        }
    }

    /// Stops the request because its deadline has passed. The timer's thread calls this.
    pub(crate) fn expire(self: Arc<Self>) {
        if let Some(answer) = self.halt(&Error::Timeout) {
            self.deliver_without_blocking(answer, Err(Error::Timeout));
        }
    }

    /// As [`Self::deliver`], for a thread that has others to answer. A callback may block, and so
    /// runs elsewhere.
    pub(super) fn deliver_without_blocking(self: &Arc<Self>, answer: Answer, result: Result<()>) {
        if matches!(answer.reply, Reply::Callback(_)) {
            let request = self.clone();
            let deliver = move || request.deliver(answer, result);
            self.host.pool.spawn_blocking(deliver);
        } else {
            self.deliver(answer, result);
        }
    }

    /// Marks the request as stopped, takes it out of the queue, and tells its devices. Returns the
    /// right to answer it, or `None` if it has been answered.
    fn halt(&self, reason: &Error) -> Option<Answer> {
        let mut state = lock(&self.state);
        let hooks = std::mem::take(&mut state.stop_hooks);
        let answer = self.claim_answer(&mut state)?;
        self.stopped.store(true, Ordering::Relaxed);
        let is_counted = state.is_counted;
        drop(state);
        if is_counted {
            self.host.update(|directory| {
                directory.count(self.network, Outcome::of(&Err(reason.clone())));
                directory.withdraw(self, self.submitted.elapsed());
            });
        }
        for hook in hooks {
            ignore_panic(hook);
        }
        Some(answer)
    }

    /// Takes the right to answer, unless someone else has, and cancels the alarm.
    pub(super) fn claim_answer(&self, state: &mut RequestState) -> Option<Answer> {
        let context = state.context.take()?;
        if state.has_alarm
            && let Some(deadline) = self.deadline
        {
            self.host.timer.disarm(deadline, self.id);
        }
        Some(Answer {
            context,
            reply: std::mem::replace(&mut state.reply, Reply::Held),
        })
    }

    /// Gives the submitter its answer: to its callback, or else by storing it and waking whoever
    /// waits. The caller must hold no lock.
    pub(super) fn deliver(&self, answer: Answer, result: Result<()>) {
        let completion = Completion::new(self.id, answer.context, result);
        let mut state = lock(&self.state);
        // Dropping these runs other people's code, so it waits until the lock is released.
        let leftovers = (
            take_span(&mut state.queue_span),
            take_span(&mut state.span),
            std::mem::take(&mut state.stop_hooks),
        );
        if let Reply::Callback(callback) = answer.reply {
            drop(state);
            drop(leftovers);
            return call_back(&self.host, self.priority, callback, completion);
        }
        state.completion = Some(completion);
        let waker = state.waker.take();
        self.notify(state);
        drop(leftovers);
        if let Some(waker) = waker {
            ignore_panic(|| waker.wake());
        }
    }
}

/// Calls a submitter's callback.
///
/// A callback may submit a request that is refused at once, whose callback submits the next, and so
/// on without end. So past a certain depth the chain goes on from a worker's fresh stack.
pub(crate) fn call_back(
    host: &SharedHost,
    priority: i32,
    callback: Callback,
    completion: Completion,
) {
    let call_at_depth = move |depth| {
        // The callback may block, and must then hold nothing but its thread.
        tindra_pool::step_aside();
        nested(depth, || callback(completion));
    };
    let depth = nesting::depth();
    if depth < MAX_CALLBACK_DEPTH {
        call_at_depth(depth + 1);
    } else {
        host.pool.acquire(priority).spawn(move |_| call_at_depth(0));
    }
}
