//! Loading and planning a model, from its bytes to the size of its arena. Ten times the nodes
//! should take about ten times as long.
#![allow(missing_docs)]

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use prost::encoding::{bytes, int64};
use tindra::Model;
use tindra::ir::{Bindings, Symbol};

const WIDTH: i64 = 8;
const FLOAT: i64 = 1;
const NODES_PER_BLOCK: usize = 5;

/// A protobuf message, written field by field with the numbers of `onnx.proto`.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn int(mut self, field: u32, value: i64) -> Self {
        int64::encode(field, &value, &mut self.0);
        self
    }

    fn bytes(mut self, field: u32, value: impl Into<Vec<u8>>) -> Self {
        bytes::encode(field, &value.into(), &mut self.0);
        self
    }

    fn nested(self, field: u32, message: Self) -> Self {
        self.bytes(field, message.0)
    }
}

/// A `ValueInfoProto` for a float tensor of `[batch, WIDTH]`.
fn port(name: &str) -> Message {
    let batch = Message::default().bytes(2, "batch"); // dim_param
    let width = Message::default().int(1, WIDTH); // dim_value
    let shape = Message::default().nested(1, batch).nested(1, width);
    let tensor_type = Message::default().int(1, FLOAT).nested(2, shape);
    let ty = Message::default().nested(1, tensor_type);
    Message::default().bytes(1, name).nested(2, ty)
}

/// Residual blocks with two branches, each with weights of its own.
fn model(nodes: usize) -> Vec<u8> {
    let blocks = nodes / NODES_PER_BLOCK;
    let mut graph = Message::default()
        .nested(11, port("x0")) // input
        .nested(12, port(&format!("x{blocks}"))); // output
    for block in 0..blocks {
        let name = |prefix: &str| format!("{prefix}{block}");
        let weights: Vec<u8> = (0..WIDTH * WIDTH)
            .flat_map(|at| (at as f32 / (1 + block) as f32).to_le_bytes())
            .collect();
        let tensor = Message::default()
            .int(1, WIDTH) // dims
            .int(1, WIDTH)
            .int(2, FLOAT) // data_type
            .bytes(8, name("w"))
            .bytes(9, weights); // raw_data
        graph = graph.nested(5, tensor); // initializer
        for (operator, operands, result) in [
            ("MatMul", &["x", "w"][..], name("product")),
            ("Softmax", &["product"], name("gate")),
            ("Tanh", &["x"], name("signal")),
            ("Mul", &["gate", "signal"], name("gated")),
            ("Add", &["x", "gated"], format!("x{}", block + 1)),
        ] {
            let mut node = Message::default();
            for operand in operands {
                node = node.bytes(1, name(operand));
            }
            graph = graph.nested(1, node.bytes(2, result).bytes(4, operator));
        }
    }
    let opset = Message::default().int(2, 17);
    let model = Message::default()
        .int(1, 8) // ir_version
        .nested(7, graph)
        .nested(8, opset);
    model.0
}

fn load_and_plan(c: &mut Criterion) {
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("batch"), 4).expect("a small size");
    let load = |file: Vec<u8>| {
        let model = Model::from_bytes(file).expect("the model loads");
        let memory = model.network().partitions().expect("it is loaded")[0]
            .program
            .memory(&sizes);
        (memory.expect("every size is set"), model)
    };
    let mut group = c.benchmark_group("loading");
    group.sample_size(10);
    for nodes in [10_000, 100_000] {
        let file = model(nodes);
        group.throughput(Throughput::Elements(nodes as u64));
        group.bench_function(BenchmarkId::from_parameter(nodes), |b| {
            b.iter_batched(|| file.clone(), load, BatchSize::PerIteration);
        });
    }
}

criterion_group!(benches, load_and_plan);
criterion_main!(benches);
