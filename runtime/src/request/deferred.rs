//! Requests that wait for a network which is still being compiled. `tindra::Model` needs them for
//! its variants; they are no part of the public API.
//!
//! Such a request is never admitted. It only gives its submitter something to wait for and to
//! cancel, and the timer something to expire. Once the network is there, a second request is
//! submitted to it, whose answer becomes that of the first.

use std::sync::Arc;

use tindra_backend::device::Requester;

use super::{HostRequest, Reply};
use crate::clock::Instant;
use crate::sync::{has_passed, lock};
use crate::{Completion, Context, Error, Network, Outcome, Pending, Result, RunOptions};

/// The duty to pass a request on. Dropping it undone fails the request.
#[doc(hidden)]
pub struct Deferred {
    request: Arc<HostRequest>,
    options: RunOptions,
}

impl Network {
    /// Answers a request that cannot run.
    #[doc(hidden)]
    pub fn refuse(&self, context: Context, error: Error) -> Pending {
        self.refuse_as(Outcome::Invalid, context, error)
    }

    fn refuse_as(&self, outcome: Outcome, context: Context, error: Error) -> Pending {
        self.host.directory().count(self.id, outcome);
        let id = self.host.next_request_id();
        Pending::refused(Box::new(Completion::new(id, context, Err(error))))
    }

    /// Takes a request that another network of this host will run. Its deadline counts from now.
    /// There is nothing to pass on if it is refused at once.
    #[doc(hidden)]
    pub fn defer(&self, context: Context, options: &RunOptions) -> (Pending, Option<Deferred>) {
        let submitted = Instant::now();
        let mut options = options.starting_now();
        options.never_blocks = true;
        let deadline = options.deadline_from(submitted);
        let admitted = self.current().and_then(|deployment| {
            if has_passed(deadline) {
                return Err(Error::Timeout);
            }
            self.host.directory().defer(options.wait_for_room)?;
            Ok(deployment)
        });
        let deployment = match admitted {
            Ok(deployment) => deployment,
            Err(error) => {
                let outcome = Outcome::of(&Err(error.clone()));
                return (self.refuse_as(outcome, context, error), None);
            }
        };

        let id = self.host.next_request_id();
        let request = HostRequest::new(
            self,
            deployment,
            id,
            submitted,
            &options,
            context,
            Reply::Held,
        );
        request.set_alarm();
        let pending = Pending::accepted(request.clone());
        (pending, Some(Deferred { request, options }))
    }
}

impl Deferred {
    /// Whether it has been cancelled or has expired.
    pub fn is_answered(&self) -> bool {
        lock(&self.request.state).is_answered()
    }

    /// Answers with `error`, unless there has been an answer.
    pub fn fail(self, error: Error) {
        self.request.stop(error);
    }

    /// Submits the request to `network`, unless there has been an answer. `before_answer` sees how
    /// it ended there before the submitter does.
    pub fn submit_to(
        self,
        network: &Network,
        before_answer: impl FnOnce(&Result<()>) + Send + 'static,
    ) {
        // The first request keeps a context of its own, to give back if it is stopped.
        let mut state = lock(&self.request.state);
        let Some(context) = state.context.clone() else {
            return;
        };
        state.is_passed_on = true;
        // The request that runs in its stead is the one that counts.
        state.is_counted = false;
        let span = state.span.clone();
        drop(state);

        let first = self.request.clone();
        let pass_back = move |completion: Completion| {
            before_answer(&completion.result);
            let answer = first.claim_answer(&mut lock(&first.state));
            if let Some(answer) = answer {
                first.deliver(answer.with_context(completion.context), completion.result);
            }
        };
        let ticket = span.in_scope(|| network.submit_with(context, &self.options, pass_back));
        self.request.on_stop(Box::new(move || ticket.cancel()));
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.request.host.directory().end_deferral();
        let is_passed_on = lock(&self.request.state).is_passed_on;
        if !is_passed_on {
            let problem = "the request's network could not be compiled";
            self.request.stop(Error::invalid(problem));
        }
    }
}
