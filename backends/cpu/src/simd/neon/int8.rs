//! Weights of 8 bits. Both tiles of bytes keep six rows of a panel in 24 registers, and take eight
//! elements of K at a time.
//!
//! The intrinsics for their instructions are not stable, so those are written as assembly.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Neon, enabled};
use crate::kernels::int8::byte_tile::ByteTileRun;
use crate::kernels::int8::word_tile::{WordTileRun, run_tiles as run_word_tiles};
use crate::kernels::int8::{Int8Kernel, Layout, Method, PANEL, QUAD};
use crate::simd::{CACHE_LINE, Vector, prefetch, tiles};

/// The registers that one step of a panel fills.
const REGISTERS: usize = 4;
/// How far a tile of few rows, which uses each weight once, prefetches ahead of itself.
const STREAM_AHEAD: usize = 1024;

pub static MATRICES: Int8Kernel = Int8Kernel {
    method: Method::Bytes {
        tiles: tiles!(#[target_feature(enable = "neon,i8mm")]
            Neon, by_matrices[](ByteTileRun): [2, 2] [4, 2] [6, 2]
        ),
        flip: 0,
        layout: Layout::Octets,
    },
    step_cost: 1,
    piece_macs: 12 << 20,
};

pub static DOT_PRODUCTS: Int8Kernel = Int8Kernel {
    method: Method::Bytes {
        tiles: tiles!(#[target_feature(enable = "neon,dotprod")]
            Neon, by_dot_products[](ByteTileRun): [1, 2] [2, 2] [4, 2] [5, 2] [6, 2]
        ),
        // `sdot` takes signed bytes on both sides.
        flip: 0x80,
        layout: Layout::Plain,
    },
    step_cost: 1,
    piece_macs: 6 << 20,
};

pub static WORDS: Int8Kernel = Int8Kernel {
    method: Method::Words {
        tiles: enabled!(tiles!(run_word_tiles[Neon](WordTileRun): [1, 2, false] [2, 2, false])),
    },
    step_cost: 1,
    piece_macs: 1 << 20,
};

/// Adds to each lane the dot product of its four weights and the inputs in lane number `STEP`.
#[target_feature(enable = "neon,dotprod")]
#[inline]
unsafe fn sdot<const STEP: usize>(
    mut sums: float32x4_t,
    weights: uint8x16_t,
    inputs: uint8x8_t,
) -> float32x4_t {
    asm!(
        "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
        inout(vreg) sums, in(vreg) weights, in(vreg) inputs, const STEP,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}

/// Adds the product of two rows of eight inputs and two columns of eight weights, row by row.
#[target_feature(enable = "neon,i8mm")]
#[inline]
unsafe fn usmmla(mut sums: uint64x2_t, inputs: uint8x16_t, weights: uint8x16_t) -> uint64x2_t {
    asm!(
        "usmmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
        inout(vreg) sums, in(vreg) inputs, in(vreg) weights,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}

/// Prefetches for two steps of a tile that has come to `weights`.
#[inline(always)]
fn fetch_ahead<const ROWS: usize>(weights: *const u8, fetch: &mut *const u8, fetch_step: usize) {
    if ROWS <= 2 {
        prefetch(weights.wrapping_add(STREAM_AHEAD));
        prefetch(weights.wrapping_add(STREAM_AHEAD + CACHE_LINE));
    } else {
        prefetch(*fetch);
        *fetch = fetch.wrapping_add(fetch_step);
    }
}

/// Runs tiles of one panel with `sdot`.
///
/// # Safety
/// `job` must be as [`ByteTileRun`] states, with signed inputs. The processor must have the
/// dot-product extension.
#[inline(always)]
unsafe fn by_dot_products<const ROWS: usize, const WIDE: usize>(job: &mut ByteTileRun) {
    let k_len = job.steps * QUAD;
    let fetch_step = job.fetch_step.min(CACHE_LINE);
    for _ in 0..job.tiles {
        let rows = job.inputs::<ROWS>();
        let mut sums = [[job.start::<Neon>(0), job.start(Neon::LANES)]; ROWS];
        let mut from = job.weights.cast::<u8>();
        let mut fetch = job.fetch;
        let mut k = 0;
        while k < k_len {
            fetch_ahead::<ROWS>(from, &mut fetch, fetch_step);
            let mut inputs = [vdup_n_u8(0); ROWS];
            for i in 0..ROWS {
                inputs[i] = vld1_u8(rows[i].add(k));
            }
            macro_rules! take_step {
                ($step:literal) => {
                    for register in 0..REGISTERS {
                        let weights = vld1q_u8(
                            from.add(($step * REGISTERS + register) * size_of::<uint8x16_t>()),
                        );
                        for i in 0..ROWS {
                            let sum = &mut sums[i][register / 2].0[register % 2];
                            *sum = sdot::<$step>(*sum, weights, inputs[i]);
                        }
                    }
                };
            }
            take_step!(0);
            take_step!(1);
            from = from.add(2 * QUAD * PANEL);
            k += 2 * QUAD;
        }
        job.fetch = fetch;
        job.store(sums);
    }
}

/// Runs tiles of one panel and an even number of `ROWS` with `usmmla`.
///
/// # Safety
/// `job` must be as [`ByteTileRun`] states, with weights in [`Layout::Octets`]. The processor must
/// have the int8 matrix extension.
#[inline(always)]
unsafe fn by_matrices<const ROWS: usize, const WIDE: usize>(job: &mut ByteTileRun) {
    const COLUMN_PAIRS: usize = PANEL / 2;
    let k_len = job.steps * QUAD;
    let fetch_step = job.fetch_step.min(CACHE_LINE);
    for _ in 0..job.tiles {
        let rows = job.inputs::<ROWS>();
        // Only the first half of these is used: one for each pair of rows.
        let mut blocks = [[vdupq_n_u64(0); COLUMN_PAIRS]; ROWS];
        let mut from = job.weights.cast::<u8>();
        let mut fetch = job.fetch;
        let mut k = 0;
        while k < k_len {
            fetch_ahead::<ROWS>(from, &mut fetch, fetch_step);
            let mut inputs = [vdupq_n_u8(0); ROWS];
            for i in 0..ROWS / 2 {
                inputs[i] =
                    vcombine_u8(vld1_u8(rows[2 * i].add(k)), vld1_u8(rows[2 * i + 1].add(k)));
            }
            for j in 0..COLUMN_PAIRS {
                let weights = vld1q_u8(from.add(j * size_of::<uint8x16_t>()));
                for i in 0..ROWS / 2 {
                    blocks[i][j] = usmmla(blocks[i][j], inputs[i], weights);
                }
            }
            from = from.add(2 * QUAD * PANEL);
            k += 2 * QUAD;
        }
        job.fetch = fetch;

        // Two neighbouring blocks make four columns of both their rows.
        let mut sums = [[job.start::<Neon>(0), job.start(Neon::LANES)]; ROWS];
        for i in 0..ROWS {
            for register in 0..REGISTERS {
                let left = blocks[i / 2][2 * register];
                let right = blocks[i / 2][2 * register + 1];
                let own = if i % 2 == 0 {
                    vzip1q_u64(left, right)
                } else {
                    vzip2q_u64(left, right)
                };
                let sum = &mut sums[i][register / 2].0[register % 2];
                *sum = vreinterpretq_f32_u32(vaddq_u32(
                    vreinterpretq_u32_f32(*sum),
                    vreinterpretq_u32_u64(own),
                ));
            }
        }
        job.store(sums);
    }
}
