//! The active requests in order of urgency, their queues, and how a worker searches them. No
//! threads here: the pool keeps this under its lock.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use crate::clock::Instant;

/// The most inter tasks that one request runs at once.
pub(crate) const INTER_LIMIT: usize = 10;

/// A request's claim to a place.
#[derive(Clone, Copy)]
pub(crate) struct Standing {
    pub(crate) priority: i32,
    pub(crate) arrival: u64,
    pub(crate) deadline: Option<Instant>,
}

impl Standing {
    /// Sorts the most urgent first.
    pub(crate) fn key(&self) -> (Reverse<i32>, u64) {
        (Reverse(self.priority), self.arrival)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Kind {
    Inter,
    Intra,
}

#[derive(Clone, Copy)]
pub(crate) struct HandleId(usize);

struct Handle<T> {
    standing: Standing,
    held: bool,
    inter: VecDeque<T>,
    intra: VecDeque<T>,
    inter_running: usize,
}

impl<T> Handle<T> {
    /// The queue that a worker would take from.
    fn ready(&self, general: bool) -> Option<Kind> {
        if general && !self.inter.is_empty() && self.inter_running < INTER_LIMIT {
            Some(Kind::Inter)
        } else {
            (!self.intra.is_empty()).then_some(Kind::Intra)
        }
    }
}

/// One worker's way of searching.
#[derive(Clone)]
pub(crate) struct Searcher {
    /// Whether it takes inter tasks too.
    pub(crate) general: bool,
    /// The fraction of the ranking that its sub-pool owns.
    share: Option<Range<f64>>,
    cursor: usize,
}

impl Searcher {
    pub(crate) fn new(general: bool, share: Option<Range<f64>>) -> Self {
        Self {
            general,
            share,
            cursor: 0,
        }
    }
}

/// A task taken from a queue.
pub(crate) struct Taken<T> {
    pub(crate) task: T,
    pub(crate) kind: Kind,
    pub(crate) handle: HandleId,
    pub(crate) standing: Standing,
    /// Taken by a sub-pool that exists to keep low ranks moving, so it gives way to nobody.
    pub(crate) sheltered: bool,
}

pub(crate) struct Ranking<T> {
    /// Handles keep their index, and their queues' capacity, when they are reused.
    handles: Vec<Handle<T>>,
    unused: Vec<usize>,
    /// Indices of the active handles, most urgent first.
    ranks: Vec<usize>,
    arrivals: u64,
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

    pub(crate) fn acquire(&mut self, priority: i32) -> (HandleId, Standing) {
        self.arrivals += 1;
        let standing = Standing {
            priority,
            arrival: self.arrivals,
            deadline: None,
        };
        let index = self.unused.pop().unwrap_or_else(|| {
            let (inter, intra) = (VecDeque::new(), VecDeque::new());
            self.handles.push(Handle {
                standing,
                held: true,
                inter,
                intra,
                inter_running: 0,
            });
            self.handles.len() - 1
        });
        self.handles[index].standing = standing;
        self.handles[index].held = true;
        self.ranks.insert(self.rank_of(&standing), index);
        (HandleId(index), standing)
    }

    fn rank_of(&self, standing: &Standing) -> usize {
        self.ranks
            .partition_point(|&other| self.handles[other].standing.key() < standing.key())
    }

    pub(crate) fn set_deadline(&mut self, handle: HandleId, deadline: Instant) {
        self.handles[handle.0].standing.deadline = Some(deadline);
    }

    /// The handle stays ranked until its tasks have run.
    pub(crate) fn release(&mut self, handle: HandleId) {
        self.handles[handle.0].held = false;
        self.retire_if_drained(handle.0);
    }

    pub(crate) fn end_inter_task(&mut self, handle: HandleId) {
        self.handles[handle.0].inter_running -= 1;
        self.retire_if_drained(handle.0);
    }

    fn retire_if_drained(&mut self, index: usize) {
        let handle = &self.handles[index];
        if !handle.held
            && handle.inter_running == 0
            && handle.inter.is_empty()
            && handle.intra.is_empty()
        {
            self.ranks.remove(self.rank_of(&handle.standing));
            self.unused.push(index);
        }
    }

    pub(crate) fn push(&mut self, handle: HandleId, kind: Kind, task: T) {
        let handle = &mut self.handles[handle.0];
        match kind {
            Kind::Inter => handle.inter.push_back(task),
            Kind::Intra => handle.intra.push_back(task),
        }
        self.queued += 1;
    }

    /// The most urgent request that has a task for this kind of worker.
    pub(crate) fn best(&self, general: bool) -> Option<Standing> {
        self.first_ready(0..self.active(), general)
            .map(|handle| handle.standing)
    }

    fn first_ready(&self, ranks: Range<usize>, general: bool) -> Option<&Handle<T>> {
        if self.queued == 0 {
            return None;
        }
        self.ranks[ranks]
            .iter()
            .map(|&index| &self.handles[index])
            .find(|handle| handle.ready(general).is_some())
    }

    /// The ranks that the searcher's sub-pool owns: at least one, if there is any.
    fn own_ranks(&self, searcher: &Searcher) -> Option<Range<usize>> {
        let share = searcher.share.as_ref()?;
        let bound = |fraction: f64| (fraction * self.active() as f64) as usize;
        let start = bound(share.start).min(self.active().checked_sub(1)?);
        Some(start..bound(share.end).clamp(start + 1, self.active()))
    }

    /// Whether the searcher's next task would be a sheltered one.
    pub(crate) fn shelters(&self, searcher: &Searcher) -> bool {
        self.own_ranks(searcher)
            .is_some_and(|own| own.start > 0 && self.first_ready(own, true).is_some())
    }

    /// Searches the sub-pool's own ranks, then all.
    pub(crate) fn take(&mut self, searcher: &mut Searcher) -> Option<Taken<T>> {
        if let Some(own) = self.own_ranks(searcher)
            && let Some(taken) = self.search(searcher, own.clone())
        {
            return Some(Taken {
                sheltered: own.start > 0,
                ..taken
            });
        }
        self.search(searcher, 0..self.active())
    }

    /// Takes a task of the highest priority within `ranks`, rotating among equals from the
    /// searcher's cursor.
    fn search(&mut self, searcher: &mut Searcher, ranks: Range<usize>) -> Option<Taken<T>> {
        let from = if ranks.contains(&searcher.cursor) {
            searcher.cursor
        } else {
            ranks.start
        };
        let Some(best) = self.first_ready(ranks.clone(), searcher.general) else {
            searcher.cursor = if from == ranks.start { ranks.end } else { from };
            return None;
        };
        let (rank, kind) = (from..ranks.end)
            .chain(ranks.start..from)
            .find_map(|rank| {
                let handle = &self.handles[self.ranks[rank]];
                let kind = handle.ready(searcher.general)?;
                (handle.standing.priority == best.standing.priority).then_some((rank, kind))
            })?;
        searcher.cursor = rank + 1;

        let index = self.ranks[rank];
        let handle = &mut self.handles[index];
        let task = match kind {
            Kind::Inter => handle
                .inter
                .pop_front()
                .inspect(|_| handle.inter_running += 1),
            Kind::Intra => handle.intra.pop_front(),
        }?;
        let taken = Taken {
            task,
            kind,
            handle: HandleId(index),
            standing: handle.standing,
            sheltered: false,
        };
        self.queued -= 1;
        self.retire_if_drained(index);
        Some(taken)
    }
}

#[cfg(test)]
mod tests;
