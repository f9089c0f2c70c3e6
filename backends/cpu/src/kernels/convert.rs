//! Conversions between a strided run of any plain element type and a contiguous one of `f32`,
//! `f64` or `i64`.

use half::{bf16, f16};
use tindra_ir::DType;

/// Whether elements of this type can be read as `f32` or `f64`, with the result of a cast.
pub fn reads_as_float(dtype: DType) -> bool {
    is_float(dtype) || is_integer(dtype) || dtype == DType::F64
}

/// Whether arithmetic on this type is done in `f32`.
pub fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

/// Whether arithmetic on this type is done in `i64`.
pub fn is_integer(dtype: DType) -> bool {
    matches!(
        dtype,
        DType::I64
            | DType::I32
            | DType::I16
            | DType::I8
            | DType::U8
            | DType::U16
            | DType::U32
            | DType::Bool
    )
}

/// Converts `count` elements that are `read` apart, and stores them `write` apart.
#[inline(always)]
unsafe fn map<A: Copy, B>(
    from: *const A,
    read: usize,
    to: *mut B,
    write: usize,
    count: usize,
    f: impl Fn(A) -> B,
) {
    if read == 1 && write == 1 {
        (0..count).for_each(|i| to.add(i).write(f(*from.add(i))));
    } else {
        (0..count).for_each(|i| to.add(i * write).write(f(*from.add(i * read))));
    }
}

/// Runs `map` with the conversion that is listed for `dtype`.
macro_rules! convert {
    (
        $dtype:expr, $from:expr, $read:expr, $to:expr, $write:expr, $count:expr;
        $($case:pat => $function:expr,)*
    ) => {
        match $dtype {
            $($case => map($from.cast(), $read, $to.cast(), $write, $count, $function),)*
            other => unreachable!("lowering leaves {other} to the interpreter"),
        }
    };
}

/// Converts elements of `dtype` to `f32`.
///
/// # Safety
/// `from` must be aligned for `dtype` and readable for `count` elements, `stride` elements apart.
/// `to` must be writable for `count` floats.
#[inline(always)]
pub unsafe fn read_floats(
    dtype: DType,
    from: *const u8,
    stride: usize,
    to: *mut f32,
    count: usize,
) {
    convert! { dtype, from, stride, to, 1, count;
        DType::F32 => |x: f32| x,
        DType::F16 => f16::to_f32_const,
        DType::BF16 => |x: u16| f32::from_bits(u32::from(x) << 16),
        DType::F64 => |x: f64| x as f32,
        DType::I64 => |x: i64| x as f32,
        DType::I32 => |x: i32| x as f32,
        DType::U32 => |x: u32| x as f32,
        DType::I16 => |x: i16| f32::from(x),
        DType::U16 => |x: u16| f32::from(x),
        DType::I8 => |x: i8| f32::from(x),
        DType::U8 | DType::Bool => |x: u8| f32::from(x),
    }
}

const I32_LIMIT: f32 = (1u32 << 31) as f32;

/// `x as i32`, in a form that the compiler turns into vector code.
#[inline(always)]
fn to_i32(x: f32) -> i32 {
    let inside = if x.abs() < I32_LIMIT { x } else { 0.0 };
    // SAFETY: it is a number within the range of `i32`.
    let whole = unsafe { inside.to_int_unchecked() };
    let saturated = if x >= I32_LIMIT { i32::MAX } else { whole };
    if x <= -I32_LIMIT { i32::MIN } else { saturated }
}

/// Converts floats to `dtype`, as a cast does.
///
/// # Safety
/// `from` must be readable for `count` floats. `to` must be aligned for `dtype` and writable for
/// `count` elements, `stride` elements apart.
#[inline(always)]
pub unsafe fn write_floats(
    dtype: DType,
    from: *const f32,
    to: *mut u8,
    stride: usize,
    count: usize,
) {
    // Most instruction sets convert vectors of floats only to 32 bits.
    let fits = |fits: bool, k: usize| fits & ((*from.add(k)).abs() < I32_LIMIT);
    if dtype == DType::I64 && (0..count).fold(true, fits) {
        return map(from, 1, to.cast(), stride, count, |x| i64::from(to_i32(x)));
    }
    convert! { dtype, from, 1, to, stride, count;
        DType::F32 => |x: f32| x,
        DType::F16 => f16::from_f32_const,
        DType::BF16 => bf16::from_f32_const,
        DType::F64 => |x: f32| f64::from(x),
        DType::I64 => |x: f32| x as i64,
        DType::I32 => to_i32,
        DType::U32 => |x: f32| x as u32,
        DType::I16 => |x| to_i32(x).clamp(i16::MIN.into(), i16::MAX.into()) as i16,
        DType::U16 => |x| to_i32(x).clamp(u16::MIN.into(), u16::MAX.into()) as u16,
        DType::I8 => |x| to_i32(x).clamp(i8::MIN.into(), i8::MAX.into()) as i8,
        DType::U8 => |x| to_i32(x).clamp(u8::MIN.into(), u8::MAX.into()) as u8,
        DType::Bool => |x: f32| x != 0.0,
    }
}

/// Converts elements of `dtype` to `f64`.
///
/// # Safety
/// As for [`read_floats`].
#[inline(always)]
pub unsafe fn read_doubles(
    dtype: DType,
    from: *const u8,
    stride: usize,
    to: *mut f64,
    count: usize,
) {
    convert! { dtype, from, stride, to, 1, count;
        DType::F64 => |x: f64| x,
        DType::F32 => |x: f32| f64::from(x),
        DType::F16 => f16::to_f64_const,
        DType::BF16 => bf16::to_f64_const,
        DType::I64 => |x: i64| x as f64,
        DType::I32 => |x: i32| f64::from(x),
        DType::U32 => |x: u32| f64::from(x),
        DType::I16 => |x: i16| f64::from(x),
        DType::U16 => |x: u16| f64::from(x),
        DType::I8 => |x: i8| f64::from(x),
        DType::U8 | DType::Bool => |x: u8| f64::from(x),
    }
}

/// Converts doubles to `dtype`, as a cast does. It must not be a 16-bit float.
///
/// # Safety
/// As for [`write_floats`].
#[inline(always)]
pub unsafe fn write_doubles(
    dtype: DType,
    from: *const f64,
    to: *mut u8,
    stride: usize,
    count: usize,
) {
    convert! { dtype, from, 1, to, stride, count;
        DType::F64 => |x: f64| x,
        DType::F32 => |x: f64| x as f32,
        DType::I64 => |x: f64| x as i64,
        DType::I32 => |x: f64| x as i32,
        DType::U32 => |x: f64| x as u32,
        DType::I16 => |x: f64| x as i16,
        DType::U16 => |x: f64| x as u16,
        DType::I8 => |x: f64| x as i8,
        DType::U8 => |x: f64| x as u8,
        DType::Bool => |x: f64| x != 0.0,
    }
}

/// Converts elements of `dtype` to `i64`.
///
/// # Safety
/// `from` must be aligned for `dtype` and readable for `count` elements, `stride` elements apart.
/// `to` must be writable for `count` integers.
#[inline(always)]
pub unsafe fn read_integers(
    dtype: DType,
    from: *const u8,
    stride: usize,
    to: *mut i64,
    count: usize,
) {
    convert! { dtype, from, stride, to, 1, count;
        DType::I64 => |x: i64| x,
        DType::I32 => |x: i32| i64::from(x),
        DType::U32 => |x: u32| i64::from(x),
        DType::I16 => |x: i16| i64::from(x),
        DType::U16 => |x: u16| i64::from(x),
        DType::I8 => |x: i8| i64::from(x),
        DType::U8 | DType::Bool => |x: u8| i64::from(x),
    }
}

/// Converts integers to `dtype`. Those that are too large wrap.
///
/// # Safety
/// `from` must be readable for `count` integers. `to` must be aligned for `dtype` and writable for
/// `count` elements, `stride` elements apart.
#[inline(always)]
pub unsafe fn write_integers(
    dtype: DType,
    from: *const i64,
    to: *mut u8,
    stride: usize,
    count: usize,
) {
    convert! { dtype, from, 1, to, stride, count;
        DType::I64 => |x: i64| x,
        DType::I32 | DType::U32 => |x: i64| x as i32,
        DType::I16 | DType::U16 => |x: i64| x as i16,
        DType::I8 | DType::U8 => |x: i64| x as i8,
        DType::Bool => |x: i64| x != 0,
    }
}

/// Copies booleans.
///
/// # Safety
/// `from` must be readable for `count` elements, `stride` apart, and `to` writable for as many.
#[inline(always)]
pub unsafe fn read_truths(_: DType, from: *const u8, stride: usize, to: *mut bool, count: usize) {
    map(from, stride, to, 1, count, |x| x != 0);
}

/// The reverse of [`read_truths`].
///
/// # Safety
/// `from` must be readable for `count` elements, and `to` writable for as many, `stride` apart.
#[inline(always)]
pub unsafe fn write_truths(_: DType, from: *const bool, to: *mut u8, stride: usize, count: usize) {
    map(from, 1, to, stride, count, u8::from);
}
