//! Weights of 16 bits, which the tiles widen as they load them.

use super::{Avx2, enabled};
use crate::kernels::gemm::format::{Bf16, F16};
use crate::kernels::gemm::tile::mode::{PLAIN, WIDENING};
use crate::kernels::gemm::tile::{TileRun, run_tiles};
use crate::kernels::gemm::{FloatKernel, Widening};

macro_rules! kernel {
    ($encoding:ty) => {
        enabled!(float_kernel!(
            $encoding,
            vectors: 2..=2,
            tiles: enabled!(tiles!(run_tiles[Avx2, $encoding](TileRun):
                [1, 2, 4, PLAIN] [2, 2, 2, PLAIN] [3, 2, 1, PLAIN]
                [4, 2, 1, PLAIN] [5, 2, 1, PLAIN] [6, 2, 1, PLAIN]
            )),
            widening: Some(Widening {
                first_tile: enabled!(tiles!(run_tiles[Avx2, $encoding](TileRun):
                    [6, 2, 1, WIDENING]
                )),
                fewest_rows: 30,
            }),
        ))
    };
}

pub static BF16: FloatKernel = kernel!(Bf16);
pub static HALF: FloatKernel = kernel!(F16);
