//! Convolutions of images of any rank.

use tindra_backend::Result;
use tindra_ir::op::family::Convolution;
use tindra_ir::op::{Conv, ConvTranspose, Quantization};
use tindra_ir::{DType, Tensor};

use super::KernelCall;
use super::accumulator::{Accumulator, Integer};
use super::quantization::per_element;
use super::window::Windows;
use crate::context::NodeContext;
use crate::element::{Input, Output};

pub fn run(call: &KernelCall<'_>, op: Convolution<'_>) -> Result<Vec<Tensor>> {
    call.fill(|y| match op {
        Convolution::Conv(attributes) => conv(call, attributes, y),
        Convolution::ConvInteger(attributes) => conv_integer(call, attributes, y),
        Convolution::ConvTranspose(attributes) => conv_transpose(call, attributes, y),
    })
}

fn conv(call: &KernelCall<'_>, conv: &Conv, y: &mut Output<'_>) -> Result<()> {
    let [x, weights] = call.required();
    let bias = call.optional(2);
    if y.dtype.is_float() {
        correlate::<f64>(call.cx, conv, [x, weights], bias, y)
    } else {
        correlate::<Integer>(call.cx, conv, [x, weights], bias, y)
    }
}

fn conv_integer(call: &KernelCall<'_>, conv: &Conv, y: &mut Output<'_>) -> Result<()> {
    let [x, weights, x_zero, weights_zero] = call.required();
    let x = less_zero_points(call.cx, x, x_zero, 1)?;
    let weights = less_zero_points(call.cx, weights, weights_zero, 0)?;
    correlate::<Integer>(call.cx, conv, [&x, &weights].map(Input::new), None, y)
}

/// An 8-bit operand less its zero points, which may vary along `axis`, as `i16`.
fn less_zero_points(
    cx: &NodeContext<'_>,
    x: Input<'_>,
    zero: Input<'_>,
    axis: i64,
) -> Result<Tensor> {
    let zero = per_element(&Quantization::along(axis), x, zero)?;
    let mut result = cx.counting_results(true).zeros(DType::I16, x.shape)?;
    for (index, element) in result.as_mut_slice::<i16>()?.iter_mut().enumerate() {
        cx.tick(2)?;
        *element = (x.float(index) - zero(index)) as i16;
    }
    Ok(result)
}

fn correlate<T: Accumulator>(
    cx: &NodeContext<'_>,
    conv: &Conv,
    [x, weights]: [Input<'_>; 2],
    bias: Option<Input<'_>>,
    y: &mut Output<'_>,
) -> Result<()> {
    let windows = Windows::new(&conv.window, &x.shape[2..], &weights.shape[2..])?;
    let channels = x.shape[1];
    let filters = weights.shape[0];
    let group_channels = weights.shape[1];
    let group_filters = filters / conv.groups;
    let pixels: usize = x.shape[2..].iter().product();
    let taps: usize = weights.shape[2..].iter().product();

    // Reorder the weights to `[channel, tap, filter]`, so the innermost loop runs along memory.
    let filter_length = group_channels * taps;
    let weights = y.cx.scratch(weights.len(), |index| {
        T::read(weights, index % filters * filter_length + index / filters)
    })?;

    let mut sums = y.cx.scratch(filters, |_| T::default())?;
    for image in 0..x.shape[0] {
        for window in 0..windows.len() {
            cx.tick(32 + 2 * filters)?;
            for (filter, sum) in sums.iter_mut().enumerate() {
                *sum = bias.map_or(T::default(), |bias| T::read(bias, filter));
            }
            let (in_image, in_kernel) = windows.taps(window);
            // Without channels the weights are empty, and the taps may be countless.
            for (pixel, tap) in in_image.zip(in_kernel()).take_while(|_| channels > 0) {
                for channel in 0..channels {
                    y.cx.tick(1 + group_filters / 4)?;
                    let value = T::read(x, (image * channels + channel) * pixels + pixel);
                    let first_filter = channel / group_channels * group_filters;
                    let row = channel % group_channels * taps + tap;
                    let weights = &weights[row * filters + first_filter..][..group_filters];
                    for (sum, &weight) in sums[first_filter..].iter_mut().zip(weights) {
                        *sum += value * weight;
                    }
                }
            }
            for (filter, sum) in sums.iter().enumerate() {
                sum.write(y, (image * filters + filter) * windows.len() + window);
            }
        }
    }
    Ok(())
}

/// Each pixel of `x` is a window over the result, to which it adds its multiple of the weights.
fn conv_transpose(call: &KernelCall<'_>, conv: &ConvTranspose, y: &mut Output<'_>) -> Result<()> {
    let [x, weights] = call.required();
    let bias = call.optional(2);
    let along = |axis: usize| conv.along(axis - 2, x.shape[axis], weights.shape[axis]);
    let windows = Windows::of((2..x.shape.len()).map(along).collect::<Result<_, _>>()?);
    let channels = x.shape[1];
    let filters = y.shape[1];
    let group_channels = channels / conv.groups;
    let group_filters = weights.shape[1];
    let pixels: usize = y.shape[2..].iter().product();
    let taps: usize = weights.shape[2..].iter().product();

    // The weights are reordered to `[channel, tap, filter]` and the sums are `[pixel, filter]`, so
    // that the innermost loop runs along memory.
    let weights = y.cx.scratch(weights.len(), |index| {
        let filter = index % group_filters;
        let tap = index / group_filters % taps;
        let channel = index / group_filters / taps;
        weights.float((channel * group_filters + filter) * taps + tap)
    })?;
    let initial_sum = |index: usize| bias.map_or(0.0, |bias| bias.float(index % filters));

    for image in 0..x.shape[0] {
        let mut sums = y.cx.scratch(pixels * filters, initial_sum)?;
        // Without channels `x` is empty, and the windows may be countless.
        for window in (0..windows.len()).take_while(|_| channels > 0) {
            call.cx.tick(32)?;
            let (in_result, in_kernel) = windows.taps(window);
            for (pixel, tap) in in_result.zip(in_kernel()) {
                for channel in 0..channels {
                    y.cx.tick(1 + group_filters / 4)?;
                    let value = x.float((image * channels + channel) * windows.len() + window);
                    let first_sum = pixel * filters + channel / group_channels * group_filters;
                    let row = channel * taps + tap;
                    let weights = &weights[row * group_filters..][..group_filters];
                    for (sum, weight) in sums[first_sum..].iter_mut().zip(weights) {
                        *sum += value * weight;
                    }
                }
            }
        }
        for (index, sum) in sums.iter().copied().enumerate() {
            y.cx.tick(2)?;
            let plane = image * filters + index % filters;
            y.set_float(plane * pixels + index / filters, sum);
        }
    }
    Ok(())
}
