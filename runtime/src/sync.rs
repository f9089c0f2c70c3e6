//! Every primitive that the host's protocols rest on. Under `cfg(loom)` they become loom's, so that
//! the models check the code that ships. Counters that only feed statistics or hints use `std`'s
//! atomics.

use std::sync::PoisonError;

#[cfg(loom)]
use loom as base;
#[cfg(not(loom))]
use std as base;

use crate::clock::Instant;

pub(crate) use base::sync::atomic::AtomicBool;
pub(crate) use base::sync::{Condvar, Mutex, MutexGuard};
pub(crate) use base::{thread, thread_local};

/// Nothing that runs under the host's locks lets a panic out, so poisoning carries no information.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits once for a signal, or until `deadline`.
pub(crate) fn wait<'a, T>(
    signal: &Condvar,
    guard: MutexGuard<'a, T>,
    deadline: Option<Instant>,
) -> MutexGuard<'a, T> {
    let Some(deadline) = deadline else {
        return signal.wait(guard).unwrap_or_else(PoisonError::into_inner);
    };
    let time_left = deadline.saturating_duration_since(Instant::now());
    let woken = signal.wait_timeout(guard, time_left);
    let (guard, _timed_out) = woken.unwrap_or_else(PoisonError::into_inner);
    guard
}

/// Whether the timer should ring. Loom has no clock: there every alarm is due, and so races with
/// everything else.
pub(crate) fn is_due(alarm: Instant) -> bool {
    cfg!(loom) || alarm <= Instant::now()
}

#[inline]
pub(crate) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}
