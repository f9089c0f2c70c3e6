//! How real numbers map to 8-bit integers.

/// How a range of real numbers is laid over the integers. Weights always have zero point 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scheme {
    /// The ends of the range become -128 and 127.
    #[default]
    Asymmetric,
    /// The zero point is 0, and the greater magnitude becomes 127.
    Symmetric,
    /// As [`Self::Symmetric`], with the scale rounded up to a power of two.
    PowerOfTwo,
}

impl Scheme {
    /// A positive, normal scale that suits the scheme, for steps of about this size.
    pub(crate) fn scale(self, step: f64) -> f32 {
        let step = if step > 0.0 {
            step.clamp(f32::MIN_POSITIVE.into(), 2f64.powi(127)) as f32
        } else {
            1.0
        };
        if self != Self::PowerOfTwo {
            return step;
        }
        // Any set bit of the mantissa carries into the exponent, which rounds up.
        const MANTISSA: u32 = (1 << 23) - 1;
        f32::from_bits((step.to_bits() + MANTISSA) & !MANTISSA)
    }
}

/// A mapping in which `real = scale * (q - zero_point)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parameters {
    scale: f32,
    zero_point: i8,
}

impl Parameters {
    /// The mapping with this scale, which should be positive, and zero point.
    pub fn new(scale: f32, zero_point: i8) -> Self {
        Self { scale, zero_point }
    }

    /// The mapping that covers a range. That is first widened to include 0, which is represented
    /// exactly.
    pub fn covering(min: f32, max: f32, scheme: Scheme) -> Self {
        let min = f64::from(min.min(0.0));
        let max = f64::from(max.max(0.0));
        if scheme != Scheme::Asymmetric {
            return Self::new(scheme.scale(max.max(-min) / 127.0), 0);
        }
        let scale = scheme.scale((max - min) / 255.0);
        let zero_point = (-128.0 - min / f64::from(scale)).round_ties_even();
        Self::new(scale, zero_point as i8)
    }

    /// The distance between neighbouring values.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The integer that stands for 0.
    pub fn zero_point(&self) -> i8 {
        self.zero_point
    }

    /// The nearest integer, ties to even and saturating, as ONNX's `QuantizeLinear` gives it.
    pub fn quantize(&self, real: f32) -> i8 {
        ((real / self.scale).round_ties_even() + f32::from(self.zero_point)) as i8
    }

    /// The real number that an integer stands for.
    pub fn dequantize(&self, q: i8) -> f32 {
        (f32::from(q) - f32::from(self.zero_point)) * self.scale
    }
}
