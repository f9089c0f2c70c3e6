//! Plain Rust, for any processor.

mod blocked;
mod f32;
mod half;
mod int8;
mod vector;

pub use vector::Portable;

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
    piece_macs: 1 << 20,
    max_k: 384,
};

pub static PORTABLE: Kernels = Kernels {
    name: "portable",
    registers: Registers::Portable,
    floats: &FLOATS,
    bytes: &[&int8::BYTES],
    blocked: &blocked::KERNEL,
};

/// Gives one of the macros that declare kernels this set's vector.
macro_rules! enabled {
    ($declare:ident!($($arguments:tt)*)) => {
        $crate::simd::$declare!(#[inline(never)] $crate::simd::portable::Portable, $($arguments)*)
    };
}

use enabled;
