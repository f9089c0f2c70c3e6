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
    let (threads, traced) = (
        Threads {
            seat,
            request,
            span,
        },
        Traced(observer),
    );
    let is_traced = !span.is_disabled() && tracing::span_enabled!(tracing::Level::DEBUG);
    work(&Run::new(&threads).with_observer(if is_traced { Some(&traced) } else { observer }));
}

/// A seat in the pool, as a backend sees it.
struct Threads<'a, R> {
    seat: &'a Seat<'a>,
    request: &'a R,
    span: &'a Span,
}

impl<R: Requester> Threads<'_, R> {
    #[inline]
    fn check(&self) -> Result<()> {
        if self.request.is_stopped() {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }
}

impl<R: Requester> Parallel for Threads<'_, R> {
    fn threads(&self) -> usize {
        self.seat.threads()
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        let (request, parent) = (self.request, (!self.span.is_disabled()).then(Span::current));
        self.seat.for_each(pieces, &move |piece, lane| {
            if !request.is_stopped() {
                let _span = parent
                    .as_ref()
                    .map(|parent| tracing::trace_span!(parent: parent, "piece", piece).entered());
                work(piece, lane);
            }
        });
        // A request never stops being stopped, so this catches any piece that was skipped.
        self.check()
    }

    fn checkpoint(&self) -> Result<()> {
        self.check()?;
        self.seat.checkpoint();
        self.check()
    }
}

/// Puts a span around each step.
struct Traced<'a>(Option<&'a dyn Observer>);

impl Observer for Traced<'_> {
    fn step(&self, step: &Step, work: &mut dyn FnMut()) {
        let _span =
            tracing::debug_span!("operator", name = step.operator(), node = step.label()).entered();
        match self.0 {
            Some(observer) => observer.step(step, work),
            None => work(),
        }
    }
}
