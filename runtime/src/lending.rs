//! Lends the host's threads to a backend for one run.

use tindra_backend::device::{Requester, Work};
use tindra_backend::{Error, Observer, Parallel, Result, Run, Step};
use tindra_pool::Seat;
use tracing::Span;

/// Does `work` in `seat`, under `span`, until `request` is stopped.
pub(crate) fn lend(
    seat: &Seat<'_>,
    request: &impl Requester,
    span: &Span,
    observer: Option<&dyn Observer>,
    work: Work,
) {
    let threads = SeatThreads {
        seat,
        request,
        span,
    };
    // A span for each operator costs time, so add them only if someone records them.
    let is_traced = !span.is_disabled() && tracing::span_enabled!(tracing::Level::DEBUG);
    let tracing_observer = TracingObserver(observer);
    let observer: Option<&dyn Observer> = if is_traced {
        Some(&tracing_observer)
    } else {
        observer
    };
    work(&Run::new(&threads).with_observer(observer));
}

/// A seat in the pool, as a backend sees it.
struct SeatThreads<'a, R> {
    seat: &'a Seat<'a>,
    request: &'a R,
    span: &'a Span,
}

impl<R: Requester> SeatThreads<'_, R> {
    #[inline]
    fn check_not_stopped(&self) -> Result<()> {
        if self.request.is_stopped() {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }
}

impl<R: Requester> Parallel for SeatThreads<'_, R> {
    fn threads(&self) -> usize {
        self.seat.threads()
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        let request = self.request;
        // Pieces run on other threads, which have to be told the operator's span.
        let parent = (!self.span.is_disabled()).then(Span::current);
        self.seat.for_each(pieces, &move |piece, lane| {
            if !request.is_stopped() {
                let _span = parent
                    .as_ref()
                    .map(|parent| tracing::trace_span!(parent: parent, "piece", piece).entered());
                work(piece, lane);
            }
        });
        // A stopped request stays stopped, so this catches any piece that was skipped.
        self.check_not_stopped()
    }

    fn checkpoint(&self) -> Result<()> {
        self.check_not_stopped()?;
        // Giving way can take long, so check again afterwards.
        self.seat.checkpoint();
        self.check_not_stopped()
    }
}

/// Puts a span around each step.
struct TracingObserver<'a>(Option<&'a dyn Observer>);

impl Observer for TracingObserver<'_> {
    fn step(&self, step: &Step, work: &mut dyn FnMut()) {
        let _span =
            tracing::debug_span!("operator", name = step.operator(), node = step.label()).entered();
        match self.0 {
            Some(observer) => observer.step(step, work),
            None => work(),
        }
    }
}
