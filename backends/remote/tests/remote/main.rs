//! Workers in this process, on loopback. The CLI's tests have the conformance suite and the faults
//! of real processes.

mod access;
mod compatibility;
mod device;
mod memory;
mod protocol;
mod session;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tindra_backend::device::{Device, Done, LocalDevice};
use tindra_interpreter::Interpreter;
use tindra_ir::op::BinaryOp;
use tindra_ir::{Builder, Constant, DType, Dim, Graph, TensorType};
use tindra_remote::{Connector, RemoteDevice, Worker, WorkerBuilder};

#[allow(clippy::all, dead_code, reason = "generated")]
mod proto {
    tonic::include_proto!("tindra.worker.v1");
}

const LOOPBACK: &str = "127.0.0.1:0";

fn interpreter() -> LocalDevice {
    LocalDevice::new("main", Arc::new(Interpreter::new()))
}

fn serving(device: impl Device) -> WorkerBuilder {
    Worker::builder().threads(1).device(device)
}

fn connect(worker: &Worker) -> RemoteDevice {
    Connector::new()
        .device(&worker.address().to_string())
        .unwrap()
}

/// y = x * x, of any length.
fn square() -> Graph {
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::F32, [Dim::symbol("n")]))
        .unwrap();
    let y = builder.binary(BinaryOp::Mul, x, x).unwrap();
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

/// y = x + weights, for a scalar x.
fn offset(weights: impl Into<Constant>) -> Graph {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::F32)).unwrap();
    let weights = builder.constant(weights).unwrap();
    let y = builder.binary(BinaryOp::Add, x, weights).unwrap();
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

fn copy<T: Send + 'static>(start: impl FnOnce(Done<T>)) -> tindra_backend::Result<T> {
    let (done, copied) = mpsc::channel();
    start(Done::new(move |copy| _ = done.send(copy)));
    copied.recv().unwrap()
}

#[track_caller]
fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "it never happened that {what}"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}
