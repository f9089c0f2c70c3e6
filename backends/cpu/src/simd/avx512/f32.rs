//! Weights of `f32`. Six rows of four vectors take 24 of the 32 registers; narrower tiles serve the
//! edges.

use super::{Avx512, enabled};
use crate::kernels::conv::winograd_tiles::{
    FusedPoints, Points, WinogradKernel, multiply_points, transform_and_multiply,
};
use crate::kernels::gemm::format::F32;
use crate::kernels::gemm::tile::mode::{PLAIN, STRIDED};
use crate::kernels::gemm::tile::{TileRun, run_tiles};
use crate::kernels::gemm::{FloatKernel, Tiles};
use crate::simd::Vector;

pub static KERNEL: FloatKernel = enabled!(float_kernel!(
    F32,
    vectors: 1..=4,
    widening: None,
    tiles: enabled!(tiles!(run_tiles[Avx512, F32](TileRun):
        [1, 1, 2, PLAIN] [1, 2, 2, PLAIN] [1, 3, 2, PLAIN] [1, 4, 2, PLAIN]
        [2, 4, 1, PLAIN] [4, 4, 1, PLAIN]
        [5, 2, 1, PLAIN] [5, 3, 1, PLAIN] [5, 4, 1, PLAIN]
        [6, 1, 2, PLAIN] [6, 2, 1, PLAIN] [6, 3, 1, PLAIN] [6, 4, 1, PLAIN]
    )),
));

pub const STRIDED_TILES: Tiles<TileRun> = enabled!(tiles!(run_tiles[Avx512, F32](TileRun):
    [6, 1, 2, STRIDED] [6, 2, 1, STRIDED] [6, 3, 1, STRIDED] [6, 4, 1, STRIDED]
));

pub static WINOGRAD: WinogradKernel = WinogradKernel {
    fused: Some(enabled!(
        tiles!(transform_and_multiply[Avx512](FusedPoints): [1, 1] [2, 1] [3, 1] [4, 1])
    )),
    smallest_batch: 28,
    columns: 2 * Avx512::LANES,
    tiles: enabled!(tiles!(multiply_points[Avx512](Points):
        [1, 2] [2, 2] [3, 2] [4, 2] [5, 2] [6, 2] [7, 2] [8, 2]
    )),
};
