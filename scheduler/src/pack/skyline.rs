//! An exact search for a packing within a given capacity, which builds it from the bottom up.
//!
//! Any packing can be let down until each buffer rests on the ground or on another, so only such
//! packings are tried. A decision takes a buffer at the lowest level still open, and either puts it
//! there or rules that out. A branch is given up when, at some time, the buffers still to place
//! cannot be stacked from their lowest offsets within the capacity. Those times gain weight, and
//! later attempts decide around them first.

use std::ops::Range;

use super::scramble;

/// The share of what earlier attempts learned that the next one keeps.
const WEIGHT_DECAY: f32 = 0.9;

#[derive(Clone, Copy, Debug, Default)]
struct State {
    /// The highest top of a placed buffer that lives with this one.
    support: usize,
    /// Offsets below this are ruled out.
    least: usize,
    placed: bool,
}

impl State {
    fn low(self) -> usize {
        self.support.max(self.least)
    }

    /// Whether it may go directly onto what is placed already.
    fn rests(self) -> bool {
        self.support >= self.least
    }
}

struct Decision {
    buffer: usize,
    /// The group of buffers that it can affect.
    group: Range<usize>,
    trail_length: usize,
}

pub(super) enum Outcome {
    Packed,
    Impossible,
    OutOfWork,
}

pub(super) struct Skyline {
    /// In order of birth. No size is zero.
    spans: Vec<Range<usize>>,
    sizes: Vec<usize>,
    neighbours: Vec<Vec<usize>>,
    states: Vec<State>,
    trail: Vec<(usize, State)>,
    /// The unplaced buffers of the group at hand, each with its lowest offset, ascending.
    open: Vec<(usize, usize)>,
    /// By time: how many buffers could be placed next.
    choices: Vec<u32>,
    /// By time: the least height at which the stack can end.
    heights: Vec<usize>,
    weights: Vec<f32>,
    /// By buffer: how readily this attempt picks it.
    preference: Vec<f32>,
    /// How much it counts that a buffer's sides meet walls.
    by_snugness: f32,
    heeds_weights: bool,
    /// Roughly, the inner-loop iterations since the attempt began.
    work: u64,
}

impl Skyline {
    pub fn new(spans: Vec<Range<usize>>, sizes: Vec<usize>) -> Self {
        let times = spans.iter().map(|span| span.end).max().unwrap_or(0);
        let mut neighbours = vec![Vec::new(); spans.len()];
        for (buffer, span) in spans.iter().enumerate() {
            for other in
                (buffer + 1..spans.len()).take_while(|&other| spans[other].start < span.end)
            {
                neighbours[buffer].push(other);
                neighbours[other].push(buffer);
            }
        }
        Self {
            neighbours,
            states: vec![State::default(); spans.len()],
            trail: Vec::new(),
            open: Vec::new(),
            choices: vec![0; times],
            heights: vec![0; times],
            weights: vec![1.0; times],
            preference: vec![0.0; spans.len()],
            work: 0,
            spans,
            sizes,
            by_snugness: 0.0,
            heeds_weights: false,
        }
    }

    pub fn offset(&self, buffer: usize) -> usize {
        self.states[buffer].support
    }

    pub fn neighbours(&self, buffer: usize) -> &[usize] {
        &self.neighbours[buffer]
    }

    pub fn size(&self, buffer: usize) -> usize {
        self.sizes[buffer]
    }

    pub fn work(&self) -> u64 {
        self.work
    }

    /// Lets the `foundation` down in order, and searches for the rest until `failures` branches
    /// have failed or `work` is spent. `seed` varies the choices.
    pub fn attempt(
        &mut self,
        capacity: usize,
        seed: u64,
        foundation: &[usize],
        mut failures: u64,
        work: u64,
    ) -> Outcome {
        self.work = 32 * self.spans.len() as u64;
        self.states.fill(State::default());
        self.trail.clear();
        self.shuffle(seed);
        for &buffer in foundation {
            self.work += self.neighbours[buffer].len() as u64;
            self.place(buffer);
        }
        let mut decisions: Vec<Decision> = Vec::new();
        let mut scope = 0..self.spans.len();
        loop {
            let Some(group) = self
                .group(scope)
                .or_else(|| self.group(0..self.spans.len()))
            else {
                return Outcome::Packed;
            };
            if self.work > work {
                return Outcome::OutOfWork;
            }
            if self.is_feasible(&group, capacity) {
                let buffer = self.choose(capacity);
                decisions.push(Decision {
                    buffer,
                    group: group.clone(),
                    trail_length: self.trail.len(),
                });
                self.place(buffer);
                scope = group;
                continue;
            }
            // Decisions in other groups have no part in this failure.
            let to_blame = |decision: &Decision| decision.group.contains(&group.start);
            let Some(decision) = std::iter::from_fn(|| decisions.pop()).find(to_blame) else {
                return Outcome::Impossible;
            };
            if failures == 0 {
                return Outcome::OutOfWork;
            }
            failures -= 1;
            for (buffer, state) in self.trail.drain(decision.trail_length..).rev() {
                self.states[buffer] = state;
            }
            self.rule_out(decision.buffer);
            scope = decision.group;
        }
    }

    fn shuffle(&mut self, seed: u64) {
        let unit =
            |salt: usize| (scramble(scramble(seed) ^ salt as u64) >> 40) as f32 / (1 << 24) as f32;
        let (by_size, noise) = (1.5 * unit(usize::MAX), 3.0 * unit(usize::MAX - 1));
        for (buffer, preference) in self.preference.iter_mut().enumerate() {
            *preference = log2(self.spans[buffer].len())
                + by_size * log2(self.sizes[buffer])
                + 1.5 * noise * unit(buffer);
        }
        self.weights
            .iter_mut()
            .for_each(|weight| *weight = 1.0 + (*weight - 1.0) * WEIGHT_DECAY);
        self.by_snugness = if unit(usize::MAX - 4) < 0.7 {
            3.0 * unit(usize::MAX - 3)
        } else {
            0.0
        };
        self.heeds_weights = unit(usize::MAX - 2) < 0.5;
    }

    /// Of the runs of unplaced buffers in `scope` that are linked by living together, the one that
    /// failed most.
    fn group(&self, scope: Range<usize>) -> Option<Range<usize>> {
        let mut unplaced = scope
            .filter(|&buffer| !self.states[buffer].placed)
            .peekable();
        let groups = std::iter::from_fn(|| {
            let first = unplaced.next()?;
            let (mut last, mut end) = (first, self.spans[first].end);
            while let Some(buffer) = unplaced.next_if(|&buffer| self.spans[buffer].start < end) {
                (last, end) = (buffer, end.max(self.spans[buffer].end));
            }
            Some((
                first..last + 1,
                self.weights[self.spans[first].start..end]
                    .iter()
                    .copied()
                    .fold(0.0, f32::max),
            ))
        });
        groups
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(group, _)| group)
    }

    fn set(&mut self, buffer: usize, state: State) {
        self.trail
            .push((buffer, std::mem::replace(&mut self.states[buffer], state)));
    }

    fn place(&mut self, buffer: usize) {
        let top = self.states[buffer].support + self.sizes[buffer];
        self.set(
            buffer,
            State {
                placed: true,
                ..self.states[buffer]
            },
        );
        for index in 0..self.neighbours[buffer].len() {
            let other = self.neighbours[buffer][index];
            let state = self.states[other];
            if !state.placed && state.support < top {
                self.set(
                    other,
                    State {
                        support: top,
                        ..state
                    },
                );
            }
        }
    }

    fn rule_out(&mut self, buffer: usize) {
        let state = self.states[buffer];
        self.set(
            buffer,
            State {
                least: state.support + 1,
                ..state
            },
        );
    }

    /// Lifts each buffer that does not rest to the lowest top that could come to bear it.
    fn lift(&mut self, group: &Range<usize>) -> bool {
        let top =
            |states: &[State], sizes: &[usize], buffer: usize| states[buffer].low() + sizes[buffer];
        let resting = group
            .clone()
            .filter(|&buffer| !self.states[buffer].placed && self.states[buffer].rests());
        let Some(lowest_top) = resting
            .map(|buffer| top(&self.states, &self.sizes, buffer))
            .min()
        else {
            return false;
        };
        for buffer in group.clone() {
            let state = self.states[buffer];
            if state.placed || state.rests() {
                continue;
            }
            self.work += 2 * self.neighbours[buffer].len() as u64;
            let (mut bearer, mut headroom) = (usize::MAX, usize::MAX);
            for &other in self.neighbours[buffer]
                .iter()
                .filter(|&&other| !self.states[other].placed)
            {
                bearer = bearer.min(top(&self.states, &self.sizes, other));
                headroom = headroom.min(self.states[other].low());
            }
            // If nothing else can use the place that was ruled out, it could drop there: that
            // branch covered it.
            if headroom >= state.support + self.sizes[buffer] {
                return false;
            }
            if bearer.max(lowest_top) > state.least {
                self.set(
                    buffer,
                    State {
                        least: bearer.max(lowest_top),
                        ..state
                    },
                );
            }
        }
        true
    }

    fn is_feasible(&mut self, group: &Range<usize>, capacity: usize) -> bool {
        if !self.lift(group) {
            return false;
        }
        self.open.clear();
        let unplaced = group.clone().filter(|&buffer| !self.states[buffer].placed);
        self.open
            .extend(unplaced.map(|buffer| (self.states[buffer].low(), buffer)));
        self.open.sort_unstable();
        let end = self
            .open
            .iter()
            .map(|&(_, buffer)| self.spans[buffer].end)
            .max()
            .unwrap_or(0);
        let times = self.spans[group.start].start..end;
        self.heights[times.clone()].fill(0);
        self.choices[times.clone()].fill(0);
        self.work += (self.spans.len() / 4 + group.len() + 4 * times.len()) as u64;
        for &(low, buffer) in &self.open {
            let (span, size) = (&self.spans[buffer], self.sizes[buffer]);
            self.work += 16 + span.len() as u64;
            self.heights[span.clone()]
                .iter_mut()
                .for_each(|height| *height = low.max(*height) + size);
        }
        let overfull = times
            .clone()
            .filter(|&time| self.heights[time] > capacity)
            .count();
        for time in times.filter(|&time| self.heights[time] > capacity) {
            self.weights[time] += 1.0 / overfull as f32;
        }
        overfull == 0
    }

    /// At the lowest level, finds the time with the fewest ways to go on for its weight, and picks
    /// a buffer there.
    fn choose(&mut self, capacity: usize) -> usize {
        let (spans, choices) = (&self.spans, &mut self.choices);
        let lowest = self.open.first().map_or(0, |&(low, _)| low);
        let level = self.open.iter().take_while(|&&(low, _)| low == lowest);
        let candidates = level
            .map(|&(_, buffer)| buffer)
            .filter(|&buffer| self.states[buffer].rests());
        for buffer in candidates.clone() {
            choices[spans[buffer].clone()]
                .iter_mut()
                .for_each(|count| *count += 1);
        }
        let urgency = |time: usize| {
            let slack = (capacity - self.heights[time]) as f32 / capacity as f32;
            let ways = choices[time] as f32 + if slack > 0.0 { 1.0 + 10.0 * slack } else { 0.0 };
            (if self.heeds_weights {
                self.weights[time]
            } else {
                1.0
            }) / ways
        };
        let start = candidates
            .clone()
            .map(|buffer| spans[buffer].start)
            .min()
            .unwrap_or(0);
        let end = candidates
            .clone()
            .map(|buffer| spans[buffer].end)
            .max()
            .unwrap_or(0);
        let times = (start..end).filter(|&time| choices[time] > 0);
        let time = times
            .map(|time| (urgency(time), time))
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(0, |best| best.1);
        // A side is snug if it meets a wall, and more so if the buffer's top is level with the
        // wall's.
        let snugness = |top: usize, beside: usize| {
            let level = &self.open[self.open.partition_point(|&(low, _)| low < top)..];
            let mut level = level.iter().take_while(|&&(low, _)| low == top);
            match choices.get(beside) {
                Some(1..) if (start..end).contains(&beside) => 0.0,
                _ if top == capacity || level.any(|&(_, other)| spans[other].contains(&beside)) => {
                    2.0
                }
                _ => 1.0,
            }
        };
        let promise = |buffer: usize| {
            let (span, top) = (&spans[buffer], lowest + self.sizes[buffer]);
            let snug = snugness(top, span.start.wrapping_sub(1)) + snugness(top, span.end);
            (self.preference[buffer] + self.by_snugness * snug, buffer)
        };
        let there = candidates.filter(|&buffer| spans[buffer].contains(&time));
        there
            .map(promise)
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(0, |best| best.1)
    }
}

/// Exact at powers of two and linear between them. Unlike the library's logarithm, it is the same
/// on every platform.
fn log2(number: usize) -> f32 {
    let whole = number.ilog2();
    whole as f32 + number as f32 / (1usize << whole) as f32 - 1.0
}
