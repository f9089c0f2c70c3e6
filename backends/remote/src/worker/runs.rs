//! One run of a program, from its request to its reply.
//!
//! A run's inputs are charged as they arrive. Its arena and outputs are charged only when a thread
//! takes it up, so that a long queue costs little.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tindra_backend::device::{Datum, Job, Operands, Requester, Work};
use tindra_backend::{Error, Parallel, Result, Run, Serial};
use tindra_ir::{Bindings, Value};
use tindra_pool::Seat;

use super::budget::Charge;
use super::call::{Call, PackedReply};
use super::program::ServedProgram;
use super::session::Session;
use super::values::{KeptValue, TensorCharges, bytes_of, tensors_of};
use crate::stop::StopSignal;
use crate::sync::{Mutex, lock};
use crate::wire::proto::{self, Failure, reply, value};
use crate::wire::{Packer, Unpacker, size};

/// Hands a run to its program's device, which calls [`RemoteRun::finished`] at the end.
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
    let budget = &call.session.device.budget;
    let timeout = run.timeout_micros.map(Duration::from_micros);
    // The client's limit is raised to the planned arena, but never beyond the device's memory.
    let wanted_limit = run.memory_limit.map_or(usize::MAX, size);
    let memory_limit = wanted_limit.max(program.planned_arena).min(budget.limit);
    let output_charge = budget.empty_charge();

    let requester = RemoteRun {
        session: call.session.clone(),
        stop: call.stop.clone(),
        priority: run.priority,
        deadline: timeout.and_then(|timeout| call.arrived.checked_add(timeout)),
        sizes,
        resources: Mutex::new(Some(RunResources {
            call,
            program: program.clone(),
            keep: run.keep,
            input_charges,
            kept_inputs,
            arena_charge: None,
            output_charge,
        })),
    };
    let inputs = inputs.into_iter().map(Datum::Host).collect();
    let operands = Operands::new(inputs, program.signature.outputs().len());
    let job = Job::new(Arc::new(requester), 0, operands).with_memory_limit(memory_limit);
    program.instance.run(job);
}

/// A program, with inputs that fit its signature.
struct BoundInputs {
    program: Arc<ServedProgram>,
    inputs: Vec<Value>,
    sizes: Bindings,
    /// The inputs that were named by handles.
    kept_inputs: Vec<Arc<KeptValue>>,
}

fn bind(
    session: &Session,
    run: &proto::Run,
    mut tensors: Unpacker,
) -> Result<BoundInputs, Failure> {
    let program = session.program(run.program)?;
    let mut inputs = Vec::with_capacity(run.inputs.len());
    let mut kept_inputs = Vec::new();
    for input in &run.inputs {
        if let Some(value::Kind::Kept(proto::Kept { handle, .. })) = input.kind {
            let kept = session.value(handle)?;
            inputs.push(kept.value.clone());
            kept_inputs.push(kept);
        } else {
            inputs.push(tensors.value(input)?);
        }
    }
    let mut sizes = Bindings::new();
    program.signature.bind(&inputs, &mut sizes)?;
    Ok(BoundInputs {
        program,
        inputs,
        sizes,
        kept_inputs,
    })
}

/// A client's run. To the device it is what a host is: it lends threads, and takes the result.
struct RemoteRun {
    session: Arc<Session>,
    stop: Arc<StopSignal>,
    priority: i32,
    deadline: Option<Instant>,
    sizes: Bindings,
    /// Taken when the run ends, so that its memory is free before the client hears of it.
    resources: Mutex<Option<RunResources>>,
}

/// What a run holds until it ends.
struct RunResources {
    call: Call,
    program: Arc<ServedProgram>,
    /// For each output, whether it stays on the worker.
    keep: Vec<bool>,
    input_charges: TensorCharges,
    /// These stay charged even if the client releases them meanwhile.
    kept_inputs: Vec<Arc<KeptValue>>,
    /// `None` until a thread takes the run up, and if the arena's size depends on data.
    arena_charge: Option<Charge>,
    output_charge: Charge,
}

impl RemoteRun {
    fn check_not_stopped(&self) -> Result<()> {
        if self.is_stopped() {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }

    /// Charges for the outputs and the arena, as far as their sizes are known.
    fn reserve(&self) -> Result<()> {
        self.check_not_stopped()?;
        let device = &self.session.device;
        let mut guard = lock(&self.resources);
        let Some(resources) = &mut *guard else {
            return Ok(());
        };
        let needs = resources.program.needs(&self.sizes);
        device.resize(&mut resources.output_charge, needs.output_bytes)?;
        let Some(arena_bytes) = needs.arena_bytes else {
            return Ok(());
        };

        // The device reuses an idle arena if it has one, so the run takes over that arena's charge.
        let arena_charge = resources.arena_charge.get_or_insert_with(|| {
            let idle = lock(&resources.program.idle_arenas).pop();
            idle.unwrap_or_else(|| device.budget.empty_charge())
        });
        // A smaller run may keep the larger arena, so the charge does not shrink.
        device.resize(arena_charge, arena_bytes.max(arena_charge.bytes()))
    }

    /// Without a seat in the pool, the work is done on this thread alone.
    fn compute_on(&self, seat: Option<&Seat<'_>>, work: Work) {
        let threads = RunThreads {
            seat,
            run: self,
            reservation: self.reserve(),
        };
        work(&Run::new(&threads));
    }

    /// Keeps some of the outputs and sends the rest. Nothing is kept unless all can be charged.
    fn deliver(
        &self,
        outputs: Vec<Datum>,
        keep: &[bool],
        mut memory: Charge,
        busy: Duration,
    ) -> Result<PackedReply, Failure> {
        let session = &self.session;
        let on_host = |output| match output {
            Datum::Host(value) => Ok(value),
            Datum::Device(_) => Err(Error::Failed(
                "the device kept an output that it was to hand over".into(),
            )),
        };
        let values: Vec<Value> = outputs.into_iter().map(on_host).collect::<Result<_>>()?;

        // Charge for the outputs as they turned out.
        let bytes = values.iter().map(bytes_of).fold(0, usize::saturating_add);
        session.device.resize(&mut memory, bytes)?;
        let mut all_records = Vec::with_capacity(values.len());
        for value in &values {
            let count = 1 + tensors_of(value).len();
            all_records.push(session.worker.charge_records(count, 0)?);
        }

        // Each output takes its part of the charge along, into the session or into the reply.
        let mut packer = Packer::default();
        let mut outputs = Vec::new();
        let mut sent_charges = Vec::new();
        for (index, (value, records)) in values.into_iter().zip(all_records).enumerate() {
            let charges = TensorCharges {
                memory: memory.split(bytes_of(&value)),
                records,
            };
            if keep.get(index) == Some(&true) {
                outputs.push(session.keep_value(KeptValue { value, charges }));
            } else {
                sent_charges.push(charges);
                outputs.push(packer.value(&value)?);
            }
        }
        let kind = reply::Kind::Ran(proto::Ran {
            outputs,
            busy_nanos: busy.as_nanos() as u64,
        });
        Ok(PackedReply {
            kind,
            packer,
            held: Some(Box::new(sent_charges)),
        })
    }

    fn is_expected_to_be_quick(&self) -> bool {
        let Some(resources) = &*lock(&self.resources) else {
            return false;
        };
        let needs = resources.program.cached_needs(&self.sizes);
        needs.is_some_and(|needs| needs.is_quick)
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
        if self.is_expected_to_be_quick() {
            return self.compute_on(None, work);
        }
        let mut request = self.session.worker.pool.acquire(self.priority);
        if let Some(deadline) = self.deadline {
            request = request.with_deadline(deadline);
        }
        request.spawn(move |seat| self.compute_on(Some(seat), work));
    }

    fn finished(
        self: Arc<Self>,
        _: usize,
        operands: Operands,
        result: Result<()>,
        busy: Option<Duration>,
    ) {
        let Some(resources) = lock(&self.resources).take() else {
            return;
        };
        let call = resources.call;
        let program = resources.program;
        let busy = busy.unwrap_or_else(|| call.arrived.elapsed());
        if result.is_ok() {
            program.note_time(&self.sizes, busy);
        }

        // The device keeps the arena for later runs. One that could not be charged must not stay.
        if let Some(charge) = resources.arena_charge {
            lock(&program.idle_arenas).push(charge);
        } else if let Some(needs) = program.cached_needs(&self.sizes)
            && needs.arena_bytes.is_none()
        {
            program.trim();
        }

        // Free all that can be freed before the client hears of the end, and asks for more.
        drop(program);
        drop(resources.input_charges);
        drop(resources.kept_inputs);
        drop(operands.inputs);
        let output_charge = resources.output_charge;
        let answer = match result {
            Ok(()) => self.deliver(operands.outputs, &resources.keep, output_charge, busy),
            Err(error) => {
                drop(operands.outputs);
                drop(output_charge);
                Err(error.into())
            }
        };
        call.answer(answer);
    }
}

/// The threads that a run computes on.
struct RunThreads<'a> {
    seat: Option<&'a Seat<'a>>,
    run: &'a RemoteRun,
    /// Whether the run's memory could be charged. If not, it fails at its first checkpoint.
    reservation: Result<()>,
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
        self.reservation.clone()?;
        if let Some(seat) = self.seat {
            seat.checkpoint();
        }
        self.run.check_not_stopped()
    }
}
