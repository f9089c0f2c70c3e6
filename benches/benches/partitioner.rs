//! Cutting a long chain of residual blocks over four devices.
#![allow(missing_docs)]

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{Builder, DType, Graph, Tensor, TensorType};
use tindra_partitioner::{BackendSpec, DeviceSpec, Mode, Partitioner};

const WIDTH: usize = 16;
const NODES_PER_BLOCK: usize = 4;

fn residual_chain(nodes: usize) -> tindra_ir::Result<Graph> {
    let mut builder = Builder::new();
    let mut x = builder.input("x", TensorType::new(DType::F32, [1, WIDTH]))?;
    for _ in 0..nodes / NODES_PER_BLOCK {
        let weights = builder.constant(Tensor::zeros(DType::F32, &[WIDTH, WIDTH])?)?;
        let product = builder.matmul(x, weights)?;
        let activated = builder.unary(UnaryOp::Relu, product)?;
        x = builder.binary(BinaryOp::Add, x, activated)?;
    }
    builder.output("y", x)?;
    builder.finish()
}

fn partition(c: &mut Criterion) {
    let mut group = c.benchmark_group("partitioner");
    group.sample_size(10);
    for nodes in [1_000, 10_000] {
        let graph = residual_chain(nodes).expect("a well-typed graph");
        let weight_bytes = nodes / NODES_PER_BLOCK * WIDTH * WIDTH * size_of::<f32>();
        let device = DeviceSpec::new("device", &BackendSpec::new("any"));
        let four = |device: DeviceSpec| Partitioner::new(vec![device; 4]);
        group.throughput(Throughput::Elements(nodes as u64));
        for (name, partitioner) in [
            ("whole", four(device.clone())),
            (
                "by_memory",
                four(device.clone().with_memory(weight_bytes / 3)),
            ),
            ("balanced", four(device).with_mode(Mode::Balanced)),
        ] {
            group.bench_function(BenchmarkId::new(name, nodes), |b| {
                b.iter_batched(
                    || graph.clone(),
                    |graph| partitioner.partition(graph).expect("it fits"),
                    BatchSize::LargeInput,
                );
            });
        }
    }
}

criterion_group!(benches, partition);
criterion_main!(benches);
