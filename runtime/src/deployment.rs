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
use crate::error::{contained, guarded};
use crate::sync::{Mutex, lock};
use crate::{Error, Result, Route};

pub(crate) struct Deployment {
    pub(crate) ports: Arc<Ports>,
    /// In topological order.
    pub(crate) stages: Vec<Stage>,
    /// Where each of the network's inputs goes.
    pub(crate) inputs: Vec<Outlet>,
    /// The stage inputs that only tell a symbol's size.
    pub(crate) size_readers: Vec<(Symbol, Reader)>,
    /// The most that each symbol may be.
    pub(crate) sizes: Bindings,
    /// The symbols that a backend has compiled in.
    pub(crate) fixed_symbols: Vec<Symbol>,
    pub(crate) resident: bool,
    pub(crate) peer: bool,
    /// How many requests can be in flight.
    pub(crate) max_slots: usize,
    pub(crate) idle_slots: Mutex<VecDeque<Slot>>,
    /// Taken on unloading, which must not wait for the last stray reference to the deployment.
    pub(crate) holdings: Mutex<Option<Holdings>>,
}

pub(crate) struct Holdings {
    /// One for each stage.
    pub(crate) programs: Vec<Arc<dyn Program>>,
    pub(crate) _reservation: Reservation,
}

/// A partition, loaded.
pub(crate) struct Stage {
    pub(crate) outline: Outline,
    pub(crate) signature: Arc<Signature>,
    pub(crate) sites: Vec<Site>,
    /// One for each input.
    pub(crate) sources: Vec<Source>,
    /// How many of the inputs come from other stages.
    pub(crate) awaited: usize,
    pub(crate) outputs: Vec<Outlet>,
    pub(crate) has_effect: bool,
    /// What one request may take on a device, if that is limited.
    pub(crate) slot_bytes: Option<usize>,
    pub(crate) reserved_bytes: usize,
    pub(crate) estimated_seconds: f64,
}

impl Stage {
    /// The bytes of inputs, outputs and scratch that a request of these sizes would take, if that
    /// can be told.
    fn slot_bytes_at(&self, program: &dyn Program, sizes: &Bindings) -> Option<usize> {
        let mut ports = self
            .signature
            .inputs()
            .iter()
            .chain(self.signature.outputs());
        let arena = guarded(|| program.memory(sizes)).ok()?.arena();
        ports.try_fold(arena, |sum, port| {
            Some(sum.saturating_add(port.ty().tensor().ok()?.bytes(sizes).ok()?))
        })
    }
}

/// The replicas of a stage on one device.
pub(crate) struct Site {
    pub(crate) device: usize,
    pub(crate) replicas: Vec<Box<dyn Instance>>,
    pub(crate) turn: AtomicUsize,
    /// For each of the host's devices, whether this one can copy values from it.
    pub(crate) reaches: Vec<bool>,
}

impl Site {
    pub(crate) fn next_replica(&self) -> &dyn Instance {
        match &self.replicas[..] {
            [only] => &**only,
            all => &*all[self.turn.fetch_add(1, Ordering::Relaxed) % all.len()],
        }
    }
}

/// Where one value goes.
#[derive(Clone, Default)]
pub(crate) struct Outlet {
    pub(crate) readers: Vec<Reader>,
    /// The network's outputs that it is.
    pub(crate) results: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(crate) struct Reader {
    pub(crate) stage: usize,
    pub(crate) input: usize,
}

/// The buffers of one request in flight: one berth for each stage.
pub(crate) type Slot = Vec<Berth>;

pub(crate) struct Berth {
    /// Away with the job while the stage runs.
    pub(crate) operands: Operands,
    pub(crate) site: usize,
    /// The site that a bound slot uses whenever its device is not lost.
    home: usize,
    pub(crate) needed: bool,
    pub(crate) missing_inputs: usize,
    pub(crate) launched: Option<Instant>,
}

impl Deployment {
    /// Whether slots keep their devices, which routes other than through the host need to know
    /// beforehand.
    pub(crate) fn binds_slots(&self) -> bool {
        self.resident || self.peer
    }

    /// The slot with this number, whose devices are dealt round-robin.
    pub(crate) fn new_slot(&self, number: usize) -> Slot {
        let berth = |stage: &Stage| Berth {
            operands: Operands::new(
                vec![Datum::default(); stage.sources.len()],
                stage.outputs.len(),
            ),
            site: 0,
            home: number % stage.sites.len(),
            needed: false,
            missing_inputs: 0,
            launched: None,
        };
        self.stages.iter().map(berth).collect()
    }

    /// Admission sees to it that a bound slot is idle. Those take turns; of the others, the warmest
    /// is used.
    pub(crate) fn take_slot(&self, devices: &Devices) -> Slot {
        if !self.binds_slots() {
            let idle = lock(&self.idle_slots).pop_back();
            return idle.unwrap_or_else(|| self.new_slot(0));
        }
        let idle = lock(&self.idle_slots).pop_front();
        let mut slot = idle.unwrap_or_else(|| self.new_slot(0));
        for (berth, stage) in slot.iter_mut().zip(&self.stages) {
            berth.site = berth.home;
            if stage.sites.len() > 1 && devices.all[stage.sites[berth.site].device].is_lost() {
                berth.site = devices.choose(stage.sites.iter().map(|site| site.device));
            }
        }
        slot
    }

    pub(crate) fn return_slot(&self, slot: Slot) {
        lock(&self.idle_slots).push_back(slot);
    }

    pub(crate) fn site(&self, slot: &Slot, stage: usize) -> &Site {
        &self.stages[stage].sites[slot[stage].site]
    }

    pub(crate) fn route(&self, devices: &Devices, slot: &Slot, from: usize, to: usize) -> Route {
        if !self.binds_slots() {
            return Route::Host;
        }
        let (from, to) = (self.site(slot, from), self.site(slot, to));
        if from.device == to.device && self.resident && devices.all[to.device].info.keeps_values() {
            Route::Resident
        } else if self.peer && to.reaches[from.device] {
            Route::Peer
        } else {
            Route::Host
        }
    }

    pub(crate) fn program(&self, stage: usize) -> Option<Arc<dyn Program>> {
        lock(&self.holdings)
            .as_ref()
            .map(|holdings| holdings.programs[stage].clone())
    }

    /// Refuses sizes beyond those that were planned for, or other than those that were compiled in.
    pub(crate) fn check_sizes(&self, sizes: &Bindings) -> Result<()> {
        for (symbol, planned) in self.sizes.iter() {
            let Some(size) = sizes.get(symbol).filter(|&size| size != planned) else {
                continue;
            };
            let problem = if self.fixed_symbols.contains(symbol) {
                format!("has {symbol} = {size}, but the model was compiled for exactly {planned}")
            } else if size > planned {
                self.check_memory(sizes)?;
                format!("has {symbol} = {size}, but the model was loaded for at most {planned}")
            } else {
                continue;
            };
            let has_symbol = |dims: &[Dim]| dims.iter().any(|dim| dim.as_symbol() == Some(symbol));
            let input = self
                .ports
                .signature
                .inputs()
                .iter()
                .find(|port| port.ty().shape().is_some_and(has_symbol));
            return Err(Error::input(input.map_or("", |port| port.name()), problem));
        }
        Ok(())
    }

    fn check_memory(&self, sizes: &Bindings) -> Result<()> {
        for (index, stage) in self.stages.iter().enumerate() {
            let Some((limit, program)) = stage.slot_bytes.zip(self.program(index)) else {
                continue;
            };
            if let Some(needed) = stage
                .slot_bytes_at(&*program, sizes)
                .filter(|&needed| needed > limit)
            {
                let what = format!(
                    "a request with {sizes}, in partition {:?},",
                    stage.outline.name()
                );
                return Err(Error::OutOfMemory {
                    what,
                    needed,
                    limit,
                });
            }
        }
        Ok(())
    }

    fn instances(&self) -> impl Iterator<Item = &dyn Instance> {
        self.stages
            .iter()
            .flat_map(|stage| &stage.sites)
            .flat_map(|site| &site.replicas)
            .map(|replica| &**replica)
    }

    pub(crate) fn release_idle_memory(&self) {
        let mut idle = lock(&self.idle_slots);
        let outputs = idle
            .iter_mut()
            .flatten()
            .flat_map(|berth| &mut berth.operands.outputs);
        let released: Vec<Datum> = outputs.map(std::mem::take).collect();
        drop(idle);
        drop(released);
        self.instances()
            .for_each(|instance| contained(|| instance.release_idle_memory()));
    }

    /// Frees everything. No request is in flight, and none follows.
    pub(crate) fn unload(&self) {
        let slots = std::mem::take(&mut *lock(&self.idle_slots));
        self.instances()
            .for_each(|instance| contained(|| instance.evict()));
        let holdings = lock(&self.holdings).take();
        contained(|| drop((slots, holdings)));
    }
}
