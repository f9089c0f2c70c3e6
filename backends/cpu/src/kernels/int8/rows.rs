//! Brings the taps of a block of windows together, into rows of the form that a kernel multiplies.

use std::ops::Range;

use super::word_tile::split_unsigned;
use crate::kernels::Rows;
use crate::kernels::conv::Geometry;
use crate::simd::{CACHE_LINE, MAX_LANES, Vector, WordVector};

/// The bytes in the widest vector.
pub const MAX_BYTES: usize = 4 * MAX_LANES;

/// The bytes from one staged row to the next, and the bytes to its second half, or 0 if it has
/// none. That half holds the odd words, or the whole inputs behind narrowed ones.
pub fn layout(k_len: usize, has_halves: bool) -> (usize, usize) {
    let padded = k_len.next_multiple_of(MAX_BYTES);
    let second_half = if has_halves { padded } else { 0 };
    // An odd number of cache lines spreads the rows over the cache's sets.
    let cache_lines = (second_half + padded + MAX_BYTES).div_ceil(CACHE_LINE) | 1;
    (cache_lines * CACHE_LINE, second_half)
}

/// Some windows of an image, and some channels of each of their taps.
pub struct Windows<'a> {
    pub geometry: &'a Geometry<u8>,
    /// Just beyond the image's last byte. The pixel of padding has a vector's room after it.
    pub image_end: *const u8,
    pub pixels: Range<usize>,
    pub channels: Range<usize>,
}

/// Copies the windows into rows, with an exclusive or of `flip`, and follows each with a vector of
/// `filler`.
///
/// # Safety
/// `channels` must not be empty. The image must be readable up to `image_end`, and the pixel of
/// padding for a vector beyond its channels. For each window, `to` must have a row of all taps'
/// channels and one vector more, and `table` room for a pointer.
#[inline(always)]
pub unsafe fn gather<V: Vector>(
    windows: &Windows<'_>,
    flip: u8,
    filler: u8,
    to: Rows<u8>,
    table: *mut *const u8,
) {
    let geometry = windows.geometry;
    let image_end = windows.image_end;
    let rows = windows.pixels.len();
    let first_channel = windows.channels.start;
    let depth = windows.channels.len();
    let flip = V::splat_byte(flip);
    let last = (depth - 1) / V::BYTES * V::BYTES;
    for tap in 0..geometry.taps() {
        geometry.list_taps(windows.pixels.clone(), tap..tap + 1, table);
        for row in 0..rows {
            let from = (*table.add(row)).add(first_channel);
            let to = to.at(row, tap * depth);
            let mut at = 0;
            while at < last {
                V::load(from.add(at).cast())
                    .xor(flip)
                    .store(to.add(at).cast());
                at += V::BYTES;
            }
            // What is copied beyond this tap is written over by the next.
            let can_read_on =
                !V::HAS_MASKS && image_end.addr().wrapping_sub(from.addr() + last) >= V::BYTES;
            let bytes = V::load_bytes_up_to(
                from.add(last),
                if can_read_on { V::BYTES } else { depth - last },
            );
            bytes.xor(flip).store(to.add(last).cast());
        }
    }
    for row in 0..rows {
        V::splat_byte(filler).store(to.at(row, geometry.taps() * depth).cast());
    }
}

/// Writes the sum of each gathered row's inputs, less their zero point. `flip` makes them unsigned.
///
/// # Safety
/// `rows` must be `count` rows as [`gather`] leaves them, with the zero point as their filler. `to`
/// must be writable for `count` integers.
#[inline(always)]
pub unsafe fn total<V: Vector>(
    rows: Rows<u8>,
    (count, k_len): (usize, usize),
    flip: u8,
    zero_point: u8,
    to: *mut i32,
) {
    let zero_points = (k_len.next_multiple_of(V::BYTES) as i32).wrapping_mul(zero_point.into());
    for row in 0..count {
        let mut sums = V::zero();
        for at in (0..k_len).step_by(V::BYTES) {
            sums = sums.add_i32(
                V::load(rows.at(row, at).cast())
                    .xor(V::splat_byte(flip))
                    .sum_bytes(),
            );
        }
        *to.add(row) = sums.sum_i32().wrapping_sub(zero_points);
    }
}

/// Widens rows of unsigned bytes to their even and their odd words, less the zero point. The bytes
/// lie where the odd words will. Writes for each row the sum of each even word times the next.
///
/// # Safety
/// Each of `count` rows must be valid for `k_len` bytes, rounded up to whole vectors, both at its
/// start and at `odd_offset`. The bytes must be padded with the zero point. `terms` must be
/// writable for `count` integers.
#[inline(always)]
pub unsafe fn split<V: WordVector>(
    rows: Rows<u8>,
    (count, k_len): (usize, usize),
    odd_offset: usize,
    zero_point: u8,
    terms: *mut i32,
) {
    let zero_point = V::splat_bits(i32::from(zero_point) * 0x1_0001);
    for row in 0..count {
        let mut term = V::zero();
        for at in (0..k_len).step_by(V::BYTES) {
            let [even, odd] =
                split_unsigned(V::load(rows.at(row, odd_offset + at).cast()), zero_point);
            even.store(rows.at(row, at).cast());
            odd.store(rows.at(row, odd_offset + at).cast());
            term = term.add_i32(even.dot2(odd));
        }
        *terms.add(row) = term.sum_i32();
    }
}
