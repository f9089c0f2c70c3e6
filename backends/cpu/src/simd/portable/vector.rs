//! Four lanes in a plain array, which the compiler vectorises as far as the target's baseline
//! allows.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use crate::simd::{Lanewise, Vector, operators};

const LANES: usize = 4;

#[derive(Clone, Copy)]
pub struct Portable(pub(super) [f32; LANES]);

/// An expression of each lane of the named vectors. Written out, it compiles several times faster
/// than a closure.
macro_rules! lanes {
    ($($name:ident = $vector:expr),+ => $lane:expr) => {
        lanes!(@each ($($name = $vector),+) $lane; 0 1 2 3)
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
    const LANES: usize = LANES;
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
        Self(from_fn(|lane| {
            if lane < count {
                from.add(lane).read_unaligned()
            } else {
                0.0
            }
        }))
    }

    #[inline(never)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        let lanes = self.0.as_ptr().cast::<u8>();
        lanes.copy_to_nonoverlapping(to.cast(), count * size_of::<f32>());
    }

    #[inline(never)]
    unsafe fn load_f16(from: *const u16) -> Self {
        Self(from_fn(|lane| {
            f16::from_bits(*from.add(lane)).to_f32_const()
        }))
    }

    #[inline(never)]
    unsafe fn store_f16(self, to: *mut u16) {
        to.cast::<[u16; LANES]>()
            .write(self.0.map(|x| f16::from_f32_const(x).to_bits()));
    }

    #[inline]
    unsafe fn widen_bytes(from: *const u8) -> Self {
        Self(
            from.cast::<[u8; LANES]>()
                .read()
                .map(|byte| f32::from_bits(byte.into())),
        )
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
        (x[0] + x[2]) + (x[1] + x[3])
    }

    #[inline]
    fn greatest_lane(self) -> f32 {
        let x = self.0;
        x[0].max(x[2]).max(x[1].max(x[3]))
    }

    #[inline(never)]
    unsafe fn store_sums(vectors: [Self; 8], to: *mut f32) {
        to.cast::<[f32; 8]>().write(vectors.map(Self::sum));
    }

    #[inline(never)]
    unsafe fn transpose_8x8(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for index in 0..64 {
            let row = index / 8;
            let column = index % 8;
            *to.add(column * to_stride + row) = *from.add(row * from_stride + column);
        }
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
        self.0
            .iter()
            .fold(0, |sum, lane| sum.wrapping_add(lane.to_bits() as i32))
    }

    #[inline]
    fn maximum_u8(self, other: Self) -> Self {
        let [a, b]: [[u8; 4 * LANES]; 2] = cast([self.0, other.0]);
        Self(cast::<[u8; 4 * LANES], _>(from_fn(|k| a[k].max(b[k]))))
    }

    #[inline(never)]
    fn round_to_bytes(floats: [Self; 4], zero_point: u8) -> Self {
        let floats: [f32; 4 * LANES] = cast(floats.map(|vector| vector.0));
        Self(cast(floats.map(|x| {
            (x.round_ties_even() + f32::from(zero_point)) as u8
        })))
    }
}
