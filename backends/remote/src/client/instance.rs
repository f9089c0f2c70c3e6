//! A program on a worker, and its runs.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tindra_backend::device::{Datum, Instance, Job};
use tindra_backend::{Error, Program, Result};

use super::backend::RemoteProgram;
use super::connection::{Answer, Handle};
use super::link::{Link, off_the_link};
use crate::stop::Stop;
use crate::sync::{Mutex, lock};
use crate::wire::proto::{self, reply, request};
use crate::wire::{Packer, Rank};

/// A program on one device, shared by its replicas there.
pub struct Placed {
    program: Arc<RemoteProgram>,
    link: Arc<Link>,
    /// The outcome of the last load, whose connection may be lost by now.
    handle: Mutex<Result<Arc<Handle>>>,
    loading: Mutex<()>,
    is_retrying: AtomicBool,
}

impl Placed {
    fn handle(&self) -> Result<Arc<Handle>> {
        let handle = lock(&self.handle).clone()?;
        handle.connection.check().map(|()| handle)
    }

    pub fn ensure_loaded(&self) -> Result<()> {
        let _turn = lock(&self.loading);
        if self.handle().is_ok() {
            return Ok(());
        }
        let loaded = self.program.load(&self.link.connection()).map(Arc::new);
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

    /// A worker that is back may have lacked the memory for a moment.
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
pub struct RemoteInstance(Mutex<Option<Arc<Placed>>>);

impl RemoteInstance {
    pub fn load(link: &Arc<Link>, program: &Arc<dyn Program>) -> Result<Self> {
        let foreign = |_| Error::Failed("the program was not compiled for a worker".into());
        let program: Arc<RemoteProgram> = (program.clone() as Arc<dyn Any + Send + Sync>)
            .downcast()
            .map_err(foreign)?;
        let placed = link.place(Arc::as_ptr(&program).addr(), || Placed {
            program,
            link: link.clone(),
            handle: Mutex::new(Err(not_loaded())),
            loading: Mutex::new(()),
            is_retrying: AtomicBool::new(false),
        });
        placed.ensure_loaded()?;
        Ok(Self(Mutex::new(Some(placed))))
    }

    fn placed(&self) -> Result<Arc<Placed>> {
        lock(&self.0).clone().ok_or_else(not_loaded)
    }
}

fn not_loaded() -> Error {
    Error::Failed("the program is not loaded".into())
}

impl Instance for RemoteInstance {
    fn run(&self, mut job: Job) {
        let program = self
            .placed()
            .and_then(|placed| placed.handle().inspect_err(|_| placed.retry_loading()));
        let (program, (request, packer)) =
            match program.and_then(|program| Ok((pack(&program, &mut job)?, program))) {
                Ok((packed, program)) => (program, packed),
                Err(error) => return job.finish(Err(error)),
            };
        let (connection, stop) = (program.connection.clone(), Arc::new(Stop::default()));
        let (id, hooked) = (connection.next_id(), stop.clone());
        job.on_stop(move || hooked.set());
        if job.is_stopped() {
            return job.finish(Err(Error::Stopped));
        }
        connection.call(
            id,
            Rank::Priority(job.priority()),
            request,
            packer,
            move |answer| conclude(job, answer),
        );
        // Only now is there a call to cancel.
        stop.on_set(Box::new(move || connection.cancel(id)));
    }

    fn release_idle_memory(&self) {
        if let Ok(program) = self.placed().and_then(|placed| placed.handle()) {
            program.connection.tell(request::Kind::Trim(program.number));
        }
    }

    fn evict(&self) {
        let placed = lock(&self.0).take();
        drop(placed);
    }
}

fn pack(program: &Handle, job: &mut Job) -> Result<(request::Kind, Packer)> {
    let mut packer = Packer::default();
    let input = |input: &Datum| match input {
        Datum::Host(value) => Ok(packer.value(value)?),
        Datum::Device(value) => {
            let kept: &Handle = value.record()?;
            kept.connection.check()?;
            match Arc::ptr_eq(&kept.connection, &program.connection) {
                true => Ok(proto::Value::kept(kept.number, 0)),
                false => Err(Error::Failed("the value is on another device".into())),
            }
        }
    };
    let time_left = |deadline: Instant| {
        deadline
            .saturating_duration_since(Instant::now())
            .as_micros()
            + 1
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

/// A success ends on the host's threads, where a caller that is blocked on it needs only the one
/// wake-up. A failure does not wait for those.
fn conclude(mut job: Job, answer: Result<Answer>) {
    job.operands().inputs.fill(Datum::default());
    match answer.and_then(|answer| unpack(answer, &mut job)) {
        Ok(()) => job.compute(|job, _| off_the_link(move || job.finish(Ok(())))),
        Err(error) => off_the_link(move || job.finish(Err(error))),
    }
}

fn unpack(Answer { kind, mut contents }: Answer, job: &mut Job) -> Result<()> {
    let outputs = &mut job.operands().outputs;
    let ran = match kind {
        // A graph without outputs was given one for the journey.
        reply::Kind::Ran(ran) if ran.outputs.len() == outputs.len().max(1) => ran,
        _ => return Err(contents.connection.unexpected()),
    };
    for (output, value) in outputs.iter_mut().zip(&ran.outputs) {
        *output = contents.datum(value)?;
    }
    job.report_busy_time(Duration::from_nanos(ran.busy_nanos));
    Ok(())
}
