//! Placement in linear time, for when thousands of buffers are alive at once: it replays their
//! births and deaths against a heap with size classes and coalescing.

use super::lifetimes::Event;

/// How many free blocks of a buffer's own class to try before taking one of a larger class, which
/// always fits.
const TRIES: usize = 8;
const CLASSES: usize = usize::BITS as usize;

#[derive(Clone, Copy, Debug, Default)]
struct Block {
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
    blocks: Vec<Block>,
    /// By class: the free block of 2^class bytes or more that was freed last.
    newest: Vec<Option<usize>>,
    /// By buffer.
    block_of: Vec<usize>,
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

    fn allocate(&mut self, size: usize) -> usize {
        let class = size.ilog2() as usize;
        let alike = std::iter::successors(self.newest[class], |&block| self.blocks[block].older)
            .take(TRIES);
        let found = alike
            .filter(|&block| self.blocks[block].size >= size)
            .min_by_key(|&block| self.blocks[block].size);
        let found = found.or_else(|| self.newest[class + 1..].iter().find_map(|&block| block));
        // A free block at the top can grow to any size.
        let Some(block) = found.or(self.top.filter(|&top| self.blocks[top].free)) else {
            return self.insert(Block {
                offset: self.end(),
                size,
                below: self.top,
                ..Block::default()
            });
        };
        self.unlist(block);
        let Block {
            offset,
            size: available,
            above,
            ..
        } = self.blocks[block];
        self.blocks[block].size = size;
        if available > size {
            let rest = Block {
                offset: offset + size,
                size: available - size,
                below: Some(block),
                ..Block::default()
            };
            let rest = self.insert(Block { above, ..rest });
            self.list(rest);
        }
        block
    }

    fn release(&mut self, mut block: usize) {
        if let Some(above) = self.blocks[block]
            .above
            .filter(|&above| self.blocks[above].free)
        {
            self.unlist(above);
            self.absorb(block, above);
        }
        if let Some(below) = self.blocks[block]
            .below
            .filter(|&below| self.blocks[below].free)
        {
            self.unlist(below);
            self.absorb(below, block);
            block = below;
        }
        self.list(block);
    }

    fn insert(&mut self, block: Block) -> usize {
        let index = self.blocks.len();
        self.blocks.push(block);
        if let Some(below) = block.below {
            self.blocks[below].above = Some(index);
        }
        self.link_above(index, block.above);
        index
    }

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

    fn list(&mut self, block: usize) {
        let older = self.newest[self.blocks[block].size.ilog2() as usize].replace(block);
        self.blocks[block] = Block {
            free: true,
            newer: None,
            older,
            ..self.blocks[block]
        };
        if let Some(older) = older {
            self.blocks[older].newer = Some(block);
        }
    }

    fn unlist(&mut self, block: usize) {
        let Block {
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
