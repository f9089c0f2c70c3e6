//! NEON, which every 64-bit Arm processor has. They differ in how they multiply bytes.

mod blocked;
mod f32;
mod half;
mod int8;
mod vector;

use std::arch::is_aarch64_feature_detected;

pub use vector::Neon;

use super::{Kernels, Registers};
use crate::kernels::gemm::FloatKernels;

static FLOATS: FloatKernels = FloatKernels {
    f32: &f32::KERNEL,
    bf16: &half::BF16,
    f16: &half::HALF,
    strided: f32::STRIDED_TILES,
    lean: f32::LEAN_TILES,
    lean_strided: f32::LEAN_STRIDED_TILES,
    winograd: &f32::WINOGRAD,
    piece_macs: 2 << 20,
    max_k: 384,
};

static WITH_I8MM: Kernels = Kernels {
    name: "neon-i8mm",
    registers: Registers::Neon,
    floats: &FLOATS,
    bytes: &[&int8::MATRICES],
    blocked: &blocked::DOT_PRODUCTS,
};
static WITH_DOT_PRODUCT: Kernels = Kernels {
    name: "neon",
    bytes: &[&int8::DOT_PRODUCTS],
    ..WITH_I8MM
};
static BASELINE: Kernels = Kernels {
    name: "neon-baseline",
    bytes: &[&int8::WORDS],
    blocked: &blocked::PAIRS,
    ..WITH_I8MM
};

/// The sets of this folder that the processor has, the fastest first.
pub fn available() -> Vec<&'static Kernels> {
    let mut sets = Vec::new();
    if is_aarch64_feature_detected!("i8mm") && is_aarch64_feature_detected!("dotprod") {
        sets.push(&WITH_I8MM);
    }
    if is_aarch64_feature_detected!("dotprod") {
        sets.push(&WITH_DOT_PRODUCT);
    }
    if is_aarch64_feature_detected!("neon") {
        sets.push(&BASELINE);
    }
    sets
}

/// Gives one of the macros that declare kernels this set's vector, and the features that it needs.
macro_rules! enabled {
    ($declare:ident!($($arguments:tt)*)) => {
        $crate::simd::$declare!(
            #[target_feature(enable = "neon")]
            $crate::simd::neon::Neon,
            $($arguments)*
        )
    };
}

use enabled;
