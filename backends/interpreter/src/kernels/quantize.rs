//! Quantization rounds to integers, so unlike the other kernels these compute in the operands' own
//! precision: a wider quotient would now and then fall on the other side of a tie.

use tindra_backend::Result;
use tindra_ir::op::Quantization;

use crate::element::{Input, Output, encode, round_to};
use crate::walk::Around;

/// The scale or zero point that serves each element of `x`.
pub fn spread<'a>(
    how: &Quantization,
    x: Input<'_>,
    parameter: Input<'a>,
) -> Result<impl Fn(usize) -> f64 + use<'a>> {
    let (around, block) = (
        (parameter.len() != 1)
            .then(|| Around::new(x.shape, how.axis))
            .transpose()?,
        how.block,
    );
    Ok(move |index: usize| {
        parameter.float(match around {
            None => 0,
            Some(Around { size, inner, .. }) if block == 0 => index / inner % size,
            Some(Around { size, inner, .. }) => {
                (index / inner / size * size.div_ceil(block) + index / inner % size / block) * inner
                    + index % inner
            }
        })
    })
}

pub fn quantize(how: &Quantization, operands: &[Input<'_>], y: &mut Output<'_>) -> Result<()> {
    let x = operands[0];
    let (scale, zero) = (spread(how, x, operands[1])?, spread(how, x, operands[2])?);
    for index in 0..x.len() {
        let quotient = round_to(x.dtype, x.float(index) / scale(index));
        let steps = if y.dtype.is_float() {
            quotient
        } else {
            quotient.round_ties_even()
        };
        y.set_bits(index, encode(y.dtype, steps + zero(index), how.saturate));
    }
    Ok(())
}

pub fn dequantize(how: &Quantization, operands: &[Input<'_>], y: &mut Output<'_>) -> Result<()> {
    let x = operands[0];
    let (scale, zero) = (spread(how, x, operands[1])?, spread(how, x, operands[2])?);
    (0..x.len())
        .for_each(|index| y.set_float(index, (x.float(index) - zero(index)) * scale(index)));
    Ok(())
}

pub fn dynamic_quantize(x: Input<'_>, results: &mut [Output<'_>]) -> Result<()> {
    let values = x.tensor.as_slice::<f32>()?;
    let (least, greatest) = values
        .iter()
        .fold((0f32, 0f32), |(low, high), &v| (low.min(v), high.max(v)));
    let scale = if least == greatest {
        1.0
    } else {
        (greatest - least) / 255.0
    };
    let zero = (-least / scale).clamp(0.0, 255.0).round_ties_even();
    for (index, value) in values.iter().enumerate() {
        results[0].set_float(index, ((value / scale).round_ties_even() + zero).into());
    }
    results[1].set_float(0, scale.into());
    results[2].set_float(0, zero.into());
    Ok(())
}
