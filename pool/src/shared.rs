//! What a pool's threads share: the state under its one lock, and a summary of it that they read
//! without the lock.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use crate::fork::LoopSlot;
use crate::ranking::Searcher;
use crate::state::PoolState;
use crate::sync::{AtomicI64, Condvar, Mutex, MutexGuard, Ordering, hint, lock};

/// Stands for "no request at all". It is lower than every priority, since those are `i32`.
pub(crate) const NO_PRIORITY: i64 = i64::MIN;

pub(crate) struct SharedPool {
    pub(crate) state: CachePadded<Mutex<PoolState>>,
    pub(crate) handle_freed: Condvar,
    signals: CachePadded<Signals>,
    /// One for each place: general places first.
    pub(crate) loop_slots: Box<[CachePadded<LoopSlot>]>,
    pub(crate) general_places: usize,
    pub(crate) has_workers: bool,
    /// The workers' nice value, unless they keep the one that they inherit.
    pub(crate) nice: Option<i32>,
}

/// Hints, written under the lock. A stale one delays a decision by a piece; decisions themselves
/// take the lock.
struct Signals {
    /// The highest priority that waits for a general place.
    highest_waiting: AtomicI64,
    /// The highest priority that waits for an intra place.
    highest_waiting_intra: hint::AtomicI64,
    highest_running: hint::AtomicI64,
    can_wake_helper: hint::AtomicBool,
}

impl SharedPool {
    pub(crate) fn new(searchers: Vec<Searcher>, has_workers: bool, handles: usize) -> Self {
        let signals = Signals {
            highest_waiting: AtomicI64::new(NO_PRIORITY),
            highest_waiting_intra: NO_PRIORITY.into(),
            highest_running: NO_PRIORITY.into(),
            can_wake_helper: false.into(),
        };
        Self {
            handle_freed: Condvar::new(),
            signals: CachePadded::new(signals),
            loop_slots: searchers
                .iter()
                .map(|_| CachePadded::new(LoopSlot::new()))
                .collect(),
            general_places: searchers.iter().filter(|searcher| searcher.general).count(),
            has_workers,
            nice: None,
            state: CachePadded::new(Mutex::new(PoolState::new(searchers, has_workers, handles))),
        }
    }

    /// Locks the state for a change. Work is dispatched when the guard is dropped.
    pub(crate) fn lock(self: &Arc<Self>) -> StateGuard<'_> {
        StateGuard {
            shared: self,
            guard: Some(lock(&self.state)),
        }
    }

    /// The highest priority that is waiting for a place like `place`.
    #[inline]
    pub(crate) fn highest_waiting(&self, place: usize) -> i64 {
        if place < self.general_places {
            self.signals.highest_waiting.load(Ordering::Relaxed)
        } else {
            self.signals.highest_waiting_intra.load(Ordering::Relaxed)
        }
    }

    /// The highest priority that is computing.
    #[inline]
    pub(crate) fn highest_running(&self) -> i64 {
        self.signals.highest_running.load(Ordering::Relaxed)
    }

    /// Whether there is both a free place and a parked worker.
    #[inline]
    pub(crate) fn can_wake_helper(&self) -> bool {
        self.signals.can_wake_helper.load(Ordering::Relaxed)
    }

    /// Brings the signals up to date with `state`. It writes only those that changed, because a
    /// write takes the cache line away from every spinning thread.
    fn publish(&self, state: &PoolState) {
        // A macro, because the atomics are of different types.
        macro_rules! store_if_changed {
            ($signal:ident, $value:expr) => {
                let value = $value;
                if self.signals.$signal.load(Ordering::Relaxed) != value {
                    self.signals.$signal.store(value, Ordering::Relaxed);
                }
            };
        }
        store_if_changed!(highest_waiting, state.highest_waiting(true));
        store_if_changed!(highest_waiting_intra, state.highest_waiting(false));
        store_if_changed!(highest_running, state.highest_running());
        store_if_changed!(can_wake_helper, state.can_wake_helper());
    }
}

/// The pool's lock. Dropping it assigns the free places and wakes whoever got one, so no
/// change can leave work waiting beside an idle place.
pub(crate) struct StateGuard<'a> {
    shared: &'a Arc<SharedPool>,
    guard: Option<MutexGuard<'a, PoolState>>,
}

impl Deref for StateGuard<'_> {
    type Target = PoolState;

    fn deref(&self) -> &PoolState {
        self.guard.as_ref().expect("held until dropped")
    }
}

impl DerefMut for StateGuard<'_> {
    fn deref_mut(&mut self) -> &mut PoolState {
        self.guard.as_mut().expect("held until dropped")
    }
}

impl Drop for StateGuard<'_> {
    fn drop(&mut self) {
        let Some(mut state) = self.guard.take() else {
            return;
        };
        state.dispatch(self.shared);
        self.shared.publish(&state);
        let has_handle_for_waiter = state.awaiting_handles > 0 && state.has_free_handle();
        let mailboxes = std::mem::take(&mut state.to_wake);
        // Waking is a system call, and the woken thread may displace this one: neither should
        // happen under the lock.
        drop(state);
        for mailbox in mailboxes {
            mailbox.wake();
        }
        if has_handle_for_waiter {
            self.shared.handle_freed.notify_all();
        }
    }
}
