//! Models of the shipped pool. The command is in `docs/internals/testing.md`.
#![cfg(loom)]
#![allow(unsafe_code)]

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;
use tindra_pool::{Pool, PoolBuilder, step_aside};

/// A counter without synchronisation: loom fails the model if the pool lets two threads race on it.
#[derive(Default)]
struct Plain(UnsafeCell<usize>);

// SAFETY: loom checks every access.
unsafe impl Sync for Plain {}

impl Plain {
    fn add(&self) -> usize {
        // SAFETY: loom panics before a racing access happens.
        self.0
            .with_mut(|count| unsafe { count.replace(*count + 1) })
    }
}

fn model(preemptions: usize, pool: PoolBuilder, scenario: fn(&Arc<Pool>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.check(move || scenario(&Arc::new(pool.clone().build().unwrap())));
}

fn threads(threads: usize) -> PoolBuilder {
    Pool::builder().threads(threads)
}

#[test]
fn joining_pieces() {
    model(2, threads(2), |pool| {
        let pieces = [Plain::default(), Plain::default()];
        pool.acquire(0)
            .run(|seat| seat.for_each(2, &|piece, _| _ = pieces[piece].add()));
        assert_eq!(pieces.map(|piece| piece.add()), [1, 1]);
    });
}

#[test]
fn a_late_helper_against_the_next_loop() {
    model(1, threads(2), |pool| {
        let pieces = [Plain::default(), Plain::default()];
        pool.acquire(0).run(|seat| {
            for _ in 0..2 {
                seat.for_each(2, &|piece, _| _ = pieces[piece].add());
            }
        });
        assert_eq!(pieces.map(|piece| piece.add()), [2, 2]);
    });
}

#[test]
fn sleeping_against_waking() {
    model(4, threads(1), |pool| {
        let (request, ran) = (pool.acquire(0), Plain::default());
        for _ in 0..2 {
            request.scope(|scope| scope.spawn(|_| _ = ran.add()));
        }
        assert_eq!(ran.add(), 2);
    });
}

/// Runs a loop during whose first piece an urgent request arrives. Pieces yield, or loom would not
/// try letting it in.
fn interrupted(
    pool: &Pool,
    pieces: usize,
    urgent: impl FnOnce() + Send + 'static,
    body: impl Fn(usize) + Sync,
) {
    let (request, thread) = (pool.acquire(1), std::sync::Mutex::new(None));
    let arrival = std::sync::Mutex::new(Some(move || request.run(|_| urgent())));
    pool.acquire(0).run(|seat| {
        seat.for_each(pieces, &|piece, _| {
            let arriving = arrival.lock().unwrap().take();
            if let Some(spawned) = arriving.map(thread::spawn) {
                *thread.lock().unwrap() = Some(spawned);
            }
            thread::yield_now();
            body(piece);
        });
    });
    thread.into_inner().unwrap().unwrap().join().unwrap();
}

#[test]
fn giving_way_keeps_the_thread_bound() {
    model(3, threads(1), |pool| {
        let computing = Arc::new(Plain::default());
        let theirs = computing.clone();
        interrupted(pool, 2, move || _ = theirs.add(), |_| _ = computing.add());
        assert_eq!(computing.add(), 3);
    });
}

#[test]
fn an_interrupted_loop_resumes_where_it_stopped() {
    model(1, threads(2), |pool| {
        let pieces = [Plain::default(), Plain::default(), Plain::default()];
        interrupted(pool, 3, || {}, |piece| _ = pieces[piece].add());
        assert_eq!(pieces.map(|piece| piece.add()), [1, 1, 1]);
    });
}

#[test]
fn stepping_aside_lets_a_spare_worker_in() {
    model(2, threads(1), |pool| {
        let (send, receive) = loom::sync::mpsc::channel();
        pool.acquire(0).scope(|scope| {
            scope.spawn(move |_| {
                step_aside();
                receive.recv().unwrap();
            });
            scope.spawn(move |_| send.send(()).unwrap());
        });
    });
}

#[test]
fn releasing_a_handle_against_waiting_for_one() {
    model(4, threads(1).handles(1), |pool| {
        let ran = Arc::new(Plain::default());
        let theirs = ran.clone();
        pool.acquire(0).spawn(move |_| _ = theirs.add());
        let _next = pool.acquire(0);
        assert_eq!(ran.add(), 1);
    });
}

/// Two runs each insist on nearly all of a budget, while a third gives up waiting.
#[cfg(feature = "backend")]
#[test]
fn loans_never_overlap_and_every_waiter_is_answered_once() {
    use tindra_backend::ir::Builder;
    use tindra_pool::memory::{Borrowed, Loan, MemoryBudget, MemoryHistory};

    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(|| {
        let budget = MemoryBudget::new(100);
        let history = MemoryHistory::new(&Builder::new().finish().unwrap(), true, 100);
        let demand = history.demand(0, 60);
        let memory = Arc::new(Plain::default());
        let answers = Arc::new(std::sync::atomic::AtomicUsize::new(0));
        let run = |gives_up: bool| {
            let (budget, memory, answers) = (budget.clone(), memory.clone(), answers.clone());
            let answer = move |loan: tindra_backend::Result<Loan>| {
                assert!(loan.is_ok() || gives_up);
                if loan.is_ok() {
                    memory.add();
                }
                answers.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            };
            thread::spawn(move || match budget.borrow(demand, answer.clone()) {
                Borrowed::Now(loan) => answer(loan),
                Borrowed::Later(id) if gives_up => budget.withdraw(id),
                Borrowed::Later(_) => {}
            })
        };
        for thread in [run(false), run(false), run(true)] {
            thread.join().unwrap();
        }
        assert_eq!(answers.load(std::sync::atomic::Ordering::Relaxed), 3);
        assert_eq!(budget.used(), 0);
    });
}
