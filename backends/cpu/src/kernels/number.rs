//! The element types that the kernels without hand-written vector code are generic over. Lowering
//! widens all others to one of these.

/// `f32`, `f64` or `i64`. Integers wrap, and a NaN is both the lesser and the greater of two.
pub trait Number: Copy + PartialOrd + Default + Send + Sync + 'static {
    /// The type in which a long sum is kept.
    type Total: Number;
    const ONE: Self;
    const IS_FLOAT: bool;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    /// `self * factor + addend`. For floats, it needs the processor's fused instruction to be fast.
    fn fused(self, factor: Self, addend: Self) -> Self;
    fn divided(self, count: usize) -> Self;
    fn widen(self) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;

    /// An integer of the same width that sorts as the number does. The two zeros are equal, and any
    /// NaN is greater than all else.
    fn rank(self) -> u64;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! float {
    ($float:ty, $bits:ty) => {
        impl Number for $float {
            type Total = f64;
            const ONE: Self = 1.0;
            const IS_FLOAT: bool = true;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self - other
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                if self.is_nan() | (self < other) {
                    self
                } else {
                    other
                }
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                if self.is_nan() | (self > other) {
                    self
                } else {
                    other
                }
            }

            #[inline(always)]
            fn fused(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }

            fn divided(self, count: usize) -> Self {
                self / count as Self
            }

            #[inline(always)]
            fn widen(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn narrow(total: f64) -> Self {
                total as Self
            }

            #[inline(always)]
            fn rank(self) -> u64 {
                const SIGN: $bits = 1 << (<$bits>::BITS - 1);
                // Adding zero turns -0 into 0.
                let bits = (self + 0.0).to_bits();
                let ordered = if bits & SIGN == 0 { bits | SIGN } else { !bits };
                (if self.is_nan() { <$bits>::MAX } else { ordered }).into()
            }
        }
    };
}

float!(f32, u32);
float!(f64, u64);

impl Number for i64 {
    type Total = Self;
    const ONE: Self = 1;
    const IS_FLOAT: bool = false;

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    #[inline(always)]
    fn minus(self, other: Self) -> Self {
        self.wrapping_sub(other)
    }

    #[inline(always)]
    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        self.min(other)
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        self.max(other)
    }

    #[inline(always)]
    fn fused(self, factor: Self, addend: Self) -> Self {
        self.times(factor).plus(addend)
    }

    fn divided(self, count: usize) -> Self {
        self / count as Self
    }

    #[inline(always)]
    fn widen(self) -> Self {
        self
    }

    #[inline(always)]
    fn narrow(total: Self) -> Self {
        total
    }

    #[inline(always)]
    fn rank(self) -> u64 {
        self as u64 ^ (1 << 63)
    }
}

/// Calls a function whose only generic parameter is the [`Number`] for an element type.
macro_rules! by_number {
    ($dtype:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match $dtype {
            tindra_ir::DType::F32 => $function::<f32>($($argument),*),
            tindra_ir::DType::F64 => $function::<f64>($($argument),*),
            tindra_ir::DType::I64 => $function::<i64>($($argument),*),
            other => unreachable!("lowering widens {other}"),
        }
    };
}

pub(crate) use by_number;
