//! The steps that calls are made of: runs and copies, each handed to one component's device.

use std::sync::Arc;
use std::time::Duration;

use tindra_backend::device::{Datum, Done, Job, Operands, Requester, Work};

use super::call::{Call, Step};
use super::part::Part;
use super::program::Loaded;
use super::queue::Turn;
use crate::clock::Instant;
use crate::error::wrong_outputs;
use crate::lending::lend;
use crate::sync::lock;

impl Call {
    /// Runs a program in its turn. Its results stay on the device if they can.
    pub(super) fn run(
        self: &Arc<Self>,
        component: usize,
        loaded: Arc<Loaded>,
        inputs: Vec<Part>,
        turn: Turn,
    ) -> Vec<Part> {
        self.step(
            inputs,
            Some(turn),
            loaded.signature.outputs().len(),
            move |step, inputs| {
                let (host, device) = (&step.call.queue.host, step.call.queue.devices[component]);
                let mut operands = Operands::new(inputs, step.results.len());
                operands
                    .stays
                    .fill(host.devices.all[device].info.keeps_values());
                let free = host.devices.all[device].free(lock(&host.devices.reserved)[device]);
                host.devices.all[device].run_began();
                let running = Running {
                    _loaded: loaded.clone(),
                    step,
                    launched: Instant::now(),
                };
                let job = Job::new(Arc::new(running), component, operands);
                loaded
                    .instance
                    .run(job.with_memory_limit(free.unwrap_or(usize::MAX)));
            },
        )
    }

    /// A part of `component`, in host memory.
    pub(super) fn download(self: &Arc<Self>, component: usize, part: Part) -> Part {
        self.copy(part, move |step, datum| match datum {
            Datum::Device(value) => {
                let queue = step.call.queue.clone();
                queue
                    .device(component)
                    .device
                    .download(&value, step.when_copied(component, None, Datum::Host));
            }
            on_host => step.end(Ok(vec![on_host])),
        })
    }

    /// A part that is in host memory, on `component` if that keeps values.
    pub(super) fn upload(self: &Arc<Self>, component: usize, part: Part) -> Part {
        self.copy(part, move |step, datum| match datum {
            Datum::Host(value) if step.call.queue.device(component).info.keeps_values() => {
                let queue = step.call.queue.clone();
                queue
                    .device(component)
                    .device
                    .upload(value, step.when_copied(component, None, Datum::Device));
            }
            stays => step.end(Ok(vec![stays])),
        })
    }

    /// A part of one component, on another. It is `None` if the two do not reach each other.
    pub(super) fn send(self: &Arc<Self>, from: usize, to: usize, part: Part) -> Option<Part> {
        let start = move |step: Step, datum| match datum {
            Datum::Device(value) => {
                let (queue, done) = (
                    step.call.queue.clone(),
                    step.when_copied(from, Some(to), Datum::Device),
                );
                queue
                    .device(to)
                    .device
                    .copy_from_peer(&*queue.device(from).device, &value, done);
            }
            on_host => step.end(Ok(vec![on_host])),
        };
        let devices = &self.queue.devices;
        self.queue
            .host
            .devices
            .are_peers(devices[from], devices[to])
            .then(|| self.copy(part, start))
    }

    fn copy(
        self: &Arc<Self>,
        part: Part,
        start: impl FnOnce(Step, Datum) + Send + 'static,
    ) -> Part {
        self.step(vec![part], None, 1, |step, mut values| {
            start(step, values.remove(0))
        })
        .remove(0)
    }
}

impl Step {
    fn when_copied<T: 'static>(
        self,
        component: usize,
        peer: Option<usize>,
        wrap: fn(T) -> Datum,
    ) -> Done<T> {
        Done::new(move |copy| {
            let queue = &self.call.queue;
            let (device, peer) = (
                queue.devices[component],
                peer.map(|peer| queue.devices[peer]),
            );
            self.end(
                copy.map(|copy| vec![wrap(copy)])
                    .map_err(|cause| queue.host.devices.copy_error(device, peer, cause)),
            );
        })
    }
}

/// A run that a device has been given. Its job's tag is the component.
struct Running {
    /// Keeps the program from being evicted.
    _loaded: Arc<Loaded>,
    step: Step,
    launched: Instant,
}

impl Requester for Running {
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
        let threads = self.step.call.queue.host.pool.acquire(self.priority());
        self.deadline()
            .into_iter()
            .fold(threads, tindra_pool::Request::with_deadline)
            .spawn(move |seat| {
                let span =
                    tracing::info_span!(parent: &self.step.call.span, "component", component)
                        .entered();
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
        drop(inputs);
        let is_whole = outputs.len() == self.step.results.len();
        let outputs = result.and_then(|()| is_whole.then_some(outputs).ok_or_else(wrong_outputs));
        self.step.end(outputs.map_err(|cause| device.error(cause)));
    }
}
