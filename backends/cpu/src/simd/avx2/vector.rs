//! Eight lanes.

use std::arch::x86_64::*;

use crate::simd::{Lanewise, Vector, WordVector, operators};

#[derive(Clone, Copy)]
pub struct Avx2(pub(in crate::simd) __m256);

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
    /// The same bits, as integers.
    ///
    /// # Safety
    /// It requires nothing more: the vector shows that the processor has the instructions.
    #[inline(always)]
    pub(super) unsafe fn ints(self) -> __m256i {
        _mm256_castps_si256(self.0)
    }

    /// The same bits, as a vector.
    ///
    /// # Safety
    /// The processor must have all of this set's instructions.
    #[inline(always)]
    pub(super) unsafe fn from_ints(ints: __m256i) -> Self {
        Self(_mm256_castsi256_ps(ints))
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
        avx2!(_mm256_round_ps::<
            { _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC },
        >(self.0))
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
    const LANES: usize = 8;

    #[inline(always)]
    fn keep_order<const ROWS: usize, const WIDE: usize>(sums: &mut [[Self; WIDE]; ROWS]) {
        #[target_feature(enable = "avx")]
        #[inline]
        fn pin(mut sum: __m256) -> __m256 {
            // SAFETY: it is only a comment.
            unsafe {
                std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nostack, preserves_flags))
            };
            sum
        }

        for i in 0..ROWS {
            for j in 0..WIDE {
                sums[i][j] = avx2!(pin(sums[i][j].0));
            }
        }
    }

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
        to.cast::<__m128i>()
            .write_unaligned(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
    }

    #[inline(always)]
    unsafe fn widen_bytes(from: *const u8) -> Self {
        Self::from_ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(
            from.cast::<i64>().read_unaligned(),
        )))
    }

    #[inline(always)]
    unsafe fn first_lanes(count: usize) -> Self {
        static WINDOW: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
        Self::load(
            WINDOW
                .as_ptr()
                .add(Self::LANES.saturating_sub(count))
                .cast(),
        )
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        Self(_mm256_maskload_ps(from, Self::first_lanes(count).ints()))
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // The masked store takes some twenty cycles on AMD's processors.
        let mut to = to;
        let mut lanes = _mm256_castps256_ps128(self.0);
        if count & 4 != 0 {
            _mm_storeu_ps(to, lanes);
            to = to.add(4);
            lanes = _mm256_extractf128_ps::<1>(self.0);
        }
        if count & 2 != 0 {
            _mm_storel_epi64(to.cast(), _mm_castps_si128(lanes));
            to = to.add(2);
            lanes = _mm_movehl_ps(lanes, lanes);
        }
        if count & 1 != 0 {
            _mm_store_ss(to, lanes);
        }
    }

    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        avx2!(_mm256_or_ps(
            _mm256_max_ps(self.0, other.0),
            _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, other.0)
        ))
    }

    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        avx2!(_mm256_or_ps(
            _mm256_min_ps(self.0, other.0),
            _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, other.0)
        ))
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
            let four = _mm_add_ps(
                _mm256_castps256_ps128(self.0),
                _mm256_extractf128_ps::<1>(self.0),
            );
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16]) -> Self {
        // SAFETY: a vector exists, so the processor has the instructions, and the table is 64
        // bytes.
        unsafe {
            let low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr()), self.ints());
            let high =
                _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr().add(8)), self.ints());
            Self(_mm256_blendv_ps(low, high, self.shift_left::<28>().0))
        }
    }

    #[inline(always)]
    fn greatest_lane(self) -> f32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe {
            let four = _mm_max_ps(
                _mm256_castps256_ps128(self.0),
                _mm256_extractf128_ps::<1>(self.0),
            );
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    unsafe fn store_sums(x: [Self; 8], to: *mut f32) {
        // Each half of these has the sums of that half of four vectors.
        let first = _mm256_hadd_ps(
            _mm256_hadd_ps(x[0].0, x[1].0),
            _mm256_hadd_ps(x[2].0, x[3].0),
        );
        let second = _mm256_hadd_ps(
            _mm256_hadd_ps(x[4].0, x[5].0),
            _mm256_hadd_ps(x[6].0, x[7].0),
        );
        let low = Self(_mm256_permute2f128_ps::<0x20>(first, second));
        let high = Self(_mm256_permute2f128_ps::<0x31>(first, second));
        (low + high).store(to);
    }

    #[inline(always)]
    unsafe fn transpose_8x8(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for column in [0, 4] {
            // Loading rows `i` and `i + 4` side by side saves the shuffles across the halves.
            let mut rows = [_mm256_setzero_ps(); 4];
            for i in 0..4 {
                let upper = from.add(i * from_stride + column);
                rows[i] = _mm256_loadu2_m128(upper.add(4 * from_stride), upper);
            }
            let low = [
                _mm256_unpacklo_ps(rows[0], rows[1]),
                _mm256_unpacklo_ps(rows[2], rows[3]),
            ];
            let high = [
                _mm256_unpackhi_ps(rows[0], rows[1]),
                _mm256_unpackhi_ps(rows[2], rows[3]),
            ];
            let to = to.add(column * to_stride);
            Self(_mm256_shuffle_ps::<0x44>(low[0], low[1])).store(to);
            Self(_mm256_shuffle_ps::<0xee>(low[0], low[1])).store(to.add(to_stride));
            Self(_mm256_shuffle_ps::<0x44>(high[0], high[1])).store(to.add(2 * to_stride));
            Self(_mm256_shuffle_ps::<0xee>(high[0], high[1])).store(to.add(3 * to_stride));
        }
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
            let four = _mm_add_epi32(
                _mm256_castsi256_si128(self.ints()),
                _mm256_extracti128_si256::<1>(self.ints()),
            );
            let two = _mm_add_epi32(four, _mm_shuffle_epi32::<0x4e>(four));
            _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32::<0xb1>(two)))
        }
    }

    #[inline(always)]
    fn maximum_u8(self, other: Self) -> Self {
        integers!(_mm256_max_epu8, self, other)
    }

    #[inline(always)]
    fn round_to_bytes([a, b, c, d]: [Self; 4], zero_point: u8) -> Self {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe {
            let zero_point = _mm256_set1_epi16(zero_point.into());
            let first = _mm256_packs_epi32(_mm256_cvtps_epi32(a.0), _mm256_cvtps_epi32(b.0));
            let second = _mm256_packs_epi32(_mm256_cvtps_epi32(c.0), _mm256_cvtps_epi32(d.0));
            let bytes = _mm256_packus_epi16(
                _mm256_adds_epi16(first, zero_point),
                _mm256_adds_epi16(second, zero_point),
            );
            // Packing works within each 128 bits.
            Self::from_ints(_mm256_permutevar8x32_epi32(
                bytes,
                _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7),
            ))
        }
    }
}

impl WordVector for Avx2 {
    #[inline(always)]
    fn lanes_unlike(self, other: Self) -> u32 {
        let alike = integers!(_mm256_cmpeq_epi32, self, other);
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe { _mm256_movemask_ps(alike.0) as u32 ^ 0xff }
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
    fn shift_right_i32<const BITS: i32>(self) -> Self {
        integers!(_mm256_srai_epi32::<BITS>, self)
    }

    #[inline(always)]
    fn dot2(self, other: Self) -> Self {
        integers!(_mm256_madd_epi16, self, other)
    }
}
