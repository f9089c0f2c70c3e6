//! What all connections of a server share.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Semaphore, watch};

use crate::builder::Limits;
use crate::failure::{Answer, Failure};
use crate::metrics::ResponseCounts;
use crate::net::budget::Budget;
use crate::repository::Repository;

/// A server's phases, in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Serving,
    /// Readiness fails, but requests are still taken.
    Leaving,
    /// The port is closed, and open requests go on.
    Draining,
    Stopped,
}

pub(crate) struct Shared {
    pub(crate) repository: Repository,
    pub(crate) allows_loading: bool,
    pub(crate) token: Option<String>,
    pub(crate) limits: Limits,
    pub(crate) budget: Arc<Budget>,
    /// The turns of long texts to be tokenized.
    pub(crate) tokenizers: Arc<Semaphore>,
    pub(crate) connections: AtomicUsize,
    pub(crate) responses: ResponseCounts,
    pub(crate) phase: watch::Sender<Phase>,
}

impl Shared {
    pub(crate) fn is_leaving(&self) -> bool {
        *self.phase.borrow() > Phase::Serving
    }

    /// Whether requests should be sent here. They should not if no model can run.
    pub(crate) fn is_ready(&self) -> bool {
        let models = self.repository.serving();
        !self.is_leaving() && (models.is_empty() || models.iter().any(|x| x.has_device()))
    }

    /// Moves on to `phase`, unless the server is already there or beyond.
    pub(crate) fn advance(&self, phase: Phase) {
        self.phase.send_if_modified(|current| {
            let is_later = phase > *current;
            *current = phase.max(*current);
            is_later
        });
    }

    /// Ends once the server is in `phase` or beyond.
    pub(crate) fn reached(&self, phase: Phase) -> impl Future<Output = ()> + use<> {
        let mut phases = self.phase.subscribe();
        async move { drop(phases.wait_for(|&current| current >= phase).await) }
    }
}

/// What the server's locks guard is whole at every step, so poisoning carries no information.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Does `work` on another thread if it `is_long`, since an urgent request may be waiting for this
/// one. Short work is done here, which spares two wake-ups.
pub(crate) async fn offload<T: Send + 'static>(
    is_long: bool,
    work: impl FnOnce() -> Answer<T> + Send + 'static,
) -> Answer<T> {
    if !is_long {
        return work();
    }
    // Work that has not begun is dropped with its request, and so frees that request's memory.
    let waiting = Arc::new(Mutex::new(Some(work)));
    let wanted = Arc::downgrade(&waiting);
    let take = move || lock(&*wanted.upgrade()?).take();
    let task = tokio::task::spawn_blocking(move || take().map(|work| work()));
    let result = task.await.ok().flatten();
    result.unwrap_or_else(|| Err(Failure::internal("the server failed on this request")))
}
