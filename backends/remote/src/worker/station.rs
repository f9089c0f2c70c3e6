//! One of a worker's devices, with the account of its memory.

use std::sync::{Arc, Weak};

use tindra_backend::device::{Device, DeviceInfo};
use tindra_backend::{Backend, Result};

use super::ledger::{Charge, Ledger};
use super::runs::Loaded;
use crate::sync::{Mutex, lock};
use crate::wire::proto;

pub struct Station {
    pub device: Arc<dyn Device>,
    pub backend: Arc<dyn Backend>,
    pub ledger: Arc<Ledger>,
    info: DeviceInfo,
    programs: Mutex<Vec<Weak<Loaded>>>,
}

impl Station {
    /// `share` is its limit if the device states none.
    pub fn start(device: Arc<dyn Device>, share: usize) -> Result<Arc<Self>> {
        device
            .start()
            .map_err(|error| error.at(format_args!("device {:?}", device.name())))?;
        let (backend, info) = (device.backend(), device.info());
        let ledger = Ledger::new(info.memory().unwrap_or(share));
        Ok(Arc::new(Self {
            device,
            backend,
            ledger,
            info,
            programs: Mutex::default(),
        }))
    }

    pub fn describe(&self) -> proto::Device {
        let (operations_per_second, bytes_per_second) = self.info.speed().unwrap_or_default();
        proto::Device {
            name: self.device.name().to_owned(),
            backend: self.backend.name().to_owned(),
            memory: self.info.memory().map(|bytes| bytes as u64),
            memory_in_use: self.ledger.used() as u64,
            can_stop: self.info.can_stop(),
            wants_fixed_shapes: self.backend.wants_fixed_shapes(),
            operations_per_second,
            bytes_per_second,
        }
    }

    pub fn register(&self, program: &Arc<Loaded>) {
        let mut programs = lock(&self.programs);
        if programs.len() == programs.capacity() {
            programs.retain(|other| other.strong_count() > 0);
        }
        programs.push(Arc::downgrade(program));
    }

    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        let mut charge = self.ledger.open();
        self.resize(&mut charge, bytes).map(|()| charge)
    }

    /// Idle working memory gives way, unless even that could not be enough.
    pub fn resize(&self, charge: &mut Charge, bytes: usize) -> Result<()> {
        charge.resize(bytes).or_else(|error| {
            if bytes > self.ledger.limit {
                return Err(error);
            }
            let programs = lock(&self.programs).clone();
            programs
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|program| program.trim());
            charge.resize(bytes)
        })
    }
}
