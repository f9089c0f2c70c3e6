//! What only some systems can tell or do.

/// The processor that this thread runs on, where that is known. It is a hint for placement, never
/// for correctness.
pub(crate) fn current_cpu() -> Option<u32> {
    #[cfg(all(target_os = "linux", not(loom), not(miri)))]
    // SAFETY: `sched_getcpu` takes no arguments and touches none of our memory.
    return u32::try_from(unsafe { libc::sched_getcpu() }).ok();
    #[cfg(not(all(target_os = "linux", not(loom), not(miri))))]
    None
}

/// Has the allocator return to the system what it has kept of freed memory. glibc keeps any amount,
/// in a heap for each thread, as long as something that is in use lies above it.
#[cfg(feature = "backend")]
pub fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu", not(miri)))]
    // SAFETY: `malloc_trim` takes no pointer, is thread-safe, and leaves live allocations alone.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Has the allocator of the whole process return large blocks to the system as soon as they are
/// freed. Call it before starting threads.
///
/// Left alone, glibc raises both thresholds as it goes, until each thread keeps up to 64 MiB that
/// [`release_freed_memory`] cannot reach.
#[cfg(feature = "backend")]
pub fn release_freed_memory_eagerly() {
    #[cfg(all(target_os = "linux", target_env = "gnu", not(miri)))]
    // SAFETY: `mallopt` takes no pointer, and these settings only concern later allocations.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}
