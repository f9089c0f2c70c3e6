//! A value that may not be there yet, and waiting for several without a thread.

use std::sync::Arc;

use tindra_backend::device::Datum;
use tindra_ir::Tensor;

use crate::Result;
use crate::sync::{Mutex, lock};

/// One component of a tensor. It is resolved exactly once, with its value or with the reason why it
/// has none.
#[derive(Clone)]
pub(super) struct FutureDatum(Arc<Mutex<FutureState>>);

enum FutureState {
    Unresolved(Vec<Arc<Mutex<Countdown>>>),
    Resolved(Result<Datum>),
}

/// An action that waits for several futures.
struct Countdown {
    missing: usize,
    /// Taken by whoever brings `missing` to zero.
    action: Option<Box<dyn FnOnce() + Send>>,
}

/// Notes that one future less is missing, and runs the action if that was the last.
fn count_down(countdown: &Mutex<Countdown>) {
    let mut countdown = lock(countdown);
    countdown.missing -= 1;
    if countdown.missing == 0
        && let Some(action) = countdown.action.take()
    {
        drop(countdown);
        action();
    }
}

impl FutureDatum {
    pub(super) fn unresolved() -> Self {
        Self(Arc::new(Mutex::new(FutureState::Unresolved(Vec::new()))))
    }

    /// One that is resolved already, with a tensor in host memory.
    pub(super) fn on_host(tensor: Tensor) -> Self {
        let datum = Datum::Host(tensor.into());
        Self(Arc::new(Mutex::new(FutureState::Resolved(Ok(datum)))))
    }

    /// Sets the outcome. Actions that waited only for this run now, on this thread.
    pub(super) fn resolve(&self, outcome: Result<Datum>) {
        let before = std::mem::replace(&mut *lock(&self.0), FutureState::Resolved(outcome));
        if let FutureState::Unresolved(waiters) = before {
            for waiter in waiters {
                count_down(&waiter);
            }
        }
    }

    fn outcome(&self) -> Result<Datum> {
        match &*lock(&self.0) {
            FutureState::Resolved(outcome) => outcome.clone(),
            FutureState::Unresolved(_) => {
                unreachable!("a waiter goes on only when its futures are resolved")
            }
        }
    }
}

/// Once `futures` and `after` are resolved, calls `action` with the values of `futures` or the
/// first of their errors.
pub(super) fn when_resolved(
    futures: Vec<FutureDatum>,
    after: Option<FutureDatum>,
    action: impl FnOnce(Result<Vec<Datum>>) + Send + 'static,
) {
    let awaited: Vec<FutureDatum> = futures.iter().cloned().chain(after).collect();
    let action = Box::new(move || {
        let values = futures.into_iter().map(|future| future.outcome()).collect();
        action(values);
    });
    // Count one more for this function, so that the action cannot start while we hold the futures.
    let countdown = Arc::new(Mutex::new(Countdown {
        missing: awaited.len() + 1,
        action: Some(action),
    }));
    for future in awaited {
        match &mut *lock(&future.0) {
            FutureState::Unresolved(waiters) => waiters.push(countdown.clone()),
            FutureState::Resolved(_) => lock(&countdown).missing -= 1,
        }
    }
    count_down(&countdown);
}
