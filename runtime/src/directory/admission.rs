//! Who runs, who waits and who is refused.
//!
//! A request runs when the host's limits, its network's limits and its version's slots all have
//! room. After every change, no waiter could run; so a newcomer that can run passes over nobody.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Directory, Entry, NetworkId, Version};
use crate::deployment::Deployment;
use crate::request::Request;
use crate::statistics::RouteCounts;
use crate::{Outcome, RequestId, RequestLimits, Tally};

/// Sorts by priority, then arrival.
pub(super) type Turn = (Reverse<i32>, RequestId);

fn turn(request: &Request) -> Turn {
    (Reverse(request.priority), request.id)
}

/// The requests under one set of limits.
pub(super) struct Load {
    pub(super) limits: RequestLimits,
    pub(super) tally: Tally,
    /// How many of each priority are running.
    running: BTreeMap<i32, usize>,
}

impl Load {
    pub(super) fn new(limits: RequestLimits) -> Self {
        Self {
            limits,
            tally: Tally::default(),
            running: BTreeMap::new(),
        }
    }

    fn can_run(&self, priority: i32) -> bool {
        let outranks_one = || {
            self.running
                .first_key_value()
                .is_some_and(|(&lowest, _)| priority > lowest)
        };
        self.tally
            .active
            .checked_sub(self.limits.max_active)
            .is_none_or(|n| n < self.limits.reserved && outranks_one())
    }

    fn can_queue(&self) -> bool {
        self.tally.queued < self.limits.max_queue
    }

    fn begin(&mut self, priority: i32) {
        self.tally.active += 1;
        *self.running.entry(priority).or_default() += 1;
    }

    fn end(&mut self, priority: i32, ended: &Ended) {
        match self.running.get_mut(&priority) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.running.remove(&priority),
        }
        self.tally.active -= 1;
        self.tally.waiting.record(ended.waited);
        self.tally.running.record(ended.ran);
        self.tally
            .routes
            .iter_mut()
            .zip(ended.routes)
            .for_each(|(total, count)| *total += count);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admitted {
    Running,
    Waiting,
    No,
}

/// What a request that ran has to report.
pub(crate) struct Ended {
    pub(crate) waited: Duration,
    pub(crate) ran: Duration,
    pub(crate) routes: RouteCounts,
}

impl Entry {
    fn position(&self, deployment: &Arc<Deployment>) -> usize {
        let found = self
            .versions
            .iter()
            .position(|version| Arc::ptr_eq(&version.deployment, deployment));
        found.expect("a version stays until its accepted requests let go")
    }

    fn can_run(&self, version: &Version, priority: i32) -> bool {
        version.active < version.deployment.max_slots && self.load.can_run(priority)
    }
}

impl Directory {
    /// Keeps the current version of a network loaded until [`Self::let_go`].
    pub(crate) fn accept(&mut self, id: NetworkId) -> Option<Arc<Deployment>> {
        let version = self
            .entries
            .get_mut(&id)
            .filter(|entry| !entry.removing)?
            .versions
            .last_mut()?;
        version.accepted += 1;
        Some(version.deployment.clone())
    }

    pub(crate) fn let_go(&mut self, id: NetworkId, deployment: &Arc<Deployment>) {
        let (_, entry, at) = self.locate(id, deployment);
        entry.versions[at].accepted -= 1;
        if entry.removing || at + 1 < entry.versions.len() {
            self.sweep(id);
        }
    }

    /// The host's load, and the entry and position of a version that has accepted a request.
    fn locate(
        &mut self,
        id: NetworkId,
        deployment: &Arc<Deployment>,
    ) -> (&mut Load, &mut Entry, usize) {
        let entry = self
            .entries
            .get_mut(&id)
            .expect("a network stays until its accepted requests let go");
        let at = entry.position(deployment);
        (&mut self.load, entry, at)
    }

    pub(crate) fn count(&mut self, id: NetworkId, outcome: Outcome) {
        self.load.tally.outcomes[outcome as usize] += 1;
        self.entries
            .entry(id)
            .and_modify(|entry| entry.load.tally.outcomes[outcome as usize] += 1);
    }

    /// Lets an accepted request run or wait, if there is room. With `overflow`, the queue always
    /// has room.
    pub(crate) fn admit(&mut self, request: &Arc<Request>, overflow: bool) -> Admitted {
        let (host, entry, at) = self.locate(request.network, &request.deployment);
        if host.can_run(request.priority) && entry.can_run(&entry.versions[at], request.priority) {
            self.begin(request);
            return Admitted::Running;
        }
        if !(overflow || host.can_queue() && entry.load.can_queue()) {
            return Admitted::No;
        }
        host.tally.queued += 1;
        entry.load.tally.queued += 1;
        entry.versions[at]
            .waiters
            .insert(turn(request), request.clone());
        self.backlogged.insert(request.network);
        Admitted::Waiting
    }

    fn begin(&mut self, request: &Request) {
        let (host, entry, at) = self.locate(request.network, &request.deployment);
        host.begin(request.priority);
        entry.load.begin(request.priority);
        entry.versions[at].active += 1;
    }

    /// Gives a running request's place to whoever is next, and lets go of its version.
    pub(crate) fn end(&mut self, request: &Request, ended: &Ended) {
        let (host, entry, at) = self.locate(request.network, &request.deployment);
        host.end(request.priority, ended);
        entry.load.end(request.priority, ended);
        entry.versions[at].active -= 1;
        self.let_go(request.network, &request.deployment);
        self.start_waiters();
    }

    /// Takes a request out of the queue and lets go of its version, if it is still waiting.
    pub(crate) fn withdraw(&mut self, request: &Request, waited: Duration) {
        if self.dequeue(request).is_some() {
            let (host, entry, _) = self.locate(request.network, &request.deployment);
            host.tally.waiting.record(waited);
            entry.load.tally.waiting.record(waited);
            self.let_go(request.network, &request.deployment);
        }
    }

    fn dequeue(&mut self, request: &Request) -> Option<Arc<Request>> {
        let entry = self.entries.get_mut(&request.network)?;
        let waiter = entry
            .versions
            .iter_mut()
            .find_map(|version| version.waiters.remove(&turn(request)))?;
        self.load.tally.queued -= 1;
        entry.load.tally.queued -= 1;
        if entry.load.tally.queued == 0 {
            self.backlogged.remove(&request.network);
        }
        Some(waiter)
    }

    pub(super) fn start_waiters(&mut self) {
        while let Some(next) = self.next_waiter() {
            self.dequeue(&next);
            self.begin(&next);
            self.effects.start.push(next);
        }
    }

    /// If the first in a version's queue cannot run, neither can those behind it.
    fn next_waiter(&self) -> Option<Arc<Request>> {
        let entries = self.backlogged.iter().map(|id| &self.entries[id]);
        let firsts = entries.flat_map(|entry| {
            entry.versions.iter().filter_map(move |version| {
                version
                    .waiters
                    .first_key_value()
                    .filter(|(_, first)| entry.can_run(version, first.priority))
            })
        });
        let (_, next) = firsts.min_by_key(|(turn, _)| **turn)?;
        self.load.can_run(next.priority).then(|| next.clone())
    }
}
