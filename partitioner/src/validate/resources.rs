//! The rules that hold a plan against the devices.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use crate::device::{backends, devices_of};
use crate::error::unknown;
use crate::{DeviceSpec, Error, Outline, Result};

const DEFAULT_PEER_INPUTS: usize = 256;

/// The partitions on one logical device.
struct Tenants<'a> {
    id: usize,
    outlines: Vec<&'a Outline>,
    /// The physical device that one of them names.
    pinned: Option<&'a str>,
}

impl Tenants<'_> {
    fn backend(&self) -> &str {
        &self.outlines[0].backend
    }

    fn sum(&self, amount: impl Fn(&Outline) -> usize) -> usize {
        self.outlines
            .iter()
            .fold(0, |sum, outline| sum.saturating_add(amount(outline)))
    }
}

/// Groups partitions by logical device, refusing what would make a group meaningless.
fn tenants<'a>(outlines: &'a [Outline], devices: &[DeviceSpec]) -> Result<Vec<Tenants<'a>>> {
    let mut logical: BTreeMap<usize, Tenants<'a>> = BTreeMap::new();
    let mut pins: HashMap<&str, usize> = HashMap::new();
    for outline in outlines {
        let refuse =
            |problem: String| Error::Settings(format!("partition {:?}: {problem}", outline.name));
        check_alone(outline, devices).map_err(refuse)?;
        for &id in &outline.logical_devices {
            let tenants = logical.entry(id).or_insert(Tenants {
                id,
                outlines: Vec::new(),
                pinned: None,
            });
            if tenants
                .outlines
                .last()
                .is_some_and(|&last| std::ptr::eq(last, outline))
            {
                return Err(refuse(format!("logical device {id} is listed twice")));
            }
            tenants.outlines.push(outline);
            if tenants.backend() != outline.backend {
                let (first, second) = (tenants.backend().to_owned(), outline.backend.clone());
                return Err(Error::MixedBackends {
                    device: id,
                    first,
                    second,
                });
            }
            let Some(name) = outline.device() else {
                continue;
            };
            if let Some(other) = tenants.pinned.replace(name).filter(|&other| other != name) {
                return Err(refuse(format!(
                    "logical device {id} cannot be both {other:?} and {name:?}"
                )));
            }
            if let Some(other) = pins.insert(name, id).filter(|&other| other != id) {
                return Err(refuse(format!(
                    "device {name:?} cannot be both logical device {other} and {id}"
                )));
            }
        }
    }
    Ok(logical.into_values().collect())
}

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
    match devices
        .iter()
        .find(|device| device.name() == name)
        .map(|device| device.backend().name())
    {
        None => Err(unknown(
            "device",
            name,
            devices.iter().map(DeviceSpec::name),
        )),
        Some(backend) if backend == outline.backend => Ok(()),
        Some(backend) => Err(format!(
            "device {name:?} has backend {backend:?}, not {:?}",
            outline.backend
        )),
    }
}

/// Checks that each partition names a known backend (and device, if any), that no logical device
/// spans two backends, and that no backend has more logical devices than physical ones.
pub fn count(outlines: &[Outline], devices: &[DeviceSpec]) -> Result<()> {
    let logical = tenants(outlines, devices)?;
    for backend in backends(devices).into_iter().map(|backend| backend.name()) {
        let need = logical
            .iter()
            .filter(|tenants| tenants.backend() == backend)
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
    let mut logical = tenants(outlines, devices)?;
    let need = |tenants: &Tenants<'_>| tenants.sum(|outline| outline.bytes(slots));
    logical.sort_by_cached_key(|tenants| (tenants.pinned.is_none(), Reverse(need(tenants))));
    for backend in backends(devices).into_iter().map(|backend| backend.name()) {
        // If any matching fits, then pairing the largest with the largest does.
        let mut free = devices_of(devices, backend);
        let largest = free[0].capacity();
        for tenants in logical
            .iter()
            .filter(|tenants| tenants.backend() == backend)
        {
            let index = free
                .iter()
                .position(|device| tenants.pinned.is_none_or(|name| name == device.name()));
            // Running out of devices is for `count` to report.
            let limit = index.map_or(largest, |index| free.remove(index).capacity());
            if let Some(outline) = tenants
                .outlines
                .iter()
                .find(|outline| outline.bytes(slots) > limit)
            {
                let what = format!("partition {:?}", outline.name);
                return Err(Error::OutOfMemory {
                    what,
                    needed: outline.bytes(slots),
                    limit,
                });
            }
            if need(tenants) > limit {
                let what = format!(
                    "logical device {}, with its {} partitions,",
                    tenants.id,
                    tenants.outlines.len()
                );
                return Err(Error::OutOfMemory {
                    what,
                    needed: need(tenants),
                    limit,
                });
            }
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
    for tenants in tenants(outlines, devices)? {
        let backend = devices
            .iter()
            .map(DeviceSpec::backend)
            .find(|backend| backend.name() == tenants.backend());
        let limit = backend
            .and_then(|backend| backend.peer_input_limit)
            .or(peer_transfers.then_some(DEFAULT_PEER_INPUTS));
        let need = tenants.sum(|outline| outline.producers.len().saturating_mul(slots));
        if let Some(limit) = limit.filter(|&limit| need > limit) {
            return Err(Error::PeerInputs {
                device: tenants.id,
                needed: need,
                limit,
            });
        }
    }
    Ok(())
}
