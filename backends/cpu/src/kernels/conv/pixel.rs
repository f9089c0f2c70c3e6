//! Lets one kernel read images of floats and images of bytes.

use crate::kernels::int8::Decoder;
use crate::simd::Vector;

pub trait Pixel {
    /// A vector of channels as floats, or `remaining` if that is fewer. Bytes become their distance
    /// from the zero point.
    ///
    /// # Safety
    /// `from` must be readable for `remaining.min(V::LANES)` elements.
    unsafe fn load<V: Vector>(from: *const Self, remaining: usize, decoder: Decoder<V>) -> V;
}

impl Pixel for f32 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const f32, remaining: usize, _: Decoder<V>) -> V {
        V::load_up_to(from, remaining)
    }
}

impl Pixel for u8 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const u8, remaining: usize, decoder: Decoder<V>) -> V {
        decoder.steps(V::widen_bytes_up_to(from, remaining))
    }
}
