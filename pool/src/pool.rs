//! The pool as its owner sees it.

use std::sync::Arc;
use std::time::Duration;

use crate::builder::PoolBuilder;
use crate::clock::Instant;
use crate::request::Request;
use crate::seat::step_aside;
use crate::shared::SharedPool;
use crate::sync::{has_passed, lock, wait};
use crate::worker::{contain_panic, is_serving, run_queued};

/// A set of places to compute in, and the workers that fill them. Dropping it [shuts it
/// down](Self::shut_down).
pub struct Pool {
    pub(crate) shared: Arc<SharedPool>,
}

/// What a pool was doing at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activity {
    /// Worker threads. Spare ones start when tasks have places but the workers have given way or
    /// stepped aside.
    pub workers: usize,
    /// Workers that have nothing to do and use no processor time.
    pub parked: usize,
    /// Threads that are blocked until they get a place.
    pub waiting: usize,
    /// Tasks that have not started.
    pub queued: usize,
    /// How often a sleeping thread has been woken.
    pub wake_ups: u64,
}

impl Pool {
    /// Starts from the default settings.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    /// The most threads that compute at once: at least 1.
    pub fn threads(&self) -> usize {
        self.shared.loop_slots.len()
    }

    /// Takes a handle for a request, waiting for one if all are held. A higher `priority` is more
    /// urgent.
    pub fn acquire(&self, priority: i32) -> Request {
        self.acquire_until(priority, None)
            .expect("only a deadline ends the wait early")
    }

    /// As [`acquire`](Self::acquire), but gives up after `timeout`.
    pub fn acquire_timeout(&self, priority: i32, timeout: Duration) -> Option<Request> {
        self.acquire_until(priority, Instant::now().checked_add(timeout))
    }

    /// Takes a handle, or returns `None` if none is free by `deadline`.
    fn acquire_until(&self, priority: i32, deadline: Option<Instant>) -> Option<Request> {
        // A new handle has no tasks, so there is nothing to dispatch and the plain lock will do.
        let mut state = lock(&self.shared.state);
        if !state.has_free_handle() {
            // We are about to block, so let the requests that hold the handles make progress.
            drop(state);
            step_aside();
            run_queued(&self.shared);
            state = lock(&self.shared.state);
        }
        while !state.has_free_handle() {
            if has_passed(deadline) {
                return None;
            }
            state.awaiting_handles += 1;
            state = wait(&self.shared.handle_freed, state, deadline);
            state.awaiting_handles -= 1;
        }
        let (handle, urgency) = state.ranking.acquire(priority);
        Some(Request {
            shared: self.shared.clone(),
            handle,
            urgency,
        })
    }

    /// Runs `task` soon on a worker that holds no place, so it may block but should not compute.
    /// Without workers, it runs now on this thread.
    pub fn spawn_blocking(&self, task: impl FnOnce() + Send + 'static) {
        if self.shared.has_workers {
            self.shared.lock().blocking_tasks.push_back(Box::new(task));
        } else {
            contain_panic(task);
        }
    }

    /// Prepares this thread to block on work in the pool: it [steps aside](step_aside) and, if the
    /// pool has no workers, runs the queued tasks itself.
    pub fn before_waiting(&self) {
        step_aside();
        run_queued(&self.shared);
    }

    /// What the pool is doing now.
    pub fn activity(&self) -> Activity {
        let state = lock(&self.shared.state);
        Activity {
            workers: state.workers,
            parked: state.parked.len(),
            waiting: state.waiting(),
            queued: state.ranking.queued(),
            wake_ups: state.wake_ups,
        }
    }

    /// Tells the workers to exit once the queued tasks are done, and waits until they have. Called
    /// from a worker, it does not wait, because a thread cannot join itself.
    ///
    /// A request that outlives this still works, with a thread started for each task.
    pub fn shut_down(&self) {
        self.shared.lock().closing = true;
        if is_serving(&self.shared) {
            return;
        }
        // Joining blocks. If the caller is a task, let other work compute in its stead.
        step_aside();
        loop {
            let Some(thread) = self.shared.lock().threads.pop() else {
                return;
            };
            // Workers catch their tasks' panics, so there is no error to pass on.
            drop(thread.join());
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool")
            .field("threads", &self.threads())
            .finish_non_exhaustive()
    }
}
