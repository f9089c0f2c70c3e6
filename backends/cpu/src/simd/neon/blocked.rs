//! Weights that are quantized in blocks, with activations of 8 bits. Both sides of these
//! multiplications are signed, which a code of at most four bits can pass for.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Neon, enabled};
use crate::kernels::blocked::BlockedKernel;
use crate::kernels::blocked::int8::BlockDot;
use crate::simd::blocked_kernel;

pub static DOT_PRODUCTS: BlockedKernel = blocked_kernel!(
    #[target_feature(enable = "neon,dotprod")]
    Neon, DotProducts, piece_macs: 5 << 20, rows: 1 2 4
);

pub static PAIRS: BlockedKernel =
    enabled!(blocked_kernel!(Pairs, piece_macs: 1 << 20, rows: 1 2 4));

struct DotProducts;

impl BlockDot for DotProducts {
    type V = Neon;

    #[inline(always)]
    unsafe fn add(mut sums: Neon, codes: Neon, inputs: Neon) -> Neon {
        for half in 0..2 {
            sums.0[half] = sdot(sums.0[half], codes.0[half], inputs.0[0]);
        }
        sums
    }
}

/// Its intrinsic is not stable.
#[target_feature(enable = "neon,dotprod")]
#[inline]
unsafe fn sdot(mut sums: float32x4_t, codes: float32x4_t, inputs: float32x4_t) -> float32x4_t {
    asm!(
        "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
        inout(vreg) sums, in(vreg) codes, in(vreg) inputs,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}

/// Multiplies to 16 bits, and adds neighbours twice.
struct Pairs;

impl BlockDot for Pairs {
    type V = Neon;

    #[inline(always)]
    unsafe fn add(mut sums: Neon, codes: Neon, inputs: Neon) -> Neon {
        let inputs = vreinterpretq_s8_f32(inputs.0[0]);
        for half in 0..2 {
            let codes = vreinterpretq_s8_f32(codes.0[half]);
            let low = vmull_s8(vget_low_s8(codes), vget_low_s8(inputs));
            let pairs = vpaddq_s16(low, vmull_high_s8(codes, inputs));
            sums.0[half] =
                vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(sums.0[half]), pairs));
        }
        sums
    }
}
