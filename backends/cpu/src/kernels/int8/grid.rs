//! The real numbers that a byte can stand for, and conversions to and from them.

use crate::simd::math::ROUNDER;
use crate::simd::{LANES, Vector};

/// A float of this size has an integer in its lowest bits, so setting those bits converts.
const TWO_TO_23: f32 = 8_388_608.0;

/// `real = scale * (byte - zero_point)`, with a positive scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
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

/// Rounds reals to the nearest point of a grid, ties to even.
#[derive(Clone, Copy)]
pub struct Encoder<V> {
    inverse: V,
    low: V,
    high: V,
    zero_point: V,
}

impl Grid {
    pub const UNSIGNED: Self = Self { scale: 1.0, zero_point: 0, flip: 0 };

    /// The zero point as the bytes spell it.
    pub fn zero_byte(self) -> u8 {
        self.zero_point ^ self.flip
    }

    #[inline(always)]
    pub unsafe fn decoder<V: Vector>(self) -> Decoder<V> {
        let bits = V::splat_bits((TWO_TO_23.to_bits() | u32::from(self.flip)) as i32);
        Decoder { bits, offset: V::splat(TWO_TO_23 + f32::from(self.zero_point)) }
    }

    /// An encoder that first clamps to these reals.
    #[inline(always)]
    pub unsafe fn encoder<V: Vector>(self, (low, high): (f32, f32)) -> Encoder<V> {
        let (inverse, zero) = (self.scale.recip(), f32::from(self.zero_point));
        let bound = |real: f32| (real * inverse).max(-zero).min(255.0 - zero);
        Encoder {
            inverse: V::splat(inverse),
            low: V::splat(bound(low)),
            high: V::splat(bound(high)),
            zero_point: V::splat_bits(self.zero_byte().into()),
        }
    }
}

impl<V: Vector> Decoder<V> {
    #[inline(always)]
    pub fn steps(self, bytes: V) -> V {
        bytes.xor(self.bits) - self.offset
    }
}

impl<V: Vector> Encoder<V> {
    #[inline(always)]
    fn clamped_steps(self, real: V) -> V {
        (real * self.inverse).at_least(self.low).at_most(self.high)
    }

    /// The distance from the zero point.
    #[inline(always)]
    pub fn steps(self, real: V) -> V {
        self.clamped_steps(real).round()
    }

    /// A lane whose lowest byte is the result.
    #[inline(always)]
    pub fn byte(self, real: V) -> V {
        as_byte(self.clamped_steps(real)).add_i32(self.zero_point)
    }
}

/// Rounds lanes of at most 2²² either way, to lanes whose lowest byte is that of the integer.
#[inline(always)]
pub fn as_byte<V: Vector>(x: V) -> V {
    x + x.all(ROUNDER)
}

/// Eight bytes, or `remaining` if that is fewer, each in a lane.
#[inline(always)]
pub unsafe fn load_bytes<V: Vector>(from: *const u8, remaining: usize) -> V {
    if remaining >= LANES {
        return V::from_bytes(from.cast::<[u8; LANES]>().read());
    }
    let mut bits = 0;
    for k in 0..remaining {
        bits |= u64::from(*from.add(k)) << (8 * k);
    }
    V::from_bytes(u64::to_le_bytes(bits))
}

/// Stores the lowest bytes of sixteen lanes, or of `remaining` if that is fewer.
#[inline(always)]
pub unsafe fn store_bytes<V: Vector>(pair: [V; 2], to: *mut u8, remaining: usize) {
    let bytes = V::low_bytes(pair);
    if remaining >= bytes.len() {
        to.cast::<[u8; 2 * LANES]>().write(bytes);
    } else {
        copy_short(bytes.as_ptr(), to, remaining);
    }
}

/// Copies a few bytes in pieces that overlap, which takes less time than a call.
#[inline(always)]
pub unsafe fn copy_short(from: *const u8, to: *mut u8, count: usize) {
    macro_rules! by {
        ($($width:literal)*) => {$(
            if count >= $width {
                let mut at = 0;
                while $width == 32 && at + 2 * $width < count {
                    to.add(at + $width).cast::<[u8; $width]>().write(from.add(at + $width).cast::<[u8; $width]>().read());
                    at += $width;
                }
                for at in [0, count - $width] {
                    to.add(at).cast::<[u8; $width]>().write(from.add(at).cast::<[u8; $width]>().read());
                }
                return;
            }
        )*};
    }
    by!(32 16 8 4 2 1);
}
