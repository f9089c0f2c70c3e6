//! Ordering and packing: once for each model, once for each new shape, and on request.
#![allow(missing_docs)]

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tindra_scheduler::{Buffer, Dataflow, Layout, Offsets, Packer, Strategy};

/// The steps in each block of [`transformer`].
const BLOCK: usize = 10;

/// Blocks of attention and a feed-forward layer. Nominal sizes are for one token.
fn transformer(steps: usize) -> Dataflow {
    const TOKEN: usize = 3072;
    let mut flow = Dataflow::new();
    let mut residual = flow.external();
    for _ in 0..steps / BLOCK {
        let mut add = |operands: &[_], bytes, scratch| {
            let result = flow.data(bytes);
            let step = flow.step(operands.iter().copied(), [result]);
            flow.scratch(step, scratch);
            flow.allow_in_place(result, operands[0]);
            result
        };
        let normal = add(&[residual], TOKEN, 0);
        let projections = [(); 3].map(|()| add(&[normal, normal], TOKEN, TOKEN / 2));
        let attended = add(&projections, TOKEN, 2 * TOKEN);
        residual = add(&[residual, attended], TOKEN, 0);
        let normal = add(&[residual], TOKEN, 0);
        let wide = add(&[normal], 4 * TOKEN, TOKEN / 2);
        let narrow = add(&[wide], TOKEN, TOKEN);
        residual = add(&[residual, narrow], TOKEN, 0);
    }
    flow
}

fn layout(flow: &Dataflow) -> Layout {
    flow.layout(&flow.order(Strategy::MemoryAware).expect("no cycle"))
        .expect("a valid order")
}

fn plan(c: &mut Criterion) {
    let mut group = c.benchmark_group("scheduler/plan");
    group.sample_size(10);
    for steps in [10_000, 100_000] {
        let flow = transformer(steps);
        group.throughput(Throughput::Elements(steps as u64));
        group.bench_function(BenchmarkId::from_parameter(steps), |b| {
            b.iter(|| layout(&flow).bind(|data| flow.nominal_bytes(data), &mut Offsets::new()));
        });
    }
}

fn rebind(c: &mut Criterion) {
    let flow = transformer(12 * BLOCK);
    let layout = layout(&flow);
    let mut offsets = Offsets::new();
    let mut lengths = (1..512).cycle();
    c.bench_function("scheduler/rebind/12_blocks", |b| {
        b.iter(|| {
            let tokens = lengths.next().unwrap_or(1);
            layout.bind(
                |data| tokens * flow.nominal_bytes(data),
                black_box(&mut offsets),
            )
        });
    });
}

fn pack(c: &mut Criterion) {
    let buffer = |index: u64| {
        // Multiplying by primes scatters the lifetimes and the sizes.
        let lifetime = 1 + index * 7919 % 61;
        let bytes = 64 * (1 + index * 104_729 % 97) as usize;
        Buffer::new(index..index + lifetime, bytes)
    };
    let buffers: Vec<Buffer> = (0..300).map(buffer).collect();
    for effort in [0, 10] {
        let packer = Packer::new().with_effort(effort);
        c.bench_function(&format!("scheduler/pack/effort_{effort}"), |b| {
            b.iter(|| packer.pack(&buffers))
        });
    }
}

criterion_group!(benches, plan, rebind, pack);
criterion_main!(benches);
