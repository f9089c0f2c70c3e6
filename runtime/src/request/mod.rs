//! A request, from submission to its one answer.
//!
//! Finishing, cancellation and expiry race to take the context out of the request's state, and
//! whoever gets it answers. Being answered and letting go are separate: a stopped request is
//! answered at once, and keeps its slot and its place among the active ones until its devices have
//! returned its buffers.

mod compute;
mod executor;
mod flow;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;

use executor::Execution;
use tindra_backend::Observer;
use tindra_backend::device::Work;
use tracing::Span;

use crate::clock::Instant;
use crate::deployment::Deployment;
use crate::directory::{Admitted, NetworkId};
use crate::error::contained;
use crate::nesting::{self, DEEPEST_CALLBACK, nested};
use crate::shared::Shared;
use crate::sync::{AtomicBool, Condvar, Mutex, MutexGuard, lock};
use crate::{Completion, Context, Error, Network, Outcome, RequestId, Result, RunOptions};

/// How the submitter wants its answer.
pub(crate) enum Reply {
    /// It blocks, keeps the deadline itself, and will compute.
    Blocking,
    /// It will collect the answer.
    Held,
    Callback(Callback),
}

type Callback = Box<dyn FnOnce(Completion) + Send>;

pub(crate) struct Request {
    pub(crate) id: RequestId,
    pub(crate) priority: i32,
    pub(crate) network: NetworkId,
    pub(crate) deployment: Arc<Deployment>,
    host: Arc<Shared>,
    submitted: Instant,
    deadline: Option<Instant>,
    observer: Option<Arc<dyn Observer + Send>>,
    stopped: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// Until the request is answered.
    context: Option<Context>,
    reply: Reply,
    /// An answer that waits to be collected.
    completion: Option<Completion>,
    waker: Option<Waker>,
    /// Whether a thread waits on `changed`.
    is_watched: bool,
    has_alarm: bool,
    stop_hooks: Vec<Box<dyn FnOnce() + Send>>,
    execution: Option<Execution>,
    /// The stage that a blocking submitter has been given, until that ends, and its work until it
    /// is picked up.
    callers_stage: Option<usize>,
    callers_work: Option<Work>,
    span: Span,
    /// Open until the first stage starts.
    queue_span: Span,
}

/// The sole right to answer a request.
#[must_use]
struct Answer {
    context: Context,
    reply: Reply,
}

/// What became of a submission.
pub(crate) enum Submitted {
    Accepted(Arc<Request>),
    /// The reply has not been made.
    Refused(Box<Completion>, Reply),
}

impl Request {
    pub(crate) fn submit(
        network: &Network,
        mut context: Context,
        options: &RunOptions,
        reply: Reply,
    ) -> Submitted {
        let (host, submitted) = (&network.host, Instant::now());
        let (id, priority) = (host.next_request_id(), options.priority);
        let deployment = match accept(network, &mut context, options) {
            Ok(deployment) => deployment,
            Err(error) => {
                return Submitted::Refused(
                    Box::new(Completion::new(id, context, Err(error))),
                    reply,
                );
            }
        };
        let span =
            tracing::info_span!("request", network = network.name(), id = id.get(), priority);
        let blocks_for_room = options.wait_for_room && matches!(reply, Reply::Callback(_));
        let needs_alarm = !matches!(reply, Reply::Blocking);
        let state = State {
            context: Some(context),
            reply,
            completion: None,
            waker: None,
            is_watched: false,
            has_alarm: false,
            stop_hooks: Vec::new(),
            execution: None,
            callers_stage: None,
            callers_work: None,
            queue_span: tracing::info_span!(parent: &span, "queued"),
            span,
        };
        let request = Arc::new(Self {
            id,
            priority,
            network: network.id,
            deployment,
            host: host.clone(),
            submitted,
            deadline: options.deadline_from(submitted),
            observer: options.observer.clone(),
            stopped: AtomicBool::new(false),
            state: Mutex::new(state),
            changed: Condvar::new(),
        });

        match request.seek_admission(options.wait_for_room, blocks_for_room) {
            Ok(admitted) => {
                if needs_alarm {
                    request.arm();
                }
                if admitted == Admitted::Running {
                    request.start(if blocks_for_room {
                        Instant::now()
                    } else {
                        submitted
                    });
                }
            }
            Err(error) => request.refuse(error),
        }
        Submitted::Accepted(request)
    }

    fn seek_admission(self: &Arc<Self>, wait_for_room: bool, blocks: bool) -> Result<Admitted> {
        let granted = |admitted| Some(admitted).filter(|&admitted| admitted != Admitted::No);
        if self
            .deadline
            .is_some_and(|deadline| deadline <= self.submitted)
        {
            Err(Error::Timeout)
        } else if blocks {
            self.host
                .update_when(self.deadline, |directory| {
                    granted(directory.admit(self, false))
                })
                .ok_or(Error::Timeout)
        } else {
            granted(self.host.directory().admit(self, wait_for_room)).ok_or(Error::QueueFull)
        }
    }

    fn refuse(&self, error: Error) {
        let result = Err(error);
        let answer = self.claim_answer(&mut lock(&self.state));
        self.host.update(|directory| {
            directory.count(self.network, Outcome::of(&result));
            directory.let_go(self.network, &self.deployment);
        });
        if let Some(answer) = answer {
            self.deliver(answer, result);
        }
    }

    fn arm(self: &Arc<Self>) {
        let Some(deadline) = self.deadline else {
            return;
        };
        // Under the lock, so that an alarm is never left behind by a request that has been
        // answered.
        let mut state = lock(&self.state);
        if state.context.is_some() {
            let armed = self.host.timer.arm(deadline, self);
            state.has_alarm = armed.is_ok();
            drop(state);
            armed.unwrap_or_else(|error| self.stop(error));
        }
    }

    /// Answers with `reason` now, unless there has been an answer, and has the work stop.
    pub(crate) fn stop(&self, reason: Error) {
        if let Some(answer) = self.halt(&reason) {
            self.deliver(answer, Err(reason));
        }
    }

    /// As [`Self::stop`], for the timer, whose thread a callback must not hold.
    pub(crate) fn expire(self: Arc<Self>) {
        match self.halt(&Error::Timeout) {
            Some(answer) if matches!(answer.reply, Reply::Callback(_)) => {
                let request = self.clone();
                self.host
                    .pool
                    .spawn_blocking(move || request.deliver(answer, Err(Error::Timeout)));
            }
            Some(answer) => self.deliver(answer, Err(Error::Timeout)),
            None => {}
        }
    }

    fn halt(&self, reason: &Error) -> Option<Answer> {
        let mut state = lock(&self.state);
        let hooks = std::mem::take(&mut state.stop_hooks);
        let answer = self.claim_answer(&mut state)?;
        self.stopped.store(true, Ordering::Relaxed);
        drop(state);
        self.host.update(|directory| {
            directory.count(self.network, Outcome::of(&Err(reason.clone())));
            directory.withdraw(self, self.submitted.elapsed());
        });
        hooks.into_iter().for_each(contained);
        Some(answer)
    }

    fn claim_answer(&self, state: &mut State) -> Option<Answer> {
        let context = state.context.take()?;
        if let Some(deadline) = self.deadline.filter(|_| state.has_alarm) {
            self.host.timer.disarm(deadline, self.id);
        }
        Some(Answer {
            context,
            reply: std::mem::replace(&mut state.reply, Reply::Held),
        })
    }

    /// No lock is held.
    fn deliver(&self, answer: Answer, result: Result<()>) {
        let completion = Completion::new(self.id, answer.context, result);
        let mut state = lock(&self.state);
        // Dropping these runs other people's code, so it waits until the lock is released.
        let ended = (
            take_span(&mut state.queue_span),
            take_span(&mut state.span),
            std::mem::take(&mut state.stop_hooks),
        );
        if let Reply::Callback(callback) = answer.reply {
            drop(state);
            drop(ended);
            return call_back(&self.host, self.priority, callback, completion);
        }
        state.completion = Some(completion);
        let waker = state.waker.take();
        self.notify(state);
        drop(ended);
        if let Some(waker) = waker {
            contained(|| waker.wake());
        }
    }

    /// Unlocks, and wakes the thread that waits for this request, if there is one.
    fn notify(&self, state: MutexGuard<'_, State>) {
        let is_watched = state.is_watched;
        drop(state);
        if is_watched {
            self.changed.notify_one();
        }
    }
}

/// Ties a request to the network's current version, if its inputs suit that.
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
            directory.let_go(network.id, &deployment);
        });
        return Err(error);
    }
    Ok(deployment)
}

/// A callback may submit a request that is refused at once, whose callback submits the next, and so
/// on without end. So past a limit the chain goes on from a fresh stack.
pub(crate) fn call_back(host: &Shared, priority: i32, callback: Callback, completion: Completion) {
    let call = move |depth| {
        // The callback may block, and must then hold nothing but its thread.
        tindra_pool::step_aside();
        nested(depth, || callback(completion));
    };
    match nesting::depth() {
        depth if depth < DEEPEST_CALLBACK => call(depth + 1),
        _ => host.pool.acquire(priority).spawn(move |_| call(0)),
    }
}

fn take_span(span: &mut Span) -> Span {
    std::mem::replace(span, Span::none())
}
