//! How a worker is dialled, by a client or by another worker.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use tonic::Streaming;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use crate::error::root_cause;
use crate::wire::proto::worker_client::WorkerClient;
use crate::wire::proto::{Reply, reply};
use crate::wire::{self, Keepalive};
use crate::{Error, RemoteDevice, Result};

/// Settings for reaching workers: by default without TLS or a token, as a worker on loopback
/// expects.
#[derive(Clone)]
#[must_use]
pub struct Connector {
    token: Option<String>,
    authority: Option<Vec<u8>>,
    patience: Duration,
}

impl Default for Connector {
    fn default() -> Self {
        Self {
            token: None,
            authority: None,
            patience: Duration::from_secs(10),
        }
    }
}

impl Connector {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The secret that the worker was given. It is sent only over TLS, or to loopback.
    pub fn with_token(self, token: &str) -> Self {
        Self {
            token: Some(token.to_owned()),
            ..self
        }
    }

    /// Uses TLS, and trusts only these PEM certificates: an authority's, or a worker's own if that
    /// is self-signed.
    pub fn with_tls(self, certificates: impl Into<Vec<u8>>) -> Self {
        Self {
            authority: Some(certificates.into()),
            ..self
        }
    }

    /// How long a worker may be silent before it counts as lost. The default is 10 s. One that is
    /// computing is not silent, however long the run.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Connects to each device of the worker at `HOST:PORT`. They are named `HOST:PORT/NAME`, or
    /// just `HOST:PORT` if there is one.
    ///
    /// # Errors
    /// As for [`Self::device`].
    pub fn devices(&self, address: &str) -> Result<Vec<RemoteDevice>> {
        let first = self.device(address)?;
        let others: Vec<_> = (1..first.worker_devices())
            .map(|index| RemoteDevice::open(self.dialer(address)?, index))
            .collect();
        std::iter::once(Ok(first)).chain(others).collect()
    }

    /// Connects to the first device of the worker at `HOST:PORT`.
    ///
    /// # Errors
    /// [`Error::Settings`] if the address, token or certificates are malformed, or the token would
    /// travel unencrypted. [`Error::Unreachable`] if the worker does not answer in time, or refuses
    /// this client.
    pub fn device(&self, address: &str) -> Result<RemoteDevice> {
        RemoteDevice::open(self.dialer(address)?, 0)
    }

    /// Checks the settings for this address. Nothing is dialled yet.
    pub(crate) fn dialer(&self, address: &str) -> Result<Dialer> {
        let malformed = || {
            Error::Settings(format!(
                "a worker's address must be HOST:PORT, not {address:?}"
            ))
        };
        let (host, port) = split_address(address).ok_or_else(malformed)?;
        if port.parse::<u16>().is_err() {
            return Err(malformed());
        }
        // An IPv6 address is written in brackets.
        let host = host.trim_matches(['[', ']']);
        let is_loopback =
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        if self.token.is_some() && self.authority.is_none() && !is_loopback {
            return Err(Error::Settings(format!(
                "the token would travel to {address} unencrypted; use TLS"
            )));
        }
        let scheme = if self.authority.is_some() {
            "https"
        } else {
            "http"
        };
        let keepalive = Keepalive::within(self.patience);
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))
            .map_err(|_| malformed())?
            .tcp_nodelay(true)
            .http2_keep_alive_interval(keepalive.interval)
            .keep_alive_timeout(keepalive.timeout)
            .initial_stream_window_size(wire::WINDOW)
            .initial_connection_window_size(wire::WINDOW)
            .max_frame_size(wire::LARGEST_FRAME);
        if let Some(authority) = &self.authority {
            let tls = ClientTlsConfig::new()
                .domain_name(host)
                .ca_certificate(Certificate::from_pem(authority));
            let unusable = |error| {
                Error::Settings(format!(
                    "cannot use TLS for {address}: {}",
                    root_cause(&error)
                ))
            };
            endpoint = endpoint.tls_config(tls).map_err(unusable)?;
        }
        let authorization = self.token.as_deref().map(authorization).transpose()?;
        Ok(Dialer {
            address: address.to_owned(),
            endpoint,
            authorization,
            patience: self.patience,
        })
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector")
            .field("tls", &self.authority.is_some())
            .finish_non_exhaustive()
    }
}

/// The host and the port, if the host is a name or an IP address and nothing more.
pub(crate) fn split_address(address: &str) -> Option<(&str, &str)> {
    let (host, port) = address.rsplit_once(':')?;
    let in_brackets = host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    let is_valid = match in_brackets {
        Some(ip) => ip.parse::<std::net::Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.bytes().all(is_name_byte),
    };
    is_valid.then_some((host, port))
}

/// The header that carries a token.
pub(crate) fn authorization(token: &str) -> Result<MetadataValue<Ascii>> {
    let malformed = || {
        let advice = "a token must be 1 to 1024 printable ASCII characters, without spaces";
        Error::Settings(advice.into())
    };
    let is_printable = token.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_printable || !(1..=1024).contains(&token.len()) {
        return Err(malformed());
    }
    let mut header: MetadataValue<Ascii> =
        format!("Bearer {token}").parse().map_err(|_| malformed())?;
    header.set_sensitive(true);
    Ok(header)
}

/// The way to one worker. Its errors are reasons, to which the caller adds the address.
pub(crate) struct Dialer {
    pub(crate) address: String,
    endpoint: Endpoint,
    authorization: Option<MetadataValue<Ascii>>,
    patience: Duration,
}

impl Dialer {
    pub(crate) async fn dial(&self) -> Result<WorkerClient<Channel>, String> {
        let channel = self.with_timeout(self.endpoint.connect()).await?;
        Ok(WorkerClient::new(channel).max_decoding_message_size(wire::LARGEST_REPLY))
    }

    pub(crate) fn request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        if let Some(header) = &self.authorization {
            request
                .metadata_mut()
                .insert("authorization", header.clone());
        }
        request
    }

    /// Waits for something that a working worker does at once.
    pub(crate) async fn with_timeout<T, E: std::error::Error + 'static>(
        &self,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, String> {
        match tokio::time::timeout(self.patience, step).await {
            Ok(result) => result.map_err(|error| root_cause(&error)),
            Err(_) => Err(format!("it did not answer within {:?}", self.patience)),
        }
    }

    /// Waits for a reply that is due at once. It is `None` if the stream has ended, or if this
    /// release does not know its kind.
    pub(crate) async fn next_reply(
        &self,
        replies: &mut Streaming<Reply>,
    ) -> Result<Option<reply::Kind>, String> {
        let reply = self.with_timeout(replies.message()).await?;
        Ok(reply.and_then(|reply| reply.kind))
    }
}
