//! A task's hold on a place: sharing its loops, and giving way.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;
// These guard a seat against being used from inside its own pieces; no protocol between threads
// rests on them.
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use crate::assist::{assist, recruit};
use crate::fork::{Body, Claims, End, MAX_PIECES};
use crate::os::current_cpu;
use crate::places::{Order, Places};
use crate::ranking::{HandleId, Standing};
use crate::shared::Shared;
use crate::sync::{has_passed, thread_local};

const NO_PLACE: usize = usize::MAX;

/// Long enough for a thread that has just finished its request to return the result.
const COURTESY: Duration = Duration::from_micros(50);

/// What this thread is doing for a pool.
#[derive(Clone, Copy)]
pub(crate) enum Doing {
    Nothing,
    Task(NonNull<Seat<'static>>),
    Pieces,
}

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static DOING: Cell<Doing> = Cell::new(Doing::Nothing);
}

/// Runs `work`, with this thread marked as `doing` it.
pub(crate) fn while_doing<R>(doing: Doing, work: impl FnOnce() -> R) -> R {
    struct Restore(Doing);
    impl Drop for Restore {
        fn drop(&mut self) {
            DOING.with(|doing| doing.set(self.0));
        }
    }
    let _restore = Restore(DOING.with(|current| current.replace(doing)));
    work()
}

pub(crate) fn is_in_piece() -> bool {
    matches!(DOING.with(Cell::get), Doing::Pieces)
}

/// Gives up the calling task's place, because the task is about to block. Other work can then use
/// the place.
///
/// The task takes one again at its next [`Seat::for_each`] or [`Seat::checkpoint`]. Outside a task,
/// and inside a piece, this does nothing.
pub fn step_aside() {
    if let Doing::Task(seat) = DOING.with(Cell::get) {
        // SAFETY: `Seat::occupy` sets the pointer only for as long as it borrows the seat, further
        // up this stack.
        let seat = unsafe { seat.as_ref() };
        if let Some(_exclusive) = seat.exclusive() {
            seat.leave(&mut seat.shared.lock());
        }
    }
}

/// A running task's right to compute, and its way to the pool's other threads.
pub struct Seat<'a> {
    shared: &'a Arc<Shared>,
    standing: Standing,
    /// The priority that others must exceed to be given way to.
    rank: i64,
    place: AtomicUsize,
    /// The request whose limit on inter tasks this one counts against, until it first leaves its
    /// place.
    handle: Option<HandleId>,
    counted: AtomicBool,
    /// Set while a call may change `place` or has a loop open.
    busy: AtomicBool,
}

struct Exclusive<'a>(&'a AtomicBool);

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl<'a> Seat<'a> {
    pub(crate) fn new(shared: &'a Arc<Shared>, standing: Standing, place: Option<usize>) -> Self {
        Self {
            shared,
            standing,
            rank: standing.priority.into(),
            place: AtomicUsize::new(place.unwrap_or(NO_PLACE)),
            handle: None,
            counted: AtomicBool::new(false),
            busy: AtomicBool::new(false),
        }
    }

    pub(crate) fn counted_against(self, handle: HandleId) -> Self {
        Self {
            handle: Some(handle),
            counted: AtomicBool::new(true),
            ..self
        }
    }

    pub(crate) fn sheltered(self) -> Self {
        Self {
            rank: i64::MAX,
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
        while_doing(Doing::Task(NonNull::from(self).cast()), || task(self))
    }

    /// Gives up the place, if the seat has one, and returns it.
    pub(crate) fn leave(&self, places: &mut Places) -> Option<usize> {
        if let Some(handle) = self.handle
            && self.counted.swap(false, Ordering::Relaxed)
        {
            places.ranking.end_inter_task(handle);
        }
        self.place().inspect(|&place| {
            self.place.store(NO_PLACE, Ordering::Relaxed);
            places.vacate(place);
        })
    }

    /// The number of places in the pool, which bounds the lanes of [`for_each`](Self::for_each).
    pub fn threads(&self) -> usize {
        self.shared.boards.len()
    }

    /// Gives way to more urgent requests, and returns when none needs this thread. Call it every
    /// 200 µs or so.
    ///
    /// It costs a few loads when there is none. Inside a piece it does nothing.
    #[inline]
    pub fn checkpoint(&self) {
        if self.place().is_none_or(|place| self.is_outranked(place))
            && let Some(_exclusive) = self.exclusive()
        {
            while_doing(Doing::Pieces, || self.give_way());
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
        let Some(_exclusive) = self.exclusive() else {
            return (0..pieces).for_each(|piece| body(piece, 0));
        };
        while_doing(Doing::Pieces, || {
            if pieces <= 1 || self.threads() == 1 {
                for piece in 0..pieces {
                    body(piece, self.give_way().unwrap_or(0));
                }
            } else if pieces <= MAX_PIECES {
                self.fork(pieces, body);
            } else {
                for first in (0..pieces).step_by(MAX_PIECES) {
                    self.fork((pieces - first).min(MAX_PIECES), &|piece, lane| {
                        body(first + piece, lane)
                    });
                }
            }
        });
    }

    /// Shares a loop. To hand over its place the thread closes the loop, and later opens the rest
    /// in its new place.
    fn fork(&self, pieces: usize, body: &Body<'_>) {
        let mut claims = Claims::default();
        while !claims.left_of(pieces).is_empty() {
            let Some(place) = self.give_way() else {
                return claims.left_of(pieces).for_each(|piece| body(piece, 0));
            };
            let board = &self.shared.boards[place];
            let share = || {
                loop {
                    recruit(self.shared, || board.unclaimed());
                    let Some(piece) = board.claim(End::Front) else {
                        return;
                    };
                    body(piece, place);
                    if self.is_outranked(place) && self.assist_or_must_leave(place) {
                        return;
                    }
                }
            };
            // SAFETY: the place is this seat's, and `busy` keeps every other call from giving it up
            // or using its board.
            claims =
                unsafe { board.offer(self.standing.priority.into(), pieces, claims, body, share) };
        }
    }

    fn exclusive(&self) -> Option<Exclusive<'_>> {
        (!self.busy.swap(true, Ordering::Acquire)).then(|| Exclusive(&self.busy))
    }

    #[inline]
    fn place(&self) -> Option<usize> {
        Some(self.place.load(Ordering::Relaxed)).filter(|&place| place != NO_PLACE)
    }

    #[inline]
    fn is_outranked(&self, place: usize) -> bool {
        self.shared.demand(place).max(self.shared.top()) > self.rank
    }

    /// Helps with more urgent loops, then tells whether the place itself is needed.
    #[cold]
    fn assist_or_must_leave(&self, place: usize) -> bool {
        if !has_passed(self.standing.deadline) {
            assist(self.shared, place, self.rank, self.standing.deadline);
        }
        self.shared.demand(place) > self.rank && self.shared.lock().should_give_way(place)
    }

    /// Returns the place to carry on in, or `None` if the deadline passed while waiting for one.
    #[inline]
    fn give_way(&self) -> Option<usize> {
        match self.place() {
            Some(place) if !self.is_outranked(place) || !self.assist_or_must_leave(place) => {
                Some(place)
            }
            _ => self.queue_for_place(),
        }
    }

    /// Gives up the seat's place, if it has one, and waits its turn.
    pub(crate) fn queue_for_place(&self) -> Option<usize> {
        let mut places = self.shared.lock();
        let bell = match self.place() {
            Some(place) => {
                self.place.store(NO_PLACE, Ordering::Relaxed);
                places.vacate(place);
                places.join_waiters(self.standing)
            }
            None => match places.take_free(&self.standing) {
                Some(place) => return Some(self.sit(place)),
                None if has_passed(self.standing.deadline) => return None,
                None => places.join_waiters(self.standing),
            },
        };
        drop(places);

        let order = match bell.wait(self.standing.deadline) {
            None if self.shared.lock().leave_waiters(&bell) => return None,
            None => bell.wait(None),
            order => order,
        };
        let Some(Order::Resume { place, urgent_cpu }) = order else {
            unreachable!("waiters are only ever resumed")
        };
        if urgent_cpu.is_some() && urgent_cpu == current_cpu() {
            // We may have displaced the urgent thread that woke us, which would then wait out our
            // time slice.
            std::thread::sleep(COURTESY);
        }
        Some(self.sit(place))
    }

    fn sit(&self, place: usize) -> usize {
        self.place.store(place, Ordering::Relaxed);
        place
    }
}

impl std::fmt::Debug for Seat<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Seat")
            .field("priority", &self.standing.priority)
            .field("place", &self.place())
            .finish()
    }
}
