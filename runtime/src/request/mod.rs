//! A request, from submission to its one answer.
//!
//! 1. It is *accepted* against the current version of its network, and its inputs are checked.
//! 2. Admission lets it run, queues it or refuses it.
//! 3. [`executor`] launches its stages, and [`flow`] moves values between them.
//!    Or else it runs with others, in a [`batch`].
//! 4. It is *answered*, in [`answer`]: its context goes back to the submitter, with a result.
//!
//! Finishing, cancellation and expiry race to take the context out of the request's state, and
//! whoever gets it answers. A stopped request is answered at once, but it keeps its slot, and
//! counts as active, until its devices have returned its buffers.

mod answer;
mod batch;
mod carrying;
mod compute;
mod deferred;
mod executor;
mod flow;
mod waiting;

use std::sync::Arc;
use std::task::Waker;

pub(crate) use answer::call_back;
use batch::Member;
pub use deferred::Deferred;
use executor::Execution;
use tindra_backend::Observer;
use tindra_backend::device::Work;
use tracing::Span;

use crate::batching::Rows;
use crate::clock::Instant;
use crate::deployment::Deployment;
use crate::directory::{Admitted, NetworkId};
use crate::shared::SharedHost;
use crate::sync::{AtomicBool, Condvar, Mutex, MutexGuard, lock};
use crate::{Completion, Context, Error, Network, Outcome, RequestId, Result, RunOptions};

/// How the submitter wants its answer.
pub(crate) enum Reply {
    /// It blocks in `Network::run`, where it computes stages and watches the deadline itself.
    Blocking,
    /// The answer is kept in the request until a `Pending` collects it.
    Held,
    /// The thread that ends the request calls this.
    Callback(Callback),
}

type Callback = Box<dyn FnOnce(Completion) + Send>;

/// One run of a network, shared by its submitter, the queue, the timer and its devices.
pub(crate) struct HostRequest {
    pub(crate) id: RequestId,
    pub(crate) priority: i32,
    pub(crate) network: NetworkId,
    pub(crate) deployment: Arc<Deployment>,
    host: Arc<SharedHost>,
    pub(crate) submitted: Instant,
    pub(crate) deadline: Option<Instant>,
    observer: Option<Arc<dyn Observer + Send>>,
    /// Set when it is cancelled or expires. Kernels read it between pieces, without the lock.
    stopped: AtomicBool,
    state: Mutex<RequestState>,
    changed: Condvar,
    /// `None` if it cannot be part of a batch.
    pub(crate) rows: Option<Rows>,
    /// Whether it has been in a batch that failed.
    stays_alone: std::sync::atomic::AtomicBool,
    /// The requests that it runs for, if it is a batch's carrier.
    members: Vec<Member>,
}

struct RequestState {
    /// Taken by whoever answers the request, so `None` means that it has been answered.
    context: Option<Context>,
    reply: Reply,
    /// An answer that waits to be collected.
    completion: Option<Completion>,
    waker: Option<Waker>,
    /// Whether a thread waits on `changed`.
    is_watched: bool,
    /// Whether the timer watches its deadline.
    has_alarm: bool,
    /// Whether it was [deferred](deferred), and another request now runs in its stead.
    is_passed_on: bool,
    /// Whether its being stopped goes into the statistics.
    is_counted: bool,
    /// What devices want called when it is stopped.
    stop_hooks: Vec<Box<dyn FnOnce() + Send>>,
    /// Present from its start until nothing is in flight.
    execution: Option<Execution>,
    /// The stage that a blocking submitter has been given to compute, until that stage ends.
    callers_stage: Option<usize>,
    /// That stage's work, until the submitter picks it up.
    callers_work: Option<Work>,
    span: Span,
    /// Open until the first stage starts.
    queue_span: Span,
}

/// What became of a submission.
pub(crate) enum Submitted {
    Accepted(Arc<HostRequest>),
    /// The network is gone, or the inputs do not suit it. The caller has to deliver the answer.
    Refused(Box<Completion>, Reply),
}

impl RequestState {
    fn new(context: Context, reply: Reply, span: Span) -> Self {
        Self {
            context: Some(context),
            reply,
            completion: None,
            waker: None,
            is_watched: false,
            has_alarm: false,
            is_passed_on: false,
            is_counted: true,
            stop_hooks: Vec::new(),
            execution: None,
            callers_stage: None,
            callers_work: None,
            queue_span: tracing::info_span!(parent: &span, "queued"),
            span,
        }
    }

    fn is_answered(&self) -> bool {
        self.context.is_none()
    }
}

impl HostRequest {
    fn new(
        network: &Network,
        deployment: Arc<Deployment>,
        id: RequestId,
        submitted: Instant,
        options: &RunOptions,
        context: Context,
        reply: Reply,
    ) -> Arc<Self> {
        let priority = options.priority;
        let span =
            tracing::info_span!("request", network = network.name(), id = id.get(), priority);
        // An observer is told of its own request's steps only.
        let may_join = deployment.max_rows.is_ok() && options.observer.is_none();
        Arc::new(Self {
            rows: may_join.then(|| Rows::of(&context)).flatten(),
            stays_alone: false.into(),
            members: Vec::new(),
            id,
            priority,
            network: network.id,
            deployment,
            host: network.host.clone(),
            submitted,
            deadline: options.deadline_from(submitted),
            observer: options.observer.clone(),
            stopped: AtomicBool::new(false),
            state: Mutex::new(RequestState::new(context, reply, span)),
            changed: Condvar::new(),
        })
    }

    /// Makes a request, and starts it if there is room. An accepted request is answered through
    /// `reply`, even if the queue turns it away.
    pub(crate) fn submit(
        network: &Network,
        mut context: Context,
        options: &RunOptions,
        reply: Reply,
    ) -> Submitted {
        let host = &network.host;
        let submitted = Instant::now();
        let id = host.next_request_id();
        let deployment = match accept(network, &mut context, options) {
            Ok(deployment) => deployment,
            Err(error) => {
                let completion = Completion::new(id, context, Err(error));
                return Submitted::Refused(Box::new(completion), reply);
            }
        };

        // Nothing else would slow down a submitter with a callback, so that one blocks for room.
        let blocks_for_room =
            options.wait_for_room && !options.never_blocks && matches!(reply, Reply::Callback(_));
        // A blocking submitter watches the deadline itself.
        let needs_alarm = !matches!(reply, Reply::Blocking);
        let request = Self::new(network, deployment, id, submitted, options, context, reply);

        match request.seek_admission(options.wait_for_room, blocks_for_room) {
            Ok(admitted) => {
                if needs_alarm {
                    request.set_alarm();
                }
                if admitted == Admitted::Running {
                    // Unless we blocked, no time worth another reading of the clock has passed.
                    let started = if blocks_for_room {
                        Instant::now()
                    } else {
                        submitted
                    };
                    request.start(started);
                }
            }
            Err(error) => request.refuse(error),
        }
        Submitted::Accepted(request)
    }

    /// Asks to run or to be queued. If the queue is full, the request is refused, unless this
    /// thread `blocks` until there is room or `wait_for_room` lets it queue beyond the limit.
    fn seek_admission(self: &Arc<Self>, wait_for_room: bool, blocks: bool) -> Result<Admitted> {
        let is_overdue = self
            .deadline
            .is_some_and(|deadline| deadline <= self.submitted);
        if is_overdue {
            return Err(Error::Timeout);
        }
        if blocks {
            let admitted = self
                .host
                .update_when(self.deadline, |directory| directory.admit(self, false));
            return admitted.ok_or(Error::Timeout);
        }
        let admitted = self.host.directory().admit(self, wait_for_room);
        admitted.ok_or(Error::QueueFull)
    }

    /// Answers a request that was accepted but not admitted.
    fn refuse(&self, error: Error) {
        let result = Err(error);
        let answer = self.claim_answer(&mut lock(&self.state));
        self.host.update(|directory| {
            directory.count(self.network, Outcome::of(&result));
            directory.release_version(self.network, &self.deployment);
        });
        if let Some(answer) = answer {
            self.deliver(answer, result);
        }
    }

    /// Has the timer expire the request at its deadline, if it has one.
    fn set_alarm(self: &Arc<Self>) {
        let Some(deadline) = self.deadline else {
            return;
        };
        // Under the lock, so that a request that has been answered never leaves an alarm behind.
        let mut state = lock(&self.state);
        if state.is_answered() {
            return;
        }
        let armed = self.host.timer.arm(deadline, self);
        state.has_alarm = armed.is_ok();
        drop(state);
        if let Err(error) = armed {
            self.stop(error);
        }
    }

    /// Unlocks, and wakes the thread that waits for this request, if there is one.
    fn notify(&self, state: MutexGuard<'_, RequestState>) {
        let is_watched = state.is_watched;
        drop(state);
        if is_watched {
            self.changed.notify_one();
        }
    }
}

/// Ties a request to the network's current version, which then stays loaded for it, and checks the
/// request's inputs and outputs against that version.
fn accept(
    network: &Network,
    context: &mut Context,
    options: &RunOptions,
) -> Result<Arc<Deployment>> {
    let mut directory = network.host.directory();
    let Some(deployment) = directory.accept(network.id) else {
        directory.count(network.id, Outcome::Refused);
        return Err(directory.not_found(network.name()));
    };
    drop(directory);
    let bound = context
        .bind(&deployment.ports, options)
        .and_then(|()| deployment.check_sizes(&context.sizes));
    if let Err(error) = bound {
        network.host.update(|directory| {
            directory.count(network.id, Outcome::Invalid);
            directory.release_version(network.id, &deployment);
        });
        return Err(error);
    }
    Ok(deployment)
}

fn take_span(span: &mut Span) -> Span {
    std::mem::replace(span, Span::none())
}
