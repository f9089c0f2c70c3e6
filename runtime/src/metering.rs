//! Runs on a device whose memory is limited.
//!
//! A partition's slots are reserved when it is loaded. What a run needs beyond its slot, because
//! sizes depend on data, it borrows from the rest of the device; see [`tindra_pool::memory`].

use std::sync::Arc;
use std::time::Duration;

use tindra_backend::Result;
use tindra_backend::device::{Datum, Instance, Job, Operands, Requester, Work};
use tindra_ir::{Bindings, Port, Signature};
use tindra_pool::memory::{
    Borrowed, Charge, Demand, Loan, MemoryBudget, MemoryHistory, value_bytes,
};

use crate::clock::Instant;
use crate::error::ignore_panic;
use crate::sync::{Mutex, lock};

/// What a program's runs may use on a device with limited memory.
pub(crate) struct MemoryPlan {
    /// What is reserved for each run: its arena, and the inputs and outputs whose sizes are known.
    pub(crate) slot_bytes: usize,
    /// How much of that is for the inputs and outputs.
    pub(crate) port_bytes: usize,
    /// Present if a run may need more than its slot.
    pub(crate) signature: Option<Arc<Signature>>,
    pub(crate) history: MemoryHistory,
}

/// Everything about a run but its operands.
pub(crate) struct MeteredJob {
    pub(crate) requester: Arc<dyn Requester>,
    pub(crate) tag: usize,
    pub(crate) instance: Arc<dyn Instance>,
    pub(crate) budget: Arc<MemoryBudget>,
    pub(crate) plan: Arc<MemoryPlan>,
    /// Gets the charge for the outputs that a run made with borrowed memory, before that run ends.
    pub(crate) keep_charge: Box<dyn Fn(Charge) + Send + Sync>,
}

/// Stands between a device and the real requester, which hears only of the last attempt.
struct MeteredRun {
    job: MeteredJob,
    /// See [`MemoryPlan::port_bytes_of`].
    port_bytes: usize,
    /// The inputs stay here, since a device may take those that it is given.
    state: Mutex<(Operands, Option<Loan>)>,
}

fn host_bytes(datum: &Datum) -> usize {
    match datum {
        Datum::Host(value) => value_bytes(value),
        Datum::Device(_) => 0,
    }
}

/// The bytes of those of `ports` whose sizes follow from `sizes`.
pub(crate) fn known_bytes(ports: &[Port], sizes: &Bindings) -> usize {
    let bytes = ports
        .iter()
        .filter_map(|port| port.ty().tensor().ok()?.bytes(sizes).ok());
    bytes.fold(0, usize::saturating_add)
}

impl MemoryPlan {
    /// What a run holds that its runner does not count: its inputs, and the outputs whose sizes
    /// follow from theirs. It is 0 if the slot is sure to have room for everything.
    fn port_bytes_of(&self, inputs: &[Datum]) -> usize {
        let Some(signature) = &self.signature else {
            return 0;
        };
        let on_host = |datum: &Datum| match datum {
            Datum::Host(value) => Some(value.clone()),
            Datum::Device(_) => None,
        };
        let values: Vec<_> = inputs.iter().filter_map(on_host).collect();
        let mut sizes = Bindings::new();
        if signature.bind(&values, &mut sizes).is_err() {
            // Only the device knows the shapes of resident values.
            return self.port_bytes;
        }
        let input_bytes: usize = values.iter().map(value_bytes).sum();
        input_bytes.saturating_add(known_bytes(signature.outputs(), &sizes))
    }
}

impl MeteredJob {
    /// Starts the run once it has its memory.
    pub(crate) fn start(self, operands: Operands) {
        let port_bytes = self.plan.port_bytes_of(&operands.inputs);
        let least = port_bytes.saturating_sub(self.plan.port_bytes);
        let demand = self.plan.history.demand(self.requester.priority(), least);
        let run = MeteredRun {
            job: self,
            port_bytes,
            state: Mutex::new((operands, None)),
        };
        Arc::new(run).borrow(demand);
    }
}

impl MeteredRun {
    fn borrow(self: Arc<Self>, demand: Demand) {
        let budget = self.job.budget.clone();
        let waiter = self.clone();
        // A device that panics must not keep other waiters from being served.
        match budget.borrow(demand, |loan| ignore_panic(|| waiter.attempt(loan))) {
            Borrowed::Now(loan) => self.attempt(loan),
            Borrowed::Later(id) => self.on_stop(Box::new(move || budget.withdraw(id))),
        }
    }

    fn attempt(self: Arc<Self>, loan: Result<Loan>) {
        let mut state = lock(&self.state);
        let (kept, kept_loan) = &mut *state;
        let loan = match loan {
            Ok(loan) => loan,
            Err(error) => {
                let operands = std::mem::take(kept);
                drop(state);
                return self.report(operands, Err(error), Some(Duration::ZERO));
            }
        };

        let all_bytes = self.job.plan.slot_bytes.saturating_add(loan.bytes());
        let memory_limit = all_bytes.saturating_sub(self.port_bytes);
        let mut operands = Operands::new(kept.inputs.clone(), kept.outputs.len());
        std::mem::swap(&mut operands.outputs, &mut kept.outputs);
        operands.stays.clone_from(&kept.stays);
        *kept_loan = Some(loan);
        drop(state);
        let job = Job::new(self.clone(), self.job.tag, operands);
        self.job.instance.run(job.with_memory_limit(memory_limit));
    }

    fn report(&self, operands: Operands, result: Result<()>, busy: Option<Duration>) {
        let requester = self.job.requester.clone();
        requester.finished(self.job.tag, operands, result, busy);
    }
}

impl Requester for MeteredRun {
    fn priority(&self) -> i32 {
        self.job.requester.priority()
    }

    fn deadline(&self) -> Option<Instant> {
        self.job.requester.deadline()
    }

    fn is_stopped(&self) -> bool {
        self.job.requester.is_stopped()
    }

    fn on_stop(&self, hook: Box<dyn FnOnce() + Send>) {
        self.job.requester.on_stop(hook);
    }

    fn compute(self: Arc<Self>, tag: usize, work: Work) {
        self.job.requester.clone().compute(tag, work);
    }

    fn finished(
        self: Arc<Self>,
        _: usize,
        operands: Operands,
        result: Result<()>,
        busy: Option<Duration>,
    ) {
        let history = &self.job.plan.history;
        let loan = lock(&self.state).1.take();
        let loan = loan.expect("each attempt has a loan, and ends once");

        // The device keeps a run's working memory for the next, but the loan ends here.
        if loan.bytes() > 0 {
            ignore_panic(|| self.job.instance.release_idle_memory());
        }

        if let Err(error) = &result
            && let Some(demand) = history.next_demand(&loan, error)
            && !self.is_stopped()
        {
            drop(operands);
            drop(loan);
            return self.borrow(demand);
        }

        let kept = std::mem::take(&mut lock(&self.state).0);
        drop(kept);
        if result.is_ok() && loan.bytes() > 0 {
            history.note_success(&loan);
            let output_bytes = operands.outputs.iter().map(host_bytes).sum();
            (self.job.keep_charge)(loan.settle(output_bytes, drop));
        } else {
            drop(loan);
        }
        self.report(operands, result, busy);
    }
}
