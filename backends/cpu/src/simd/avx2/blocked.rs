//! Weights that are quantized in blocks, with activations of 8 bits.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Avx2, enabled};
use crate::kernels::blocked::BlockedKernel;
use crate::kernels::blocked::int8::BlockDot;
use crate::simd::{Vector, WordVector, blocked_kernel};

pub static VNNI: BlockedKernel = blocked_kernel!(
    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    Avx2, Vnni, piece_macs: 12 << 20, rows: 1 2 4
);

pub static PAIRS: BlockedKernel =
    enabled!(blocked_kernel!(Pairs, piece_macs: 10 << 20, rows: 1 2 4));

struct Vnni;

impl BlockDot for Vnni {
    type V = Avx2;
    const TAKES_BYTES: bool = true;

    #[inline(always)]
    unsafe fn add(sums: Avx2, codes: Avx2, inputs: Avx2) -> Avx2 {
        Avx2::from_ints(_mm256_dpbusd_avx_epi32(
            sums.ints(),
            codes.ints(),
            inputs.ints(),
        ))
    }
}

/// Sums in 16 bits. Each half of a lane gets 16 products of at most 15 × 127, which fit.
struct Pairs;

impl BlockDot for Pairs {
    type V = Avx2;

    #[inline(always)]
    unsafe fn add(sums: Avx2, codes: Avx2, inputs: Avx2) -> Avx2 {
        let pairs = Avx2::from_ints(_mm256_maddubs_epi16(codes.ints(), inputs.ints()));
        settled(sums.add_i16(pairs))
    }

    #[inline(always)]
    unsafe fn widen(sums: Avx2) -> Avx2 {
        sums.dot2(Avx2::splat_bits(0x1_0001))
    }
}

/// Hides how a sum was made. The compiler would otherwise do all of a block's multiplications
/// first, and keep their products on the stack. It emits no instruction.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn settled(sums: Avx2) -> Avx2 {
    let mut ints = sums.ints();
    asm!("/* {} */", inout(ymm_reg) ints, options(nomem, nostack, preserves_flags));
    Avx2::from_ints(ints)
}
