//! One run of a program, from its request to its reply.
//!
//! A run's inputs are charged as they arrive. It borrows the memory for its arena and outputs only
//! when a thread takes it up, so that a long queue costs little. It may have to wait for that
//! memory, or start again with more; see [`tindra_pool::memory`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use tindra_backend::device::{Datum, Job, Operands, Requester, Work};
use tindra_backend::{Error, Parallel, Result, Run, Serial};
use tindra_ir::{Bindings, Value};
use tindra_pool::Seat;
use tindra_pool::memory::{Borrowed, Demand, Loan, WaiterId};
use tokio::runtime::Handle;

use super::call::Call;
use super::operands::{BoundInputs, bind, deliver, host_values};
use super::program::{RunNeeds, ServedProgram};
use super::session::Session;
use super::values::{KeptValue, TensorCharges, bytes_of_all};
use crate::stop::StopSignal;
use crate::sync::{Mutex, lock};
use crate::wire::proto;
use crate::wire::{Unpacker, size};

/// Starts a run, whose device calls [`RemoteRun::finished`] at the end of each attempt.
pub fn start(call: Call, run: proto::Run, tensors: Unpacker, input_charges: TensorCharges) {
    let BoundInputs {
        program,
        inputs,
        sizes,
        kept_inputs,
    } = match bind(&call.session, &run, tensors) {
        Ok(bound) => bound,
        Err(failure) => return call.answer(Err(failure)),
    };
    let timeout = run.timeout_micros.map(Duration::from_micros);
    // The client's limit is raised to the planned arena.
    let wanted_limit = run.memory_limit.map_or(usize::MAX, size);
    let is_quick = program
        .cached_needs(&sizes)
        .is_some_and(|needs| needs.is_quick);

    let run = Arc::new(RemoteRun {
        session: call.session.clone(),
        stop: call.stop.clone(),
        priority: run.priority,
        deadline: timeout.and_then(|timeout| call.arrived.checked_add(timeout)),
        memory_limit: wanted_limit.max(program.planned_arena),
        sizes,
        network_thread: Handle::current(),
        resources: Mutex::new(Some(RunResources {
            call,
            program,
            keep: run.keep,
            inputs,
            input_charges,
            kept_inputs,
            attempt: None,
        })),
        hand_over: Mutex::new(HandOver::Closed),
    });
    if is_quick {
        run.borrow(None, None);
    } else {
        run.spawn(|run, seat| run.borrow(Some(seat), None));
    }
}

/// A client's run. To the device it is what a host is: it lends threads, and takes the result.
struct RemoteRun {
    session: Arc<Session>,
    stop: Arc<StopSignal>,
    priority: i32,
    deadline: Option<Instant>,
    /// The most working memory that the client allows.
    memory_limit: usize,
    sizes: Bindings,
    network_thread: Handle,
    /// Taken when the run ends, so that its memory is free before the client hears of it.
    resources: Mutex<Option<RunResources>>,
    hand_over: Mutex<HandOver>,
}

/// What a run holds until it ends.
struct RunResources {
    call: Call,
    program: Arc<ServedProgram>,
    /// For each output, whether it stays on the worker.
    keep: Vec<bool>,
    inputs: Vec<Value>,
    input_charges: TensorCharges,
    /// These stay charged even if the client releases them meanwhile.
    kept_inputs: Vec<Arc<KeptValue>>,
    /// Present while the device has the job.
    attempt: Option<(Loan, RunNeeds)>,
}

/// The thread that launches a job already has a seat, so it does the work that the device asks for.
enum HandOver {
    Closed,
    Open,
    Taken(Work),
}

impl RemoteRun {
    fn check_not_stopped(&self) -> Result<()> {
        if self.is_stopped() {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }

    fn program(&self) -> Arc<ServedProgram> {
        let resources = lock(&self.resources);
        let resources = resources.as_ref().expect("nothing follows a run's end");
        resources.program.clone()
    }

    /// Continues on the pool, at the run's priority.
    fn spawn(self: Arc<Self>, task: impl FnOnce(Arc<Self>, &Seat<'_>) + Send + 'static) {
        let mut request = self.session.worker.pool.acquire(self.priority);
        if let Some(deadline) = self.deadline {
            request = request.with_deadline(deadline);
        }
        request.spawn(move |seat| task(self, seat));
    }

    /// Gets the memory for an attempt, and launches it. The first attempt has no `demand` yet.
    fn borrow(self: Arc<Self>, seat: Option<&Seat<'_>>, demand: Option<Demand>) {
        if let Err(stopped) = self.check_not_stopped() {
            return self.fail(stopped);
        }
        let program = self.program();
        let needs = program.needs(&self.sizes);
        let least = needs.arena_bytes.saturating_add(needs.output_bytes);
        let demand = demand.unwrap_or_else(|| program.history.demand(self.priority, least));
        let demand = demand.at_most(self.memory_limit.saturating_add(needs.output_bytes));
        drop(program);

        let waiter = self.clone();
        let later = move |loan| waiter.spawn(move |run, seat| run.launch(Some(seat), loan, needs));
        match self.session.device.budget.borrow(demand, later) {
            Borrowed::Now(loan) => self.launch(seat, loan, needs),
            Borrowed::Later(id) => self.withdraw_when_stopped(id),
        }
    }

    fn withdraw_when_stopped(&self, id: WaiterId) {
        let budget = self.session.device.budget.clone();
        let withdraw = move || budget.withdraw(id);
        if let Some(deadline) = self.deadline {
            let withdraw = withdraw.clone();
            self.network_thread.spawn(async move {
                tokio::time::sleep_until(deadline.into()).await;
                withdraw();
            });
        }
        self.stop.on_set(Box::new(withdraw));
    }

    /// Hands the device a job that may use `loan`.
    fn launch(self: Arc<Self>, seat: Option<&Seat<'_>>, loan: Result<Loan>, needs: RunNeeds) {
        let mut loan = match loan {
            Ok(loan) => loan,
            Err(error) => return self.fail(error),
        };
        // The device reuses an idle arena if it has one, and may keep all of it for a smaller run.
        let program = self.program();
        let idle = lock(&program.idle_arenas).pop();
        if idle.is_some_and(|idle| !loan.cover(idle.bytes().saturating_add(needs.output_bytes))) {
            program.trim();
        }
        self.session.device.make_room();

        let memory_limit = self.memory_limit.min(loan.bytes() - needs.output_bytes);
        let mut guard = lock(&self.resources);
        let resources = guard.as_mut().expect("nothing follows a run's end");
        resources.attempt = Some((loan, needs));
        let inputs = resources.inputs.iter().cloned().map(Datum::Host).collect();
        drop(guard);
        let operands = Operands::new(inputs, program.signature.outputs().len());
        let job = Job::new(self.clone(), 0, operands).with_memory_limit(memory_limit);

        *lock(&self.hand_over) = HandOver::Open;
        program.instance.run(job);
        drop(program);
        let handed = std::mem::replace(&mut *lock(&self.hand_over), HandOver::Closed);
        if let HandOver::Taken(work) = handed {
            self.compute_on(seat, work);
        }
    }

    /// Without a seat in the pool, the work is done on this thread alone.
    fn compute_on(&self, seat: Option<&Seat<'_>>, work: Work) {
        work(&Run::new(&RunThreads { seat, run: self }));
    }

    /// Frees all that can be freed before the client hears of the end, and asks for more. Gives
    /// what it takes to answer.
    fn end(&self) -> (Call, Vec<bool>) {
        let resources = lock(&self.resources).take();
        let resources = resources.expect("a run ends once");
        drop(resources.program);
        drop(resources.inputs);
        drop(resources.input_charges);
        drop(resources.kept_inputs);
        (resources.call, resources.keep)
    }

    fn fail(&self, error: Error) {
        let (call, _) = self.end();
        call.answer(Err(error.into()));
    }

    /// Starts again if more memory may help, and otherwise reports the error.
    fn attempt_failed(self: Arc<Self>, error: Error, loan: Loan, needs: RunNeeds) {
        let program = self.program();
        let is_at_clients_limit = loan.bytes() - needs.output_bytes >= self.memory_limit;
        let next = program.history.next_demand(&loan, &error);
        if matches!(error, Error::OutOfMemory { .. }) {
            program.trim();
            drop(loan);
        } else {
            drop(loan.settle(needs.output_bytes, |idle| program.keep_idle(idle)));
        }
        drop(program);
        match next {
            Some(next) if !is_at_clients_limit => {
                self.spawn(move |run, seat| run.borrow(Some(seat), Some(next)));
            }
            _ => self.fail(error),
        }
    }
}

impl Requester for RemoteRun {
    fn priority(&self) -> i32 {
        self.priority
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    fn is_stopped(&self) -> bool {
        let has_passed = |deadline| deadline <= Instant::now();
        self.stop.is_set() || self.deadline.is_some_and(has_passed)
    }

    fn on_stop(&self, hook: Box<dyn FnOnce() + Send>) {
        self.stop.on_set(hook);
    }

    fn compute(self: Arc<Self>, _: usize, work: Work) {
        let mut hand_over = lock(&self.hand_over);
        if matches!(*hand_over, HandOver::Open) {
            *hand_over = HandOver::Taken(work);
            return;
        }
        drop(hand_over);
        self.spawn(|run, seat| run.compute_on(Some(seat), work));
    }

    fn finished(
        self: Arc<Self>,
        _: usize,
        operands: Operands,
        result: Result<()>,
        busy: Option<Duration>,
    ) {
        let mut guard = lock(&self.resources);
        let resources = guard.as_mut().expect("nothing follows a run's end");
        let (loan, needs) = resources.attempt.take().expect("a job ends once");
        let busy = busy.unwrap_or_else(|| resources.call.arrived.elapsed());
        drop(guard);

        drop(operands.inputs);
        let outputs = match result.and(host_values(operands.outputs)) {
            Ok(outputs) => outputs,
            Err(error) => return self.attempt_failed(error, loan, needs),
        };

        // The outputs stay charged, and so does the arena, which the device keeps for later runs.
        let program = self.program();
        program.note_time(&self.sizes, busy);
        program.history.note_success(&loan);
        let output_bytes = bytes_of_all(&outputs);
        let covers_arena = output_bytes.saturating_add(needs.arena_bytes) <= loan.bytes();
        if !covers_arena {
            program.trim();
        }
        let memory = loan.settle(output_bytes, |idle| program.keep_idle(idle));
        drop(program);

        let (call, keep) = self.end();
        call.answer(deliver(&self.session, outputs, &keep, memory, busy));
    }
}

/// The threads that a run computes on.
struct RunThreads<'a> {
    seat: Option<&'a Seat<'a>>,
    run: &'a RemoteRun,
}

impl Parallel for RunThreads<'_> {
    /// The same with or without a seat, so that a program's plan stays valid.
    fn threads(&self) -> usize {
        self.run.session.worker.pool.threads()
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        let run = self.run;
        let unless_stopped = move |piece, lane| {
            if !run.is_stopped() {
                work(piece, lane);
            }
        };
        match self.seat {
            Some(seat) => seat.for_each(pieces, &unless_stopped),
            None => Serial.for_each(pieces, &unless_stopped)?,
        }
        run.check_not_stopped()
    }

    fn checkpoint(&self) -> Result<()> {
        if let Some(seat) = self.seat {
            seat.checkpoint();
        }
        self.run.check_not_stopped()
    }
}
