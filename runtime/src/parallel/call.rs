//! One call on a parallel device: steps that fail together.
//!
//! A step is a run or a copy on one component. It starts when its operands are resolved, on the
//! thread that resolved the last, and always resolves its own results. The first failure is kept
//! and stops the call's other steps, whose results then get that failure rather than their own
//! cancellation; so do the results of any call that reads them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tindra_backend::device::Datum;
use tracing::Span;

use super::future::{FutureDatum, when_resolved};
use super::queue::{CallQueue, RunTurn};
use crate::clock::Instant;
use crate::error::ignore_panic;
use crate::nesting::{self, MAX_LAUNCH_DEPTH, nested};
use crate::sync::{AtomicBool, Condvar, Mutex, has_passed, lock, wait};
use crate::{Error, Result};

/// Shared by its steps. It leaves the queue when the last of them drops it.
pub(super) struct ParallelCall {
    pub(super) queue: Arc<CallQueue>,
    number: u64,
    pub(super) priority: i32,
    pub(super) deadline: Option<Instant>,
    pub(super) span: Span,
    stopped: AtomicBool,
    state: Mutex<CallState>,
    changed: Condvar,
}

#[derive(Default)]
struct CallState {
    failure: Option<Error>,
    stop_hooks: Vec<Box<dyn FnOnce() + Send>>,
    /// What the caller is waiting to read.
    answer: Option<Vec<Datum>>,
}

/// A step that has started, and so the duty to resolve its results.
pub(super) struct CallStep {
    pub(super) results: Vec<FutureDatum>,
    /// For a run: what the component's next run waits for.
    turn_ended: Option<FutureDatum>,
    pub(super) call: Arc<ParallelCall>,
}

impl CallStep {
    /// Resolves the step's results. Each gets its value, unless the step failed or the call has
    /// been stopped: then all get the call's first failure.
    ///
    /// A device does its runs one at a time. If this step is a run, the next may now start,
    /// whatever the outcome.
    pub(super) fn end(&self, outcome: Result<Vec<Datum>>) {
        match self.call.check_not_stopped().and(outcome) {
            Ok(values) => {
                for (result, value) in self.results.iter().zip(values) {
                    result.resolve(Ok(value));
                }
            }
            Err(error) => {
                let cause = self.call.fail(error);
                for result in &self.results {
                    result.resolve(Err(cause.clone()));
                }
            }
        }
        if let Some(turn) = &self.turn_ended {
            turn.resolve(Ok(Datum::default()));
        }
    }
}

impl ParallelCall {
    pub(super) fn new(
        queue: Arc<CallQueue>,
        number: u64,
        priority: i32,
        deadline: Option<Instant>,
        span: Span,
    ) -> Self {
        Self {
            queue,
            number,
            priority,
            deadline,
            span,
            stopped: AtomicBool::new(false),
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// Adds a step, and returns its results. Once `operands` are resolved and its `turn` has come,
    /// `start` is called with their values, and must see to it that the step [ends](CallStep::end).
    /// If the call has stopped or an operand has failed, the step ends without starting.
    pub(super) fn step(
        self: &Arc<Self>,
        operands: Vec<FutureDatum>,
        turn: Option<RunTurn>,
        result_count: usize,
        start: impl FnOnce(CallStep, Vec<Datum>) + Send + 'static,
    ) -> Vec<FutureDatum> {
        let (previous_run, turn_ended) = match turn {
            Some(turn) => (turn.after, Some(turn.ended)),
            None => (None, None),
        };
        let results: Vec<_> = (0..result_count)
            .map(|_| FutureDatum::unresolved())
            .collect();
        let step = CallStep {
            call: self.clone(),
            results: results.clone(),
            turn_ended,
        };
        let call = self.clone();
        when_resolved(operands, previous_run, move |values| {
            call.run_nested(move || {
                let not_stopped = step.call.check_not_stopped();
                let values = values.map_err(|cause| step.call.inherit(cause));
                match not_stopped.and(values) {
                    Ok(values) => start(step, values),
                    Err(error) => step.end(Err(error)),
                }
            });
        });
        results
    }

    /// Runs `next` now, or on the pool if a chain of steps has already made this stack deep.
    fn run_nested(self: Arc<Self>, next: impl FnOnce() + Send + 'static) {
        let depth = nesting::depth();
        if depth >= MAX_LAUNCH_DEPTH {
            let pool_request = self.queue.host.pool.acquire(self.priority);
            pool_request.spawn(move |_| nested(0, next));
            return;
        }
        // The call must be able to leave the queue while the steps that `next` sets off are
        // running.
        drop(self);
        nested(depth + 1, next);
    }

    /// Blocks until all of `futures` have values, or the call fails.
    pub(super) fn wait_for(self: &Arc<Self>, futures: Vec<FutureDatum>) -> Result<Vec<Datum>> {
        self.step(futures, None, 0, |step, values| {
            lock(&step.call.state).answer = Some(values);
            step.call.changed.notify_one();
        });
        self.queue.host.pool.before_waiting();
        let mut state = lock(&self.state);
        loop {
            if let Some(answer) = state.answer.take() {
                return Ok(answer);
            }
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            if has_passed(self.deadline) {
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

    /// Gives the call's first failure if it has stopped.
    fn check_not_stopped(&self) -> Result<()> {
        // `fail` keeps an earlier failure, so this is a timeout only if there was none.
        if self.is_stopped() {
            Err(self.fail(Error::Timeout))
        } else {
            Ok(())
        }
    }

    /// Has `hook` called when the call fails, or now if it has.
    pub(super) fn on_stop(&self, hook: Box<dyn FnOnce() + Send>) {
        let mut state = lock(&self.state);
        if state.failure.is_none() {
            state.stop_hooks.push(hook);
            return;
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

    /// Returns the call's first failure. If that is `error`, it also shows it to `if_first`, wakes
    /// the caller and tells the devices.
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
        for hook in hooks {
            ignore_panic(hook);
        }
        error
    }
}

impl Drop for ParallelCall {
    fn drop(&mut self) {
        self.queue.end(self.number);
    }
}
