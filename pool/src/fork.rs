//! Fork and join, without locks or allocation.
//!
//! Each place has a board. The place's holder *opens* a loop on it, others *enter* while it is
//! open, and everybody claims pieces from one counter. The holder then *closes* the loop and waits
//! for those inside to leave, which is what lets them call a closure on its stack. A board outlives
//! every loop, so a leaving helper never touches freed memory, and its hot fields share one cache
//! line, so a fork moves few lines between cores.
//!
//! Pieces are claimed from both ends. Two threads then each get one contiguous run, and much the
//! same run in the next loop, whose data is still in their own caches.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;
use std::time::Duration;

use crate::sync::{
    AtomicU64, AtomicUsize, Condvar, Mutex, Ordering, Spinner, UnsafeCell, hint, lock, wait,
};
use crate::worker::discard;

/// A loop's body, called with a piece and a lane.
pub(crate) type Body<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// The most pieces on a board at once, which leaves both halves of the claim counter room to
/// overshoot.
pub(crate) const MAX_PIECES: usize = 1 << 30;

/// A little longer than a piece: a join that takes more is waiting for a thread that is not
/// running.
const JOIN_SPIN: Duration = Duration::from_micros(250);

const OPEN: usize = 1;
const HOLDER_ASLEEP: usize = 2;
const PANICKED: usize = 4;
/// The bits from here up count the helpers inside.
const HELPER: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum End {
    Front,
    Back,
}

/// How many claims were made at the front (low half) and at the back (high half).
#[derive(Clone, Copy, Default)]
pub(crate) struct Claims(u64);

impl Claims {
    fn at_front(self) -> usize {
        self.0 as u32 as usize
    }

    fn at_back(self) -> usize {
        (self.0 >> 32) as usize
    }

    /// The pieces, out of `pieces`, that nobody has claimed.
    pub(crate) fn left_of(self, pieces: usize) -> std::ops::Range<usize> {
        self.at_front()..pieces.saturating_sub(self.at_back())
    }
}

#[repr(C)]
pub(crate) struct Board {
    state: AtomicUsize,
    claims: AtomicU64,
    /// Exact for those inside, to whom it is published along with `body`.
    pieces: hint::AtomicUsize,
    priority: hint::AtomicI64,
    body: UnsafeCell<Option<NonNull<Body<'static>>>>,
    /// A helper's panic. The holder also sleeps on this lock.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    emptied: Condvar,
}

// SAFETY: `body` points to a `Sync` closure. It is written only while the board is closed and
// empty, by the one holder of the place, and read only by helpers inside.
unsafe impl Sync for Board {}
// SAFETY: as above; the pointer owns nothing.
unsafe impl Send for Board {}

impl Board {
    pub(crate) fn new() -> Self {
        Self {
            state: AtomicUsize::new(0),
            claims: AtomicU64::new(0),
            pieces: 0.into(),
            priority: 0.into(),
            body: UnsafeCell::new(None),
            panic: Mutex::new(None),
            emptied: Condvar::new(),
        }
    }

    /// Offers helpers those of the `pieces` that `claims` leaves while `share` runs, and returns
    /// the claims made by the time that all of them have left. A helper's panic continues here.
    ///
    /// # Safety
    /// The caller must hold this board's place throughout, and have no other loop open on it.
    pub(crate) unsafe fn offer(
        &self,
        priority: i64,
        pieces: usize,
        claims: Claims,
        body: &Body<'_>,
        share: impl FnOnce(),
    ) -> Claims {
        // SAFETY: only the lifetime changes, and `close` below outlasts every use of the pointer,
        // even in a panic.
        let body = unsafe {
            std::mem::transmute::<NonNull<Body<'_>>, NonNull<Body<'static>>>(NonNull::from(body))
        };
        // SAFETY: the board is closed and empty, and the caller is its only writer.
        self.body.with_mut(|slot| unsafe { *slot = Some(body) });
        self.priority.store(priority, Ordering::Relaxed);
        self.pieces.store(pieces, Ordering::Relaxed);
        self.claims.store(claims.0, Ordering::Relaxed);
        self.state.store(OPEN, Ordering::Release);

        let own = catch_unwind(AssertUnwindSafe(share)).inspect_err(|_| self.abandon());
        let helpers = self.close();
        if let Some(panic) = own.err().or(helpers) {
            resume_unwind(panic);
        }
        Claims(self.claims.load(Ordering::Relaxed))
    }

    /// Turns new helpers away and waits for those inside. Returns the panic of one of them.
    fn close(&self) -> Option<Box<dyn Any + Send>> {
        let mut state = self.state.fetch_sub(OPEN, Ordering::Acquire);
        let mut spinner = Spinner::new();
        while state >= HELPER && spinner.spin(JOIN_SPIN) {
            state = self.state.load(Ordering::Acquire);
        }
        if state < HELPER && state & PANICKED == 0 {
            return None;
        }
        let mut panic = lock(&self.panic);
        while self.state.fetch_or(HOLDER_ASLEEP, Ordering::Acquire) >= HELPER {
            panic = wait(&self.emptied, panic, None);
        }
        panic.take()
    }

    /// Claims every piece, so that no more start.
    fn abandon(&self) {
        self.claims.store(MAX_PIECES as u64, Ordering::Relaxed);
    }

    pub(crate) fn claim(&self, end: End) -> Option<usize> {
        let step = match end {
            End::Front => 1,
            End::Back => 1 << 32,
        };
        let before = Claims(self.claims.fetch_add(step, Ordering::Relaxed));
        let mut left = before.left_of(self.pieces.load(Ordering::Relaxed));
        match end {
            End::Front => left.next(),
            End::Back => left.next_back(),
        }
    }

    pub(crate) fn unclaimed(&self) -> usize {
        Claims(self.claims.load(Ordering::Relaxed))
            .left_of(self.pieces.load(Ordering::Relaxed))
            .len()
    }

    /// The priority of the open loop, if there is one. Like [`unclaimed`](Self::unclaimed), a hint
    /// to those outside.
    pub(crate) fn open_priority(&self) -> Option<i64> {
        (self.state.load(Ordering::Relaxed) & OPEN != 0)
            .then(|| self.priority.load(Ordering::Relaxed))
    }

    /// Runs pieces of the open loop, if it still is, asking `carry_on` after each. Tells whether it
    /// got any.
    pub(crate) fn help(&self, lane: usize, end: End, carry_on: impl Fn() -> bool) -> bool {
        let enter = |state| (state & OPEN != 0).then_some(state + HELPER);
        if self
            .state
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, enter)
            .is_err()
        {
            return false;
        }
        let mut claimed = false;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            // SAFETY: we are inside, so the holder neither writes `body` nor returns from `offer`
            // until we leave.
            let Some(body) = self
                .body
                .with(|body| unsafe { (*body).map(|body| body.as_ref()) })
            else {
                return;
            };
            while let Some(piece) = self.claim(end) {
                claimed = true;
                body(piece, lane);
                if !carry_on() {
                    break;
                }
            }
        }));
        if let Err(panic) = outcome {
            self.abandon();
            let earlier = lock(&self.panic).replace(panic);
            discard(earlier);
            self.state.fetch_or(PANICKED, Ordering::Relaxed);
        }
        if self.state.fetch_sub(HELPER, Ordering::Release) & HOLDER_ASLEEP != 0 {
            // The holder sets that bit under the lock, so once we have had the lock it is waiting.
            drop(lock(&self.panic));
            self.emptied.notify_one();
        }
        claimed
    }
}
