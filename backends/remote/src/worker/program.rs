//! A program that a client has loaded, and what its earlier runs tell about the next.

use std::sync::Arc;
use std::time::Duration;

use tindra_backend::Program;
use tindra_backend::device::Instance;
use tindra_ir::{Bindings, Signature};
use tindra_pool::memory::{Charge, MemoryHistory};

use super::values::TensorCharges;
use crate::sync::{Mutex, lock};

/// After a run that took less than this, the next is done on the network thread, since handing it
/// to the pool and back would take longer.
const QUICK: Duration = Duration::from_micros(50);

pub struct ServedProgram {
    pub instance: Box<dyn Instance>,
    program: Arc<dyn Program>,
    pub signature: Signature,
    /// The bytes of the arena at the sizes that it was loaded for.
    pub planned_arena: usize,
    /// Whether the inputs' shapes alone decide how long a run takes.
    has_steady_time: bool,
    pub history: MemoryHistory,
    /// The sizes of the last run, and what a run of those sizes needs.
    last_run: Mutex<Option<(Bindings, RunNeeds)>>,
    /// The charges for the arenas that the device holds for later runs.
    pub idle_arenas: Mutex<Vec<Charge>>,
    _charges: TensorCharges,
}

/// What a run is known to take, at one set of sizes. What depends on data is left out.
#[derive(Clone, Copy)]
pub struct RunNeeds {
    pub arena_bytes: usize,
    pub output_bytes: usize,
    /// Whether it is expected to take less than [`QUICK`].
    pub is_quick: bool,
}

impl ServedProgram {
    pub fn new(
        instance: Box<dyn Instance>,
        program: Arc<dyn Program>,
        signature: Signature,
        planned_arena: usize,
        has_steady_time: bool,
        history: MemoryHistory,
        charges: TensorCharges,
    ) -> Self {
        Self {
            instance,
            program,
            signature,
            planned_arena,
            has_steady_time,
            history,
            last_run: Mutex::default(),
            idle_arenas: Mutex::default(),
            _charges: charges,
        }
    }

    /// Frees the arenas that no run is using.
    pub fn trim(&self) {
        // An arena that becomes idle in between is then freed but charged, and not the reverse.
        let charges = std::mem::take(&mut *lock(&self.idle_arenas));
        self.instance.release_idle_memory();
        drop(charges);
    }

    /// Takes the charge for what the device may have kept of a run's working memory.
    pub fn keep_idle(&self, charge: Charge) {
        if charge.bytes() > 0 {
            lock(&self.idle_arenas).push(charge);
        }
    }

    /// The needs of a run, if the last one had the same sizes.
    pub fn cached_needs(&self, sizes: &Bindings) -> Option<RunNeeds> {
        match &*lock(&self.last_run) {
            Some((last_sizes, needs)) if last_sizes == sizes => Some(*needs),
            _ => None,
        }
    }

    pub fn needs(&self, sizes: &Bindings) -> RunNeeds {
        if let Some(needs) = self.cached_needs(sizes) {
            return needs;
        }
        let output_bytes = self
            .signature
            .outputs()
            .iter()
            .filter_map(|port| port.ty().tensor().ok()?.bytes(sizes).ok())
            .fold(0, usize::saturating_add);
        let arena_bytes = self
            .program
            .memory(sizes)
            .map_or(0, |memory| memory.arena());
        let needs = RunNeeds {
            arena_bytes,
            output_bytes,
            is_quick: false,
        };
        *lock(&self.last_run) = Some((sizes.clone(), needs));
        needs
    }

    /// Notes how long a run kept the device busy.
    pub fn note_time(&self, sizes: &Bindings, busy: Duration) {
        if let Some((last_sizes, needs)) = &mut *lock(&self.last_run)
            && last_sizes == sizes
        {
            needs.is_quick = self.has_steady_time && busy < QUICK;
        }
    }
}

impl Drop for ServedProgram {
    fn drop(&mut self) {
        self.instance.evict();
    }
}
