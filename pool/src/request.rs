//! A request's handle on the pool.

use std::sync::Arc;

use crate::clock::Instant;
use crate::places::Task;
use crate::ranking::{HandleId, Kind, Standing};
use crate::seat::{Seat, is_in_piece, step_aside};
use crate::shared::Shared;
use crate::worker::run_queued_unless_nested;

/// One of a pool's handles, with a priority and two queues of tasks.
///
/// *Inter* tasks are long, may block, and get a [`Seat`]; at most ten of a request's run at once.
/// *Intra* tasks are short and never block. Dropping the request releases the handle once its
/// queued tasks have run.
pub struct Request {
    pub(crate) shared: Arc<Shared>,
    pub(crate) handle: HandleId,
    pub(crate) standing: Standing,
}

impl Request {
    /// Stops the request's threads from waiting after `deadline`. When there is no place for them,
    /// or theirs is needed, they then carry on serially without one, and are expected to notice the
    /// time and return.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Instant) -> Self {
        self.standing.deadline = Some(deadline);
        self.shared
            .lock()
            .ranking
            .set_deadline(self.handle, deadline);
        self
    }

    /// The priority that it was acquired with.
    pub fn priority(&self) -> i32 {
        self.standing.priority
    }

    /// Waits for a place, by priority and then arrival, and runs `task` in it on this thread. No
    /// worker is woken unless the task shares a loop.
    pub fn run<R>(&self, task: impl FnOnce(&Seat<'_>) -> R) -> R {
        struct Leave<'a>(&'a Seat<'a>, &'a Arc<Shared>);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.leave(&mut self.1.lock());
                run_queued_unless_nested(self.1);
            }
        }

        let seat = Seat::new(&self.shared, self.standing, None);
        if is_in_piece() {
            // The piece's own place covers this, and waiting for another could wait for itself.
            return task(&seat.serial());
        }
        step_aside();
        seat.queue_for_place();
        let _leave = Leave(&seat, &self.shared);
        seat.occupy(task)
    }

    /// Queues an inter task. A panic in it goes no further than the panic hook.
    pub fn spawn(&self, task: impl FnOnce(&Seat<'_>) + Send + 'static) {
        self.push(Kind::Inter, Box::new(task));
    }

    /// Queues an intra task. A panic in it goes no further than the panic hook.
    pub fn spawn_intra(&self, task: impl FnOnce() + Send + 'static) {
        self.push(Kind::Intra, Box::new(|_| task()));
    }

    pub(crate) fn push(&self, kind: Kind, task: Task) {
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
