//! Fork and join, without locks or allocation.
//!
//! Each place has a [`LoopSlot`]. The place's holder *opens* a loop in it, others *enter* while it
//! is open, and everybody claims pieces from one counter. The holder then *closes* the loop and
//! waits for those inside to leave, which is what lets them call a closure on its stack. A slot
//! outlives every loop, so a leaving helper never touches freed memory, and its hot fields share
//! one cache line, so a fork moves few lines between cores.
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
use crate::worker::discard_panic;

/// A loop's body, called with a piece and a lane.
pub(crate) type LoopBody<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// The most pieces in a slot at once, which leaves both halves of the claim counter room to
/// overshoot.
pub(crate) const MAX_PIECES: usize = 1 << 30;

/// A little longer than a piece: a join that takes more is waiting for a thread that is not
/// running.
const JOIN_SPIN: Duration = Duration::from_micros(250);

// The bits of `LoopSlot::state`.
const OPEN: usize = 1;
const HOLDER_ASLEEP: usize = 2;
const PANICKED: usize = 4;
/// The bits from here up count the helpers inside.
const HELPER: usize = 8;

/// The end of a loop's range of pieces that a thread claims from.
#[derive(Clone, Copy)]
pub(crate) enum ClaimEnd {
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
    pub(crate) fn unclaimed(self, pieces: usize) -> std::ops::Range<usize> {
        self.at_front()..pieces.saturating_sub(self.at_back())
    }
}

/// Where the holder of a place shares one loop at a time with helpers.
#[repr(C)]
pub(crate) struct LoopSlot {
    /// The flags above, and the number of helpers inside.
    state: AtomicUsize,
    /// A [`Claims`].
    claims: AtomicU64,
    /// The length of the loop. Only a hint outside, but exact for helpers that have entered,
    /// because opening publishes it along with `body`.
    pieces: hint::AtomicUsize,
    priority: hint::AtomicI64,
    body: UnsafeCell<Option<NonNull<LoopBody<'static>>>>,
    /// A helper's panic. The holder also sleeps on this lock.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    emptied: Condvar,
}

// SAFETY: `body` points to a `Sync` closure. It is written only while the slot is closed and
// empty, by the one holder of the place, and read only by helpers inside.
unsafe impl Sync for LoopSlot {}
// SAFETY: as above; the pointer owns nothing.
unsafe impl Send for LoopSlot {}

impl LoopSlot {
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

    /// Opens a loop of `pieces` to helpers, runs `own_share` on this thread, and closes the loop.
    ///
    /// `claims` tells which pieces have run already, and the result which have run once every
    /// helper has left. A helper's panic continues here.
    ///
    /// # Safety
    /// The caller must hold this slot's place throughout, and have no other loop open on it.
    pub(crate) unsafe fn offer(
        &self,
        priority: i64,
        pieces: usize,
        claims: Claims,
        body: &LoopBody<'_>,
        own_share: impl FnOnce(),
    ) -> Claims {
        // SAFETY: only the lifetime changes, and `close` below outlasts every use of the pointer,
        // even in a panic.
        let body = unsafe {
            std::mem::transmute::<NonNull<LoopBody<'_>>, NonNull<LoopBody<'static>>>(NonNull::from(
                body,
            ))
        };
        // SAFETY: the slot is closed and empty, and the caller is its only writer.
        self.body.with_mut(|cell| unsafe { *cell = Some(body) });
        self.priority.store(priority, Ordering::Relaxed);
        self.pieces.store(pieces, Ordering::Relaxed);
        self.claims.store(claims.0, Ordering::Relaxed);
        self.state.store(OPEN, Ordering::Release);

        let own_panic = catch_unwind(AssertUnwindSafe(own_share)).err();
        if own_panic.is_some() {
            self.abandon();
        }
        let helper_panic = self.close();
        if let Some(panic) = own_panic.or(helper_panic) {
            resume_unwind(panic);
        }
        Claims(self.claims.load(Ordering::Relaxed))
    }

    /// Turns new helpers away and waits for those inside. Returns the panic of one of them.
    fn close(&self) -> Option<Box<dyn Any + Send>> {
        let mut state = self.state.fetch_sub(OPEN, Ordering::Acquire);
        // Helpers are usually in their last piece, so spin before sleeping.
        let mut spinner = Spinner::new();
        while state >= HELPER && spinner.spin(JOIN_SPIN) {
            state = self.state.load(Ordering::Acquire);
        }
        if state < HELPER && state & PANICKED == 0 {
            return None;
        }
        // Sleep until the last helper has left.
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

    /// Takes the next piece from one end, unless the two ends have met.
    pub(crate) fn claim(&self, end: ClaimEnd) -> Option<usize> {
        let step = match end {
            ClaimEnd::Front => 1,
            ClaimEnd::Back => 1 << 32,
        };
        let before = Claims(self.claims.fetch_add(step, Ordering::Relaxed));
        let mut left = before.unclaimed(self.pieces.load(Ordering::Relaxed));
        match end {
            ClaimEnd::Front => left.next(),
            ClaimEnd::Back => left.next_back(),
        }
    }

    /// How many pieces are left to claim.
    pub(crate) fn unclaimed(&self) -> usize {
        let claims = Claims(self.claims.load(Ordering::Relaxed));
        let pieces = self.pieces.load(Ordering::Relaxed);
        claims.unclaimed(pieces).len()
    }

    /// The priority of the open loop, if there is one. Like [`unclaimed`](Self::unclaimed), a hint
    /// to those outside.
    pub(crate) fn open_priority(&self) -> Option<i64> {
        let is_open = self.state.load(Ordering::Relaxed) & OPEN != 0;
        is_open.then(|| self.priority.load(Ordering::Relaxed))
    }

    /// Runs pieces of the open loop, if it still is, asking `carry_on` after each. Tells whether it
    /// got any.
    pub(crate) fn help(&self, lane: usize, end: ClaimEnd, carry_on: impl Fn() -> bool) -> bool {
        // Enter, unless the loop has closed.
        let enter = |state| (state & OPEN != 0).then_some(state + HELPER);
        let entered = self
            .state
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, enter);
        if entered.is_err() {
            return false;
        }

        let mut claimed = false;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            // SAFETY: we are inside, so the holder neither writes `body` nor returns from `offer`
            // until we leave.
            let body = self
                .body
                .with(|body| unsafe { (*body).map(|body| body.as_ref()) });
            let Some(body) = body else {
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
            // Stop the loop, and leave the panic for the holder to resume.
            self.abandon();
            let earlier = lock(&self.panic).replace(panic);
            discard_panic(earlier);
            self.state.fetch_or(PANICKED, Ordering::Relaxed);
        }

        // Leave, and wake the holder if it sleeps in `close`.
        let state = self.state.fetch_sub(HELPER, Ordering::Release);
        if state & HOLDER_ASLEEP != 0 {
            // The holder sets that bit under the lock, so once we have had the lock it is waiting.
            drop(lock(&self.panic));
            self.emptied.notify_one();
        }
        claimed
    }
}
