//! Tells AddressSanitizer which parts of an arena may be touched. `.ci/sanitize` builds with it.
//!
//! To the sanitizer an arena is one allocation, within which it would notice nothing.

unsafe extern "C" {
    fn __asan_poison_memory_region(start: *const u8, bytes: usize);
    fn __asan_unpoison_memory_region(start: *const u8, bytes: usize);
}

/// Any access to these bytes now ends the process with a report.
///
/// # Safety
/// They must lie in one live allocation.
pub unsafe fn forbid(start: *const u8, bytes: usize) {
    // SAFETY: as the caller promises.
    unsafe { __asan_poison_memory_region(start, bytes) }
}

/// Undoes [`forbid`].
///
/// # Safety
/// As for that.
pub unsafe fn allow(start: *const u8, bytes: usize) {
    // SAFETY: as the caller promises.
    unsafe { __asan_unpoison_memory_region(start, bytes) }
}
