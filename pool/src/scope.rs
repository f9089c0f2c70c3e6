//! Tasks that borrow from their spawner's stack.

use std::any::Any;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use crate::ranking::TaskKind;
use crate::request::Request;
use crate::seat::{Seat, step_aside};
use crate::state::Task;
use crate::sync::{Condvar, Mutex, lock, wait};
use crate::worker::run_queued;

/// Spawns tasks that end before [`Request::scope`] returns.
pub struct Scope<'scope, 'env: 'scope> {
    request: &'env Request,
    /// Shared, because a task is still touching it when the scope may return.
    progress: Arc<(Mutex<ScopeProgress>, Condvar)>,
    /// Invariant, as in `std::thread::Scope`.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

#[derive(Default)]
struct ScopeProgress {
    unfinished: usize,
    panic: Option<Box<dyn Any + Send>>,
}

impl Request {
    /// Runs `spawner`, then waits for every task that was spawned in the scope. A panic in any of
    /// them continues here.
    ///
    /// A task that opens a scope [steps aside](step_aside) while it waits. A piece or an intra task
    /// must not open one.
    pub fn scope<'env, R>(
        &'env self,
        spawner: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> R,
    ) -> R {
        let progress = Arc::new((Mutex::new(ScopeProgress::default()), Condvar::new()));
        let scope = Scope {
            request: self,
            progress,
            lifetimes: PhantomData,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| spawner(&scope)));

        // The tasks borrow from this stack, so wait for them even if the spawner panicked.
        step_aside();
        run_queued(&self.shared);
        let (progress, finished) = &*scope.progress;
        let mut progress = lock(progress);
        while progress.unfinished > 0 {
            progress = wait(finished, progress, None);
        }
        let task_panic = progress.panic.take();
        drop(progress);
        match (outcome, task_panic) {
            (Err(panic), _) | (_, Some(panic)) => resume_unwind(panic),
            (Ok(value), None) => value,
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Queues an inter task.
    pub fn spawn(&'scope self, task: impl FnOnce(&Seat<'_>) + Send + 'scope) {
        self.push(TaskKind::Inter, task);
    }

    /// Queues an intra task.
    pub fn spawn_intra(&'scope self, task: impl FnOnce() + Send + 'scope) {
        self.push(TaskKind::Intra, |_| task());
    }

    /// Queues `task`, wrapped so that the scope counts it and learns of its end or its panic.
    fn push(&'scope self, kind: TaskKind, task: impl FnOnce(&Seat<'_>) + Send + 'scope) {
        let shared = self.progress.clone();
        lock(&shared.0).unfinished += 1;
        // A reference must stay valid for the whole of a call that has it as an argument, and the
        // wrapper is still running when the scope may return. So it holds the task in a box.
        let mut task = Box::new(Some(task));
        let counted: Box<dyn FnOnce(&Seat<'_>) + Send + 'scope> = Box::new(move |seat| {
            let outcome = catch_unwind(AssertUnwindSafe(|| task.take().map(|task| task(seat))));
            // Declared before the guard, so that a panic which is not kept is dropped unlocked.
            let mut panic = outcome.err();
            let (progress, finished) = &*shared;
            let mut progress = lock(progress);
            if progress.panic.is_none() {
                progress.panic = panic.take();
            }
            progress.unfinished -= 1;
            if progress.unfinished == 0 {
                finished.notify_one();
            }
        });
        // SAFETY: only the lifetime changes. `scope` does not return until the task has run and
        // dropped its borrows.
        let counted = unsafe {
            std::mem::transmute::<Box<dyn FnOnce(&Seat<'_>) + Send + 'scope>, Task>(counted)
        };
        self.request.push(kind, counted);
    }
}

impl std::fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scope")
            .field("request", self.request)
            .finish_non_exhaustive()
    }
}
