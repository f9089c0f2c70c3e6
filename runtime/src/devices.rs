//! A host's devices, with what it has reserved on each and how busy each is.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tindra_backend::Backend;
use tindra_backend::device::{Device, DeviceInfo};
use tindra_pool::memory::{Charge, MemoryBudget};

use crate::error::catch_panic;
use crate::sync::{Mutex, lock};
use crate::{DeviceStatistics, Error, Result};

pub(crate) struct Devices {
    pub(crate) all: Vec<HostDevice>,
    /// One lock for all, so that a network's reservations are made together or not at all.
    pub(crate) reserved: Mutex<Vec<Reserved>>,
    /// How often [`Self::choose`] has chosen, which serves as its clock.
    choices: AtomicU64,
}

/// What networks have reserved on one device.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reserved {
    pub(crate) bytes: usize,
    pub(crate) networks: usize,
}

/// A device that has started, with the host's counters for it.
pub(crate) struct HostDevice {
    pub(crate) device: Arc<dyn Device>,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) info: DeviceInfo,
    /// Present if its memory is limited. It counts what networks reserve and what runs borrow.
    pub(crate) budget: Option<Arc<MemoryBudget>>,
    /// Runs that have begun and not ended.
    outstanding: AtomicUsize,
    /// The value of [`Devices::choices`] when it was last chosen.
    last_chosen: AtomicU64,
    runs: AtomicU64,
    busy_nanos: AtomicU64,
}

impl HostDevice {
    pub(crate) fn error(&self, cause: tindra_backend::Error) -> Error {
        Error::on_device(self.device.name(), cause)
    }

    /// Whether the device is out of reach. A panic counts as yes: this is asked in the middle of a
    /// request's changes of state, which unwinding would leave half made.
    pub(crate) fn is_lost(&self) -> bool {
        catch_panic(|| Ok(self.device.is_lost())).unwrap_or(true)
    }

    pub(crate) fn run_began(&self) {
        self.outstanding.fetch_add(1, Relaxed);
    }

    pub(crate) fn run_ended(&self, busy: Duration) {
        self.outstanding.fetch_sub(1, Relaxed);
        self.runs.fetch_add(1, Relaxed);
        self.busy_nanos.fetch_add(busy.as_nanos() as u64, Relaxed);
    }

    /// The bytes that are still to be had, if memory is limited.
    pub(crate) fn free(&self) -> Option<usize> {
        self.budget.as_ref().map(|budget| budget.free())
    }
}

impl Devices {
    /// Checks that there are devices and that their names differ, and starts each.
    pub(crate) fn start(devices: Vec<Arc<dyn Device>>) -> Result<Self> {
        if devices.is_empty() {
            return Err(Error::Settings("a host needs at least one device".into()));
        }
        let mut names = HashSet::new();
        for device in &devices {
            let name = device.name();
            if !names.insert(name) {
                return Err(Error::Settings(format!("two devices are named {name:?}")));
            }
        }

        let start = |device: Arc<dyn Device>| {
            catch_panic(|| device.start()).map_err(|cause| Error::Device {
                device: device.name().to_owned(),
                cause,
            })?;
            let backend = device.backend();
            let info = device.info();
            Ok(HostDevice {
                backend,
                budget: info.memory().map(MemoryBudget::new),
                info,
                device,
                outstanding: AtomicUsize::new(0),
                last_chosen: AtomicU64::new(0),
                runs: AtomicU64::new(0),
                busy_nanos: AtomicU64::new(0),
            })
        };
        let all: Vec<_> = devices.into_iter().map(start).collect::<Result<_>>()?;
        Ok(Self {
            reserved: Mutex::new(vec![Reserved::default(); all.len()]),
            all,
            choices: AtomicU64::new(0),
        })
    }

    /// The position, among `candidates`, of the reachable device with the least outstanding work,
    /// and among those the least recently chosen.
    pub(crate) fn choose(&self, candidates: impl ExactSizeIterator<Item = usize>) -> usize {
        if candidates.len() == 1 {
            return 0;
        }
        let rank = |device: &HostDevice| {
            (
                device.is_lost(),
                device.outstanding.load(Relaxed),
                device.last_chosen.load(Relaxed),
            )
        };
        let best = candidates
            .map(|device| &self.all[device])
            .enumerate()
            .min_by_key(|(_, device)| rank(device));
        let Some((position, device)) = best else {
            return 0;
        };
        let choice = self.choices.fetch_add(1, Relaxed) + 1;
        device.last_chosen.store(choice, Relaxed);
        position
    }

    /// The error for a failed copy from the device `from` to the device `to`, or else to the host.
    pub(crate) fn copy_error(
        &self,
        from: usize,
        to: Option<usize>,
        cause: tindra_backend::Error,
    ) -> Error {
        // A copy to a peer is its receiver's work, but a sender that is lost is the cause.
        let culprit = match to {
            Some(receiver) if !self.all[from].is_lost() => receiver,
            _ => from,
        };
        self.all[culprit].error(cause)
    }

    /// Turns an error that says a network fits nowhere into one that names a lost device, if there
    /// is one. Plans leave out lost devices, so the network may fit once that is back.
    pub(crate) fn blame_lost_device(&self, error: Error) -> Error {
        let fits_nowhere = matches!(
            error,
            Error::OutOfMemory { .. } | Error::Partition(_) | Error::Unsupported(_)
        );
        if fits_nowhere && let Some(lost) = self.all.iter().find(|device| device.is_lost()) {
            return lost.error(tindra_backend::Error::Lost(format!("without it, {error}")));
        }
        error
    }

    /// Whether values can go from one device to another without passing through the host.
    pub(crate) fn are_peers(&self, from: usize, to: usize) -> bool {
        let sender = &self.all[from];
        let receiver = &self.all[to];
        let both_keep_values = sender.info.keeps_values() && receiver.info.keeps_values();
        from != to && both_keep_values && receiver.device.reaches(&*sender.device)
    }

    /// Claims memory on one device, for `what`.
    pub(crate) fn reserve(
        self: &Arc<Self>,
        device: usize,
        needed: usize,
        what: &str,
    ) -> Result<Reservation> {
        let target = &self.all[device];
        let mut reserved = lock(&self.reserved);
        if let Some(limit) = target.free()
            && needed > limit
        {
            drop(reserved);
            return Err(Error::OutOfMemory {
                what: format!("{what} on device {:?}", target.device.name()),
                needed,
                limit,
            });
        }
        self.claim(&mut reserved, vec![(device, needed)])
    }

    /// Records claims, each of a device and a number of bytes. They fitted a moment ago, so this
    /// fails only if a run has borrowed the memory since.
    pub(crate) fn claim(
        self: &Arc<Self>,
        reserved: &mut [Reserved],
        mut claims: Vec<(usize, usize)>,
    ) -> Result<Reservation> {
        let mut charges = Vec::new();
        for &(device, bytes) in &claims {
            let device = &self.all[device];
            if let Some(budget) = &device.budget {
                charges.push(budget.charge(bytes).map_err(|cause| device.error(cause))?);
            }
        }
        for (device, bytes) in &mut claims {
            let reserved = &mut reserved[*device];
            // On a device without a limit, nothing else keeps the sum from overflowing.
            *bytes = (*bytes).min(usize::MAX - reserved.bytes);
            reserved.bytes += *bytes;
            reserved.networks += 1;
        }
        Ok(Reservation {
            devices: self.clone(),
            claims,
            _charges: charges,
        })
    }

    pub(crate) fn statistics(&self) -> Vec<DeviceStatistics> {
        let reserved = lock(&self.reserved).clone();
        let describe = |(device, reserved): (&HostDevice, Reserved)| DeviceStatistics {
            name: device.device.name().to_owned(),
            backend: device.backend.name().to_owned(),
            memory_limit: device.info.memory(),
            memory_reserved: reserved.bytes,
            memory_in_use: device.device.memory_in_use(),
            outstanding: device.outstanding.load(Relaxed),
            runs: device.runs.load(Relaxed),
            busy: Duration::from_nanos(device.busy_nanos.load(Relaxed)),
        };
        self.all.iter().zip(reserved).map(describe).collect()
    }
}

/// One network's claim on devices' memory, which ends when it is dropped.
pub(crate) struct Reservation {
    devices: Arc<Devices>,
    /// Devices and their bytes.
    claims: Vec<(usize, usize)>,
    _charges: Vec<Charge>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut reserved = lock(&self.devices.reserved);
        for &(device, bytes) in &self.claims {
            reserved[device].bytes -= bytes;
            reserved[device].networks -= 1;
        }
    }
}
