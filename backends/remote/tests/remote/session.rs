//! A client that sends whatever it is told to.

use std::time::Duration;

use tindra_ir::Graph;
use tindra_remote::Worker;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Status, Streaming};

use crate::proto::worker_client::WorkerClient;
use crate::proto::{self, Failure, Reply, Request, reply, request::Kind, value};

pub async fn channel(worker: &Worker) -> Channel {
    Endpoint::from_shared(format!("http://{}", worker.address()))
        .unwrap()
        .connect()
        .await
        .unwrap()
}

pub fn floats(shape: &[u64], elements: &[f32]) -> proto::Value {
    let data = elements.iter().flat_map(|x| x.to_le_bytes()).collect();
    let tensor = proto::Tensor {
        element_type: proto::ElementType::F32.into(),
        shape: shape.to_vec(),
        data,
        ..proto::Tensor::default()
    };
    proto::Value {
        kind: Some(value::Kind::Tensor(tensor)),
    }
}

pub fn onnx(graph: &Graph) -> Vec<u8> {
    tindra_onnx::export(graph, &Default::default())
        .unwrap()
        .protobuf()
}

pub fn load(onnx: Vec<u8>) -> Kind {
    let model = Some(proto::Model {
        onnx: onnx.into(),
        ..Default::default()
    });
    Kind::Load(proto::Load {
        model,
        list_steps: false,
    })
}

pub fn run(program: u64, x: proto::Value) -> Kind {
    Kind::Run(proto::Run {
        program,
        inputs: vec![x],
        ..Default::default()
    })
}

pub struct Session {
    requests: mpsc::UnboundedSender<Request>,
    replies: Streaming<Reply>,
    pub key: Vec<u8>,
}

impl Session {
    pub async fn unopened(worker: &Worker) -> Self {
        let (requests, sent) = mpsc::unbounded_channel();
        let replies = WorkerClient::new(channel(worker).await)
            .session(UnboundedReceiverStream::new(sent))
            .await;
        Self {
            requests,
            replies: replies.unwrap().into_inner(),
            key: Vec::new(),
        }
    }

    pub async fn open(worker: &Worker) -> Self {
        let mut session = Self::unopened(worker).await;
        let Ok(reply::Kind::Opened(opened)) = session.ask(Kind::Open(Default::default())).await
        else {
            panic!()
        };
        Self {
            key: opened.key.to_vec(),
            ..session
        }
    }

    pub fn send(&self, id: u64, kind: Kind) {
        self.requests
            .send(Request {
                id,
                kind: Some(kind),
            })
            .unwrap();
    }

    /// What a kind that is newer than the worker decodes to.
    pub fn send_unknown(&self, id: u64) {
        self.requests.send(Request { id, kind: None }).unwrap();
    }

    pub async fn next(&mut self) -> Result<(u64, reply::Kind), Status> {
        let reply = tokio::time::timeout(Duration::from_secs(60), self.replies.message())
            .await
            .unwrap()?
            .unwrap();
        Ok((reply.id, reply.kind.unwrap()))
    }

    pub async fn ask(&mut self, kind: Kind) -> Result<reply::Kind, Failure> {
        self.send(1000, kind);
        match self.next().await.unwrap() {
            (1000, reply::Kind::Failure(failure)) => Err(failure),
            (1000, kind) => Ok(kind),
            other => panic!("{other:?}"),
        }
    }

    pub async fn load(&mut self, graph: &Graph) -> u64 {
        let reply::Kind::Loaded(loaded) = self.ask(load(onnx(graph))).await.unwrap() else {
            panic!()
        };
        loaded.program
    }

    pub async fn put(&mut self, value: proto::Value) -> u64 {
        let reply = self.ask(Kind::Put(value)).await.unwrap();
        let reply::Kind::Value(proto::Value {
            kind: Some(value::Kind::Kept(kept)),
        }) = reply
        else {
            panic!()
        };
        kept.handle
    }

    pub async fn still_works(&mut self) {
        let program = self.load(&crate::square()).await;
        let reply::Kind::Ran(ran) = self
            .ask(run(program, floats(&[2], &[3.0, -2.0])))
            .await
            .unwrap()
        else {
            panic!()
        };
        assert_eq!(ran.outputs, [floats(&[2], &[9.0, 4.0])]);
    }
}
