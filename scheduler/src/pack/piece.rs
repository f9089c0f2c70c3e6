//! Improves one packing by many short, varied attempts of the exact search: a bad early choice
//! costs less to abandon than to refute.

use std::ops::Range;

use super::skyline::{Outcome, Skyline};
use super::{Lifetimes, Workspace, scramble};

/// The backtracks allowed in the shortest attempts. Longer ones get a multiple, by [`luby`].
const BASE_BACKTRACKS: u64 = 20;

/// The restart schedule of repairs starts over after this many, which keeps each of them short.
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

/// Each tactic, with the weight at which its work is charged. The one that has been charged least
/// goes next, so a heavier one gets less of the time.
const TACTICS: [(Tactic, u64); 3] = [
    (Tactic::Target, 1),
    (Tactic::Halfway, 6),
    (Tactic::Repair, 1),
];

/// Random choices that follow from a seed: each draw is the hash of the one before.
struct Draws(u64);

impl Draws {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = scramble(self.0);
        (self.0 % bound as u64) as usize
    }
}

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
        let mut draws = Draws(scramble(seed));

        // Choose how many units to gain, which buffers to keep in place, and how long to try.
        let excess = (self.top() - *target) / unit;
        let gain = match tactic {
            Tactic::Target => excess,
            Tactic::Halfway => excess >> (1 + draws.below(4)),
            Tactic::Repair => excess >> (2 + draws.below(5)),
        };
        let capacity = self.height - gain.max(1) * unit;
        let (kept, restart) = match tactic {
            Tactic::Target | Tactic::Halfway => (Vec::new(), attempts),
            Tactic::Repair => (self.kept_by_repair(&mut draws), attempts % REPAIR_CYCLE + 1),
        };
        let backtracks = BASE_BACKTRACKS * luby(restart);

        match self
            .skyline
            .attempt(capacity, seed, &kept, backtracks, work)
        {
            Outcome::Packed => {
                for (buffer, offset) in self.offsets.iter_mut().enumerate() {
                    *offset = self.skyline.offset(buffer);
                }
                let ends = (0..self.buffers.len()).map(|buffer| self.end(buffer));
                self.height = ends.max().unwrap_or(0);
            }
            // Only a search from scratch proves that no packing of this capacity exists.
            Outcome::Impossible if kept.is_empty() => *target = self.base + capacity + unit,
            Outcome::Impossible | Outcome::OutOfWork => {}
        }
        self.cost[index] += price * self.skyline.work();
        self.skyline.work()
    }

    fn end(&self, buffer: usize) -> usize {
        self.offsets[buffer] + self.skyline.size(buffer)
    }

    /// The buffers that a repair keeps, in the order in which to place them. The search places the
    /// others anew.
    fn kept_by_repair(&self, draws: &mut Draws) -> Vec<usize> {
        let count = self.buffers.len();
        let mut kept: Vec<usize> = (0..count).collect();
        kept.sort_by_key(|&buffer| self.offsets[buffer]);
        if draws.below(FLIP_ODDS) == 0 {
            kept.reverse();
            return kept;
        }

        // Free the buffers that end above a random level: all of them, or only those around one
        // buffer that reaches the top.
        let tallest: Vec<usize> = kept
            .iter()
            .copied()
            .filter(|&buffer| self.end(buffer) == self.height)
            .collect();
        let culprit = tallest[draws.below(tallest.len())];
        let level = draws.below(self.height);
        let everywhere = draws.below(3) == 0;
        let mut free: Vec<bool> = (0..count)
            .map(|buffer| everywhere && self.end(buffer) > level)
            .collect();
        for &buffer in self.skyline.neighbours(culprit).iter().chain([&culprit]) {
            free[buffer] = self.end(buffer) > level;
        }

        // From the bottom up, also free whatever lies above a freed buffer.
        for &buffer in &kept {
            if !free[buffer] {
                continue;
            }
            for &other in self.skyline.neighbours(buffer) {
                if self.end(other) > self.end(buffer) {
                    free[other] = true;
                }
            }
        }
        kept.retain(|&buffer| !free[buffer]);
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
    let mut events = Vec::with_capacity(2 * buffers.len());
    for &buffer in buffers {
        events.push((spans[buffer].start, true));
        events.push((spans[buffer].end, false));
    }
    events.sort_unstable();
    let mut times = Vec::new();
    for pair in events.windows(2) {
        let (time, is_birth) = pair[0];
        let (_, next_is_birth) = pair[1];
        if is_birth && !next_is_birth {
            times.push(time);
        }
    }
    let rank = |time: usize| times.partition_point(|&other| other < time);
    let ranked = |buffer: usize| rank(spans[buffer].start)..rank(spans[buffer].end);
    buffers
        .iter()
        .map(|&buffer| (ranked(buffer), sizes[buffer]))
        .unzip()
}

/// 1, 1, 2, 1, 1, 2, 4 and so on: Luby's restart schedule, which is within a logarithm of the best
/// for any problem.
fn luby(mut index: u64) -> u64 {
    while !(index + 1).is_power_of_two() {
        index -= (1 << index.ilog2()) - 1;
    }
    index.div_ceil(2)
}
