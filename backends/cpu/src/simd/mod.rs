//! One trait of eight-lane operations, with a file for each instruction set.
//!
//! A kernel is written once, generic over [`Vector`] and `#[inline(always)]`. [`dispatch!`] inlines it into a function
//! that has the instruction set's features, which is what lets the intrinsics inline in turn.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]

#[cfg(target_arch = "x86_64")]
pub mod avx2;
mod lanewise;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

pub use lanewise::{Four, Lanewise};

/// The lanes of a [`Vector`].
pub const LANES: usize = 8;

/// A set of vector instructions that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(pub(crate) Isa);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx2 {
        is_half_width: bool,
    },
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Isa {
    /// Whether [`Vector::dot4`] is exact for any weights, and several times as fast as a product of 16-bit numbers.
    pub fn has_byte_dot_product(self) -> bool {
        cfg!(target_arch = "aarch64") && self != Self::Portable
    }

    /// Whether a load costs as much as arithmetic, unless it is an operand of that.
    pub fn favours_memory_operands(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 { is_half_width } => is_half_width,
            _ => false,
        }
    }

    /// The same instructions as tuned for other processors.
    #[cfg(test)]
    pub fn retuned(self) -> Option<Self> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 { is_half_width } => Some(Self::Avx2 { is_half_width: !is_half_width }),
            _ => None,
        }
    }
}

impl InstructionSet {
    /// Those that can run here, the fastest first. The last is always the portable one.
    pub fn available() -> Vec<Self> {
        let mut sets = Vec::new();
        #[cfg(target_arch = "x86_64")]
        sets.extend(avx2::is_available().then(|| Self(Isa::Avx2 { is_half_width: avx2::is_half_width() })));
        #[cfg(target_arch = "aarch64")]
        sets.extend(neon::is_available().then_some(Self(Isa::Neon)));
        sets.push(Self(Isa::Portable));
        sets
    }

    /// `avx2`, `neon` or `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 { .. } => "avx2",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => "neon",
            Isa::Portable => "portable",
        }
    }
}

/// Calls a function whose first generic parameter is a [`Vector`], with the vector of `isa`. It is unsafe to use.
///
/// Each use declares entry points of its own, so that each kernel's code is compiled with its module, in parallel.
macro_rules! dispatch {
    ($isa:expr, $function:ident $(::<$($constant:tt),+>)? ($($argument:expr),* $(,)?)) => {{
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma,f16c"))]
        #[cfg_attr(target_arch = "aarch64", target_feature(enable = "neon,dotprod"))]
        #[inline(never)]
        #[allow(dead_code)]
        unsafe fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        #[inline(never)]
        fn plainly<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2 { .. } => with_features(
                #[inline(always)]
                move || $function::<$crate::simd::avx2::Avx2 $($(, $constant)+)?>($($argument),*),
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon => with_features(
                #[inline(always)]
                move || $function::<$crate::simd::neon::Neon $($(, $constant)+)?>($($argument),*),
            ),
            $crate::simd::Isa::Portable => plainly(
                #[inline(always)]
                move || $function::<$crate::simd::portable::Portable $($(, $constant)+)?>($($argument),*),
            ),
        }
    }};
}

pub(crate) use dispatch;

/// Eight lanes.
///
/// # Safety of the unsafe methods
/// Making a vector asserts that the processor has its instructions; all others are then safe. Pointers need no
/// alignment beyond their type's, and must be valid for the lanes that are touched.
pub trait Vector: Lanewise {
    /// Whether long formulas are faster on [`Four`] of these.
    const INTERLEAVES: bool = true;
    /// What [`Self::dot4`] subtracts from each unsigned byte before it multiplies.
    const DOT_BIAS: i32 = 0;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// Widens eight half-precision floats.
    unsafe fn load_f16(from: *const u16) -> Self;
    /// Rounds to eight half-precision floats.
    unsafe fn store_f16(self, to: *mut u16);
    /// Each byte in the low end of a lane.
    unsafe fn from_bytes(bytes: [u8; LANES]) -> Self;

    /// Loads the first `count` lanes, at most eight, and zeroes the rest.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; LANES];
        from.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
        Self::load(lanes.as_ptr())
    }

    /// Stores the first `count` lanes, fewer than eight.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        to.copy_from_nonoverlapping(self.to_array().as_ptr(), count);
    }

    /// Loads eight lanes, or `remaining` if that is fewer.
    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, remaining: usize) -> Self {
        if remaining >= LANES { Self::load(from) } else { Self::load_first(from, remaining) }
    }

    /// Stores eight lanes, or `remaining` if that is fewer.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, remaining: usize) {
        if remaining >= LANES { self.store(to) } else { self.store_first(to, remaining) }
    }

    #[inline(always)]
    unsafe fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    unsafe fn splat_bits(bits: i32) -> Self {
        Self::splat(f32::from_bits(bits as u32))
    }

    /// The same byte 32 times.
    #[inline(always)]
    unsafe fn splat_byte(byte: u8) -> Self {
        Self::splat_bits(i32::from_ne_bytes([byte; 4]))
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        let mut lanes = [0.0; LANES];
        // SAFETY: the array has eight lanes.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    fn sqrt(self) -> Self;
    fn less_or_equal(self, other: Self) -> Self;
    /// The sum of the lanes.
    fn sum(self) -> f32;
    /// Lane `j` of vector `i` becomes lane `i` of vector `j`.
    fn transpose(rows: [Self; LANES]) -> [Self; LANES];

    /// Subtracts `i32` lanes, wrapping.
    fn sub_i32(self, other: Self) -> Self;
    /// Multiplies `i32` lanes, wrapping.
    fn mul_i32(self, other: Self) -> Self;
    /// The sum of the `i32` lanes, wrapping.
    fn sum_i32(self) -> i32;
    /// Shifts `i32` lanes right, and keeps their sign.
    fn shift_right_i32<const BITS: i32>(self) -> Self;

    /// Adds sixteen `i16` halves of lanes, wrapping.
    fn add_i16(self, other: Self) -> Self;
    fn sub_i16(self, other: Self) -> Self;
    fn shift_left_i16<const BITS: i32>(self) -> Self;
    fn shift_right_i16<const BITS: i32>(self) -> Self;
    /// In each `i32` lane, the dot product of its two `i16` halves in `self` and in `other`, wrapping.
    fn dot2(self, other: Self) -> Self;

    /// The greater of each of the 32 unsigned bytes.
    fn maximum_u8(self, other: Self) -> Self;
    /// The lowest byte of each lane.
    fn low_bytes(pair: [Self; 2]) -> [u8; 2 * LANES];
    /// Adds to each `i32` lane the dot product of its four unsigned bytes in `inputs` and four signed ones in
    /// `weights`. In each pair of adjacent weights, neither the positive nor the negative ones may sum beyond 128,
    /// unless the set [has such an instruction](Isa::has_byte_dot_product).
    fn dot4(self, inputs: Self, weights: Self) -> Self;

    /// Two [`Self::dot4`]s, where the limit holds for each pair of one together with the same pair of the other.
    #[inline(always)]
    fn dot8(self, inputs: [Self; 2], weights: [Self; 2]) -> Self {
        self.dot4(inputs[0], weights[0]).dot4(inputs[1], weights[1])
    }

    /// The greater, or NaN if either is.
    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        self.equal(self).and(other.less_or_equal(self).xor(self.equal(self))).select(other, self)
    }

    /// The lesser, or NaN if either is.
    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        self.equal(self).and(self.less_or_equal(other).xor(self.equal(self))).select(other, self)
    }
}

/// Asks for a cache line. Any address will do.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and has no effect that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
    }
    let _ = address;
}

/// Implements the four arithmetic operators from expressions in `a` and `b`.
macro_rules! operators {
    ($vector:ty, |$a:ident, $b:ident| $($name:ident $method:ident $body:expr;)*) => {$(
        impl std::ops::$name for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                let ($a, $b) = (self, other);
                $body
            }
        }
    )*};
}

use operators;
