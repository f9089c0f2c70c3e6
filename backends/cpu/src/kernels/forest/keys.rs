//! Turns every test of a branch into one subtraction and one comparison of integers.
//!
//! A float's *key* is an integer in the same order. NaN has the least key, which lies next to both
//! infinities if keys wrap around. So whatever a threshold lets pass is one range of keys, with or
//! without missing values.

use std::ops::{Add, BitAnd, BitOr};

use tindra_ir::Element;

/// `f32` or `f64`.
pub trait Feature: Element + Add<Output = Self> + PartialEq + Default + Into<f64> {
    type Key: Key;

    fn key(self) -> Self::Key;
    fn nearest(number: f64) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

/// The signed integer that is as wide as a [`Feature`].
pub trait Key:
    Copy
    + Ord
    + Default
    + Send
    + Sync
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + From<i32>
    + 'static
{
    const MIN: Self;
    const MAX: Self;
    const BITS: usize;

    /// Both wrap.
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn index(self) -> usize;
    /// A word with these bits set.
    fn mask(bits: std::ops::Range<usize>) -> Self;
    fn first_clear_bit(self) -> usize;
}

macro_rules! features {
    ($($float:ident $key:ident,)*) => {$(
        impl Feature for $float {
            type Key = $key;

            #[inline(always)]
            fn key(self) -> $key {
                // Adding 0 turns -0 into 0.
                let bits = (self + 0.0).to_bits().cast_signed();
                let ordered = if bits < 0 { bits ^ $key::MAX } else { bits };
                if self.is_nan() { $key::MIN } else { ordered }
            }

            fn nearest(number: f64) -> Self {
                number as Self
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }

        impl Key for $key {
            const MIN: Self = $key::MIN;
            const MAX: Self = $key::MAX;
            const BITS: usize = $key::BITS as usize;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }

            #[inline(always)]
            fn index(self) -> usize {
                self as usize
            }

            fn mask(bits: std::ops::Range<usize>) -> Self {
                bits.fold(0, |mask, bit| mask | 1 << bit)
            }

            #[inline(always)]
            fn first_clear_bit(self) -> usize {
                self.trailing_ones() as usize
            }
        }
    )*};
}

features! {
    f32 i32,
    f64 i64,
}

/// A range of keys, which may wrap around.
#[derive(Clone, Copy)]
pub struct KeyRange<K> {
    /// Moves its first key to the least integer.
    pub shift: K,
    /// Where that moves its last key.
    pub limit: K,
}

impl<K: Key> KeyRange<K> {
    pub fn new(first: K, last: K) -> Self {
        let shift = K::MIN.minus(first);
        Self {
            shift,
            limit: last.plus(shift),
        }
    }

    #[inline(always)]
    pub fn lacks(self, key: K) -> bool {
        key.plus(self.shift) > self.limit
    }
}

/// The least key of the floats that are at least `number`, and the greatest of those that are at
/// most that. They are equal if the type holds the number, which must not be NaN.
pub fn bounds<F: Feature>(number: f64) -> (F::Key, F::Key) {
    let nearest = F::nearest(number);
    let key = nearest.key();
    let steps = |is_beyond: bool| F::Key::from(i32::from(is_beyond));
    (
        key.plus(steps(nearest.into() < number)),
        key.minus(steps(nearest.into() > number)),
    )
}
