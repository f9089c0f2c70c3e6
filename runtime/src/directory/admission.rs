//! Who runs, who waits and who is refused.
//!
//! A request runs when the host's limits, its network's limits and its version's slots all have
//! room, and for a network that batches the threads too. Every change starts the waiters that it
//! makes room for, so a new request that can run overtakes nobody.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Directory, NetworkEntry, NetworkId, NetworkVersion};
use crate::clock::Instant;
use crate::deployment::Deployment;
use crate::request::HostRequest;
use crate::statistics::RouteCounts;
use crate::{Error, Outcome, RequestId, RequestLimits, Result, Tally};

/// Sorts by priority, then arrival.
pub(super) type QueueKey = (Reverse<i32>, RequestId);

fn queue_key(request: &HostRequest) -> QueueKey {
    (Reverse(request.priority), request.id)
}

/// The requests under one set of limits.
pub(super) struct Occupancy {
    pub(super) limits: RequestLimits,
    pub(super) tally: Tally,
    /// How many of each priority are running.
    running: BTreeMap<i32, usize>,
}

impl Occupancy {
    pub(super) fn new(limits: RequestLimits) -> Self {
        Self {
            limits,
            tally: Tally::default(),
            running: BTreeMap::new(),
        }
    }

    /// Whether the limits have room for another running request of this priority.
    fn can_run(&self, priority: i32) -> bool {
        if self.tally.active < self.limits.max_active {
            return true;
        }
        // The reserved places are only for a request that outranks a running one.
        let reserved_in_use = self.tally.active - self.limits.max_active;
        let lowest_running = self.running.keys().next();
        reserved_in_use < self.limits.reserved
            && lowest_running.is_some_and(|&lowest| priority > lowest)
    }

    fn can_queue(&self) -> bool {
        self.tally.queued < self.limits.max_queue
    }

    /// Counts a request as running.
    fn begin(&mut self, priority: i32) {
        self.tally.active += 1;
        *self.running.entry(priority).or_default() += 1;
    }

    /// Counts a request as no longer running, and adds its routes to the statistics.
    fn end(&mut self, priority: i32, report: &RunReport) {
        if let Some(count) = self.running.get_mut(&priority)
            && *count > 1
        {
            *count -= 1;
        } else {
            self.running.remove(&priority);
        }
        self.tally.active -= 1;
        self.tally.runs += 1;
        for (total, count) in self.tally.routes.iter_mut().zip(report.routes) {
            *total += count;
        }
    }
}

/// What admission let a request do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admitted {
    Running,
    Waiting,
}

/// What a request that ran has to report.
pub(crate) struct RunReport {
    pub(crate) started: Instant,
    pub(crate) ran: Duration,
    /// How long it kept devices busy, if that tells what its rows cost.
    pub(crate) busy: Option<Duration>,
    pub(crate) routes: RouteCounts,
}

impl NetworkEntry {
    /// The index of the version that has this deployment.
    fn position(&self, deployment: &Arc<Deployment>) -> usize {
        let found = self
            .versions
            .iter()
            .position(|version| Arc::ptr_eq(&version.deployment, deployment));
        found.expect("a version stays until its accepted requests release it")
    }

    /// Whether `version` has a free slot, and the network's limits have room.
    fn can_run(&self, version: &NetworkVersion, priority: i32) -> bool {
        let has_threads = version.deployment.most_runs.is_none_or(|most_runs| {
            let as_urgent = self.occupancy.running.range(priority..);
            as_urgent.map(|(_, count)| count).sum::<usize>() < most_runs
        });
        version.active < version.deployment.max_slots
            && has_threads
            && self.occupancy.can_run(priority)
    }
}

impl Directory {
    /// Gives a new request the current version of a network, which stays loaded until the request
    /// [releases](Self::release_version) it.
    pub(crate) fn accept(&mut self, id: NetworkId) -> Option<Arc<Deployment>> {
        let entry = self.entries.get_mut(&id)?;
        if entry.removing {
            return None;
        }
        let version = entry.versions.last_mut()?;
        version.accepted += 1;
        Some(version.deployment.clone())
    }

    /// Undoes [`Self::accept`]. An outdated version is unloaded when its last request releases it.
    pub(crate) fn release_version(&mut self, id: NetworkId, deployment: &Arc<Deployment>) {
        let (_, entry, at) = self.locate(id, deployment);
        entry.versions[at].accepted -= 1;
        let is_replaced = at + 1 < entry.versions.len();
        if entry.removing || is_replaced {
            self.drop_unused_versions(id);
        }
    }

    /// The host's occupancy, and the entry and position of a version that has accepted a request.
    pub(super) fn locate(
        &mut self,
        id: NetworkId,
        deployment: &Arc<Deployment>,
    ) -> (&mut Occupancy, &mut NetworkEntry, usize) {
        let entry = self
            .entries
            .get_mut(&id)
            .expect("a network stays until its accepted requests release it");
        let at = entry.position(deployment);
        (&mut self.occupancy, entry, at)
    }

    /// Counts a request's outcome for the host, and for its network if that still exists.
    pub(crate) fn count(&mut self, id: NetworkId, outcome: Outcome) {
        self.occupancy.tally.outcomes[outcome as usize] += 1;
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.occupancy.tally.outcomes[outcome as usize] += 1;
        }
    }

    /// Lets an accepted request run or wait, or returns `None` if there is room for neither. With
    /// `overflow`, the queue always has room.
    pub(crate) fn admit(&mut self, request: &Arc<HostRequest>, overflow: bool) -> Option<Admitted> {
        let (host, entry, at) = self.locate(request.network, &request.deployment);
        if host.can_run(request.priority) && entry.can_run(&entry.versions[at], request.priority) {
            self.begin(request);
            return Some(Admitted::Running);
        }
        let has_room = host.can_queue() && entry.occupancy.can_queue();
        if !has_room && !overflow {
            return None;
        }
        self.enqueue(request);
        Some(Admitted::Waiting)
    }

    pub(super) fn enqueue(&mut self, request: &Arc<HostRequest>) {
        let (host, entry, at) = self.locate(request.network, &request.deployment);
        host.tally.queued += 1;
        entry.occupancy.tally.queued += 1;
        entry.versions[at]
            .waiters
            .insert(queue_key(request), request.clone());
        self.backlogged.insert(request.network);
    }

    /// Lets a request wait for a network to be compiled, if fewer do so than the host could admit
    /// afterwards. With `overflow` there is always room.
    pub(crate) fn defer(&mut self, overflow: bool) -> Result<()> {
        let limits = self.occupancy.limits;
        if !overflow && self.deferrals >= limits.max_active.saturating_add(limits.max_queue) {
            return Err(Error::QueueFull);
        }
        self.deferrals += 1;
        Ok(())
    }

    pub(crate) fn end_deferral(&mut self) {
        self.deferrals -= 1;
    }

    /// Counts a request as running: on the host, in its network and in its version.
    fn begin(&mut self, request: &HostRequest) {
        let (host, entry, at) = self.locate(request.network, &request.deployment);
        host.begin(request.priority);
        entry.occupancy.begin(request.priority);
        entry.versions[at].active += 1;
    }

    /// Gives a running request's place to whoever is next, and releases its version.
    pub(crate) fn end(&mut self, request: &HostRequest, report: &RunReport) {
        self.vacate(request, report);
        self.release_after_run(request, report);
        self.start_waiters();
    }

    /// Counts a request as no longer running, and notes what its rows cost.
    pub(super) fn vacate(&mut self, request: &HostRequest, report: &RunReport) {
        let (host, entry, at) = self.locate(request.network, &request.deployment);
        host.end(request.priority, report);
        entry.occupancy.end(request.priority, report);
        let version = &mut entry.versions[at];
        version.active -= 1;
        let has_queued = report.started > request.submitted;
        if has_queued && let (Some(rows), Some(busy)) = (&request.rows, report.busy) {
            version.gains.record(&rows.kind, rows.count, busy);
        }
    }

    /// Adds a request's times to the statistics, and releases its version.
    pub(super) fn release_after_run(&mut self, request: &HostRequest, report: &RunReport) {
        let (host, entry, _) = self.locate(request.network, &request.deployment);
        for tally in [&mut host.tally, &mut entry.occupancy.tally] {
            tally.waiting.record(report.started - request.submitted);
            tally.running.record(report.ran);
        }
        self.release_version(request.network, &request.deployment);
    }

    /// Takes a request out of the queue and releases its version, if it is still waiting.
    pub(crate) fn withdraw(&mut self, request: &HostRequest, waited: Duration) {
        if self.dequeue(request).is_some() {
            let (host, entry, _) = self.locate(request.network, &request.deployment);
            host.tally.waiting.record(waited);
            entry.occupancy.tally.waiting.record(waited);
            self.release_version(request.network, &request.deployment);
        }
    }

    /// Removes a request from its queue. Returns `None` if it is in none.
    pub(super) fn dequeue(&mut self, request: &HostRequest) -> Option<Arc<HostRequest>> {
        let entry = self.entries.get_mut(&request.network)?;
        let waiter = entry
            .versions
            .iter_mut()
            .find_map(|version| version.waiters.remove(&queue_key(request)))?;
        self.occupancy.tally.queued -= 1;
        entry.occupancy.tally.queued -= 1;
        if entry.occupancy.tally.queued == 0 {
            self.backlogged.remove(&request.network);
        }
        Some(waiter)
    }

    /// Admits waiters while there is room. They start once the lock is released.
    pub(super) fn start_waiters(&mut self) {
        while let Some(next) = self.next_waiter() {
            self.dequeue(&next);
            self.begin(&next);
            let followers = self.take_followers(&next);
            self.deferred.start.push((next, followers));
        }
    }

    /// The most urgent waiter that has room to run, if there is one.
    fn next_waiter(&self) -> Option<Arc<HostRequest>> {
        let mut best: Option<(&QueueKey, &Arc<HostRequest>)> = None;
        for id in &self.backlogged {
            let entry = &self.entries[id];
            for version in &entry.versions {
                // If the first in a version's queue cannot run, neither can those behind it.
                if let Some((key, first)) = version.waiters.first_key_value()
                    && entry.can_run(version, first.priority)
                    && best.is_none_or(|(best_key, _)| key < best_key)
                {
                    best = Some((key, first));
                }
            }
        }
        let (_, next) = best?;
        self.occupancy.can_run(next.priority).then(|| next.clone())
    }
}
