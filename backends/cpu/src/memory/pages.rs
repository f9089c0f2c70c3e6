use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use tindra_backend::{Error, Result};

const CACHE_LINE: usize = 64;
pub const HUGE_PAGE: usize = 2 << 20;

/// Zeroed memory that starts on a cache line. A large piece lies on huge pages where the system has
/// them, which makes first touches and TLB misses rare, and goes straight back to the system when
/// dropped.
pub struct Pages {
    start: NonNull<u8>,
    length: usize,
    origin: Origin,
}

enum Origin {
    Heap(Layout),
    #[cfg(target_os = "linux")]
    Mapping(*mut libc::c_void, usize),
}

// SAFETY: this is a plain allocation with one owner; whoever writes through its pointer answers for
// that.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(length: usize) -> Result<Self> {
        Self::with(length, true)
    }

    /// For what is seldom read, and so gains nothing from huge pages.
    pub fn small(length: usize) -> Result<Self> {
        Self::with(length, false)
    }

    fn with(length: usize, _wants_huge: bool) -> Result<Self> {
        let failure = || {
            Error::Ir(tindra_ir::Error::TooLarge(format!(
                "cannot allocate {length} bytes"
            )))
        };
        #[cfg(target_os = "linux")]
        if length >= HUGE_PAGE / 8 && !cfg!(sanitized) {
            return Self::map(length, _wants_huge).ok_or_else(failure);
        }
        let layout = Layout::from_size_align(length.max(1), CACHE_LINE).map_err(|_| failure())?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(failure)?;
        Ok(Self {
            start,
            length,
            origin: Origin::Heap(layout),
        })
    }

    #[cfg(target_os = "linux")]
    fn map(length: usize, wants_huge: bool) -> Option<Self> {
        // A last huge page is worth having only if most of it is used.
        let huge_length = if wants_huge {
            length.checked_add(HUGE_PAGE / 2)? / HUGE_PAGE * HUGE_PAGE
        } else {
            0
        };
        let reserved = length.max(huge_length).checked_add(HUGE_PAGE)?;
        let (access, kind) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: a fresh anonymous mapping aliases nothing, and the advice covers a part of it and
        // is only a hint.
        unsafe {
            let mapping = libc::mmap(std::ptr::null_mut(), reserved, access, kind, -1, 0);
            if mapping == libc::MAP_FAILED {
                return None;
            }
            let start = mapping
                .cast::<u8>()
                .map_addr(|address| address.next_multiple_of(HUGE_PAGE));
            libc::madvise(start.cast(), huge_length, libc::MADV_HUGEPAGE);
            Some(Self {
                start: NonNull::new(start)?,
                length,
                origin: Origin::Mapping(mapping, reserved),
            })
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// Says whether a part, which starts on a huge page, should lie on such pages. Linux follows
    /// that for what has not been touched, and in time merges the small pages of what has.
    pub fn advise(&self, _part: Range<usize>, _wants_huge: bool) {
        #[cfg(target_os = "linux")]
        if matches!(self.origin, Origin::Mapping(..)) && _part.end <= self.length {
            let advice = if _wants_huge {
                libc::MADV_HUGEPAGE
            } else {
                libc::MADV_NOHUGEPAGE
            };
            // SAFETY: the part lies in the mapping, and the advice changes no byte.
            unsafe { libc::madvise(self.start().add(_part.start).cast(), _part.len(), advice) };
        }
    }
}

/// Has the system provide the pages of a part that is about to be filled in one go, not fault by
/// fault.
pub fn prefault(_part: &mut [u8]) {
    #[cfg(target_os = "linux")]
    // SAFETY: the advice changes no byte, and fails harmlessly on older kernels or off a page's
    // boundary.
    unsafe {
        libc::madvise(
            _part.as_mut_ptr().cast(),
            _part.len(),
            libc::MADV_POPULATE_WRITE,
        );
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        match self.origin {
            // SAFETY: the memory came from `alloc_zeroed` with this layout.
            Origin::Heap(layout) => unsafe { alloc::dealloc(self.start(), layout) },
            #[cfg(target_os = "linux")]
            // SAFETY: this is the whole of a mapping that nothing else owns.
            Origin::Mapping(mapping, reserved) => _ = unsafe { libc::munmap(mapping, reserved) },
        }
    }
}
