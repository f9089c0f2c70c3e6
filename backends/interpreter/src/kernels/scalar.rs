//! The element-wise functions, on one element.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tindra_backend::{Error, Result};
use tindra_ir::op::{BinaryOp, UnaryOp};

use crate::dispatch::unknown;

/// The greater, or NaN if either is.
pub fn max(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

/// The smaller, or NaN if either is.
pub fn min(a: f64, b: f64) -> f64 {
    if a.is_nan() || a < b { a } else { b }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// A function of a float.
pub fn unary_float(op: UnaryOp, x: f64) -> Result<f64> {
    Ok(match op {
        UnaryOp::Abs => x.abs(),
        UnaryOp::Neg => -x,
        UnaryOp::Sign if x == 0.0 => 0.0,
        UnaryOp::Sign => x.signum(),
        UnaryOp::Relu => max(x, 0.0),
        UnaryOp::Reciprocal => x.recip(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Sigmoid => sigmoid(x),
        UnaryOp::Silu => x * sigmoid(x),
        UnaryOp::Gelu => x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)) / 2.0,
        UnaryOp::GeluTanh => {
            x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh()) / 2.0
        }
        UnaryOp::HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
        UnaryOp::HardSigmoid { alpha, beta } => {
            (f64::from(alpha) * x + f64::from(beta)).clamp(0.0, 1.0)
        }
        UnaryOp::LeakyRelu { alpha } => binary_float(BinaryOp::PRelu, x, alpha.into())?,
        UnaryOp::Clip {
            min: low,
            max: high,
        } => min(max(x, low.into()), high.into()),
        UnaryOp::Tan => x.tan(),
        UnaryOp::Asin => x.asin(),
        UnaryOp::Acos => x.acos(),
        UnaryOp::Atan => x.atan(),
        UnaryOp::Sinh => x.sinh(),
        UnaryOp::Cosh => x.cosh(),
        UnaryOp::Asinh => libm::asinh(x),
        // The library gives a number for some large negative arguments.
        UnaryOp::Acosh if x < 1.0 => f64::NAN,
        UnaryOp::Acosh => libm::acosh(x),
        UnaryOp::Atanh => libm::atanh(x),
        UnaryOp::Expm1 => x.exp_m1(),
        UnaryOp::Log1p => x.ln_1p(),
        UnaryOp::Softplus => max(x, 0.0) + (-x.abs()).exp().ln_1p(),
        UnaryOp::Elu { alpha } if x < 0.0 => f64::from(alpha) * x.exp_m1(),
        UnaryOp::Elu { .. } => x,
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::IsNan => x.is_nan().into(),
        _ => return Err(unknown(op.name())),
    })
}

pub fn unary_int(op: UnaryOp, x: i128) -> Result<i128> {
    Ok(match op {
        UnaryOp::Abs => x.abs(),
        UnaryOp::Neg => -x,
        UnaryOp::Sign => x.signum(),
        UnaryOp::Relu => x.max(0),
        UnaryOp::Not => (x == 0).into(),
        _ => return Err(unknown(op.name())),
    })
}

fn compare<T: PartialOrd>(op: BinaryOp, a: T, b: T) -> Result<bool> {
    Ok(match op {
        BinaryOp::Equal => a == b,
        BinaryOp::Less => a < b,
        BinaryOp::LessOrEqual => a <= b,
        BinaryOp::Greater => a > b,
        BinaryOp::GreaterOrEqual => a >= b,
        _ => return Err(unknown(op.name())),
    })
}

/// A function of two floats. Truth is 1.
#[inline]
pub fn binary_float(op: BinaryOp, a: f64, b: f64) -> Result<f64> {
    Ok(match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Mod => match a % b {
            0.0 => 0f64.copysign(b),
            rest if (rest < 0.0) != (b < 0.0) => rest + b,
            rest => rest,
        },
        BinaryOp::Fmod => a % b,
        BinaryOp::Pow => a.powf(b),
        BinaryOp::Min => min(a, b),
        BinaryOp::Max => max(a, b),
        BinaryOp::PRelu if a < 0.0 => a * b,
        BinaryOp::PRelu => a,
        _ => compare(op, a, b)?.into(),
    })
}

/// The lowest 64 bits of the result are right, which is all that is stored.
pub fn binary_int(op: BinaryOp, a: i128, b: i128) -> Result<i128> {
    Ok(match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Div | BinaryOp::Mod | BinaryOp::Fmod if b == 0 => {
            return Err(Error::invalid("integer division by zero"));
        }
        BinaryOp::Div => a / b,
        BinaryOp::Mod => (a % b + b) % b,
        BinaryOp::Fmod => a % b,
        BinaryOp::Pow => power(a, b)?,
        BinaryOp::Min => a.min(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::PRelu if a < 0 => a.wrapping_mul(b),
        BinaryOp::PRelu => a,
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::ShiftLeft => a << if (0..64).contains(&b) { b } else { 64 },
        BinaryOp::ShiftRight => a >> if (0..64).contains(&b) { b } else { 64 },
        _ => compare(op, a, b)?.into(),
    })
}

/// Exponentiation by squaring, which wraps. A negative power truncates as division does.
fn power(base: i128, exponent: i128) -> Result<i128> {
    if exponent < 0 && base.abs() != 1 {
        return binary_int(BinaryOp::Div, 1, base);
    }
    let magnitude = exponent.unsigned_abs();
    let mut result = 1i128;
    for bit in (0..u128::BITS - magnitude.leading_zeros()).rev() {
        result = result.wrapping_mul(result);
        if magnitude >> bit & 1 == 1 {
            result = result.wrapping_mul(base);
        }
    }
    Ok(result)
}
