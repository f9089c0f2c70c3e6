//! Plain arrays, which the compiler vectorises as far as the target's baseline allows.

use std::array::from_fn;

use bytemuck::{Pod, cast};
use half::f16;

use super::{LANES, Lanewise, Vector, operators};

#[derive(Clone, Copy)]
pub struct Portable([f32; LANES]);

/// An expression of each lane of the named vectors. Written out, it compiles several times faster than a closure.
macro_rules! lanes {
    ($($name:ident = $vector:expr),+ => $lane:expr) => {
        lanes!(@each ($($name = $vector),+) $lane; 0 1 2 3 4 5 6 7)
    };
    (@each $bindings:tt $lane:expr; $($index:tt)+) => {
        Portable([$(lanes!(@one $index $bindings $lane)),+])
    };
    (@one $index:tt ($($name:ident = $vector:expr),+) $lane:expr) => {{
        $(let $name = $vector.0[$index];)+
        $lane
    }};
}

macro_rules! bitwise {
    ($($name:ident = $vector:expr),+ => $bits:expr) => {
        lanes!($($name = $vector),+ => {
            $(let $name = $name.to_bits();)+
            f32::from_bits($bits)
        })
    };
}

impl Portable {
    /// A function of each pair of elements, where the lanes are read as `N` elements of type `T`.
    #[inline]
    fn zip_as<T: Pod, const N: usize>(self, other: Self, function: impl Fn(T, T) -> T) -> Self
    where
        [T; N]: Pod,
    {
        let (mut a, b): ([T; N], [T; N]) = (cast(self.0), cast(other.0));
        for k in 0..N {
            a[k] = function(a[k], b[k]);
        }
        Self(cast(a))
    }
}

const TRUE: f32 = f32::from_bits(u32::MAX);

operators! {
    Portable, |x, y|
    Add add lanes!(a = x, b = y => a + b);
    Sub sub lanes!(a = x, b = y => a - b);
    Mul mul lanes!(a = x, b = y => a * b);
    Div div lanes!(a = x, b = y => a / b);
}

impl Lanewise for Portable {
    #[inline]
    fn all(self, value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline]
    fn at_least(self, bound: Self) -> Self {
        lanes!(x = self, bound = bound => if bound > x { bound } else { x })
    }

    #[inline]
    fn at_most(self, bound: Self) -> Self {
        lanes!(x = self, bound = bound => if bound < x { bound } else { x })
    }

    #[inline(never)]
    fn round(self) -> Self {
        Self(self.0.map(f32::round_ties_even))
    }

    #[inline(never)]
    fn floor(self) -> Self {
        Self(self.0.map(f32::floor))
    }

    #[inline]
    fn less(self, other: Self) -> Self {
        lanes!(a = self, b = other => if a < b { TRUE } else { 0.0 })
    }

    #[inline]
    fn equal(self, other: Self) -> Self {
        lanes!(a = self, b = other => if a == b { TRUE } else { 0.0 })
    }

    #[inline]
    fn select(self, yes: Self, no: Self) -> Self {
        no.xor(no.xor(yes).and(self))
    }

    #[inline]
    fn and(self, other: Self) -> Self {
        bitwise!(a = self, b = other => a & b)
    }

    #[inline]
    fn or(self, other: Self) -> Self {
        bitwise!(a = self, b = other => a | b)
    }

    #[inline]
    fn xor(self, other: Self) -> Self {
        bitwise!(a = self, b = other => a ^ b)
    }

    #[inline]
    fn shift_left<const BITS: i32>(self) -> Self {
        bitwise!(a = self => a << BITS)
    }

    #[inline]
    fn shift_right<const BITS: i32>(self) -> Self {
        bitwise!(a = self => a >> BITS)
    }

    #[inline]
    fn add_i32(self, other: Self) -> Self {
        bitwise!(a = self, b = other => a.wrapping_add(b))
    }

    #[inline]
    fn i32_to_float(self) -> Self {
        lanes!(a = self => a.to_bits() as i32 as f32)
    }
}

impl Vector for Portable {
    // Its lanes are separate chains already.
    const INTERLEAVES: bool = false;

    #[inline]
    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline]
    unsafe fn load(from: *const f32) -> Self {
        Self(from.cast::<[f32; LANES]>().read_unaligned())
    }

    #[inline]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<[f32; LANES]>().write_unaligned(self.0);
    }

    #[inline(never)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        Self(from_fn(|lane| if lane < count { *from.add(lane) } else { 0.0 }))
    }

    #[inline(never)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        to.copy_from_nonoverlapping(self.0.as_ptr(), count);
    }

    #[inline(never)]
    unsafe fn load_f16(from: *const u16) -> Self {
        Self(from_fn(|lane| f16::from_bits(*from.add(lane)).to_f32_const()))
    }

    #[inline(never)]
    unsafe fn store_f16(self, to: *mut u16) {
        to.cast::<[u16; LANES]>().write(self.0.map(|x| f16::from_f32_const(x).to_bits()));
    }

    #[inline]
    unsafe fn from_bytes(bytes: [u8; LANES]) -> Self {
        Self(bytes.map(|byte| f32::from_bits(byte.into())))
    }

    #[inline]
    fn sqrt(self) -> Self {
        Self(self.0.map(f32::sqrt))
    }

    #[inline]
    fn less_or_equal(self, other: Self) -> Self {
        lanes!(a = self, b = other => if a <= b { TRUE } else { 0.0 })
    }

    #[inline]
    fn sum(self) -> f32 {
        let x = self.0;
        ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]))
    }

    #[inline(never)]
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        from_fn(|i| Self(from_fn(|j| rows[j].0[i])))
    }

    #[inline]
    fn mul_i32(self, other: Self) -> Self {
        bitwise!(a = self, b = other => a.wrapping_mul(b))
    }

    #[inline]
    fn sub_i32(self, other: Self) -> Self {
        bitwise!(a = self, b = other => a.wrapping_sub(b))
    }

    #[inline]
    fn sum_i32(self) -> i32 {
        self.0.iter().fold(0, |sum, lane| sum.wrapping_add(lane.to_bits() as i32))
    }

    #[inline]
    fn shift_right_i32<const BITS: i32>(self) -> Self {
        bitwise!(a = self => (a as i32 >> BITS) as u32)
    }

    #[inline]
    fn add_i16(self, other: Self) -> Self {
        self.zip_as::<i16, 16>(other, i16::wrapping_add)
    }

    #[inline]
    fn sub_i16(self, other: Self) -> Self {
        self.zip_as::<i16, 16>(other, i16::wrapping_sub)
    }

    #[inline]
    fn shift_left_i16<const BITS: i32>(self) -> Self {
        self.zip_as::<i16, 16>(self, |a, _| a << BITS)
    }

    #[inline]
    fn shift_right_i16<const BITS: i32>(self) -> Self {
        self.zip_as::<i16, 16>(self, |a, _| a >> BITS)
    }

    #[inline]
    fn dot2(self, other: Self) -> Self {
        bitwise!(a = self, b = other => {
            (i32::from(a as i16) * i32::from(b as i16)).wrapping_add((a as i32 >> 16) * (b as i32 >> 16)) as u32
        })
    }

    #[inline]
    fn maximum_u8(self, other: Self) -> Self {
        self.zip_as::<u8, 32>(other, u8::max)
    }

    #[inline]
    fn low_bytes(pair: [Self; 2]) -> [u8; 2 * LANES] {
        from_fn(|k| pair[k / LANES].0[k % LANES].to_bits() as u8)
    }

    #[inline(never)]
    fn dot4(self, inputs: Self, weights: Self) -> Self {
        self.add_i32(bitwise!(inputs = inputs, weights = weights => {
            let pairs = inputs.to_ne_bytes().into_iter().zip(weights.to_ne_bytes());
            pairs.map(|(input, weight)| i32::from(input) * i32::from(weight as i8)).sum::<i32>() as u32
        }))
    }
}
