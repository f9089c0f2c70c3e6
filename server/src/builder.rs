use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use tindra::ModelBuilder;

use crate::{Error, ModelSettings, Result, Server, Source};

/// Settings for a [`Server`].
#[derive(Clone)]
#[must_use]
pub struct ServerBuilder {
    pub(crate) sources: Vec<Source>,
    pub(crate) loader: ModelBuilder,
    pub(crate) defaults: ModelSettings,
    pub(crate) settings_by_name: BTreeMap<String, ModelSettings>,
    pub(crate) poll_interval: Option<Duration>,
    pub(crate) allows_loading: bool,
    pub(crate) token: Option<String>,
    pub(crate) is_public: bool,
    /// The certificate chain and its key.
    pub(crate) tls: Option<(String, String)>,
    pub(crate) limits: Limits,
    pub(crate) drain_delay: Duration,
    pub(crate) drain_limit: Duration,
    pub(crate) drains_on_signal: bool,
}

/// See the builder's methods.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) body_bytes: usize,
    pub(crate) buffered_bytes: usize,
    pub(crate) connections: usize,
    pub(crate) open_requests: usize,
    pub(crate) patience: Duration,
}

impl Default for ServerBuilder {
    fn default() -> Self {
        Self {
            sources: Vec::new(),
            loader: ModelBuilder::default(),
            defaults: ModelSettings::new(),
            settings_by_name: BTreeMap::new(),
            poll_interval: Some(Duration::from_secs(1)),
            allows_loading: false,
            token: None,
            is_public: false,
            tls: None,
            limits: Limits {
                body_bytes: 64 << 20,
                buffered_bytes: 512 << 20,
                connections: 4096,
                open_requests: 256,
                patience: Duration::from_secs(10),
            },
            drain_delay: Duration::from_secs(2),
            drain_limit: Duration::from_secs(25),
            drains_on_signal: false,
        }
    }
}

impl ServerBuilder {
    /// Adds models.
    pub fn source(mut self, source: Source) -> Self {
        self.sources.push(source);
        self
    }

    /// Loads every model with this builder, and so on its host. Its batching is replaced by that of
    /// the [settings](Self::settings).
    pub fn loader(self, loader: ModelBuilder) -> Self {
        Self { loader, ..self }
    }

    /// Settings for all models.
    pub fn settings(mut self, settings: ModelSettings) -> Self {
        self.defaults = settings.or(&self.defaults);
        self
    }

    /// Settings for one model, which override those for all.
    pub fn settings_for(mut self, name: &str, settings: ModelSettings) -> Self {
        let earlier = self.settings_by_name.entry(name.to_owned()).or_default();
        *earlier = settings.or(earlier);
        self
    }

    /// How often to look for new and changed models, if at all. The default is each second. A file
    /// is loaded once it has stayed the same from one look to the next.
    pub fn poll_interval(self, poll_interval: Option<Duration>) -> Self {
        Self {
            poll_interval,
            ..self
        }
    }

    /// Whether clients may load and unload the models of the sources. The default is no.
    pub fn allow_loading(self, allows_loading: bool) -> Self {
        Self {
            allows_loading,
            ..self
        }
    }

    /// Asks every request for this bearer token, except those for health.
    pub fn token(self, token: &str) -> Self {
        Self {
            token: Some(token.to_owned()),
            ..self
        }
    }

    /// Whether it may listen beyond loopback without a token. The default is no.
    pub fn public(self, is_public: bool) -> Self {
        Self { is_public, ..self }
    }

    /// Serves only over TLS, with a certificate chain and its private key in PEM.
    pub fn tls(self, certificates: impl Into<String>, key: impl Into<String>) -> Self {
        Self {
            tls: Some((certificates.into(), key.into())),
            ..self
        }
    }

    /// The most bytes of a request, after decompression. The default is 64 MiB.
    pub fn max_body(mut self, bytes: usize) -> Self {
        self.limits.body_bytes = bytes;
        self
    }

    /// The most bytes of requests and answers that are held at once. Further requests are refused.
    /// The default is 512 MiB, and it is never less than eight times [`Self::max_body`].
    pub fn max_buffered(mut self, bytes: usize) -> Self {
        self.limits.buffered_bytes = bytes;
        self
    }

    /// The most connections. The default is 4,096.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.limits.connections = connections;
        self
    }

    /// A request is refused if its model has this many that are at least as urgent, running or
    /// waiting. The default is 256.
    pub fn max_queue(mut self, requests: usize) -> Self {
        self.limits.open_requests = requests;
        self
    }

    /// How long a client may take to begin its first request, and to send each 256 KiB of a body.
    /// The default is 10 seconds.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.limits.patience = patience;
        self
    }

    /// How long to go on taking requests after readiness has begun to fail, so that load balancers
    /// notice. The default is 2 seconds.
    pub fn drain_delay(self, drain_delay: Duration) -> Self {
        Self {
            drain_delay,
            ..self
        }
    }

    /// How long open requests may take after that. The default is 25 seconds.
    pub fn drain_limit(self, drain_limit: Duration) -> Self {
        Self {
            drain_limit,
            ..self
        }
    }

    /// Whether SIGTERM and Ctrl-C drain the server, and a second signal stops it. The default is
    /// no.
    pub fn drain_on_signal(self, drains_on_signal: bool) -> Self {
        Self {
            drains_on_signal,
            ..self
        }
    }

    /// Loads the models, and then serves them at `HOST:PORT`. Port 0 picks a free one.
    ///
    /// # Errors
    /// If a model does not load, a setting is out of range, or the address cannot be had. An
    /// address beyond loopback needs a [token](Self::token), unless it is to be
    /// [public](Self::public).
    pub fn listen(self, address: &str) -> Result<Server> {
        self.check()?;
        Server::start(self, address)
    }

    fn check(&self) -> Result<()> {
        let Limits {
            body_bytes,
            connections,
            open_requests,
            patience,
            ..
        } = self.limits;
        let is_spellable = |token: &str| token.bytes().all(|byte| byte.is_ascii_graphic());
        let problem = match &self.token {
            Some(token) if token.is_empty() => "the token is empty",
            Some(token) if !is_spellable(token) => "the token must be visible ASCII characters",
            _ if [body_bytes, connections, open_requests].contains(&0) => "no limit may be 0",
            _ if patience.is_zero() => "the patience may not be 0",
            _ if self.poll_interval == Some(Duration::ZERO) => "the poll interval may not be 0",
            _ => return Ok(()),
        };
        Err(Error::Settings(problem.to_owned()))
    }
}

/// It leaves out the secrets.
impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("sources", &self.sources)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}
