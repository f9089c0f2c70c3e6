//! A host's networks by name, and their life cycle. With [`admission`] and [`joining`], this is
//! all that is under the host's lock.
//!
//! A name is claimed before its network loads, and freed only after its memory is. A request is
//! *accepted* against the current version of a network, which then stays loaded until that request
//! releases it, whatever happens to the name.

mod admission;
mod joining;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

pub(crate) use admission::{Admitted, RunReport};
use admission::{Occupancy, QueueKey};
pub(crate) use joining::Departure;
use smallvec::SmallVec;

use crate::batching::Gains;
use crate::deployment::Deployment;
use crate::request::HostRequest;
use crate::{Error, RequestLimits, Result, Tally};

/// Identifies one network for good, where its name may come to mean another.
pub(crate) type NetworkId = u64;

pub(crate) struct Directory {
    names: HashMap<Arc<str>, NetworkId>,
    entries: BTreeMap<NetworkId, NetworkEntry>,
    last_id: NetworkId,
    /// The networks that have waiters.
    backlogged: BTreeSet<NetworkId>,
    /// Over all networks.
    occupancy: Occupancy,
    /// The requests that wait for a network to be compiled.
    deferrals: usize,
    /// Whether the host has been shut down.
    closed: bool,
    /// Threads that wait for a change.
    pub(crate) watchers: usize,
    pub(crate) deferred: DeferredWork,
}

/// A request that may start, and those that run with it.
type Start = (Arc<HostRequest>, Vec<Arc<HostRequest>>);

/// What a change calls for, which is done after the lock is released.
#[derive(Default)]
pub(crate) struct DeferredWork {
    pub(crate) start: SmallVec<[Start; 1]>,
    pub(crate) unload: Vec<(NetworkId, Arc<Deployment>)>,
}

struct NetworkEntry {
    name: Arc<str>,
    /// Whether an add or a replacement is under way.
    loading: bool,
    removing: bool,
    /// The last is the current one, unless the network is being removed.
    versions: Vec<NetworkVersion>,
    /// Versions that have left `versions`, but whose memory is not free yet.
    unloading: usize,
    occupancy: Occupancy,
}

struct NetworkVersion {
    deployment: Arc<Deployment>,
    /// Requests that have not released it.
    accepted: usize,
    /// Those of them that are running, and so have a slot.
    active: usize,
    waiters: BTreeMap<QueueKey, Arc<HostRequest>>,
    gains: Gains,
}

impl NetworkEntry {
    /// The version that takes new requests.
    fn current(&self) -> Option<&NetworkVersion> {
        if self.removing {
            return None;
        }
        self.versions.last()
    }
}

impl Directory {
    pub(crate) fn new(limits: RequestLimits) -> Self {
        Self {
            names: HashMap::new(),
            entries: BTreeMap::new(),
            last_id: 0,
            backlogged: BTreeSet::new(),
            occupancy: Occupancy::new(limits),
            deferrals: 0,
            closed: false,
            watchers: 0,
            deferred: DeferredWork::default(),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    /// The error for a name under which nothing is serving.
    pub(crate) fn not_found(&self, name: &str) -> Error {
        if self.closed {
            Error::ShutDown
        } else {
            Error::NotFound(name.to_owned())
        }
    }

    /// The network that is serving under `name`.
    pub(crate) fn find(&self, name: &str) -> Result<NetworkId> {
        match self.names.get(name) {
            Some(&id) if self.current(id).is_some() => Ok(id),
            _ => Err(self.not_found(name)),
        }
    }

    pub(crate) fn current(&self, id: NetworkId) -> Option<&Arc<Deployment>> {
        Some(&self.entries.get(&id)?.current()?.deployment)
    }

    pub(crate) fn serving(&self) -> impl Iterator<Item = (NetworkId, &Arc<str>)> {
        self.entries
            .iter()
            .filter(|(_, entry)| entry.current().is_some())
            .map(|(&id, entry)| (id, &entry.name))
    }

    pub(crate) fn is_loading(&self, name: &str) -> bool {
        self.names
            .get(name)
            .is_some_and(|id| self.entries[id].loading)
    }

    pub(crate) fn contains(&self, id: NetworkId) -> bool {
        self.entries.contains_key(&id)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Claims all of `names` for networks that are about to load, or none.
    pub(crate) fn claim(&mut self, names: &[Arc<str>]) -> Result<Vec<NetworkId>> {
        if self.closed {
            return Err(Error::ShutDown);
        }
        let mut seen = BTreeSet::new();
        for name in names {
            let is_repeated = !seen.insert(name);
            if is_repeated || self.names.contains_key(name) {
                return Err(Error::Duplicate(name.to_string()));
            }
        }

        let mut ids = Vec::with_capacity(names.len());
        for name in names {
            self.last_id += 1;
            let id = self.last_id;
            let entry = NetworkEntry {
                name: name.clone(),
                loading: true,
                removing: false,
                versions: Vec::new(),
                unloading: 0,
                occupancy: Occupancy::new(RequestLimits::NONE),
            };
            self.names.insert(name.clone(), id);
            self.entries.insert(id, entry);
            ids.push(id);
        }
        Ok(ids)
    }

    /// Marks the network under `name` as being replaced. Nothing else may be loading for it.
    pub(crate) fn claim_for_replacement(&mut self, name: &str) -> Result<NetworkId> {
        let id = self.find(name)?;
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.loading = true;
        }
        Ok(id)
    }

    /// Makes `deployment` the current version of a claimed network, and tells whether that is still
    /// serving.
    pub(crate) fn publish(
        &mut self,
        id: NetworkId,
        deployment: Arc<Deployment>,
        limits: RequestLimits,
    ) -> bool {
        let Some(entry) = self.entries.get_mut(&id) else {
            return false;
        };
        entry.versions.push(NetworkVersion {
            deployment,
            accepted: 0,
            active: 0,
            waiters: BTreeMap::new(),
            gains: Gains::default(),
        });
        entry.occupancy.limits = limits;
        !entry.removing
    }

    /// Ends a claim, whether or not anything was published.
    pub(crate) fn end_claim(&mut self, id: NetworkId) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.loading = false;
        }
        self.drop_unused_versions(id);
        self.start_waiters();
    }

    /// Stops accepting requests for a network. It goes once those that it has accepted end.
    pub(crate) fn retire(&mut self, id: NetworkId) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.removing = true;
        }
        self.drop_unused_versions(id);
    }

    /// Retires every network, and refuses new ones.
    pub(crate) fn close(&mut self) {
        self.closed = true;
        let ids: Vec<_> = self.entries.keys().copied().collect();
        for id in ids {
            self.retire(id);
        }
    }

    /// Notes that the memory of one of a network's versions has been freed.
    pub(crate) fn unloaded(&mut self, id: NetworkId) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.unloading -= 1;
        }
        self.drop_unused_versions(id);
    }

    /// Queues a network's outdated versions for unloading, except those that a request still holds.
    /// Once no version is left, loading or unloading, it forgets the network and frees its name.
    fn drop_unused_versions(&mut self, id: NetworkId) {
        let Some(entry) = self.entries.get_mut(&id) else {
            return;
        };
        // Every version but the last is outdated, and that one too if the network is being removed.
        let outdated = if entry.removing {
            entry.versions.len()
        } else {
            entry.versions.len().saturating_sub(1)
        };
        let unused = entry
            .versions
            .extract_if(..outdated, |version| version.accepted == 0);
        for version in unused {
            entry.unloading += 1;
            self.deferred.unload.push((id, version.deployment));
        }
        if entry.versions.is_empty() && entry.unloading == 0 && !entry.loading {
            self.names.remove(&entry.name);
            self.entries.remove(&id);
        }
    }

    /// The statistics of the whole host, and of each network that has a version loaded.
    pub(crate) fn tallies(&self) -> (Tally, BTreeMap<String, Tally>) {
        let by_network = self
            .entries
            .values()
            .filter(|entry| !entry.versions.is_empty())
            .map(|entry| (entry.name.to_string(), entry.occupancy.tally.clone()))
            .collect();
        (self.occupancy.tally.clone(), by_network)
    }
}
