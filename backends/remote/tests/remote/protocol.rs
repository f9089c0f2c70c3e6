//! Requests that are malformed, too large or not the client's to make leave the worker serving.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;
use tindra_backend::device::Device;
use tindra_ir::{Builder, DType, Op, Tensor, TensorType};
use tindra_remote::Worker;
use tindra_testsuite::devices::Rigged;
use tonic::codegen::http::uri::PathAndQuery;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::proto::{self, Empty, failure::Code, reply, request::Kind};
use crate::session::{Session, channel, floats, load, onnx, run};
use crate::{LOOPBACK, connect, eventually, interpreter, offset, serving, square};

fn small_worker() -> Worker {
    serving(interpreter().with_memory(1 << 20))
        .listen(LOOPBACK)
        .unwrap()
}

#[tokio::test]
async fn a_bad_request_fails_alone() {
    let worker = small_worker();
    let mut session = Session::open(&worker).await;
    let program = session.load(&square()).await;
    let mut typeless = floats(&[1], &[1.0]);
    if let Some(proto::value::Kind::Tensor(tensor)) = &mut typeless.kind {
        tensor.element_type = 99;
    }
    let huge_model = proto::Model {
        onnx_size: 1 << 40,
        ..Default::default()
    };
    for (request, code) in [
        (Kind::Put(floats(&[3], &[1.0])), Code::Invalid),
        (Kind::Put(typeless), Code::Invalid),
        (Kind::Put(proto::Value::default()), Code::Invalid),
        (Kind::Put(floats(&[1; 33], &[1.0])), Code::TooLarge),
        (Kind::Put(floats(&[1 << 40, 1 << 40], &[])), Code::TooLarge),
        (Kind::Put(floats(&[(1 << 18) + 1], &[])), Code::OutOfMemory),
        (
            Kind::Load(proto::Load {
                model: Some(huge_model),
                list_steps: false,
            }),
            Code::OutOfMemory,
        ),
        (Kind::Load(proto::Load::default()), Code::Invalid),
        (load(b"<html>".to_vec()), Code::Invalid),
        (run(program, floats(&[1, 1], &[1.0])), Code::Invalid),
        (run(program + 1, floats(&[1], &[1.0])), Code::Invalid),
        (Kind::Get(program), Code::Invalid),
        (Kind::Release(77), Code::Invalid),
        (Kind::Open(Default::default()), Code::Invalid),
    ] {
        let described = format!("{request:?}");
        assert_eq!(
            session.ask(request).await.map_err(|failure| failure.code()),
            Err(code),
            "{described}"
        );
    }
    session.still_works().await;
}

#[tokio::test]
async fn a_small_model_cannot_take_more_than_the_limit() {
    let worker = small_worker();
    let mut session = Session::open(&worker).await;
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::F32)).unwrap();
    let shape = builder.ints(&[1 << 20, 1 << 20]).unwrap();
    let y = builder.add(Op::Expand, &[x, shape]).unwrap();
    builder.output("y", y).unwrap();
    let program = session.load(&builder.finish().unwrap()).await;
    assert_eq!(
        session
            .ask(run(program, floats(&[], &[1.0])))
            .await
            .unwrap_err()
            .code(),
        Code::OutOfMemory
    );
    session.still_works().await;
}

#[tokio::test]
async fn a_broken_stream_ends_only_its_own_session() {
    let worker = small_worker();
    let mut bystander = Session::open(&worker).await;
    let announce = || (1, Kind::Put(floats(&[2], &[])));
    let chunk = |bytes: usize| (1, Kind::Chunk(vec![0; bytes].into()));
    for (requests, code) in [
        (vec![announce(), chunk(9)], tonic::Code::InvalidArgument),
        (vec![announce(), announce()], tonic::Code::InvalidArgument),
        (vec![announce(), chunk(5 << 20)], tonic::Code::OutOfRange),
    ] {
        let mut session = Session::open(&worker).await;
        requests
            .into_iter()
            .for_each(|(id, kind)| session.send(id, kind));
        let status = loop {
            match session.next().await {
                Ok((_, reply)) => assert!(matches!(reply, reply::Kind::Failure(_))),
                Err(status) => break status,
            }
        };
        assert_eq!(status.code(), code, "{status}");
    }
    let mut unopened = Session::unopened(&worker).await;
    unopened.send(1, Kind::Get(1));
    assert!(
        unopened
            .next()
            .await
            .unwrap_err()
            .message()
            .contains("`open`")
    );

    // A string in the place of the id cannot be decoded.
    let mut grpc = tonic::client::Grpc::new(channel(&worker).await);
    grpc.ready().await.unwrap();
    let (garbage, path) = (
        tokio_stream::once("garbage".to_owned()),
        "/tindra.worker.v1.Worker/Session",
    );
    let codec = tonic_prost::ProstCodec::<String, proto::Reply>::default();
    let replies = grpc
        .streaming(
            tonic::Request::new(garbage),
            PathAndQuery::from_static(path),
            codec,
        )
        .await;
    assert!(
        replies
            .unwrap()
            .into_inner()
            .message()
            .await
            .unwrap_err()
            .message()
            .contains("decode")
    );

    let mut socket = TcpStream::connect(worker.address()).unwrap();
    socket
        .write_all(b"GET / HTTP/1.1\r\nHost: worker\r\n\r\n")
        .unwrap();
    _ = socket.read_to_end(&mut Vec::new());

    assert_eq!(connect(&worker).memory_of_all_clients(), Ok(0));
    bystander.still_works().await;
}

#[tokio::test]
async fn damaged_requests_are_answered() {
    let worker = small_worker();
    let mut session = Session::open(&worker).await;
    let program = session.load(&square()).await;
    let originals = [
        load(onnx(&offset(Tensor::vector(vec![1f32, 2.0])))),
        run(program, floats(&[2], &[1.0, 2.0])),
    ];
    let mut answered = 0;
    for original in originals.map(|kind| {
        proto::Request {
            id: 0,
            kind: Some(kind),
        }
        .encode_to_vec()
    }) {
        for (position, flip) in
            (0..original.len()).flat_map(|position| [(position, 1), (position, 0x48)])
        {
            let mut bytes = original.clone();
            bytes[position] ^= flip;
            let Ok(proto::Request {
                kind: Some(kind), ..
            }) = proto::Request::decode(Bytes::from(bytes))
            else {
                continue;
            };
            if matches!(kind, Kind::Chunk(_) | Kind::Cancel(_)) {
                continue;
            }
            // Damage may announce chunks, which would be waited for.
            let announces = matches!(
                &kind,
                Kind::Load(load) if load.model.as_ref().is_none_or(|model| model.onnx.is_empty())
            );
            let must_cancel = announces || !matches!(kind, Kind::Load(_));
            session.send(1, kind);
            if must_cancel {
                session.send(1, Kind::Cancel(Empty {}));
            }
            if let (_, reply::Kind::Failure(failure)) = session.next().await.unwrap() {
                assert_ne!(failure.code(), Code::Failed, "{failure:?}");
            }
            answered += 1;
        }
    }
    assert!(answered > 100);
    session.still_works().await;
}

#[tokio::test]
async fn one_session_cannot_name_what_another_holds() {
    let worker = small_worker();
    let (mut owner, mut other) = (Session::open(&worker).await, Session::open(&worker).await);
    let (handle, program) = (
        owner.put(floats(&[1], &[7.0])).await,
        owner.load(&square()).await,
    );
    let pull = |key: &[u8]| {
        let source = Some(proto::Source {
            key: key.to_vec().into(),
            handle,
        });
        Kind::Pull(proto::Pull {
            address: String::new(),
            source,
        })
    };
    let x = floats(&[1], &[1.0]);
    for request in [
        Kind::Get(handle),
        Kind::Release(handle),
        run(program, x),
        pull(&other.key),
        pull(&[0; 16]),
        pull(&[]),
    ] {
        assert_eq!(other.ask(request).await.unwrap_err().code(), Code::Invalid);
    }
    assert!(other.ask(pull(&owner.key)).await.is_ok());
    assert_eq!(
        owner.ask(Kind::Get(handle)).await,
        Ok(reply::Kind::Value(floats(&[1], &[7.0])))
    );
}

#[tokio::test]
async fn a_worker_opens_no_file_and_dials_no_stranger() {
    let worker = small_worker();
    let mut session = Session::open(&worker).await;
    let folder = tempfile::tempdir().unwrap();
    let options = tindra_onnx::ExportOptions::new().with_largest_file(0);
    let export = tindra_onnx::export(&offset(Tensor::vector(vec![1f32; 1000])), &options).unwrap();
    export.save(folder.path().join("model.onnx")).unwrap();
    // No other test minds the working directory, and from here the model's data is there to be
    // opened.
    std::env::set_current_dir(folder.path()).unwrap();
    let refused = session
        .ask(load(std::fs::read("model.onnx").unwrap()))
        .await
        .unwrap_err();
    std::env::set_current_dir(env!("CARGO_MANIFEST_DIR")).unwrap();
    assert!(
        refused.code() == Code::Invalid && refused.message.contains("model.onnx.data"),
        "{refused:?}"
    );

    let stranger = TcpListener::bind(LOOPBACK).unwrap();
    stranger.set_nonblocking(true).unwrap();
    let pull = proto::Pull {
        address: stranger.local_addr().unwrap().to_string(),
        source: None,
    };
    assert!(
        session
            .ask(Kind::Pull(pull))
            .await
            .unwrap_err()
            .message
            .contains("may not dial")
    );
    assert!(stranger.accept().is_err());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn draining_finishes_open_requests_and_takes_no_new_ones() {
    let device = Arc::new(Rigged::new(Arc::new(interpreter())));
    let worker = Worker::builder()
        .devices([device.clone() as Arc<dyn Device>])
        .listen(LOOPBACK)
        .unwrap();
    let (mut session, mut health) = (
        Session::open(&worker).await,
        HealthClient::new(channel(&worker).await),
    );
    let mut status = async || {
        health
            .check(HealthCheckRequest::default())
            .await
            .unwrap()
            .get_ref()
            .status()
    };
    assert_eq!(status().await, ServingStatus::Serving);
    let program = session.load(&square()).await;
    device.runs().close();
    session.send(1, run(program, floats(&[1], &[3.0])));
    eventually("the run arrives", || device.runs().held() == 1);

    let ending = std::thread::spawn(|| worker.shut_down());
    assert!(matches!(
        session.next().await,
        Ok((_, reply::Kind::Draining(_)))
    ));
    // Sessions and the health service hear of it in either order.
    let until_not_serving = async { while status().await != ServingStatus::NotServing {} };
    tokio::time::timeout(std::time::Duration::from_secs(30), until_not_serving)
        .await
        .expect("the worker reports that it is not serving");
    while session
        .ask(Kind::Put(floats(&[], &[1.0])))
        .await
        .map_err(|failure| failure.code())
        != Err(Code::Unavailable)
    {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    device.runs().open();
    assert!(matches!(
        session.next().await,
        Ok((1, reply::Kind::Ran(ran))) if ran.outputs == [floats(&[1], &[9.0])]
    ));
    assert_eq!(
        session.next().await.unwrap_err().code(),
        tonic::Code::Unavailable
    );
    ending.join().unwrap();
}

#[test]
fn a_connection_that_stays_silent_is_closed() {
    use std::io::{Read, Write};

    let builder = crate::serving(crate::interpreter());
    let builder = builder.patience(std::time::Duration::from_millis(100));
    let worker = builder.listen(crate::LOOPBACK).unwrap();
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    for sent in [0, 5, preface.len()] {
        let mut socket = std::net::TcpStream::connect(worker.address()).unwrap();
        socket.write_all(&preface[..sent]).unwrap();
        let patience = std::time::Duration::from_secs(60);
        socket.set_read_timeout(Some(patience)).unwrap();
        let end = socket
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind());
        assert!(
            matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)),
            "{end:?}"
        );
    }
}
