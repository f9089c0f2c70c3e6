//! An exact search for a packing within a given capacity, which builds it from the bottom up.
//!
//! Picture time from left to right, and offsets upwards. In any packing, each buffer can be lowered
//! until it rests on offset 0 or on another buffer, so only such packings are tried.
//!
//! - A decision takes a buffer at the lowest level still open, and places it there. On
//!   backtracking, that offset is ruled out for it.
//! - A branch fails when, at some time, the buffers still to place cannot be stacked from their
//!   lowest offsets within the capacity.
//! - The times that cause backtracks gain weight, and later attempts decide around them first.

mod branching;

use std::ops::Range;

#[derive(Clone, Copy, Debug, Default)]
struct BufferState {
    /// The highest top of a placed buffer that lives with this one.
    support: usize,
    /// Offsets below this are ruled out.
    least: usize,
    placed: bool,
}

impl BufferState {
    /// The lowest offset that it can still get.
    fn lowest_offset(self) -> usize {
        self.support.max(self.least)
    }

    /// Whether it may go directly onto what is placed already.
    fn rests(self) -> bool {
        self.support >= self.least
    }
}

/// A placement that backtracking can take back.
struct Decision {
    buffer: usize,
    /// The group of buffers that it can affect.
    group: Range<usize>,
    /// The length of the trail just before it.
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
    states: Vec<BufferState>,
    /// The undo log: each buffer that changed, with its state before.
    trail: Vec<(usize, BufferState)>,
    /// The unplaced buffers of the current group, as `(lowest offset, buffer)`, ascending.
    open: Vec<(usize, usize)>,
    /// By time: how many buffers could be placed next.
    choices: Vec<u32>,
    /// By time: the least height at which the stack can end.
    heights: Vec<usize>,
    /// By time: 1, plus its share in recent failures.
    weights: Vec<f32>,
    /// By buffer: how readily this attempt picks it.
    preference: Vec<f32>,
    /// How much this attempt prefers a buffer whose sides touch other buffers.
    snugness_weight: f32,
    /// Whether this attempt looks at `weights` to choose a time.
    uses_weights: bool,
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
            states: vec![BufferState::default(); spans.len()],
            trail: Vec::new(),
            open: Vec::new(),
            choices: vec![0; times],
            heights: vec![0; times],
            weights: vec![1.0; times],
            preference: vec![0.0; spans.len()],
            work: 0,
            spans,
            sizes,
            snugness_weight: 0.0,
            uses_weights: false,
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

    /// Places the `kept` buffers in order, each as low as it goes. Then searches for the offsets of
    /// the rest, until `backtracks` or `work` is spent. `seed` varies the choices.
    pub fn attempt(
        &mut self,
        capacity: usize,
        seed: u64,
        kept: &[usize],
        mut backtracks: u64,
        work: u64,
    ) -> Outcome {
        self.work = 32 * self.spans.len() as u64;
        self.states.fill(BufferState::default());
        self.trail.clear();
        self.randomize(seed);
        for &buffer in kept {
            self.work += self.neighbours[buffer].len() as u64;
            self.place(buffer);
        }
        let mut decisions: Vec<Decision> = Vec::new();
        let mut scope = 0..self.spans.len();
        loop {
            // Finish the current group before turning to any other.
            let group = self
                .hardest_group(scope)
                .or_else(|| self.hardest_group(0..self.spans.len()));
            let Some(group) = group else {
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

            // Backjump to the last decision in this group. Those in other groups have no part in
            // the failure.
            let decision = loop {
                match decisions.pop() {
                    Some(decision) if decision.group.contains(&group.start) => break decision,
                    Some(_) => {}
                    None => return Outcome::Impossible,
                }
            };
            if backtracks == 0 {
                return Outcome::OutOfWork;
            }
            backtracks -= 1;
            for (buffer, state) in self.trail.drain(decision.trail_length..).rev() {
                self.states[buffer] = state;
            }
            self.rule_out(decision.buffer);
            scope = decision.group;
        }
    }

    /// Changes a buffer's state, so that backtracking can restore it.
    fn set(&mut self, buffer: usize, state: BufferState) {
        self.trail.push((buffer, self.states[buffer]));
        self.states[buffer] = state;
    }

    /// Places `buffer` on its support, which raises the support of those that live with it.
    fn place(&mut self, buffer: usize) {
        let mut state = self.states[buffer];
        state.placed = true;
        self.set(buffer, state);
        let top = state.support + self.sizes[buffer];
        for index in 0..self.neighbours[buffer].len() {
            let other = self.neighbours[buffer][index];
            let mut state = self.states[other];
            if !state.placed && state.support < top {
                state.support = top;
                self.set(other, state);
            }
        }
    }

    /// Forbids `buffer` to lie on its present support.
    fn rule_out(&mut self, buffer: usize) {
        let mut state = self.states[buffer];
        state.least = state.support + 1;
        self.set(buffer, state);
    }

    /// The lowest offset at which an unplaced buffer can end.
    fn lowest_top(&self, buffer: usize) -> usize {
        self.states[buffer].lowest_offset() + self.sizes[buffer]
    }

    /// A buffer that may not lie on its support must come to lie on one that is still unplaced.
    /// This raises its least offset to the lowest top that such a buffer can have. Returns false if
    /// the branch is not worth following.
    fn lift(&mut self, group: &Range<usize>) -> bool {
        // Some resting buffer must be placed next, so no new top can be lower than theirs.
        let resting = group
            .clone()
            .filter(|&buffer| !self.states[buffer].placed && self.states[buffer].rests());
        let Some(next_top) = resting.map(|buffer| self.lowest_top(buffer)).min() else {
            return false;
        };
        for buffer in group.clone() {
            let mut state = self.states[buffer];
            if state.placed || state.rests() {
                continue;
            }
            self.work += 2 * self.neighbours[buffer].len() as u64;
            let mut neighbour_top = usize::MAX;
            let mut neighbour_offset = usize::MAX;
            for &other in &self.neighbours[buffer] {
                if !self.states[other].placed {
                    neighbour_top = neighbour_top.min(self.lowest_top(other));
                    neighbour_offset = neighbour_offset.min(self.states[other].lowest_offset());
                }
            }
            // If no neighbour can use the space that was ruled out, the buffer could always be
            // lowered into it. The branch that placed it there has covered such packings.
            if neighbour_offset >= state.support + self.sizes[buffer] {
                return false;
            }
            let least = neighbour_top.max(next_top);
            if least > state.least {
                state.least = least;
                self.set(buffer, state);
            }
        }
        true
    }

    /// Whether the unplaced buffers of `group` may still fit. Prepares `open`, `heights` and
    /// `choices` for [`Self::choose`].
    fn is_feasible(&mut self, group: &Range<usize>, capacity: usize) -> bool {
        if !self.lift(group) {
            return false;
        }
        self.open.clear();
        let unplaced = group.clone().filter(|&buffer| !self.states[buffer].placed);
        self.open
            .extend(unplaced.map(|buffer| (self.states[buffer].lowest_offset(), buffer)));
        self.open.sort_unstable();

        // At each time, stack the buffers in the order of their lowest offsets.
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
        for &(lowest_offset, buffer) in &self.open {
            let span = self.spans[buffer].clone();
            let size = self.sizes[buffer];
            self.work += 16 + span.len() as u64;
            for height in &mut self.heights[span] {
                *height = lowest_offset.max(*height) + size;
            }
        }

        // The times whose stack is too tall share one unit of weight.
        let overfull = times
            .clone()
            .filter(|&time| self.heights[time] > capacity)
            .count();
        for time in times.filter(|&time| self.heights[time] > capacity) {
            self.weights[time] += 1.0 / overfull as f32;
        }
        overfull == 0
    }
}
