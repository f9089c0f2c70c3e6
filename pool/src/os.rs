//! What only some systems can tell.

/// The processor that this thread runs on, where that is known. It is a hint for placement, never
/// for correctness.
pub(crate) fn current_cpu() -> Option<u32> {
    #[cfg(all(target_os = "linux", not(loom), not(miri)))]
    // SAFETY: `sched_getcpu` takes no arguments and touches none of our memory.
    return u32::try_from(unsafe { libc::sched_getcpu() }).ok();
    #[cfg(not(all(target_os = "linux", not(loom), not(miri))))]
    None
}
