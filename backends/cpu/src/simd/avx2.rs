//! AVX2 with FMA and F16C: x86-64 processors since 2013.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use super::{LANES, Lanewise, Vector, operators};

pub fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

/// Whether this is AMD's Zen or Zen+, which does each instruction as two of half the width.
pub fn is_half_width() -> bool {
    // Asking traps to the hypervisor, if there is one.
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let (vendor, signature) = (__cpuid(0), __cpuid(1).eax);
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        let model = (signature >> 12 & 0xf0) + (signature >> 4 & 0xf);
        vendor.ebx.to_le_bytes() == *b"Auth" && family == 0x17 && model < 0x30
    });
    *ANSWER
}

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

/// Wraps intrinsics that touch no memory.
macro_rules! avx2 {
    ($lanes:expr) => {
        // SAFETY: a vector exists, so the processor has the instructions.
        Avx2(unsafe { $lanes })
    };
}

/// Applies an integer intrinsic to the vectors' bits.
macro_rules! integers {
    ($intrinsic:expr, $($vector:expr),+) => {
        avx2!(_mm256_castsi256_ps($intrinsic($($vector.ints()),+)))
    };
}

impl Avx2 {
    #[inline(always)]
    unsafe fn ints(self) -> __m256i {
        _mm256_castps_si256(self.0)
    }

    #[inline(always)]
    unsafe fn first_lanes(count: usize) -> __m256i {
        static WINDOW: [i32; 2 * LANES] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
        _mm256_loadu_si256(WINDOW.as_ptr().add(LANES - count).cast())
    }

    /// Widens sums of pairs from 16 bits, and adds them.
    #[inline(always)]
    unsafe fn add_pairs(self, pairs: __m256i) -> __m256 {
        _mm256_castsi256_ps(_mm256_add_epi32(self.ints(), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
    }
}

operators! {
    Avx2, |a, b|
    Add add avx2!(_mm256_add_ps(a.0, b.0));
    Sub sub avx2!(_mm256_sub_ps(a.0, b.0));
    Mul mul avx2!(_mm256_mul_ps(a.0, b.0));
    Div div avx2!(_mm256_div_ps(a.0, b.0));
}

impl Lanewise for Avx2 {
    #[inline(always)]
    fn all(self, value: f32) -> Self {
        // SAFETY: `self` shows that the instructions are there.
        unsafe { Self::splat(value) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        avx2!(_mm256_fmadd_ps(self.0, factor.0, addend.0))
    }

    // These two instructions give their second operand if either is NaN.
    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        avx2!(_mm256_max_ps(bound.0, self.0))
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        avx2!(_mm256_min_ps(bound.0, self.0))
    }

    #[inline(always)]
    fn round(self) -> Self {
        avx2!(_mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0))
    }

    #[inline(always)]
    fn floor(self) -> Self {
        avx2!(_mm256_floor_ps(self.0))
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self {
        avx2!(_mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self {
        avx2!(_mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0))
    }

    #[inline(always)]
    fn select(self, yes: Self, no: Self) -> Self {
        avx2!(_mm256_blendv_ps(no.0, yes.0, self.0))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        avx2!(_mm256_and_ps(self.0, other.0))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        avx2!(_mm256_or_ps(self.0, other.0))
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        avx2!(_mm256_xor_ps(self.0, other.0))
    }

    #[inline(always)]
    fn shift_left<const BITS: i32>(self) -> Self {
        integers!(_mm256_slli_epi32::<BITS>, self)
    }

    #[inline(always)]
    fn shift_right<const BITS: i32>(self) -> Self {
        integers!(_mm256_srli_epi32::<BITS>, self)
    }

    #[inline(always)]
    fn add_i32(self, other: Self) -> Self {
        integers!(_mm256_add_epi32, self, other)
    }

    #[inline(always)]
    fn i32_to_float(self) -> Self {
        avx2!(_mm256_cvtepi32_ps(self.ints()))
    }
}

impl Vector for Avx2 {
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm256_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(from.cast::<__m256>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<__m256>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        Self(_mm256_cvtph_ps(from.cast::<__m128i>().read_unaligned()))
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        to.cast::<__m128i>().write_unaligned(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
    }

    #[inline(always)]
    unsafe fn from_bytes(bytes: [u8; LANES]) -> Self {
        Self(_mm256_castsi256_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_ne_bytes(bytes)))))
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        Self(_mm256_maskload_ps(from, Self::first_lanes(count)))
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // The masked store takes some twenty cycles on AMD's processors.
        let (mut to, mut lanes) = (to, _mm256_castps256_ps128(self.0));
        if count & 4 != 0 {
            _mm_storeu_ps(to, lanes);
            (to, lanes) = (to.add(4), _mm256_extractf128_ps::<1>(self.0));
        }
        if count & 2 != 0 {
            _mm_storel_epi64(to.cast(), _mm_castps_si128(lanes));
            (to, lanes) = (to.add(2), _mm_movehl_ps(lanes, lanes));
        }
        if count & 1 != 0 {
            _mm_store_ss(to, lanes);
        }
    }

    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        avx2!(_mm256_or_ps(_mm256_max_ps(self.0, other.0), _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, other.0)))
    }

    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        avx2!(_mm256_or_ps(_mm256_min_ps(self.0, other.0), _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, other.0)))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        avx2!(_mm256_sqrt_ps(self.0))
    }

    #[inline(always)]
    fn less_or_equal(self, other: Self) -> Self {
        avx2!(_mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let (mut quads, mut columns) = (rows, rows);
        for half in [0, 4] {
            let [a, b, c, d] = [rows[half].0, rows[half + 1].0, rows[half + 2].0, rows[half + 3].0];
            let low = [avx2!(_mm256_unpacklo_ps(a, b)).0, avx2!(_mm256_unpacklo_ps(c, d)).0];
            let high = [avx2!(_mm256_unpackhi_ps(a, b)).0, avx2!(_mm256_unpackhi_ps(c, d)).0];
            quads[half] = avx2!(_mm256_shuffle_ps::<0x44>(low[0], low[1]));
            quads[half + 1] = avx2!(_mm256_shuffle_ps::<0xee>(low[0], low[1]));
            quads[half + 2] = avx2!(_mm256_shuffle_ps::<0x44>(high[0], high[1]));
            quads[half + 3] = avx2!(_mm256_shuffle_ps::<0xee>(high[0], high[1]));
        }
        for i in 0..4 {
            columns[i] = avx2!(_mm256_permute2f128_ps::<0x20>(quads[i].0, quads[i + 4].0));
            columns[i + 4] = avx2!(_mm256_permute2f128_ps::<0x31>(quads[i].0, quads[i + 4].0));
        }
        columns
    }

    #[inline(always)]
    fn mul_i32(self, other: Self) -> Self {
        integers!(_mm256_mullo_epi32, self, other)
    }

    #[inline(always)]
    fn sub_i32(self, other: Self) -> Self {
        integers!(_mm256_sub_epi32, self, other)
    }

    #[inline(always)]
    fn sum_i32(self) -> i32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe {
            let four = _mm_add_epi32(_mm256_castsi256_si128(self.ints()), _mm256_extracti128_si256::<1>(self.ints()));
            let two = _mm_add_epi32(four, _mm_shuffle_epi32::<0x4e>(four));
            _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32::<0xb1>(two)))
        }
    }

    #[inline(always)]
    fn shift_right_i32<const BITS: i32>(self) -> Self {
        integers!(_mm256_srai_epi32::<BITS>, self)
    }

    #[inline(always)]
    fn add_i16(self, other: Self) -> Self {
        integers!(_mm256_add_epi16, self, other)
    }

    #[inline(always)]
    fn sub_i16(self, other: Self) -> Self {
        integers!(_mm256_sub_epi16, self, other)
    }

    #[inline(always)]
    fn shift_left_i16<const BITS: i32>(self) -> Self {
        integers!(_mm256_slli_epi16::<BITS>, self)
    }

    #[inline(always)]
    fn shift_right_i16<const BITS: i32>(self) -> Self {
        integers!(_mm256_srai_epi16::<BITS>, self)
    }

    #[inline(always)]
    fn dot2(self, other: Self) -> Self {
        integers!(_mm256_madd_epi16, self, other)
    }

    #[inline(always)]
    fn maximum_u8(self, other: Self) -> Self {
        integers!(_mm256_max_epu8, self, other)
    }

    #[inline(always)]
    fn low_bytes(pair: [Self; 2]) -> [u8; 2 * LANES] {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe {
            let lowest = _mm256_set1_epi32(0x0c08_0400);
            let (first, second) =
                (_mm256_shuffle_epi8(pair[0].ints(), lowest), _mm256_shuffle_epi8(pair[1].ints(), lowest));
            let both = _mm256_blend_epi32::<0b1100_1100>(first, second);
            std::mem::transmute(_mm_blend_epi32::<0b1010>(
                _mm256_castsi256_si128(both),
                _mm256_extracti128_si256::<1>(both),
            ))
        }
    }

    #[inline(always)]
    fn dot4(self, inputs: Self, weights: Self) -> Self {
        avx2!(self.add_pairs(_mm256_maddubs_epi16(inputs.ints(), weights.ints())))
    }

    #[inline(always)]
    fn dot8(self, inputs: [Self; 2], weights: [Self; 2]) -> Self {
        avx2!(self.add_pairs(_mm256_add_epi16(
            _mm256_maddubs_epi16(inputs[0].ints(), weights[0].ints()),
            _mm256_maddubs_epi16(inputs[1].ints(), weights[1].ints()),
        )))
    }
}
