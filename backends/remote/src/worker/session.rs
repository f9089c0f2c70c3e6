//! The state of one client's session: its open requests, and the programs and values that the
//! worker keeps for it. [`dispatch`](super::dispatch) reads the requests that change this state.
//!
//! Programs and values are named by handles, which mean nothing outside their session.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use tindra_pool::memory::Charge;
use tokio::sync::Notify;
use tonic::Status;

use super::call::Call;
use super::device::ServedDevice;
use super::program::ServedProgram;
use super::server::WorkerState;
use super::values::{KeptValue, TensorCharges};
use crate::stop::StopSignal;
use crate::sync::{Mutex, lock};
use crate::wire::proto::{self, Failure, Reply, failure::Code};
use crate::wire::{Outbox, OutgoingMessage, Urgency};

/// What the record of a request, a tensor or a node counts as.
const RECORD_BYTES: usize = 1024;

/// One client's use of one device. Each open request holds the session, so what it keeps is freed
/// when the stream and the last request have ended.
pub struct Session {
    pub worker: Arc<WorkerState>,
    pub device: Arc<ServedDevice>,
    outbox: Arc<Outbox<Reply>>,
    state: Mutex<SessionState>,
    became_idle: Notify,
}

#[derive(Default)]
struct SessionState {
    /// The requests that have not been answered, by id, each with the signal that stops it.
    open_calls: HashMap<u64, Arc<StopSignal>>,
    programs: HashMap<u64, Arc<ServedProgram>>,
    values: HashMap<u64, Arc<KeptValue>>,
    /// Programs and values share one series of handles, which starts at 1.
    last_handle: u64,
}

impl SessionState {
    fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }
}

impl Session {
    pub fn new(
        worker: Arc<WorkerState>,
        device: Arc<ServedDevice>,
        outbox: Arc<Outbox<Reply>>,
    ) -> Self {
        Self {
            worker,
            device,
            outbox,
            state: Mutex::default(),
            became_idle: Notify::new(),
        }
    }

    /// Charges for memory that is neither tensors nor arenas: to the worker's allowance for that
    /// while there is room, and then to the device.
    pub fn charge_bookkeeping(&self, bytes: usize) -> tindra_backend::Result<Charge> {
        let allowed = self.worker.bookkeeping.charge(bytes);
        allowed.or_else(|_| self.device.charge(bytes))
    }

    /// Charges for the records of `count` requests, tensors or nodes, and for `extra_bytes`.
    pub fn charge_records(&self, count: usize, extra_bytes: usize) -> Result<Charge, Failure> {
        let bytes = count
            .saturating_mul(RECORD_BYTES)
            .saturating_add(extra_bytes);
        self.charge_bookkeeping(bytes).map_err(|_| {
            let problem = "the worker holds too many requests, tensors and nodes";
            Failure::new(Code::TooLarge, problem)
        })
    }

    /// Charges for so many `tensors` that take `bytes` together. One more record is charged for the
    /// request or handle that they belong to.
    pub fn charge_tensors(&self, tensors: usize, bytes: usize) -> Result<TensorCharges, Failure> {
        Ok(TensorCharges {
            records: self.charge_records(1 + tensors, 0)?,
            memory: self.device.charge(bytes)?,
        })
    }

    /// Keeps a value under a new handle, and returns how the client refers to it.
    pub fn keep_value(&self, kept: KeptValue) -> proto::Value {
        let bytes = kept.charges.memory.bytes();
        let mut state = lock(&self.state);
        let handle = state.new_handle();
        state.values.insert(handle, Arc::new(kept));
        proto::Value::kept(handle, bytes)
    }

    /// Keeps a program, and returns its new handle.
    pub fn keep_program(&self, program: Arc<ServedProgram>) -> u64 {
        self.device.register(&program);
        let mut state = lock(&self.state);
        let handle = state.new_handle();
        state.programs.insert(handle, program);
        handle
    }

    pub fn value(&self, handle: u64) -> Result<Arc<KeptValue>, Failure> {
        let kept = lock(&self.state).values.get(&handle).cloned();
        kept.ok_or_else(|| {
            Failure::invalid(format!("the session keeps no value with handle {handle}"))
        })
    }

    pub fn program(&self, handle: u64) -> Result<Arc<ServedProgram>, Failure> {
        let program = lock(&self.state).programs.get(&handle).cloned();
        program.ok_or_else(|| {
            Failure::invalid(format!("the session has no program with handle {handle}"))
        })
    }

    /// Forgets a program or a value. Runs that use it keep it alive until they end.
    pub fn release(&self, handle: u64) -> Result<(), Failure> {
        let mut state = lock(&self.state);
        let program = state.programs.remove(&handle);
        let value = state.values.remove(&handle);
        // Dropping a program calls its device, which must not happen under the lock.
        drop(state);
        if program.is_none() && value.is_none() {
            return Err(Failure::invalid(format!(
                "the session has nothing with handle {handle}"
            )));
        }
        Ok(())
    }

    /// Opens a request. An id that is in use breaks the protocol, and so ends the session.
    pub fn begin_call(self: &Arc<Self>, id: u64, urgency: Urgency) -> Result<Call, Status> {
        let mut state = lock(&self.state);
        let Entry::Vacant(entry) = state.open_calls.entry(id) else {
            return Err(Status::invalid_argument(format!(
                "a request with id {id} is still open"
            )));
        };
        let stop = entry.insert(Arc::default()).clone();
        Ok(Call::new(self.clone(), id, urgency, stop))
    }

    /// Posts a request's reply, and closes the request.
    pub fn end_call(&self, id: u64, urgency: Urgency, reply: OutgoingMessage<Reply>) {
        // Both happen under one lock. So a client that has seen the reply can use the id again,
        // and the session is never idle while a reply has yet to be posted.
        let mut state = lock(&self.state);
        self.outbox.post(urgency, reply);
        let stop = state.open_calls.remove(&id);
        if state.open_calls.is_empty() {
            self.became_idle.notify_waiters();
        }
        // The signal's hooks may own anything, so they are dropped outside the lock.
        drop(state);
        drop(stop);
    }

    /// Tells a request to stop, if it is open.
    pub fn stop_call(&self, id: u64) {
        // A hook may end the call, which takes the lock.
        let stop = lock(&self.state).open_calls.get(&id).cloned();
        if let Some(stop) = stop {
            stop.set();
        }
    }

    pub fn stop_all_calls(&self) {
        let stops: Vec<_> = lock(&self.state).open_calls.values().cloned().collect();
        for stop in &stops {
            stop.set();
        }
    }

    /// Waits until no request is open.
    pub async fn until_idle(&self) {
        loop {
            // Subscribing before looking means that no notice is missed in between.
            let became_idle = self.became_idle.notified();
            if lock(&self.state).open_calls.is_empty() {
                return;
            }
            became_idle.await;
        }
    }
}
