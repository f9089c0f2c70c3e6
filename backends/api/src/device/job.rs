use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Datum;
use crate::clock::Instant;
use crate::{Error, Result, Run};

/// What a run reads and writes, in the order of its program's signature.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Operands {
    /// The inputs. The device uploads those that are in host memory.
    pub inputs: Vec<Datum>,
    /// Where the device puts the outputs. They arrive empty, or holding earlier results whose
    /// memory may be reused.
    pub outputs: Vec<Datum>,
    /// For each output, whether it stays on the device. Otherwise it must be put in host memory.
    pub stays: Vec<bool>,
}

impl Operands {
    /// These inputs, and room for `outputs` results in host memory.
    pub fn new(inputs: Vec<Datum>, outputs: usize) -> Self {
        Self {
            inputs,
            outputs: vec![Datum::default(); outputs],
            stays: vec![false; outputs],
        }
    }
}

/// Blocking work for the threads of a [`Requester`].
pub type Work = Box<dyn FnOnce(&Run<'_>) + Send>;

/// Whoever submits jobs: usually a request on a host. `tag` is the number that it gave the job.
pub trait Requester: Send + Sync {
    /// See [`Job::priority`].
    fn priority(&self) -> i32 {
        0
    }

    /// See [`Job::deadline`].
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// See [`Job::is_stopped`].
    fn is_stopped(&self) -> bool {
        false
    }

    /// See [`Job::on_stop`].
    fn on_stop(&self, _hook: Box<dyn FnOnce() + Send>) {}

    /// See [`Job::compute`]. By default the work runs now, on this thread.
    fn compute(self: Arc<Self>, _tag: usize, work: Work) {
        work(&Run::default());
    }

    /// Called exactly once for each job, with the time that the device worked on it, if it said.
    fn finished(
        self: Arc<Self>,
        tag: usize,
        operands: Operands,
        result: Result<()>,
        busy: Option<Duration>,
    );
}

/// One run of an [`Instance`](super::Instance). It ends exactly once: dropping it unfinished
/// reports a failure.
pub struct Job {
    /// Taken when the job ends.
    requester: Option<Arc<dyn Requester>>,
    tag: usize,
    operands: Operands,
    memory_limit: usize,
    busy: Option<Duration>,
}

impl Job {
    /// A job whose end is reported to `requester`, under `tag`.
    pub fn new(requester: Arc<dyn Requester>, tag: usize, operands: Operands) -> Self {
        Self {
            requester: Some(requester),
            tag,
            operands,
            memory_limit: usize::MAX,
            busy: None,
        }
    }

    /// Limits the bytes of intermediates and scratch.
    #[must_use]
    pub fn with_memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = bytes;
        self
    }

    /// See [`Self::with_memory_limit`].
    pub fn memory_limit(&self) -> usize {
        self.memory_limit
    }

    /// The inputs to read and the outputs to fill.
    pub fn operands(&mut self) -> &mut Operands {
        &mut self.operands
    }

    /// A device with a queue should start the highest number first.
    pub fn priority(&self) -> i32 {
        self.requester
            .as_ref()
            .map_or(0, |requester| requester.priority())
    }

    /// When the request stops by itself.
    pub fn deadline(&self) -> Option<Instant> {
        self.requester.as_ref()?.deadline()
    }

    /// Whether the request was cancelled or is past its deadline. A device that can stop then
    /// finishes the job with [`Error::Stopped`].
    pub fn is_stopped(&self) -> bool {
        self.requester
            .as_ref()
            .is_none_or(|requester| requester.is_stopped())
    }

    /// Has `hook` called when the request is stopped, or now if it has been, for a device that does
    /// not poll. The hook must not block, and may be called after the job has finished. It need not
    /// be called for the [deadline](Self::deadline), which the device can keep itself.
    pub fn on_stop(&self, hook: impl FnOnce() + Send + 'static) {
        if let Some(requester) = &self.requester {
            requester.on_stop(Box::new(hook));
        }
    }

    /// Runs blocking `work` on the requester's compute threads, at the job's priority. `work` gets
    /// the job back, to finish it, with a [`Run`] that splits loops over those threads and notices
    /// when the request stops.
    pub fn compute(self, work: impl FnOnce(Self, &Run<'_>) + Send + 'static) {
        let Some(requester) = self.requester.clone() else {
            return;
        };
        let tag = self.tag;
        let memory_limit = self.memory_limit;
        let work: Work = Box::new(move |run| work(self, &run.with_memory_limit(memory_limit)));
        requester.compute(tag, work);
    }

    /// Says how long the device worked on the job. Otherwise all the time since it was submitted
    /// counts.
    pub fn report_busy_time(&mut self, busy: Duration) {
        self.busy = Some(busy);
    }

    /// Ends the job. The request may go on and complete on this thread, and its callback may block.
    /// So hold no lock, and use no thread that other jobs cannot do without.
    pub fn finish(mut self, result: Result<()>) {
        self.end(|| result);
    }

    /// Reports to the requester, unless the job has ended already. `result` is lazy so that
    /// dropping a finished job makes no error.
    fn end(&mut self, result: impl FnOnce() -> Result<()>) {
        if let Some(requester) = self.requester.take() {
            let operands = std::mem::take(&mut self.operands);
            requester.finished(self.tag, operands, result(), self.busy);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.end(|| {
            Err(Error::Failed(
                "the device dropped a run without finishing it".into(),
            ))
        });
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("priority", &self.priority())
            .finish_non_exhaustive()
    }
}
