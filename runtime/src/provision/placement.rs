//! Maps a plan's logical devices to physical ones, and reserves their memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use tindra_partitioner::{Partition, Plan};

use crate::devices::{Devices, Reservation};
use crate::sync::lock;
use crate::{Error, Result};

/// Where one partition goes.
pub(super) struct Placement {
    /// One for each of its logical devices.
    pub(super) devices: Vec<usize>,
    /// On each of them.
    pub(super) bytes: usize,
}

struct Logical<'a> {
    backend: &'a str,
    pinned: Option<&'a str>,
    bytes: usize,
}

/// Gives each logical device, largest first, the emptiest device that fits and that this plan has
/// not taken.
///
/// The plan fitted when it was made, so this fails only if another network has taken the room
/// since.
pub(super) fn reserve(
    devices: &Arc<Devices>,
    plan: &Plan,
) -> Result<(Reservation, Vec<Placement>)> {
    let bytes: Vec<usize> = plan
        .partitions()
        .iter()
        .map(|partition| bytes_of(partition, plan.slots()))
        .collect();
    let mut logical = BTreeMap::new();
    for (outline, &bytes) in plan.partitions().iter().map(Partition::outline).zip(&bytes) {
        for &id in outline.logical_devices() {
            let tenant = logical.entry(id).or_insert(Logical {
                backend: outline.backend(),
                pinned: None,
                bytes: 0,
            });
            tenant.pinned = tenant.pinned.or(outline.device());
            tenant.bytes = tenant.bytes.saturating_add(bytes);
        }
    }
    let mut logical: Vec<_> = logical.into_iter().collect();
    logical.sort_by_key(|(_, tenant)| (tenant.pinned.is_none(), Reverse(tenant.bytes)));
    let suitable = |tenant: &Logical<'_>| -> Vec<usize> {
        let suits = |&device: &usize| {
            let host = &devices.all[device];
            let is_named = tenant.pinned.is_none_or(|name| name == host.device.name());
            host.backend.name() == tenant.backend && is_named && !host.is_lost()
        };
        (0..devices.all.len()).filter(suits).collect()
    };
    let candidates: Vec<_> = logical.iter().map(|(_, tenant)| suitable(tenant)).collect();

    let mut reserved = lock(&devices.reserved);
    let (mut physical, mut claims) = (BTreeMap::new(), Vec::new());
    let mut taken = vec![false; devices.all.len()];
    for ((id, tenant), candidates) in logical.iter().zip(candidates) {
        let free = |device: usize| {
            devices.all[device]
                .free(reserved[device])
                .unwrap_or(usize::MAX)
        };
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
        let Some(device) = emptiest.filter(|&device| free(device) >= tenant.bytes) else {
            let what = format!("logical device {id} of backend {:?}", tenant.backend);
            return Err(Error::OutOfMemory {
                what,
                needed: tenant.bytes,
                limit: emptiest.map_or(0, free),
            });
        };
        taken[device] = true;
        physical.insert(*id, device);
        claims.push((device, tenant.bytes));
    }
    let reservation = devices.claim(&mut reserved, claims);
    drop(reserved);

    let place = |(partition, bytes): (&Partition, usize)| Placement {
        devices: partition
            .outline()
            .logical_devices()
            .iter()
            .map(|id| physical[id])
            .collect(),
        bytes,
    };
    Ok((
        reservation,
        plan.partitions().iter().zip(bytes).map(place).collect(),
    ))
}

/// The footprint if it was measured. Otherwise memory is unlimited, and the weights serve to spread
/// networks out.
fn bytes_of(partition: &Partition, slots: Option<usize>) -> usize {
    let (outline, weights) = (partition.outline(), || partition.graph().constant_bytes());
    outline.footprint().map_or_else(weights, |footprint| {
        footprint.bytes(slots.unwrap_or(1), outline.replication())
    })
}
