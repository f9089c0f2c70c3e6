//! A handle to one network on a host.

use std::fmt;
use std::sync::{Arc, Weak};

use tindra_backend::Program;
use tindra_ir::Signature;
use tindra_partitioner::{Outline, Source};

use crate::deployment::Deployment;
use crate::directory::NetworkId;
use crate::request::{HostRequest, Reply, Submitted, call_back};
use crate::shared::SharedHost;
use crate::{Completion, Context, Pending, Result, RunOptions, Ticket};

/// A handle to a network, through which requests are made. It is cheap to clone, and keeps its host
/// alive.
///
/// It follows the network through replacements. After removal everything answers
/// [`NotFound`](crate::Error::NotFound), even if the name is used again. Dropping it removes
/// nothing.
#[derive(Clone)]
pub struct Network {
    pub(crate) host: Arc<SharedHost>,
    pub(crate) id: NetworkId,
    pub(crate) name: Arc<str>,
}

/// One partition of a network, as it is loaded.
#[derive(Clone)]
#[non_exhaustive]
pub struct PartitionInfo {
    /// Its name, backend, replication, footprint and producers.
    pub outline: Outline,
    /// What it takes and gives.
    pub signature: Arc<Signature>,
    /// Where each of its inputs comes from.
    pub sources: Vec<Source>,
    /// The cost model's time for one run.
    pub estimated_seconds: f64,
    /// The names of the devices that it is loaded on.
    pub devices: Vec<String>,
    /// The bytes that it has reserved on each of them.
    pub bytes: usize,
    /// What it was compiled to, which tells its steps and its memory plan.
    pub program: Arc<dyn Program>,
}

impl Network {
    /// Its name on the host.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs a request and blocks until its outputs are in `context`. This thread computes, as one
    /// of the host's.
    ///
    /// # Errors
    /// If the inputs or the outputs asked for do not suit the network, the network is gone, the
    /// queue is full, the deadline passes, or a device fails. The context keeps its inputs.
    pub fn run(&self, context: &mut Context, options: &RunOptions) -> Result<()> {
        // The request owns the context until its answer gives it back.
        let submitted =
            HostRequest::submit(self, std::mem::take(context), options, Reply::Blocking);
        let completion = match submitted {
            Submitted::Accepted(request) => request.wait(),
            Submitted::Refused(completion, _) => *completion,
        };
        *context = completion.context;
        completion.result
    }

    /// Submits a request, to be waited for or awaited. It waits for neither room nor threads, and
    /// the request runs without being polled.
    pub fn submit(&self, context: Context, options: &RunOptions) -> Pending {
        match HostRequest::submit(self, context, options, Reply::Held) {
            Submitted::Accepted(request) => Pending::accepted(request),
            Submitted::Refused(completion, _) => Pending::refused(completion),
        }
    }

    /// Submits a request whose answer goes to `callback`, exactly once.
    ///
    /// The callback runs on the thread that ended the request: this one, if it is refused. It may
    /// submit again, and if it blocks it holds only that thread. A long chain of refusals moves to
    /// the host's threads, to spare the stack.
    pub fn submit_with(
        &self,
        context: Context,
        options: &RunOptions,
        callback: impl FnOnce(Completion) + Send + 'static,
    ) -> Ticket {
        match HostRequest::submit(self, context, options, Reply::Callback(Box::new(callback))) {
            Submitted::Accepted(request) => Ticket {
                id: request.id,
                request: Arc::downgrade(&request),
            },
            Submitted::Refused(completion, reply) => {
                let id = completion.id;
                if let Reply::Callback(callback) = reply {
                    call_back(&self.host, options.priority, callback, *completion);
                }
                Ticket {
                    id,
                    request: Weak::new(),
                }
            }
        }
    }

    /// What its current version takes and gives.
    ///
    /// # Errors
    /// If the network is gone.
    pub fn signature(&self) -> Result<Arc<Signature>> {
        Ok(self.current()?.ports.signature.clone())
    }

    /// The most rows that its current version [joins](crate::Batching), which may be `usize::MAX`.
    ///
    /// # Errors
    /// If it does not join requests, with the reason, or if the network is gone.
    pub fn max_batched_rows(&self) -> Result<usize> {
        self.current()?.max_rows.clone()
    }

    /// The partitions of its current version, each after those that it reads from.
    ///
    /// # Errors
    /// If the network is gone.
    pub fn partitions(&self) -> Result<Vec<PartitionInfo>> {
        let deployment = self.current()?;
        let devices = &self.host.devices.all;
        let mut partitions = Vec::new();
        for (index, stage) in deployment.stages.iter().enumerate() {
            let Some(program) = deployment.program(index) else {
                // This version has just been unloaded, so start again with its successor.
                return self.partitions();
            };
            let names = stage
                .replica_sets
                .iter()
                .map(|set| devices[set.device].device.name().to_owned());
            partitions.push(PartitionInfo {
                outline: stage.outline.clone(),
                signature: stage.signature.clone(),
                sources: stage.sources.clone(),
                estimated_seconds: stage.estimated_seconds,
                devices: names.collect(),
                bytes: stage.reserved_bytes,
                program,
            });
        }
        Ok(partitions)
    }

    /// Frees the working memory that is kept for later requests. Those then take it again as they
    /// need it.
    pub fn release_idle_memory(&self) {
        if let Ok(deployment) = self.current() {
            deployment.release_idle_memory();
        }
    }

    /// Removes the network without waiting: it accepts no more requests, and goes once the accepted
    /// ones have finished.
    pub fn retire(&self) {
        self.host.update(|directory| directory.retire(self.id));
    }

    /// The version that takes new requests.
    pub(crate) fn current(&self) -> Result<Arc<Deployment>> {
        let directory = self.host.directory();
        directory
            .current(self.id)
            .cloned()
            .ok_or_else(|| directory.not_found(&self.name))
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Network").field(&self.name).finish()
    }
}

impl fmt::Debug for PartitionInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PartitionInfo")
            .field("outline", &self.outline)
            .field("devices", &self.devices)
            .finish_non_exhaustive()
    }
}
