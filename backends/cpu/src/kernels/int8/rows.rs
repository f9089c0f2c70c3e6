//! Copies the taps of a block of windows together, into rows of the form that a method multiplies.

use std::ops::Range;

use super::grid::copy_short;
use super::word_tile::split_unsigned;
use super::{Grid, VECTOR_BYTES};
use crate::kernels::Rows;
use crate::kernels::conv::Geometry;
use crate::simd::Vector;

/// A block of rows in a thread's scratch.
#[derive(Clone, Copy)]
pub struct Staged {
    /// Unsigned bytes, followed by the zero point up to a whole vector. As words, they are less the zero point.
    pub inputs: Rows<u8>,
    /// The bytes from the even lines to the odd ones, or 0 if the rows stay bytes.
    pub odd_offset: usize,
    /// For each row of words, the sum of each even line times the next.
    pub terms: *mut i32,
    /// For each row, the sum of its inputs less their zero point; null if nobody needs it.
    pub totals: *mut i32,
    /// Room for a pointer for each row.
    pub table: *mut *const u8,
}

/// The bytes from one row to the next, and from its even lines to its odd ones.
pub fn layout(lines: usize, as_words: bool) -> (usize, usize) {
    let padded = lines.next_multiple_of(VECTOR_BYTES);
    let odd_offset = if as_words { padded } else { 0 };
    // An odd number of lines of the cache spreads the rows over its sets.
    (((odd_offset + padded + VECTOR_BYTES).div_ceil(64) | 1) * 64, odd_offset)
}

/// Stages the windows of these pixels, and of each tap the `channels`.
#[inline(always)]
pub unsafe fn stage<V: Vector>(
    geometry: &Geometry<u8>,
    grid: Grid,
    pixels: Range<usize>,
    channels: Range<usize>,
    staged: &Staged,
) {
    let Staged { inputs, odd_offset, terms, totals, table } = *staged;
    let (depth, taps, bytes) = (channels.len(), geometry.taps(), inputs.from(0, odd_offset));
    for tap in 0..taps {
        geometry.list_taps(pixels.clone(), tap..tap + 1, table);
        for row in 0..pixels.len() {
            copy_short((*table.add(row)).add(channels.start), bytes.at(row, tap * depth), depth);
        }
    }
    let (flip, filler) = (V::splat_byte(grid.flip), V::splat_byte(grid.zero_byte()));
    let (zero_point, ones) = (V::splat_bits(i32::from(grid.zero_point) * 0x1_0001), V::splat_bits(0x1_0001));
    let lines = taps * depth;
    for row in 0..pixels.len() {
        filler.store(bytes.at(row, lines).cast());
    }
    if odd_offset == 0 && grid.flip == 0 && totals.is_null() {
        return;
    }
    for row in 0..pixels.len() {
        let (mut term, mut total) = (V::zero(), V::zero());
        for at in (0..lines).step_by(VECTOR_BYTES) {
            let unsigned = V::load(bytes.at(row, at).cast()).xor(flip);
            let [even, odd] = split_unsigned(unsigned, zero_point);
            if odd_offset == 0 {
                unsigned.store(bytes.at(row, at).cast());
            } else {
                even.store(inputs.at(row, at).cast());
                odd.store(bytes.at(row, at).cast());
                term = term.add_i32(even.dot2(odd));
            }
            if !totals.is_null() {
                total = total.add_i32(even.add_i16(odd).dot2(ones));
            }
        }
        *terms.add(row) = term.sum_i32();
        if !totals.is_null() {
            *totals.add(row) = total.sum_i32();
        }
    }
}
