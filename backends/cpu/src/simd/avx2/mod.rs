//! AVX2 with FMA and F16C: x86-64 processors since 2013.

mod blocked;
mod f32;
mod half;
mod int8;
mod vector;

use std::arch::x86_64::__cpuid;
use std::sync::LazyLock;

pub use vector::Avx2;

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
    piece_macs: 4 << 20,
    max_k: 384,
};

static WITH_VNNI: Kernels = Kernels {
    name: "avx-vnni",
    registers: Registers::Avx2,
    floats: &FLOATS,
    bytes: &[&int8::VNNI],
    blocked: &blocked::VNNI,
};

/// For Intel's processors, which have two multipliers of integers.
static PLAIN: Kernels = Kernels {
    name: "avx2",
    blocked: &blocked::PAIRS,
    bytes: &[
        &int8::WORDS,
        &int8::JOINED_STEPS,
        &int8::SINGLE_STEPS,
        &int8::NARROWED,
    ],
    ..WITH_VNNI
};

/// For AMD's, where the words' few multiplications count for more.
static FOR_ZEN: Kernels = Kernels {
    bytes: &[&int8::WORDS, &int8::JOINED_STEPS_ON_ZEN, &int8::NARROWED],
    ..PLAIN
};

/// For Zen and Zen+, which do each instruction as two of half the width.
static FOR_FIRST_ZEN: Kernels = Kernels {
    bytes: &[
        &int8::REREAD_WORDS,
        &int8::JOINED_STEPS_ON_ZEN,
        &int8::NARROWED,
    ],
    ..PLAIN
};

/// The sets of this folder that the processor has, the fastest first.
pub fn available() -> Vec<&'static Kernels> {
    let has_all = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c");
    match (has_all, is_x86_feature_detected!("avxvnni")) {
        (true, true) => vec![&WITH_VNNI, tuned()],
        (true, false) => vec![tuned()],
        (false, _) => Vec::new(),
    }
}

/// The `avx2` set whose integer kernels suit this processor.
fn tuned() -> &'static Kernels {
    // Asking traps to the hypervisor, if there is one.
    static TUNED: LazyLock<&Kernels> = LazyLock::new(|| {
        let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
        let signature = __cpuid(1).eax;
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        let model = (signature >> 12 & 0xf0) + (signature >> 4 & 0xf);
        match (is_amd, family, model) {
            (true, 0x17, ..0x30) => &FOR_FIRST_ZEN,
            (true, ..) => &FOR_ZEN,
            (false, ..) => &PLAIN,
        }
    });
    *TUNED
}

/// The tunings for other processors. No emulator has AVX-VNNI, so where it is missing, its tiles
/// run on a model of it.
#[cfg(test)]
pub fn modelled() -> Vec<&'static Kernels> {
    static MODELLED_VNNI: Kernels = Kernels {
        bytes: &[&int8::MODELLED_VNNI],
        blocked: &blocked::PAIRS,
        ..WITH_VNNI
    };

    if available().is_empty() {
        return Vec::new();
    }
    let mut sets = vec![&PLAIN, &FOR_ZEN, &FOR_FIRST_ZEN];
    if !is_x86_feature_detected!("avxvnni") {
        sets.push(&MODELLED_VNNI);
    }
    sets.retain(|&set| !std::ptr::eq(set, tuned()));
    sets
}

/// Gives one of the macros that declare kernels this set's vector, and the features that it needs.
macro_rules! enabled {
    ($declare:ident!($($arguments:tt)*)) => {
        $crate::simd::$declare!(
            #[target_feature(enable = "avx2,fma,f16c")]
            $crate::simd::avx2::Avx2,
            $($arguments)*
        )
    };
}

use enabled;
