//! The real numbers that a byte can stand for, and conversions to and from them.

use crate::simd::Vector;
use crate::simd::math::ROUNDER;

/// A float of this size has an integer in its lowest bits, so setting those bits converts.
const TWO_TO_23: f32 = 8_388_608.0;

/// `real = scale * (byte - zero_point)`, with a positive scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantParams {
    pub scale: f32,
    /// As an unsigned byte: 128 more, if the bytes are signed.
    pub zero_point: u8,
    /// What makes a byte unsigned by an exclusive or.
    pub flip: u8,
}

/// Turns bytes into their distance from the zero point.
#[derive(Clone, Copy)]
pub struct Decoder<V> {
    bits: V,
    offset: V,
}

/// Rounds reals to the nearest one that a byte can stand for, ties to even, and keeps them as
/// floats.
#[derive(Clone, Copy)]
pub struct Rounder<V> {
    inverse: V,
    /// The least and the greatest distance from the zero point, each plus [`ROUNDER`].
    low: V,
    high: V,
}

/// Rounds reals likewise, to bytes.
#[derive(Clone, Copy)]
pub struct Encoder<V> {
    inverse: V,
    /// As a distance from the zero point.
    high: V,
    low_bytes: V,
    flip: V,
    zero_point: u8,
}

impl QuantParams {
    pub const UNSIGNED: Self = Self {
        scale: 1.0,
        zero_point: 0,
        flip: 0,
    };

    /// The zero point as it is stored: signed, if the bytes are.
    pub fn zero_byte(self) -> u8 {
        self.zero_point ^ self.flip
    }

    /// # Safety
    /// The processor must have the instructions of `V`.
    #[inline(always)]
    pub unsafe fn decoder<V: Vector>(self) -> Decoder<V> {
        let bits = V::splat_bits((TWO_TO_23.to_bits() | u32::from(self.flip)) as i32);
        Decoder {
            bits,
            offset: V::splat(TWO_TO_23 + f32::from(self.zero_point)),
        }
    }

    /// # Safety
    /// The processor must have the instructions of `V`.
    #[inline(always)]
    pub unsafe fn rounder<V: Vector>(self) -> Rounder<V> {
        let low = ROUNDER - f32::from(self.zero_point);
        Rounder {
            inverse: V::splat(self.scale.recip()),
            low: V::splat(low),
            high: V::splat(low + 255.0),
        }
    }

    /// An encoder that first clamps to these reals.
    ///
    /// # Safety
    /// The processor must have the instructions of `V`.
    #[inline(always)]
    pub unsafe fn encoder<V: Vector>(self, (low, high): (f32, f32)) -> Encoder<V> {
        let inverse = self.scale.recip();
        let zero = f32::from(self.zero_point);
        let bound = |real: f32| (real * inverse).max(-zero).min(255.0 - zero);
        // If the bounds cross, the upper one wins.
        let low_byte = bound(low).min(bound(high)) + ROUNDER - ROUNDER + zero;
        Encoder {
            inverse: V::splat(inverse),
            high: V::splat(bound(high)),
            low_bytes: V::splat_byte(low_byte as u8),
            flip: V::splat_byte(self.flip),
            zero_point: self.zero_point,
        }
    }
}

impl<V: Vector> Decoder<V> {
    /// The distance from the zero point of the byte at the low end of each lane, as a float.
    #[inline(always)]
    pub fn steps(self, bytes: V) -> V {
        bytes.xor(self.bits) - self.offset
    }
}

impl<V: Vector> Rounder<V> {
    /// The distance from the zero point.
    #[inline(always)]
    pub fn steps(self, real: V) -> V {
        let rounder = real.all(ROUNDER);
        real.mul_add(self.inverse, rounder)
            .at_least(self.low)
            .at_most(self.high)
            - rounder
    }
}

impl<V: Vector> Encoder<V> {
    /// The bytes of up to four vectors, in order.
    #[inline(always)]
    pub fn bytes<const WIDE: usize>(self, reals: [V; WIDE]) -> V {
        let mut steps = [self.high; 4];
        for j in 0..WIDE {
            steps[j] = (reals[j] * self.inverse).at_most(self.high);
        }
        V::round_to_bytes(steps, self.zero_point)
            .maximum_u8(self.low_bytes)
            .xor(self.flip)
    }
}

/// Four vectors of floats, or the `remaining` ones and zeros.
///
/// # Safety
/// `from` must be readable for `remaining.min(4 * V::LANES)` floats.
#[inline(always)]
pub unsafe fn load_strip<V: Vector>(from: *const f32, remaining: usize) -> [V; 4] {
    load_floats(from, remaining)
}

/// As [`load_strip`], for any number of vectors.
///
/// # Safety
/// `from` must be readable for `remaining.min(WIDE * V::LANES)` floats.
#[inline(always)]
pub unsafe fn load_floats<V: Vector, const WIDE: usize>(
    from: *const f32,
    remaining: usize,
) -> [V; WIDE] {
    let mut floats = [V::zero(); WIDE];
    for j in 0..WIDE {
        floats[j] = V::load_up_to(
            from.wrapping_add(j * V::LANES),
            remaining.saturating_sub(j * V::LANES),
        );
    }
    floats
}
