//! A value that may not be there yet, and waiting for several without a thread.

use std::sync::Arc;

use tindra_backend::device::Datum;
use tindra_ir::Tensor;

use crate::Result;
use crate::sync::{Mutex, lock};

/// One component of a tensor. It is settled exactly once, with its value or with the reason why it
/// has none.
#[derive(Clone)]
pub(super) struct Part(Arc<Mutex<State>>);

enum State {
    Awaited(Vec<Arc<Waiter>>),
    Settled(Result<Datum>),
}

/// How many parts are missing, and what to do once none is.
struct Waiter(Mutex<(usize, Option<Action>)>);

type Action = Box<dyn FnOnce() + Send>;

impl Waiter {
    fn count_down(&self) {
        let mut waiter = lock(&self.0);
        waiter.0 -= 1;
        let is_last = waiter.0 == 0;
        let action = waiter.1.take_if(|_| is_last);
        drop(waiter);
        if let Some(action) = action {
            action();
        }
    }
}

impl Part {
    pub(super) fn awaited() -> Self {
        Self(Arc::new(Mutex::new(State::Awaited(Vec::new()))))
    }

    pub(super) fn on_host(tensor: Tensor) -> Self {
        Self(Arc::new(Mutex::new(State::Settled(Ok(Datum::Host(
            tensor.into(),
        ))))))
    }

    /// Whatever waited only for this goes on, on this thread.
    pub(super) fn settle(&self, outcome: Result<Datum>) {
        let before = std::mem::replace(&mut *lock(&self.0), State::Settled(outcome));
        if let State::Awaited(waiters) = before {
            waiters.into_iter().for_each(|waiter| waiter.count_down());
        }
    }

    fn outcome(&self) -> Result<Datum> {
        match &*lock(&self.0) {
            State::Settled(outcome) => outcome.clone(),
            State::Awaited(_) => unreachable!("a waiter goes on only when its parts are settled"),
        }
    }
}

/// Once `parts` and `after` are settled, calls `action` with the values of `parts` or the first of
/// their errors.
pub(super) fn when_settled(
    parts: Vec<Part>,
    after: Option<Part>,
    action: impl FnOnce(Result<Vec<Datum>>) + Send + 'static,
) {
    let awaited: Vec<Part> = parts.iter().cloned().chain(after).collect();
    let action = Box::new(move || action(parts.into_iter().map(|part| part.outcome()).collect()));
    // The one more is this call's, so that the action cannot start before it has let go of the
    // parts.
    let waiter = Arc::new(Waiter(Mutex::new((awaited.len() + 1, Some(action)))));
    for part in awaited {
        match &mut *lock(&part.0) {
            State::Awaited(waiters) => waiters.push(waiter.clone()),
            State::Settled(_) => lock(&waiter.0).0 -= 1,
        }
    }
    waiter.count_down();
}
