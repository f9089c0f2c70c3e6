//! Weights of 8 bits.

use bytemuck::cast;

use super::{Portable, enabled};
use crate::kernels::int8::byte_tile::{ByteTileRun, Dot, run_tiles};
use crate::kernels::int8::{Int8Kernel, Layout, Method};
use crate::simd::Vector;

pub static BYTES: Int8Kernel = Int8Kernel {
    method: Method::Bytes {
        tiles: enabled!(tiles!(run_tiles[Portable](ByteTileRun): [1, 4] [2, 4])),
        flip: 0,
        layout: Layout::Plain,
    },
    step_cost: 1,
    piece_macs: 1 << 20,
};

impl Dot for Portable {
    type V = Self;

    #[inline(always)]
    unsafe fn dot4(sums: Self, inputs: Self, weights: Self) -> Self {
        let mut sums: [i32; 4] = cast(sums.0);
        let inputs: [u8; 16] = cast(inputs.0);
        let weights: [i8; 16] = cast(weights.0);
        for byte in 0..Self::BYTES {
            sums[byte / 4] = sums[byte / 4]
                .wrapping_add((i16::from(inputs[byte]) * i16::from(weights[byte])).into());
        }
        Self(cast(sums))
    }
}
