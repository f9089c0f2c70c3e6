//! One call on a parallel device: steps that fail together.
//!
//! A step is a run or a copy on one component. It starts when its operands are settled, on the
//! thread that settled the last, and always settles its own results. The first failure is kept and
//! stops the call's other steps, whose results then get that failure rather than their own
//! cancellation; so do the results of any call that reads them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tindra_backend::device::Datum;
use tracing::Span;

use super::part::{Part, when_settled};
use super::queue::{Queue, Turn};
use crate::clock::Instant;
use crate::error::contained;
use crate::nesting::{self, DEEPEST_NESTING, nested};
use crate::sync::{AtomicBool, Condvar, Mutex, has_passed, lock, wait};
use crate::{Error, Result};

pub(super) struct Call {
    pub(super) queue: Arc<Queue>,
    number: u64,
    pub(super) priority: i32,
    pub(super) deadline: Option<Instant>,
    pub(super) span: Span,
    stopped: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    failure: Option<Error>,
    stop_hooks: Vec<Box<dyn FnOnce() + Send>>,
    /// What the caller is waiting to read.
    answer: Option<Vec<Datum>>,
}

/// A step that has started, and so the duty to settle its results.
pub(super) struct Step {
    pub(super) results: Vec<Part>,
    turn_ended: Option<Part>,
    pub(super) call: Arc<Call>,
}

impl Step {
    /// Takes a value for each result.
    pub(super) fn end(&self, outcome: Result<Vec<Datum>>) {
        match self.call.check().and(outcome) {
            Ok(values) => self
                .results
                .iter()
                .zip(values)
                .for_each(|(part, value)| part.settle(Ok(value))),
            Err(error) => {
                let cause = self.call.fail(error);
                self.results
                    .iter()
                    .for_each(|part| part.settle(Err(cause.clone())));
            }
        }
        if let Some(turn) = &self.turn_ended {
            turn.settle(Ok(Datum::default()));
        }
    }
}

impl Call {
    pub(super) fn new(
        queue: Arc<Queue>,
        number: u64,
        priority: i32,
        deadline: Option<Instant>,
        span: Span,
    ) -> Self {
        let (stopped, state, changed) = (AtomicBool::new(false), Mutex::default(), Condvar::new());
        Self {
            queue,
            number,
            priority,
            deadline,
            span,
            stopped,
            state,
            changed,
        }
    }

    /// Adds a step with this many results, which `start` is given with the values of its operands.
    pub(super) fn step(
        self: &Arc<Self>,
        operands: Vec<Part>,
        turn: Option<Turn>,
        results: usize,
        start: impl FnOnce(Step, Vec<Datum>) + Send + 'static,
    ) -> Vec<Part> {
        let (after, turn_ended) = turn.map_or((None, None), |turn| (turn.after, Some(turn.ended)));
        let results: Vec<_> = (0..results).map(|_| Part::awaited()).collect();
        let (call, step) = (
            self.clone(),
            Step {
                call: self.clone(),
                results: results.clone(),
                turn_ended,
            },
        );
        when_settled(operands, after, move |values| {
            call.go_on(move || {
                match step
                    .call
                    .check()
                    .and(values.map_err(|cause| step.call.inherit(cause)))
                {
                    Ok(values) => start(step, values),
                    Err(error) => step.end(Err(error)),
                }
            });
        });
        results
    }

    fn go_on(self: Arc<Self>, next: impl FnOnce() + Send + 'static) {
        let depth = nesting::depth();
        if depth >= DEEPEST_NESTING {
            return self
                .queue
                .host
                .pool
                .acquire(self.priority)
                .spawn(move |_| nested(0, next));
        }
        drop(self);
        nested(depth + 1, next);
    }

    /// Blocks until all of `parts` have values, or the call fails.
    pub(super) fn wait_for(self: &Arc<Self>, parts: Vec<Part>) -> Result<Vec<Datum>> {
        self.step(parts, None, 0, |step, values| {
            lock(&step.call.state).answer = Some(values);
            step.call.changed.notify_one();
        });
        self.queue.host.pool.before_waiting();
        let mut state = lock(&self.state);
        loop {
            if let Some(answer) = state
                .answer
                .take()
                .map(Ok)
                .or_else(|| state.failure.clone().map(Err))
            {
                return answer;
            } else if has_passed(self.deadline) {
                drop(state);
                return Err(self.fail(Error::Timeout));
            }
            state = wait(&self.changed, state, self.deadline);
        }
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed) || has_passed(self.deadline)
    }

    fn check(&self) -> Result<()> {
        // A failure that came first is kept, so this counts only if the deadline is the reason.
        if self.is_stopped() {
            Err(self.fail(Error::Timeout))
        } else {
            Ok(())
        }
    }

    pub(super) fn on_stop(&self, hook: Box<dyn FnOnce() + Send>) {
        let mut state = lock(&self.state);
        if state.failure.is_none() {
            return state.stop_hooks.push(hook);
        }
        drop(state);
        hook();
    }

    /// Stops the call, and gives its first failure.
    pub(super) fn fail(&self, error: Error) -> Error {
        self.stop(error, |error| self.queue.note_failure(error))
    }

    /// As [`Self::fail`], for the failure of an operand, which the queue has heard of.
    fn inherit(&self, cause: Error) -> Error {
        self.stop(cause, |_| ())
    }

    fn stop(&self, error: Error, if_first: impl FnOnce(&Error)) -> Error {
        let mut state = lock(&self.state);
        if let Some(first) = &state.failure {
            return first.clone();
        }
        if_first(&error);
        state.failure = Some(error.clone());
        self.stopped.store(true, Relaxed);
        let hooks = std::mem::take(&mut state.stop_hooks);
        drop(state);
        self.changed.notify_one();
        hooks.into_iter().for_each(contained);
        error
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.queue.end(self.number);
    }
}
