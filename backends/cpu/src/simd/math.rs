//! Transcendental functions as polynomials, each a weighted minimax fit within a few units in the
//! last place.

use std::f32::consts::{FRAC_1_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, SQRT_2};

use super::{Lanewise, Vector};

/// Adding this rounds a small float to an integer, and leaves that integer in the lowest bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// `2^x` from -1/2 to 1/2.
const EXP2: [f32; 6] = [
    1.0,
    LN_2 - 1.8e-7,
    0.240_222_42,
    0.055_507_336,
    0.009_671_518,
    0.001_326_474_2,
];

/// `e^x` from -ln 2 / 2 to ln 2 / 2.
const EXP: [f32; 6] = [
    1.0,
    0.999_999_7,
    0.499_991_5,
    0.166_676_36,
    0.041_897_953,
    0.008_290_324,
];

/// ln 2 in two parts, the first so short that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// `coefficients[0] + coefficients[1] * x + ...`
#[inline(always)]
fn polynomial<V: Lanewise, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = x.all(coefficients[N - 1]);
    for k in (0..N - 1).rev() {
        sum = sum.mul_add(x, x.all(coefficients[k]));
    }
    sum
}

/// `2^x`, for `x` from -126 to 127. NaN gives any value.
#[inline(always)]
fn exp2_of_normal<V: Lanewise>(x: V) -> V {
    let shifted = x + x.all(ROUNDER);
    let fraction = x - (shifted - x.all(ROUNDER));
    polynomial(fraction, EXP2).add_i32(shifted.shift_left::<23>())
}

/// Splits `x` into `n * ln 2`, for an integer `n`, and a small rest.
#[inline(always)]
fn reduce<V: Lanewise>(x: V) -> (V, V) {
    let n = x.mul_add(x.all(LOG2_E), x.all(ROUNDER)) - x.all(ROUNDER);
    let rough_rest = n.mul_add(x.all(-LN_2_HIGH), x);
    (n, n.mul_add(x.all(-LN_2_LOW), rough_rest))
}

/// Splits `e^x` into an integer `n` and a factor near 1, whose product with `2^n` it is.
#[inline(always)]
fn split_exp<V: Lanewise>(x: V) -> (V, V) {
    let (n, rest) = reduce(x);
    (n, polynomial(rest, EXP))
}

/// `2^n` for an integer from -126 to 127; 0 for -127, and infinity for 128.
#[inline(always)]
fn power_of_two<V: Lanewise>(n: V) -> V {
    (n + n.all(ROUNDER + 127.0)).shift_left::<23>()
}

/// `e^x` over the whole range.
#[inline(always)]
pub fn exp<V: Lanewise>(x: V) -> V {
    let (n, factor) = split_exp(x.at_least(x.all(-105.0)).at_most(x.all(89.5)));
    // `2^n` may be out of range where the result is not, so it is applied in two halves.
    let half = (n * n.all(0.5)).floor();
    factor * power_of_two(half) * power_of_two(n - half)
}

/// `e^-x`, which reaches 0 above 87.7 and infinity below -88.4, a little early.
#[inline(always)]
fn exp_of_minus<V: Lanewise>(x: V) -> V {
    const BIASED: f32 = ROUNDER + 127.0;
    let x = x.at_least(x.all(-88.7)).at_most(x.all(88.0));
    let shifted = x.mul_add(x.all(-LOG2_E), x.all(BIASED));
    let n = shifted - x.all(BIASED);
    let rest = n.mul_add(x.all(LN_2_LOW), n.mul_add(x.all(LN_2_HIGH), x));
    let [a, b, c, d, e, f] = EXP;
    polynomial(rest, [a, -b, c, -d, e, -f]) * shifted.shift_left::<23>()
}

/// `e^x` for `x <= 0`, as softmax needs it. What is below 1e-30 becomes 0, so that no product with
/// it is subnormal.
#[inline(always)]
pub fn exp_of_negative<V: Lanewise>(x: V) -> V {
    const BIASED: f32 = ROUNDER + 127.0;
    let is_negligible = x.less(x.all(-100.0 * LN_2));
    let shifted = x.mul_add(x.all(LOG2_E), x.all(BIASED));
    let fraction = x.mul_add(x.all(LOG2_E), x.all(BIASED) - shifted);
    let factor = polynomial(fraction, EXP2);
    is_negligible.select(x.all(0.0), factor * shifted.shift_left::<23>())
}

/// `e^x` for `x <= 0`, down to the least subnormal number.
#[inline(always)]
pub fn exp_of_negative_exactly<V: Lanewise>(x: V) -> V {
    // Masked scores are common, and must not pass through subnormal numbers on their way to 0.
    let is_zero = x.less(x.all(-104.0));
    let (n, factor) = split_exp(is_zero.select(x.all(0.0), x));
    let scaled = factor * power_of_two(n + x.all(32.0));
    is_zero.select(x.all(0.0), scaled * x.all(1.0 / 4_294_967_296.0))
}

/// The natural logarithm.
#[inline(always)]
pub fn log<V: Lanewise>(x: V) -> V {
    const ATANH: [f32; 5] = [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0];
    // Split `x` into a power of two and a mantissa near 1. A subnormal is scaled by 2²⁴ first.
    let is_subnormal = x.less(x.all(f32::MIN_POSITIVE));
    let normal = is_subnormal.select(x * x.all(16_777_216.0), x);
    let exponent =
        normal.shift_right::<23>().i32_to_float() - is_subnormal.select(x.all(151.0), x.all(127.0));
    let mantissa = normal
        .and(x.all(f32::from_bits(0x007f_ffff)))
        .or(x.all(1.0));
    let is_high = x.all(SQRT_2).less(mantissa);
    let exponent = exponent + is_high.and(x.all(1.0));
    let mantissa = is_high.select(mantissa * x.all(0.5), mantissa);

    // The series of 2 * atanh, which converges fast between 1 / sqrt 2 and sqrt 2.
    let ratio = (mantissa - x.all(1.0)) / (mantissa + x.all(1.0));
    let series = ratio * polynomial(ratio * ratio, ATANH);

    // Infinity stays, 0 gives minus infinity, and anything below that NaN.
    let is_finite = x.less(x.all(f32::INFINITY));
    let of_positive = is_finite.select(exponent.mul_add(x.all(LN_2), series), x);
    let is_positive = x.all(0.0).less(x);
    let is_zero = x.equal(x.all(0.0));
    is_positive.select(
        of_positive,
        is_zero.select(x.all(f32::NEG_INFINITY), x.all(f32::NAN)),
    )
}

/// `e^x - 1`, exact near 0.
#[inline(always)]
pub fn expm1<V: Lanewise>(x: V) -> V {
    const TAYLOR: [f32; 7] = [
        1.0,
        1.0 / 2.0,
        1.0 / 6.0,
        1.0 / 24.0,
        1.0 / 120.0,
        1.0 / 720.0,
        1.0 / 5040.0,
    ];
    let (n, rest) = reduce(x.at_least(x.all(-80.0)).at_most(x.all(88.8)));
    let excess = rest * polynomial(rest, TAYLOR);
    // The result is `2^n * excess + 2^n - 1`. Computing half of it keeps `2^n` in range.
    let half = power_of_two(n - x.all(1.0));
    excess.mul_add(half, half - x.all(0.5)) * x.all(2.0)
}

/// `log(1 + x)`, exact near 0.
#[inline(always)]
pub fn log1p<V: Lanewise>(x: V) -> V {
    let sum = x + x.all(1.0);
    // Rounding the sum loses low bits of `x`, which this gives back.
    let correction = (x - (sum - x.all(1.0))) / sum;
    log(sum) + correction.and(correction.abs().less(x.all(1.0)))
}

/// The largest argument that [`sin`] and [`cos`] reduce accurately.
pub const LARGEST_ANGLE: f32 = 8192.0;

/// `sin(x - turns * pi)`, negated where `flips` is odd.
#[inline(always)]
fn reduced_sine<V: Lanewise>(x: V, turns: V, flips: V) -> V {
    const SINE: [f32; 5] = [
        1.0,
        -0.166_666_6,
        0.008_333_066_5,
        -0.000_198_096_01,
        2.605_776_2e-6,
    ];
    // Pi in four parts, the first three so short that their products with `turns` are exact.
    const PARTS: [f64; 3] = [201.0 / 64.0, 507.0 / 524_288.0, 673.0 / 1_073_741_824.0];
    let last = std::f64::consts::PI - PARTS[0] - PARTS[1] - PARTS[2];
    let mut angle = x;
    for part in [PARTS[0], PARTS[1], PARTS[2], last] {
        angle = turns.mul_add(x.all(-part as f32), angle);
    }
    let series = polynomial(angle * angle, SINE);
    (angle * series).xor((flips + x.all(ROUNDER)).shift_left::<31>())
}

/// The sine, up to [`LARGEST_ANGLE`].
#[inline(always)]
pub fn sin<V: Lanewise>(x: V) -> V {
    let turns = (x * x.all(FRAC_1_PI)).round();
    reduced_sine(x, turns, turns)
}

/// The cosine, up to [`LARGEST_ANGLE`].
#[inline(always)]
pub fn cos<V: Lanewise>(x: V) -> V {
    let flips = x.mul_add(x.all(FRAC_1_PI), x.all(0.5)).round();
    reduced_sine(x, flips - x.all(0.5), flips)
}

/// The arc tangent.
#[inline(always)]
pub fn atan<V: Lanewise>(x: V) -> V {
    const TAYLOR: [f32; 9] = [
        1.0,
        -1.0 / 3.0,
        1.0 / 5.0,
        -1.0 / 7.0,
        1.0 / 9.0,
        -1.0 / 11.0,
        1.0 / 13.0,
        -1.0 / 15.0,
        1.0 / 17.0,
    ];
    // Turn the angle by a quarter or a half of pi, so that its tangent is at most that of pi / 8.
    let (size, one) = (x.abs(), x.all(1.0));
    let is_steep = x.all(SQRT_2 + 1.0).less(size);
    let is_turned = x.all(SQRT_2 - 1.0).less(size);
    let rise = is_steep.select(one.negate(), size - is_turned.and(one));
    let run = is_steep.select(size, is_turned.and(size) + one);
    let turn = is_steep.select(x.all(FRAC_PI_2), is_turned.and(x.all(FRAC_PI_4)));
    let tangent = rise / run;
    with_sign_of(
        tangent.mul_add(polynomial(tangent * tangent, TAYLOR), turn),
        x,
    )
}

/// `log(1 + excess)`, or `log(2 x)` where `x` is so large that its square may have overflowed.
#[inline(always)]
fn log_of_sum_with_root<V: Lanewise>(x: V, excess: V) -> V {
    let is_huge = x.all(1e9).less(x);
    log1p(is_huge.select(x, excess)) + is_huge.and(x.all(LN_2))
}

#[inline(always)]
pub fn asinh<V: Vector>(x: V) -> V {
    let (size, one) = (x.abs(), x.all(1.0));
    let excess = size + x * x / (one + x.mul_add(x, one).sqrt());
    with_sign_of(log_of_sum_with_root(size, excess), x)
}

#[inline(always)]
pub fn acosh<V: Vector>(x: V) -> V {
    let (below, above) = (x - x.all(1.0), x + x.all(1.0));
    log_of_sum_with_root(x, below + below.sqrt() * above.sqrt())
}

/// The hyperbolic sine and cosine.
#[inline(always)]
pub fn sinh_and_cosh<V: Lanewise>(x: V) -> (V, V) {
    // With half the argument, nothing overflows before the result does, which is by 100.
    let excess = expm1(x.abs().at_most(x.all(100.0)) * x.all(0.5));
    let root = excess + x.all(1.0);
    let half_sinh = (excess + excess / root) * x.all(0.5);
    let half_cosh = (root + x.all(1.0) / root) * x.all(0.5);
    let twice = half_sinh + half_sinh;
    (
        with_sign_of(twice * half_cosh, x),
        twice.mul_add(half_sinh, x.all(1.0)),
    )
}

#[inline(always)]
pub fn sigmoid<V: Lanewise>(x: V) -> V {
    times_sigmoid(x.all(1.0), x)
}

/// `factor * sigmoid(x)`.
#[inline(always)]
pub fn times_sigmoid<V: Lanewise>(factor: V, x: V) -> V {
    factor / (x.all(1.0) + exp_of_minus(x))
}

/// Near 0 the general formulas cancel, and an odd polynomial takes over.
const NEAR_ZERO: f32 = 0.6;

#[inline(always)]
fn with_sign_of<V: Lanewise>(magnitude: V, x: V) -> V {
    magnitude.or(x.and(x.all(-0.0)))
}

#[inline(always)]
pub fn tanh<V: Lanewise>(x: V) -> V {
    const ODD_TERMS: [f32; 5] = [
        1.0,
        -0.333_325_98,
        0.133_131_15,
        -0.052_211_706,
        0.015_612_467,
    ];
    let size = x.abs();
    let near = x * polynomial(x * x, ODD_TERMS);
    let growth = exp2_of_normal(size.at_most(x.all(10.0)) * x.all(2.0 * LOG2_E));
    let far = x.all(1.0) - x.all(2.0) / (growth + x.all(1.0));
    x.all(NEAR_ZERO)
        .less(size)
        .select(with_sign_of(far, x), near)
}

/// The normal distribution's mass beyond `size`, for `size` from 0 to [`FARTHEST_TAIL`].
#[inline(always)]
fn normal_tail<V: Lanewise>(size: V) -> V {
    let logarithm = [
        -1.0,
        -1.151_121_9,
        -0.459_041_5,
        -0.053_027_682,
        0.007_823_522,
        -0.000_689_349_7,
        2.386_294_7e-5,
    ];
    exp2_of_normal(polynomial(size, logarithm))
}

const FARTHEST_TAIL: f32 = 9.0;

#[inline(always)]
pub fn erf<V: Lanewise>(x: V) -> V {
    const ODD_TERMS: [f32; 5] = [
        std::f32::consts::FRAC_2_SQRT_PI,
        -0.376_125_13,
        0.112_809_91,
        -0.026_646_972,
        0.004_512_334,
    ];
    let size = x.abs();
    let near = x * polynomial(x * x, ODD_TERMS);
    let far = normal_tail((size * x.all(SQRT_2)).at_most(x.all(FARTHEST_TAIL)))
        .mul_add(x.all(-2.0), x.all(1.0));
    x.all(NEAR_ZERO)
        .less(size)
        .select(with_sign_of(far, x), near)
}

#[inline(always)]
pub fn gelu<V: Lanewise>(x: V) -> V {
    let size = x.abs().at_most(x.all(FARTHEST_TAIL));
    size.negate()
        .mul_add(normal_tail(size), x.at_least(x.all(0.0)))
}

#[inline(always)]
pub fn gelu_tanh<V: Lanewise>(x: V) -> V {
    // (1 + tanh(u)) / 2 is sigmoid(2 * u).
    const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * SQRT_2;
    times_sigmoid(
        x,
        x * (x * x).mul_add(x.all(SLOPE * 0.044_715), x.all(SLOPE)),
    )
}
