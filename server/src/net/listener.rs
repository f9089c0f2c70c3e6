//! The port, from reserving it to closing it.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use super::connection::{self, Standing};
use super::front::Front;
use crate::shared::{Phase, Shared};
use crate::{Error, Result, ServerBuilder};

const BACKLOG: u32 = 4096;
/// How long to wait when the process has no file descriptor to spare.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);
/// How many connections beyond the limit are answered at one time, and for how long. Probes must
/// get through, or a busy server would be restarted. Further ones are just closed.
const MOST_SURPLUS: usize = 64;
const SURPLUS_TIME: Duration = Duration::from_secs(2);

/// An address that is bound, but refuses connections.
pub(crate) struct Port {
    socket: TcpSocket,
    tls: Option<TlsAcceptor>,
}

pub(crate) struct Listener {
    inner: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Port {
    pub(crate) fn reserve(address: &str, builder: &ServerBuilder) -> Result<Self> {
        let cannot = |error| Error::Network(format!("cannot listen on {address:?}: {error}"));
        let found: Vec<SocketAddr> = address.to_socket_addrs().map_err(cannot)?.collect();
        // Of the addresses of `localhost`, clients are likeliest to try the IPv4 one.
        let chosen = found.iter().find(|x| x.is_ipv4()).or(found.first());
        let &chosen = chosen.ok_or_else(|| cannot(io::ErrorKind::NotFound.into()))?;
        let is_local = chosen.ip().to_canonical().is_loopback();
        if !is_local && builder.token.is_none() && !builder.is_public {
            return Err(Error::NeedsToken(address.to_owned()));
        }

        let tls = builder
            .tls
            .as_ref()
            .map(|(chain, key)| acceptor(chain, key));
        let tls = tls.transpose().map_err(|error| {
            Error::Settings(format!("cannot use the certificate and its key: {error}"))
        })?;
        let socket = bind(chosen).map_err(cannot)?;
        Ok(Self { socket, tls })
    }

    pub(crate) fn listen(self) -> io::Result<Listener> {
        Ok(Listener {
            inner: self.socket.listen(BACKLOG)?,
            tls: self.tls,
        })
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    // So that a restart need not wait for old connections. On Windows it would share the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    Ok(socket)
}

fn acceptor(chain: &str, key: &str) -> Result<TlsAcceptor, Box<dyn std::error::Error>> {
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())?;
    #[allow(deprecated, reason = "the other provider needs a large C build")]
    let provider = crypto::ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

impl Listener {
    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        self.inner.local_addr()
    }
}

/// Serves until the server drains and the last connection has ended.
pub(crate) async fn serve(listener: Listener, shared: Arc<Shared>) {
    let Listener { inner, tls } = listener;
    let front = Arc::new(Front::new(&shared).await);
    let mut connections = JoinSet::new();
    let mut surplus = JoinSet::new();
    let mut admit = |connections: &mut JoinSet<()>, stream: TcpStream| {
        while surplus.try_join_next().is_some() {}
        let serve = |standing| connection::serve(stream, tls.clone(), front.clone(), standing);
        if connections.len() < shared.limits.connections {
            connections.spawn(serve(Standing::Admitted));
        } else if surplus.len() < MOST_SURPLUS {
            surplus.spawn(tokio::time::timeout(SURPLUS_TIME, serve(Standing::Surplus)));
        }
    };

    let mut draining = std::pin::pin!(shared.reached(Phase::Draining));
    loop {
        shared.connections.store(connections.len(), Relaxed);
        tokio::select! {
            biased;
            () = &mut draining => break,
            Some(_) = connections.join_next() => {}
            accepted = inner.accept() => match accepted {
                Ok((stream, _)) => admit(&mut connections, stream),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
            },
        }
    }

    // Closing the port would reset the connections that the system has accepted for us.
    let mut last = Vec::new();
    if let Ok(inner) = inner.into_std() {
        last.extend(
            inner
                .incoming()
                .map_while(Result::ok)
                .take(BACKLOG as usize),
        );
    }
    for stream in last {
        if let Ok(stream) = stream
            .set_nonblocking(true)
            .and_then(|()| TcpStream::from_std(stream))
        {
            admit(&mut connections, stream);
        }
    }
    while connections.join_next().await.is_some() {}
}
