use std::sync::Arc;

use tindra_backend::Result;

use super::Pages;
use super::first_touch::FirstTouch;

const ALIGNMENT: usize = 64;
/// Address space is free until it is touched, and few chunks mean few half-used huge pages.
const LARGEST_CHUNK: usize = 256 << 20;

/// Hands out zeroed blocks, one after another, so that weights lie in the order in which they are
/// read.
pub struct Store {
    chunk: Option<FirstTouch>,
    used_of_chunk: usize,
    expected: usize,
    total: usize,
    only_counts: bool,
    insists_on_huge_pages: bool,
}

/// A part of a [`Store`], which it keeps alive. It is written while compiling, and only read
/// afterwards.
#[derive(Clone)]
pub struct StoreBlock {
    /// Null if the store only counts.
    start: *mut u8,
    length: usize,
    _pages: Option<Arc<Pages>>,
}

// SAFETY: this is a plain allocation, and whoever writes through its pointer answers for that.
unsafe impl Send for StoreBlock {}
// SAFETY: as above.
unsafe impl Sync for StoreBlock {}

impl Store {
    /// A store for about `expected` bytes. One that `only_counts` gives blocks without memory.
    pub fn new(expected: usize, only_counts: bool) -> Self {
        Self {
            chunk: None,
            used_of_chunk: 0,
            expected,
            total: 0,
            only_counts,
            insists_on_huge_pages: false,
        }
    }

    pub fn allocate(&mut self, length: usize) -> Result<StoreBlock> {
        // The sanitizer guards the ends of each allocation.
        if cfg!(sanitized) {
            return self.allocate_apart(length);
        }
        let padded = length.next_multiple_of(ALIGNMENT);
        let still_expected = self.expected.saturating_sub(self.total);
        self.total += padded;
        if self.only_counts {
            return Ok(StoreBlock::placeholder(length));
        }
        if self
            .chunk
            .as_ref()
            .is_none_or(|chunk| chunk.pages.len() - self.used_of_chunk < padded)
        {
            let ahead = (still_expected + self.total / 16 + 4096).min(LARGEST_CHUNK);
            self.chunk = Some(FirstTouch::new(Pages::new(padded.max(ahead))?));
            self.used_of_chunk = 0;
        }
        let chunk = self.chunk.as_mut().expect("there is one by now");
        let block = StoreBlock::within(chunk.pages.clone(), self.used_of_chunk, length);
        self.used_of_chunk += padded;
        if cfg!(target_os = "linux") && !self.insists_on_huge_pages {
            chunk.decide_up_to(self.used_of_chunk);
        }
        Ok(block)
    }

    /// Puts all further blocks on huge pages, however long those take to provide. That suits a
    /// model whose speed is that of reading its weights.
    pub fn insist_on_huge_pages(&mut self) {
        self.insists_on_huge_pages = true;
    }

    /// A block on [small pages](Pages::small) of its own.
    pub fn allocate_apart(&mut self, length: usize) -> Result<StoreBlock> {
        self.total += length.next_multiple_of(ALIGNMENT);
        if self.only_counts {
            return Ok(StoreBlock::placeholder(length));
        }
        Ok(StoreBlock::within(
            Arc::new(Pages::small(length)?),
            0,
            length,
        ))
    }

    /// A block that holds these elements.
    pub fn copy<T: bytemuck::NoUninit>(&mut self, elements: &[T]) -> Result<StoreBlock> {
        let bytes: &[u8] = bytemuck::cast_slice(elements);
        let block = self.allocate(bytes.len())?;
        if !self.only_counts {
            // SAFETY: the block is new, and as long as the bytes.
            unsafe {
                block
                    .start::<u8>()
                    .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
            };
        }
        Ok(block)
    }

    /// Takes back the latest block, of which there must be no clone.
    pub fn give_back(&mut self, block: StoreBlock) {
        if !self.only_counts && !cfg!(sanitized) {
            self.used_of_chunk -= block.length.next_multiple_of(ALIGNMENT);
            let chunk = self.chunk.as_ref().expect("the block lies in it");
            assert_eq!(
                block.start,
                chunk.pages.start().wrapping_add(self.used_of_chunk)
            );
            // SAFETY: the block is valid for its length, and nobody else holds it.
            unsafe { block.start::<u8>().write_bytes(0, block.length) };
        }
        self.total -= block.length.next_multiple_of(ALIGNMENT);
    }

    pub fn only_counts(&self) -> bool {
        self.only_counts
    }

    /// The bytes handed out so far.
    pub fn total(&self) -> usize {
        self.total
    }
}

impl StoreBlock {
    fn within(pages: Arc<Pages>, offset: usize, length: usize) -> Self {
        Self {
            start: pages.start().wrapping_add(offset),
            length,
            _pages: Some(pages),
        }
    }

    /// A block without memory.
    pub fn placeholder(length: usize) -> Self {
        Self::borrowed(std::ptr::null_mut(), length)
    }

    /// Memory outside any store. Whoever reads through the block answers for its being there.
    pub fn borrowed(start: *mut u8, length: usize) -> Self {
        Self {
            start,
            length,
            _pages: None,
        }
    }

    /// Null if it has no memory.
    pub fn start<T>(&self) -> *mut T {
        self.start.cast()
    }

    pub fn len(&self) -> usize {
        self.length
    }
}
