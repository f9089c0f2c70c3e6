//! Rewriting counts toward the time to a first result, and must grow linearly with the graph.
#![allow(missing_docs)]

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tindra_ir::op::{BinaryOp, ReduceOp, UnaryOp};
use tindra_ir::{Builder, DType, Dim, Graph, Op, Result, Tensor, TensorType, ValueId};

/// A spelled-out norm and attention, with the shape arithmetic that exporters write.
fn block(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let square = b.binary(BinaryOp::Mul, x, x)?;
    let mean = b.reduce(ReduceOp::Mean, square, &[-1], true)?;
    let root = b.unary(UnaryOp::Sqrt, mean)?;
    let normalised = b.binary(BinaryOp::Div, x, root)?;
    let [query, key, value] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|permutation| {
        let weights = b.constant(Tensor::zeros(DType::F32, &[32, 32])?)?;
        let projected = b.matmul(normalised, weights)?;
        let shape = b.add(Op::Shape, &[projected])?;
        let parts = [b.slice(shape, 0, 0, 2)?, b.ints(&[4, 8])?];
        let target = b.add(Op::Concat { axis: 0 }, &parts)?;
        let heads = b.add(Op::Reshape { zero_copies: true }, &[projected, target])?;
        b.transpose(heads, &permutation)
    });
    let scores = b.matmul(query?, key?)?;
    let weights = b.add(Op::Softmax { axis: -1 }, &[scores])?;
    let attended = b.matmul(weights, value?)?;
    let tokens = b.transpose(attended, &[0, 2, 1, 3])?;
    let shape = b.add(Op::Shape, &[x])?;
    let merged = b.add(Op::Reshape { zero_copies: true }, &[tokens, shape])?;
    b.binary(BinaryOp::Add, x, merged)
}

fn transformer(nodes: usize) -> Result<Graph> {
    let mut builder = Builder::new();
    let shape = [Dim::symbol("batch"), Dim::symbol("sequence"), 32.into()];
    let mut x = builder.input("x", TensorType::new(DType::F32, shape))?;
    while builder.graph().nodes().len() < nodes {
        x = block(&mut builder, x)?;
    }
    builder.output("y", x)?;
    builder.finish()
}

fn rewrite(c: &mut Criterion) {
    let mut group = c.benchmark_group("rewrite");
    group.sample_size(10);
    for nodes in [3_000, 10_000, 100_000] {
        let graph = transformer(nodes).expect("the graph is well typed");
        group
            .throughput(Throughput::Elements(nodes as u64))
            .bench_function(BenchmarkId::from_parameter(nodes), |b| {
                b.iter_batched(
                    || graph.clone(),
                    |graph| tindra_ir::rewrite(graph, &|_, _| None),
                    BatchSize::LargeInput,
                );
            });
    }
}

criterion_group!(benches, rewrite);
criterion_main!(benches);
