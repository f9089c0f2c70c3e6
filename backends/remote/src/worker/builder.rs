//! A worker's settings, and the checks that keep them safe.

use std::fmt;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tindra_backend::device::Device;
use tindra_ir::Graph;
use tindra_pool::PoolBuilder;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use super::Worker;
use super::device::ServedDevice;
use super::import::without_folding;
use super::machine::machine_memory;
use super::peers::Peers;
use super::server::{Listener, Rewrite, WorkerState};
use crate::connector::authorization;
use crate::error::root_cause;
use crate::wire::{self, Keepalive};
use crate::{Connector, Error, Result};

const SHORTEST_TOKEN: usize = 16;
const MOST_CALLS_PER_CONNECTION: u32 = 64;

/// Settings for a [`Worker`].
#[must_use]
pub struct WorkerBuilder {
    devices: Vec<Arc<dyn Device>>,
    pool: PoolBuilder,
    rewrite: Rewrite,
    identity: Option<Identity>,
    token: Option<String>,
    peers: Vec<(String, Connector)>,
    patience: Duration,
    drain_limit: Duration,
    drains_on_signal: bool,
}

impl Default for WorkerBuilder {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            pool: PoolBuilder::default(),
            rewrite: Box::new(without_folding),
            identity: None,
            token: None,
            peers: Vec::new(),
            patience: Duration::from_secs(30),
            drain_limit: Duration::from_secs(30),
            drains_on_signal: false,
        }
    }
}

impl WorkerBuilder {
    /// Adds a device to serve.
    pub fn device(self, device: impl Device) -> Self {
        self.devices([Arc::new(device) as Arc<dyn Device>])
    }

    /// Adds devices to serve.
    pub fn devices(mut self, devices: impl IntoIterator<Item = Arc<dyn Device>>) -> Self {
        self.devices.extend(devices);
        self
    }

    /// The most threads that compute at once, at least 1. By default, as many as the process may
    /// use.
    pub fn threads(self, threads: usize) -> Self {
        Self {
            pool: self.pool.threads(threads.max(1)),
            ..self
        }
    }

    /// How graphs are rewritten before compiling; `tindra::optimize` suits. The default folds no
    /// constants, and is also used for a model whose folded constants would not fit.
    pub fn rewrite(self, rewrite: impl Fn(Graph) -> Graph + Send + Sync + 'static) -> Self {
        Self {
            rewrite: Box::new(rewrite),
            ..self
        }
    }

    /// Serves only over TLS, with this certificate chain and private key, both in PEM.
    pub fn tls(self, certificates: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self {
            identity: Some(Identity::from_pem(certificates, key)),
            ..self
        }
    }

    /// Serves only those who give this secret, of at least 16 characters.
    pub fn token(self, token: &str) -> Self {
        Self {
            token: Some(token.to_owned()),
            ..self
        }
    }

    /// Lets clients have it fetch values from the worker at `HOST:PORT`, or at any port with
    /// `HOST:*`, which it reaches by `connector`. The host must be spelled as clients spell it. It
    /// dials nobody else.
    pub fn peer(mut self, address: &str, connector: &Connector) -> Self {
        self.peers.push((address.to_owned(), connector.clone()));
        self
    }

    /// How long a client may be silent before what it holds is freed. The default is 30 s. An idle
    /// client answers pings, and so is not silent.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// How long draining may take before the remaining requests are cut off. The default is 30 s.
    pub fn drain_limit(self, drain_limit: Duration) -> Self {
        Self {
            drain_limit,
            ..self
        }
    }

    /// Whether SIGTERM and Ctrl-C drain it, and a second one stops it at once. They then no longer
    /// end the process.
    pub fn drain_on_signal(self, drains_on_signal: bool) -> Self {
        Self {
            drains_on_signal,
            ..self
        }
    }

    /// Starts the devices and serves them at `HOST:PORT`. Any address but loopback needs both TLS
    /// and a token.
    ///
    /// # Errors
    /// [`Error::Settings`] if there is no device, or a setting is malformed or unsafe.
    /// [`Error::Start`] if the address cannot be had, or a device or thread does not start.
    pub fn listen(self, address: &str) -> Result<Worker> {
        let failed = |reason: &dyn fmt::Display| Error::Start {
            address: address.to_owned(),
            reason: reason.to_string(),
        };
        let addresses: Vec<SocketAddr> = address
            .to_socket_addrs()
            .map_err(|error| failed(&error))?
            .collect();

        // Check the settings.
        self.check(&addresses)?;
        let server = self.server()?;
        let peers = Peers::new(self.peers)?;
        let authorization = self.token.as_deref().map(authorization).transpose()?;

        // Start the devices and the pool. Devices without a limit get equal shares of the machine.
        let share = machine_memory() / self.devices.len();
        let mut devices = Vec::new();
        for device in self.devices {
            devices.push(ServedDevice::start(device, share).map_err(|error| failed(&error))?);
        }
        // Memory bounds the runs, so the pool need never make one wait for a handle.
        let pool = self.pool.handles(usize::MAX);
        let pool = pool.build().map_err(|error| failed(&error))?;
        let state = Arc::new(WorkerState::new(devices, pool, self.rewrite, peers));

        // Start the network thread, and wait until it serves.
        let socket = TcpListener::bind(&addresses[..]).map_err(|error| failed(&error))?;
        let address = socket.local_addr().map_err(|error| failed(&error))?;
        let listener = Listener {
            worker: state.clone(),
            server,
            authorization,
            patience: Keepalive::within(self.patience).patience(),
            drain_limit: self.drain_limit,
            drains_on_signal: self.drains_on_signal,
        };
        let (report, reported) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("tindra-listen".into())
            .spawn(move || listener.serve(socket, &report))
            .map_err(|error| failed(&error))?;
        // From here on, returning early drops the worker, which joins the thread.
        let worker = Worker {
            address,
            state,
            thread: Some(thread),
        };
        let started = reported.recv().map_err(|error| failed(&error))?;
        started.map_err(|error| failed(&error))?;
        Ok(worker)
    }

    fn check(&self, addresses: &[SocketAddr]) -> Result<()> {
        if self.devices.is_empty() {
            return Err(Error::Settings("a worker needs at least one device".into()));
        }
        if let Some(token) = &self.token
            && token.len() < SHORTEST_TOKEN
        {
            return Err(Error::Settings(format!(
                "a token must have at least {SHORTEST_TOKEN} characters"
            )));
        }
        let is_guarded = self.identity.is_some() && self.token.is_some();
        let exposed = addresses.iter().find(|address| !address.ip().is_loopback());
        if let Some(exposed) = exposed
            && !is_guarded
        {
            return Err(Error::Settings(format!(
                "other machines could reach {exposed}, so it needs both TLS and a token; \
                 or listen on 127.0.0.1"
            )));
        }
        Ok(())
    }

    fn server(&self) -> Result<Server> {
        let keepalive = Keepalive::within(self.patience);
        let server = Server::builder()
            .http2_keepalive_interval(Some(keepalive.interval))
            .http2_keepalive_timeout(Some(keepalive.timeout))
            .initial_stream_window_size(wire::WINDOW)
            .initial_connection_window_size(wire::WINDOW)
            .max_frame_size(wire::LARGEST_FRAME)
            .max_concurrent_streams(MOST_CALLS_PER_CONNECTION);
        let Some(identity) = self.identity.clone() else {
            return Ok(server);
        };
        let unusable = |error| {
            Error::Settings(format!(
                "cannot use the certificate and key: {}",
                root_cause(&error)
            ))
        };
        let tls = ServerTlsConfig::new()
            .identity(identity)
            .timeout(keepalive.timeout);
        server.tls_config(tls).map_err(unusable)
    }
}

impl fmt::Debug for WorkerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerBuilder")
            .field("tls", &self.identity.is_some())
            .finish_non_exhaustive()
    }
}
