//! Who may listen where, and who is served.

use std::net::TcpListener;
use std::time::Duration;

use tindra_remote::{Connector, Error};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::proto::{DescribeRequest, Source, worker_client::WorkerClient};
use crate::session::channel;
use crate::{LOOPBACK, interpreter, serving};

const TOKEN: &str = "a-token-for-these-tests";

#[test]
fn unsafe_settings_are_refused_before_listening() {
    let plain = || serving(interpreter());
    let certified = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let encrypted = plain().tls(certified.cert.pem(), certified.signing_key.serialize_pem());
    for (builder, address, words) in [
        (plain(), "0.0.0.0:0", "both TLS and a token"),
        (plain().token(TOKEN), "0.0.0.0:0", "both TLS and a token"),
        (encrypted, "[::]:0", "both TLS and a token"),
        (plain().token("short"), LOOPBACK, "at least 16"),
        (
            plain().tls("no certificate", "no key"),
            LOOPBACK,
            "certificate",
        ),
        (plain().peer("*", &Connector::new()), LOOPBACK, "HOST:PORT"),
        // Peers are checked, but not dialled, when a worker starts.
        (
            plain().peer("peer.invalid:1", &Connector::new().with_token(TOKEN)),
            LOOPBACK,
            "unencrypted",
        ),
    ] {
        let error = builder.listen(address).unwrap_err();
        assert!(
            matches!(&error, Error::Settings(message) if message.contains(words)),
            "{error}"
        );
    }
}

#[tokio::test]
async fn every_service_wants_the_token() {
    let worker = serving(interpreter())
        .token(TOKEN)
        .listen(LOOPBACK)
        .unwrap();
    let (mut client, mut health) = (
        WorkerClient::new(channel(&worker).await),
        HealthClient::new(channel(&worker).await),
    );
    let refusals = [
        client.describe(DescribeRequest {}).await.err(),
        client.fetch(Source::default()).await.err(),
        client.session(tokio_stream::empty()).await.err(),
        health.check(HealthCheckRequest::default()).await.err(),
    ];
    assert_eq!(
        refusals.map(|status| status.map(|status| status.code())),
        [Some(tonic::Code::Unauthenticated); 4]
    );
    let address = worker.address().to_string();
    for wrong in [&TOKEN[1..], &TOKEN[..20], &format!("{TOKEN}x")] {
        assert!(
            Connector::new()
                .with_token(wrong)
                .device(&address)
                .unwrap_err()
                .to_string()
                .contains("token is wrong")
        );
    }
    let connector = Connector::new().with_token(TOKEN);
    assert!(connector.device(&address).is_ok() && !format!("{connector:?}").contains(TOKEN));
}

#[test]
fn a_socket_that_says_nothing_is_given_up() {
    let silent = TcpListener::bind(LOOPBACK).unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let error = Connector::new()
        .with_patience(Duration::from_millis(100))
        .device(&address)
        .unwrap_err();
    assert!(matches!(error, Error::Unreachable { address: named, .. } if named == address));
}
