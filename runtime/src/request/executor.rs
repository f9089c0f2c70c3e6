//! Runs a request's stages, each once all its inputs have arrived.
//!
//! Every event (a start, a stage's end, a copy's end) updates the slot under the request's lock and
//! lists what can now be launched; the launching happens after the lock is released. Whoever brings
//! the count of launches in flight to zero concludes the request. After an error or a stop, nothing
//! more is launched.

use std::sync::Arc;
use std::time::Duration;

use tindra_backend::device::{Datum, Done, Job, Operands};

use super::flow::{Flow, Launch, Launches, Origin};
use super::{Answer, Request, State, take_span};
use crate::clock::Instant;
use crate::deployment::Slot;
use crate::devices::HostDevice;
use crate::directory::Ended;
use crate::error::wrong_outputs;
use crate::nesting::{self, DEEPEST_NESTING, nested};
use crate::statistics::RouteCounts;
use crate::sync::{MutexGuard, has_passed, lock};
use crate::{Error, Outcome};

pub(super) struct Execution {
    pub(super) slot: Slot,
    threads: Arc<tindra_pool::Request>,
    started: Instant,
    in_flight: usize,
    error: Option<Error>,
    pub(super) routes: RouteCounts,
}

impl State {
    fn execution(&self) -> &Execution {
        self.execution
            .as_ref()
            .expect("an execution lasts while anything is in flight")
    }

    pub(super) fn threads(&self) -> Arc<tindra_pool::Request> {
        self.execution().threads.clone()
    }

    pub(super) fn device<'a>(&self, request: &'a Request, stage: usize) -> &'a HostDevice {
        &request.host.devices.all[request
            .deployment
            .site(&self.execution().slot, stage)
            .device]
    }
}

impl Request {
    /// Starts a request that has been given its place among the active ones.
    pub(crate) fn start(self: &Arc<Self>, started: Instant) {
        let threads = self.host.pool.acquire(self.priority);
        let threads = Arc::new(
            self.deadline
                .into_iter()
                .fold(threads, tindra_pool::Request::with_deadline),
        );
        let slot = self.deployment.take_slot(&self.host.devices);
        let mut state = lock(&self.state);
        state.execution = Some(Execution {
            slot,
            threads,
            started,
            in_flight: 1,
            error: None,
            routes: [0; 3],
        });
        self.advance(state, |flow| flow.begin());
    }

    pub(super) fn stage_ended(
        self: &Arc<Self>,
        stage: usize,
        mut operands: Operands,
        result: tindra_backend::Result<()>,
        busy: Option<Duration>,
    ) {
        operands.inputs.clear();
        operands.inputs.resize(
            self.deployment.stages[stage].sources.len(),
            Datum::default(),
        );
        let mut state = lock(&self.state);
        state.callers_stage.take_if(|given| *given == stage);
        let device = state.device(self, stage);
        if let Some(execution) = &mut state.execution {
            let berth = &mut execution.slot[stage];
            device.run_ended(
                busy.or_else(|| Some(berth.launched?.elapsed()))
                    .unwrap_or_default(),
            );
            let outputs = self.deployment.stages[stage].outputs.len();
            let is_whole = operands.outputs.len() == outputs && operands.stays.len() == outputs;
            berth.operands = if is_whole {
                operands
            } else {
                Operands::new(operands.inputs, outputs)
            };
            let result = result.and_then(|()| is_whole.then_some(()).ok_or_else(wrong_outputs));
            execution.fail_if(result.map_err(|cause| device.error(cause)));
        }
        self.advance(state, |flow| flow.pass_on(stage));
    }

    fn copy_ended(
        self: &Arc<Self>,
        origin: Origin,
        from: usize,
        to: Option<usize>,
        copy: tindra_backend::Result<Datum>,
    ) {
        let copy = copy.map_err(|cause| self.host.devices.copy_error(from, to, cause));
        let mut state = lock(&self.state);
        let copy = state
            .execution
            .as_mut()
            .and_then(|execution| execution.fail_if(copy));
        self.advance(state, |flow| {
            copy.iter().for_each(|copy| flow.hand_out(origin, copy, to))
        });
    }

    /// Ends one thing in flight. Unless the request has failed or stopped, `step` says what follows
    /// from that.
    fn advance(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State>,
        step: impl FnOnce(&mut Flow<'_>),
    ) {
        let State {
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
        if let Some(context) = context.as_mut().filter(|_| execution.error.is_none()) {
            step(&mut Flow {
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
        let depth = nesting::depth();
        let elsewhere = (depth >= DEEPEST_NESTING).then(|| state.threads());
        drop(state);
        for launch in launches {
            if let Some(threads) = &elsewhere {
                let request = self.clone();
                threads.spawn(move |_| request.launch(launch, 0));
            } else {
                self.launch(launch, depth + 1);
            }
        }
    }

    fn launch(self: &Arc<Self>, launch: Launch, depth: usize) {
        let devices = &self.host.devices.all;
        nested(depth, || match launch {
            Launch::Stage {
                stage: index,
                site,
                operands,
            } => {
                let stage = &self.deployment.stages[index];
                let limit = stage.slot_bytes.unwrap_or(usize::MAX);
                stage.sites[site]
                    .next_replica()
                    .run(Job::new(self.clone(), index, operands).with_memory_limit(limit));
            }
            Launch::Copy {
                origin,
                value,
                from,
                to,
            } => {
                let (request, source) = (self.clone(), &*devices[from].device);
                let ended = move |copy| request.copy_ended(origin, from, to, copy);
                match to {
                    Some(to) => {
                        let done = Done::new(move |copy| ended(copy.map(Datum::Device)));
                        devices[to].device.copy_from_peer(source, &value, done);
                    }
                    None => {
                        source.download(&value, Done::new(move |copy| ended(copy.map(Datum::Host))))
                    }
                }
            }
        });
    }

    /// Lets go of everything and then answers, so that a completion finds room to submit again.
    fn conclude(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let Some(Execution {
            mut slot,
            threads,
            started,
            error,
            routes,
            ..
        }) = state.execution.take()
        else {
            return;
        };
        let answer = self.claim_answer(&mut state);
        let queued = take_span(&mut state.queue_span);
        drop(state);
        drop((queued, threads));
        for (berth, stage) in slot.iter_mut().zip(&self.deployment.stages) {
            berth.operands.inputs.fill(Datum::default());
            // Values between stages are kept for their memory. Results belong to the caller alone.
            for (output, outlet) in berth.operands.outputs.iter_mut().zip(&stage.outputs) {
                if !outlet.results.is_empty() || matches!(output, Datum::Device(_)) {
                    *output = Datum::default();
                }
            }
        }
        self.deployment.return_slot(slot);

        let result = error.map_or(Ok(()), Err);
        let ended = Ended {
            waited: started - self.submitted,
            ran: started.elapsed(),
            routes,
        };
        // Ending starts the next waiter, which concludes at once if it is overdue, and so on down
        // the queue.
        let depth = nesting::depth();
        if depth > DEEPEST_NESTING {
            let request = self.clone();
            return self
                .host
                .pool
                .acquire(self.priority)
                .spawn(move |_| request.end(&ended, answer, result, 0));
        }
        self.end(&ended, answer, result, depth + 1);
    }

    fn end(&self, ended: &Ended, answer: Option<Answer>, result: crate::Result<()>, depth: usize) {
        nested(depth, || {
            self.host.update(|directory| {
                if answer.is_some() {
                    directory.count(self.network, Outcome::of(&result));
                }
                directory.end(self, ended);
            });
        });
        if let Some(answer) = answer {
            self.deliver(answer, result);
        }
    }
}

impl Execution {
    /// Keeps the first error.
    fn fail_if<T>(&mut self, result: crate::Result<T>) -> Option<T> {
        result
            .map_err(|error| _ = self.error.get_or_insert(error))
            .ok()
    }
}
