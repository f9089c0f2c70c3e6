//! A host's networks by name, and their life cycle. With [`admission`], this is all that is under
//! the host's lock.
//!
//! A name is claimed before its network loads, and freed only after its memory is. A request is
//! *accepted* against the current version of a network, which then stays loaded until that request
//! lets go, whatever happens to the name.

mod admission;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

pub(crate) use admission::{Admitted, Ended};
use admission::{Load, Turn};
use smallvec::SmallVec;

use crate::deployment::Deployment;
use crate::request::Request;
use crate::{Error, RequestLimits, Result, Tally};

/// Identifies one network for good, where its name may come to mean another.
pub(crate) type NetworkId = u64;

pub(crate) struct Directory {
    names: HashMap<Arc<str>, NetworkId>,
    entries: BTreeMap<NetworkId, Entry>,
    next_id: NetworkId,
    /// The networks that have waiters.
    backlogged: BTreeSet<NetworkId>,
    load: Load,
    closed: bool,
    /// Threads that wait for a change.
    pub(crate) watchers: usize,
    pub(crate) effects: Effects,
}

/// What a change calls for, which is done after the lock is released.
#[derive(Default)]
pub(crate) struct Effects {
    pub(crate) start: SmallVec<[Arc<Request>; 1]>,
    pub(crate) unload: Vec<(NetworkId, Arc<Deployment>)>,
}

struct Entry {
    name: Arc<str>,
    /// Whether an add or a replacement is under way.
    loading: bool,
    removing: bool,
    /// The last is the current one, unless the network is being removed.
    versions: Vec<Version>,
    unloading: usize,
    load: Load,
}

struct Version {
    deployment: Arc<Deployment>,
    /// Requests that have not let go of it.
    accepted: usize,
    active: usize,
    waiters: BTreeMap<Turn, Arc<Request>>,
}

impl Entry {
    fn current(&self) -> Option<&Version> {
        self.versions.last().filter(|_| !self.removing)
    }
}

impl Directory {
    pub(crate) fn new(limits: RequestLimits) -> Self {
        Self {
            names: HashMap::new(),
            entries: BTreeMap::new(),
            next_id: 0,
            backlogged: BTreeSet::new(),
            load: Load::new(limits),
            closed: false,
            watchers: 0,
            effects: Effects::default(),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    pub(crate) fn not_found(&self, name: &str) -> Error {
        if self.closed {
            Error::ShutDown
        } else {
            Error::NotFound(name.to_owned())
        }
    }

    /// The network that is serving under `name`.
    pub(crate) fn find(&self, name: &str) -> Result<NetworkId> {
        self.names
            .get(name)
            .copied()
            .filter(|&id| self.current(id).is_some())
            .ok_or_else(|| self.not_found(name))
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
        if let Some(taken) = names
            .iter()
            .find(|&name| self.names.contains_key(name) || !seen.insert(name))
        {
            return Err(Error::Duplicate(taken.to_string()));
        }
        let claim = |name: &Arc<str>| {
            self.next_id += 1;
            self.names.insert(name.clone(), self.next_id);
            let (name, versions, load) = (name.clone(), Vec::new(), Load::new(RequestLimits::NONE));
            let entry = Entry {
                name,
                loading: true,
                removing: false,
                versions,
                unloading: 0,
                load,
            };
            self.entries.insert(self.next_id, entry);
            self.next_id
        };
        Ok(names.iter().map(claim).collect())
    }

    /// Marks the network under `name` as being replaced. Nothing else may be loading for it.
    pub(crate) fn claim_for_replacement(&mut self, name: &str) -> Result<NetworkId> {
        let id = self.find(name)?;
        self.entries
            .entry(id)
            .and_modify(|entry| entry.loading = true);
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
        entry.versions.push(Version {
            deployment,
            accepted: 0,
            active: 0,
            waiters: BTreeMap::new(),
        });
        entry.load.limits = limits;
        !entry.removing
    }

    /// Ends a claim, whether or not anything was published.
    pub(crate) fn end_claim(&mut self, id: NetworkId) {
        self.entries
            .entry(id)
            .and_modify(|entry| entry.loading = false);
        self.sweep(id);
        self.start_waiters();
    }

    /// Stops accepting requests for a network. It goes once those that it has accepted let go.
    pub(crate) fn retire(&mut self, id: NetworkId) {
        self.entries
            .entry(id)
            .and_modify(|entry| entry.removing = true);
        self.sweep(id);
    }

    pub(crate) fn close(&mut self) {
        self.closed = true;
        let ids: Vec<_> = self.entries.keys().copied().collect();
        ids.into_iter().for_each(|id| self.retire(id));
    }

    pub(crate) fn unloaded(&mut self, id: NetworkId) {
        self.entries
            .entry(id)
            .and_modify(|entry| entry.unloading -= 1);
        self.sweep(id);
    }

    /// Has versions unloaded that nobody needs any more, and frees the name once nothing is left.
    fn sweep(&mut self, id: NetworkId) {
        let Some(entry) = self.entries.get_mut(&id) else {
            return;
        };
        let outdated = entry
            .versions
            .len()
            .saturating_sub(usize::from(!entry.removing));
        for version in entry
            .versions
            .extract_if(..outdated, |version| version.accepted == 0)
        {
            entry.unloading += 1;
            self.effects.unload.push((id, version.deployment));
        }
        if entry.versions.is_empty() && entry.unloading == 0 && !entry.loading {
            self.names.remove(&entry.name);
            self.entries.remove(&id);
        }
    }

    pub(crate) fn tallies(&self) -> (Tally, BTreeMap<String, Tally>) {
        let loaded = self
            .entries
            .values()
            .filter(|entry| !entry.versions.is_empty());
        (
            self.load.tally.clone(),
            loaded
                .map(|entry| (entry.name.to_string(), entry.load.tally.clone()))
                .collect(),
        )
    }
}
