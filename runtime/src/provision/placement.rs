//! Maps a plan's logical devices to physical ones, and reserves their memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use tindra_partitioner::{Partition, Plan};

use crate::devices::{Devices, HostDevice, Reservation};
use crate::sync::lock;
use crate::{Error, Result};

/// Where one partition goes.
pub(super) struct PartitionPlacement {
    /// One for each of its logical devices.
    pub(super) devices: Vec<usize>,
    /// On each of them.
    pub(super) bytes: usize,
}

/// A device as a plan imagines it, with what all its partitions need of the real one.
struct LogicalDevice<'a> {
    backend: &'a str,
    /// The name of the device that it must be, if a partition gives one.
    pinned: Option<&'a str>,
    bytes: usize,
}

impl LogicalDevice<'_> {
    /// The positions of the reachable devices that could be this one, if they have the memory.
    fn candidates(&self, devices: &Devices) -> Vec<usize> {
        let suits = |candidate: &HostDevice| {
            let has_name = self
                .pinned
                .is_none_or(|name| name == candidate.device.name());
            candidate.backend.name() == self.backend && has_name && !candidate.is_lost()
        };
        (0..devices.all.len())
            .filter(|&index| suits(&devices.all[index]))
            .collect()
    }
}

/// Gives each logical device, largest first, the emptiest device that fits and that this plan has
/// not taken.
///
/// The plan fitted when it was made, so this fails only if another network or a run has taken the
/// room since.
pub(super) fn reserve(
    devices: &Arc<Devices>,
    plan: &Plan,
) -> Result<(Reservation, Vec<PartitionPlacement>)> {
    let partition_bytes: Vec<usize> = plan
        .partitions()
        .iter()
        .map(|partition| bytes_of(partition, plan.slots()))
        .collect();
    let logical_devices = logical_devices(plan, &partition_bytes);
    // This calls the devices' own code, so it comes before the lock.
    let candidates: Vec<_> = logical_devices
        .iter()
        .map(|(_, logical)| logical.candidates(devices))
        .collect();

    // Choose and reserve under one lock, so that no other network takes the room in between.
    let mut reserved = lock(&devices.reserved);
    let mut physical = BTreeMap::new();
    let mut claims = Vec::new();
    let mut taken = vec![false; devices.all.len()];
    for ((id, logical), candidates) in logical_devices.iter().zip(candidates) {
        let free = |device: usize| devices.all[device].free().unwrap_or(usize::MAX);
        // Devices without a limit have equally much free, and then what is on them decides.
        let fullness = |&device: &usize| {
            (
                Reverse(free(device)),
                reserved[device].bytes,
                reserved[device].networks,
            )
        };
        let emptiest = candidates
            .into_iter()
            .filter(|&device| !taken[device])
            .min_by_key(fullness);
        let device = match emptiest {
            Some(device) if free(device) >= logical.bytes => device,
            _ => {
                return Err(Error::OutOfMemory {
                    what: format!("logical device {id} of backend {:?}", logical.backend),
                    needed: logical.bytes,
                    limit: emptiest.map_or(0, free),
                });
            }
        };
        taken[device] = true;
        physical.insert(*id, device);
        claims.push((device, logical.bytes));
    }
    let reservation = devices.claim(&mut reserved, claims)?;
    drop(reserved);

    let mut placements = Vec::new();
    for (partition, bytes) in plan.partitions().iter().zip(partition_bytes) {
        let ids = partition.outline().logical_devices();
        let devices = ids.iter().map(|id| physical[id]).collect();
        placements.push(PartitionPlacement { devices, bytes });
    }
    Ok((reservation, placements))
}

/// A plan's logical devices with their ids, in the order in which they choose: the pinned ones
/// first, and then the largest.
fn logical_devices<'a>(
    plan: &'a Plan,
    partition_bytes: &[usize],
) -> Vec<(usize, LogicalDevice<'a>)> {
    let mut by_id = BTreeMap::new();
    for (partition, &bytes) in plan.partitions().iter().zip(partition_bytes) {
        let outline = partition.outline();
        for &id in outline.logical_devices() {
            let logical = by_id.entry(id).or_insert(LogicalDevice {
                backend: outline.backend(),
                pinned: None,
                bytes: 0,
            });
            logical.pinned = logical.pinned.or(outline.device());
            logical.bytes = logical.bytes.saturating_add(bytes);
        }
    }
    let mut sorted: Vec<_> = by_id.into_iter().collect();
    sorted.sort_by_key(|(_, logical)| (logical.pinned.is_none(), Reverse(logical.bytes)));
    sorted
}

/// The bytes to reserve for a partition on each of its devices.
fn bytes_of(partition: &Partition, slots: Option<usize>) -> usize {
    let outline = partition.outline();
    match outline.footprint() {
        Some(footprint) => footprint.bytes(slots.unwrap_or(1), outline.replication()),
        // Nothing was measured because memory is unlimited. The weights still serve to spread
        // networks over the devices.
        None => partition.graph().constant_bytes(),
    }
}
