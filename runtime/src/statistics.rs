//! What a host reports of itself.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Error, Result};

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It has its outputs.
    Succeeded,
    /// A device or a kernel failed.
    Failed,
    /// The queue was full, or there was no such network.
    Refused,
    /// Its inputs, or the outputs that it asked for, did not suit the network.
    Invalid,
    /// Its deadline passed.
    TimedOut,
    /// It was cancelled.
    Cancelled,
}

impl Outcome {
    /// The outcome of a request whose inputs were valid.
    pub(crate) fn of(result: &Result<()>) -> Self {
        match result {
            Ok(()) => Self::Succeeded,
            Err(Error::QueueFull | Error::NotFound(_) | Error::ShutDown) => Self::Refused,
            Err(Error::Timeout) => Self::TimedOut,
            Err(Error::Cancelled) => Self::Cancelled,
            Err(_) => Self::Failed,
        }
    }
}

/// How a value got from one partition to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// Through host memory.
    Host,
    /// It stayed on its device.
    Resident,
    /// From device to device.
    Peer,
}

/// A count for each [`Route`].
pub(crate) type RouteCounts = [u64; 3];

/// Durations, counted in buckets whose bounds double from 1 µs to over half an hour.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    counts: [u64; 32],
    sum: Duration,
}

impl Histogram {
    pub(crate) fn record(&mut self, duration: Duration) {
        // Bucket `n` holds the durations whose microseconds take `n` bits, and the last all longer
        // ones.
        let bits = u128::BITS - duration.as_micros().leading_zeros();
        let bucket = (bits as usize).min(self.counts.len() - 1);
        self.counts[bucket] += 1;
        self.sum = self.sum.saturating_add(duration);
    }

    /// How many durations it has seen.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Their sum.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Each bucket's exclusive upper bound and its count, shortest first. The last bound is
    /// [`Duration::MAX`].
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        let bounds = (0..self.counts.len() - 1)
            .map(|bit| Duration::from_micros(1 << bit))
            .chain([Duration::MAX]);
        bounds.zip(self.counts)
    }
}

/// The requests of a network or of a whole host. Counters and histograms only grow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub(crate) active: usize,
    pub(crate) queued: usize,
    pub(crate) runs: u64,
    pub(crate) outcomes: [u64; 6],
    pub(crate) routes: RouteCounts,
    pub(crate) waiting: Histogram,
    pub(crate) running: Histogram,
}

impl Tally {
    /// The requests that are running now. One that was stopped counts until its devices let go of
    /// it, and a batch counts as one.
    pub fn active(&self) -> usize {
        self.active
    }

    /// The requests that are waiting now.
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// How many runs have ended. A [batch](crate::Batching) is one run of several requests.
    pub fn runs(&self) -> u64 {
        self.runs
    }

    /// How many requests ended this way.
    pub fn count(&self, outcome: Outcome) -> u64 {
        self.outcomes[outcome as usize]
    }

    /// How many values took this route to a partition that reads them.
    pub fn transfers(&self, route: Route) -> u64 {
        self.routes[route as usize]
    }

    /// The time that accepted requests spent in the queue.
    pub fn waiting(&self) -> &Histogram {
        &self.waiting
    }

    /// The time from their leaving the queue to their end, which includes waiting for threads and
    /// devices.
    pub fn running(&self) -> &Histogram {
        &self.running
    }
}

/// One device of a host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStatistics {
    /// Its name.
    pub name: String,
    /// Its backend's name.
    pub backend: String,
    /// The bytes that networks may reserve, if that is limited.
    pub memory_limit: Option<usize>,
    /// The bytes that networks have reserved. Where sizes are unbounded, only weights are counted.
    pub memory_reserved: usize,
    /// The bytes that the device itself says it holds.
    pub memory_in_use: usize,
    /// The runs that it has been given and not finished.
    pub outstanding: usize,
    /// The runs that it has finished.
    pub runs: u64,
    /// The sum of their durations.
    pub busy: Duration,
}

/// A host at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Every request that it has seen.
    pub total: Tally,
    /// The requests of each network that is serving or being removed, over all its versions.
    pub networks: BTreeMap<String, Tally>,
    /// Its devices, in order.
    pub devices: Vec<DeviceStatistics>,
}
