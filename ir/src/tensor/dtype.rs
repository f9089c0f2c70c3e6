use std::fmt;

use half::{bf16, f16};

use super::storage::Buffer;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $bits:literal $class:ident;)*) => {
        /// The type of a tensor's elements. Those under a byte are packed, the first in the lowest
        /// bits.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
            /// UTF-8 text of any length. See [`Tensor::from_strings`](crate::Tensor::from_strings).
            String,
        }

        impl DType {
            /// Every element type of a fixed size, which is all but [`Self::String`].
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The short name, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* Self::String => "string" }
            }

            /// The bits that one element takes in memory. For a string, that is its length alone.
            pub const fn bits(self) -> usize {
                match self { $(Self::$variant => $bits,)* Self::String => 32 }
            }

            const fn class(self) -> NumberClass {
                match self {
                    $(Self::$variant => NumberClass::$class,)*
                    Self::String => NumberClass::Text,
                }
            }
        }
    };
}

enum NumberClass {
    Float,
    Signed,
    Unsigned,
    Bool,
    Text,
}

dtypes! {
    /// IEEE single precision.
    F32 "f32" 32 Float;
    /// IEEE double precision.
    F64 "f64" 64 Float;
    /// IEEE half precision.
    F16 "f16" 16 Float;
    /// The upper half of an `f32`.
    BF16 "bf16" 16 Float;
    /// Four exponent and three mantissa bits, without infinities.
    F8E4M3FN "f8e4m3fn" 8 Float;
    /// As [`Self::F8E4M3FN`], with bias 8 and without negative zero.
    F8E4M3FNUZ "f8e4m3fnuz" 8 Float;
    /// Five exponent and two mantissa bits.
    F8E5M2 "f8e5m2" 8 Float;
    /// As [`Self::F8E5M2`], with bias 16 and without infinities or negative zero.
    F8E5M2FNUZ "f8e5m2fnuz" 8 Float;
    /// A power of two.
    F8E8M0 "f8e8m0" 8 Float;
    /// Two exponent bits and one mantissa bit.
    F4E2M1 "f4e2m1" 4 Float;
    /// A signed 64-bit integer.
    I64 "i64" 64 Signed;
    /// A signed 32-bit integer.
    I32 "i32" 32 Signed;
    /// A signed 16-bit integer.
    I16 "i16" 16 Signed;
    /// A signed 8-bit integer.
    I8 "i8" 8 Signed;
    /// A signed 4-bit integer.
    I4 "i4" 4 Signed;
    /// A signed 2-bit integer.
    I2 "i2" 2 Signed;
    /// An unsigned 64-bit integer.
    U64 "u64" 64 Unsigned;
    /// An unsigned 32-bit integer.
    U32 "u32" 32 Unsigned;
    /// An unsigned 16-bit integer.
    U16 "u16" 16 Unsigned;
    /// An unsigned 8-bit integer.
    U8 "u8" 8 Unsigned;
    /// An unsigned 4-bit integer.
    U4 "u4" 4 Unsigned;
    /// An unsigned 2-bit integer.
    U2 "u2" 2 Unsigned;
    /// One byte, 0 or 1.
    Bool "bool" 8 Bool;
}

impl DType {
    /// Whether this is a floating-point type of any width.
    pub const fn is_float(self) -> bool {
        matches!(self.class(), NumberClass::Float)
    }

    /// Whether this is an integer type of any width. `Bool` is not.
    pub const fn is_integer(self) -> bool {
        matches!(self.class(), NumberClass::Signed | NumberClass::Unsigned)
    }

    /// Whether this is a signed integer type.
    pub const fn is_signed_integer(self) -> bool {
        matches!(self.class(), NumberClass::Signed)
    }

    /// The bytes that a tensor of this shape takes, or `None` if that is more than can be
    /// addressed. The text of strings comes on top.
    ///
    /// An empty tensor is held to the limit of its other dimensions, so that no partial product of
    /// a shape overflows.
    pub fn bytes_for(self, shape: &[usize]) -> Option<usize> {
        let elements = shape
            .iter()
            .try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))?;
        let bytes = elements.checked_mul(self.bits())?.div_ceil(8);
        Some(if shape.contains(&0) { 0 } else { bytes })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that tensors can be made from and viewed as: the primitive numbers, `bool`,
/// [`f16`](struct@f16) and [`bf16`]. No other crate can implement it.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The element type that this Rust type stands for.
    const DTYPE: DType;
}

mod sealed {
    /// The casts are methods, since users could rely on a `bytemuck` supertrait.
    pub trait Sealed: Sized {
        fn cast_to_bytes(elements: &[Self]) -> &[u8];
        fn cast_from_bytes(bytes: &[u8]) -> Option<&[Self]>;
        fn cast_from_bytes_mut(bytes: &mut [u8]) -> Option<&mut [Self]>;
        fn into_buffer(elements: Vec<Self>) -> super::Buffer;
        fn from_buffer(buffer: super::Buffer) -> Vec<Self>;
    }
}

macro_rules! casts {
    () => {
        #[inline]
        fn cast_to_bytes(elements: &[Self]) -> &[u8] {
            bytemuck::cast_slice(elements)
        }

        #[inline]
        fn cast_from_bytes(bytes: &[u8]) -> Option<&[Self]> {
            bytemuck::checked::try_cast_slice(bytes).ok()
        }

        #[inline]
        fn cast_from_bytes_mut(bytes: &mut [u8]) -> Option<&mut [Self]> {
            bytemuck::checked::try_cast_slice_mut(bytes).ok()
        }
    };
}

macro_rules! numbers {
    ($($rust:ty: $dtype:ident in $words:ident,)*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Sealed for $rust {
            casts!();

            fn into_buffer(elements: Vec<Self>) -> Buffer {
                Buffer::$words(bytemuck::cast_vec(elements))
            }

            fn from_buffer(buffer: Buffer) -> Vec<Self> {
                buffer.into_vec()
            }
        }
    )*};
}

numbers! {
    f32: F32 in Words4,
    f64: F64 in Words8,
    f16: F16 in Words2,
    bf16: BF16 in Words2,
    i64: I64 in Words8,
    i32: I32 in Words4,
    i16: I16 in Words2,
    i8: I8 in Words1,
    u64: U64 in Words8,
    u32: U32 in Words4,
    u16: U16 in Words2,
    u8: U8 in Words1,
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Sealed for bool {
    casts!();

    fn into_buffer(elements: Vec<Self>) -> Buffer {
        Buffer::Words1(bytemuck::cast_vec(elements))
    }

    fn from_buffer(buffer: Buffer) -> Vec<Self> {
        buffer
            .into_vec::<u8>()
            .into_iter()
            .map(|byte| byte != 0)
            .collect()
    }
}
