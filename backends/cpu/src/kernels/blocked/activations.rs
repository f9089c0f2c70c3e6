//! Rounds activations to 8 bits, with a scale for each block.

use super::weights::BLOCK;
use crate::simd::Vector;

/// One block of one row.
#[repr(C)]
pub struct ActivationBlock {
    pub codes: [i8; BLOCK],
    pub scale: f32,
    /// What the weights' zero point takes from the block's products: the sum of its real values,
    /// times minus that zero point. Where that varies, it is taken as 1 here.
    pub correction: f32,
}

/// A block whose greatest magnitude is below this counts as zeros, since its inverse could
/// overflow.
const SMALLEST: f32 = 1e-35;

/// Quantizes `count` blocks.
///
/// # Safety
/// `from` must be readable for that many blocks of floats, and `to` writable for that many.
#[inline(always)]
pub unsafe fn quantize<V: Vector>(
    from: *const f32,
    to: *mut ActivationBlock,
    count: usize,
    zero_point: f32,
) {
    let vectors = BLOCK / V::LANES;
    for block in 0..count {
        let from = from.add(block * BLOCK);
        let mut greatest = V::zero();
        for vector in 0..vectors {
            greatest = greatest.at_least(V::load(from.add(vector * V::LANES)).abs());
        }
        let greatest = greatest.greatest_lane();
        let inverse = V::splat(if greatest > SMALLEST {
            127.0 / greatest
        } else {
            0.0
        });

        // Four vectors make one of bytes. NaN and infinity leave a sum that is NaN.
        let to = to.add(block);
        let mut sum = V::zero();
        for first in (0..vectors).step_by(4) {
            let mut rounded = [V::zero(); 4];
            for vector in 0..vectors.min(4) {
                rounded[vector] =
                    (V::load(from.add((first + vector) * V::LANES)) * inverse).round();
                sum = sum + rounded[vector];
            }
            let codes = V::round_to_bytes(rounded, 128).xor(V::splat_byte(0x80));
            codes.store_bytes_up_to(
                (&raw mut (*to).codes).cast::<u8>().add(first * V::LANES),
                BLOCK,
            );
        }
        let scale = greatest * (1.0 / 127.0);
        (*to).scale = scale;
        (*to).correction = -zero_point * sum.sum() * scale;
    }
}
