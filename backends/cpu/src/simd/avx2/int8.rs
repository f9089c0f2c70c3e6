//! Weights of 8 bits. VNNI is exact for any of them; without it, each matrix gets one of up to four
//! kernels.

use std::arch::x86_64::*;

use super::{Avx2, enabled};
use crate::kernels::gemm::Tiles;
use crate::kernels::int8::byte_tile::{ByteTileRun, Dot, run_tiles};
use crate::kernels::int8::word_tile::{WordTileRun, run_tiles as run_word_tiles};
use crate::kernels::int8::{Int8Kernel, Layout, Method};
use crate::simd::{Lanewise, Vector, WordVector, tiles};

macro_rules! vnni {
    (#[$attribute:meta] $dot:ty) => {
        Int8Kernel {
            method: Method::Bytes {
                tiles: tiles!(#[$attribute] Avx2, run_tiles[$dot](ByteTileRun):
                    [1, 2] [2, 2] [4, 2] [5, 2] [6, 2]
                ),
                flip: 0,
                layout: Layout::Plain,
            },
            step_cost: 10,
            piece_macs: 12 << 20,
        }
    };
}

pub static VNNI: Int8Kernel = vnni!(
    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    Vnni
);

const JOINED_TILES: Tiles<ByteTileRun> =
    enabled!(tiles!(run_tiles[Pairs<true>](ByteTileRun): [1, 2] [2, 2] [3, 2] [4, 2]));

const fn joined_steps(heavy_cost: usize, narrows: bool) -> Int8Kernel {
    let layout = Layout::Budgeted {
        steps: 2,
        heavy_cost,
        narrows,
    };
    let method = Method::Bytes {
        tiles: JOINED_TILES,
        flip: 0,
        layout,
    };
    Int8Kernel {
        method,
        step_cost: if narrows { 29 } else { 26 },
        piece_macs: 8 << 20,
    }
}

pub static JOINED_STEPS: Int8Kernel = joined_steps(70, false);
pub static JOINED_STEPS_ON_ZEN: Int8Kernel = joined_steps(128, false);
pub static NARROWED: Int8Kernel = joined_steps(70, true);

pub static SINGLE_STEPS: Int8Kernel = Int8Kernel {
    method: Method::Bytes {
        tiles: enabled!(tiles!(run_tiles[Pairs<false>](ByteTileRun): [1, 2] [2, 2] [3, 2] [4, 2])),
        flip: 0,
        layout: Layout::Budgeted {
            steps: 1,
            heavy_cost: 40,
            narrows: false,
        },
    },
    step_cost: 31,
    piece_macs: 7 << 20,
};

pub static WORDS: Int8Kernel = Int8Kernel {
    method: Method::Words {
        tiles: enabled!(tiles!(run_word_tiles[Avx2](WordTileRun):
            [1, 2, false] [2, 2, false] [3, 2, false] [4, 2, false]
        )),
    },
    step_cost: 42,
    piece_macs: 6 << 20,
};

pub static REREAD_WORDS: Int8Kernel = Int8Kernel {
    method: Method::Words {
        tiles: enabled!(tiles!(run_word_tiles[Avx2](WordTileRun):
            [1, 2, true] [1, 4, true] [2, 2, true] [2, 4, true] [3, 2, true] [4, 2, true]
        )),
    },
    step_cost: 42,
    piece_macs: 6 << 20,
};

struct Vnni;

impl Dot for Vnni {
    type V = Avx2;

    #[inline(always)]
    unsafe fn dot4(sums: Avx2, inputs: Avx2, weights: Avx2) -> Avx2 {
        Avx2::from_ints(_mm256_dpbusd_avx_epi32(
            sums.ints(),
            inputs.ints(),
            weights.ints(),
        ))
    }
}

/// Adds pairs of products in 16 bits, and with `JOINS_STEPS` the pairs of two steps too.
struct Pairs<const JOINS_STEPS: bool>;

impl<const JOINS_STEPS: bool> Dot for Pairs<JOINS_STEPS> {
    type V = Avx2;
    const JOINS_STEPS: bool = JOINS_STEPS;
    const IS_BUDGETED: bool = true;

    #[inline(always)]
    unsafe fn dot4(sums: Avx2, inputs: Avx2, weights: Avx2) -> Avx2 {
        add_widened(sums, pairs(inputs, weights))
    }

    #[inline(always)]
    unsafe fn dot8(sums: Avx2, inputs: [Avx2; 2], weights: [Avx2; 2]) -> Avx2 {
        add_widened(
            sums,
            pairs(inputs[0], weights[0]).add_i16(pairs(inputs[1], weights[1])),
        )
    }
}

#[inline(always)]
unsafe fn pairs(inputs: Avx2, weights: Avx2) -> Avx2 {
    Avx2::from_ints(_mm256_maddubs_epi16(inputs.ints(), weights.ints()))
}

#[inline(always)]
unsafe fn add_widened(sums: Avx2, pairs: Avx2) -> Avx2 {
    sums.add_i32(pairs.dot2(Avx2::splat_bits(0x1_0001)))
}

#[cfg(test)]
pub static MODELLED_VNNI: Int8Kernel = vnni!(
    #[target_feature(enable = "avx2,fma,f16c")]
    ModelledVnni
);

#[cfg(test)]
struct ModelledVnni;

#[cfg(test)]
impl Dot for ModelledVnni {
    type V = Avx2;

    #[inline(always)]
    unsafe fn dot4(sums: Avx2, inputs: Avx2, weights: Avx2) -> Avx2 {
        use crate::kernels::int8::word_tile::{split_signed, split_unsigned};

        let inputs = split_unsigned(inputs, Avx2::zero());
        let weights = split_signed(weights);
        sums.add_i32(inputs[0].dot2(weights[0]))
            .add_i32(inputs[1].dot2(weights[1]))
    }
}
