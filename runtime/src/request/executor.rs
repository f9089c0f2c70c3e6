//! Runs a request's stages, each once all its inputs have arrived.
//!
//! Every event (a start, a stage's end, a copy's end) updates the slot under the request's lock and
//! lists what can now be launched; the launching happens after the lock is released. Whoever brings
//! the count of launches in flight to zero concludes the request. After an error or a stop, nothing
//! more is launched.

use std::sync::Arc;
use std::time::Duration;

use tindra_backend::device::{Datum, Done, Job, Operands, Resident};
use tindra_pool::memory::Charge;

use super::answer::Answer;
use super::carrying::Carrying;
use super::flow::{Dataflow, Launch, Launches, StageOutput};
use super::{HostRequest, RequestState, take_span};
use crate::clock::Instant;
use crate::deployment::Slot;
use crate::devices::HostDevice;
use crate::directory::RunReport;
use crate::error::wrong_outputs;
use crate::metering::MeteredJob;
use crate::nesting::{self, MAX_LAUNCH_DEPTH, nested};
use crate::statistics::RouteCounts;
use crate::sync::{MutexGuard, has_passed, lock};
use crate::{Error, Outcome};

/// The state of a request that has started.
pub(super) struct Execution {
    pub(super) slot: Slot,
    /// Its handle on the pool, through which its stages get threads.
    pool_request: Arc<tindra_pool::Request>,
    started: Instant,
    /// The stages and copies that have been launched and have not ended. Starting counts as one.
    in_flight: usize,
    error: Option<Error>,
    /// The sum of its stages' times on their devices.
    busy: Duration,
    pub(super) routes: RouteCounts,
    /// For the outputs that its stages made with borrowed memory.
    charges: Vec<Charge>,
    /// Present if the request has a state.
    pub(super) carrying: Option<Box<Carrying>>,
}

impl RequestState {
    fn execution(&self) -> &Execution {
        self.execution
            .as_ref()
            .expect("an execution lasts while anything is in flight")
    }

    pub(super) fn pool_request(&self) -> Arc<tindra_pool::Request> {
        self.execution().pool_request.clone()
    }

    /// The device on which `request`, whose state this is, runs `stage`.
    pub(super) fn device<'a>(&self, request: &'a HostRequest, stage: usize) -> &'a HostDevice {
        let slot = &self.execution().slot;
        let device = request.deployment.replica_set(slot, stage).device;
        &request.host.devices.all[device]
    }
}

impl HostRequest {
    /// Starts a request that admission has let run.
    pub(crate) fn start(self: &Arc<Self>, started: Instant) {
        let mut pool_request = self.host.pool.acquire(self.priority);
        if let Some(deadline) = self.deadline {
            pool_request = pool_request.with_deadline(deadline);
        }
        let pool_request = Arc::new(pool_request);
        let slot = self.deployment.take_slot(&self.host.devices);
        let mut state = lock(&self.state);
        state.execution = Some(Execution {
            slot,
            pool_request,
            started,
            in_flight: 1,
            error: None,
            busy: Duration::ZERO,
            routes: [0; 3],
            charges: Vec::new(),
            carrying: None,
        });
        self.advance(state, |flow| flow.begin());
    }

    /// Takes a stage's operands back from its device, and passes on its outputs if it succeeded.
    pub(super) fn stage_ended(
        self: &Arc<Self>,
        stage: usize,
        mut operands: Operands,
        result: tindra_backend::Result<()>,
        busy: Option<Duration>,
    ) {
        let input_count = self.deployment.stages[stage].sources.len();
        let output_count = self.deployment.stages[stage].outputs.len();
        // Drop the inputs before locking, since that may run a device's code.
        operands.inputs.clear();
        operands.inputs.resize(input_count, Datum::default());

        let mut state = lock(&self.state);
        if state.callers_stage == Some(stage) {
            state.callers_stage = None;
        }
        let device = state.device(self, stage);
        if let Some(execution) = &mut state.execution {
            let stage_state = &mut execution.slot[stage];
            let since_launch = || stage_state.launched.map(|launched| launched.elapsed());
            let busy = busy.or_else(since_launch).unwrap_or_default();
            device.run_ended(busy);
            execution.busy += busy;

            // The slot is used again, so its lists must keep their lengths whatever the device did.
            let is_intact =
                operands.outputs.len() == output_count && operands.stays.len() == output_count;
            stage_state.operands = if is_intact {
                operands
            } else {
                Operands::new(operands.inputs, output_count)
            };
            if let Err(cause) = result {
                execution.fail(device.error(cause));
            } else if !is_intact {
                execution.fail(device.error(wrong_outputs()));
            }
        }
        self.advance(state, |flow| flow.pass_on(stage));
    }

    /// Hands out a stage's output that has been copied from the device `from` to the device `to`,
    /// or else to the host.
    fn copy_ended(
        self: &Arc<Self>,
        origin: StageOutput,
        from: usize,
        to: Option<usize>,
        copy: tindra_backend::Result<Datum>,
    ) {
        let copy = copy.map_err(|cause| self.host.devices.copy_error(from, to, cause));
        let mut state = lock(&self.state);
        match copy {
            Ok(copy) => self.advance(state, |flow| flow.hand_out(origin, &copy, to)),
            Err(error) => {
                if let Some(execution) = &mut state.execution {
                    execution.fail(error);
                }
                self.advance(state, |_| ());
            }
        }
    }

    /// Notes that one thing in flight has ended, and launches whatever `step` finds to follow from
    /// that. `step` is skipped if the request has failed or stopped. If nothing is then in flight,
    /// the request is concluded.
    fn advance(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, RequestState>,
        step: impl FnOnce(&mut Dataflow<'_>),
    ) {
        let RequestState {
            execution: Some(execution),
            context,
            ..
        } = &mut *state
        else {
            return;
        };
        let mut launches = Launches::new();
        if has_passed(self.deadline) {
            execution.error = Some(Error::Timeout);
        }
        // A request that was stopped has no context any more.
        if execution.error.is_none()
            && let Some(context) = context
        {
            step(&mut Dataflow {
                request: self,
                execution,
                context,
                launches: &mut launches,
            });
        }
        execution.in_flight = execution.in_flight - 1 + launches.len();
        if execution.in_flight == 0 {
            return self.conclude(state);
        }

        // Launch without the lock, since a device may finish at once and come back here. If the
        // stack is already deep in such calls, launch from the pool instead.
        let depth = nesting::depth();
        let via_pool = (depth >= MAX_LAUNCH_DEPTH).then(|| state.pool_request());
        drop(state);
        for launch in launches {
            if let Some(pool_request) = &via_pool {
                let request = self.clone();
                pool_request.spawn(move |_| request.launch(launch, 0));
            } else {
                self.launch(launch, depth + 1);
            }
        }
    }

    /// Hands a run or a copy to its device. `depth` is how deeply launches nest on this stack.
    fn launch(self: &Arc<Self>, launch: Launch, depth: usize) {
        nested(depth, || match launch {
            Launch::Stage {
                stage,
                replica_set,
                operands,
            } => self.launch_stage(stage, replica_set, operands),
            Launch::Copy {
                origin,
                value,
                from,
                to,
            } => self.launch_copy(origin, &value, from, to),
        });
    }

    fn launch_stage(self: &Arc<Self>, index: usize, replica_set: usize, operands: Operands) {
        let stage = &self.deployment.stages[index];
        let replica_set = &stage.replica_sets[replica_set];
        let replica = replica_set.next_replica();
        let budget = &self.host.devices.all[replica_set.device].budget;
        let (Some(budget), Some(plan)) = (budget, &stage.memory) else {
            return replica.run(Job::new(self.clone(), index, operands));
        };
        let request = self.clone();
        let keep_charge = move |charge| {
            if let Some(execution) = &mut lock(&request.state).execution {
                execution.charges.push(charge);
            }
        };
        let job = MeteredJob {
            requester: self.clone(),
            tag: index,
            instance: replica.clone(),
            budget: budget.clone(),
            plan: plan.clone(),
            keep_charge: Box::new(keep_charge),
        };
        job.start(operands);
    }

    /// Copies `value` from the device `from` to the device `to`, or else to the host.
    fn launch_copy(
        self: &Arc<Self>,
        origin: StageOutput,
        value: &Resident,
        from: usize,
        to: Option<usize>,
    ) {
        let devices = &self.host.devices.all;
        let sender = &*devices[from].device;
        let request = self.clone();
        let ended = move |copy| request.copy_ended(origin, from, to, copy);
        if let Some(to) = to {
            let done = Done::new(move |copy| ended(copy.map(Datum::Device)));
            devices[to].device.copy_from_peer(sender, value, done);
        } else {
            let done = Done::new(move |copy| ended(copy.map(Datum::Host)));
            sender.download(value, done);
        }
    }

    /// Ends a request that has nothing in flight. It gives everything back before it answers, so
    /// that a callback finds room to submit again.
    fn conclude(self: &Arc<Self>, mut state: MutexGuard<'_, RequestState>) {
        let Some(execution) = state.execution.take() else {
            return;
        };
        let mut answer = self.claim_answer(&mut state);
        let queue_span = take_span(&mut state.queue_span);
        drop(state);
        drop(queue_span);
        drop(execution.pool_request);
        self.deployment.return_slot(execution.slot);
        drop(execution.charges);

        let result = match execution.error {
            Some(error) => Err(error),
            None => Ok(()),
        };
        if let (Some(carrying), Some(answer), Ok(())) = (execution.carrying, &mut answer, &result) {
            carrying.commit(answer.context_mut());
        }
        let report = RunReport {
            started: execution.started,
            busy: (result.is_ok() && answer.is_some()).then_some(execution.busy),
            ran: execution.started.elapsed(),
            routes: execution.routes,
        };
        // Ending starts the next waiter, which concludes at once if it is overdue, and so on down
        // the queue. So move to a fresh stack when this one is deep.
        let depth = nesting::depth();
        if depth > MAX_LAUNCH_DEPTH {
            let request = self.clone();
            let pool_request = self.host.pool.acquire(self.priority);
            pool_request.spawn(move |_| request.end(report, answer, result, 0));
        } else {
            self.end(report, answer, result, depth + 1);
        }
    }

    /// Makes room for the next request, and then delivers the answer. There is none to deliver, and
    /// no outcome to count, if the request was stopped earlier.
    ///
    /// Making room can start and end the next request on this same stack. `depth` is how deeply
    /// such calls are nested by then; see [`nesting`].
    fn end(
        &self,
        report: RunReport,
        answer: Option<Answer>,
        result: crate::Result<()>,
        depth: usize,
    ) {
        if !self.members.is_empty() {
            let outputs = answer.filter(|_| result.is_ok()).map(Answer::into_context);
            return nested(depth, || self.end_batch(report, outputs));
        }
        nested(depth, || {
            self.host.update(|directory| {
                if answer.is_some() {
                    directory.count(self.network, Outcome::of(&result));
                }
                directory.end(self, &report);
            });
        });
        if let Some(answer) = answer {
            self.deliver(answer, result);
        }
    }
}

impl Execution {
    /// Records an error, unless there has been an earlier one.
    pub(super) fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }
}
