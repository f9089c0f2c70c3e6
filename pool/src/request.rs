//! A request's handle on the pool.

use std::sync::Arc;

use crate::clock::Instant;
use crate::ranking::{HandleId, TaskKind, Urgency};
use crate::seat::{Seat, is_in_piece, step_aside};
use crate::shared::SharedPool;
use crate::state::Task;
use crate::worker::run_queued_unless_nested;

/// One of a pool's handles, with a priority and two queues of tasks.
///
/// - *Inter* tasks are long, such as running a model. They get a [`Seat`] and may block. At most
///   ten of a request's run at once.
/// - *Intra* tasks are short parts of one operation, and never block.
///
/// Dropping the request releases the handle once its queued tasks have run.
pub struct Request {
    pub(crate) shared: Arc<SharedPool>,
    pub(crate) handle: HandleId,
    pub(crate) urgency: Urgency,
}

impl Request {
    /// Stops the request's threads from waiting after `deadline`. When there is no place for them,
    /// or theirs is needed, they then carry on serially without one, and are expected to notice the
    /// time and return.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Instant) -> Self {
        self.urgency.deadline = Some(deadline);
        self.shared
            .lock()
            .ranking
            .set_deadline(self.handle, deadline);
        self
    }

    /// The priority that it was acquired with.
    pub fn priority(&self) -> i32 {
        self.urgency.priority
    }

    /// Waits for a place, by priority and then arrival, and runs `task` in it on this thread. No
    /// worker is woken unless the task shares a loop.
    pub fn run<R>(&self, task: impl FnOnce(&Seat<'_>) -> R) -> R {
        /// Gives up the place when the task ends, even by a panic.
        struct LeaveOnDrop<'a> {
            seat: &'a Seat<'a>,
            shared: &'a Arc<SharedPool>,
        }
        impl Drop for LeaveOnDrop<'_> {
            fn drop(&mut self) {
                self.seat.leave(&mut self.shared.lock());
                run_queued_unless_nested(self.shared);
            }
        }

        let seat = Seat::new(&self.shared, self.urgency, None);
        if is_in_piece() {
            // The enclosing piece already holds a place, and waiting for a second could deadlock.
            return task(&seat.serial());
        }
        // If this thread is inside another task, that one must not hold a place meanwhile.
        step_aside();
        seat.queue_for_place();
        let _leave = LeaveOnDrop {
            seat: &seat,
            shared: &self.shared,
        };
        seat.occupy(task)
    }

    /// Queues an inter task. A panic in it goes no further than the panic hook.
    pub fn spawn(&self, task: impl FnOnce(&Seat<'_>) + Send + 'static) {
        self.push(TaskKind::Inter, Box::new(task));
    }

    /// Queues an intra task. A panic in it goes no further than the panic hook.
    pub fn spawn_intra(&self, task: impl FnOnce() + Send + 'static) {
        self.push(TaskKind::Intra, Box::new(|_| task()));
    }

    /// Queues a task. In a pool without workers, this thread then runs it if the place is free.
    pub(crate) fn push(&self, kind: TaskKind, task: Task) {
        self.shared.lock().ranking.push(self.handle, kind, task);
        run_queued_unless_nested(&self.shared);
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.shared.lock().ranking.release(self.handle);
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request")
            .field("priority", &self.priority())
            .finish_non_exhaustive()
    }
}
