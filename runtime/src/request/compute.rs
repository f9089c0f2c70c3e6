//! What a request offers the devices that run its stages: its urgency, and the host's threads.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tindra_backend::device::{Operands, Requester, Work};
use tindra_backend::{Observer, Result};
use tindra_pool::Seat;
use tracing::Span;

use super::{HostRequest, Reply, take_span};
use crate::clock::Instant;
use crate::lending::lend;
use crate::sync::{has_passed, lock};

impl Requester for HostRequest {
    fn priority(&self) -> i32 {
        self.priority
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    #[inline]
    fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed) || has_passed(self.deadline)
    }

    fn on_stop(&self, hook: Box<dyn FnOnce() + Send>) {
        let mut state = lock(&self.state);
        if !state.is_answered() {
            state.stop_hooks.push(hook);
            return;
        }
        drop(state);
        hook();
    }

    fn compute(self: Arc<Self>, stage: usize, work: Work) {
        let mut state = lock(&self.state);
        // Give the stage to a blocking submitter if that is idle, which spares waking a worker. But
        // inside a run that cannot stop, the submitter could not return by its deadline.
        let can_return_on_time =
            self.deadline.is_none() || state.device(&self, stage).info.can_stop();
        let caller_is_idle =
            matches!(state.reply, Reply::Blocking) && state.callers_stage.is_none();
        if caller_is_idle && can_return_on_time {
            state.callers_stage = Some(stage);
            state.callers_work = Some(work);
            return self.notify(state);
        }

        // Otherwise it is a task for the pool.
        let pool_request = state.pool_request();
        let span = state.span.clone();
        let queue_span = take_span(&mut state.queue_span);
        drop(state);
        pool_request.spawn(move |seat| {
            drop(queue_span);
            self.compute_in(seat, stage, work, &span);
        });
    }

    fn finished(
        self: Arc<Self>,
        stage: usize,
        operands: Operands,
        result: Result<()>,
        busy: Option<Duration>,
    ) {
        self.stage_ended(stage, operands, result, busy);
    }
}

impl HostRequest {
    /// Does a stage's work on this thread, lending it the pool's threads through `seat`.
    pub(super) fn compute_in(
        &self,
        seat: &Seat<'_>,
        stage: usize,
        work: Work,
        request_span: &Span,
    ) {
        let name = self.deployment.stages[stage].outline.name();
        let span = tracing::info_span!(parent: request_span, "partition", name).entered();
        let observer = self
            .observer
            .as_deref()
            .map(|observer| observer as &dyn Observer);
        lend(seat, self, &span, observer, work);
    }
}
