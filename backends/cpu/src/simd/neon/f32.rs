//! Weights of `f32`. Six rows of 16 columns take 24 of the 32 registers, and one step's weights and
//! inputs the rest.

use super::{Neon, enabled};
use crate::kernels::conv::winograd_tiles::{Points, WinogradKernel, multiply_points};
use crate::kernels::gemm::format::F32;
use crate::kernels::gemm::lean::run_tiles as run_lean_tiles;
use crate::kernels::gemm::tile::mode::{PLAIN, STRIDED};
use crate::kernels::gemm::tile::{TileRun, run_tiles};
use crate::kernels::gemm::{FloatKernel, Tiles};
use crate::simd::Vector;

pub static KERNEL: FloatKernel = enabled!(float_kernel!(
    F32,
    vectors: 1..=2,
    widening: None,
    tiles: enabled!(tiles!(run_tiles[Neon, F32](TileRun):
        [1, 1, 4, PLAIN] [1, 2, 2, PLAIN] [2, 2, 2, PLAIN]
        [3, 2, 1, PLAIN] [4, 2, 1, PLAIN] [5, 2, 1, PLAIN]
        [6, 1, 1, PLAIN] [6, 2, 1, PLAIN]
    )),
));

pub const STRIDED_TILES: Tiles<TileRun> = enabled!(tiles!(run_tiles[Neon, F32](TileRun):
    [6, 1, 1, STRIDED] [6, 2, 1, STRIDED]
));

pub const LEAN_TILES: Tiles<TileRun> = enabled!(tiles!(run_lean_tiles[Neon](TileRun):
    [4, 2, PLAIN] [5, 1, PLAIN] [5, 2, PLAIN] [6, 1, PLAIN] [6, 2, PLAIN]
));

pub const LEAN_STRIDED_TILES: Tiles<TileRun> =
    enabled!(tiles!(run_lean_tiles[Neon](TileRun): [5, 2, STRIDED] [6, 2, STRIDED]));

pub static WINOGRAD: WinogradKernel = WinogradKernel {
    fused: None,
    smallest_batch: 54,
    columns: 2 * Neon::LANES,
    tiles: enabled!(
        tiles!(multiply_points[Neon](Points): [1, 2] [2, 2] [3, 2] [4, 2] [5, 2] [6, 2])
    ),
};
