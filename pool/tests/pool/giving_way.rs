use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tindra_pool::{Pool, Seat};

use crate::{eventually, pool};

/// Runs `urgent` while `clients` bulk requests loop without end, on their own threads or on
/// workers.
fn under_bulk_load(pool: &Pool, clients: usize, on_workers: bool, urgent: impl FnOnce()) {
    let (stop, started) = (AtomicBool::new(false), AtomicUsize::new(0));
    let bulk = |seat: &Seat<'_>| {
        started.fetch_add(1, SeqCst);
        seat.for_each(2_000_000, &|_, _| {
            if !stop.load(SeqCst) {
                thread::sleep(Duration::from_micros(50));
            }
        });
    };
    thread::scope(|threads| {
        for _ in 0..clients {
            threads.spawn(|| match on_workers {
                true => pool.acquire(0).scope(|scope| scope.spawn(bulk)),
                false => pool.acquire(0).run(bulk),
            });
        }
        eventually(|| started.load(SeqCst) == clients.min(pool.threads()));
        urgent();
        stop.store(true, SeqCst);
    });
}

/// Ends only if every thread of the pool is in one of its pieces at once.
fn needs_every_thread(seat: &Seat<'_>) {
    let inside = AtomicUsize::new(0);
    seat.for_each(seat.threads(), &|_, _| {
        inside.fetch_add(1, SeqCst);
        eventually(|| inside.load(SeqCst) == seat.threads());
    });
}

#[test]
fn an_urgent_request_gets_every_thread_in_the_middle_of_bulk_loops() {
    for (threads, clients, on_workers) in [
        (1, 2, true),
        (2, 1, false),
        (2, 4, false),
        (2, 4, true),
        (3, 2, true),
    ] {
        let pool = pool(threads);
        under_bulk_load(&pool, clients, on_workers, || {
            pool.acquire(1).run(needs_every_thread);
            pool.acquire(1)
                .scope(|scope| scope.spawn(needs_every_thread));
        });
    }
}

#[test]
fn equals_are_not_interrupted_and_waiters_start_by_priority_then_arrival() {
    let (pool, order) = (pool(1), Mutex::new(Vec::new()));
    thread::scope(|threads| {
        pool.acquire(1).run(|seat| {
            for (ahead, (name, priority)) in [("low", 0), ("first", 1), ("second", 1)]
                .into_iter()
                .enumerate()
            {
                let (request, order) = (pool.acquire(priority), &order);
                threads.spawn(move || request.run(|_| order.lock().unwrap().push(name)));
                eventually(|| pool.activity().waiting == ahead + 1);
            }
            seat.for_each(10, &|_, _| {});
            seat.checkpoint();
            order.lock().unwrap().push("running");
        });
    });
    assert_eq!(
        order.into_inner().unwrap(),
        ["running", "first", "second", "low"]
    );
}

#[test]
fn a_helper_leaves_for_an_equal_request() {
    let pool = pool(2);
    under_bulk_load(&pool, 1, false, || pool.acquire(0).run(|_| {}));
}

#[test]
fn a_thread_that_gave_way_returns_at_its_deadline() {
    let pool = pool(1);
    let (returned, has_returned) = mpsc::channel();
    thread::scope(|threads| {
        pool.acquire(0)
            .with_deadline(Instant::now() + Duration::from_millis(50))
            .run(|seat| {
                let urgent = pool.acquire(1);
                threads.spawn(move || urgent.run(|_| has_returned.recv().unwrap()));
                eventually(|| pool.activity().waiting == 1);
                let ran = AtomicUsize::new(0);
                seat.for_each(3, &|_, _| _ = ran.fetch_add(1, SeqCst));
                assert_eq!(ran.into_inner(), 3);
            });
        returned.send(()).unwrap();
    });
}
