//! A task's hold on a place: sharing its loops, and giving way.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;
// These guard a seat against being used from inside its own pieces; no protocol between threads
// rests on them.
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use crate::assist::{assist, wake_helpers};
use crate::fork::{ClaimEnd, Claims, LoopBody, MAX_PIECES};
use crate::os::current_cpu;
use crate::ranking::{HandleId, Urgency};
use crate::shared::SharedPool;
use crate::state::{Command, PoolState};
use crate::sync::{has_passed, thread_local};

const NO_PLACE: usize = usize::MAX;

/// Long enough for a thread that has just finished its request to return the result.
const YIELD_TO_WAKER: Duration = Duration::from_micros(50);

/// What this thread is doing for a pool.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Outside,
    /// Running the task that has this seat.
    Task(NonNull<Seat<'static>>),
    /// Running pieces or an intra task, which must not block.
    Pieces,
}

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static ROLE: Cell<Role> = Cell::new(Role::Outside);
}

/// Runs `work` with this thread in `role`, and then restores its former role, even after a panic.
pub(crate) fn with_role<R>(role: Role, work: impl FnOnce() -> R) -> R {
    struct Restore(Role);
    impl Drop for Restore {
        fn drop(&mut self) {
            ROLE.with(|current| current.set(self.0));
        }
    }
    let _restore = Restore(ROLE.with(|current| current.replace(role)));
    work()
}

pub(crate) fn is_in_piece() -> bool {
    matches!(ROLE.with(Cell::get), Role::Pieces)
}

/// Gives up the calling task's place, because the task is about to block. Other work can then use
/// the place.
///
/// The task takes one again at its next [`Seat::for_each`] or [`Seat::checkpoint`]. Outside a task,
/// and inside a piece, this does nothing.
pub fn step_aside() {
    if let Role::Task(seat) = ROLE.with(Cell::get) {
        // SAFETY: `Seat::occupy` sets the pointer only for as long as it borrows the seat, further
        // up this stack.
        let seat = unsafe { seat.as_ref() };
        if let Some(_busy) = seat.try_set_busy() {
            seat.leave(&mut seat.shared.lock());
        }
    }
}

/// A running task's right to compute, and its way to the pool's other threads.
pub struct Seat<'a> {
    shared: &'a Arc<SharedPool>,
    urgency: Urgency,
    /// The task gives way to priorities above this: its own, unless it is non-preemptible.
    preempt_above: i64,
    /// The place that it holds, or [`NO_PLACE`].
    place: AtomicUsize,
    /// The request whose limit on inter tasks this one counts against.
    handle: Option<HandleId>,
    /// Whether it still counts, which is until it first leaves its place.
    counted: AtomicBool,
    /// Set while a call may change `place` or has a loop open.
    busy: AtomicBool,
}

/// Clears [`Seat::busy`] when it is dropped.
struct BusyGuard<'a>(&'a AtomicBool);

impl Drop for BusyGuard<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl<'a> Seat<'a> {
    pub(crate) fn new(shared: &'a Arc<SharedPool>, urgency: Urgency, place: Option<usize>) -> Self {
        Self {
            shared,
            urgency,
            preempt_above: urgency.priority.into(),
            place: AtomicUsize::new(place.unwrap_or(NO_PLACE)),
            handle: None,
            counted: AtomicBool::new(false),
            busy: AtomicBool::new(false),
        }
    }

    /// For an inter task, which counts against its request's limit.
    pub(crate) fn counted_against(self, handle: HandleId) -> Self {
        Self {
            handle: Some(handle),
            counted: AtomicBool::new(true),
            ..self
        }
    }

    /// For a task that gives way to nobody.
    pub(crate) fn non_preemptible(self) -> Self {
        Self {
            preempt_above: i64::MAX,
            ..self
        }
    }

    /// For work that must neither wait nor give way: its loops run serially.
    pub(crate) fn serial(self) -> Self {
        Self {
            busy: AtomicBool::new(true),
            ..self
        }
    }

    /// Runs `task` as this thread's current one.
    pub(crate) fn occupy<R>(&self, task: impl FnOnce(&Self) -> R) -> R {
        with_role(Role::Task(NonNull::from(self).cast()), || task(self))
    }

    /// Gives up the place, if the seat has one, and returns it.
    pub(crate) fn leave(&self, state: &mut PoolState) -> Option<usize> {
        if let Some(handle) = self.handle
            && self.counted.swap(false, Ordering::Relaxed)
        {
            state.ranking.end_inter_task(handle);
        }
        let place = self.place()?;
        self.place.store(NO_PLACE, Ordering::Relaxed);
        state.vacate(place);
        Some(place)
    }

    /// The number of places in the pool, which bounds the lanes of [`for_each`](Self::for_each).
    pub fn threads(&self) -> usize {
        self.shared.loop_slots.len()
    }

    /// Gives way to more urgent requests, and returns when none needs this thread. Call it every
    /// 200 µs or so.
    ///
    /// It costs a few loads when there is none. Inside a piece it does nothing.
    #[inline]
    pub fn checkpoint(&self) {
        let may_have_to_wait = self.place().is_none_or(|place| self.is_outranked(place));
        if may_have_to_wait && let Some(_busy) = self.try_set_busy() {
            with_role(Role::Pieces, || self.give_way());
        }
    }

    /// Calls `body(piece, lane)` for each piece in `0..pieces`, on this thread and any others that
    /// are free, and returns when all have ended. It gives way between pieces, so these should take
    /// 50 to 200 µs, and never block.
    ///
    /// `lane` is below [`threads`](Self::threads), and pieces of this call that run at once have
    /// different lanes. A loop inside a piece runs serially. If a piece panics, no more start, and
    /// the panic continues here. Nothing is allocated, unless the thread has to hand over its
    /// place.
    pub fn for_each(&self, pieces: usize, body: &(dyn Fn(usize, usize) + Sync)) {
        let Some(_busy) = self.try_set_busy() else {
            // The seat is serial, or this is a loop inside a piece.
            for piece in 0..pieces {
                body(piece, 0);
            }
            return;
        };
        with_role(Role::Pieces, || {
            if pieces <= 1 || self.threads() == 1 {
                // There is nothing to share, or nobody to share it with.
                for piece in 0..pieces {
                    let lane = self.give_way().unwrap_or(0);
                    body(piece, lane);
                }
            } else if pieces <= MAX_PIECES {
                self.fork(pieces, body);
            } else {
                // The claim counter is too small for the whole loop, so share it in parts.
                for first in (0..pieces).step_by(MAX_PIECES) {
                    let count = (pieces - first).min(MAX_PIECES);
                    self.fork(count, &|piece, lane| body(first + piece, lane));
                }
            }
        });
    }

    /// Shares a loop. To hand over its place the thread closes the loop, and later opens the rest
    /// in its new place.
    fn fork(&self, pieces: usize, body: &LoopBody<'_>) {
        let mut claims = Claims::default();
        while !claims.unclaimed(pieces).is_empty() {
            let Some(place) = self.give_way() else {
                // The deadline has passed, so finish serially, without a place.
                for piece in claims.unclaimed(pieces) {
                    body(piece, 0);
                }
                return;
            };
            let slot = &self.shared.loop_slots[place];
            let own_share = || {
                loop {
                    wake_helpers(self.shared, || slot.unclaimed());
                    let Some(piece) = slot.claim(ClaimEnd::Front) else {
                        return;
                    };
                    body(piece, place);
                    if self.is_outranked(place) && self.assist_then_must_leave(place) {
                        return;
                    }
                }
            };
            let priority = self.urgency.priority.into();
            // SAFETY: the place is this seat's, and `busy` keeps every other call from giving it up
            // or using its slot.
            claims = unsafe { slot.offer(priority, pieces, claims, body, own_share) };
        }
    }

    /// Marks the seat as busy until the guard is dropped, or returns `None` if it already is.
    fn try_set_busy(&self) -> Option<BusyGuard<'_>> {
        let was_busy = self.busy.swap(true, Ordering::Acquire);
        if was_busy {
            return None;
        }
        Some(BusyGuard(&self.busy))
    }

    #[inline]
    fn place(&self) -> Option<usize> {
        let place = self.place.load(Ordering::Relaxed);
        (place != NO_PLACE).then_some(place)
    }

    /// Whether something more urgent waits for a place, or is running and may want help.
    #[inline]
    fn is_outranked(&self, place: usize) -> bool {
        let waiting = self.shared.highest_waiting(place);
        let running = self.shared.highest_running();
        waiting.max(running) > self.preempt_above
    }

    /// Helps with more urgent loops, then tells whether the place itself is needed.
    #[cold]
    fn assist_then_must_leave(&self, place: usize) -> bool {
        if !has_passed(self.urgency.deadline) {
            assist(
                self.shared,
                place,
                self.preempt_above,
                self.urgency.deadline,
            );
        }
        // The hint spares us the lock when nothing more urgent waits.
        self.shared.highest_waiting(place) > self.preempt_above
            && self.shared.lock().should_give_way(place)
    }

    /// Lets more urgent requests go first. Returns the place to carry on in, or `None` if the
    /// deadline passed while waiting for one.
    #[inline]
    fn give_way(&self) -> Option<usize> {
        if let Some(place) = self.place() {
            let must_leave = self.is_outranked(place) && self.assist_then_must_leave(place);
            if !must_leave {
                return Some(place);
            }
        }
        self.queue_for_place()
    }

    /// Gives up the seat's place, if it has one, and waits its turn for another. Returns that
    /// place, or `None` if the deadline passes first.
    pub(crate) fn queue_for_place(&self) -> Option<usize> {
        let deadline = self.urgency.deadline;
        let mut state = self.shared.lock();
        if let Some(place) = self.place() {
            self.place.store(NO_PLACE, Ordering::Relaxed);
            state.vacate(place);
        } else if let Some(place) = state.take_free(&self.urgency) {
            return Some(self.hold(place));
        } else if has_passed(deadline) {
            return None;
        }
        let mailbox = state.join_waiters(self.urgency);
        drop(state);

        let mut command = mailbox.wait(deadline);
        if command.is_none() {
            // The deadline has passed. But if a place was sent meanwhile, we have to take it.
            let has_withdrawn = self.shared.lock().leave_waiters(&mailbox);
            if has_withdrawn {
                return None;
            }
            command = mailbox.wait(None);
        }
        let Some(Command::Resume { place, urgent_cpu }) = command else {
            unreachable!("waiters are only ever resumed")
        };
        if urgent_cpu.is_some() && urgent_cpu == current_cpu() {
            // We may have displaced the urgent thread that woke us, which would then wait out our
            // time slice.
            std::thread::sleep(YIELD_TO_WAKER);
        }
        Some(self.hold(place))
    }

    /// Records that the seat now holds `place`, and returns it.
    fn hold(&self, place: usize) -> usize {
        self.place.store(place, Ordering::Relaxed);
        place
    }
}

impl std::fmt::Debug for Seat<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Seat")
            .field("priority", &self.urgency.priority)
            .field("place", &self.place())
            .finish()
    }
}
