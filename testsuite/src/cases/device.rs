//! The device's own promises, checked without a host.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tindra_backend::device::{Datum, Device, Done, Instance, Job, Operands, Requester, Work};
use tindra_backend::{CompileOptions, Error, Parallel, Run};
use tindra_ir::{Graph, Op, Tensor, Value};

use crate::cases::{Checked, Subject};
use crate::compare::compare;
use crate::fixtures::{SQUARES, Sketch, X, powers, square};
use crate::random::Random;
use crate::rig::{eventually, shortly};

cases! { "device":
    a_claim_to_stop_is_kept,
    eviction_frees_all_memory,
    inputs_and_weights_are_let_go,
    stale_outputs_do_not_show,
    threads_change_no_bit,
    values_stay_resident,
    peers_copy_values,
}

type Ended = (Operands, tindra_backend::Result<()>);

/// Stands in for the host as the owner of one job. It runs pieces last to first, spread over every
/// lane, to expose results that depend on their order.
struct TestRequester {
    threads: usize,
    /// How many more times `is_stopped` answers no.
    polls_left: AtomicUsize,
    ended: mpsc::Sender<Ended>,
}

impl Requester for TestRequester {
    fn is_stopped(&self) -> bool {
        self.polls_left
            .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
            .is_err()
    }

    fn on_stop(&self, hook: Box<dyn FnOnce() + Send>) {
        // A device that registers a hook may never poll, so a job that is meant to stop does so
        // now. A count that started at `NEVER` is still far above half of it.
        let stop_now = |left: usize| (left < NEVER / 2).then_some(0);
        if self
            .polls_left
            .fetch_update(SeqCst, SeqCst, stop_now)
            .is_ok()
        {
            hook();
        }
    }

    fn compute(self: Arc<Self>, _: usize, work: Work) {
        work(&Run::new(&*self));
    }

    fn finished(
        self: Arc<Self>,
        _: usize,
        operands: Operands,
        result: tindra_backend::Result<()>,
        _: Option<Duration>,
    ) {
        _ = self.ended.send((operands, result));
    }
}

impl Parallel for TestRequester {
    fn threads(&self) -> usize {
        self.threads
    }

    fn for_each(
        &self,
        pieces: usize,
        work: &(dyn Fn(usize, usize) + Sync),
    ) -> tindra_backend::Result<()> {
        for piece in (0..pieces).rev() {
            work(piece, piece % self.threads);
        }
        self.checkpoint()
    }

    fn checkpoint(&self) -> tindra_backend::Result<()> {
        if self.is_stopped() {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }
}

/// So many polls that the job is never stopped.
const NEVER: usize = usize::MAX;

fn run_with(
    instance: &dyn Instance,
    operands: Operands,
    threads: usize,
    polls_until_stop: usize,
) -> Checked<Ended> {
    let (ended, has_ended) = mpsc::channel();
    let requester = TestRequester {
        threads,
        polls_left: polls_until_stop.into(),
        ended,
    };
    instance.run(Job::new(Arc::new(requester), 0, operands));
    Ok(has_ended.recv()?)
}

/// Runs a program with one output, and returns that.
fn run(instance: &dyn Instance, operands: Operands) -> Checked<Datum> {
    let (mut operands, result) = run_with(instance, operands, 1, NEVER)?;
    result?;
    Ok(operands.outputs.pop().ok_or("there is no output")?)
}

fn on_host(x: impl Into<Value>) -> Operands {
    Operands::new(vec![Datum::Host(x.into())], 1)
}

fn vector(elements: &[f32]) -> Value {
    Tensor::vector(elements.to_vec()).into()
}

fn expect(actual: &Datum, expected: &[f32]) -> Checked {
    let Datum::Host(actual) = actual else {
        return Err("the output is not in host memory".into());
    };
    compare(actual, &vector(expected), None)
}

/// Starts a copy, and waits for its result.
fn copy<T: Send + 'static>(start: impl FnOnce(Done<T>)) -> Checked<T> {
    let (done, copied) = mpsc::channel();
    start(Done::new(move |copy| _ = done.send(copy)));
    Ok(copied.recv()??)
}

impl Subject {
    fn started(&self, name: &str) -> Checked<Arc<dyn Device>> {
        let device = (self.make_device)(name);
        device.start()?;
        Ok(device)
    }
}

fn load(device: &dyn Device, graph: Graph) -> Checked<Box<dyn Instance>> {
    let backend = device.backend();
    for node in graph.nodes() {
        if !matches!(graph.op(node), Op::Constant(_)) {
            backend.supports(&graph, node)?;
        }
    }
    let options = CompileOptions::default().with_optimize(false);
    let program = backend.compile(graph, &options)?;
    Ok(device.load(&program)?)
}

fn a_claim_to_stop_is_kept(subject: &Subject) -> Checked {
    let device = subject.started("device")?;
    let instance = load(&*device, powers(3, &[1.0; 500])?)?;
    let (_, result) = run_with(&*instance, on_host(vector(&X)), 1, 3)?;
    if device.info().can_stop() && result != Err(Error::Stopped) {
        return Err(format!(
            "the device claims that it can stop, but a run that was stopped gave {result:?}"
        )
        .into());
    }
    expect(&run(&*instance, on_host(vector(&X)))?, &X)
}

fn eviction_frees_all_memory(subject: &Subject) -> Checked {
    let device = subject.started("device")?;
    let baseline = device.memory_in_use();
    for evicts in [true, false] {
        let instance = load(&*device, square()?)?;
        for _ in 0..20 {
            expect(&run(&*instance, on_host(vector(&X)))?, &SQUARES)?;
        }
        instance.release_idle_memory();
        expect(&run(&*instance, on_host(vector(&X)))?, &SQUARES)?;
        // Evicting and dropping must each free the memory without the other.
        if evicts {
            instance.evict();
        } else {
            drop(instance);
        }
        eventually("the device's memory is back to what it was", || {
            device.memory_in_use() == baseline
        });
    }
    Ok(())
}

fn inputs_and_weights_are_let_go(subject: &Subject) -> Checked {
    let device = subject.started("device")?;
    let weights = Arc::<[f32]>::from(X);
    let input = Arc::<[f32]>::from(X);
    let (mut sketch, x) = Sketch::with_input([3])?;
    let constant = sketch.constant(Tensor::from_shared(&[3], weights.clone())?)?;
    let y = sketch.add("sum", x, constant)?;
    let instance = load(&*device, sketch.finish(y)?)?;
    let operands = on_host(Tensor::from_shared(&[3], input.clone())?);
    expect(&run(&*instance, operands)?, &[2.0, 4.0, 6.0])?;
    shortly("the caller's input is let go after the run", || {
        Arc::strong_count(&input) == 1
    });
    instance.evict();
    shortly("the weights are let go after eviction", || {
        Arc::strong_count(&weights) == 1
    });
    Ok(())
}

fn stale_outputs_do_not_show(subject: &Subject) -> Checked {
    let device = subject.started("device")?;
    let instance = load(&*device, square()?)?;
    for stale in [
        vector(&[f32::NAN; 3]),
        vector(&[7.0; 50]),
        Tensor::scalar(1u8).into(),
    ] {
        for is_shared in [false, true] {
            let mut operands = on_host(vector(&X));
            let tensor = stale.tensor()?;
            let offered = Value::from(Tensor::from_bytes(
                tensor.dtype(),
                tensor.shape(),
                tensor.bytes(),
            )?);
            let other_owner = is_shared.then(|| offered.clone());
            operands.outputs[0] = Datum::Host(offered);
            expect(&run(&*instance, operands)?, &SQUARES)?;
            assert!(
                other_owner.is_none_or(|kept| kept == stale),
                "an output that is still shared was overwritten"
            );
        }
    }
    Ok(())
}

fn threads_change_no_bit(subject: &Subject) -> Checked {
    let device = subject.started("device")?;
    let mut random = Random::new(7);
    let (mut sketch, x) = Sketch::with_input([70, 96])?;
    let weights = sketch.constant(random.floats(&[96, 130], -1.0, 1.0)?)?;
    let y = sketch.matmul("product", x, weights)?;
    let instance = load(&*device, sketch.finish(y)?)?;
    let x = random.floats(&[70, 96], -1.0, 1.0)?;
    let mut results = Vec::new();
    for threads in [1, 2, 5] {
        let (mut operands, result) = run_with(&*instance, on_host(x.clone()), threads, NEVER)?;
        let (Ok(()), Some(Datum::Host(y))) = (&result, operands.outputs.pop()) else {
            return Err(format!("{result:?}").into());
        };
        results.push(y);
    }
    assert!(
        results.iter().all(|y| *y == results[0]),
        "the result depends on the number of threads"
    );
    Ok(())
}

/// A device that keeps no values must say so when asked to.
fn values_stay_resident(subject: &Subject) -> Checked {
    let device = subject.started("device")?;
    let uploaded = copy(|done| device.upload(vector(&X), done));
    if !device.info().keeps_values() {
        return if uploaded.is_err() {
            Ok(())
        } else {
            Err("it keeps values, but does not say so".into())
        };
    }
    let instance = load(&*device, square()?)?;
    let mut value = Datum::Device(uploaded?);
    for _ in 0..2 {
        let mut operands = Operands::new(vec![value], 1);
        operands.stays[0] = true;
        value = run(&*instance, operands)?;
    }
    let Datum::Device(value) = value else {
        return Err("the output did not stay on the device".into());
    };
    expect(
        &Datum::Host(copy(|done| device.download(&value, done))?),
        &[1.0, 16.0, 81.0],
    )?;
    let holding = device.memory_in_use();
    drop(value);
    eventually("dropping the value frees its memory", || {
        device.memory_in_use() < holding
    });
    Ok(())
}

fn peers_copy_values(subject: &Subject) -> Checked {
    let from = subject.started("from")?;
    let to = subject.started("to")?;
    if !to.reaches(&*from) {
        return Ok(());
    }
    let original = copy(|done| from.upload(vector(&X), done))?;
    let copied = copy(|done| to.copy_from_peer(&*from, &original, done))?;
    drop(original);
    expect(&Datum::Host(copy(|done| to.download(&copied, done))?), &X)
}
