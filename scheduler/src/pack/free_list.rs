//! Placement in linear time, for when thousands of buffers are alive at once: it replays their
//! births and deaths against a heap with size classes and coalescing. A block's *class* is the
//! base-2 logarithm of its size, rounded down.

use super::lifetimes::Event;

/// How many free blocks of a buffer's own class to try before taking one of a larger class, which
/// always fits.
const TRIES: usize = 8;
const CLASSES: usize = usize::BITS as usize;

/// A range of the arena, either free or holding one buffer.
#[derive(Clone, Copy, Debug, Default)]
struct HeapBlock {
    offset: usize,
    size: usize,
    free: bool,
    /// Neighbours by address.
    below: Option<usize>,
    above: Option<usize>,
    /// Neighbours among the free blocks of its class, most recently freed first.
    newer: Option<usize>,
    older: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct FreeList {
    blocks: Vec<HeapBlock>,
    /// By class: the free block of 2^class bytes or more that was freed last.
    newest: Vec<Option<usize>>,
    /// By buffer.
    block_of: Vec<usize>,
    /// The block at the highest address.
    top: Option<usize>,
}

impl FreeList {
    /// Returns the size of the arena.
    pub fn place(&mut self, events: &[Event], sizes: &[usize], offsets: &mut [usize]) -> usize {
        self.blocks.clear();
        self.blocks.reserve(sizes.len());
        self.newest.clear();
        self.newest.resize(CLASSES, None);
        self.block_of.resize(sizes.len(), 0);
        self.top = None;
        for &event in events {
            match event {
                Event::Birth(buffer) | Event::Death(buffer) if sizes[buffer] == 0 => {
                    offsets[buffer] = 0
                }
                Event::Birth(buffer) => {
                    self.block_of[buffer] = self.allocate(sizes[buffer]);
                    offsets[buffer] = self.blocks[self.block_of[buffer]].offset;
                }
                Event::Death(buffer) => self.release(self.block_of[buffer]),
            }
        }
        self.end()
    }

    fn end(&self) -> usize {
        self.top
            .map_or(0, |top| self.blocks[top].offset + self.blocks[top].size)
    }

    /// Returns a block of exactly `size` bytes.
    fn allocate(&mut self, size: usize) -> usize {
        let Some(block) = self.find_free(size) else {
            // Grow the arena.
            return self.insert(HeapBlock {
                offset: self.end(),
                size,
                below: self.top,
                ..HeapBlock::default()
            });
        };
        self.remove_free(block);

        // Split off what is not needed.
        let found = self.blocks[block];
        self.blocks[block].size = size;
        if found.size > size {
            let rest = self.insert(HeapBlock {
                offset: found.offset + size,
                size: found.size - size,
                below: Some(block),
                above: found.above,
                ..HeapBlock::default()
            });
            self.push_free(rest);
        }
        block
    }

    /// A free block that can hold `size` bytes.
    fn find_free(&self, size: usize) -> Option<usize> {
        let class = size.ilog2() as usize;
        let same_class =
            std::iter::successors(self.newest[class], |&block| self.blocks[block].older);
        let best_fit = same_class
            .take(TRIES)
            .filter(|&block| self.blocks[block].size >= size)
            .min_by_key(|&block| self.blocks[block].size);
        if best_fit.is_some() {
            return best_fit;
        }
        if let Some(&larger) = self.newest[class + 1..].iter().flatten().next() {
            return Some(larger);
        }
        // A free block at the top can grow to any size.
        self.top.filter(|&top| self.blocks[top].free)
    }

    /// Frees a block, and merges it with its free neighbours.
    fn release(&mut self, mut block: usize) {
        if let Some(above) = self.blocks[block].above
            && self.blocks[above].free
        {
            self.remove_free(above);
            self.absorb(block, above);
        }
        if let Some(below) = self.blocks[block].below
            && self.blocks[below].free
        {
            self.remove_free(below);
            self.absorb(below, block);
            block = below;
        }
        self.push_free(block);
    }

    /// Adds a block between the neighbours that it names, and returns its index.
    fn insert(&mut self, block: HeapBlock) -> usize {
        let index = self.blocks.len();
        self.blocks.push(block);
        if let Some(below) = block.below {
            self.blocks[below].above = Some(index);
        }
        self.link_above(index, block.above);
        index
    }

    /// Extends `lower` over `upper`, which lies directly above it.
    fn absorb(&mut self, lower: usize, upper: usize) {
        self.blocks[lower].size += self.blocks[upper].size;
        self.link_above(lower, self.blocks[upper].above);
    }

    fn link_above(&mut self, block: usize, above: Option<usize>) {
        self.blocks[block].above = above;
        match above {
            Some(above) => self.blocks[above].below = Some(block),
            None => self.top = Some(block),
        }
    }

    /// Marks a block as free, and puts it at the front of its class's list.
    fn push_free(&mut self, block: usize) {
        let class = self.blocks[block].size.ilog2() as usize;
        let older = self.newest[class];
        self.newest[class] = Some(block);
        self.blocks[block] = HeapBlock {
            free: true,
            newer: None,
            older,
            ..self.blocks[block]
        };
        if let Some(older) = older {
            self.blocks[older].newer = Some(block);
        }
    }

    /// Marks a block as taken, and removes it from its class's list.
    fn remove_free(&mut self, block: usize) {
        let HeapBlock {
            size, newer, older, ..
        } = self.blocks[block];
        self.blocks[block].free = false;
        match newer {
            Some(newer) => self.blocks[newer].older = older,
            None => self.newest[size.ilog2() as usize] = older,
        }
        if let Some(older) = older {
            self.blocks[older].newer = newer;
        }
    }
}
