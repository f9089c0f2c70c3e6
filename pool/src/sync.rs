//! Every primitive that the pool's protocols rest on. Under `cfg(loom)` they become loom's, so that
//! the models check the code that ships.

use std::sync::PoisonError;
use std::time::Duration;

#[cfg(loom)]
use loom as base;
#[cfg(not(loom))]
use std as base;

use crate::clock::Instant;

pub(crate) use base::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize, Ordering};
pub(crate) use base::sync::{Condvar, Mutex, MutexGuard};
pub(crate) use base::{thread, thread_local};

/// Atomics that only steer threads towards work, and never become loom's. Any value in them is
/// safe, and trying every stale one would leave a model no time for the protocols.
pub(crate) mod hint {
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};
}

/// Locks `mutex`. No user code runs under the pool's locks, so poisoning carries no information.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits once for a signal, but no longer than until `deadline`.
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

pub(crate) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

#[cfg(loom)]
pub(crate) use loom::cell::UnsafeCell;

/// `std`'s cell behind the interface of loom's.
#[cfg(not(loom))]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// A bounded busy wait. The clock is first read after some rounds, so that the shortest waits never
/// pay for it.
pub(crate) struct Spinner {
    rounds: u32,
    since: Option<Instant>,
}

impl Spinner {
    const ROUNDS_PER_READING: u32 = 64;

    pub(crate) fn new() -> Self {
        Self {
            rounds: 0,
            since: None,
        }
    }

    /// Pauses for a moment, or returns `false` once `budget` is spent. Loom has no clock, and gets
    /// one round.
    pub(crate) fn spin(&mut self, budget: Duration) -> bool {
        self.rounds = self.rounds.wrapping_add(1);
        if cfg!(loom) {
            return self.rounds == 1;
        }
        std::hint::spin_loop();
        if !self.rounds.is_multiple_of(Self::ROUNDS_PER_READING) {
            return true;
        }
        let now = Instant::now();
        let since = *self.since.get_or_insert(now);
        now - since < budget
    }
}
