//! Improves a placement by moving and swapping stretches, taking some steps for the worse while it
//! is "hot".
//!
//! The busiest load alone would be blind to most moves, so the search minimises a high power of all
//! loads. It uses only exactly rounded arithmetic, so that every platform finds the same placement.

use super::Ledger;

/// Each round starts from the best so far, with one of these temperatures: the share by which
/// energy may rise.
const TEMPERATURES: [f64; 4] = [0.02, 0.1, 0.4, 1.5];
const ROUNDS: usize = 16;

/// A small graph is exhausted after about this much work for each pair of groups.
const WORK_PER_PAIR: u64 = 2_000;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((u128::from(bits ^ (bits >> 31)) * bound as u128) >> 64) as usize
    }
}

struct Search<'a> {
    ledger: Ledger<'a>,
    order: &'a [usize],
    random: Random,
    /// The groups that the step in hand has moved, each with the device that it left.
    moved: Vec<(usize, usize)>,
    work: u64,
}

/// By group: its device in the best placement seen.
pub(super) fn improve(start: &Ledger<'_>, order: &[usize], work: u64) -> Vec<usize> {
    let (mut best, mut least) = (start.devices.clone(), start.busiest());
    if order.is_empty() || start.loads.len() < 2 {
        return best;
    }
    let work = work.min(
        (order.len() as u64)
            .saturating_pow(2)
            .saturating_mul(WORK_PER_PAIR),
    ) / ROUNDS as u64;
    for (round, temperature) in TEMPERATURES.into_iter().cycle().take(ROUNDS).enumerate() {
        let (ledger, scale) = (Ledger::new(start.problem, best.clone()), least);
        let mut search = Search {
            ledger,
            order,
            random: Random(round as u64),
            moved: Vec::new(),
            work: 0,
        };
        let mut energy = search.energy(scale);
        while search.work < work {
            search.step();
            let left = 1.0 - search.work as f64 / work as f64;
            let tolerance =
                temperature * left * left * left.abs() * search.random.below(1024) as f64 / 1024.0;
            let next = search.energy(scale);
            if next > energy * (1.0 + tolerance) || !search.ledger.fits() {
                search.undo();
                continue;
            }
            energy = next;
            // The margin is above the rounding that the ledger gathers.
            if search.ledger.busiest() < least * (1.0 - 1e-9) {
                least = search.ledger.busiest();
                best.clone_from(&search.ledger.devices);
                search.work += best.len() as u64 / 16;
            }
        }
    }
    best
}

impl Search<'_> {
    /// The sum of the 16th powers of the loads.
    fn energy(&self, scale: f64) -> f64 {
        self.ledger
            .loads
            .iter()
            .map(|load| (0..4).fold(load / scale, |power, _| power * power))
            .sum()
    }

    fn step(&mut self) {
        self.moved.clear();
        self.work += self.ledger.loads.len() as u64;
        let (position, forward) = self.pick();
        let from = self.ledger.devices[self.order[position]];
        match self.random.below(3) {
            // Into the stretch that it borders on.
            0 => {
                let outside = if forward {
                    position.wrapping_sub(1)
                } else {
                    position + 1
                };
                if let Some(&neighbour) = self.order.get(outside) {
                    self.shift(position, forward, self.ledger.devices[neighbour]);
                }
            }
            1 => {
                let to = self.random.below(self.ledger.loads.len());
                self.shift(position, forward, to);
            }
            _ => {
                let (other, other_forward) = self.pick();
                let to = self.ledger.devices[self.order[other]];
                self.shift(position, forward, to);
                self.shift(other, other_forward, from);
            }
        }
    }

    /// A position and a direction to go from it; usually at the edge of a stretch, looking in.
    fn pick(&mut self) -> (usize, bool) {
        let (mut position, forward) = (
            self.random.below(self.order.len()),
            self.random.below(2) == 0,
        );
        if self.random.below(4) > 0 {
            let device = self.ledger.devices[self.order[position]];
            let behind = |position: usize| {
                if forward {
                    position.wrapping_sub(1)
                } else {
                    position + 1
                }
            };
            while self
                .order
                .get(behind(position))
                .is_some_and(|&group| self.ledger.devices[group] == device)
            {
                position = behind(position);
                self.work += u64::from(position % 8 == 0);
            }
        }
        (position, forward)
    }

    /// Moves a random length of the stretch at `position` to another device.
    fn shift(&mut self, mut position: usize, forward: bool, to: usize) {
        let (problem, from) = (
            self.ledger.problem,
            self.ledger.devices[self.order[position]],
        );
        let longest = 1
            << self
                .random
                .below(self.order.len().div_ceil(4).ilog2() as usize + 2);
        for _ in 0..=self.random.below(longest) {
            let Some(&group) = self.order.get(position) else {
                break;
            };
            if from == to
                || self.ledger.devices[group] != from
                || problem.kind(to).times[group].is_infinite()
            {
                break;
            }
            self.ledger.assign(group, to);
            self.moved.push((group, from));
            self.work += 1 + problem.nets_of[group].len() as u64;
            position = if forward {
                position + 1
            } else {
                position.wrapping_sub(1)
            };
        }
    }

    fn undo(&mut self) {
        self.moved
            .iter()
            .rev()
            .for_each(|&(group, device)| self.ledger.assign(group, device));
    }
}
