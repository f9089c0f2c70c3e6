//! What a submitter holds, and what it gets back.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll};

use crate::request::HostRequest;
use crate::{Context, Error, Result};

/// A request's number, unique within its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(crate) u64);

impl RequestId {
    /// The number. They count up from 0 in order of submission.
    pub fn get(self) -> u64 {
        self.0
    }
}

/// The one answer that every request gets. It returns the context whatever the result.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the request may have failed"]
pub struct Completion {
    /// The request that it answers.
    pub id: RequestId,
    /// The inputs as they were and, after a success, the outputs.
    pub context: Context,
    /// Whether the request succeeded.
    pub result: Result<()>,
}

impl Completion {
    pub(crate) fn new(id: RequestId, mut context: Context, result: Result<()>) -> Self {
        context.settle(result.is_ok());
        Self {
            id,
            context,
            result,
        }
    }

    /// The context of a request that succeeded, or else its error.
    pub fn into_result(self) -> Result<Context> {
        self.result.map(|()| self.context)
    }
}

/// A way to cancel a request from any thread. Dropping it changes nothing.
#[derive(Clone)]
pub struct Ticket {
    pub(crate) id: RequestId,
    pub(crate) request: Weak<HostRequest>,
}

impl Ticket {
    /// The request's number.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// Answers the request with [`Error::Cancelled`], on this thread, unless it has been answered.
    /// A waiter is dropped, and a run stops at its next operator.
    pub fn cancel(&self) {
        if let Some(request) = self.request.upgrade() {
            request.stop(Error::Cancelled);
        }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ticket").field(&self.id).finish()
    }
}

/// A request whose answer can be waited for, or awaited under any async runtime. Dropping it
/// cancels the request.
#[must_use = "dropping it cancels the request"]
pub struct Pending {
    id: RequestId,
    state: PendingState,
}

enum PendingState {
    Accepted(Arc<HostRequest>),
    Refused(Box<Completion>),
    Collected,
}

impl Pending {
    pub(crate) fn accepted(request: Arc<HostRequest>) -> Self {
        Self {
            id: request.id,
            state: PendingState::Accepted(request),
        }
    }

    pub(crate) fn refused(completion: Box<Completion>) -> Self {
        Self {
            id: completion.id,
            state: PendingState::Refused(completion),
        }
    }

    /// A way to cancel the request and still collect its answer.
    pub fn ticket(&self) -> Ticket {
        let request = if let PendingState::Accepted(request) = &self.state {
            Arc::downgrade(request)
        } else {
            Weak::new()
        };
        Ticket {
            id: self.id,
            request,
        }
    }

    /// Whether the answer is there.
    pub fn is_finished(&self) -> bool {
        match &self.state {
            PendingState::Accepted(request) => request.has_completion(),
            PendingState::Refused(_) | PendingState::Collected => true,
        }
    }

    /// Blocks until the answer.
    ///
    /// # Panics
    /// If it has already been awaited to its end.
    pub fn wait(mut self) -> Completion {
        match std::mem::replace(&mut self.state, PendingState::Collected) {
            PendingState::Accepted(request) => request.wait(),
            PendingState::Refused(completion) => *completion,
            PendingState::Collected => panic!("the answer has been collected"),
        }
    }
}

impl Future for Pending {
    type Output = Completion;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Completion> {
        match std::mem::replace(&mut self.state, PendingState::Collected) {
            PendingState::Accepted(request) => {
                let polled = request.poll(task.waker());
                if polled.is_pending() {
                    self.state = PendingState::Accepted(request);
                }
                polled
            }
            PendingState::Refused(completion) => Poll::Ready(*completion),
            PendingState::Collected => Poll::Pending,
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let PendingState::Accepted(request) = &self.state {
            request.stop(Error::Cancelled);
        }
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.id).finish()
    }
}
