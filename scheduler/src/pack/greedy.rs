//! One pass of placement: each buffer in turn takes a gap among those already placed that live with
//! it.

use crate::lists::Lists;

const UNPLACED: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
pub(super) enum Fit {
    /// The lowest gap. This keeps the addresses in use at any time few, and so warm in the cache.
    Lowest,
    /// Nearest to either end of an arena of this size, which leaves the middle free in one piece.
    NearestEnd(usize),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Greedy {
    pub offsets: Vec<usize>,
    /// The byte ranges in the way of the buffer being placed.
    taken: Vec<(usize, usize)>,
}

impl Greedy {
    pub fn reset(&mut self, count: usize) {
        self.offsets.resize(count, UNPLACED);
        self.taken.clear();
        self.taken.reserve(count);
    }

    /// Returns the size of the arena.
    pub fn place(
        &mut self,
        neighbours: &Lists<u32>,
        sizes: &[usize],
        order: &[usize],
        fit: Fit,
    ) -> usize {
        self.offsets.fill(UNPLACED);
        let mut arena = 0;
        for &buffer in order {
            let size = sizes[buffer];
            self.taken.clear();
            if size > 0 {
                for &other in &neighbours[buffer] {
                    let other_offset = self.offsets[other as usize];
                    let other_size = sizes[other as usize];
                    if other_offset != UNPLACED && other_size > 0 {
                        self.taken.push((other_offset, other_offset + other_size));
                    }
                }
                self.taken.sort_unstable_by_key(|&(start, _)| start);
            }
            let mut offset = self.lowest_gap(size);
            if let Fit::NearestEnd(top) = fit
                && let Some(highest) = self.highest_gap(size, top)
            {
                let room_above = top - size - highest;
                if room_above < offset {
                    offset = highest;
                }
            }
            self.offsets[buffer] = offset;
            arena = arena.max(offset + size);
        }
        arena
    }

    /// The lowest offset at which `size` bytes avoid all that is taken.
    fn lowest_gap(&self, size: usize) -> usize {
        let mut offset = 0;
        for &(start, end) in &self.taken {
            if start >= offset + size {
                break;
            }
            offset = offset.max(end);
        }
        offset
    }

    /// The highest offset at which `size` bytes avoid all that is taken, and end by `top`.
    fn highest_gap(&self, size: usize, top: usize) -> Option<usize> {
        let mut floor = 0;
        let mut highest = None;
        // An empty range at the top closes the last gap.
        for &(start, end) in self.taken.iter().chain(&[(top, top)]) {
            let ceiling = start.min(top);
            if ceiling >= floor + size {
                highest = Some(ceiling - size);
            }
            floor = floor.max(end);
        }
        highest
    }
}
