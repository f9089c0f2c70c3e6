//! Values that go from one session to another, within a worker or between two.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tindra_backend::Error;
use tindra_pool::memory::value_bytes;
use tokio::sync::oneshot;
use tonic::transport::Channel;

use super::call::{Call, reply_message};
use super::server::{SessionKey, WorkerState};
use super::session::Session;
use super::values::{KeptValue, TensorCharges};
use crate::Connector;
use crate::connector::{Dialer, split_address};
use crate::sync::{Mutex, lock};
use crate::wire::proto::worker_client::WorkerClient;
use crate::wire::proto::{self, Failure, Reply, failure::Code, reply};
use crate::wire::{Manifest, Outbox, OutboxStream, Urgency};

const MOST_CONNECTIONS: usize = 256;

/// A pattern is `HOST:PORT`, or `HOST:*` for any port.
fn matches(pattern: &str, address: &str) -> bool {
    let same_host = |host: &str| split_address(address).is_some_and(|(other, _)| other == host);
    pattern == address || pattern.strip_suffix(":*").is_some_and(same_host)
}

/// Whether a worker with these peers may dial `address`.
pub fn allows(patterns: &[String], address: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern, address))
}

/// The other workers that this one may fetch values from.
pub struct Peers {
    pub patterns: Vec<String>,
    /// One for each pattern.
    connectors: Vec<Connector>,
    connections: Mutex<HashMap<String, WorkerClient<Channel>>>,
}

impl Peers {
    pub fn new(peers: Vec<(String, Connector)>) -> crate::Result<Self> {
        // Making a dialer checks the settings, so that a mistake shows when the worker starts.
        for (pattern, connector) in &peers {
            let address = match pattern.strip_suffix(":*") {
                Some(host) => format!("{host}:0"),
                None => pattern.clone(),
            };
            connector.dialer(&address)?;
        }
        let (patterns, connectors) = peers.into_iter().unzip();
        Ok(Self {
            patterns,
            connectors,
            connections: Mutex::default(),
        })
    }

    /// The way to `address`, if it is among the peers.
    fn dialer(&self, address: &str) -> Result<Dialer, Failure> {
        let Some(index) = self
            .patterns
            .iter()
            .position(|pattern| matches(pattern, address))
        else {
            return Err(Failure::invalid(format!(
                "the worker may not dial {address:?}"
            )));
        };
        self.connectors[index]
            .dialer(address)
            .map_err(|error| Failure::invalid(error.to_string()))
    }

    /// Copies a value from the worker at `address`, and charges it to `session`.
    async fn fetch(
        &self,
        session: &Session,
        address: &str,
        source: proto::Source,
    ) -> Result<KeptValue, Failure> {
        let dialer = self.dialer(address)?;
        // After a failure the connection is forgotten, so that the next fetch dials afresh.
        let lost = |reason: String| {
            lock(&self.connections).remove(address);
            Failure::new(
                Code::Unavailable,
                format!("it cannot reach its peer, worker {address}: {reason}"),
            )
        };
        let cut_short = || lost("it did not send the value".into());

        // Ask for the value.
        let known = lock(&self.connections).get(address).cloned();
        let mut peer = match known {
            Some(peer) => peer,
            None => self.remember(address, dialer.dial().await.map_err(lost)?),
        };
        let fetching = peer.fetch(dialer.request(source));
        let response = dialer.with_timeout(fetching).await.map_err(lost)?;
        let mut replies = response.into_inner();

        // The first reply describes it, and chunks bring the rest.
        let mut description = match dialer.next_reply(&mut replies).await.map_err(lost)? {
            Some(reply::Kind::Value(value)) => value,
            Some(reply::Kind::Failure(failure)) => return Err(lost(failure.message)),
            _ => return Err(cut_short()),
        };
        let manifest = Manifest::of(std::slice::from_mut(&mut description))?;
        let charges = session.charge_tensors(manifest.tensors(), manifest.bytes())?;
        let mut incoming = manifest.allocate()?;
        while !incoming.is_whole() {
            match dialer.next_reply(&mut replies).await.map_err(lost)? {
                Some(reply::Kind::Chunk(chunk)) => incoming.fill(&chunk)?,
                _ => return Err(cut_short()),
            }
        }

        // Read to the end. Leaving earlier would reset the stream, and servers close a connection
        // on which that happens often.
        _ = dialer.next_reply(&mut replies).await;
        let value = incoming.unpack().value(&description)?;
        Ok(KeptValue { value, charges })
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

/// The value that `source` names, in any session of this worker.
fn find(worker: &WorkerState, source: &proto::Source) -> Result<Arc<KeptValue>, Failure> {
    let unknown = || Failure::invalid("no session has that key; it may have ended");
    let key = SessionKey::try_from(&source.key[..]).map_err(|_| unknown())?;
    let session = lock(&worker.sessions).get(&key).and_then(Weak::upgrade);
    session.ok_or_else(unknown)?.value(source.handle)
}

/// The replies to another worker's `Fetch`.
pub fn serve(worker: &WorkerState, source: &proto::Source) -> OutboxStream<Reply> {
    let (outbox, outgoing) = Outbox::open();
    let answer = find(worker, source).and_then(KeptValue::into_reply);
    outbox.post(Urgency::Control, reply_message(0, answer));
    outbox.close();
    outgoing
}

/// Copies a value of another session into the caller's.
pub fn pull(call: Call, pull: proto::Pull, request_charges: TensorCharges) {
    let (stop, stopped) = oneshot::channel();
    call.stop.on_set(Box::new(move || _ = stop.send(())));
    tokio::spawn(async move {
        let session = &call.session;
        let source = pull.source.unwrap_or_default();
        let copy = tokio::select! {
            copy = copy_value(session, &pull.address, source) => copy,
            _ = stopped => Err(Error::Stopped.into()),
        };
        let answer = copy.map(|kept| reply::Kind::Value(session.keep_value(kept)).into());
        drop(request_charges);
        call.answer(answer);
    });
}

/// An empty `address` means this worker.
async fn copy_value(
    session: &Session,
    address: &str,
    source: proto::Source,
) -> Result<KeptValue, Failure> {
    if !address.is_empty() {
        return session.worker.peers.fetch(session, address, source).await;
    }
    let value = find(&session.worker, &source)?.value.clone();
    let charges = session.charge_tensors(value.parts().count(), value_bytes(&value))?;
    Ok(KeptValue { value, charges })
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
