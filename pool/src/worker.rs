//! A worker's life: sleep, do as ordered, report back.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::assist::assist;
use crate::bell::Bell;
use crate::places::{Order, Task};
use crate::ranking::{Kind, Taken};
use crate::seat::{Doing, Seat, while_doing};
use crate::shared::{Locked, NOBODY, Shared};
use crate::sync::thread_local;

thread_local! {
    /// The address of the pool that this thread is running tasks for.
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static SERVING: Cell<usize> = Cell::new(0);
}

pub(crate) fn is_serving(shared: &Arc<Shared>) -> bool {
    SERVING.with(Cell::get) == Arc::as_ptr(shared).addr()
}

pub(crate) fn serve(shared: &Arc<Shared>, bell: &Arc<Bell<Order>>) {
    SERVING.with(|serving| serving.set(Arc::as_ptr(shared).addr()));
    loop {
        match bell.wait(None) {
            Some(Order::Run { place, taken }) => {
                let (mut places, place) = run_task(shared, place, taken);
                // With nothing else to do, keep the place for a while: the next task or loop is
                // often close.
                match place.filter(|&place| places.demand(true) == NOBODY && places.retake(place)) {
                    Some(place) => {
                        drop(places);
                        assist_then_park(shared, place, bell);
                    }
                    None => places.parked.push(bell.clone()),
                }
            }
            Some(Order::Assist { place }) => assist_then_park(shared, place, bell),
            Some(Order::Errand(errand)) => {
                contain_panic(errand);
                shared.lock().parked.push(bell.clone());
            }
            Some(Order::Exit | Order::Resume { .. }) | None => return,
        }
    }
}

fn assist_then_park(shared: &Arc<Shared>, place: usize, bell: &Arc<Bell<Order>>) {
    while_doing(Doing::Pieces, || assist(shared, place, NOBODY, None));
    let mut places = shared.lock();
    places.vacate(place);
    places.parked.push(bell.clone());
}

/// Returns with the lock held and the task's last place vacated, so that the caller can be first in
/// line for it.
fn run_task(shared: &Arc<Shared>, place: usize, taken: Taken<Task>) -> (Locked<'_>, Option<usize>) {
    let seat = Seat::new(shared, taken.standing, Some(place));
    let seat = match taken.kind {
        Kind::Inter if taken.sheltered => seat.counted_against(taken.handle).sheltered(),
        Kind::Inter => seat.counted_against(taken.handle),
        Kind::Intra => seat.serial(),
    };
    contain_panic(|| match taken.kind {
        Kind::Inter => seat.occupy(taken.task),
        Kind::Intra => while_doing(Doing::Pieces, || (taken.task)(&seat)),
    });
    let mut places = shared.lock();
    let place = seat.leave(&mut places);
    (places, place)
}

/// The panic hook has reported it, and a detached task has nobody else to tell.
pub(crate) fn contain_panic(work: impl FnOnce()) {
    discard(catch_unwind(AssertUnwindSafe(work)).err());
}

/// Drops a panic that nobody will see. That can panic in turn, which must not unwind past a wait
/// for borrowers.
pub(crate) fn discard(panic: Option<Box<dyn Any + Send>>) {
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
}

/// In a pool without workers, runs queued tasks on this thread while the place is free. If it is
/// not, its holder will.
pub(crate) fn run_queued(shared: &Arc<Shared>) {
    if shared.has_workers {
        return;
    }
    let outer = SERVING.with(|serving| serving.replace(Arc::as_ptr(shared).addr()));
    loop {
        let Some((place, taken)) = shared.lock().take_for_caller() else {
            break;
        };
        drop(run_task(shared, place, taken));
    }
    SERVING.with(|serving| serving.set(outer));
}

/// As [`run_queued`], but leaves the tasks to a loop further up this stack, so that a chain of
/// tasks does not recurse.
pub(crate) fn run_queued_unless_nested(shared: &Arc<Shared>) {
    if !shared.has_workers && !is_serving(shared) {
        run_queued(shared);
    }
}
