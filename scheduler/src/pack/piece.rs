//! Improves one packing by many short, varied attempts of the exact search: a bad early choice
//! costs less to abandon than to refute.

use std::ops::Range;

use super::skyline::{Outcome, Skyline};
use super::{Lifetimes, Workspace, scramble};

/// The failures allowed in the shortest attempts.
const PATIENCE: u64 = 20;

/// Repairs do not grow more patient without end: their schedule starts over after this many.
const REPAIR_CYCLE: u64 = 64;

/// One repair in so many turns the packing upside down instead, so that its bottom is repaired too.
const FLIP_ODDS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Tactic {
    /// From scratch, at the target. A tight capacity prunes hard, so this often succeeds where a
    /// looser aim fails.
    Target,
    /// From scratch, at part of the way to the target.
    Halfway,
    /// Keeps the best packing, except around a buffer that reaches its top.
    Repair,
}

/// Each tactic, with the price of its work. The one that has cost least goes next.
const TACTICS: [(Tactic, u64); 3] = [
    (Tactic::Target, 1),
    (Tactic::Halfway, 6),
    (Tactic::Repair, 1),
];

/// Buffers that are packed apart from all others.
pub(super) struct Piece {
    /// In order of birth. Everything else counts buffers by their index here.
    buffers: Vec<usize>,
    /// The bytes beneath it.
    base: usize,
    /// Its best packing so far, above the base.
    offsets: Vec<usize>,
    height: usize,
    skyline: Skyline,
    /// By tactic.
    attempts: [u64; TACTICS.len()],
    cost: [u64; TACTICS.len()],
}

impl Piece {
    pub fn new(buffers: Vec<usize>, base: usize, spans: &[Range<usize>], sizes: &[usize]) -> Self {
        let (spans, sizes) = extract(&buffers, spans, sizes);
        let mut workspace = Workspace::default();
        workspace.reset(sizes.len()).copy_from_slice(&sizes);
        workspace.place_padded(&Lifetimes::new(spans.clone()));
        Self {
            buffers,
            base,
            offsets: workspace.offsets().to_vec(),
            height: workspace.arena_bytes(),
            skyline: Skyline::new(spans, sizes),
            attempts: Default::default(),
            cost: Default::default(),
        }
    }

    pub fn top(&self) -> usize {
        self.base + self.height
    }

    /// Each buffer with its offset in the arena.
    pub fn offsets(&self) -> impl Iterator<Item = (usize, usize)> {
        self.buffers
            .iter()
            .zip(&self.offsets)
            .map(|(&buffer, offset)| (buffer, self.base + offset))
    }

    /// Makes one attempt, and returns the work that it took. Raises `target` if it proves that it
    /// is out of reach. All sizes are multiples of `unit`.
    pub fn improve(&mut self, target: &mut usize, unit: usize, work: u64) -> u64 {
        let index = (0..TACTICS.len())
            .min_by_key(|&index| self.cost[index])
            .unwrap_or(0);
        let (tactic, price) = TACTICS[index];
        self.attempts[index] += 1;
        let attempts = self.attempts[index];
        let seed = attempts * TACTICS.len() as u64 + index as u64;
        let mut state = scramble(seed);
        let mut dice = |sides: usize| {
            state = scramble(state);
            (state % sides as u64) as usize
        };
        let excess = (self.top() - *target) / unit;
        let (gain, foundation, patience) = match tactic {
            Tactic::Target => (excess, Vec::new(), luby(attempts)),
            Tactic::Halfway => (excess >> (1 + dice(4)), Vec::new(), luby(attempts)),
            Tactic::Repair => (
                excess >> (2 + dice(5)),
                self.foundation(&mut dice),
                luby(attempts % REPAIR_CYCLE + 1),
            ),
        };
        let aim = self.height - gain.max(1) * unit;
        match self
            .skyline
            .attempt(aim, seed, &foundation, PATIENCE * patience, work)
        {
            Outcome::Packed => {
                self.offsets
                    .iter_mut()
                    .enumerate()
                    .for_each(|(buffer, offset)| *offset = self.skyline.offset(buffer));
                self.height = (0..self.buffers.len())
                    .map(|buffer| self.end(buffer))
                    .max()
                    .unwrap_or(0);
            }
            Outcome::Impossible if foundation.is_empty() => *target = self.base + aim + unit,
            Outcome::Impossible | Outcome::OutOfWork => {}
        }
        self.cost[index] += price * self.skyline.work();
        self.skyline.work()
    }

    fn end(&self, buffer: usize) -> usize {
        self.offsets[buffer] + self.skyline.size(buffer)
    }

    /// The buffers that a repair keeps, in the order in which to let them down. It frees those
    /// above a random level, everywhere or only next to one buffer that reaches the top, and all
    /// that lie on them.
    fn foundation(&self, dice: &mut impl FnMut(usize) -> usize) -> Vec<usize> {
        let mut kept: Vec<usize> = (0..self.buffers.len()).collect();
        kept.sort_by_key(|&buffer| self.offsets[buffer]);
        if dice(FLIP_ODDS) == 0 {
            kept.reverse();
            return kept;
        }
        let tallest: Vec<usize> = kept
            .iter()
            .copied()
            .filter(|&buffer| self.end(buffer) == self.height)
            .collect();
        let (culprit, level, everywhere) = (
            tallest[dice(tallest.len())],
            dice(self.height),
            dice(3) == 0,
        );
        let mut free: Vec<bool> = (0..kept.len())
            .map(|buffer| everywhere && self.end(buffer) > level)
            .collect();
        for &buffer in self.skyline.neighbours(culprit).iter().chain([&culprit]) {
            free[buffer] = self.end(buffer) > level;
        }
        kept.retain(|&buffer| {
            if free[buffer] {
                let above = self
                    .skyline
                    .neighbours(buffer)
                    .iter()
                    .filter(|&&other| self.end(other) > self.end(buffer));
                above.for_each(|&other| free[other] = true);
            }
            !free[buffer]
        });
        kept
    }
}

/// The spans and sizes of some buffers, keeping only the times at which a birth is followed by a
/// death: at any other, the buffers alive are a subset of those at one of these.
fn extract(
    buffers: &[usize],
    spans: &[Range<usize>],
    sizes: &[usize],
) -> (Vec<Range<usize>>, Vec<usize>) {
    let mut events: Vec<_> = buffers
        .iter()
        .flat_map(|&b| [(spans[b].start, true), (spans[b].end, false)])
        .collect();
    events.sort_unstable();
    let times: Vec<usize> = events
        .windows(2)
        .filter(|pair| pair[0].1 && !pair[1].1)
        .map(|pair| pair[0].0)
        .collect();
    let rank = |time: usize| times.partition_point(|&other| other < time);
    buffers
        .iter()
        .map(|&buffer| {
            (
                rank(spans[buffer].start)..rank(spans[buffer].end),
                sizes[buffer],
            )
        })
        .unzip()
}

/// 1, 1, 2, 1, 1, 2, 4, …: the restart schedule that is within a logarithm of the best for any
/// problem.
fn luby(mut index: u64) -> u64 {
    while !(index + 1).is_power_of_two() {
        index -= (1 << index.ilog2()) - 1;
    }
    index.div_ceil(2)
}
