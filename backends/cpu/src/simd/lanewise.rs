//! The operations that treat each lane alone, and several vectors as one for them.

use std::ops::{Add, Div, Mul, Sub};

use super::Vector;

/// 32-bit lanes, which are floats unless a method says otherwise. A mask has all bits of a lane set
/// or clear.
pub trait Lanewise:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// Another of these, with `value` in each lane.
    fn all(self, value: f32) -> Self;
    /// `self * factor + addend`, rounded once or twice.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The greater, or NaN where `self` is NaN. `bound` must not be NaN.
    fn at_least(self, bound: Self) -> Self;
    /// The lesser, or NaN where `self` is NaN. `bound` must not be NaN.
    fn at_most(self, bound: Self) -> Self;
    /// Rounds to the nearest integer, ties to even.
    fn round(self) -> Self;
    fn floor(self) -> Self;

    fn less(self, other: Self) -> Self;
    fn equal(self, other: Self) -> Self;
    /// `yes` where this mask is set, and `no` elsewhere.
    fn select(self, yes: Self, no: Self) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    /// Shifts the bits of each lane toward the sign.
    fn shift_left<const BITS: i32>(self) -> Self;
    /// Shifts the bits of each lane away from the sign, and fills with zeros.
    fn shift_right<const BITS: i32>(self) -> Self;

    /// Adds `i32` lanes, wrapping.
    fn add_i32(self, other: Self) -> Self;
    /// Converts `i32` lanes to floats.
    fn i32_to_float(self) -> Self;

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(self.all(f32::from_bits(0x7fff_ffff)))
    }

    #[inline(always)]
    fn negate(self) -> Self {
        self.xor(self.all(-0.0))
    }
}

/// Four vectors that take each step together. A polynomial is one long chain, and a processor looks
/// too few instructions ahead to overlap it with the next.
#[derive(Clone, Copy)]
pub struct Four<V>(pub [V; 4]);

macro_rules! for_each_vector {
    ($($method:ident $(<$bits:ident>)? ($($argument:ident),*);)*) => {$(
        #[inline(always)]
        fn $method$(<const $bits: i32>)?(self $(, $argument: Self)*) -> Self {
            let mut result = self;
            for k in 0..4 {
                result.0[k] = self.0[k].$method$(::<$bits>)?($($argument.0[k]),*);
            }
            result
        }
    )*};
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl<V: Vector> $name for Four<V> {
            type Output = Self;

            for_each_vector!($method(other););
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<V: Vector> Lanewise for Four<V> {
    #[inline(always)]
    fn all(self, value: f32) -> Self {
        Self([self.0[0].all(value); 4])
    }

    for_each_vector! {
        mul_add(factor, addend); at_least(bound); at_most(bound); round(); floor();
        less(other); equal(other); select(yes, no); and(other); or(other); xor(other);
        shift_left<BITS>(); shift_right<BITS>(); add_i32(other); i32_to_float();
    }
}
