//! Weights of 8 bits. VNNI is exact for any of them; without it, each matrix gets one of four
//! kernels.

use std::arch::x86_64::*;

use super::{Avx512, enabled};
use crate::kernels::gemm::Tiles;
use crate::kernels::int8::byte_tile::{ByteTileRun, Dot, run_tiles};
use crate::kernels::int8::word_tile::{WordTileRun, run_tiles as run_word_tiles};
use crate::kernels::int8::{Int8Kernel, Layout, Method};
use crate::simd::{Lanewise, Vector, WordVector, tiles};

pub static VNNI: Int8Kernel = Int8Kernel {
    method: Method::Bytes {
        tiles: tiles!(
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512vnni")]
            Avx512, run_tiles[Vnni](ByteTileRun):
            [1, 4] [2, 4] [4, 4] [5, 4] [6, 1] [6, 2] [6, 3] [6, 4]
        ),
        flip: 0,
        layout: Layout::Plain,
    },
    step_cost: 10,
    piece_macs: 24 << 20,
};

const JOINED_TILES: Tiles<ByteTileRun> =
    enabled!(tiles!(run_tiles[Pairs<true>](ByteTileRun): [1, 4] [4, 1] [4, 2] [4, 3] [4, 4]));

const fn joined_steps(narrows: bool) -> Int8Kernel {
    let layout = Layout::Budgeted {
        steps: 2,
        heavy_cost: 70,
        narrows,
    };
    let method = Method::Bytes {
        tiles: JOINED_TILES,
        flip: 0,
        layout,
    };
    Int8Kernel {
        method,
        step_cost: if narrows { 28 } else { 25 },
        piece_macs: 12 << 20,
    }
}

pub static JOINED_STEPS: Int8Kernel = joined_steps(false);
pub static NARROWED: Int8Kernel = joined_steps(true);

pub static SINGLE_STEPS: Int8Kernel = Int8Kernel {
    method: Method::Bytes {
        tiles: enabled!(
            tiles!(run_tiles[Pairs<false>](ByteTileRun): [1, 4] [4, 1] [4, 2] [4, 3] [4, 4])
        ),
        flip: 0,
        layout: Layout::Budgeted {
            steps: 1,
            heavy_cost: 40,
            narrows: false,
        },
    },
    step_cost: 30,
    piece_macs: 10 << 20,
};

pub static WORDS: Int8Kernel = Int8Kernel {
    method: Method::Words {
        tiles: enabled!(
            tiles!(run_word_tiles[Avx512](WordTileRun): [1, 1, false] [4, 1, false] [8, 1, false])
        ),
    },
    step_cost: 43,
    piece_macs: 8 << 20,
};

struct Vnni;

impl Dot for Vnni {
    type V = Avx512;

    #[inline(always)]
    unsafe fn dot4(sums: Avx512, inputs: Avx512, weights: Avx512) -> Avx512 {
        Avx512::from_ints(_mm512_dpbusd_epi32(
            sums.ints(),
            inputs.ints(),
            weights.ints(),
        ))
    }
}

/// Adds pairs of products in 16 bits, and with `JOINS_STEPS` the pairs of two steps too.
struct Pairs<const JOINS_STEPS: bool>;

impl<const JOINS_STEPS: bool> Dot for Pairs<JOINS_STEPS> {
    type V = Avx512;
    const JOINS_STEPS: bool = JOINS_STEPS;
    const IS_BUDGETED: bool = true;

    #[inline(always)]
    unsafe fn dot4(sums: Avx512, inputs: Avx512, weights: Avx512) -> Avx512 {
        add_widened(sums, pairs(inputs, weights))
    }

    #[inline(always)]
    unsafe fn dot8(sums: Avx512, inputs: [Avx512; 2], weights: [Avx512; 2]) -> Avx512 {
        add_widened(
            sums,
            pairs(inputs[0], weights[0]).add_i16(pairs(inputs[1], weights[1])),
        )
    }
}

#[inline(always)]
unsafe fn pairs(inputs: Avx512, weights: Avx512) -> Avx512 {
    Avx512::from_ints(_mm512_maddubs_epi16(inputs.ints(), weights.ints()))
}

#[inline(always)]
unsafe fn add_widened(sums: Avx512, pairs: Avx512) -> Avx512 {
    sums.add_i32(pairs.dot2(Avx512::splat_bits(0x1_0001)))
}
