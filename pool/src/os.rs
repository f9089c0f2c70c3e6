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

/// Moves this thread to a processor, if it may run there, and leaves it free to move on.
pub(crate) fn move_to_cpu(cpu: u32) {
    #[cfg(all(target_os = "linux", not(loom), not(miri)))]
    if (cpu as usize) < libc::CPU_SETSIZE as usize {
        let size = size_of::<libc::cpu_set_t>();
        // SAFETY: zeros are an empty set, `cpu` is within a set, and each call gets a set's size.
        unsafe {
            let [mut allowed, mut only]: [libc::cpu_set_t; 2] = std::mem::zeroed();
            libc::CPU_SET(cpu as usize, &mut only);
            if libc::sched_getaffinity(0, size, &mut allowed) == 0
                && libc::CPU_ISSET(cpu as usize, &allowed)
                && libc::sched_setaffinity(0, size, &only) == 0
            {
                libc::sched_setaffinity(0, size, &allowed);
            }
        }
    }
    _ = cpu;
}

/// Asks for a longer time slice than threads usually have. Since version 6.12, Linux then lets any
/// usual thread that wakes run at once, such as one that brings an urgent request or awaits its
/// answer. This thread's share of the processor stays the same.
pub(crate) fn lengthen_time_slice() {
    #[cfg(all(target_os = "linux", not(loom), not(miri)))]
    {
        /// The usual one is at most 3 ms.
        const SLICE_NANOSECONDS: u64 = 4_000_000;
        let size = size_of::<libc::sched_attr>();
        // SAFETY: zeros are valid attributes, and both calls get attributes of the size stated.
        unsafe {
            let mut attributes: libc::sched_attr = std::mem::zeroed();
            if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
                && attributes.sched_policy == libc::SCHED_OTHER as u32
            {
                attributes.sched_runtime = SLICE_NANOSECONDS;
                libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
            }
        }
    }
}

/// This thread's nice value. Only Linux has one for each thread.
pub(crate) fn nice_value() -> i32 {
    #[cfg(all(target_os = "linux", not(loom), not(miri)))]
    // SAFETY: it takes no pointer.
    return unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
    #[cfg(not(all(target_os = "linux", not(loom), not(miri))))]
    0
}

pub(crate) fn set_nice_value(value: i32) {
    #[cfg(all(target_os = "linux", not(loom), not(miri)))]
    // SAFETY: it takes no pointer.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, value)
    };
    _ = value;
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
