//! The pool through its public interface. Orderings are forced with channels and the pool's own
//! counters.
#![cfg(not(loom))]

mod giving_way;
mod loops;
mod tasks;

use std::time::{Duration, Instant};

use tindra_pool::Pool;

fn pool(threads: usize) -> Pool {
    Pool::builder().threads(threads).build().unwrap()
}

/// Waits for something that another thread is bound to do.
#[track_caller]
fn eventually(happened: impl Fn() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "it never happened"
        );
        std::thread::sleep(Duration::from_micros(200));
    }
}
