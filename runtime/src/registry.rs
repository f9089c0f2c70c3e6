use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::Host;
use crate::shared::SharedHost;

/// Finds hosts by name, for monitoring code that does not own them. It keeps none of them alive.
#[derive(Debug, Default)]
pub struct Registry(Mutex<BTreeMap<String, Weak<SharedHost>>>);

impl Registry {
    /// An empty registry.
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// The one for the whole process. It holds only the hosts that are put in it.
    pub fn global() -> &'static Self {
        static GLOBAL: Registry = Registry::new();
        &GLOBAL
    }

    /// Lists `host` under `name`, in place of any other.
    pub fn register(&self, name: &str, host: &Host) {
        self.living()
            .insert(name.to_owned(), Arc::downgrade(&host.shared));
    }

    /// The host under `name`, if it still exists.
    pub fn get(&self, name: &str) -> Option<Host> {
        let shared = self.living().get(name)?.upgrade()?;
        Some(Host { shared })
    }

    /// The hosts that still exist, by name.
    pub fn hosts(&self) -> Vec<(String, Host)> {
        self.living()
            .iter()
            .filter_map(|(name, host)| {
                let shared = host.upgrade()?;
                Some((name.clone(), Host { shared }))
            })
            .collect()
    }

    /// Locks the list, and forgets the hosts that are gone.
    fn living(&self) -> MutexGuard<'_, BTreeMap<String, Weak<SharedHost>>> {
        let mut hosts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        hosts.retain(|_, host| host.strong_count() > 0);
        hosts
    }
}
