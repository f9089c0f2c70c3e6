use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use tindra_pool::{Pool, Request, step_aside};

use crate::{eventually, pool};

/// The order in which one worker serves two tasks each of requests with these priorities, queued
/// beforehand.
fn order_served(priorities: &[i32]) -> Vec<usize> {
    let pool = pool(1);
    let order = Arc::new(Mutex::new(Vec::new()));
    let requests: Vec<_> = priorities
        .iter()
        .map(|&priority| pool.acquire(priority))
        .collect();
    requests[0].run(|_| {
        for (index, request) in requests.iter().enumerate().flat_map(|request| [request; 2]) {
            let order = order.clone();
            request.spawn(move |_| order.lock().unwrap().push(index));
        }
    });
    pool.shut_down();
    order.lock().unwrap().clone()
}

#[test]
fn inter_and_intra_tasks_of_many_requests_all_run() {
    let pool = Pool::builder().threads(4).intra_threads(2).build().unwrap();
    let (ran, meeting) = (AtomicUsize::new(0), Barrier::new(2));
    let client = |meets: bool| {
        pool.acquire(0).scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|_| {
                    if meets {
                        meeting.wait();
                    }
                    ran.fetch_add(1, SeqCst);
                });
                scope.spawn_intra(|| _ = ran.fetch_add(1, SeqCst));
            }
        });
    };
    thread::scope(|threads| {
        (0..10).for_each(|index| _ = threads.spawn(move || client(index == 2)))
    });
    assert_eq!(ran.into_inner(), 40);
}

#[test]
fn one_worker_rotates_among_equals() {
    assert_eq!(order_served(&[0, 0, 0]), [0, 1, 2, 0, 1, 2]);
}

#[test]
fn acquiring_waits_for_a_free_handle() {
    let pool = Pool::builder().threads(2).intra_threads(1).build().unwrap();
    let mut held: Vec<_> = (0..128).map(|_| pool.acquire(0)).collect();
    assert!(pool.acquire_timeout(0, Duration::from_millis(1)).is_none());
    let released = AtomicBool::new(false);
    thread::scope(|threads| {
        threads.spawn(|| {
            let _request = pool.acquire(0);
            assert!(released.load(SeqCst));
        });
        thread::sleep(Duration::from_millis(5));
        released.store(true, SeqCst);
        held.pop();
    });
}

#[test]
fn the_urgent_request_is_served_first() {
    assert_eq!(order_served(&[0, 5]), [1, 1, 0, 0]);
}

#[test]
fn idle_workers_park_and_stay_parked() {
    let pool = pool(3);
    pool.acquire(0)
        .run(|seat| seat.for_each(64, &|_, _| thread::yield_now()));
    eventually(|| pool.activity().parked == 3);
    let idle = pool.activity();
    thread::sleep(Duration::from_millis(50));
    assert_eq!(pool.activity(), idle);
}

#[test]
fn the_default_size_is_what_the_process_may_use() {
    assert_eq!(
        Pool::builder().build().unwrap().threads(),
        thread::available_parallelism().unwrap().get()
    );
}

#[test]
fn tasks_of_a_released_handle_still_run() {
    let pool = pool(1);
    let (done, ran) = mpsc::channel();
    pool.acquire(0)
        .run(|_| pool.acquire(0).spawn(move |_| done.send(()).unwrap()));
    ran.recv().unwrap();
}

#[test]
fn a_task_that_steps_aside_holds_only_its_thread() {
    let pool = pool(1);
    let request = pool.acquire(0);
    let (send, receive) = mpsc::channel();
    request.scope(|scope| {
        scope.spawn(move |seat| {
            step_aside();
            receive.recv().unwrap();
            seat.checkpoint();
        });
        scope.spawn(move |_| send.send(()).unwrap());
    });
}

#[test]
fn scopes_nest_beyond_the_limit_on_inter_tasks() {
    fn descend(request: &Request, depth: usize, deepest: &AtomicUsize) {
        deepest.store(depth, SeqCst);
        if depth < 15 {
            request.scope(|scope| scope.spawn(|_| descend(request, depth + 1, deepest)));
        }
    }
    for threads in [0, 1, 2] {
        let deepest = AtomicUsize::new(0);
        descend(&pool(threads).acquire(0), 0, &deepest);
        assert_eq!(deepest.into_inner(), 15);
    }
}

#[test]
fn without_workers_a_long_chain_of_tasks_runs_on_the_caller() {
    fn chain(request: Arc<Request>, left: Arc<AtomicUsize>, caller: thread::ThreadId) {
        request.clone().spawn(move |_| {
            step_aside();
            if thread::current().id() == caller && left.fetch_sub(1, SeqCst) > 1 {
                chain(request, left, caller);
            }
        });
    }
    let (pool, left) = (pool(0), Arc::new(AtomicUsize::new(50_000)));
    chain(
        Arc::new(pool.acquire(0)),
        left.clone(),
        thread::current().id(),
    );
    assert_eq!((left.load(SeqCst), pool.activity().workers), (0, 0));
}

#[test]
fn a_scoped_panic_reaches_the_spawner_and_spares_the_worker() {
    let pool = pool(1);
    let request = pool.acquire(0);
    let panic = catch_unwind(AssertUnwindSafe(|| {
        request.scope(|scope| scope.spawn(|_| panic!("boom")))
    }));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"boom"));
    let mut ran = false;
    request.scope(|scope| scope.spawn(|_| ran = true));
    assert!(ran);
}

#[test]
fn a_panic_that_panics_when_dropped_cuts_no_wait_short() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("again");
        }
    }
    for threads in [0, 1] {
        let (pool, mut ran) = (pool(threads), false);
        let request = pool.acquire(0);
        request.run(|_| {
            request.spawn(|_| panic_any(Bomb));
            request.scope(|scope| scope.spawn(|_| ran = true));
        });
        assert!(ran);

        let tasks = || request.scope(|scope| (0..2).for_each(|_| scope.spawn(|_| panic_any(Bomb))));
        let first = catch_unwind(AssertUnwindSafe(tasks)).unwrap_err();
        assert!(first.is::<Bomb>());
        std::mem::forget(first);
    }
}

#[test]
fn a_blocking_task_runs_while_every_place_is_taken() {
    let pool = pool(1);
    let (done, ran) = mpsc::channel();
    pool.acquire(0).run(|_| {
        pool.spawn_blocking(move || done.send(()).unwrap());
        ran.recv().unwrap();
    });
}

#[test]
fn a_worker_can_drop_its_own_pool() {
    let pool = pool(2);
    let (done, dropped) = mpsc::channel();
    pool.acquire(0).spawn(move |_| {
        drop(pool);
        done.send(()).unwrap();
    });
    dropped.recv().unwrap();
}

#[test]
fn contradictory_settings_are_refused() {
    let two = || Pool::builder().threads(2);
    let settings = [
        two().intra_threads(2),
        two().handles(0),
        two().sub_pool(3, 0.0..1.0),
        two().sub_pool(1, 0.5..f64::NAN),
        two().threads(usize::MAX),
    ];
    for builder in settings {
        assert_eq!(builder.build().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
