//! The instruction sets. Each is a folder with its [`Vector`], and a file of matrix kernels for
//! each kind of weights.
//!
//! Element-wise code is written once, generic over [`Vector`] and `#[inline(always)]`.
//! [`dispatch!`] inlines it into a function that has the instruction set's features, which is what
//! lets the intrinsics inline in turn. Matrix kernels differ in shape from set to set, so their
//! drivers find them in the set's table of [`Kernels`].
#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]
// Vectors stay in registers only if they are indexed by plain counted loops.
#![allow(clippy::needless_range_loop)]

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
mod cache;
mod lanewise;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
mod set;
mod vector;

pub use cache::{CACHE_LINE, l2_bytes, prefetch, prefetch_l2};
pub use lanewise::{Four, Lanewise};
pub use set::{InstructionSet, Isa, Kernels, Registers};
pub use vector::{MAX_LANES, Vector, WordVector};

/// Hides how an offset was computed. The compiler would otherwise keep one for each row and step of
/// an unrolled loop, which is more than there are registers. Unlike `black_box`, this leaves the
/// number in its register.
#[inline(always)]
pub fn opaque(#[allow(unused_mut)] mut offset: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: it is only a comment.
    unsafe {
        std::arch::asm!(
            "/* {} */",
            inout(reg) offset,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    offset
}

/// Calls a function whose first generic parameter is a [`Vector`], with the vector of `isa`. It is
/// unsafe to use, and requires what the function does, apart from the instructions.
///
/// Each use declares entry points of its own, so that each kernel's code is compiled with its
/// module, in parallel.
macro_rules! dispatch {
    ($isa:expr, $function:ident $(::<$($constant:tt),+>)? ($($argument:expr),* $(,)?)) => {{
        #[inline(never)]
        fn plainly<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        match $isa.registers {
            $crate::simd::Registers::Portable => plainly(
                #[inline(always)]
                move || $function::<$crate::simd::portable::Portable $($(, $constant)+)?>(
                    $($argument),*
                ),
            ),
            #[allow(unreachable_patterns)]
            _ => $crate::simd::dispatch_native!(
                $isa,
                $function $(::<$($constant),+>)? ($($argument),*)
            ),
        }
    }};
}

/// As [`dispatch!`], for code that the portable set never runs, and that may so ask for a
/// [`WordVector`].
#[cfg(target_arch = "x86_64")]
macro_rules! dispatch_native {
    ($isa:expr, $function:ident $(::<$($constant:tt),+>)? ($($argument:expr),* $(,)?)) => {{
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")]
        #[inline(never)]
        unsafe fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        unsafe fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        match $isa.registers {
            $crate::simd::Registers::Avx512 => with_avx512(
                #[inline(always)]
                move || $function::<$crate::simd::avx512::Avx512 $($(, $constant)+)?>(
                    $($argument),*
                ),
            ),
            $crate::simd::Registers::Avx2 => with_avx2(
                #[inline(always)]
                move || $function::<$crate::simd::avx2::Avx2 $($(, $constant)+)?>(
                    $($argument),*
                ),
            ),
            $crate::simd::Registers::Portable => {
                unreachable!("the portable set has no such kernel")
            }
        }
    }};
}

/// As [`dispatch!`], for code that the portable set never runs, and that may so ask for a
/// [`WordVector`].
#[cfg(target_arch = "aarch64")]
macro_rules! dispatch_native {
    ($isa:expr, $function:ident $(::<$($constant:tt),+>)? ($($argument:expr),* $(,)?)) => {{
        #[target_feature(enable = "neon")]
        #[inline(never)]
        unsafe fn with_neon<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        assert!(
            $isa.registers == $crate::simd::Registers::Neon,
            "the portable set has no such kernel"
        );
        with_neon(
            #[inline(always)]
            move || $function::<$crate::simd::neon::Neon $($(, $constant)+)?>($($argument),*),
        )
    }};
}

/// Other processors have only the portable set.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
macro_rules! dispatch_native {
    ($($call:tt)*) => {
        unreachable!("the portable set has no such kernel")
    };
}

pub(crate) use {dispatch, dispatch_native};

/// Implements the four arithmetic operators from expressions in `a` and `b`.
macro_rules! operators {
    ($vector:ty, |$a:ident, $b:ident| $($name:ident $method:ident $body:expr;)*) => {$(
        impl std::ops::$name for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                let $a = self;
                let $b = other;
                $body
            }
        }
    )*};
}

/// Lists a kernel's tiles. Each is `[rows, vectors, ...]`, the constants of a `$function` after its
/// `$types`, and becomes a function of its own, with an `$attribute` that enables its instructions.
macro_rules! tiles {
    (
        #[$attribute:meta] $vector:ty, $function:ident $types:tt ($job:ty):
        $([$rows:literal, $wide:literal $(, $more:expr)*])+
    ) => {
        $crate::kernels::gemm::Tiles(&[$({
            #[$attribute]
            unsafe fn run(job: &mut $job) {
                $crate::simd::tiles!(@call $function $types [$rows, $wide $(, $more)*] job)
            }
            let columns = $wide * <$vector as $crate::simd::Vector>::LANES;
            $crate::kernels::gemm::Tile::new($rows, columns, run)
        }),+])
    };
    (@call $function:ident [$($type:ty),*] [$($constant:expr),+] $job:ident) => {
        $function::<$($type,)* $({ $constant }),+>($job)
    };
}

/// A [`FloatKernel`](crate::kernels::gemm::FloatKernel) for weights that each stand alone in an
/// `$encoding`.
macro_rules! float_kernel {
    (
        #[$attribute:meta] $vector:ty, $encoding:ty,
        vectors: $fewest:literal..=$most:literal,
        $($fields:tt)*
    ) => {{
        use $crate::kernels::gemm::{Packing, format};
        use $crate::simd::Vector;

        #[$attribute]
        unsafe fn pack(packing: &Packing) -> bool {
            format::pack::<$vector, $encoding>(packing)
        }
        $crate::kernels::gemm::FloatKernel {
            columns: $most * <$vector>::LANES,
            column_step: $fewest * <$vector>::LANES,
            block_k: 1,
            block_bytes: <$encoding as format::Encoding>::BYTES,
            pack,
            weight: format::weight::<$vector, $encoding>,
            $($fields)*
        }
    }};
}

/// A [`BlockedKernel`](crate::kernels::blocked::BlockedKernel) with tiles of these heights.
macro_rules! blocked_kernel {
    (#[$attribute:meta] $vector:ty, $dot:ty, piece_macs: $macs:expr, rows: $($rows:literal)+) => {{
        use $crate::kernels::blocked::int8::{BlockedTileRun, run_tile};
        use $crate::simd::tiles;

        $crate::kernels::blocked::BlockedKernel {
            tiles: [
                tiles!(#[$attribute] $vector, run_tile[$dot](BlockedTileRun): $([$rows, 2, 2])+),
                tiles!(#[$attribute] $vector, run_tile[$dot](BlockedTileRun): $([$rows, 2, 4])+),
                tiles!(#[$attribute] $vector, run_tile[$dot](BlockedTileRun): $([$rows, 2, 8])+),
            ],
            piece_macs: $macs,
        }
    }};
}

use {blocked_kernel, float_kernel, operators, tiles};
