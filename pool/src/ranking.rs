//! The active requests in order of urgency, their queues, and how a worker searches them. No
//! threads here: the pool keeps this under its lock.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use crate::clock::Instant;

/// The most inter tasks that one request runs at once.
pub(crate) const INTER_LIMIT: usize = 10;

/// What orders requests that compete for a place, and how long this one will wait.
#[derive(Clone, Copy)]
pub(crate) struct Urgency {
    pub(crate) priority: i32,
    /// Counts up as requests are acquired, and breaks ties of priority.
    pub(crate) arrival: u64,
    pub(crate) deadline: Option<Instant>,
}

impl Urgency {
    /// Sorts the most urgent first.
    pub(crate) fn key(&self) -> (Reverse<i32>, u64) {
        (Reverse(self.priority), self.arrival)
    }
}

/// Inter tasks are long and may block; intra tasks are short and never do.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum TaskKind {
    Inter,
    Intra,
}

/// An index into [`Ranking::handles`].
#[derive(Clone, Copy)]
pub(crate) struct HandleId(usize);

/// One request's queued tasks.
struct RequestQueues<T> {
    urgency: Urgency,
    /// Whether its `Request` still exists, and so may queue more.
    held: bool,
    inter: VecDeque<T>,
    intra: VecDeque<T>,
    inter_running: usize,
}

impl<T> RequestQueues<T> {
    /// The queue that a general place, or else an intra place, would take a task from.
    fn ready(&self, general: bool) -> Option<TaskKind> {
        if general && !self.inter.is_empty() && self.inter_running < INTER_LIMIT {
            Some(TaskKind::Inter)
        } else if !self.intra.is_empty() {
            Some(TaskKind::Intra)
        } else {
            None
        }
    }
}

/// How one place searches the ranking for its next task.
#[derive(Clone)]
pub(crate) struct Searcher {
    /// Whether it takes inter tasks too.
    pub(crate) general: bool,
    /// The fraction of the ranking that its sub-pool owns.
    share: Option<Range<f64>>,
    /// The rank at which the next search starts, so that equally urgent requests take turns.
    cursor: usize,
}

impl Searcher {
    /// For a place that takes any task.
    pub(crate) fn general() -> Self {
        Self {
            general: true,
            share: None,
            cursor: 0,
        }
    }

    /// For a place that takes only intra tasks.
    pub(crate) fn intra() -> Self {
        Self {
            general: false,
            ..Self::general()
        }
    }

    /// For a general place that looks first at this share of the ranking.
    pub(crate) fn sub_pool(share: Range<f64>) -> Self {
        Self {
            share: Some(share),
            ..Self::general()
        }
    }
}

/// A task taken from a queue.
pub(crate) struct DequeuedTask<T> {
    pub(crate) task: T,
    pub(crate) kind: TaskKind,
    pub(crate) handle: HandleId,
    pub(crate) urgency: Urgency,
    /// Taken by a sub-pool that exists to keep low ranks moving, so it gives way to nobody.
    pub(crate) non_preemptible: bool,
}

/// The active requests. A request's *rank* is its position among them, 0 being the most urgent.
pub(crate) struct Ranking<T> {
    /// Handles keep their index, and their queues' capacity, when they are reused.
    handles: Vec<RequestQueues<T>>,
    /// Indices of the handles that can be reused.
    unused: Vec<usize>,
    /// Indices of the active handles, most urgent first.
    ranks: Vec<usize>,
    arrivals: u64,
    /// The tasks in all queues.
    queued: usize,
}

impl<T> Ranking<T> {
    pub(crate) fn new() -> Self {
        Self {
            handles: Vec::new(),
            unused: Vec::new(),
            ranks: Vec::new(),
            arrivals: 0,
            queued: 0,
        }
    }

    pub(crate) fn active(&self) -> usize {
        self.ranks.len()
    }

    pub(crate) fn queued(&self) -> usize {
        self.queued
    }

    /// Adds a request, behind the others of its priority.
    pub(crate) fn acquire(&mut self, priority: i32) -> (HandleId, Urgency) {
        self.arrivals += 1;
        let urgency = Urgency {
            priority,
            arrival: self.arrivals,
            deadline: None,
        };
        let index = self.unused.pop().unwrap_or_else(|| {
            self.handles.push(RequestQueues {
                urgency,
                held: true,
                inter: VecDeque::new(),
                intra: VecDeque::new(),
                inter_running: 0,
            });
            self.handles.len() - 1
        });
        self.handles[index].urgency = urgency;
        self.handles[index].held = true;
        self.ranks.insert(self.rank_of(&urgency), index);
        (HandleId(index), urgency)
    }

    /// How many active requests are more urgent.
    fn rank_of(&self, urgency: &Urgency) -> usize {
        self.ranks
            .partition_point(|&other| self.handles[other].urgency.key() < urgency.key())
    }

    pub(crate) fn set_deadline(&mut self, handle: HandleId, deadline: Instant) {
        self.handles[handle.0].urgency.deadline = Some(deadline);
    }

    /// Notes that the request was dropped. It stays ranked until its tasks have run.
    pub(crate) fn release(&mut self, handle: HandleId) {
        self.handles[handle.0].held = false;
        self.retire_if_drained(handle.0);
    }

    pub(crate) fn end_inter_task(&mut self, handle: HandleId) {
        self.handles[handle.0].inter_running -= 1;
        self.retire_if_drained(handle.0);
    }

    /// Frees a handle for reuse if its request is gone and it has no tasks left.
    fn retire_if_drained(&mut self, index: usize) {
        let handle = &self.handles[index];
        let has_tasks =
            handle.inter_running > 0 || !handle.inter.is_empty() || !handle.intra.is_empty();
        if !handle.held && !has_tasks {
            self.ranks.remove(self.rank_of(&handle.urgency));
            self.unused.push(index);
        }
    }

    pub(crate) fn push(&mut self, handle: HandleId, kind: TaskKind, task: T) {
        let handle = &mut self.handles[handle.0];
        match kind {
            TaskKind::Inter => handle.inter.push_back(task),
            TaskKind::Intra => handle.intra.push_back(task),
        }
        self.queued += 1;
    }

    /// The most urgent request that has a task for a general place, or else for an intra one.
    pub(crate) fn best(&self, general: bool) -> Option<Urgency> {
        self.first_ready(0..self.active(), general)
            .map(|handle| handle.urgency)
    }

    /// As [`Self::best`], among `ranks` only.
    fn first_ready(&self, ranks: Range<usize>, general: bool) -> Option<&RequestQueues<T>> {
        if self.queued == 0 {
            return None;
        }
        self.ranks[ranks]
            .iter()
            .map(|&index| &self.handles[index])
            .find(|handle| handle.ready(general).is_some())
    }

    /// The ranks that the searcher's sub-pool owns, which are never empty. `None` if it is in no
    /// sub-pool, or no request is active.
    fn own_ranks(&self, searcher: &Searcher) -> Option<Range<usize>> {
        let share = searcher.share.as_ref()?;
        let last_rank = self.active().checked_sub(1)?;
        let rank_at = |fraction: f64| (fraction * self.active() as f64) as usize;
        let start = rank_at(share.start).min(last_rank);
        let end = rank_at(share.end).clamp(start + 1, self.active());
        Some(start..end)
    }

    /// Whether the searcher is in a sub-pool for low ranks, and has a task ready among those.
    pub(crate) fn next_is_non_preemptible(&self, searcher: &Searcher) -> bool {
        self.own_ranks(searcher)
            .is_some_and(|own| own.start > 0 && self.first_ready(own, true).is_some())
    }

    /// Takes the searcher's next task: from its sub-pool's own ranks if possible, or else from any.
    pub(crate) fn take(&mut self, searcher: &mut Searcher) -> Option<DequeuedTask<T>> {
        if let Some(own) = self.own_ranks(searcher)
            && let Some(dequeued) = self.search(searcher, own.clone())
        {
            return Some(DequeuedTask {
                non_preemptible: own.start > 0,
                ..dequeued
            });
        }
        self.search(searcher, 0..self.active())
    }

    /// Takes a task of the highest priority within `ranks`, rotating among equals from the
    /// searcher's cursor.
    fn search(&mut self, searcher: &mut Searcher, ranks: Range<usize>) -> Option<DequeuedTask<T>> {
        let from = if ranks.contains(&searcher.cursor) {
            searcher.cursor
        } else {
            ranks.start
        };
        let Some(best) = self.first_ready(ranks.clone(), searcher.general) else {
            // Leave the cursor where a fruitless pass over the whole range would have ended.
            searcher.cursor = if from == ranks.start { ranks.end } else { from };
            return None;
        };

        // Go round from the cursor to the first request that is ready and as urgent as the best.
        let mut rotation = (from..ranks.end).chain(ranks.start..from);
        let (rank, kind) = rotation.find_map(|rank| {
            let handle = &self.handles[self.ranks[rank]];
            let kind = handle.ready(searcher.general)?;
            (handle.urgency.priority == best.urgency.priority).then_some((rank, kind))
        })?;
        searcher.cursor = rank + 1;
        self.dequeue(self.ranks[rank], kind)
    }

    /// Takes the oldest task of a kind from the handle at `index`, which holds one request's
    /// queues. An inter task counts as running from now on, which keeps its handle from being
    /// reused.
    fn dequeue(&mut self, index: usize, kind: TaskKind) -> Option<DequeuedTask<T>> {
        let handle = &mut self.handles[index];
        let task = match kind {
            TaskKind::Inter => handle.inter.pop_front()?,
            TaskKind::Intra => handle.intra.pop_front()?,
        };
        if kind == TaskKind::Inter {
            handle.inter_running += 1;
        }
        let dequeued = DequeuedTask {
            task,
            kind,
            handle: HandleId(index),
            urgency: handle.urgency,
            non_preemptible: false,
        };
        self.queued -= 1;
        self.retire_if_drained(index);
        Some(dequeued)
    }
}

#[cfg(test)]
mod tests;
