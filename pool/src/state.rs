//! Who holds each place, who is waiting for one, and how free places are assigned. All of it is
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
use crate::mailbox::Mailbox;
use crate::os::current_cpu;
use crate::ranking::{DequeuedTask, Ranking, Searcher, Urgency};
use crate::seat::Seat;
use crate::shared::{NO_PRIORITY, SharedPool};
use crate::sync::thread::{self, JoinHandle};
use crate::worker;

/// The most workers beyond one for each place. Past it, tasks wait for a worker to come back.
const MAX_SPARE_WORKERS: usize = 256;

/// How long a waiter is left for the thread on its own processor to give way: a little over a
/// piece.
const NEIGHBOUR_FIRST: Duration = Duration::from_micros(300);

pub(crate) type Task = Box<dyn FnOnce(&Seat<'_>) + Send>;
pub(crate) type BlockingTask = Box<dyn FnOnce() + Send>;

/// What a sleeping thread is woken for.
pub(crate) enum Command {
    /// To a waiter: carry on, in this place. If a more urgent thread has just left the place,
    /// `urgent_cpu` is the processor that it runs on.
    Resume {
        place: usize,
        urgent_cpu: Option<u32>,
    },
    /// To a worker: run this task in this place. If a less urgent thread has just left the place,
    /// `freed_cpu` is the processor that it ran on.
    Run {
        place: usize,
        dequeued: DequeuedTask<Task>,
        freed_cpu: Option<u32>,
    },
    /// To a worker: help with other threads' loops from this place.
    Assist { place: usize },
    /// To a worker: run this, without a place.
    RunBlocking(BlockingTask),
    /// To a worker: the pool is shutting down.
    Exit,
}

struct PlaceState {
    searcher: Searcher,
    /// The priority of the task in it, or [`NO_PRIORITY`].
    running_priority: i64,
    /// The priority of the task that has just left it. Only the dispatch that follows needs this.
    last_priority: i64,
}

/// A thread that is blocked until it gets a place.
struct PlaceWaiter {
    urgency: Urgency,
    mailbox: Arc<Mailbox<Command>>,
    /// The processor that it went to sleep on.
    cpu: Option<u32>,
    since: Instant,
}

/// Everything under the pool's lock.
pub(crate) struct PoolState {
    pub(crate) ranking: Ranking<Task>,
    max_handles: usize,
    /// Threads that are blocked until a handle is free.
    pub(crate) awaiting_handles: usize,
    places: Vec<PlaceState>,
    /// The places that nobody holds, the latest to be vacated last.
    free: Vec<usize>,
    /// Most urgent first.
    waiters: VecDeque<PlaceWaiter>,
    pub(crate) blocking_tasks: VecDeque<BlockingTask>,
    /// The last to park is the first woken: its caches are warmest, and spare workers stay asleep.
    pub(crate) parked: Vec<Arc<Mailbox<Command>>>,
    pub(crate) workers: usize,
    max_workers: usize,
    pub(crate) threads: Vec<JoinHandle<()>>,
    pub(crate) wake_ups: u64,
    /// Workers exit instead of parking.
    pub(crate) closing: bool,
    /// Sleepers that have been sent a command, and are woken once the lock is released.
    pub(crate) to_wake: SmallVec<[Arc<Mailbox<Command>>; 4]>,
}

impl PoolState {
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
                .map(|searcher| PlaceState {
                    searcher,
                    running_priority: NO_PRIORITY,
                    last_priority: NO_PRIORITY,
                })
                .collect(),
            waiters: VecDeque::new(),
            blocking_tasks: VecDeque::new(),
            parked: Vec::new(),
            workers: 0,
            threads: Vec::new(),
            wake_ups: 0,
            closing: false,
            to_wake: SmallVec::new(),
        }
    }

    pub(crate) fn has_free_handle(&self) -> bool {
        self.ranking.active() < self.max_handles
    }

    /// The highest priority among the threads and tasks that wait for a general place, or else for
    /// an intra one.
    pub(crate) fn highest_waiting(&self, general: bool) -> i64 {
        let priority_of = |urgency: Urgency| i64::from(urgency.priority);
        let waiter = self.first_waiter(general).map_or(NO_PRIORITY, priority_of);
        let task = self.ranking.best(general).map_or(NO_PRIORITY, priority_of);
        waiter.max(task)
    }

    /// The most urgent blocked thread that could use a place. Only `general` ones will do.
    fn first_waiter(&self, general: bool) -> Option<Urgency> {
        if !general {
            return None;
        }
        self.waiters.front().map(|waiter| waiter.urgency)
    }

    pub(crate) fn highest_running(&self) -> i64 {
        self.places
            .iter()
            .map(|place| place.running_priority)
            .max()
            .unwrap_or(NO_PRIORITY)
    }

    pub(crate) fn can_wake_helper(&self) -> bool {
        !self.free.is_empty() && !self.parked.is_empty()
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    /// Gives a caller a free general place. That overtakes nobody, because a place stays free only
    /// while nobody can use it.
    pub(crate) fn take_free(&mut self, urgency: &Urgency) -> Option<usize> {
        let at = self
            .free
            .iter()
            .rposition(|&place| self.places[place].searcher.general)?;
        let place = self.free.remove(at);
        self.places[place].running_priority = urgency.priority.into();
        Some(place)
    }

    /// Takes back a place that was [vacated](Self::vacate) a moment ago, to assist from it. Returns
    /// `false` if it has been given to someone else.
    pub(crate) fn retake(&mut self, place: usize) -> bool {
        let Some(at) = self.free.iter().rposition(|&free| free == place) else {
            return false;
        };
        self.free.remove(at);
        true
    }

    /// Makes a place free.
    pub(crate) fn vacate(&mut self, place: usize) {
        let left = &mut self.places[place];
        left.last_priority = std::mem::replace(&mut left.running_priority, NO_PRIORITY);
        self.free.push(place);
    }

    /// Has a vacated place dispatched without regard to who left it.
    pub(crate) fn forget_last_holder(&mut self, place: usize) {
        self.places[place].last_priority = NO_PRIORITY;
    }

    /// Queues this thread for a place, which will be sent to the mailbox that is returned.
    pub(crate) fn join_waiters(&mut self, urgency: Urgency) -> Arc<Mailbox<Command>> {
        let mailbox = Arc::new(Mailbox::new());
        let at = self
            .waiters
            .partition_point(|waiter| waiter.urgency.key() <= urgency.key());
        self.waiters.insert(
            at,
            PlaceWaiter {
                urgency,
                mailbox: mailbox.clone(),
                cpu: current_cpu(),
                since: Instant::now(),
            },
        );
        mailbox
    }

    /// Withdraws a thread from the queue. Returns `false` if it has been sent a place already.
    pub(crate) fn leave_waiters(&mut self, mailbox: &Arc<Mailbox<Command>>) -> bool {
        let is_ours = |waiter: &PlaceWaiter| Arc::ptr_eq(&waiter.mailbox, mailbox);
        let Some(at) = self.waiters.iter().position(is_ours) else {
            return false;
        };
        self.waiters.remove(at);
        true
    }

    /// Whether the task in `place` should give it up now, to something more urgent.
    ///
    /// A woken thread tends to return to the processor that it slept on. If a thread on another
    /// processor gave way, the waiter could queue behind bulk work for a whole time slice while
    /// that other processor is idle. So the thread on the waiter's processor gets the first chance.
    pub(crate) fn should_give_way(&self, place: usize) -> bool {
        let waiting = self.highest_waiting(true);
        let is_outranked = |place: &PlaceState| place.running_priority < waiting;
        let outranked_tasks = self
            .places
            .iter()
            .filter(|other| other.running_priority != NO_PRIORITY && is_outranked(other))
            .count();
        let waiter_prefers_another = self.waiters.front().is_some_and(|waiter| {
            i64::from(waiter.urgency.priority) == waiting
                && waiter.cpu != current_cpu()
                && waiter.since.elapsed() < NEIGHBOUR_FIRST
        });
        let leave_it_to_another = waiter_prefers_another && outranked_tasks > 1;
        is_outranked(&self.places[place]) && !leave_it_to_another
    }

    /// Wakes up to `wanted` parked workers, into free places, to look for pieces.
    pub(crate) fn wake_helpers(&mut self, wanted: usize) {
        for _ in 0..wanted.min(self.free.len()).min(self.parked.len()) {
            // Prefer intra places, which have the highest numbers, to keep general ones free.
            let at = (0..self.free.len())
                .max_by_key(|&at| self.free[at])
                .unwrap_or(0);
            let place = self.free.remove(at);
            self.command_worker(Command::Assist { place });
        }
    }

    /// Takes a task and a place for a caller to run it in, in a pool without workers.
    pub(crate) fn take_for_caller(&mut self) -> Option<(usize, DequeuedTask<Task>)> {
        let place = *self.free.last()?;
        let dequeued = self.take_task(place)?;
        self.free.pop();
        Some((place, dequeued))
    }

    /// Dequeues the next task for `place`, and records that it runs there.
    fn take_task(&mut self, place: usize) -> Option<DequeuedTask<Task>> {
        let place = &mut self.places[place];
        let dequeued = self.ranking.take(&mut place.searcher)?;
        place.running_priority = dequeued.urgency.priority.into();
        Some(dequeued)
    }

    /// Hands out whatever can be handed out. It runs after every change of the state.
    pub(crate) fn dispatch(&mut self, shared: &Arc<SharedPool>) {
        // Give each free place, latest first, to the most urgent thing that can use it.
        let mut at = self.free.len();
        while at > 0 && (self.ranking.queued() > 0 || !self.waiters.is_empty()) {
            at -= 1;
            if self.dispatch_place(self.free[at], shared) {
                self.free.remove(at);
            }
        }
        // If the place that was just vacated stays free, who left it no longer matters.
        if let Some(&last) = self.free.last() {
            self.forget_last_holder(last);
        }

        // Blocking tasks need a worker, but no place.
        while !self.blocking_tasks.is_empty() && self.ensure_parked_worker(shared) {
            let Some(task) = self.blocking_tasks.pop_front() else {
                break;
            };
            self.command_worker(Command::RunBlocking(task));
        }

        while self.closing && !self.parked.is_empty() {
            self.workers -= 1;
            self.command_worker(Command::Exit);
        }
    }

    /// Gives a free place to a queued task or a blocked thread, whichever is more urgent. Returns
    /// `false` if neither can use it.
    fn dispatch_place(&mut self, place: usize, shared: &Arc<SharedPool>) -> bool {
        let searcher = &self.places[place].searcher;
        let first_waiter = self.first_waiter(searcher.general);
        let task_is_next = self.ranking.best(searcher.general).is_some_and(|task| {
            let outranks_waiters = first_waiter.is_none_or(|waiter| task.key() < waiter.key());
            outranks_waiters || self.ranking.next_is_non_preemptible(searcher)
        });
        if task_is_next
            && self.ensure_parked_worker(shared)
            && let Some(dequeued) = self.take_task(place)
        {
            let before = self.places[place].last_priority;
            let has_given_way = before != NO_PRIORITY && before < dequeued.urgency.priority.into();
            self.command_worker(Command::Run {
                place,
                dequeued,
                freed_cpu: has_given_way.then(current_cpu).flatten(),
            });
            return true;
        }

        // No task took the place, so resume the first waiter in it.
        if first_waiter.is_some()
            && let Some(waiter) = self.waiters.pop_front()
        {
            self.resume(waiter, place);
            return true;
        }
        false
    }

    /// Wakes a blocked thread, to carry on in `place`.
    fn resume(&mut self, waiter: PlaceWaiter, place: usize) {
        let state = &mut self.places[place];
        state.running_priority = waiter.urgency.priority.into();
        // The thread that dispatches a place is the one that has just left it.
        let waker_is_more_urgent = state.last_priority > state.running_priority;
        let urgent_cpu = if waker_is_more_urgent {
            current_cpu()
        } else {
            None
        };
        self.send(waiter.mailbox, Command::Resume { place, urgent_cpu });
    }

    /// Tells whether a worker is parked, after starting a spare one if none was. If that fails, one
    /// of the existing workers takes the work later.
    fn ensure_parked_worker(&mut self, shared: &Arc<SharedPool>) -> bool {
        if !self.parked.is_empty() {
            return true;
        }
        self.workers < self.max_workers && self.start_worker(shared).is_ok()
    }

    /// Starts a worker thread, which counts as parked at once.
    pub(crate) fn start_worker(&mut self, shared: &Arc<SharedPool>) -> io::Result<()> {
        let mailbox = Arc::new(Mailbox::new());
        let shared = shared.clone();
        let own_mailbox = mailbox.clone();
        let thread = thread::Builder::new().name(format!("tindra-pool-{}", self.workers));
        let thread = thread.spawn(move || worker::serve(&shared, &own_mailbox))?;
        self.threads.push(thread);
        self.workers += 1;
        self.parked.push(mailbox);
        Ok(())
    }

    /// Sends a command to the worker that parked last.
    fn command_worker(&mut self, command: Command) {
        let mailbox = self.parked.pop().expect("the caller saw a parked worker");
        self.send(mailbox, command);
    }

    /// Posts a command. If its receiver sleeps, that is woken after the lock is released.
    fn send(&mut self, mailbox: Arc<Mailbox<Command>>, command: Command) {
        if mailbox.post(command) {
            self.wake_ups += 1;
            self.to_wake.push(mailbox);
        }
    }
}
