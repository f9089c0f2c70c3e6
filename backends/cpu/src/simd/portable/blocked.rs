//! Weights that are quantized in blocks, with activations of 8 bits.

use bytemuck::cast;

use super::{Portable, enabled};
use crate::kernels::blocked::BlockedKernel;
use crate::kernels::blocked::int8::BlockDot;

pub static KERNEL: BlockedKernel = enabled!(blocked_kernel!(Plain, piece_macs: 1 << 19, rows: 1));

struct Plain;

impl BlockDot for Plain {
    type V = Portable;
    const TAKES_BYTES: bool = true;

    #[inline(always)]
    unsafe fn add(sums: Portable, codes: Portable, inputs: Portable) -> Portable {
        let mut sums: [i32; 4] = cast(sums.0);
        let codes: [u8; 16] = cast(codes.0);
        let inputs: [i8; 16] = cast(inputs.0);
        for at in 0..16 {
            sums[at / 4] += i32::from(codes[at]) * i32::from(inputs[at]);
        }
        Portable(cast(sums))
    }
}
