//! The steps that calls are made of: runs and copies, each handed to one component's device.

use std::sync::Arc;
use std::time::Duration;

use tindra_backend::device::{Datum, Done, Job, Operands, Requester, Work};

use super::call::{CallStep, ParallelCall};
use super::future::FutureDatum;
use super::program::ComponentProgram;
use super::queue::RunTurn;
use crate::clock::Instant;
use crate::error::wrong_outputs;
use crate::lending::lend;
use crate::metering::MeteredJob;

impl ParallelCall {
    /// Runs a program in its turn. Its results stay on the device if they can.
    pub(super) fn run(
        self: &Arc<Self>,
        component: usize,
        loaded: Arc<ComponentProgram>,
        inputs: Vec<FutureDatum>,
        turn: RunTurn,
    ) -> Vec<FutureDatum> {
        let result_count = loaded.signature.outputs().len();
        self.step(inputs, Some(turn), result_count, move |step, inputs| {
            let queue = &step.call.queue;
            let device = queue.device(component);
            let mut operands = Operands::new(inputs, result_count);
            operands.stays.fill(device.info.keeps_values());
            let budget = device.budget.clone();

            device.run_began();
            let run = ComponentRun {
                _loaded: loaded.clone(),
                step,
                launched: Instant::now(),
            };
            let (Some(budget), Some(plan)) = (budget, loaded.memory.clone()) else {
                return loaded
                    .instance
                    .run(Job::new(Arc::new(run), component, operands));
            };
            let job = MeteredJob {
                requester: Arc::new(run),
                tag: component,
                instance: loaded.instance.clone(),
                budget,
                plan,
                // A parallel device's tensors are not counted.
                keep_charge: Box::new(drop),
            };
            job.start(operands);
        })
    }

    /// Copies a value of `component` to host memory, unless it is there already.
    pub(super) fn download(self: &Arc<Self>, component: usize, future: FutureDatum) -> FutureDatum {
        self.copy(future, move |step, datum| match datum {
            Datum::Device(value) => {
                let queue = step.call.queue.clone();
                let done = step.when_copied(component, None, Datum::Host);
                queue.device(component).device.download(&value, done);
            }
            on_host => step.end(Ok(vec![on_host])),
        })
    }

    /// Copies a value from host memory to `component`, if that device keeps values.
    pub(super) fn upload(self: &Arc<Self>, component: usize, future: FutureDatum) -> FutureDatum {
        self.copy(future, move |step, datum| match datum {
            Datum::Host(value) if step.call.queue.device(component).info.keeps_values() => {
                let queue = step.call.queue.clone();
                let done = step.when_copied(component, None, Datum::Device);
                queue.device(component).device.upload(value, done);
            }
            stays => step.end(Ok(vec![stays])),
        })
    }

    /// Copies a value from one component directly to another. Returns `None` if the two do not
    /// reach each other.
    pub(super) fn send(
        self: &Arc<Self>,
        from: usize,
        to: usize,
        future: FutureDatum,
    ) -> Option<FutureDatum> {
        let positions = &self.queue.devices;
        let devices = &self.queue.host.devices;
        if !devices.are_peers(positions[from], positions[to]) {
            return None;
        }
        let start = move |step: CallStep, datum| match datum {
            Datum::Device(value) => {
                let queue = step.call.queue.clone();
                let sender = &*queue.device(from).device;
                let done = step.when_copied(from, Some(to), Datum::Device);
                queue.device(to).device.copy_from_peer(sender, &value, done);
            }
            on_host => step.end(Ok(vec![on_host])),
        };
        Some(self.copy(future, start))
    }

    /// Adds a step with one operand and one result. Copies need not wait for their turn.
    fn copy(
        self: &Arc<Self>,
        future: FutureDatum,
        start: impl FnOnce(CallStep, Datum) + Send + 'static,
    ) -> FutureDatum {
        let start = |step, mut values: Vec<Datum>| start(step, values.remove(0));
        self.step(vec![future], None, 1, start).remove(0)
    }
}

impl CallStep {
    /// A callback that ends this step with the result of a copy, made into a datum by `wrap`. A
    /// failure names `component`, or the `peer` that was to receive the value.
    fn when_copied<T: 'static>(
        self,
        component: usize,
        peer: Option<usize>,
        wrap: fn(T) -> Datum,
    ) -> Done<T> {
        Done::new(move |copy| {
            let queue = &self.call.queue;
            let device = queue.devices[component];
            let peer = peer.map(|peer| queue.devices[peer]);
            let outcome = match copy {
                Ok(copy) => Ok(vec![wrap(copy)]),
                Err(cause) => Err(queue.host.devices.copy_error(device, peer, cause)),
            };
            self.end(outcome);
        })
    }
}

/// A run that a device has been given. Its job's tag is the component.
struct ComponentRun {
    /// Keeps the program from being evicted.
    _loaded: Arc<ComponentProgram>,
    step: CallStep,
    launched: Instant,
}

impl Requester for ComponentRun {
    fn priority(&self) -> i32 {
        self.step.call.priority
    }

    fn deadline(&self) -> Option<Instant> {
        self.step.call.deadline
    }

    #[inline]
    fn is_stopped(&self) -> bool {
        self.step.call.is_stopped()
    }

    fn on_stop(&self, hook: Box<dyn FnOnce() + Send>) {
        self.step.call.on_stop(hook);
    }

    fn compute(self: Arc<Self>, component: usize, work: Work) {
        let mut pool_request = self.step.call.queue.host.pool.acquire(self.priority());
        if let Some(deadline) = self.deadline() {
            pool_request = pool_request.with_deadline(deadline);
        }
        pool_request.spawn(move |seat| {
            let parent = &self.step.call.span;
            let span = tracing::info_span!(parent: parent, "component", component).entered();
            lend(seat, &*self, &span, None, work);
        });
    }

    fn finished(
        self: Arc<Self>,
        component: usize,
        operands: Operands,
        result: tindra_backend::Result<()>,
        busy: Option<Duration>,
    ) {
        let device = self.step.call.queue.device(component);
        device.run_ended(busy.unwrap_or_else(|| self.launched.elapsed()));
        let Operands {
            inputs, outputs, ..
        } = operands;
        // Free the inputs first: ending the step may start the next run on this thread.
        drop(inputs);
        let outcome = result.and_then(|()| {
            if outputs.len() != self.step.results.len() {
                return Err(wrong_outputs());
            }
            Ok(outputs)
        });
        self.step.end(outcome.map_err(|cause| device.error(cause)));
    }
}
