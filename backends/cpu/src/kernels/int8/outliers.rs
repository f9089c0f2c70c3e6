//! Narrows inputs to seven bits, which doubles what the weights of a 16-bit sum may add up to.
//!
//! A quantizer's range is set by rare extremes, so about 99 inputs in 100 lie in the half of it
//! that is nearest the zero point. The tiles get each input clamped to that half. What the clamping
//! took from the few *outliers* is multiplied afterwards, so the result is exact for any input, and
//! only the time depends on it.

use super::weights::Quads;
use super::word_tile::{split_signed, split_unsigned};
use super::{PANEL, QUAD, splat_quad};
use crate::kernels::Rows;
use crate::simd::WordVector;

pub const GREATEST_NARROWED: u8 = 127;
/// An [`Outlier`] can name no more steps.
pub const MAX_STEPS: usize = 1 << 24;

/// Four inputs of which clamping changed any: the row in the top byte, and the step below it.
#[derive(Clone, Copy)]
pub struct Outlier(u32);

impl Outlier {
    pub fn row(self) -> usize {
        self.0 as usize / MAX_STEPS
    }

    fn step(self) -> usize {
        self.0 as usize % MAX_STEPS
    }
}

/// A block of at most 256 rows of unsigned inputs, in both forms.
#[derive(Clone, Copy)]
pub struct Narrowed {
    pub whole: Rows<u8>,
    /// Each input, clamped, and less `base`.
    pub narrow: Rows<u8>,
    /// The least input that is not clamped.
    pub base: u8,
}

/// The least input of the half of the range around the zero point.
pub fn base_for(zero_point: u8) -> u8 {
    zero_point
        .saturating_sub(64)
        .min(u8::MAX - GREATEST_NARROWED)
}

/// Fills the narrow rows, lists the outliers row by row, and returns their number.
///
/// # Safety
/// Both forms must be valid for `rows` rows of `k_len` bytes, rounded up to whole vectors, and the
/// whole rows padded to that with zero points. `outliers` must be writable for every step of every
/// row.
#[inline(always)]
pub unsafe fn narrow<V: WordVector>(
    block: &Narrowed,
    rows: usize,
    k_len: usize,
    outliers: *mut Outlier,
) -> usize {
    let base = V::splat_byte(block.base);
    let ones = V::splat_byte(u8::MAX);
    let inverted_top = V::splat_byte(!(block.base + GREATEST_NARROWED));
    let mut count = 0;
    for row in 0..rows {
        for k in (0..k_len).step_by(V::BYTES) {
            let inputs = V::load(block.whole.at(row, k).cast());
            // The lesser of two bytes is the inverse of the greater of their inverses.
            let clamped = inputs
                .maximum_u8(base)
                .xor(ones)
                .maximum_u8(inverted_top)
                .xor(ones);
            clamped.sub_i32(base).store(block.narrow.at(row, k).cast());

            let mut changed = clamped.lanes_unlike(inputs);
            while changed != 0 {
                let step = k / QUAD + changed.trailing_zeros() as usize;
                outliers
                    .add(count)
                    .write(Outlier((row * MAX_STEPS + step) as u32));
                count += 1;
                changed &= changed - 1;
            }
        }
    }
    count
}

/// Adds the products of what clamping took from the outliers.
///
/// # Safety
/// Each outlier must be a row and a step of the block. `weights` must have a row of steps for each
/// of `panels`. `sums` must be valid for `panels * PANEL` columns of each outlier's row.
#[inline(always)]
pub unsafe fn add_remainders<V: WordVector>(
    block: &Narrowed,
    outliers: &[Outlier],
    weights: Rows<Quads>,
    panels: usize,
    sums: Rows,
) {
    let base = V::splat_bits(i32::from(block.base) * 0x1_0001);
    for outlier in outliers {
        let row = outlier.row();
        let step = outlier.step();
        let whole = split_unsigned(splat_quad::<V>(block.whole.at(row, step * QUAD)), base);
        let narrow = split_unsigned(
            splat_quad::<V>(block.narrow.at(row, step * QUAD)),
            V::zero(),
        );
        let remainders = [whole[0].sub_i16(narrow[0]), whole[1].sub_i16(narrow[1])];
        for panel in 0..panels {
            for column in (0..PANEL).step_by(V::LANES) {
                let [even, odd] =
                    split_signed(V::load(weights.at(panel, step).cast::<f32>().add(column)));
                let sum = sums.at(row, panel * PANEL + column);
                V::load(sum)
                    .add_i32(remainders[0].dot2(even).add_i32(remainders[1].dot2(odd)))
                    .store(sum);
            }
        }
    }
}
