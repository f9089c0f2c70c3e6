//! Improves a placement by simulated annealing: it moves and swaps stretches at random, and accepts
//! some steps for the worse while the temperature is high.
//!
//! The busiest load alone would be blind to most moves, so the search minimises a high power of all
//! loads. It uses only exactly rounded arithmetic, so that every platform finds the same placement.

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use super::Ledger;

/// Each round starts from the best so far, with one of these temperatures: the share by which
/// energy may rise.
const TEMPERATURES: [f64; 4] = [0.02, 0.1, 0.4, 1.5];
const ROUNDS: usize = 16;

/// A small graph is exhausted after about this much work for each pair of groups.
const WORK_PER_PAIR: u64 = 2_000;

/// A way to walk along the order.
#[derive(Clone, Copy)]
enum Direction {
    Forward,
    Backward,
}

impl Direction {
    /// The next position. Past either end of the order, it is out of bounds.
    fn ahead(self, position: usize) -> usize {
        match self {
            Self::Forward => position + 1,
            Self::Backward => position.wrapping_sub(1),
        }
    }

    /// The previous position. Past either end of the order, it is out of bounds.
    fn behind(self, position: usize) -> usize {
        match self {
            Self::Forward => position.wrapping_sub(1),
            Self::Backward => position + 1,
        }
    }
}

/// One round of annealing.
struct Annealer<'a> {
    ledger: Ledger<'a>,
    order: &'a [usize],
    random: SplitMix64,
    /// The groups that the current step has moved, each with the device that it left.
    moved: Vec<(usize, usize)>,
    /// The work spent so far.
    work: u64,
}

/// By group: its device in the best placement seen.
pub(super) fn improve(start: &Ledger<'_>, order: &[usize], work: u64) -> Vec<usize> {
    let mut best = start.devices.clone();
    let mut best_load = start.busiest();
    if order.is_empty() || start.loads.len() < 2 {
        return best;
    }
    let pairs = (order.len() as u64).saturating_pow(2);
    let work_per_round = work.min(pairs.saturating_mul(WORK_PER_PAIR)) / ROUNDS as u64;
    for round in 0..ROUNDS {
        let temperature = TEMPERATURES[round % TEMPERATURES.len()];
        let scale = best_load;
        let mut annealer = Annealer {
            ledger: Ledger::new(start.problem, best.clone()),
            order,
            random: SplitMix64::seed_from_u64(round as u64),
            moved: Vec::new(),
            work: 0,
        };
        let mut energy = annealer.energy(scale);
        while annealer.work < work_per_round {
            annealer.step();

            // The temperature falls with the cube of the share of work that is left.
            let left = 1.0 - annealer.work as f64 / work_per_round as f64;
            let cooled = temperature * left * left * left.abs();
            let tolerance = cooled * annealer.random_below(1024) as f64 / 1024.0;
            let next = annealer.energy(scale);
            if next > energy * (1.0 + tolerance) || !annealer.ledger.fits() {
                annealer.undo();
                continue;
            }
            energy = next;

            // Loads are updated step by step, so a tiny gain may be only their rounding error.
            if annealer.ledger.busiest() < best_load * (1.0 - 1e-9) {
                best_load = annealer.ledger.busiest();
                best.clone_from(&annealer.ledger.devices);
                annealer.work += best.len() as u64 / 16;
            }
        }
    }
    best
}

impl Annealer<'_> {
    /// A number in `0..bound`: the high half of the product of `bound` and a 64-bit draw.
    fn random_below(&mut self, bound: usize) -> usize {
        let product = u128::from(self.random.next_u64()) * bound as u128;
        (product >> 64) as usize
    }

    fn device_at(&self, position: usize) -> usize {
        self.ledger.devices[self.order[position]]
    }

    /// The sum of the 16th powers of the loads, as multiples of `scale`.
    fn energy(&self, scale: f64) -> f64 {
        // Unlike `powi`, multiplication rounds alike on every platform.
        let square = |x: f64| x * x;
        let sixteenth_power = |load: &f64| square(square(square(square(load / scale))));
        self.ledger.loads.iter().map(sixteenth_power).sum()
    }

    /// Makes one random change, which [`Self::undo`] can take back.
    fn step(&mut self) {
        let device_count = self.ledger.loads.len();
        self.moved.clear();
        self.work += device_count as u64;
        let (position, direction) = self.pick();
        match self.random_below(3) {
            // Move groups to the stretch that they border on.
            0 => {
                if let Some(&neighbour) = self.order.get(direction.behind(position)) {
                    self.shift(position, direction, self.ledger.devices[neighbour]);
                }
            }
            // Move groups to any device.
            1 => {
                let to = self.random_below(device_count);
                self.shift(position, direction, to);
            }
            // Swap groups with another stretch.
            _ => {
                let (other, other_direction) = self.pick();
                let from = self.device_at(position);
                let to = self.device_at(other);
                self.shift(position, direction, to);
                self.shift(other, other_direction, from);
            }
        }
    }

    /// A random position, and a direction to go from it. Three times in four, the position is at
    /// the edge of a stretch, and the direction leads into that stretch.
    fn pick(&mut self) -> (usize, Direction) {
        let mut position = self.random_below(self.order.len());
        let direction = match self.random_below(2) {
            0 => Direction::Forward,
            _ => Direction::Backward,
        };
        if self.random_below(4) > 0 {
            let device = self.device_at(position);
            while let Some(&group) = self.order.get(direction.behind(position))
                && self.ledger.devices[group] == device
            {
                position = direction.behind(position);
                // Walking is cheap, so only every eighth position counts as work.
                self.work += u64::from(position.is_multiple_of(8));
            }
        }
        (position, direction)
    }

    /// Moves a random length of the stretch at `position` to another device.
    fn shift(&mut self, mut position: usize, direction: Direction, to: usize) {
        let problem = self.ledger.problem;
        let from = self.device_at(position);
        // Drawing the exponent first makes short moves common and long ones possible.
        let exponents = self.order.len().div_ceil(4).ilog2() as usize + 2;
        let longest = 1 << self.random_below(exponents);
        let length = 1 + self.random_below(longest);
        if from == to {
            return;
        }
        for _ in 0..length {
            let Some(&group) = self.order.get(position) else {
                break;
            };
            if self.ledger.devices[group] != from || !problem.kind(to).can_run(group) {
                break;
            }
            self.ledger.assign(group, to);
            self.moved.push((group, from));
            self.work += 1 + problem.nets_of[group].len() as u64;
            position = direction.ahead(position);
        }
    }

    fn undo(&mut self) {
        for &(group, device) in self.moved.iter().rev() {
            self.ledger.assign(group, device);
        }
    }
}
