//! What the pool adds to the work that it runs.
#![allow(missing_docs)]

use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicUsize, Ordering};

use criterion::{Criterion, criterion_group, criterion_main};
use tindra_pool::Pool;

fn pool(threads: usize) -> Pool {
    Pool::builder()
        .threads(threads)
        .build()
        .expect("threads start")
}

fn fork_join(c: &mut Criterion) {
    let pool = pool(2);
    pool.acquire(0).run(|seat| {
        c.bench_function("pool/fork_join/empty", |b| {
            b.iter(|| seat.for_each(2, &|piece, _| _ = black_box(piece)))
        });
        // Each piece waits for the other, so that every iteration pays for a whole hand-over and
        // back.
        c.bench_function("pool/fork_join/both_threads", |b| {
            b.iter(|| {
                let arrived = AtomicUsize::new(0);
                seat.for_each(2, &|_, _| {
                    arrived.fetch_add(1, Ordering::Relaxed);
                    while arrived.load(Ordering::Relaxed) < 2 {
                        spin_loop();
                    }
                });
            });
        });
        c.bench_function("pool/checkpoint", |b| {
            b.iter(|| black_box(seat).checkpoint())
        });
    });
}

fn requests(c: &mut Criterion) {
    let pool = pool(2);
    c.bench_function("pool/request/on_the_caller", |b| {
        b.iter(|| pool.acquire(0).run(|_| {}))
    });
    c.bench_function("pool/request/on_a_worker", |b| {
        b.iter(|| pool.acquire(0).scope(|scope| scope.spawn(|_| {})))
    });
}

criterion_group!(benches, fork_join, requests);
criterion_main!(benches);
