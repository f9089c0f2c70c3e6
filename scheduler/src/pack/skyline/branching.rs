//! The heuristics that choose what the search decides next. They affect only how soon it finds a
//! packing.

use std::ops::Range;

use super::Skyline;
use crate::pack::scramble;

/// The share of what earlier attempts learned that the next one keeps.
const WEIGHT_DECAY: f32 = 0.9;

impl Skyline {
    /// Draws the heuristics' settings for one attempt, so that each attempt tries other branches.
    pub(super) fn randomize(&mut self, seed: u64) {
        // A number in [0, 1) for each key. Buffers use their index, and settings the largest keys.
        let hashed_seed = scramble(seed);
        let uniform = |key: usize| {
            let top_24_bits = scramble(hashed_seed ^ key as u64) >> 40;
            top_24_bits as f32 / (1 << 24) as f32
        };

        // Long-lived and large buffers are the hard ones to place, so they go first.
        let size_weight = 1.5 * uniform(usize::MAX);
        let noise = 3.0 * uniform(usize::MAX - 1);
        for (buffer, preference) in self.preference.iter_mut().enumerate() {
            *preference = log2(self.spans[buffer].len())
                + size_weight * log2(self.sizes[buffer])
                + 1.5 * noise * uniform(buffer);
        }
        for weight in &mut self.weights {
            *weight = 1.0 + (*weight - 1.0) * WEIGHT_DECAY;
        }
        self.snugness_weight = if uniform(usize::MAX - 4) < 0.7 {
            3.0 * uniform(usize::MAX - 3)
        } else {
            0.0
        };
        self.uses_weights = uniform(usize::MAX - 2) < 0.5;
    }

    /// The group in `scope` with the time that failed most, or `None` if all there is placed. A
    /// *group* is a run of unplaced buffers that are linked by living together, so no decision in
    /// one affects another.
    pub(super) fn hardest_group(&self, scope: Range<usize>) -> Option<Range<usize>> {
        let mut unplaced = scope
            .filter(|&buffer| !self.states[buffer].placed)
            .peekable();
        let mut hardest = None;
        let mut greatest_weight = 0.0;
        while let Some(first) = unplaced.next() {
            let mut last = first;
            let mut end = self.spans[first].end;
            while let Some(buffer) = unplaced.next_if(|&buffer| self.spans[buffer].start < end) {
                last = buffer;
                end = end.max(self.spans[buffer].end);
            }
            let weights = &self.weights[self.spans[first].start..end];
            let weight = weights.iter().copied().fold(0.0, f32::max);
            if weight >= greatest_weight {
                greatest_weight = weight;
                hardest = Some(first..last + 1);
            }
        }
        hardest
    }

    /// The buffer to place next: the most promising one at the lowest level and the most urgent
    /// time.
    pub(super) fn choose(&mut self, capacity: usize) -> usize {
        // The candidates can be placed at the lowest level right now.
        let level = self.open.first().map_or(0, |&(offset, _)| offset);
        let candidates = self
            .open
            .iter()
            .take_while(|&&(offset, _)| offset == level)
            .map(|&(_, buffer)| buffer)
            .filter(|&buffer| self.states[buffer].rests());
        for buffer in candidates.clone() {
            for count in &mut self.choices[self.spans[buffer].clone()] {
                *count += 1;
            }
        }

        let spans = candidates.clone().map(|buffer| &self.spans[buffer]);
        let start = spans.clone().map(|span| span.start).min().unwrap_or(0);
        let end = spans.map(|span| span.end).max().unwrap_or(0);
        let times = (start..end).filter(|&time| self.choices[time] > 0);
        let time = highest_scoring(times, |time| self.urgency(time, capacity));

        let promise = |buffer: usize| {
            let span = &self.spans[buffer];
            let top = level + self.sizes[buffer];
            let left = self.snugness(span.start.wrapping_sub(1), top, start..end, capacity);
            let right = self.snugness(span.end, top, start..end, capacity);
            self.preference[buffer] + self.snugness_weight * (left + right)
        };
        let alive_then = candidates.filter(|&buffer| self.spans[buffer].contains(&time));
        highest_scoring(alive_then, promise)
    }

    /// A time is urgent if it has often failed, and there are few ways to go on there.
    fn urgency(&self, time: usize, capacity: usize) -> f32 {
        let mut ways = self.choices[time] as f32;
        // Where there is room to spare, leaving a gap is a way to go on too.
        let slack = (capacity - self.heights[time]) as f32 / capacity as f32;
        if slack > 0.0 {
            ways += 1.0 + 10.0 * slack;
        }
        let weight = if self.uses_weights {
            self.weights[time]
        } else {
            1.0
        };
        weight / ways
    }

    /// How well one side of a buffer that ends at offset `top` fits what is at the time `beside`
    /// it: 0 if the level is still open there, 1 if the side meets a wall, and 2 if its top is also
    /// flush with that wall or with the capacity. `open_times` covers all candidates.
    fn snugness(
        &self,
        beside: usize,
        top: usize,
        open_times: Range<usize>,
        capacity: usize,
    ) -> f32 {
        if open_times.contains(&beside) && self.choices[beside] > 0 {
            return 0.0;
        }
        let first_at_top = self.open.partition_point(|&(offset, _)| offset < top);
        let mut at_top = self.open[first_at_top..]
            .iter()
            .take_while(|&&(offset, _)| offset == top);
        let is_flush =
            top == capacity || at_top.any(|&(_, other)| self.spans[other].contains(&beside));
        if is_flush { 2.0 } else { 1.0 }
    }
}

/// The last of the items with the highest score, or 0 if there is none.
fn highest_scoring(items: impl Iterator<Item = usize>, score: impl Fn(usize) -> f32) -> usize {
    let scored = items.map(|item| (score(item), item));
    let best = scored.max_by(|(a, _), (b, _)| a.total_cmp(b));
    best.map_or(0, |(_, item)| item)
}

/// Exact at powers of two and linear between them. Unlike the library's logarithm, it is the same
/// on every platform.
fn log2(number: usize) -> f32 {
    let whole = number.ilog2();
    whole as f32 + number as f32 / (1usize << whole) as f32 - 1.0
}
