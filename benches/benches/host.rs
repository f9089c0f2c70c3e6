//! What the host adds to a request, on the CPU backend.
#![allow(missing_docs)]

use std::sync::Arc;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tindra::ir::op::{BinaryOp, UnaryOp};
use tindra::ir::{Builder, Graph, TensorType};
use tindra::runtime::parallel::ParallelDevice;
use tindra::runtime::{LocalDevice, Network};
use tindra::{Context, Cpu, DType, Host, LoadOptions, RunOptions, Tensor};

fn chain(nodes: usize) -> tindra::ir::Result<Graph> {
    let mut builder = Builder::new();
    let mut x = builder.input("x", TensorType::new(DType::F32, [4]))?;
    for _ in 0..nodes {
        x = builder.unary(UnaryOp::Relu, x)?;
    }
    builder.output("y", x)?;
    builder.finish()
}

/// Unfused, so that each node is an operator of its own.
fn network(nodes: usize) -> Network {
    let host = Host::builder()
        .threads(2)
        .device(LocalDevice::new("cpu", Arc::new(Cpu::new())))
        .build()
        .expect("it starts");
    let graph = chain(nodes).expect("the graph is valid");
    let options = LoadOptions::new().with_optimize(false);
    host.add("chain", graph, &options).expect("it loads")
}

fn context() -> Context {
    Context::from_iter([("x", Tensor::vector(vec![1f32, -2.0, 3.0, -4.0]))])
}

/// The cost of one further operator is a hundredth of the difference between the two sizes.
fn blocking(c: &mut Criterion) {
    for nodes in [1, 101] {
        let network = network(nodes);
        let mut context = context();
        let options = RunOptions::new();
        c.bench_function(&format!("host/blocking/{nodes}_nodes"), |b| {
            b.iter(|| network.run(&mut context, &options).expect("it runs"));
        });
    }
}

fn submitted(c: &mut Criterion) {
    let network = network(1);
    let options = RunOptions::new();
    let mut group = c.benchmark_group("host/submitted");
    for at_once in [1, 32] {
        let mut contexts = vec![context(); at_once];
        group.throughput(Throughput::Elements(at_once as u64));
        group.bench_function(BenchmarkId::from_parameter(at_once), |b| {
            b.iter(|| {
                let pending: Vec<_> = contexts
                    .drain(..)
                    .map(|context| network.submit(context, &options))
                    .collect();
                contexts.extend(
                    pending
                        .into_iter()
                        .map(|pending| pending.wait().into_result().expect("it runs")),
                );
            });
        });
    }
}

/// A chain of single operators on two components, read at its end.
fn parallel(c: &mut Criterion) {
    let device = |name| LocalDevice::new(name, Arc::new(Cpu::new()));
    let host = Host::builder()
        .threads(2)
        .device(device("a"))
        .device(device("b"))
        .build()
        .expect("it starts");
    let both = ParallelDevice::new(&host, ["a", "b"]).expect("the devices exist");
    let x = both
        .broadcast(Tensor::vector(vec![0f32; 4]))
        .expect("it fits");
    for calls in [1, 101] {
        c.bench_function(&format!("host/parallel/{calls}_calls"), |b| {
            b.iter(|| {
                let mut y = x.clone();
                for _ in 0..calls {
                    y = both.binary(BinaryOp::Add, y, &x).expect("it is queued");
                }
                both.unpack(&y).expect("it runs")
            });
        });
    }
}

criterion_group!(benches, blocking, submitted, parallel);
criterion_main!(benches);
