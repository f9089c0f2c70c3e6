//! Who holds each place, who is waiting for one, and how free places are dealt out. All of it is
//! under the pool's lock.
//!
//! Threads are anonymous: being general, intra or in a sub-pool is a property of a place. A thread
//! that gave its place away keeps its stack, so the pool starts a spare worker when a task has a
//! place and every worker is stuck like that.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::clock::Instant;
use crate::bell::Bell;
use crate::os::current_cpu;
use crate::ranking::{Ranking, Searcher, Standing, Taken};
use crate::seat::Seat;
use crate::shared::{NOBODY, Shared};
use crate::sync::thread::{self, JoinHandle};
use crate::worker;

/// The most workers beyond one for each place. Past it, tasks wait for a worker to come back.
const MAX_SPARE_WORKERS: usize = 256;

/// How long a waiter is left for the thread on its own processor to give way: a little over a
/// piece.
const NEIGHBOUR_FIRST: Duration = Duration::from_micros(300);

pub(crate) type Task = Box<dyn FnOnce(&Seat<'_>) + Send>;
pub(crate) type Errand = Box<dyn FnOnce() + Send>;

/// What a sleeping thread is woken for.
pub(crate) enum Order {
    /// To a waiter: carry on, in this place. `urgent_cpu` is where the more urgent thread that left
    /// it was running.
    Resume {
        place: usize,
        urgent_cpu: Option<u32>,
    },
    Run {
        place: usize,
        taken: Taken<Task>,
    },
    Assist {
        place: usize,
    },
    Errand(Errand),
    Exit,
}

struct Place {
    searcher: Searcher,
    /// The priority of the seat in it.
    seated: i64,
    /// Set from a seat's leaving until the place is dealt again: that seat's priority.
    just_left: i64,
}

/// A thread that is blocked until it gets a place.
struct Waiter {
    standing: Standing,
    bell: Arc<Bell<Order>>,
    cpu: Option<u32>,
    since: Instant,
}

pub(crate) struct Places {
    pub(crate) ranking: Ranking<Task>,
    max_handles: usize,
    pub(crate) awaiting_handles: usize,
    places: Vec<Place>,
    free: Vec<usize>,
    /// Most urgent first.
    waiters: VecDeque<Waiter>,
    pub(crate) errands: VecDeque<Errand>,
    /// The last to park is the first woken: its caches are warmest, and spare workers stay asleep.
    pub(crate) parked: Vec<Arc<Bell<Order>>>,
    pub(crate) workers: usize,
    max_workers: usize,
    pub(crate) threads: Vec<JoinHandle<()>>,
    pub(crate) wake_ups: u64,
    /// Workers exit instead of parking.
    pub(crate) closing: bool,
    pub(crate) to_ring: SmallVec<[Arc<Bell<Order>>; 4]>,
}

impl Places {
    pub(crate) fn new(searchers: Vec<Searcher>, has_workers: bool, max_handles: usize) -> Self {
        Self {
            ranking: Ranking::new(),
            max_handles,
            awaiting_handles: 0,
            free: (0..searchers.len()).rev().collect(),
            max_workers: if has_workers {
                searchers.len() + MAX_SPARE_WORKERS
            } else {
                0
            },
            places: searchers
                .into_iter()
                .map(|s| Place {
                    searcher: s,
                    seated: NOBODY,
                    just_left: NOBODY,
                })
                .collect(),
            waiters: VecDeque::new(),
            errands: VecDeque::new(),
            parked: Vec::new(),
            workers: 0,
            threads: Vec::new(),
            wake_ups: 0,
            closing: false,
            to_ring: SmallVec::new(),
        }
    }

    pub(crate) fn has_free_handle(&self) -> bool {
        self.ranking.active() < self.max_handles
    }

    pub(crate) fn demand(&self, general: bool) -> i64 {
        let waiter = self
            .waiters
            .front()
            .filter(|_| general)
            .map(|waiter| waiter.standing);
        [waiter, self.ranking.best(general)]
            .iter()
            .flatten()
            .map(|s| i64::from(s.priority))
            .max()
            .unwrap_or(NOBODY)
    }

    pub(crate) fn top(&self) -> i64 {
        self.places
            .iter()
            .map(|place| place.seated)
            .max()
            .unwrap_or(NOBODY)
    }

    pub(crate) fn can_recruit(&self) -> bool {
        !self.free.is_empty() && !self.parked.is_empty()
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    /// Seats a caller in a free general place. Nobody is passed over: places are free only while
    /// nobody can use them.
    pub(crate) fn take_free(&mut self, standing: &Standing) -> Option<usize> {
        let at = self
            .free
            .iter()
            .rposition(|&place| self.places[place].searcher.general)?;
        let place = self.free.remove(at);
        self.places[place].seated = standing.priority.into();
        Some(place)
    }

    /// Takes back a place that was [vacated](Self::vacate) a moment ago, to assist from it, unless
    /// it has been dealt.
    pub(crate) fn retake(&mut self, place: usize) -> bool {
        self.free
            .iter()
            .rposition(|&free| free == place)
            .map(|at| self.free.remove(at))
            .is_some()
    }

    pub(crate) fn vacate(&mut self, place: usize) {
        let left = &mut self.places[place];
        left.just_left = std::mem::replace(&mut left.seated, NOBODY);
        self.free.push(place);
    }

    pub(crate) fn join_waiters(&mut self, standing: Standing) -> Arc<Bell<Order>> {
        let bell = Arc::new(Bell::new());
        let at = self
            .waiters
            .partition_point(|waiter| waiter.standing.key() <= standing.key());
        self.waiters.insert(
            at,
            Waiter {
                standing,
                bell: bell.clone(),
                cpu: current_cpu(),
                since: Instant::now(),
            },
        );
        bell
    }

    /// Returns `false` if the waiter has been dealt a place already.
    pub(crate) fn leave_waiters(&mut self, bell: &Arc<Bell<Order>>) -> bool {
        let at = self
            .waiters
            .iter()
            .position(|waiter| Arc::ptr_eq(&waiter.bell, bell));
        at.and_then(|at| self.waiters.remove(at)).is_some()
    }

    /// Whether the seat in `place` should give it up now.
    ///
    /// A woken thread tends to return to the processor that it slept on. If another thread gave
    /// way, the waiter could queue there behind bulk work for a whole time slice, beside an idle
    /// processor. So its neighbour goes first.
    pub(crate) fn should_give_way(&self, place: usize) -> bool {
        let (mine, demand) = (self.places[place].seated, self.demand(true));
        let outranked = self
            .places
            .iter()
            .filter(|other| other.seated != NOBODY && other.seated < demand)
            .count();
        let prefers_another = self.waiters.front().is_some_and(|waiter| {
            i64::from(waiter.standing.priority) == demand
                && waiter.cpu != current_cpu()
                && waiter.since.elapsed() < NEIGHBOUR_FIRST
        });
        demand > mine && !(prefers_another && outranked > 1)
    }

    /// Wakes up to `wanted` parked workers, into free places, to look for pieces.
    pub(crate) fn recruit(&mut self, wanted: usize) {
        for _ in 0..wanted.min(self.free.len()).min(self.parked.len()) {
            // Intra places have the highest numbers, and nobody else can use them.
            let at = (0..self.free.len())
                .max_by_key(|&at| self.free[at])
                .unwrap_or(0);
            let place = self.free.remove(at);
            self.order_worker(Order::Assist { place });
        }
    }

    /// Takes a task and a place for a caller to run it in, in a pool without workers.
    pub(crate) fn take_for_caller(&mut self) -> Option<(usize, Taken<Task>)> {
        let place = *self.free.last()?;
        let taken = self.take_task(place)?;
        self.free.pop();
        Some((place, taken))
    }

    fn take_task(&mut self, place: usize) -> Option<Taken<Task>> {
        let place = &mut self.places[place];
        self.ranking
            .take(&mut place.searcher)
            .inspect(|taken| place.seated = taken.standing.priority.into())
    }

    /// Gives each free place to the most urgent thing that can use it, and each errand to a worker.
    pub(crate) fn deal(&mut self, shared: &Arc<Shared>) {
        let mut at = self.free.len();
        while at > 0 && (self.ranking.queued() > 0 || !self.waiters.is_empty()) {
            at -= 1;
            if self.deal_place(self.free[at], shared) {
                self.free.remove(at);
            }
        }
        if let Some(&last) = self.free.last() {
            self.places[last].just_left = NOBODY;
        }
        while !self.errands.is_empty() && self.has_parked_worker(shared) {
            let Some(errand) = self.errands.pop_front() else {
                break;
            };
            self.order_worker(Order::Errand(errand));
        }
        while self.closing && !self.parked.is_empty() {
            self.workers -= 1;
            self.order_worker(Order::Exit);
        }
    }

    fn deal_place(&mut self, place: usize, shared: &Arc<Shared>) -> bool {
        let searcher = &self.places[place].searcher;
        let waiter = self
            .waiters
            .front()
            .filter(|_| searcher.general)
            .map(|waiter| waiter.standing);
        let task_is_next = self.ranking.best(searcher.general).is_some_and(|task| {
            waiter.is_none_or(|waiter| task.key() < waiter.key()) || self.ranking.shelters(searcher)
        });
        if task_is_next
            && self.has_parked_worker(shared)
            && let Some(taken) = self.take_task(place)
        {
            self.order_worker(Order::Run { place, taken });
            return true;
        }
        let Some(waiter) = waiter.and_then(|_| self.waiters.pop_front()) else {
            return false;
        };
        let dealt = &mut self.places[place];
        dealt.seated = waiter.standing.priority.into();
        let urgent_cpu = if dealt.just_left > dealt.seated {
            current_cpu()
        } else {
            None
        };
        self.send(waiter.bell, Order::Resume { place, urgent_cpu });
        true
    }

    /// Starts a spare worker if need be. Failing that, one of the existing workers takes the work
    /// later.
    fn has_parked_worker(&mut self, shared: &Arc<Shared>) -> bool {
        !self.parked.is_empty()
            || (self.workers < self.max_workers && self.start_worker(shared).is_ok())
    }

    pub(crate) fn start_worker(&mut self, shared: &Arc<Shared>) -> io::Result<()> {
        let bell = Arc::new(Bell::new());
        let (shared, own_bell) = (shared.clone(), bell.clone());
        let thread = thread::Builder::new().name(format!("tindra-pool-{}", self.workers));
        let thread = thread.spawn(move || worker::serve(&shared, &own_bell))?;
        self.threads.push(thread);
        self.workers += 1;
        self.parked.push(bell);
        Ok(())
    }

    fn order_worker(&mut self, order: Order) {
        let bell = self.parked.pop().expect("the caller saw a parked worker");
        self.send(bell, order);
    }

    fn send(&mut self, bell: Arc<Bell<Order>>, order: Order) {
        if bell.leave(order) {
            self.wake_ups += 1;
            self.to_ring.push(bell);
        }
    }
}
