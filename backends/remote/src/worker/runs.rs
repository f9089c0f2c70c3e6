//! A loaded program and its runs.
//!
//! A run's inputs are charged as they arrive. Its working memory and outputs are charged only when
//! a thread takes it up, so that a long queue costs little.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tindra_backend::device::{Datum, Instance, Job, Operands, Requester, Work};
use tindra_backend::{Error, Parallel, Program, Result, Run, Serial};
use tindra_ir::{Bindings, Signature, Value};
use tindra_pool::Seat;

use super::call::{Answer, Call};
use super::ledger::Charge;
use super::session::{self, Kept, Payment, Session};
use crate::stop::Stop;
use crate::sync::{Mutex, lock};
use crate::wire::proto::{self, Failure, reply, value};
use crate::wire::{Packer, Unpacker, size};

/// A run that took less than this is next done by the thread that talks, since handing it over and
/// back takes longer.
const QUICK: Duration = Duration::from_micros(50);

pub struct Loaded {
    instance: Box<dyn Instance>,
    program: Arc<dyn Program>,
    signature: Signature,
    /// The working memory at the sizes that it was loaded for.
    planned_arena: usize,
    is_steady: bool,
    /// What is known of the sizes that ran last.
    last: Mutex<Option<(Bindings, Needs)>>,
    /// The working memory that the device holds for later runs.
    idle: Mutex<Vec<Charge>>,
    _payment: Payment,
}

#[derive(Clone, Copy)]
struct Needs {
    /// `None` where it depends on data.
    arena: Option<usize>,
    outputs: usize,
    is_quick: bool,
}

impl Loaded {
    pub fn new(
        instance: Box<dyn Instance>,
        program: Arc<dyn Program>,
        signature: Signature,
        planned_arena: usize,
        is_steady: bool,
        _payment: Payment,
    ) -> Self {
        let (last, idle) = Default::default();
        Self {
            instance,
            program,
            signature,
            planned_arena,
            is_steady,
            last,
            idle,
            _payment,
        }
    }

    pub fn trim(&self) {
        self.instance.release_idle_memory();
        lock(&self.idle).clear();
    }

    fn known_needs(&self, sizes: &Bindings) -> Option<Needs> {
        lock(&self.last)
            .as_ref()
            .filter(|(last, _)| last == sizes)
            .map(|&(_, needs)| needs)
    }

    fn needs(&self, sizes: &Bindings) -> Needs {
        self.known_needs(sizes).unwrap_or_else(|| {
            let outputs = self
                .signature
                .outputs()
                .iter()
                .filter_map(|port| port.ty().tensor().ok()?.bytes(sizes).ok());
            let arena = self.program.memory(sizes).ok().map(|memory| memory.arena());
            let needs = Needs {
                arena,
                outputs: outputs.fold(0, usize::saturating_add),
                is_quick: false,
            };
            *lock(&self.last) = Some((sizes.clone(), needs));
            needs
        })
    }

    fn note_time(&self, sizes: &Bindings, busy: Duration) {
        if let Some((_, needs)) = lock(&self.last).as_mut().filter(|(last, _)| last == sizes) {
            needs.is_quick = self.is_steady && busy < QUICK;
        }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.instance.evict();
    }
}

pub fn start(call: Call, run: proto::Run, tensors: Unpacker, payment: Payment) {
    let (program, inputs, sizes, kept) = match bind(&call.session, &run, tensors) {
        Ok(bound) => bound,
        Err(failure) => return call.answer(Err(failure)),
    };
    let (session, stop) = (call.session.clone(), call.stop.clone());
    let deadline = run
        .timeout_micros
        .and_then(|micros| call.arrived.checked_add(Duration::from_micros(micros)));
    let limit = run
        .memory_limit
        .map_or(usize::MAX, size)
        .max(program.planned_arena)
        .min(session.station.ledger.limit);
    let (arena, outputs) = (None, session.station.ledger.open());
    let held = Held {
        call,
        program: program.clone(),
        keep: run.keep,
        inputs: (payment, kept),
        arena,
        outputs,
    };
    let running = Running {
        session,
        stop,
        priority: run.priority,
        deadline,
        sizes,
        held: Mutex::new(Some(held)),
    };
    let operands = Operands::new(
        inputs.into_iter().map(Datum::Host).collect(),
        program.signature.outputs().len(),
    );
    program
        .instance
        .run(Job::new(Arc::new(running), 0, operands).with_memory_limit(limit));
}

type Bound = (Arc<Loaded>, Vec<Value>, Bindings, Vec<Arc<Kept>>);

/// The program, its checked inputs, their sizes, and the kept values among them.
fn bind(session: &Session, run: &proto::Run, mut tensors: Unpacker) -> Result<Bound, Failure> {
    let (program, mut kept, mut sizes) =
        (session.program(run.program)?, Vec::new(), Bindings::new());
    let input = |input: &proto::Value| match &input.kind {
        Some(value::Kind::Kept(proto::Kept { handle, .. })) => session
            .value(*handle)
            .inspect(|found| kept.push(found.clone()))
            .map(|found| found.value.clone()),
        _ => Ok(tensors.value(input)?),
    };
    let inputs = run
        .inputs
        .iter()
        .map(input)
        .collect::<Result<Vec<_>, _>>()?;
    program.signature.bind(&inputs, &mut sizes)?;
    Ok((program, inputs, sizes, kept))
}

struct Running {
    session: Arc<Session>,
    stop: Arc<Stop>,
    priority: i32,
    deadline: Option<Instant>,
    sizes: Bindings,
    /// Taken when the run ends, so that its memory is free before the client hears of it.
    held: Mutex<Option<Held>>,
}

struct Held {
    call: Call,
    program: Arc<Loaded>,
    keep: Vec<bool>,
    inputs: (Payment, Vec<Arc<Kept>>),
    arena: Option<Charge>,
    outputs: Charge,
}

impl Running {
    fn check(&self) -> Result<()> {
        if self.is_stopped() {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }

    fn reserve(&self) -> Result<()> {
        self.check()?;
        let (station, mut held) = (&self.session.station, lock(&self.held));
        let Some(Held {
            program,
            arena,
            outputs,
            ..
        }) = &mut *held
        else {
            return Ok(());
        };
        let needs = program.needs(&self.sizes);
        station.resize(outputs, needs.outputs)?;
        let Some(needed) = needs.arena else {
            return Ok(());
        };
        let idle = arena.take().or_else(|| lock(&program.idle).pop());
        let arena = arena.insert(idle.unwrap_or_else(|| station.ledger.open()));
        station.resize(arena, needed.max(arena.bytes()))
    }

    fn compute_on(&self, seat: Option<&Seat<'_>>, work: Work) {
        work(&Run::new(&Threads {
            seat,
            running: self,
            reserved: self.reserve(),
        }));
    }

    /// Keeps some of the outputs and sends the rest. Nothing is kept unless all can be paid for.
    fn deliver(
        &self,
        outputs: Vec<Datum>,
        keep: &[bool],
        mut memory: Charge,
        busy: Duration,
    ) -> Result<Answer, Failure> {
        let on_host = |output| match output {
            Datum::Host(value) => Ok(value),
            Datum::Device(_) => Err(Error::Failed(
                "the device kept an output that it was to hand over".into(),
            )),
        };
        let (session, values) = (
            &self.session,
            outputs
                .into_iter()
                .map(on_host)
                .collect::<Result<Vec<_>>>()?,
        );
        session.station.resize(
            &mut memory,
            values
                .iter()
                .map(session::bytes)
                .fold(0, usize::saturating_add),
        )?;
        let records = values
            .iter()
            .map(|value| session.shared.record(1 + session::tensors(value).len(), 0));
        let records = records.collect::<Result<Vec<_>, _>>()?;

        let (mut packer, mut outputs, mut sent) = (Packer::default(), Vec::new(), Vec::new());
        for (index, (value, records)) in values.into_iter().zip(records).enumerate() {
            let payment = Payment {
                memory: memory.split(session::bytes(&value)),
                records,
            };
            outputs.push(if keep.get(index) == Some(&true) {
                session.keep(Kept { value, payment })
            } else {
                sent.push(payment);
                packer.value(&value)?
            });
        }
        let kind = reply::Kind::Ran(proto::Ran {
            outputs,
            busy_nanos: busy.as_nanos() as u64,
        });
        Ok(Answer {
            kind,
            packer,
            held: Some(Box::new(sent)),
        })
    }
}

impl Requester for Running {
    fn priority(&self) -> i32 {
        self.priority
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    fn is_stopped(&self) -> bool {
        self.stop.is_set()
            || self
                .deadline
                .is_some_and(|deadline| deadline <= Instant::now())
    }

    fn on_stop(&self, hook: Box<dyn FnOnce() + Send>) {
        self.stop.on_set(hook);
    }

    fn compute(self: Arc<Self>, _: usize, work: Work) {
        let needs = lock(&self.held)
            .as_ref()
            .and_then(|held| held.program.known_needs(&self.sizes));
        if needs.is_some_and(|needs| needs.is_quick) {
            return self.compute_on(None, work);
        }
        let threads = self.session.shared.pool.acquire(self.priority);
        let threads = self
            .deadline
            .into_iter()
            .fold(threads, tindra_pool::Request::with_deadline);
        threads.spawn(move |seat| self.compute_on(Some(seat), work));
    }

    fn finished(
        self: Arc<Self>,
        _: usize,
        operands: Operands,
        result: Result<()>,
        busy: Option<Duration>,
    ) {
        let Some(Held {
            call,
            program,
            keep,
            inputs,
            arena,
            outputs,
        }) = lock(&self.held).take()
        else {
            return;
        };
        let busy = busy.unwrap_or_else(|| call.arrived.elapsed());
        if result.is_ok() {
            program.note_time(&self.sizes, busy);
        }
        match arena {
            Some(arena) => lock(&program.idle).push(arena),
            // Working memory that could not be charged must not stay.
            None if program
                .known_needs(&self.sizes)
                .is_some_and(|needs| needs.arena.is_none()) =>
            {
                program.trim()
            }
            None => {}
        }
        drop((program, inputs, operands.inputs));
        call.answer(
            result
                .map_err(Into::into)
                .and_then(|()| self.deliver(operands.outputs, &keep, outputs, busy)),
        );
    }
}

/// What a run computes on. One whose memory could not be had fails at its first checkpoint.
struct Threads<'a> {
    seat: Option<&'a Seat<'a>>,
    running: &'a Running,
    reserved: Result<()>,
}

impl Parallel for Threads<'_> {
    /// The same with or without a seat, so that a program's plan stays valid.
    fn threads(&self) -> usize {
        self.running.session.shared.pool.threads()
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        let running = self.running;
        let unless_stopped = move |piece, lane| {
            if !running.is_stopped() {
                work(piece, lane);
            }
        };
        match self.seat {
            Some(seat) => seat.for_each(pieces, &unless_stopped),
            None => Serial.for_each(pieces, &unless_stopped)?,
        }
        running.check()
    }

    fn checkpoint(&self) -> Result<()> {
        self.reserved.clone()?;
        self.seat.inspect(|seat| seat.checkpoint());
        self.running.check()
    }
}
