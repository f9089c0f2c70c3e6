//! A worker's memory limit, under runs and loads whose needs are not plain to see.

use std::sync::Arc;
use std::time::Duration;

use tindra_backend::device::{Datum, Device, DeviceInfo, Instance, Job};
use tindra_backend::{Backend, Error, Program};
use tindra_ir::{Builder, DType, Graph, Op, Tensor, TensorType};
use tindra_remote::Worker;
use tindra_runtime::{Context, Host, LoadOptions, RunOptions};

use crate::device::Recorder;
use crate::proto::{self, failure::Code, reply, request::Kind};
use crate::session::{Session, floats, load, run};
use crate::{LOOPBACK, connect, interpreter, serving};

const LIMIT: usize = 1_600_000;

struct Limited(Recorder);

impl Device for Limited {
    fn name(&self) -> &str {
        "limited"
    }

    fn backend(&self) -> Arc<dyn Backend> {
        self.0.backend()
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::default().with_memory(LIMIT)
    }

    fn load(&self, program: &Arc<dyn Program>) -> tindra_backend::Result<Box<dyn Instance>> {
        self.0.load(program)
    }

    fn memory_in_use(&self) -> usize {
        0
    }
}

fn nonzero() -> Graph {
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::F32, [1]))
        .unwrap();
    let y = builder.add(Op::NonZero, &[x]).unwrap();
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

async fn start() -> (Recorder, Worker, Session, u64) {
    let recorder = Recorder::default();
    let worker = serving(Limited(recorder.clone())).listen(LOOPBACK).unwrap();
    let mut session = Session::open(&worker).await;
    let program = session.load(&nonzero()).await;
    (recorder, worker, session, program)
}

/// Fails jobs as a runner would that needs `needed` bytes, until one may use so many.
async fn job_with(recorder: &Recorder, needed: usize) -> Job {
    for _ in 0..60_000 {
        let job = {
            let mut jobs = recorder.0.lock().unwrap();
            assert!(jobs.iter().map(Job::memory_limit).sum::<usize>() <= LIMIT);
            (!jobs.is_empty()).then(|| jobs.remove(0))
        };
        match job {
            Some(job) if job.memory_limit() >= needed => return job,
            Some(job) => {
                let limit = job.memory_limit();
                job.finish(Err(Error::out_of_memory(limit + 1, limit)));
            }
            None => tokio::time::sleep(Duration::from_millis(1)).await,
        }
    }
    panic!("no job came that may use {needed} bytes");
}

fn succeed(mut job: Job) {
    job.operands().outputs[0] = Datum::Host(Tensor::zeros(DType::I64, &[1, 1]).unwrap().into());
    job.finish(Ok(()));
}

#[tokio::test]
async fn runs_that_fit_only_alone_take_turns() {
    let (recorder, _worker, mut session, program) = start().await;
    for id in 1..=4 {
        session.send(id, run(program, floats(&[1], &[1.0])));
    }
    for _ in 0..4 {
        succeed(job_with(&recorder, LIMIT * 6 / 10).await);
        assert!(matches!(session.next().await, Ok((_, reply::Kind::Ran(_)))));
    }
}

#[tokio::test]
async fn a_run_that_waits_for_memory_can_be_cancelled_and_can_time_out() {
    let (recorder, _worker, mut session, program) = start().await;
    session.send(1, run(program, floats(&[1], &[1.0])));
    let large = job_with(&recorder, LIMIT * 9 / 10).await;

    for (id, timeout_micros) in [(2, None), (3, Some(200_000))] {
        let request = proto::Run {
            program,
            inputs: vec![floats(&[1], &[1.0])],
            timeout_micros,
            ..Default::default()
        };
        session.send(id, Kind::Run(request));
        // Its first attempt has what is left. The second has to wait.
        let pause = tokio::time::sleep(Duration::from_millis(100));
        let stopped = tokio::select! {
            _ = job_with(&recorder, LIMIT / 2) => panic!("two runs have most of the memory"),
            reply = session.next() => Some(reply),
            () = pause, if timeout_micros.is_none() => None,
        };
        let reply = match stopped {
            Some(reply) => reply,
            None => {
                session.send(id, Kind::Cancel(proto::Empty {}));
                tokio::select! {
                    _ = job_with(&recorder, LIMIT / 2) => panic!("a cancelled run has started"),
                    reply = session.next() => reply,
                }
            }
        };
        let Ok((_, reply::Kind::Failure(failure))) = reply else {
            panic!("{reply:?}");
        };
        assert_eq!(failure.code(), Code::Stopped);
    }
    succeed(large);
    assert!(matches!(session.next().await, Ok((1, reply::Kind::Ran(_)))));
}

/// A length-delimited protobuf field.
fn field(number: u32, bytes: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(number, &bytes.to_vec(), &mut encoded);
    encoded
}

#[tokio::test]
async fn a_short_protobuf_that_would_decode_to_much_memory_is_refused() {
    let worker = serving(interpreter().with_memory(LIMIT))
        .listen(LOOPBACK)
        .unwrap();
    let mut session = Session::open(&worker).await;
    let listed_zeros = field(5, &field(7, &vec![0; 2_000_000]));
    let empty_names = field(1, &field(1, &[]).repeat(1_000_000));
    let dense_gigabyte = field(15, &field(3, &[0x80, 0x80, 0x80, 0x80, 0x04]));
    for graph in [listed_zeros, empty_names, dense_gigabyte] {
        let refusal = session.ask(load(field(7, &graph))).await.unwrap_err();
        assert_eq!(refusal.code(), Code::OutOfMemory, "{refusal:?}");
    }
    session.still_works().await;
}

#[test]
fn a_weight_loads_although_there_is_no_room_for_two_of_it() {
    const LENGTH: usize = 10_000_000;
    let mut builder = Builder::new();
    let at = builder.input("at", TensorType::scalar(DType::I64)).unwrap();
    let mut table = vec![0i32; LENGTH];
    table[LENGTH - 1] = 7;
    let table = builder.constant(Tensor::vector(table)).unwrap();
    let y = builder.add(Op::Gather { axis: 0 }, &[table, at]).unwrap();
    builder.output("y", y).unwrap();

    let device = interpreter().with_memory(5 * LENGTH);
    let worker = serving(device).listen(LOOPBACK).unwrap();
    let host = Host::builder().device(connect(&worker)).build().unwrap();
    let network = host
        .add("main", builder.finish().unwrap(), &LoadOptions::new())
        .unwrap();
    let mut context = Context::from_iter([("at", Tensor::scalar(-1i64))]);
    network.run(&mut context, &RunOptions::new()).unwrap();
    assert_eq!(context.output("y"), Ok(&Tensor::scalar(7i32).into()));
}
