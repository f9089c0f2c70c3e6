//! The floats of 8 and 4 bits. Their magnitudes ascend with their codes, as IEEE's do.

use tindra_ir::DType;

/// What a format does with the codes that are not finite numbers.
#[derive(Clone, Copy, PartialEq)]
enum Specials {
    /// Infinity follows the largest number, and NaNs follow it.
    Ieee,
    /// The last magnitude is NaN.
    LastIsNan,
    /// The code of negative zero is NaN.
    NegativeZeroIsNan,
    None,
}

/// One format. A *code* is an element's bits, and its *magnitude* is those without the sign.
#[derive(Clone, Copy)]
pub struct Minifloat {
    /// The sign bit, as a mask.
    sign: u8,
    mantissa_bits: i32,
    /// What is added to the exponent.
    bias: i32,
    /// The code of the largest finite number.
    largest: u8,
    specials: Specials,
}

impl Minifloat {
    pub fn of(dtype: DType) -> Option<Self> {
        let (sign, mantissa_bits, bias, largest, specials) = match dtype {
            DType::F8E4M3FN => (0x80, 3, 7, 0x7e, Specials::LastIsNan),
            DType::F8E4M3FNUZ => (0x80, 3, 8, 0x7f, Specials::NegativeZeroIsNan),
            DType::F8E5M2 => (0x80, 2, 15, 0x7b, Specials::Ieee),
            DType::F8E5M2FNUZ => (0x80, 2, 16, 0x7f, Specials::NegativeZeroIsNan),
            DType::F4E2M1 => (0x8, 1, 1, 0x7, Specials::None),
            _ => return None,
        };
        Some(Self {
            sign,
            mantissa_bits,
            bias,
            largest,
            specials,
        })
    }

    pub fn decode(self, code: u8) -> f64 {
        let magnitude = code & !self.sign;
        let value = if self.specials == Specials::Ieee && magnitude == self.largest + 1 {
            f64::INFINITY
        } else if magnitude > self.largest
            || (self.specials == Specials::NegativeZeroIsNan && code == self.sign)
        {
            f64::NAN
        } else {
            // Subnormals share the exponent of the least normals. `steps` counts units in the last
            // place, with the implicit leading bit.
            let exponent = i32::from(magnitude >> self.mantissa_bits).max(1);
            let steps = i32::from(magnitude) - ((exponent - 1) << self.mantissa_bits);
            libm::ldexp(steps.into(), exponent - self.bias - self.mantissa_bits)
        };
        if code & self.sign == 0 { value } else { -value }
    }

    /// Rounds to the nearest, ties to even.
    pub fn encode(self, value: f64, saturate: bool) -> u8 {
        let sign = if value.is_sign_negative() {
            self.sign
        } else {
            0
        };
        let nan = match self.specials {
            Specials::Ieee | Specials::LastIsNan => sign | 0x7f,
            Specials::NegativeZeroIsNan | Specials::None => self.sign,
        };
        if value.is_nan() {
            return nan;
        }
        // As in `decode`, backwards. If `steps` rounds up to a power of two, it carries into the
        // exponent.
        let bounded = value.abs().clamp(f64::MIN_POSITIVE, f32::MAX.into());
        let exponent = (libm::ilogb(bounded) + self.bias).max(1);
        let steps = libm::ldexp(bounded, self.bias + self.mantissa_bits - exponent)
            .round_ties_even() as i32;
        let magnitude = ((exponent - 1) << self.mantissa_bits) + steps;
        match self.specials {
            Specials::NegativeZeroIsNan if magnitude == 0 => 0,
            _ if magnitude <= self.largest.into() => sign | magnitude as u8,
            _ if saturate || self.specials == Specials::None => sign | self.largest,
            Specials::Ieee => sign | (self.largest + 1),
            _ => nan,
        }
    }
}

/// The value of an `F8E8M0` code, which is only an exponent.
pub fn decode_power(code: u8) -> f64 {
    if code == 0xff {
        f64::NAN
    } else {
        libm::ldexp(1.0, i32::from(code) - 127)
    }
}

/// The least power of two that is at least the magnitude.
pub fn encode_power(value: f64, saturate: bool) -> u8 {
    let magnitude = value.abs();
    let is_in_range = (decode_power(0)..=decode_power(0xfe)).contains(&magnitude);
    if value.is_nan() || !(saturate || is_in_range) {
        return 0xff;
    }
    (0..0xfe)
        .find(|&code| decode_power(code) >= magnitude)
        .unwrap_or(0xfe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_survives_and_midpoints_round_to_even() {
        let largest = [448.0, 240.0, 57344.0, 57344.0, 6.0];
        for (format, largest) in DType::ALL
            .iter()
            .filter_map(|&dtype| Minifloat::of(dtype))
            .zip(largest)
        {
            assert_eq!(format.decode(format.largest), largest);
            for code in
                (0..=format.sign - 1 + format.sign).filter(|&code| !format.decode(code).is_nan())
            {
                assert_eq!(format.encode(format.decode(code), false), code);
            }
            for code in 0..format.largest {
                let midpoint = (format.decode(code) + format.decode(code + 1)) / 2.0;
                assert_eq!(format.encode(midpoint, true), code + code % 2);
            }
        }
    }
}
