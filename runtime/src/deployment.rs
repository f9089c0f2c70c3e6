//! One version of a network as it is loaded: its stages, how they are wired, and its slots.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tindra_backend::Program;
use tindra_backend::device::{Datum, Instance, Operands};
use tindra_ir::{Bindings, Dim, Signature, Symbol};
use tindra_partitioner::{Outline, Source};

use crate::clock::Instant;
use crate::context::Ports;
use crate::devices::{Devices, Reservation};
use crate::error::{catch_panic, ignore_panic};
use crate::metering::MemoryPlan;
use crate::sync::{Mutex, lock};
use crate::{Error, Result, Route};

/// One version of a network, loaded. Each partition of its graph is a [`Stage`].
pub(crate) struct Deployment {
    pub(crate) ports: Arc<Ports>,
    /// In topological order.
    pub(crate) stages: Vec<Stage>,
    /// Where each of the network's inputs goes.
    pub(crate) inputs: Vec<Consumers>,
    /// The stage inputs that only tell a symbol's size.
    pub(crate) size_readers: Vec<(Symbol, StageInput)>,
    /// The most that each symbol may be.
    pub(crate) sizes: Bindings,
    /// The symbols that a backend has compiled in.
    pub(crate) fixed_symbols: Vec<Symbol>,
    /// Whether values between stages on one device stay there.
    pub(crate) resident: bool,
    /// Whether values go directly between devices that reach each other.
    pub(crate) peer: bool,
    /// How many requests can be in flight.
    pub(crate) max_slots: usize,
    /// See [`most_runs`](crate::batching::most_runs).
    pub(crate) most_runs: Option<usize>,
    /// The most rows in a batch, or why there are no batches.
    pub(crate) max_rows: Result<usize>,
    pub(crate) idle_slots: Mutex<VecDeque<Slot>>,
    /// Taken on unloading, which must not wait for the last stray reference to the deployment.
    pub(crate) resources: Mutex<Option<DeviceResources>>,
}

/// What keeps memory in use until the deployment is unloaded.
pub(crate) struct DeviceResources {
    /// One for each stage.
    pub(crate) programs: Vec<Arc<dyn Program>>,
    pub(crate) _reservation: Reservation,
}

/// A partition, loaded.
pub(crate) struct Stage {
    pub(crate) outline: Outline,
    pub(crate) signature: Arc<Signature>,
    /// One for each device that it is loaded on.
    pub(crate) replica_sets: Vec<ReplicaSet>,
    /// One for each input.
    pub(crate) sources: Vec<Source>,
    /// How many of the inputs come from other stages.
    pub(crate) awaited: usize,
    pub(crate) outputs: Vec<Consumers>,
    /// Whether it must run even if nobody reads its outputs.
    pub(crate) has_effect: bool,
    /// What one request may take on a device, if that is limited.
    pub(crate) memory: Option<Arc<MemoryPlan>>,
    pub(crate) reserved_bytes: usize,
    pub(crate) estimated_seconds: f64,
}

impl Stage {
    /// The position of the replica set whose device is the best to run on now.
    pub(crate) fn choose_replica_set(&self, devices: &Devices) -> usize {
        devices.choose(self.replica_sets.iter().map(|set| set.device))
    }

    /// The bytes of inputs, outputs and scratch that a request of these sizes would take, if that
    /// can be told.
    fn slot_bytes_at(&self, program: &dyn Program, sizes: &Bindings) -> Option<usize> {
        let mut total = catch_panic(|| program.memory(sizes)).ok()?.arena();
        for port in self
            .signature
            .inputs()
            .iter()
            .chain(self.signature.outputs())
        {
            let tensor_type = port.ty().tensor().ok()?;
            total = total.saturating_add(tensor_type.bytes(sizes).ok()?);
        }
        Some(total)
    }
}

/// The replicas of a stage on one device.
pub(crate) struct ReplicaSet {
    pub(crate) device: usize,
    pub(crate) replicas: Vec<Arc<dyn Instance>>,
    /// Counts runs, so that the replicas take turns.
    pub(crate) turn: AtomicUsize,
    /// For each of the host's devices, whether this one can copy values from it.
    pub(crate) reaches: Vec<bool>,
}

impl ReplicaSet {
    /// The replica for the next run, round-robin.
    pub(crate) fn next_replica(&self) -> &Arc<dyn Instance> {
        if let [only] = &self.replicas[..] {
            return only;
        }
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        &self.replicas[turn % self.replicas.len()]
    }
}

/// Where one value goes.
#[derive(Clone, Default)]
pub(crate) struct Consumers {
    pub(crate) readers: Vec<StageInput>,
    /// The positions of the network's outputs that return this value.
    pub(crate) results: Vec<usize>,
}

/// One input of one stage.
#[derive(Clone, Copy)]
pub(crate) struct StageInput {
    pub(crate) stage: usize,
    pub(crate) input: usize,
}

/// The buffers of one request in flight: one state for each stage.
pub(crate) type Slot = Vec<StageState>;

/// How far one request has got with one stage.
pub(crate) struct StageState {
    /// Moved into the device's job while the stage runs.
    pub(crate) operands: Operands,
    /// Where it runs, as an index into [`Stage::replica_sets`].
    pub(crate) replica_set: usize,
    /// The replica set that a bound slot uses whenever its device is not lost.
    home: usize,
    /// Whether this request has to run the stage at all.
    pub(crate) needed: bool,
    /// The inputs that other stages have yet to deliver.
    pub(crate) missing_inputs: usize,
    pub(crate) launched: Option<Instant>,
}

impl Deployment {
    /// Whether each slot is *bound* to one device for each stage. Resident and peer transfers need
    /// that, because a value's producer must know where its readers will run.
    pub(crate) fn binds_slots(&self) -> bool {
        self.resident || self.peer
    }

    /// The slot with this number, whose devices are assigned round-robin.
    pub(crate) fn new_slot(&self, number: usize) -> Slot {
        let stage_state = |stage: &Stage| StageState {
            operands: Operands::new(
                vec![Datum::default(); stage.sources.len()],
                stage.outputs.len(),
            ),
            replica_set: 0,
            home: number % stage.replica_sets.len(),
            needed: false,
            missing_inputs: 0,
            launched: None,
        };
        self.stages.iter().map(stage_state).collect()
    }

    /// Takes a slot for a request that has been admitted.
    pub(crate) fn take_slot(&self, devices: &Devices) -> Slot {
        if !self.binds_slots() {
            // The slot that was used last has the warmest memory.
            let idle = lock(&self.idle_slots).pop_back();
            return idle.unwrap_or_else(|| self.new_slot(0));
        }
        // Bound slots take turns, and so their devices do. Admission ensures that one is idle.
        let idle = lock(&self.idle_slots).pop_front();
        let mut slot = idle.unwrap_or_else(|| self.new_slot(0));
        for (state, stage) in slot.iter_mut().zip(&self.stages) {
            let home_device = &devices.all[stage.replica_sets[state.home].device];
            let has_alternative = stage.replica_sets.len() > 1;
            state.replica_set = if has_alternative && home_device.is_lost() {
                stage.choose_replica_set(devices)
            } else {
                state.home
            };
        }
        slot
    }

    /// Clears a slot of its request's values, and makes it idle.
    pub(crate) fn return_slot(&self, mut slot: Slot) {
        for (state, stage) in slot.iter_mut().zip(&self.stages) {
            state.operands.inputs.fill(Datum::default());
            // Host values between stages are kept, so that the next run can reuse their memory.
            // Results belong to the caller alone, and a slot has no room for unplanned sizes.
            let is_planned = stage
                .memory
                .as_ref()
                .is_none_or(|plan| plan.history.is_planned());
            for (output, consumers) in state.operands.outputs.iter_mut().zip(&stage.outputs) {
                let is_result = !consumers.results.is_empty();
                if is_result || !is_planned || matches!(output, Datum::Device(_)) {
                    *output = Datum::default();
                }
            }
        }
        lock(&self.idle_slots).push_back(slot);
    }

    /// Where the request in `slot` runs `stage`.
    pub(crate) fn replica_set(&self, slot: &Slot, stage: usize) -> &ReplicaSet {
        &self.stages[stage].replica_sets[slot[stage].replica_set]
    }

    /// How values get from the stage `from` to the stage `to`, for the request in `slot`.
    pub(crate) fn route(&self, devices: &Devices, slot: &Slot, from: usize, to: usize) -> Route {
        if !self.binds_slots() {
            return Route::Host;
        }
        let sender = self.replica_set(slot, from);
        let receiver = self.replica_set(slot, to);
        let is_same_device = sender.device == receiver.device;
        if is_same_device && self.resident && devices.all[receiver.device].info.keeps_values() {
            Route::Resident
        } else if self.peer && receiver.reaches[sender.device] {
            Route::Peer
        } else {
            Route::Host
        }
    }

    /// A stage's program, unless the deployment has been unloaded.
    pub(crate) fn program(&self, stage: usize) -> Option<Arc<dyn Program>> {
        lock(&self.resources)
            .as_ref()
            .map(|resources| resources.programs[stage].clone())
    }

    /// Refuses sizes beyond those that were planned for, or other than those that were compiled in.
    pub(crate) fn check_sizes(&self, sizes: &Bindings) -> Result<()> {
        for (symbol, planned) in self.sizes.iter() {
            let Some(size) = sizes.get(symbol) else {
                continue;
            };
            if size == planned {
                continue;
            }
            let problem = if self.fixed_symbols.contains(symbol) {
                format!("has {symbol} = {size}, but the model was compiled for exactly {planned}")
            } else if size > planned {
                // If memory is the obstacle, the number of bytes makes the better error.
                self.check_memory(sizes)?;
                format!("has {symbol} = {size}, but the model was loaded for at most {planned}")
            } else {
                continue;
            };
            return Err(Error::input(self.input_with(symbol), problem));
        }
        Ok(())
    }

    /// The name of the first input that has `symbol` as a dimension, or else an empty one.
    fn input_with(&self, symbol: &Symbol) -> &str {
        let has_symbol = |dims: &[Dim]| dims.iter().any(|dim| dim.as_symbol() == Some(symbol));
        let mut inputs = self.ports.signature.inputs().iter();
        let input = inputs.find(|port| port.ty().shape().is_some_and(has_symbol));
        input.map_or("", |port| port.name())
    }

    /// Refuses sizes at which some stage would need more memory than a slot has.
    fn check_memory(&self, sizes: &Bindings) -> Result<()> {
        for (index, stage) in self.stages.iter().enumerate() {
            if let Some(limit) = stage.memory.as_ref().map(|plan| plan.slot_bytes)
                && let Some(program) = self.program(index)
                && let Some(needed) = stage.slot_bytes_at(&*program, sizes)
                && needed > limit
            {
                let partition = stage.outline.name();
                let what = format!("a request with {sizes}, in partition {partition:?},");
                return Err(Error::OutOfMemory {
                    what,
                    needed,
                    limit,
                });
            }
        }
        Ok(())
    }

    /// Every replica of every stage.
    fn instances(&self) -> impl Iterator<Item = &dyn Instance> {
        self.stages
            .iter()
            .flat_map(|stage| &stage.replica_sets)
            .flat_map(|replica_set| &replica_set.replicas)
            .map(|replica| &**replica)
    }

    /// Frees the values that idle slots keep for reuse, and the working memory of every replica.
    pub(crate) fn release_idle_memory(&self) {
        let mut idle = lock(&self.idle_slots);
        let outputs = idle
            .iter_mut()
            .flatten()
            .flat_map(|stage_state| &mut stage_state.operands.outputs);
        let released: Vec<Datum> = outputs.map(std::mem::take).collect();
        // Dropping a value may run a device's code, so unlock first.
        drop(idle);
        drop(released);
        for instance in self.instances() {
            ignore_panic(|| instance.release_idle_memory());
        }
    }

    /// Frees everything. No request is in flight, and none follows.
    pub(crate) fn unload(&self) {
        let slots = std::mem::take(&mut *lock(&self.idle_slots));
        for instance in self.instances() {
            ignore_panic(|| instance.evict());
        }
        let resources = lock(&self.resources).take();
        ignore_panic(|| drop((slots, resources)));
    }
}
