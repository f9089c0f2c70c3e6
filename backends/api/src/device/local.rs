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
    usage: Arc<MemoryUsage>,
}

/// What a device holds, for [`Device::memory_in_use`].
#[derive(Default)]
struct MemoryUsage {
    /// By each program's address.
    programs: Mutex<HashMap<usize, ProgramUsage>>,
    resident_bytes: AtomicUsize,
}

/// A program that is loaded on a device. Its replicas share one copy of the weights.
struct ProgramUsage {
    replicas: usize,
    weight_bytes: usize,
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
            usage: Arc::default(),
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
        let unused = ProgramUsage {
            replicas: 0,
            weight_bytes: program.constant_bytes(),
        };
        let mut programs = lock(&self.usage.programs);
        programs.entry(address(program)).or_insert(unused).replicas += 1;
        drop(programs);

        let runners = RunnerPool {
            program: Some(program.clone()),
            idle: Vec::new(),
        };
        let instance = SharedInstance {
            runners: Mutex::new(runners),
            usage: self.usage.clone(),
        };
        Ok(Box::new(LocalInstance(Arc::new(instance))))
    }

    /// Counts resident values, and each program's [weights](Program::constant_bytes) once.
    fn memory_in_use(&self) -> usize {
        let weights: usize = lock(&self.usage.programs)
            .values()
            .map(|program| program.weight_bytes)
            .sum();
        weights + self.usage.resident_bytes.load(Ordering::Relaxed)
    }

    fn upload(&self, value: Value, done: Done<Resident>) {
        done.finish(Ok(ResidentValue::resident(value, &self.usage)));
    }

    fn download(&self, value: &Resident, done: Done<Value>) {
        done.finish(ResidentValue::value(value));
    }

    fn reaches(&self, peer: &dyn Device) -> bool {
        (peer as &dyn Any).is::<Self>()
    }

    fn copy_from_peer(&self, _peer: &dyn Device, value: &Resident, done: Done<Resident>) {
        done.finish(
            ResidentValue::value(value).map(|value| ResidentValue::resident(value, &self.usage)),
        );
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

/// Identifies a program for as long as it is loaded.
fn address(program: &Arc<dyn Program>) -> usize {
    Arc::as_ptr(program).cast::<()>().addr()
}

/// A resident value, which counts as memory in use for as long as it lives.
struct ResidentValue {
    value: Value,
    usage: Arc<MemoryUsage>,
}

impl ResidentValue {
    fn resident(value: Value, usage: &Arc<MemoryUsage>) -> Resident {
        let kept = Self {
            value,
            usage: usage.clone(),
        };
        usage
            .resident_bytes
            .fetch_add(kept.bytes(), Ordering::Relaxed);
        Resident::new(kept)
    }

    fn value(resident: &Resident) -> Result<Value> {
        resident.record::<Self>().map(|kept| kept.value.clone())
    }

    /// The size of the tensor, or of all those in the sequence.
    fn bytes(&self) -> usize {
        self.value.parts().map(|tensor| tensor.bytes().len()).sum()
    }
}

impl Drop for ResidentValue {
    fn drop(&mut self) {
        self.usage
            .resident_bytes
            .fetch_sub(self.bytes(), Ordering::Relaxed);
    }
}

struct LocalInstance(Arc<SharedInstance>);

/// The part of an instance that its runs in flight share.
struct SharedInstance {
    runners: Mutex<RunnerPool>,
    usage: Arc<MemoryUsage>,
}

/// The runners that no run is using, and the program that makes more.
struct RunnerPool {
    /// `None` once evicted.
    program: Option<Arc<dyn Program>>,
    /// The last one used is the next: its memory is warmest.
    idle: Vec<PooledRunner>,
}

/// A runner, with lists for its operands that are empty between runs.
struct PooledRunner {
    runner: Box<dyn Runner>,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
}

impl Instance for LocalInstance {
    fn run(&self, job: Job) {
        let instance = self.0.clone();
        job.compute(move |mut job, run| {
            let started = Instant::now();
            let result = catch_unwind(AssertUnwindSafe(|| instance.run(job.operands(), run)));
            job.report_busy_time(started.elapsed());
            job.finish(result.unwrap_or_else(|panic| Err(describe_panic(&*panic))));
        });
    }

    fn release_idle_memory(&self) {
        // Runners are backend code, so they are dropped after the lock is released.
        let idle = std::mem::take(&mut lock(&self.0.runners).idle);
        drop(idle);
    }

    fn evict(&self) {
        self.release_idle_memory();
        let Some(program) = lock(&self.0.runners).program.take() else {
            return;
        };
        let mut programs = lock(&self.0.usage.programs);
        let key = address(&program);
        if let Some(usage) = programs.get_mut(&key)
            && usage.replicas > 1
        {
            usage.replicas -= 1;
        } else {
            programs.remove(&key);
        }
    }
}

impl Drop for LocalInstance {
    fn drop(&mut self) {
        self.evict();
    }
}

impl SharedInstance {
    /// Runs the program once. A runner that panics is dropped on the way out, since its state may
    /// be broken.
    fn run(&self, operands: &mut Operands, run: &Run<'_>) -> Result<()> {
        run.parallel().checkpoint()?;
        let mut pooled = self.take_runner()?;
        for input in &mut operands.inputs {
            pooled.inputs.push(take_value(input)?);
        }
        // The outputs hold earlier results, whose memory the runner may reuse.
        for output in &mut operands.outputs {
            pooled.outputs.push(take_value(output)?);
        }
        let result = pooled.runner.run(&pooled.inputs, &mut pooled.outputs, run);
        pooled.inputs.clear();
        let destinations = operands.outputs.iter_mut().zip(&operands.stays);
        for (value, (output, &stays)) in pooled.outputs.drain(..).zip(destinations) {
            *output = if stays {
                Datum::Device(ResidentValue::resident(value, &self.usage))
            } else {
                Datum::Host(value)
            };
        }
        lock(&self.runners).idle.push(pooled);
        result
    }

    /// Takes an idle runner, or makes one.
    fn take_runner(&self) -> Result<PooledRunner> {
        let mut runners = lock(&self.runners);
        if let Some(pooled) = runners.idle.pop() {
            return Ok(pooled);
        }
        let program = runners
            .program
            .clone()
            .ok_or_else(|| Error::Failed("the program has been evicted".into()))?;
        drop(runners);
        Ok(PooledRunner {
            runner: program.runner(),
            inputs: Vec::new(),
            outputs: Vec::new(),
        })
    }
}

/// Takes the value out of an operand, wherever it is.
fn take_value(datum: &mut Datum) -> Result<Value> {
    match std::mem::take(datum) {
        Datum::Host(value) => Ok(value),
        Datum::Device(resident) => ResidentValue::value(&resident),
    }
}

/// The error for a kernel's panic, with its message if the payload is a string.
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
