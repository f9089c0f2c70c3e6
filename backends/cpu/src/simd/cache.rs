//! What the kernels know about the caches, and their hints to them.

use std::sync::LazyLock;

/// In bytes.
pub const CACHE_LINE: usize = 64;

/// The bytes of one core's L2. Where the processor does not say, a size that most have at least.
pub fn l2_bytes() -> usize {
    const USUAL: usize = 512 << 10;
    // Asking traps to the hypervisor, if there is one.
    static BYTES: LazyLock<usize> =
        LazyLock::new(|| reported_l2().unwrap_or(USUAL).clamp(256 << 10, 2 << 20));
    *BYTES
}

#[cfg(target_arch = "x86_64")]
fn reported_l2() -> Option<usize> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};
    const INTEL_CACHES: u32 = 4;
    const AMD_CACHES: u32 = 0x8000_001d;

    // Both vendors describe one cache in each subleaf, in the same way.
    let has_leaf = |&leaf: &u32| __cpuid(leaf & 0x8000_0000).eax >= leaf;
    let leaves = [INTEL_CACHES, AMD_CACHES].into_iter().filter(has_leaf);
    let mut caches = leaves.flat_map(|leaf| (0..4).map(move |index| __cpuid_count(leaf, index)));
    let l2 = caches.find(|cache| {
        let exists = cache.eax & 0x1f != 0;
        let level = cache.eax >> 5 & 7;
        exists && level == 2
    })?;
    let ways = (l2.ebx >> 22) as usize + 1;
    let line = (l2.ebx & 0xfff) as usize + 1;
    let sets = l2.ecx as usize + 1;
    Some(ways * line * sets)
}

#[cfg(not(target_arch = "x86_64"))]
fn reported_l2() -> Option<usize> {
    None
}

macro_rules! prefetches {
    ($($(#[$doc:meta])* $name:ident: $x86_hint:ident, $arm_instruction:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name<T>(address: *const T) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch never faults, and every x86-64 processor has it.
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::$x86_hint }>(address.cast());
            }
            #[cfg(target_arch = "aarch64")]
            // SAFETY: a prefetch never faults, and has no effect that a program can see.
            unsafe {
                std::arch::asm!(
                    $arm_instruction,
                    in(reg) address.addr(),
                    options(nostack, nomem, preserves_flags),
                );
            }
            let _ = address;
        }
    )*};
}

prefetches! {
    /// Asks for a cache line in L1. Any address will do.
    prefetch: _MM_HINT_T0, "prfm pldl1keep, [{}]";
    /// Asks for a cache line in L2. Any address will do.
    prefetch_l2: _MM_HINT_T1, "prfm pldl2keep, [{}]";
}
