//! What a pool's threads share: the state under its one lock, and a summary of it that they read
//! without the lock.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use crate::fork::Board;
use crate::places::Places;
use crate::ranking::Searcher;
use crate::sync::{AtomicI64, Condvar, Mutex, MutexGuard, Ordering, hint, lock};

/// Lower than every priority.
pub(crate) const NOBODY: i64 = i64::MIN;

pub(crate) struct Shared {
    pub(crate) places: CachePadded<Mutex<Places>>,
    pub(crate) handle_freed: Condvar,
    signals: CachePadded<Signals>,
    /// One for each place: general places first.
    pub(crate) boards: Box<[CachePadded<Board>]>,
    pub(crate) general_places: usize,
    pub(crate) has_workers: bool,
}

/// Hints, written under the lock. A stale one delays a decision by a piece; decisions themselves
/// take the lock.
struct Signals {
    demand: AtomicI64,
    intra_demand: hint::AtomicI64,
    top: hint::AtomicI64,
    recruitable: hint::AtomicBool,
}

impl Shared {
    pub(crate) fn new(searchers: Vec<Searcher>, has_workers: bool, handles: usize) -> Self {
        let signals = Signals {
            demand: AtomicI64::new(NOBODY),
            intra_demand: NOBODY.into(),
            top: NOBODY.into(),
            recruitable: false.into(),
        };
        Self {
            handle_freed: Condvar::new(),
            signals: CachePadded::new(signals),
            boards: searchers
                .iter()
                .map(|_| CachePadded::new(Board::new()))
                .collect(),
            general_places: searchers.iter().filter(|searcher| searcher.general).count(),
            has_workers,
            places: CachePadded::new(Mutex::new(Places::new(searchers, has_workers, handles))),
        }
    }

    pub(crate) fn lock(self: &Arc<Self>) -> Locked<'_> {
        Locked {
            shared: self,
            guard: Some(lock(&self.places)),
        }
    }

    /// The highest priority that is waiting for a place like `place`.
    #[inline]
    pub(crate) fn demand(&self, place: usize) -> i64 {
        match place < self.general_places {
            true => self.signals.demand.load(Ordering::Relaxed),
            false => self.signals.intra_demand.load(Ordering::Relaxed),
        }
    }

    /// The highest priority that is computing.
    #[inline]
    pub(crate) fn top(&self) -> i64 {
        self.signals.top.load(Ordering::Relaxed)
    }

    /// Whether there is both a free place and a parked worker.
    #[inline]
    pub(crate) fn can_recruit(&self) -> bool {
        self.signals.recruitable.load(Ordering::Relaxed)
    }

    /// Writes only what changed: spinning threads have this cache line.
    fn publish(&self, places: &Places) {
        macro_rules! update {
            ($($signal:ident = $value:expr),*) => {$(
                let value = $value;
                if self.signals.$signal.load(Ordering::Relaxed) != value {
                    self.signals.$signal.store(value, Ordering::Relaxed);
                }
            )*};
        }
        update!(
            demand = places.demand(true),
            intra_demand = places.demand(false)
        );
        update!(top = places.top(), recruitable = places.can_recruit());
    }
}

/// The pool's lock. Letting go of it deals out the free places and wakes whoever got one, so no
/// change can leave work waiting beside an idle place.
pub(crate) struct Locked<'a> {
    shared: &'a Arc<Shared>,
    guard: Option<MutexGuard<'a, Places>>,
}

impl Deref for Locked<'_> {
    type Target = Places;

    fn deref(&self) -> &Places {
        self.guard.as_ref().expect("held until dropped")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Places {
        self.guard.as_mut().expect("held until dropped")
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Some(mut places) = self.guard.take() else {
            return;
        };
        places.deal(self.shared);
        self.shared.publish(&places);
        let has_handle_for_waiter = places.awaiting_handles > 0 && places.has_free_handle();
        let bells = std::mem::take(&mut places.to_ring);
        // Ringing is a system call, and the woken thread may displace this one: neither should
        // happen under the lock.
        drop(places);
        for bell in bells {
            bell.ring();
        }
        if has_handle_for_waiter {
            self.shared.handle_freed.notify_all();
        }
    }
}
