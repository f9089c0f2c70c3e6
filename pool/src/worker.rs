//! A worker thread's main loop, and running tasks on callers where there are no workers.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::assist::assist;
use crate::mailbox::Mailbox;
use crate::os;
use crate::ranking::{DequeuedTask, TaskKind};
use crate::seat::{Role, Seat, with_role};
use crate::shared::{NO_PRIORITY, SharedPool, StateGuard};
use crate::state::{BlockingTask, Command, Task};
use crate::sync::thread_local;

thread_local! {
    /// The address of the pool that this thread is running tasks for.
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static SERVING: Cell<usize> = Cell::new(0);
}

thread_local! {
    /// See [`delegate_tasks`].
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static DELEGATE: Cell<Option<fn(BlockingTask)>> = Cell::new(None);
}

/// Keeps this thread from running the tasks of a pool without workers when it queues one. It hands
/// that work to `delegate`, which must find it another thread. This is for a thread that tasks may
/// wait for, such as one that serves a network connection.
pub fn delegate_tasks(delegate: fn(Box<dyn FnOnce() + Send>)) {
    DELEGATE.with(|slot| slot.set(Some(delegate)));
}

/// Whether this thread is one of the pool's workers, or is running its tasks in their stead.
pub(crate) fn is_serving(shared: &Arc<SharedPool>) -> bool {
    SERVING.with(Cell::get) == Arc::as_ptr(shared).addr()
}

/// A worker's main loop: sleep until a command comes, carry it out, and park again.
pub(crate) fn serve(shared: &Arc<SharedPool>, mailbox: &Arc<Mailbox<Command>>) {
    SERVING.with(|serving| serving.set(Arc::as_ptr(shared).addr()));
    os::lengthen_time_slice();
    if let Some(nice) = shared.nice {
        os::set_nice_value(nice);
    }
    loop {
        match mailbox.wait(None) {
            Some(Command::Run {
                place,
                dequeued,
                freed_cpu,
            }) => {
                // We were woken while every processor was busy. If we landed beside another of the
                // pool's threads, the two would take turns while the freed processor stays idle.
                if let Some(cpu) = freed_cpu.filter(|&cpu| Some(cpu) != os::current_cpu()) {
                    os::move_to_cpu(cpu);
                }
                let (mut state, last_place) = run_task(shared, place, dequeued);
                // If nothing waits for the place, keep it for a while: the next task or loop is
                // often close.
                if let Some(place) = last_place
                    && state.highest_waiting(true) == NO_PRIORITY
                    && state.retake(place)
                {
                    drop(state);
                    assist_then_park(shared, place, mailbox);
                } else {
                    state.parked.push(mailbox.clone());
                }
            }
            Some(Command::Assist { place }) => assist_then_park(shared, place, mailbox),
            Some(Command::RunBlocking(task)) => {
                contain_panic(task);
                shared.lock().parked.push(mailbox.clone());
            }
            Some(Command::Exit | Command::Resume { .. }) | None => return,
        }
    }
}

/// Helps with other threads' loops while there are any, then frees the place and parks.
fn assist_then_park(shared: &Arc<SharedPool>, place: usize, mailbox: &Arc<Mailbox<Command>>) {
    with_role(Role::Pieces, || assist(shared, place, NO_PRIORITY, None));
    let mut state = shared.lock();
    state.vacate(place);
    state.parked.push(mailbox.clone());
}

/// Runs a task, starting in `place`. Returns the lock and the place that the task ended in, if any.
/// That place is vacated but not yet dispatched, so the caller can be first in line for it.
fn run_task(
    shared: &Arc<SharedPool>,
    place: usize,
    dequeued: DequeuedTask<Task>,
) -> (StateGuard<'_>, Option<usize>) {
    let seat = Seat::new(shared, dequeued.urgency, Some(place));
    let seat = match dequeued.kind {
        TaskKind::Inter if dequeued.non_preemptible => {
            seat.counted_against(dequeued.handle).non_preemptible()
        }
        TaskKind::Inter => seat.counted_against(dequeued.handle),
        TaskKind::Intra => seat.serial(),
    };
    contain_panic(|| match dequeued.kind {
        TaskKind::Inter => seat.occupy(dequeued.task),
        TaskKind::Intra => with_role(Role::Pieces, || (dequeued.task)(&seat)),
    });
    let mut state = shared.lock();
    let place = seat.leave(&mut state);
    // The task is done, so whoever gets the place need not wait for this thread. Waking from that
    // pause would even displace the thread that the task has answered.
    if let Some(place) = place {
        state.forget_last_holder(place);
    }
    (state, place)
}

/// Runs `work`, and stops a panic in it here. The panic hook has reported it, and a detached task
/// has nobody else to tell.
pub(crate) fn contain_panic(work: impl FnOnce()) {
    discard_panic(catch_unwind(AssertUnwindSafe(work)).err());
}

/// Drops the payload of a panic that nobody will see.
///
/// Its destructor can panic in turn. That is caught and leaked, because unwinding from here could
/// skip a wait for threads that borrow from this stack.
pub(crate) fn discard_panic(panic: Option<Box<dyn Any + Send>>) {
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
}

/// In a pool without workers, runs queued tasks on this thread while the place is free. If it is
/// not, its holder will.
pub(crate) fn run_queued(shared: &Arc<SharedPool>) {
    if shared.has_workers {
        return;
    }
    let outer = SERVING.with(|serving| serving.replace(Arc::as_ptr(shared).addr()));
    loop {
        let Some((place, dequeued)) = shared.lock().take_for_caller() else {
            break;
        };
        drop(run_task(shared, place, dequeued));
    }
    SERVING.with(|serving| serving.set(outer));
}

/// As [`run_queued`], but leaves the tasks to a loop further up this stack, so that a chain of
/// tasks does not recurse.
pub(crate) fn run_queued_unless_nested(shared: &Arc<SharedPool>) {
    if shared.has_workers || is_serving(shared) {
        return;
    }
    match DELEGATE.with(Cell::get) {
        Some(delegate) => {
            let shared = shared.clone();
            delegate(Box::new(move || run_queued(&shared)));
        }
        None => run_queued(shared),
    }
}
