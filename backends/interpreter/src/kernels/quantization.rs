//! Quantization rounds to integers, so unlike the other kernels these compute in the operands' own
//! precision: a wider quotient would now and then fall on the other side of a tie.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::Quantization;
use tindra_ir::op::family::Quantizing;

use super::KernelCall;
use crate::element::{Input, Output, encode, round_to};
use crate::walk::AxisView;

pub fn run(call: &KernelCall<'_>, op: Quantizing<'_>) -> Result<Vec<Tensor>> {
    match op {
        Quantizing::Quantize(layout) => call.fill(|y| quantize(layout, call.required(), y)),
        Quantizing::Dequantize(layout) => call.fill(|y| dequantize(layout, call.required(), y)),
        Quantizing::DynamicQuantize => {
            call.fill_all(|results| dynamic_quantize(call.required(), results))
        }
    }
}

/// A function from an offset in `x` to the scale or zero point that serves that element.
pub fn per_element<'a>(
    layout: &Quantization,
    x: Input<'_>,
    parameter: Input<'a>,
) -> Result<impl Fn(usize) -> f64 + use<'a>> {
    let block = layout.block;
    let view = if parameter.len() == 1 {
        None
    } else {
        Some(AxisView::new(x.shape, layout.axis)?)
    };
    Ok(move |index: usize| {
        let Some(AxisView { size, inner, .. }) = view else {
            return parameter.float(0);
        };
        let position = index / inner % size;
        if block == 0 {
            return parameter.float(position);
        }
        let outer = index / inner / size;
        let block_index = outer * size.div_ceil(block) + position / block;
        parameter.float(block_index * inner + index % inner)
    })
}

fn quantize(
    layout: &Quantization,
    [x, scale, zero]: [Input<'_>; 3],
    y: &mut Output<'_>,
) -> Result<()> {
    let scale = per_element(layout, x, scale)?;
    let zero = per_element(layout, x, zero)?;
    for index in 0..x.len() {
        y.cx.tick(4)?;
        let mut steps = round_to(x.dtype, x.float(index) / scale(index));
        if !y.dtype.is_float() {
            steps = steps.round_ties_even();
        }
        y.set_bits(index, encode(y.dtype, steps + zero(index), layout.saturate));
    }
    Ok(())
}

fn dequantize(
    layout: &Quantization,
    [x, scale, zero]: [Input<'_>; 3],
    y: &mut Output<'_>,
) -> Result<()> {
    let scale = per_element(layout, x, scale)?;
    let zero = per_element(layout, x, zero)?;
    for index in 0..x.len() {
        y.cx.tick(4)?;
        y.set_float(index, (x.float(index) - zero(index)) * scale(index));
    }
    Ok(())
}

fn dynamic_quantize([x]: [Input<'_>; 1], results: &mut [Output<'_>]) -> Result<()> {
    let [y, y_scale, y_zero] = results else {
        unreachable!("the type rule gives three results");
    };
    let values = x.tensor.as_slice::<f32>()?;
    // The range always includes 0, so that 0 is represented exactly.
    let mut least = 0f32;
    let mut greatest = 0f32;
    for &value in values {
        y.cx.tick(1)?;
        least = least.min(value);
        greatest = greatest.max(value);
    }
    let scale = if least == greatest {
        1.0
    } else {
        (greatest - least) / 255.0
    };
    let zero = (-least / scale).clamp(0.0, 255.0).round_ties_even();
    for (index, value) in values.iter().enumerate() {
        y.cx.tick(4)?;
        y.set_float(index, ((value / scale).round_ties_even() + zero).into());
    }
    y_scale.set_float(0, scale.into());
    y_zero.set_float(0, zero.into());
    Ok(())
}
