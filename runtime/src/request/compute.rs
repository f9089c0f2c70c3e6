//! What a request offers the devices that run its stages: its urgency, and the host's threads.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tindra_backend::device::{Operands, Requester, Work};
use tindra_backend::{Observer, Result};
use tindra_pool::Seat;
use tracing::Span;

use super::{Reply, Request, take_span};
use crate::clock::Instant;
use crate::lending::lend;
use crate::sync::{has_passed, lock};

impl Requester for Request {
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
        if state.context.is_some() {
            return state.stop_hooks.push(hook);
        }
        drop(state);
        hook();
    }

    fn compute(self: Arc<Self>, stage: usize, work: Work) {
        let mut state = lock(&self.state);
        // A submitter inside a run that cannot stop could not be answered on time.
        let can_return_on_time =
            self.deadline.is_none() || state.device(&self, stage).info.can_stop();
        if matches!(state.reply, Reply::Blocking)
            && state.callers_stage.is_none()
            && can_return_on_time
        {
            state.callers_stage = Some(stage);
            state.callers_work = Some(work);
            return self.notify(state);
        }
        let (threads, span, queued) = (
            state.threads(),
            state.span.clone(),
            take_span(&mut state.queue_span),
        );
        drop(state);
        threads.spawn(move |seat| {
            drop(queued);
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

impl Request {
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
