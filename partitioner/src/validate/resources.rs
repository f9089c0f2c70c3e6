//! The rules that compare a plan with the devices.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use crate::device::{backends, devices_of};
use crate::error::unknown;
use crate::{DeviceSpec, Error, Outline, Result};

const DEFAULT_PEER_INPUTS: usize = 256;

/// The partitions on one logical device.
struct LogicalDevice<'a> {
    id: usize,
    outlines: Vec<&'a Outline>,
    /// The physical device that one of them names.
    pinned: Option<&'a str>,
}

impl LogicalDevice<'_> {
    fn backend(&self) -> &str {
        &self.outlines[0].backend
    }

    fn sum(&self, amount: impl Fn(&Outline) -> usize) -> usize {
        self.outlines
            .iter()
            .fold(0, |sum, outline| sum.saturating_add(amount(outline)))
    }

    fn bytes(&self, slots: usize) -> usize {
        self.sum(|outline| outline.bytes(slots))
    }

    /// Checks that its partitions fit in `limit` bytes. One that is too large alone is named.
    fn check_fit(&self, slots: usize, limit: usize) -> Result<()> {
        for outline in &self.outlines {
            let needed = outline.bytes(slots);
            if needed > limit {
                let what = format!("partition {:?}", outline.name);
                return Err(Error::OutOfMemory {
                    what,
                    needed,
                    limit,
                });
            }
        }
        let needed = self.bytes(slots);
        if needed > limit {
            let count = self.outlines.len();
            let what = format!("logical device {}, with its {count} partitions,", self.id);
            return Err(Error::OutOfMemory {
                what,
                needed,
                limit,
            });
        }
        Ok(())
    }
}

/// Groups partitions by logical device, refusing what would make a group meaningless.
fn logical_devices<'a>(
    outlines: &'a [Outline],
    devices: &[DeviceSpec],
) -> Result<Vec<LogicalDevice<'a>>> {
    let mut by_id: BTreeMap<usize, LogicalDevice<'a>> = BTreeMap::new();
    // By the name of a physical device: the logical one that stands for it.
    let mut pins: HashMap<&str, usize> = HashMap::new();
    for outline in outlines {
        let refuse =
            |problem: String| Error::Settings(format!("partition {:?}: {problem}", outline.name));
        check_alone(outline, devices).map_err(refuse)?;
        for &id in &outline.logical_devices {
            let logical = by_id.entry(id).or_insert(LogicalDevice {
                id,
                outlines: Vec::new(),
                pinned: None,
            });
            if let Some(&last) = logical.outlines.last()
                && std::ptr::eq(last, outline)
            {
                return Err(refuse(format!("logical device {id} is listed twice")));
            }
            logical.outlines.push(outline);
            if logical.backend() != outline.backend {
                return Err(Error::MixedBackends {
                    device: id,
                    first: logical.backend().to_owned(),
                    second: outline.backend.clone(),
                });
            }

            // Named physical devices and logical ones must pair one to one.
            let Some(name) = outline.device() else {
                continue;
            };
            if let Some(other) = logical.pinned
                && other != name
            {
                return Err(refuse(format!(
                    "logical device {id} cannot be both {other:?} and {name:?}"
                )));
            }
            if let Some(&other) = pins.get(name)
                && other != id
            {
                return Err(refuse(format!(
                    "device {name:?} cannot be both logical device {other} and {id}"
                )));
            }
            logical.pinned = Some(name);
            pins.insert(name, id);
        }
    }
    Ok(by_id.into_values().collect())
}

/// What can be checked of one partition, without the others.
fn check_alone(outline: &Outline, devices: &[DeviceSpec]) -> Result<(), String> {
    let backends = || devices.iter().map(|device| device.backend().name());
    if !backends().any(|name| name == outline.backend) {
        return Err(unknown("backend", &outline.backend, backends()));
    }
    if outline.logical_devices.is_empty() || outline.replication == 0 {
        return Err("it needs at least one logical device and one replica".into());
    }
    let Some(name) = outline.device() else {
        return Ok(());
    };
    let Some(device) = devices.iter().find(|device| device.name() == name) else {
        let known = devices.iter().map(DeviceSpec::name);
        return Err(unknown("device", name, known));
    };
    let backend = device.backend().name();
    if backend != outline.backend {
        return Err(format!(
            "device {name:?} has backend {backend:?}, not {:?}",
            outline.backend
        ));
    }
    Ok(())
}

/// Checks that each partition names a known backend (and device, if any), that no logical device
/// spans two backends, and that no backend has more logical devices than physical ones.
pub fn count(outlines: &[Outline], devices: &[DeviceSpec]) -> Result<()> {
    let all_logical = logical_devices(outlines, devices)?;
    for backend in backends(devices).into_iter().map(|backend| backend.name()) {
        let need = all_logical
            .iter()
            .filter(|logical| logical.backend() == backend)
            .count();
        let limit = devices_of(devices, backend).len();
        if need > limit {
            return Err(Error::Count {
                backend: backend.to_owned(),
                needed: need,
                limit,
            });
        }
    }
    Ok(())
}

/// Checks that each logical device's footprints, with their replicas, fit a physical device of its
/// own. A partition without a footprint counts as empty.
pub fn memory(outlines: &[Outline], devices: &[DeviceSpec], slots: usize) -> Result<()> {
    let mut all_logical = logical_devices(outlines, devices)?;

    // Those that name their device take it first. For the others, if any matching fits, then
    // pairing the largest with the largest does.
    all_logical
        .sort_by_cached_key(|logical| (logical.pinned.is_none(), Reverse(logical.bytes(slots))));
    for backend in backends(devices).into_iter().map(|backend| backend.name()) {
        let mut free = devices_of(devices, backend);
        let largest = free[0].capacity();
        for logical in all_logical
            .iter()
            .filter(|logical| logical.backend() == backend)
        {
            let index = free
                .iter()
                .position(|device| logical.pinned.is_none_or(|name| name == device.name()));
            let limit = match index {
                Some(index) => free.remove(index).capacity(),
                // Running out of devices is for `count` to report.
                None => largest,
            };
            logical.check_fit(slots, limit)?;
        }
    }
    Ok(())
}

/// Checks that on each logical device, the inputs from other partitions times the slots stay within
/// its backend's limit.
pub fn peer_inputs(
    outlines: &[Outline],
    devices: &[DeviceSpec],
    slots: usize,
    peer_transfers: bool,
) -> Result<()> {
    for logical in logical_devices(outlines, devices)? {
        let backend = devices
            .iter()
            .map(DeviceSpec::backend)
            .find(|backend| backend.name() == logical.backend());
        let own_limit = backend.and_then(|backend| backend.peer_input_limit);
        let limit = match own_limit {
            Some(limit) => limit,
            None if peer_transfers => DEFAULT_PEER_INPUTS,
            None => continue,
        };
        let need = logical.sum(|outline| outline.producers.len().saturating_mul(slots));
        if need > limit {
            return Err(Error::PeerInputs {
                device: logical.id,
                needed: need,
                limit,
            });
        }
    }
    Ok(())
}
