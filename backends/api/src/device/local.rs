//! The device for a blocking backend that works in host memory.

use std::any::Any;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tindra_ir::Value;

use super::{Datum, Device, DeviceInfo, Done, Instance, Job, Operands, Resident};
use crate::clock::Instant;
use crate::{Backend, Error, Program, Result, Run, Runner};

/// Runs a blocking backend on its host's threads.
///
/// Each run takes an idle runner, or makes one. A panic in a kernel fails that run alone. Values
/// are shared rather than copied, whichever route they take.
pub struct LocalDevice {
    name: String,
    backend: Arc<dyn Backend>,
    info: DeviceInfo,
    ledger: Arc<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// By a program's address: its replicas here, and the bytes of its weights.
    programs: Mutex<HashMap<usize, (usize, usize)>>,
    resident_bytes: AtomicUsize,
}

/// No backend code runs under these locks, so poisoning carries no information.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl LocalDevice {
    /// A device with unlimited memory.
    pub fn new(name: &str, backend: Arc<dyn Backend>) -> Self {
        let info = DeviceInfo::default().with_keeps_values(true);
        Self {
            name: name.to_owned(),
            backend,
            info,
            ledger: Arc::default(),
        }
    }

    /// Limits the bytes that networks may reserve on it.
    #[must_use]
    pub fn with_memory(self, bytes: usize) -> Self {
        Self {
            info: self.info.with_memory(bytes),
            ..self
        }
    }

    /// Replaces what it [says of itself](Device::info).
    #[must_use]
    pub fn with_info(self, info: DeviceInfo) -> Self {
        Self { info, ..self }
    }
}

impl Device for LocalDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn load(&self, program: &Arc<dyn Program>) -> Result<Box<dyn Instance>> {
        let weights = program.constant_bytes();
        lock(&self.ledger.programs)
            .entry(address(program))
            .or_insert((0, weights))
            .0 += 1;
        let stock = Mutex::new(Stock {
            program: Some(program.clone()),
            idle: Vec::new(),
        });
        Ok(Box::new(LocalInstance(Arc::new(Loaded {
            stock,
            ledger: self.ledger.clone(),
        }))))
    }

    /// Counts resident values, and each program's [weights](Program::constant_bytes) once.
    fn memory_in_use(&self) -> usize {
        let weights: usize = lock(&self.ledger.programs)
            .values()
            .map(|&(_, bytes)| bytes)
            .sum();
        weights + self.ledger.resident_bytes.load(Ordering::Relaxed)
    }

    fn upload(&self, value: Value, done: Done<Resident>) {
        done.finish(Ok(Kept::resident(value, &self.ledger)));
    }

    fn download(&self, value: &Resident, done: Done<Value>) {
        done.finish(Kept::value(value));
    }

    fn reaches(&self, peer: &dyn Device) -> bool {
        (peer as &dyn Any).is::<Self>()
    }

    fn copy_from_peer(&self, _peer: &dyn Device, value: &Resident, done: Done<Resident>) {
        done.finish(Kept::value(value).map(|value| Kept::resident(value, &self.ledger)));
    }
}

impl std::fmt::Debug for LocalDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LocalDevice")
            .field("name", &self.name)
            .field("backend", &self.backend.name())
            .finish()
    }
}

fn address(program: &Arc<dyn Program>) -> usize {
    Arc::as_ptr(program).cast::<()>().addr()
}

/// A resident value, which is in the ledger for as long as it lives.
struct Kept {
    value: Value,
    ledger: Arc<Ledger>,
}

impl Kept {
    fn resident(value: Value, ledger: &Arc<Ledger>) -> Resident {
        let kept = Self {
            value,
            ledger: ledger.clone(),
        };
        ledger
            .resident_bytes
            .fetch_add(kept.bytes(), Ordering::Relaxed);
        Resident::new(kept)
    }

    fn value(resident: &Resident) -> Result<Value> {
        resident.record::<Self>().map(|kept| kept.value.clone())
    }

    fn bytes(&self) -> usize {
        let tensors = self
            .value
            .tensor()
            .map(std::slice::from_ref)
            .or_else(|_| self.value.sequence());
        tensors
            .unwrap_or_default()
            .iter()
            .map(|tensor| tensor.bytes().len())
            .sum()
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.ledger
            .resident_bytes
            .fetch_sub(self.bytes(), Ordering::Relaxed);
    }
}

struct LocalInstance(Arc<Loaded>);

struct Loaded {
    stock: Mutex<Stock>,
    ledger: Arc<Ledger>,
}

struct Stock {
    /// `None` once evicted.
    program: Option<Arc<dyn Program>>,
    /// The last one used is the next: its memory is warmest.
    idle: Vec<Worker>,
}

/// A runner, with lists for its operands that are empty between runs.
struct Worker {
    runner: Box<dyn Runner>,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
}

impl Instance for LocalInstance {
    fn run(&self, job: Job) {
        let loaded = self.0.clone();
        job.compute(move |mut job, run| {
            let started = Instant::now();
            let result = catch_unwind(AssertUnwindSafe(|| loaded.run(job.operands(), run)));
            job.report_busy_time(started.elapsed());
            job.finish(result.unwrap_or_else(|panic| Err(describe_panic(&*panic))));
        });
    }

    fn release_idle_memory(&self) {
        let idle = std::mem::take(&mut lock(&self.0.stock).idle);
        drop(idle);
    }

    fn evict(&self) {
        self.release_idle_memory();
        let Some(program) = lock(&self.0.stock).program.take() else {
            return;
        };
        let mut programs = lock(&self.0.ledger.programs);
        match programs.get_mut(&address(&program)) {
            Some((replicas, _)) if *replicas > 1 => *replicas -= 1,
            _ => _ = programs.remove(&address(&program)),
        }
    }
}

impl Drop for LocalInstance {
    fn drop(&mut self) {
        self.evict();
    }
}

impl Loaded {
    /// A worker that panics is dropped on the way out, since its state may be broken.
    fn run(&self, operands: &mut Operands, run: &Run<'_>) -> Result<()> {
        run.parallel().checkpoint()?;
        let mut worker = self.worker()?;
        for input in &mut operands.inputs {
            worker.inputs.push(take_value(input)?);
        }
        for output in &mut operands.outputs {
            worker.outputs.push(take_value(output)?);
        }
        let result = worker.runner.run(&worker.inputs, &mut worker.outputs, run);
        worker.inputs.clear();
        for ((value, output), &stays) in worker
            .outputs
            .drain(..)
            .zip(&mut operands.outputs)
            .zip(&operands.stays)
        {
            *output = if stays {
                Datum::Device(Kept::resident(value, &self.ledger))
            } else {
                Datum::Host(value)
            };
        }
        lock(&self.stock).idle.push(worker);
        result
    }

    fn worker(&self) -> Result<Worker> {
        let mut stock = lock(&self.stock);
        if let Some(worker) = stock.idle.pop() {
            return Ok(worker);
        }
        let program = stock
            .program
            .clone()
            .ok_or_else(|| Error::Failed("the program has been evicted".into()))?;
        drop(stock);
        Ok(Worker {
            runner: program.runner(),
            inputs: Vec::new(),
            outputs: Vec::new(),
        })
    }
}

fn take_value(datum: &mut Datum) -> Result<Value> {
    match std::mem::take(datum) {
        Datum::Host(value) => Ok(value),
        Datum::Device(resident) => Kept::value(&resident),
    }
}

fn describe_panic(panic: &(dyn Any + Send)) -> Error {
    let message = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or_else(|| panic.downcast_ref::<&str>().copied());
    Error::Failed(format!(
        "a kernel panicked: {}",
        message.unwrap_or("no message")
    ))
}
