//! The host: adding, replacing and removing networks.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use tindra_backend::device::Device;
use tindra_ir::Graph;
use tindra_pool::{Pool, PoolBuilder};

use crate::devices::Devices;
use crate::directory::{Directory, NetworkId};
use crate::provision::provision;
use crate::shared::SharedHost;
use crate::{Error, LoadOptions, Network, RequestLimits, Result, Statistics};

/// Settings for a [`Host`].
#[derive(Default)]
#[must_use]
pub struct HostBuilder {
    devices: Vec<Arc<dyn Device>>,
    limits: RequestLimits,
    pool: PoolBuilder,
}

impl HostBuilder {
    /// Adds a device. Their order is the order in which their backends are offered each node.
    pub fn device(self, device: impl Device) -> Self {
        self.devices([Arc::new(device) as Arc<dyn Device>])
    }

    /// Adds devices.
    pub fn devices(mut self, devices: impl IntoIterator<Item = Arc<dyn Device>>) -> Self {
        self.devices.extend(devices);
        self
    }

    /// The most threads that compute at once, blocking callers included. By default, as many as the
    /// process may use. With 0 there are no workers, and everything runs on the threads that
    /// submit. That is also the default on a platform without threads, such as a browser.
    pub fn threads(self, threads: usize) -> Self {
        Self {
            pool: self.pool.threads(threads),
            ..self
        }
    }

    /// Makes some of the threads look first at one share of the running requests, from 0 (the most
    /// urgent) to 1. A sub-pool for the lower ranks keeps them moving under urgent load.
    pub fn sub_pool(self, threads: usize, share: Range<f64>) -> Self {
        Self {
            pool: self.pool.sub_pool(threads, share),
            ..self
        }
    }

    /// Raises the nice value of the host's threads by this much, on Linux. Other threads, such as
    /// those that serve a network, then get a busy processor sooner. So do other programs. The
    /// default is 0.
    pub fn nice(self, increment: u8) -> Self {
        Self {
            pool: self.pool.nice(increment),
            ..self
        }
    }

    /// How many requests may run and wait, over all networks.
    pub fn limits(self, limits: RequestLimits) -> Self {
        Self { limits, ..self }
    }

    /// Starts the devices and the threads.
    ///
    /// # Errors
    /// If there is no device, two have one name, a setting is out of range, or a device or thread
    /// does not start.
    pub fn build(self) -> Result<Host> {
        let directory = Directory::new(self.limits.check()?);
        // Starting a device may block.
        tindra_pool::step_aside();
        let devices = Devices::start(self.devices)?;
        // Admission bounds the requests, so the pool need never make one wait for a handle.
        let pool: std::io::Result<Pool> = self.pool.handles(usize::MAX).build();
        let pool = pool.map_err(|error| {
            Error::Settings(format!("cannot start the host's threads: {error}"))
        })?;
        Ok(Host {
            shared: Arc::new(SharedHost::new(directory, pool, devices)),
        })
    }
}

/// Owns devices, threads and named networks. It is cheap to clone.
///
/// It lasts until its last handle, [`Network`] and request are gone, so dropping it neither waits
/// for requests nor disturbs them. To wait, [shut it down](Self::shut_down).
#[derive(Clone)]
pub struct Host {
    pub(crate) shared: Arc<SharedHost>,
}

/// Names that are claimed while their networks load. Dropping it frees those under which nothing is
/// published.
struct NameClaim<'a> {
    host: &'a SharedHost,
    ids: Vec<NetworkId>,
}

impl Drop for NameClaim<'_> {
    fn drop(&mut self) {
        self.host.update(|directory| {
            for &id in &self.ids {
                directory.end_claim(id);
            }
        });
    }
}

impl Host {
    /// Starts from the default settings, with no devices.
    pub fn builder() -> HostBuilder {
        HostBuilder::default()
    }

    /// The most threads that compute at once.
    pub fn threads(&self) -> usize {
        self.shared.pool.threads()
    }

    /// Its devices, in order.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = &Arc<dyn Device>> {
        self.shared.devices.all.iter().map(|device| &device.device)
    }

    /// Partitions, compiles and loads a graph, and serves it under `name`. Running requests are not
    /// held up.
    ///
    /// # Errors
    /// If the name is taken, the host has been shut down, an option is out of range, the graph is
    /// not supported or does not fit, or a device fails. Nothing then stays loaded.
    pub fn add(&self, name: &str, graph: Graph, options: &LoadOptions) -> Result<Network> {
        Ok(self.add_module([(name, graph)], options)?.remove(0))
    }

    /// Adds several graphs, all or none.
    ///
    /// # Errors
    /// As for [`Self::add`].
    pub fn add_module(
        &self,
        graphs: impl IntoIterator<Item = (impl AsRef<str>, Graph)>,
        options: &LoadOptions,
    ) -> Result<Vec<Network>> {
        let (names, graphs): (Vec<Arc<str>>, Vec<Graph>) = graphs
            .into_iter()
            .map(|(name, graph)| (name.as_ref().into(), graph))
            .unzip();
        let ids = self.shared.directory().claim(&names)?;
        let claim = NameClaim {
            host: &self.shared,
            ids,
        };
        self.load(claim, names, graphs, options)
    }

    /// Loads a graph and then makes it the network under `name`. No request is refused meanwhile,
    /// and those already accepted run on the old version, which needs both to fit. After a failure
    /// the old version goes on serving.
    ///
    /// # Errors
    /// If no network is serving under `name`, and otherwise as for [`Self::add`].
    pub fn replace(&self, name: &str, graph: Graph, options: &LoadOptions) -> Result<Network> {
        let id = self.when_not_loading(name, |directory| directory.claim_for_replacement(name))?;
        let claim = NameClaim {
            host: &self.shared,
            ids: vec![id],
        };
        let mut networks = self.load(claim, vec![name.into()], vec![graph], options)?;
        Ok(networks.remove(0))
    }

    /// Loads each graph, and publishes them together under the names that have been claimed.
    fn load(
        &self,
        claim: NameClaim<'_>,
        names: Vec<Arc<str>>,
        graphs: Vec<Graph>,
        options: &LoadOptions,
    ) -> Result<Vec<Network>> {
        let limits = options.limits.check()?;

        // Loading takes long, and may block.
        tindra_pool::step_aside();
        let mut deployments = Vec::with_capacity(graphs.len());
        for graph in graphs {
            deployments.push(Arc::new(provision(&self.shared, graph, options)?));
        }

        // A network may have been retired, or the host shut down, while it was loading.
        let mut directory = self.shared.directory();
        let mut gone = None;
        for ((&id, name), deployment) in claim.ids.iter().zip(&names).zip(deployments) {
            let is_serving = directory.publish(id, deployment, limits);
            if !is_serving {
                gone = Some(directory.not_found(name));
            }
        }
        drop(directory);
        if let Some(error) = gone {
            return Err(error);
        }

        let networks = claim.ids.iter().zip(names);
        Ok(networks.map(|(&id, name)| self.handle(id, name)).collect())
    }

    fn handle(&self, id: NetworkId, name: Arc<str>) -> Network {
        Network {
            host: self.shared.clone(),
            id,
            name,
        }
    }

    /// Waits for a pending add of `name`, stops accepting its requests, lets the accepted ones
    /// finish, and frees its memory and its name.
    ///
    /// # Errors
    /// If no network is serving under `name`.
    pub fn remove(&self, name: &str) -> Result<()> {
        let id = self.when_not_loading(name, |directory| {
            let id = directory.find(name)?;
            directory.retire(id);
            Ok(id)
        })?;
        self.shared.wait_until(|directory| !directory.contains(id));
        Ok(())
    }

    /// Waits until no add or replacement of `name` is under way, and then makes `change`.
    fn when_not_loading<T>(
        &self,
        name: &str,
        change: impl Fn(&mut Directory) -> Result<T>,
    ) -> Result<T> {
        let changed = self.shared.update_when(None, |directory| {
            if directory.is_loading(name) {
                return None;
            }
            Some(change(directory))
        });
        changed.unwrap_or(Err(Error::Timeout))
    }

    /// The network that is serving under `name`.
    ///
    /// # Errors
    /// If there is none.
    pub fn network(&self, name: &str) -> Result<Network> {
        let id = self.shared.directory().find(name)?;
        Ok(self.handle(id, name.into()))
    }

    /// The networks that are serving, oldest first.
    pub fn networks(&self) -> Vec<Network> {
        let directory = self.shared.directory();
        directory
            .serving()
            .map(|(id, name)| self.handle(id, name.clone()))
            .collect()
    }

    /// Frees the working memory that every network keeps for later requests.
    pub fn release_idle_memory(&self) {
        for network in &self.networks() {
            network.release_idle_memory();
        }
    }

    /// Its requests and devices now.
    pub fn statistics(&self) -> Statistics {
        let (total, networks) = self.shared.directory().tallies();
        Statistics {
            total,
            networks,
            devices: self.shared.devices.statistics(),
        }
    }

    /// Stops accepting networks and requests, lets the accepted ones finish, unloads everything and
    /// ends its threads.
    pub fn shut_down(&self) {
        self.shared.update(Directory::close);
        self.shared.wait_until(Directory::is_empty);
        self.shared.timer.shut_down();
        self.shared.pool.shut_down();
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host")
            .field("threads", &self.threads())
            .field("networks", &self.networks())
            .finish()
    }
}

impl fmt::Debug for HostBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuilder")
            .field("limits", &self.limits)
            .field("pool", &self.pool)
            .finish_non_exhaustive()
    }
}
