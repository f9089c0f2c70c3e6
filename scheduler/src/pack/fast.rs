//! The fast default: a few greedy passes, which stop once one comes close to the peak of live
//! bytes.
//!
//! After each pass, the buffers that stuck out move to the front of the order, since they are the
//! hard ones to place.

use std::cmp::Reverse;

use super::free_list::FreeList;
use super::greedy::{Fit, Greedy};
use super::lifetimes::{Event, Lifetimes};
use super::{check_total, search};
use crate::Error;

/// The most passes from each starting order.
const PASSES: usize = 8;

/// A pass looks at each pair of buffers that are alive together. Where there are very many, passes
/// are dropped until all together look at about this many pairs.
const MOST_PAIR_VISITS: usize = 4_000_000;

/// Which buffers a first pass places first.
#[derive(Clone, Copy)]
enum InitialOrder {
    Largest,
    Earliest,
    Latest,
    Longest,
}

/// Sizes, their offsets, and the room to compute them in without allocating.
#[derive(Clone, Debug, Default)]
pub(crate) struct Workspace {
    sizes: Vec<usize>,
    offsets: Vec<usize>,
    arena_bytes: usize,
    /// The peak of live bytes.
    lower_bound: usize,
    /// The order in which the current pass places the buffers.
    order: Vec<usize>,
    next_order: Vec<usize>,
    greedy: Greedy,
    free_list: FreeList,
}

impl Workspace {
    /// Returns `count` zeroed sizes to fill in.
    pub fn reset(&mut self, count: usize) -> &mut [usize] {
        for list in [
            &mut self.sizes,
            &mut self.offsets,
            &mut self.order,
            &mut self.next_order,
        ] {
            list.clear();
            list.resize(count, 0);
        }
        self.greedy.reset(count);
        self.arena_bytes = 0;
        self.lower_bound = 0;
        &mut self.sizes
    }

    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    pub fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    pub fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }

    pub fn lower_bound(&self) -> usize {
        self.lower_bound
    }

    /// Pads the sizes to `alignment`, a power of two, and places them.
    pub fn place(&mut self, lifetimes: &Lifetimes, alignment: usize) -> Result<(), Error> {
        for size in &mut self.sizes {
            let raised = size.checked_add(alignment - 1).ok_or(Error::TooLarge)?;
            *size = raised & !(alignment - 1);
        }
        check_total(self.sizes.iter().copied())?;
        self.place_padded(lifetimes);
        Ok(())
    }

    /// Places sizes whose total is known to be addressable.
    pub fn place_padded(&mut self, lifetimes: &Lifetimes) {
        // No arena can be smaller than the peak of live bytes.
        let mut live = 0;
        for &event in &lifetimes.events {
            match event {
                Event::Birth(buffer) => live += self.sizes[buffer],
                Event::Death(buffer) => live -= self.sizes[buffer],
            }
            self.lower_bound = self.lower_bound.max(live);
        }

        // With too many buffers alive together, only the free list is fast enough.
        let Some(neighbours) = &lifetimes.neighbours else {
            self.arena_bytes =
                self.free_list
                    .place(&lifetimes.events, &self.sizes, &mut self.offsets);
            return;
        };

        // The order that suited the nominal sizes usually makes any other pass needless.
        self.arena_bytes = usize::MAX;
        let good_enough = self.lower_bound + self.lower_bound / 100;
        if !lifetimes.tuned.is_empty() {
            let arena = self
                .greedy
                .place(neighbours, &self.sizes, &lifetimes.tuned, Fit::Lowest);
            self.keep_if_smaller(arena);
        }

        let both_ends = Fit::NearestEnd(self.lower_bound);
        let attempts = [
            (InitialOrder::Largest, Fit::Lowest),
            (InitialOrder::Earliest, both_ends),
            (InitialOrder::Largest, both_ends),
            (InitialOrder::Latest, both_ends),
            (InitialOrder::Longest, Fit::Lowest),
        ];
        let pairs = neighbours.item_count().max(1);
        let passes = (MOST_PAIR_VISITS / (attempts.len() * pairs)).clamp(1, PASSES);
        for (start, fit) in attempts {
            for pass in 0..passes {
                if self.arena_bytes <= good_enough {
                    return;
                }
                if pass == 0 {
                    self.sort(lifetimes, start);
                } else {
                    self.promote_above(good_enough);
                }
                let arena = self.greedy.place(neighbours, &self.sizes, &self.order, fit);
                self.keep_if_smaller(arena);
            }
        }
    }

    /// Spends up to `work` on bringing the arena that [`place`](Self::place) found down to
    /// `target`.
    pub fn search(&mut self, lifetimes: &Lifetimes, target: usize, work: u64) {
        let target = target.max(self.lower_bound);
        if work > 0 && self.arena_bytes > target && lifetimes.neighbours.is_some() {
            let arena = search::pack(
                lifetimes.spans(),
                &self.sizes,
                target,
                work,
                &mut self.greedy.offsets,
            );
            self.keep_if_smaller(arena);
        }
    }

    /// Adopts the offsets in `self.greedy`, which need `arena` bytes, if they are the best so far.
    fn keep_if_smaller(&mut self, arena: usize) {
        if arena < self.arena_bytes {
            self.arena_bytes = arena;
            self.offsets.copy_from_slice(&self.greedy.offsets);
        }
    }

    fn sort(&mut self, lifetimes: &Lifetimes, start: InitialOrder) {
        let spans = lifetimes.spans();
        let sizes = &self.sizes;
        let order = &mut self.order;
        for (index, buffer) in order.iter_mut().enumerate() {
            *buffer = index;
        }
        // A stable sort would allocate, so each key ends in the buffer's index to break ties.
        match start {
            InitialOrder::Largest => {
                order.sort_unstable_by_key(|&b| (Reverse(sizes[b]), spans[b].start, b));
            }
            InitialOrder::Earliest => {
                order.sort_unstable_by_key(|&b| (spans[b].start, Reverse(spans[b].end), b));
            }
            InitialOrder::Latest => {
                order.sort_unstable_by_key(|&b| (Reverse(spans[b].end), spans[b].start, b));
            }
            InitialOrder::Longest => {
                order.sort_unstable_by_key(|&b| (Reverse((spans[b].len(), sizes[b])), b));
            }
        }
    }

    /// Moves the buffers that ended above `limit` in the last pass to the front of the order.
    fn promote_above(&mut self, limit: usize) {
        let sticks_out =
            |buffer: &&usize| self.greedy.offsets[**buffer] + self.sizes[**buffer] > limit;
        self.next_order.clear();
        self.next_order.extend(self.order.iter().filter(sticks_out));
        self.next_order
            .extend(self.order.iter().filter(|buffer| !sticks_out(buffer)));
        std::mem::swap(&mut self.order, &mut self.next_order);
    }
}
