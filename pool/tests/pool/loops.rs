use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use crate::{eventually, pool};

#[test]
fn every_piece_runs_once_in_a_lane_of_its_own_within_the_thread_bound() {
    for threads in [0, 1, 2, 5] {
        let pool = pool(threads);
        let computing = AtomicUsize::new(0);
        let client = |priority: i32| {
            for pieces in (0..60).chain([1000]) {
                let runs: Vec<_> = (0..pieces).map(|_| AtomicUsize::new(0)).collect();
                let lanes: Vec<_> = (0..pool.threads())
                    .map(|_| AtomicBool::new(false))
                    .collect();
                let body = |piece: usize, lane: usize| {
                    assert!(!lanes[lane].swap(true, SeqCst));
                    assert!(computing.fetch_add(1, SeqCst) < pool.threads());
                    runs[piece].fetch_add(1, SeqCst);
                    if piece.is_multiple_of(50) {
                        thread::yield_now();
                    }
                    computing.fetch_sub(1, SeqCst);
                    lanes[lane].store(false, SeqCst);
                };
                let request = pool.acquire(priority);
                match pieces % 2 {
                    0 => request.run(|seat| seat.for_each(pieces, &body)),
                    _ => request.scope(|scope| scope.spawn(|seat| seat.for_each(pieces, &body))),
                }
                assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1));
            }
        };
        thread::scope(|clients| {
            [0, 0, 1, 2, -1, 2].map(|priority| _ = clients.spawn(move || client(priority)))
        });
    }
}

#[test]
fn a_loop_gets_every_thread() {
    let inside = AtomicUsize::new(0);
    pool(6).acquire(0).run(|seat| {
        seat.for_each(6, &|_, _| {
            inside.fetch_add(1, SeqCst);
            eventually(|| inside.load(SeqCst) == 6);
        });
    });
}

#[test]
fn one_thread_wakes_nobody() {
    let pool = pool(1);
    let caller = thread::current().id();
    pool.acquire(0)
        .run(|seat| seat.for_each(100, &|_, _| assert_eq!(thread::current().id(), caller)));
    assert_eq!(pool.activity().wake_ups, 0);
}

#[test]
fn loops_and_requests_nest() {
    for threads in [1, 2] {
        let (pool, ran) = (pool(threads), AtomicUsize::new(0));
        let count = |_, _| _ = ran.fetch_add(1, SeqCst);
        pool.acquire(0).run(|seat| {
            pool.acquire(1).run(|inner| inner.for_each(4, &count));
            seat.for_each(8, &|_, _| {
                seat.checkpoint();
                seat.for_each(2, &count);
                pool.acquire(1).run(|inner| inner.for_each(3, &count));
            });
        });
        assert_eq!(ran.into_inner(), 4 + 8 * 5);
    }
}

#[test]
fn a_panic_in_any_piece_reaches_the_caller_after_the_others_end() {
    let pool = pool(2);
    for panicking in 0..2 {
        let (started, ended) = (AtomicUsize::new(0), AtomicBool::new(false));
        let body = |piece, _| {
            started.fetch_add(1, SeqCst);
            eventually(|| started.load(SeqCst) == 2);
            assert!(piece != panicking, "boom");
            thread::yield_now();
            ended.store(true, SeqCst);
        };
        let panic = catch_unwind(AssertUnwindSafe(|| {
            pool.acquire(0).run(|seat| seat.for_each(2, &body))
        }));
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"boom"));
        assert!(ended.into_inner());
    }
}
