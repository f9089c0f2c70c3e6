//! Interval arithmetic, by which one size is shown to be at most another.

use std::ops;

/// The least and the greatest value that an expression can have.
///
/// An expression that leaves the range of `i64` fails to evaluate, so each result is clamped to
/// that range. The wider type only keeps one step from overflowing.
#[derive(Clone, Copy)]
pub struct Interval {
    pub low: i128,
    pub high: i128,
}

impl Interval {
    pub const ANY: Self = Self {
        low: i64::MIN as i128,
        high: i64::MAX as i128,
    };

    pub fn point(value: i64) -> Self {
        Self {
            low: value.into(),
            high: value.into(),
        }
    }

    pub fn min(self, other: Self) -> Self {
        Self {
            low: self.low.min(other.low),
            high: self.high.min(other.high),
        }
    }

    pub fn max(self, other: Self) -> Self {
        Self {
            low: self.low.max(other.low),
            high: self.high.max(other.high),
        }
    }

    /// The divisor must be positive.
    pub fn div_floor(self, divisor: i64) -> Self {
        Self {
            low: self.low.div_euclid(divisor.into()),
            high: self.high.div_euclid(divisor.into()),
        }
    }

    fn clamped(low: i128, high: i128) -> Self {
        let clamp = |value: i128| value.clamp(Self::ANY.low, Self::ANY.high);
        Self {
            low: clamp(low),
            high: clamp(high),
        }
    }
}

impl ops::Add for Interval {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::clamped(self.low + other.low, self.high + other.high)
    }
}

impl ops::Mul for Interval {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let corners = [
            self.low * other.low,
            self.low * other.high,
            self.high * other.low,
            self.high * other.high,
        ];
        let low = corners.into_iter().fold(i128::MAX, i128::min);
        let high = corners.into_iter().fold(i128::MIN, i128::max);
        Self::clamped(low, high)
    }
}
