//! Runs several requests as one.
//!
//! The *members* never start. A further request, the *carrier*, runs on their joined inputs, and
//! its end answers them. A member that is cancelled or expires is answered at once, as any request
//! is, and the carrier is stopped when no member is left.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tindra_backend::device::Requester;
use tindra_ir::Value;

use super::answer::Answer;
use super::{HostRequest, Reply, RequestState, take_span};
use crate::batching::{Rows, rows};
use crate::clock::Instant;
use crate::context::OutputDemand;
use crate::directory::{Departure, RunReport};
use crate::sync::{AtomicBool, Mutex, lock};
use crate::{Context, Error, Result};

/// What a batch that has failed is measured as. Only its being longer than any real run matters.
const FAILURE_COST: Duration = Duration::from_secs(3600);

/// A request in a batch.
pub(super) struct Member {
    request: Arc<HostRequest>,
    /// Its rows among the batch's. It has none if it was stopped before they were joined.
    rows: Range<usize>,
}

impl HostRequest {
    /// Its rows, if it may run with others.
    pub(crate) fn joinable_rows(&self) -> Option<&Rows> {
        let stays_alone = self.stays_alone.load(Ordering::Relaxed);
        self.rows.as_ref().filter(|_| !stays_alone)
    }

    /// Has it never join a batch again. The directory's lock orders this with the reading.
    pub(crate) fn keep_alone(&self) {
        self.stays_alone.store(true, Ordering::Relaxed);
    }

    /// Starts requests whose rows are alike, which admission has let run as one.
    pub(crate) fn start_batch(requests: Vec<Arc<Self>>, started: Instant) {
        let (members, parts) = gather(requests);
        // Without a context the carrier ends at once, as one that has failed.
        let context = members[0].request.join(&parts).ok();
        drop(parts);
        let carrier = Self::carrier(members, context);
        carrier.stop_with_last_member();
        carrier.start(started);
    }

    /// A context whose inputs are those of `parts`, one after another.
    fn join(&self, parts: &[Vec<Value>]) -> Result<Context> {
        let (Some(first), Some(own)) = (parts.first(), &self.rows) else {
            return Err(Error::Cancelled);
        };
        let mut inputs = Vec::with_capacity(first.len());
        for position in 0..first.len() {
            let tensors = parts.iter().map(|inputs| inputs[position].tensor());
            let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
            inputs.push(rows::join(&tensors)?.into());
        }
        Context::bound(&self.deployment.ports, inputs, own.kind.demands())
    }

    fn carrier(members: Vec<Member>, context: Option<Context>) -> Arc<Self> {
        let leader = &members[0].request;
        let span = tracing::info_span!(parent: None, "batch", requests = members.len());
        let rows = context.as_ref().and_then(Rows::of);
        let mut state = RequestState::new(Context::new(), Reply::Held, span);
        state.context = context;
        state.is_counted = false;
        Arc::new(Self {
            id: leader.id,
            priority: leader.priority,
            network: leader.network,
            deployment: leader.deployment.clone(),
            host: leader.host.clone(),
            submitted: leader.submitted,
            deadline: None,
            observer: None,
            stopped: AtomicBool::new(false),
            state: Mutex::new(state),
            changed: Default::default(),
            rows,
            stays_alone: true.into(),
            members,
        })
    }

    fn stop_with_last_member(self: &Arc<Self>) {
        let left = Arc::new(Mutex::new(self.members.len()));
        for member in &self.members {
            let left = left.clone();
            let carrier = Arc::downgrade(self);
            member.request.on_stop(Box::new(move || {
                let mut left = lock(&left);
                *left -= 1;
                let is_last = *left == 0;
                drop(left);
                if is_last && let Some(carrier) = Weak::upgrade(&carrier) {
                    carrier.stop(Error::Cancelled);
                }
            }));
        }
    }

    /// Ends a carrier, which has `outputs` if it succeeded.
    pub(super) fn end_batch(&self, report: RunReport, outputs: Option<Context>) {
        let total = self.rows.as_ref().map_or(0, |rows| rows.count);
        let outputs = outputs.filter(|outputs| {
            let mut fetched = outputs.demands.iter().zip(&outputs.outputs);
            fetched.all(|(&demand, x)| demand != OutputDemand::Fetch || rows::can_split(x, total))
        });
        let Some(outputs) = outputs else {
            return self.disband(report);
        };

        // Make room before answering, so that the next run does not wait for the copies.
        let claim = |member: &Member| {
            member
                .request
                .claim_answer(&mut lock(&member.request.state))
        };
        let answers: Vec<Option<Answer>> = self.members.iter().map(claim).collect();
        let departures = answers.iter().map(|answer| match answer {
            Some(_) => Departure::Succeeded,
            None => Departure::Stopped,
        });
        self.host.update(|directory| {
            directory.end_batch(self, &report, self.requests().zip(departures));
        });

        for (member, answer) in self.members.iter().zip(answers) {
            if let Some(mut answer) = answer {
                let result = share_out(&outputs, total, &member.rows, answer.context_mut());
                member.request.deliver_without_blocking(answer, result);
            }
        }
    }

    /// Sends the members of a batch that has failed back to the queue.
    fn disband(&self, mut report: RunReport) {
        let departure = |request: &Arc<Self>| {
            if lock(&request.state).is_answered() {
                Departure::Stopped
            } else {
                Departure::RunsAlone
            }
        };
        let departures: Vec<Departure> = self.requests().map(departure).collect();
        // A size that keeps failing, as for lack of memory, is thereby given up.
        let runs_again = departures.iter().any(|d| matches!(d, Departure::RunsAlone));
        report.busy = runs_again.then_some(FAILURE_COST);
        self.host.update(|directory| {
            directory.end_batch(self, &report, self.requests().zip(departures));
        });
    }

    fn requests(&self) -> impl Iterator<Item = &Arc<Self>> {
        self.members.iter().map(|member| &member.request)
    }
}

/// Gives each request its rows in the batch, and lists the inputs of those that are still wanted.
fn gather(requests: Vec<Arc<HostRequest>>) -> (Vec<Member>, Vec<Vec<Value>>) {
    let mut members = Vec::with_capacity(requests.len());
    let mut parts = Vec::with_capacity(requests.len());
    let mut end = 0;
    for request in requests {
        let start = end;
        let mut state = lock(&request.state);
        let queue_span = take_span(&mut state.queue_span);
        if let (Some(context), Some(rows)) = (&state.context, &request.rows) {
            // The request keeps its inputs, in case it has to run alone.
            parts.push(context.bound_inputs.clone());
            end += rows.count;
        }
        drop(state);
        drop(queue_span);
        let rows = start..end;
        members.push(Member { request, rows });
    }
    (members, parts)
}

/// Copies a member's rows of each fetched output into its context.
fn share_out(batch: &Context, total: usize, own: &Range<usize>, to: &mut Context) -> Result<()> {
    for (position, &demand) in batch.demands.iter().enumerate() {
        if demand == OutputDemand::Fetch {
            let whole = &batch.outputs[position];
            rows::copy_part(whole, total, own, &mut to.outputs[position])?;
        }
    }
    Ok(())
}
