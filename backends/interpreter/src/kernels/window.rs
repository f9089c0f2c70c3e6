//! Convolution and pooling over images of any rank.

use std::ops::Range;

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::{AxisWindow, Conv, ConvTranspose, Pool, PoolOp, Quantization, Window};

use super::matmul::{Accumulator, Integer};
use super::quantize::spread;
use super::scalar;
use crate::context::{Context, scratch};
use crate::dispatch::unknown;
use crate::element::{Input, Output, integer_range};
use crate::walk::{Offsets, coordinates, strides};

/// The windows over one channel of one image.
pub struct Windows {
    axes: Vec<AxisWindow>,
    image: Vec<usize>,
    kernel: Vec<usize>,
    grid: Vec<usize>,
}

impl Windows {
    pub fn new(window: &Window, image: &[usize], kernel: &[usize]) -> Result<Self> {
        Ok(Self::of(
            (0..image.len())
                .map(|k| window.along(k, image[k], kernel[k]))
                .collect::<Result<_, _>>()?,
        ))
    }

    fn of(axes: Vec<AxisWindow>) -> Self {
        let list = |size: fn(&AxisWindow) -> usize| axes.iter().map(size).collect();
        Self {
            image: list(|axis| axis.input),
            kernel: list(|axis| axis.kernel),
            grid: list(|axis| axis.output),
            axes,
        }
    }

    pub fn len(&self) -> usize {
        self.grid.iter().product()
    }

    /// Along each axis, the taps of a window that fall within `bounds`, which count from the start
    /// of the padding.
    fn taps_within(
        &self,
        window: usize,
        bounds: fn(&AxisWindow) -> Range<usize>,
    ) -> Vec<(usize, Range<usize>)> {
        let along = |(axis, position): (&AxisWindow, usize)| {
            let origin = position * axis.stride;
            let first_from = |bound: usize| {
                bound
                    .saturating_sub(origin)
                    .div_ceil(axis.dilation)
                    .min(axis.kernel)
            };
            (
                origin,
                first_from(bounds(axis).start)..first_from(bounds(axis).end),
            )
        };
        self.axes
            .iter()
            .zip(coordinates(window, &self.grid))
            .map(along)
            .collect()
    }

    /// The offsets in the image, and in the kernel, of those taps of a window that lie inside the
    /// image.
    pub fn taps(&self, window: usize) -> (Offsets, impl FnOnce() -> Offsets) {
        let inside = self.taps_within(window, |axis| axis.before..axis.before + axis.input);
        let counts: Vec<usize> = inside.iter().map(|(_, taps)| taps.len()).collect();
        let (mut steps, mut start) = (strides(&self.image), 0);
        for ((step, axis), (origin, taps)) in steps.iter_mut().zip(&self.axes).zip(&inside) {
            if !taps.is_empty() {
                start += *step * (origin + taps.start * axis.dilation - axis.before) as isize;
                *step *= axis.dilation.min(axis.input) as isize;
            }
        }
        let pixels = Offsets::new(
            if counts.contains(&0) { &[0] } else { &counts },
            &steps,
            start,
        );
        (pixels, move || {
            let steps = strides(&self.kernel);
            let start = steps
                .iter()
                .zip(&inside)
                .map(|(step, (_, taps))| step * taps.start as isize)
                .sum();
            Offsets::new(&counts, &steps, start)
        })
    }
}

pub fn conv(
    cx: &Context<'_>,
    conv: &Conv,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    if y.dtype.is_float() {
        correlate::<f64>(cx, conv, operands, y)
    } else {
        correlate::<Integer>(cx, conv, operands, y)
    }
}

pub fn conv_integer(
    cx: &Context<'_>,
    conv: &Conv,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    let centred = |x: Input<'_>, zero: Input<'_>, axis: i64| -> Result<Tensor> {
        let zero = spread(&Quantization::along(axis), x, zero)?;
        Ok(Tensor::from_vec(
            x.shape,
            scratch(x.len(), |index| (x.float(index) - zero(index)) as i16)?,
        )?)
    };
    let (x, weights) = (
        centred(operands[0], operands[2], 1)?,
        centred(operands[1], operands[3], 0)?,
    );
    correlate::<Integer>(cx, conv, &[Input::new(&x), Input::new(&weights)], y)
}

fn correlate<T: Accumulator>(
    cx: &Context<'_>,
    conv: &Conv,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    let (x, w) = (operands[0], operands[1]);
    let windows = Windows::new(&conv.window, &x.shape[2..], &w.shape[2..])?;
    let (channels, filters) = (x.shape[1], w.shape[0]);
    let (group_channels, group_filters) = (w.shape[1], filters / conv.groups);
    let (pixels, taps): (usize, usize) =
        (x.shape[2..].iter().product(), w.shape[2..].iter().product());
    // Filters go innermost, so that the innermost loop runs along memory.
    let depth = group_channels * taps;
    let weights = scratch(w.len(), |index| {
        T::read(w, index % filters * depth + index / filters)
    })?;
    let mut sums = scratch(filters, |_| T::default())?;
    for (image, window) in
        (0..x.shape[0]).flat_map(|image| (0..windows.len()).map(move |window| (image, window)))
    {
        cx.checkpoint()?;
        for (filter, sum) in sums.iter_mut().enumerate() {
            *sum = operands
                .get(2)
                .map_or(T::default(), |&bias| T::read(bias, filter));
        }
        let (in_image, in_kernel) = windows.taps(window);
        for (pixel, tap) in in_image.zip(in_kernel()).take_while(|_| channels > 0) {
            for channel in 0..channels {
                let value = T::read(x, (image * channels + channel) * pixels + pixel);
                let first = channel / group_channels * group_filters;
                let weights = &weights[(channel % group_channels * taps + tap) * filters + first..]
                    [..group_filters];
                sums[first..]
                    .iter_mut()
                    .zip(weights)
                    .for_each(|(sum, &weight)| *sum += value * weight);
            }
        }
        for (filter, sum) in sums.iter().enumerate() {
            sum.write(y, (image * filters + filter) * windows.len() + window);
        }
    }
    Ok(())
}

pub fn pool(cx: &Context<'_>, pool: &Pool, x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let windows = Windows::new(&pool.window, &x.shape[2..], &pool.kernel)?;
    let pixels: usize = x.shape[2..].iter().product();
    for window in 0..windows.len() {
        cx.checkpoint()?;
        let inside: Vec<usize> = windows.taps(window).0.collect();
        let padded = windows.taps_within(window, |axis| 0..axis.before + axis.input + axis.after);
        let padded: f64 = padded.iter().map(|(_, taps)| taps.len() as f64).product();
        for plane in 0..x.shape[0] * x.shape[1] {
            let (taps, index) = (
                inside.iter().map(|pixel| plane * pixels + pixel),
                plane * windows.len() + window,
            );
            let floats = taps.clone().map(|tap| x.float(tap));
            match pool.op {
                PoolOp::Max if x.dtype.is_float() => {
                    y.set_float(index, floats.fold(f64::NEG_INFINITY, scalar::max))
                }
                PoolOp::Max => y.set_int(
                    index,
                    taps.map(|tap| x.int(tap))
                        .fold(integer_range(x.dtype).0, i128::max),
                ),
                PoolOp::Average => y.set_float(index, floats.sum::<f64>() / inside.len() as f64),
                PoolOp::AverageWithPadding => y.set_float(index, floats.sum::<f64>() / padded),
                PoolOp::Sum => y.set_float(index, floats.sum()),
                other => return Err(unknown(other.name())),
            }
        }
    }
    Ok(())
}

pub fn arg_max_pool(
    cx: &Context<'_>,
    pool: &Pool,
    column_major: bool,
    x: Input<'_>,
    y: &mut Output<'_>,
) -> Result<()> {
    let image = &x.shape[2..];
    let (windows, pixels): (_, usize) = (
        Windows::new(&pool.window, image, &pool.kernel)?,
        image.iter().product(),
    );
    let renumber = |pixel: usize| match column_major {
        true => coordinates(pixel, image)
            .iter()
            .zip(image)
            .rev()
            .fold(0, |offset, (at, size)| offset * size + at),
        false => pixel,
    };
    for index in 0..y.len() {
        cx.checkpoint()?;
        let plane = index / windows.len() * pixels;
        let beats = |a: f64, b: f64| !b.is_nan() && (a.is_nan() || a > b);
        let better = |best, next| {
            if beats(x.float(plane + next), x.float(plane + best)) {
                next
            } else {
                best
            }
        };
        let best = windows.taps(index % windows.len()).0.reduce(better);
        y.set_int(
            index,
            best.map_or(-1, |pixel| (plane + renumber(pixel)) as i128),
        );
    }
    Ok(())
}

pub fn conv_transpose(
    cx: &Context<'_>,
    conv: &ConvTranspose,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    let (x, w) = (operands[0], operands[1]);
    let axes = (2..x.shape.len()).map(|axis| conv.along(axis - 2, x.shape[axis], w.shape[axis]));
    let windows = Windows::of(axes.collect::<Result<_, _>>()?);
    let (channels, filters, group_filters) = (x.shape[1], y.shape[1], w.shape[1]);
    let (pixels, taps): (usize, usize) =
        (y.shape[2..].iter().product(), w.shape[2..].iter().product());
    // Filters go innermost, in the weights and in the sums.
    let weight = |k: usize| {
        w.float(
            (k / group_filters / taps * group_filters + k % group_filters) * taps
                + k / group_filters % taps,
        )
    };
    let weights = scratch(w.len(), weight)?;
    for image in 0..x.shape[0] {
        let mut sums = scratch(pixels * filters, |k| {
            operands.get(2).map_or(0.0, |bias| bias.float(k % filters))
        })?;
        for window in (0..windows.len()).take_while(|_| channels > 0) {
            cx.checkpoint()?;
            let (in_result, in_kernel) = windows.taps(window);
            for (pixel, tap) in in_result.zip(in_kernel()) {
                for channel in 0..channels {
                    let value = x.float((image * channels + channel) * windows.len() + window);
                    let first =
                        pixel * filters + channel / (channels / conv.groups) * group_filters;
                    let weights =
                        &weights[(channel * taps + tap) * group_filters..][..group_filters];
                    sums[first..]
                        .iter_mut()
                        .zip(weights)
                        .for_each(|(sum, weight)| *sum += value * weight);
                }
            }
        }
        for (k, sum) in sums.into_iter().enumerate() {
            y.set_float((image * filters + k % filters) * pixels + k / filters, sum);
        }
    }
    Ok(())
}
