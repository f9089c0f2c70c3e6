//! Eight lanes in two registers, which gives every formula two chains to overlap.

use std::arch::aarch64::*;
use std::arch::asm;

use crate::simd::{Lanewise, Vector, WordVector, operators};

#[derive(Clone, Copy)]
pub struct Neon(pub(super) [float32x4_t; 2]);

/// Applies intrinsics that touch no memory to each half of the named vectors.
macro_rules! halves {
    ($($name:ident = $vector:expr),+ => $lanes:expr) => {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe {
            Neon([
                { $(let $name = $vector.0[0];)+ $lanes },
                { $(let $name = $vector.0[1];)+ $lanes },
            ])
        }
    };
}

#[inline(always)]
unsafe fn bits(lanes: float32x4_t) -> uint32x4_t {
    vreinterpretq_u32_f32(lanes)
}

#[inline(always)]
unsafe fn floats(lanes: uint32x4_t) -> float32x4_t {
    vreinterpretq_f32_u32(lanes)
}

#[inline(always)]
unsafe fn words(lanes: float32x4_t) -> int16x8_t {
    vreinterpretq_s16_f32(lanes)
}

#[inline(always)]
unsafe fn transpose_quad([a, b, c, d]: [float32x4_t; 4]) -> [float32x4_t; 4] {
    let ac = vzipq_f32(a, c);
    let bd = vzipq_f32(b, d);
    let low = vzipq_f32(ac.0, bd.0);
    let high = vzipq_f32(ac.1, bd.1);
    [low.0, low.1, high.0, high.1]
}

operators! {
    Neon, |x, y|
    Add add halves!(a = x, b = y => vaddq_f32(a, b));
    Sub sub halves!(a = x, b = y => vsubq_f32(a, b));
    Mul mul halves!(a = x, b = y => vmulq_f32(a, b));
    Div div halves!(a = x, b = y => vdivq_f32(a, b));
}

impl Lanewise for Neon {
    #[inline(always)]
    fn all(self, value: f32) -> Self {
        // SAFETY: `self` shows that the instructions are there.
        unsafe { Self::splat(value) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        halves!(a = self, b = factor, c = addend => vfmaq_f32(c, a, b))
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        self.maximum(bound)
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        self.minimum(bound)
    }

    #[inline(always)]
    fn round(self) -> Self {
        halves!(a = self => vrndnq_f32(a))
    }

    #[inline(always)]
    fn floor(self) -> Self {
        halves!(a = self => vrndmq_f32(a))
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self {
        halves!(a = self, b = other => floats(vcltq_f32(a, b)))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self {
        halves!(a = self, b = other => floats(vceqq_f32(a, b)))
    }

    #[inline(always)]
    fn select(self, yes: Self, no: Self) -> Self {
        halves!(mask = self, a = yes, b = no => vbslq_f32(bits(mask), a, b))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        halves!(a = self, b = other => floats(vandq_u32(bits(a), bits(b))))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        halves!(a = self, b = other => floats(vorrq_u32(bits(a), bits(b))))
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        halves!(a = self, b = other => floats(veorq_u32(bits(a), bits(b))))
    }

    #[inline(always)]
    fn shift_left<const BITS: i32>(self) -> Self {
        halves!(a = self => floats(vshlq_n_u32::<BITS>(bits(a))))
    }

    #[inline(always)]
    fn shift_right<const BITS: i32>(self) -> Self {
        halves!(a = self => floats(vshrq_n_u32::<BITS>(bits(a))))
    }

    #[inline(always)]
    fn add_i32(self, other: Self) -> Self {
        halves!(a = self, b = other => floats(vaddq_u32(bits(a), bits(b))))
    }

    #[inline(always)]
    fn i32_to_float(self) -> Self {
        halves!(a = self => vcvtq_f32_s32(vreinterpretq_s32_f32(a)))
    }
}

impl Vector for Neon {
    const LANES: usize = 8;
    const MAX_SUMS_BY_LANE: usize = 10;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([vdupq_n_f32(value); 2])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(from.cast::<[float32x4_t; 2]>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<[float32x4_t; 2]>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        let (low, high);
        asm!(
            "fcvtl {0:v}.4s, {2:v}.4h", "fcvtl2 {1:v}.4s, {2:v}.8h",
            out(vreg) low, lateout(vreg) high, in(vreg) vld1q_u16(from),
            options(pure, nomem, nostack),
        );
        Self([low, high])
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        let narrow: uint16x8_t;
        asm!(
            "fcvtn {0:v}.4h, {1:v}.4s", "fcvtn2 {0:v}.8h, {2:v}.4s",
            out(vreg) narrow, in(vreg) self.0[0], in(vreg) self.0[1], options(pure, nomem, nostack),
        );
        vst1q_u16(to, narrow);
    }

    #[inline(always)]
    unsafe fn widen_bytes(from: *const u8) -> Self {
        let wide = vmovl_u8(vld1_u8(from));
        Self([
            floats(vmovl_u16(vget_low_u16(wide))),
            floats(vmovl_high_u16(wide)),
        ])
    }

    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        halves!(a = self, b = other => vmaxq_f32(a, b))
    }

    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        halves!(a = self, b = other => vminq_f32(a, b))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        halves!(a = self => vsqrtq_f32(a))
    }

    #[inline(always)]
    fn less_or_equal(self, other: Self) -> Self {
        halves!(a = self, b = other => floats(vcleq_f32(a, b)))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe { vaddvq_f32(vaddq_f32(self.0[0], self.0[1])) }
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16]) -> Self {
        // SAFETY: a vector exists, so the processor has the instructions, and the table is 64
        // bytes.
        unsafe {
            let table = vld1q_u8_x4(table.as_ptr().cast());
            let mut entries = self;
            for half in &mut entries.0 {
                // Each lane asks for the four bytes of its entry.
                let index = vandq_u32(bits(*half), vdupq_n_u32(15));
                let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), index, 0x0404_0404);
                *half = vreinterpretq_f32_u8(vqtbl4q_u8(table, vreinterpretq_u8_u32(bytes)));
            }
            entries
        }
    }

    #[inline(always)]
    fn greatest_lane(self) -> f32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe { vmaxvq_f32(vmaxq_f32(self.0[0], self.0[1])) }
    }

    #[inline(always)]
    fn keep_order<const ROWS: usize, const WIDE: usize>(sums: &mut [[Self; WIDE]; ROWS]) {
        for i in 0..ROWS {
            for j in 0..WIDE {
                let [low, high] = &mut sums[i][j].0;
                // SAFETY: it is only a comment.
                unsafe {
                    std::arch::asm!(
                        "// {:v} {:v}",
                        inout(vreg) * low,
                        inout(vreg) * high,
                        options(nostack, preserves_flags)
                    );
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn load_four(from: *const f32) -> Self {
        Self([vld1q_f32(from); 2])
    }

    #[inline(always)]
    fn splat_lane<const LANE: i32>(self) -> Self {
        // SAFETY: a vector exists, so the processor has the instructions.
        Self([unsafe { vdupq_laneq_f32::<LANE>(self.0[0]) }; 2])
    }

    #[inline(always)]
    unsafe fn store_sums(vectors: [Self; 8], to: *mut f32) {
        let x = vectors.map(|vector| vaddq_f32(vector.0[0], vector.0[1]));
        for i in [0, 4] {
            vst1q_f32(
                to.add(i),
                vpaddq_f32(vpaddq_f32(x[i], x[i + 1]), vpaddq_f32(x[i + 2], x[i + 3])),
            );
        }
    }

    #[inline(always)]
    unsafe fn transpose_8x8(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for (row, column) in [(0, 0), (0, 4), (4, 0), (4, 4)] {
            let turned = transpose_quad(
                [0, 1, 2, 3].map(|i| vld1q_f32(from.add((row + i) * from_stride + column))),
            );
            for i in 0..4 {
                vst1q_f32(to.add((column + i) * to_stride + row), turned[i]);
            }
        }
    }

    #[inline(always)]
    fn mul_i32(self, other: Self) -> Self {
        halves!(a = self, b = other => floats(vmulq_u32(bits(a), bits(b))))
    }

    #[inline(always)]
    fn sub_i32(self, other: Self) -> Self {
        halves!(a = self, b = other => floats(vsubq_u32(bits(a), bits(b))))
    }

    #[inline(always)]
    fn sum_i32(self) -> i32 {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe { vaddvq_u32(vaddq_u32(bits(self.0[0]), bits(self.0[1]))) as i32 }
    }

    #[inline(always)]
    fn maximum_u8(self, other: Self) -> Self {
        halves!(a = self, b = other => {
            vreinterpretq_f32_u8(vmaxq_u8(vreinterpretq_u8_f32(a), vreinterpretq_u8_f32(b)))
        })
    }

    #[inline(always)]
    fn round_to_bytes([a, b, c, d]: [Self; 4], zero_point: u8) -> Self {
        // SAFETY: a vector exists, so the processor has the instructions.
        unsafe {
            let bytes = |Self([low, high]): Self| {
                let words = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(low)), vcvtnq_s32_f32(high));
                vqmovun_s16(vqaddq_s16(words, vdupq_n_s16(zero_point.into())))
            };
            Self(
                [
                    vcombine_u8(bytes(a), bytes(b)),
                    vcombine_u8(bytes(c), bytes(d)),
                ]
                .map(|x| vreinterpretq_f32_u8(x)),
            )
        }
    }
}

impl WordVector for Neon {
    #[inline(always)]
    fn add_i16(self, other: Self) -> Self {
        halves!(a = self, b = other => vreinterpretq_f32_s16(vaddq_s16(words(a), words(b))))
    }

    #[inline(always)]
    fn sub_i16(self, other: Self) -> Self {
        halves!(a = self, b = other => vreinterpretq_f32_s16(vsubq_s16(words(a), words(b))))
    }

    #[inline(always)]
    fn shift_left_i16<const BITS: i32>(self) -> Self {
        halves!(a = self => vreinterpretq_f32_s16(vshlq_n_s16::<BITS>(words(a))))
    }

    #[inline(always)]
    fn shift_right_i16<const BITS: i32>(self) -> Self {
        halves!(a = self => vreinterpretq_f32_s16(vshrq_n_s16::<BITS>(words(a))))
    }

    #[inline(always)]
    fn shift_right_i32<const BITS: i32>(self) -> Self {
        halves!(a = self => vreinterpretq_f32_s32(vshrq_n_s32::<BITS>(vreinterpretq_s32_f32(a))))
    }

    #[inline(always)]
    fn dot2(self, other: Self) -> Self {
        halves!(a = self, b = other => {
            let a = words(a);
            let b = words(b);
            let low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
            let high = vmull_high_s16(a, b);
            vreinterpretq_f32_s32(vpaddq_s32(low, high))
        })
    }
}
