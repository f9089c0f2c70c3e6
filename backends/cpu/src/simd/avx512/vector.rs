//! Sixteen lanes. Comparisons widen their mask registers to vectors, which the compiler undoes
//! again wherever the vector only selects.

use std::arch::x86_64::*;

use crate::simd::avx2::Avx2;
use crate::simd::{Lanewise, Vector, WordVector, operators};

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

/// Wraps intrinsics that touch no memory.
macro_rules! avx512 {
    ($lanes:expr) => {
        // SAFETY: a vector exists, so the processor has the instructions.
        Avx512(unsafe { $lanes })
    };
}

/// Applies an integer intrinsic to the vectors' bits.
macro_rules! integers {
    ($intrinsic:expr, $($vector:expr),+) => {
        avx512!(_mm512_castsi512_ps($intrinsic($($vector.ints()),+)))
    };
}

macro_rules! compare {
    ($predicate:ident, $a:expr, $b:expr) => {
        avx512!(_mm512_castsi512_ps(_mm512_movm_epi32(
            _mm512_cmp_ps_mask::<$predicate>($a.0, $b.0)
        )))
    };
}

impl Avx512 {
    /// The same bits, as integers.
    ///
    /// # Safety
    /// It requires nothing more: the vector shows that the processor has the instructions.
    #[inline(always)]
    pub(super) unsafe fn ints(self) -> __m512i {
        _mm512_castps_si512(self.0)
    }

    /// The same bits, as a vector.
    ///
    /// # Safety
    /// The processor must have all of this set's instructions.
    #[inline(always)]
    pub(super) unsafe fn from_ints(ints: __m512i) -> Self {
        Self(_mm512_castsi512_ps(ints))
    }

    #[inline(always)]
    unsafe fn halves(self) -> [Avx2; 2] {
        [
            Avx2(_mm512_castps512_ps256(self.0)),
            Avx2(_mm512_extractf32x8_ps::<1>(self.0)),
        ]
    }

    /// The lowest `count` bits, or all.
    #[inline(always)]
    unsafe fn low_bits(count: usize) -> u64 {
        _bzhi_u64(u64::MAX, count.min(64) as u32)
    }
}

operators! {
    Avx512, |a, b|
    Add add avx512!(_mm512_add_ps(a.0, b.0));
    Sub sub avx512!(_mm512_sub_ps(a.0, b.0));
    Mul mul avx512!(_mm512_mul_ps(a.0, b.0));
    Div div avx512!(_mm512_div_ps(a.0, b.0));
}

impl Lanewise for Avx512 {
    #[inline(always)]
    fn all(self, value: f32) -> Self {
        // SAFETY: `self` shows that the instructions are there.
        unsafe { Self::splat(value) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        avx512!(_mm512_fmadd_ps(self.0, factor.0, addend.0))
    }

    // These two instructions give their second operand if either is NaN.
    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        avx512!(_mm512_max_ps(bound.0, self.0))
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        avx512!(_mm512_min_ps(bound.0, self.0))
    }

    #[inline(always)]
    fn round(self) -> Self {
        avx512!(_mm512_roundscale_ps::<
            { _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC },
        >(self.0))
    }

    #[inline(always)]
    fn floor(self) -> Self {
        avx512!(_mm512_roundscale_ps::<
            { _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC },
        >(self.0))
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self {
        compare!(_CMP_LT_OQ, self, other)
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self {
        compare!(_CMP_EQ_OQ, self, other)
    }

    #[inline(always)]
    fn select(self, yes: Self, no: Self) -> Self {
        avx512!(_mm512_mask_blend_ps(
            _mm512_movepi32_mask(self.ints()),
            no.0,
            yes.0
        ))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        integers!(_mm512_and_si512, self, other)
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        integers!(_mm512_or_si512, self, other)
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        integers!(_mm512_xor_si512, self, other)
    }

    #[inline(always)]
    fn shift_left<const BITS: i32>(self) -> Self {
        avx512!(_mm512_castsi512_ps(_mm512_sllv_epi32(
            self.ints(),
            _mm512_set1_epi32(BITS)
        )))
    }

    #[inline(always)]
    fn shift_right<const BITS: i32>(self) -> Self {
        avx512!(_mm512_castsi512_ps(_mm512_srlv_epi32(
            self.ints(),
            _mm512_set1_epi32(BITS)
        )))
    }

    #[inline(always)]
    fn add_i32(self, other: Self) -> Self {
        integers!(_mm512_add_epi32, self, other)
    }

    #[inline(always)]
    fn i32_to_float(self) -> Self {
        avx512!(_mm512_cvtepi32_ps(self.ints()))
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const HAS_MASKS: bool = true;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm512_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(from.cast::<__m512>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<__m512>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        Self(_mm512_cvtph_ps(from.cast::<__m256i>().read_unaligned()))
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        to.cast::<__m256i>()
            .write_unaligned(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
    }

    #[inline(always)]
    unsafe fn widen_bytes(from: *const u8) -> Self {
        Self::from_ints(_mm512_cvtepu8_epi32(
            from.cast::<__m128i>().read_unaligned(),
        ))
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        Self::load_up_to(from, count)
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        self.store_up_to(to, count);
    }

    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, remaining: usize) -> Self {
        Self(_mm512_maskz_loadu_ps(
            Self::low_bits(remaining) as u16,
            from,
        ))
    }

    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, remaining: usize) {
        _mm512_mask_storeu_ps(to, Self::low_bits(remaining) as u16, self.0);
    }

    #[inline(always)]
    unsafe fn load_bytes_up_to(from: *const u8, remaining: usize) -> Self {
        Self::from_ints(_mm512_maskz_loadu_epi8(
            Self::low_bits(remaining),
            from.cast(),
        ))
    }

    #[inline(always)]
    unsafe fn store_bytes_up_to(self, to: *mut u8, remaining: usize) {
        _mm512_mask_storeu_epi8(to.cast(), Self::low_bits(remaining), self.ints());
    }

    #[inline(always)]
    unsafe fn widen_bytes_up_to(from: *const u8, remaining: usize) -> Self {
        Self::from_ints(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(
            Self::low_bits(remaining) as u16,
            from.cast(),
        )))
    }

    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        avx512!(_mm512_max_ps(self.0, other.0)).or(compare!(_CMP_UNORD_Q, self, other))
    }

    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        avx512!(_mm512_min_ps(self.0, other.0)).or(compare!(_CMP_UNORD_Q, self, other))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        avx512!(_mm512_sqrt_ps(self.0))
    }

    #[inline(always)]
    fn less_or_equal(self, other: Self) -> Self {
        compare!(_CMP_LE_OQ, self, other)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        let [low, high] = unsafe { self.halves() };
        (low + high).sum()
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16]) -> Self {
        // SAFETY: a vector exists, so the processor has the instructions, and the table is 64
        // bytes.
        unsafe {
            Self(_mm512_permutexvar_ps(
                self.ints(),
                _mm512_loadu_ps(table.as_ptr()),
            ))
        }
    }

    #[inline(always)]
    fn greatest_lane(self) -> f32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        let [low, high] = unsafe { self.halves() };
        low.at_least(high).greatest_lane()
    }

    #[inline(always)]
    unsafe fn store_sums(vectors: [Self; 8], to: *mut f32) {
        let mut folded = [Avx2::zero(); 8];
        for i in 0..8 {
            let [low, high] = vectors[i].halves();
            folded[i] = low + high;
        }
        Avx2::store_sums(folded, to);
    }

    #[inline(always)]
    unsafe fn transpose_8x8(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        Avx2::transpose_8x8(from, from_stride, to, to_stride);
    }

    #[inline(always)]
    fn sub_i32(self, other: Self) -> Self {
        integers!(_mm512_sub_epi32, self, other)
    }

    #[inline(always)]
    fn mul_i32(self, other: Self) -> Self {
        integers!(_mm512_mullo_epi32, self, other)
    }

    #[inline(always)]
    fn sum_i32(self) -> i32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        let [low, high] = unsafe { self.halves() };
        low.add_i32(high).sum_i32()
    }

    #[inline(always)]
    fn maximum_u8(self, other: Self) -> Self {
        integers!(_mm512_max_epu8, self, other)
    }

    #[inline(always)]
    fn round_to_bytes([a, b, c, d]: [Self; 4], zero_point: u8) -> Self {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe {
            let zero_point = _mm512_set1_epi16(zero_point.into());
            let first = _mm512_packs_epi32(_mm512_cvtps_epi32(a.0), _mm512_cvtps_epi32(b.0));
            let second = _mm512_packs_epi32(_mm512_cvtps_epi32(c.0), _mm512_cvtps_epi32(d.0));
            let bytes = _mm512_packus_epi16(
                _mm512_adds_epi16(first, zero_point),
                _mm512_adds_epi16(second, zero_point),
            );
            // Packing works within each 128 bits.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            Self::from_ints(_mm512_permutexvar_epi32(order, bytes))
        }
    }
}

impl WordVector for Avx512 {
    #[inline(always)]
    fn lanes_unlike(self, other: Self) -> u32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe { _mm512_cmpneq_epi32_mask(self.ints(), other.ints()).into() }
    }

    #[inline(always)]
    fn add_i16(self, other: Self) -> Self {
        integers!(_mm512_add_epi16, self, other)
    }

    #[inline(always)]
    fn sub_i16(self, other: Self) -> Self {
        integers!(_mm512_sub_epi16, self, other)
    }

    #[inline(always)]
    fn shift_left_i16<const BITS: i32>(self) -> Self {
        avx512!(_mm512_castsi512_ps(_mm512_sllv_epi16(
            self.ints(),
            _mm512_set1_epi16(BITS as i16)
        )))
    }

    #[inline(always)]
    fn shift_right_i16<const BITS: i32>(self) -> Self {
        avx512!(_mm512_castsi512_ps(_mm512_srav_epi16(
            self.ints(),
            _mm512_set1_epi16(BITS as i16)
        )))
    }

    #[inline(always)]
    fn shift_right_i32<const BITS: i32>(self) -> Self {
        avx512!(_mm512_castsi512_ps(_mm512_srav_epi32(
            self.ints(),
            _mm512_set1_epi32(BITS)
        )))
    }

    #[inline(always)]
    fn dot2(self, other: Self) -> Self {
        integers!(_mm512_madd_epi16, self, other)
    }
}
