//! One of a worker's devices, with its memory budget.

use std::sync::{Arc, Weak};

use tindra_backend::device::{Device, DeviceInfo};
use tindra_backend::{Backend, Result};
use tindra_pool::memory::{Charge, MemoryBudget, release_freed_memory};

use super::program::ServedProgram;
use crate::sync::{Mutex, lock};
use crate::wire::proto;

/// How much freed memory the allocator may keep, beyond a device's limit.
const ALLOCATOR_SLACK: usize = 8 << 20;

pub struct ServedDevice {
    pub inner: Arc<dyn Device>,
    pub backend: Arc<dyn Backend>,
    pub budget: Arc<MemoryBudget>,
    info: DeviceInfo,
    /// The programs of all sessions, whose idle memory can be taken back.
    programs: Mutex<Vec<Weak<ServedProgram>>>,
}

impl ServedDevice {
    /// `default_limit` bounds its memory if the device states no limit of its own.
    pub fn start(device: Arc<dyn Device>, default_limit: usize) -> Result<Arc<Self>> {
        device
            .start()
            .map_err(|error| error.at(format_args!("device {:?}", device.name())))?;
        let backend = device.backend();
        let info = device.info();
        let budget = MemoryBudget::new(info.memory().unwrap_or(default_limit));
        Ok(Arc::new(Self {
            inner: device,
            backend,
            budget,
            info,
            programs: Mutex::default(),
        }))
    }

    /// Whether it states a limit of its own.
    pub fn is_limited(&self) -> bool {
        self.info.memory().is_some()
    }

    pub fn describe(&self) -> proto::Device {
        let (operations_per_second, bytes_per_second) = self.info.speed().unwrap_or_default();
        proto::Device {
            name: self.inner.name().to_owned(),
            backend: self.backend.name().to_owned(),
            memory: self.info.memory().map(|bytes| bytes as u64),
            memory_in_use: self.budget.used() as u64,
            can_stop: self.info.can_stop(),
            wants_fixed_shapes: self.backend.wants_fixed_shapes(),
            operations_per_second,
            bytes_per_second,
        }
    }

    pub fn register(&self, program: &Arc<ServedProgram>) {
        let mut programs = lock(&self.programs);
        // Sweeping only when the list would have to grow keeps the mean cost constant.
        if programs.len() == programs.capacity() {
            programs.retain(|other| other.strong_count() > 0);
        }
        programs.push(Arc::downgrade(program));
    }

    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        let charge = self.budget.charge(bytes)?;
        self.make_room();
        Ok(charge)
    }

    pub fn resize(&self, charge: &mut Charge, bytes: usize) -> Result<()> {
        let grows = bytes > charge.bytes();
        charge.resize(bytes)?;
        if grows {
            self.make_room();
        }
        Ok(())
    }

    /// Makes sure that what has just been charged or lent is really free, by taking back the
    /// programs' idle arenas and what the allocator has kept.
    pub fn make_room(&self) {
        if self.budget.is_overdrawn() {
            let programs = lock(&self.programs).clone();
            for program in programs.iter().filter_map(Weak::upgrade) {
                program.trim();
            }
        }
        if self.budget.is_time_to_release(ALLOCATOR_SLACK) {
            release_freed_memory();
        }
    }
}
