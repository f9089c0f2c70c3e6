//! Weights of `f32`, in tiles that fit 16 registers of four lanes.

use super::{Portable, enabled};
use crate::kernels::conv::winograd_tiles::{Points, WinogradKernel, multiply_points};
use crate::kernels::gemm::format::F32;
use crate::kernels::gemm::tile::mode::{PLAIN, STRIDED};
use crate::kernels::gemm::tile::{TileRun, run_tiles};
use crate::kernels::gemm::{FloatKernel, Tiles};
use crate::simd::Vector;

pub static KERNEL: FloatKernel = enabled!(float_kernel!(
    F32,
    vectors: 1..=2,
    widening: None,
    tiles: enabled!(tiles!(run_tiles[Portable, F32](TileRun):
        [1, 2, 2, PLAIN] [4, 1, 1, PLAIN] [4, 2, 1, PLAIN]
    )),
));

pub const STRIDED_TILES: Tiles<TileRun> = enabled!(tiles!(run_tiles[Portable, F32](TileRun):
    [4, 1, 1, STRIDED] [4, 2, 1, STRIDED]
));

pub static WINOGRAD: WinogradKernel = WinogradKernel {
    fused: None,
    smallest_batch: 54,
    columns: 2 * Portable::LANES,
    tiles: enabled!(tiles!(multiply_points[Portable](Points): [1, 2] [2, 2] [3, 2] [4, 2])),
};
