//! Values that go from one session to another, within a worker or between two.

use std::collections::HashMap;
use std::sync::Arc;

use tindra_backend::Error;
use tokio::sync::oneshot;
use tonic::transport::Channel;

use super::call::{Call, letter};
use super::server::{Key, Shared};
use super::session::{self, Kept, Payment, Session};
use crate::Connector;
use crate::connector::split_address;
use crate::sync::{Mutex, lock};
use crate::wire::proto::worker_client::WorkerClient;
use crate::wire::proto::{self, Failure, Reply, failure::Code, reply};
use crate::wire::{Manifest, Outbox, Outgoing, Rank};

const MOST_CONNECTIONS: usize = 256;

fn matches(pattern: &str, address: &str) -> bool {
    let same_host = |host: &str| split_address(address).is_some_and(|(other, _)| other == host);
    pattern == address || pattern.strip_suffix(":*").is_some_and(same_host)
}

/// Whether a worker with these peers may dial `address`.
pub fn allows(patterns: &[String], address: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern, address))
}

pub struct Peers {
    pub patterns: Vec<String>,
    connectors: Vec<Connector>,
    connections: Mutex<HashMap<String, WorkerClient<Channel>>>,
}

impl Peers {
    pub fn new(peers: Vec<(String, Connector)>) -> crate::Result<Self> {
        for (pattern, connector) in &peers {
            connector.dialer(
                &pattern
                    .strip_suffix(":*")
                    .map_or(pattern.clone(), |host| format!("{host}:0")),
            )?;
        }
        let (patterns, connectors) = peers.into_iter().unzip();
        Ok(Self {
            patterns,
            connectors,
            connections: Mutex::default(),
        })
    }

    async fn fetch(
        &self,
        session: &Session,
        address: &str,
        source: proto::Source,
    ) -> Result<Kept, Failure> {
        let allowed = self
            .patterns
            .iter()
            .position(|pattern| matches(pattern, address));
        let allowed = allowed
            .ok_or_else(|| Failure::invalid(format!("the worker may not dial {address:?}")))?;
        let dialer = self.connectors[allowed]
            .dialer(address)
            .map_err(|error| Failure::invalid(error.to_string()))?;
        let lost = |reason: String| {
            lock(&self.connections).remove(address);
            Failure::new(
                Code::Unavailable,
                format!("it cannot reach its peer, worker {address}: {reason}"),
            )
        };
        let known = lock(&self.connections).get(address).cloned();
        let mut peer = match known {
            Some(peer) => peer,
            None => self.remember(address, dialer.dial().await.map_err(lost)?),
        };
        let mut replies = dialer
            .in_time(peer.fetch(dialer.request(source)))
            .await
            .map_err(lost)?
            .into_inner();
        let cut_short = || lost("it did not send the value".into());

        let mut value = match dialer
            .in_time(replies.message())
            .await
            .map_err(lost)?
            .and_then(|reply| reply.kind)
        {
            Some(reply::Kind::Value(value)) => value,
            Some(reply::Kind::Failure(failure)) => return Err(lost(failure.message)),
            _ => return Err(cut_short()),
        };
        let manifest = Manifest::of(std::slice::from_mut(&mut value))?;
        let payment = session.pay(manifest.tensors(), manifest.bytes())?;
        let mut parcel = manifest.allocate()?;
        while !parcel.is_whole() {
            match dialer
                .in_time(replies.message())
                .await
                .map_err(lost)?
                .and_then(|reply| reply.kind)
            {
                Some(reply::Kind::Chunk(chunk)) => parcel.fill(&chunk)?,
                _ => return Err(cut_short()),
            }
        }
        // Leaving before the end would reset the stream, and servers close connections that do so
        // often.
        _ = dialer.in_time(replies.message()).await;
        Ok(Kept {
            value: parcel.unpack().value(&value)?,
            payment,
        })
    }

    fn remember(&self, address: &str, peer: WorkerClient<Channel>) -> WorkerClient<Channel> {
        let mut connections = lock(&self.connections);
        if connections.len() == MOST_CONNECTIONS {
            connections.clear();
        }
        connections
            .entry(address.to_owned())
            .or_insert(peer)
            .clone()
    }
}

fn find(shared: &Shared, source: &proto::Source) -> Result<Arc<Kept>, Failure> {
    let session = Key::try_from(&source.key[..])
        .ok()
        .and_then(|key| lock(&shared.sessions).get(&key)?.upgrade());
    session
        .ok_or_else(|| Failure::invalid("no session has that key; it may have ended"))?
        .value(source.handle)
}

/// The replies to another worker's `Fetch`.
pub fn serve(shared: &Shared, source: &proto::Source) -> Outgoing<Reply> {
    let (outbox, outgoing) = Outbox::open();
    outbox.post(
        Rank::Control,
        letter(0, find(shared, source).and_then(Kept::answer)),
    );
    outbox.close();
    outgoing
}

pub fn pull(call: Call, proto::Pull { address, source }: proto::Pull, waiting: Payment) {
    let (stop, stopped) = oneshot::channel();
    call.stop.on_set(Box::new(move || _ = stop.send(())));
    tokio::spawn(async move {
        let (session, source) = (&call.session, source.unwrap_or_default());
        let copy = async {
            if !address.is_empty() {
                return session.shared.peers.fetch(session, &address, source).await;
            }
            let value = find(&session.shared, &source)?.value.clone();
            Ok(Kept {
                payment: session.pay(session::tensors(&value).len(), session::bytes(&value))?,
                value,
            })
        };
        let copy =
            tokio::select! { copy = copy => copy, _ = stopped => Err(Error::Stopped.into()) };
        let answer = copy.map(|kept| reply::Kind::Value(session.keep(kept)).into());
        drop(waiting);
        call.answer(answer);
    });
}

#[test]
fn a_pattern_allows_only_its_own_host() {
    let patterns = ["a.test:1".to_owned(), "b.test:*".to_owned()];
    assert!(
        ["a.test:1", "b.test:2"]
            .iter()
            .all(|address| allows(&patterns, address))
    );
    for address in [
        "a.test:10",
        "a.test",
        "b.test.c.test:2",
        "b.test:2@c.test:3",
        "c.test/b.test:2",
        "",
    ] {
        assert!(!allows(&patterns, address), "{address}");
    }
}
