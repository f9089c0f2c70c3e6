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
                let others = neighbours[buffer]
                    .iter()
                    .map(|&other| (self.offsets[other as usize], sizes[other as usize]));
                let placed = others.filter(|&(offset, size)| offset != UNPLACED && size > 0);
                self.taken
                    .extend(placed.map(|(offset, size)| (offset, offset + size)));
                self.taken.sort_unstable_by_key(|&(start, _)| start);
            }
            let lowest = self.lowest_gap(size);
            let offset = match fit {
                Fit::NearestEnd(top) => self
                    .highest_gap(size, top)
                    .filter(|&high| top - size - high < lowest),
                Fit::Lowest => None,
            };
            self.offsets[buffer] = offset.unwrap_or(lowest);
            arena = arena.max(self.offsets[buffer] + size);
        }
        arena
    }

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

    fn highest_gap(&self, size: usize, top: usize) -> Option<usize> {
        let (mut floor, mut highest) = (0, None);
        for &(start, end) in self.taken.iter().chain(&[(top, top)]) {
            if start.min(top) >= floor + size {
                highest = Some(start.min(top) - size);
            }
            floor = floor.max(end);
        }
        highest
    }
}
