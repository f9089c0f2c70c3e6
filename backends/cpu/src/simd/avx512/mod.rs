//! AVX-512 with its BW, DQ and VL parts: Intel's servers since 2017, and AMD's processors since Zen
//! 4.

mod blocked;
mod f32;
mod half;
mod int8;
mod vector;

pub use vector::Avx512;

use super::{Kernels, Registers};
use crate::kernels::gemm::{FloatKernels, Tiles};

static FLOATS: FloatKernels = FloatKernels {
    f32: &f32::KERNEL,
    bf16: &half::BF16,
    f16: &half::HALF,
    strided: f32::STRIDED_TILES,
    lean: Tiles(&[]),
    lean_strided: Tiles(&[]),
    winograd: &f32::WINOGRAD,
    piece_macs: 8 << 20,
    max_k: 1024,
};

static WITH_VNNI: Kernels = Kernels {
    name: "avx512-vnni",
    registers: Registers::Avx512,
    floats: &FLOATS,
    bytes: &[&int8::VNNI],
    blocked: &blocked::VNNI,
};

static PLAIN: Kernels = Kernels {
    name: "avx512",
    blocked: &blocked::PAIRS,
    bytes: &[
        &int8::WORDS,
        &int8::JOINED_STEPS,
        &int8::SINGLE_STEPS,
        &int8::NARROWED,
    ],
    ..WITH_VNNI
};

/// The sets of this folder that the processor has, the fastest first.
pub fn available() -> Vec<&'static Kernels> {
    let has_all = !super::avx2::available().is_empty()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("bmi2");
    match (has_all, is_x86_feature_detected!("avx512vnni")) {
        (true, true) => vec![&WITH_VNNI, &PLAIN],
        (true, false) => vec![&PLAIN],
        (false, _) => Vec::new(),
    }
}

/// Gives one of the macros that declare kernels this set's vector, and the features that it needs.
macro_rules! enabled {
    ($declare:ident!($($arguments:tt)*)) => {
        $crate::simd::$declare!(
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")]
            $crate::simd::avx512::Avx512,
            $($arguments)*
        )
    };
}

use enabled;
