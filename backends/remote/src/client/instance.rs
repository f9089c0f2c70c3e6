//! A program on a worker, and its runs.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tindra_backend::device::{Datum, Instance, Job};
use tindra_backend::{Error, Program, Result};

use super::backend::RemoteProgram;
use super::connection::{ReceivedReply, RemoteHandle};
use super::link::{Link, off_the_link};
use crate::stop::StopSignal;
use crate::sync::{Mutex, lock};
use crate::wire::proto::{self, reply, request};
use crate::wire::{Packer, Urgency};

/// A program on one device, shared by its replicas there.
pub struct DeviceProgram {
    program: Arc<RemoteProgram>,
    link: Arc<Link>,
    /// The outcome of the last load, whose connection may be lost by now.
    handle: Mutex<Result<Arc<RemoteHandle>>>,
    /// Held during a load, so that two threads do not both send the program.
    loading: Mutex<()>,
    is_retrying: AtomicBool,
}

impl DeviceProgram {
    fn handle(&self) -> Result<Arc<RemoteHandle>> {
        let handle = lock(&self.handle).clone()?;
        handle.connection.check()?;
        Ok(handle)
    }

    pub fn ensure_loaded(&self) -> Result<()> {
        let _turn = lock(&self.loading);
        if self.handle().is_ok() {
            return Ok(());
        }
        let loaded = self.program.load(&self.link.connection()).map(Arc::new);
        // This caller gets the error as it is. Later runs get it with an explanation.
        let again = |error| match error {
            Error::Lost(_) => error,
            _ => Error::Failed(format!(
                "cannot load the program again on worker {}: {error}",
                self.link.address()
            )),
        };
        *lock(&self.handle) = loaded.clone().map_err(again);
        loaded.map(drop)
    }

    /// Tries to load again in the background: a worker that is back may have lacked the memory only
    /// for a moment.
    fn retry_loading(self: &Arc<Self>) {
        if !self.link.is_lost() && !self.is_retrying.swap(true, SeqCst) {
            let placed = self.clone();
            self.link.in_background(move || {
                _ = placed.ensure_loaded();
                placed.is_retrying.store(false, SeqCst);
            });
        }
    }
}

/// `None` once evicted.
pub struct RemoteInstance(Mutex<Option<Arc<DeviceProgram>>>);

impl RemoteInstance {
    pub fn load(link: &Arc<Link>, program: &Arc<dyn Program>) -> Result<Self> {
        let foreign = |_| Error::Failed("the program was not compiled for a worker".into());
        let program: Arc<RemoteProgram> = (program.clone() as Arc<dyn Any + Send + Sync>)
            .downcast()
            .map_err(foreign)?;
        let placed = link.place(Arc::as_ptr(&program).addr(), || DeviceProgram {
            program,
            link: link.clone(),
            handle: Mutex::new(Err(not_loaded())),
            loading: Mutex::new(()),
            is_retrying: AtomicBool::new(false),
        });
        placed.ensure_loaded()?;
        Ok(Self(Mutex::new(Some(placed))))
    }

    fn placed(&self) -> Result<Arc<DeviceProgram>> {
        lock(&self.0).clone().ok_or_else(not_loaded)
    }

    /// The program's handle on the worker. If it has none, a new load is started for later runs.
    fn handle_or_retry(&self) -> Result<Arc<RemoteHandle>> {
        let placed = self.placed()?;
        placed.handle().inspect_err(|_| placed.retry_loading())
    }
}

fn not_loaded() -> Error {
    Error::Failed("the program is not loaded".into())
}

impl Instance for RemoteInstance {
    fn run(&self, mut job: Job) {
        let program = match self.handle_or_retry() {
            Ok(program) => program,
            Err(error) => return job.finish(Err(error)),
        };
        let (request, packer) = match pack(&program, &mut job) {
            Ok(packed) => packed,
            Err(error) => return job.finish(Err(error)),
        };
        let connection = program.connection.clone();
        let id = connection.next_id();

        // The job's hook must be set before the job is given away, but there is a call to cancel
        // only after that. The signal remembers a stop that comes in between.
        let stop = Arc::new(StopSignal::default());
        let job_stop = stop.clone();
        job.on_stop(move || job_stop.set());
        if job.is_stopped() {
            return job.finish(Err(Error::Stopped));
        }
        let urgency = Urgency::Priority(job.priority());
        let then = move |answer| conclude(job, answer);
        connection.call(id, urgency, request, packer, then);
        stop.on_set(Box::new(move || connection.cancel(id)));
    }

    fn release_idle_memory(&self) {
        if let Ok(program) = self.placed().and_then(|placed| placed.handle()) {
            program.connection.tell(request::Kind::Trim(program.number));
        }
    }

    fn evict(&self) {
        // Dropping the program releases it on the worker, which is done outside the lock.
        let placed = lock(&self.0).take();
        drop(placed);
    }
}

fn pack(program: &RemoteHandle, job: &mut Job) -> Result<(request::Kind, Packer)> {
    let mut packer = Packer::default();
    let input = |input: &Datum| match input {
        Datum::Host(value) => Ok(packer.value(value)?),
        Datum::Device(value) => {
            let kept: &RemoteHandle = value.record()?;
            kept.connection.check()?;
            if !Arc::ptr_eq(&kept.connection, &program.connection) {
                return Err(Error::Failed("the value is on another device".into()));
            }
            Ok(proto::Value::kept(kept.number, 0))
        }
    };
    // Rounded up, so that the worker never gives up before the deadline.
    let time_left = |deadline: Instant| {
        let left = deadline.saturating_duration_since(Instant::now());
        left.as_micros() + 1
    };
    let run = proto::Run {
        program: program.number,
        inputs: job
            .operands()
            .inputs
            .iter()
            .map(input)
            .collect::<Result<_>>()?,
        keep: job.operands().stays.clone(),
        priority: job.priority(),
        timeout_micros: job
            .deadline()
            .and_then(|deadline| time_left(deadline).try_into().ok()),
        memory_limit: (job.memory_limit() < usize::MAX).then_some(job.memory_limit() as u64),
    };
    Ok((request::Kind::Run(run), packer))
}

/// Finishes a job with the worker's answer. A success is finished on the host's threads, so that a
/// caller who is blocked on it is woken only once. A failure does not wait for those threads.
fn conclude(mut job: Job, answer: Result<ReceivedReply>) {
    job.operands().inputs.fill(Datum::default());
    match answer.and_then(|answer| unpack(answer, &mut job)) {
        Ok(()) => job.compute(|job, _| off_the_link(move || job.finish(Ok(())))),
        Err(error) => off_the_link(move || job.finish(Err(error))),
    }
}

fn unpack(ReceivedReply { kind, mut contents }: ReceivedReply, job: &mut Job) -> Result<()> {
    let outputs = &mut job.operands().outputs;
    let ran = match kind {
        // A graph without outputs was given one when it was exported.
        reply::Kind::Ran(ran) if ran.outputs.len() == outputs.len().max(1) => ran,
        _ => return Err(contents.connection.unexpected()),
    };
    for (output, value) in outputs.iter_mut().zip(&ran.outputs) {
        *output = contents.datum(value)?;
    }
    job.report_busy_time(Duration::from_nanos(ran.busy_nanos));
    Ok(())
}
