//! Operators on an image's windows that the IR does not have whole. They compute where each tap
//! (an element of the kernel) lies in the image, and gather from or scatter to those positions.

use tindra_ir::op::{BinaryOp, GridSample, Interpolation, PadMode, Padding};
use tindra_ir::{DType, Op};

use super::sampling::{grid_coordinates, spatial_sizes};
use super::windows::window;
use super::{Operator, one};
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("Col2Im", "dilations pads strides", col_to_im),
    one(
        "DeformConv",
        "dilations group kernel_shape offset_group pads strides",
        deform_conv,
    )
    .ignoring("kernel_shape"),
    one("MaxUnpool", "kernel_shape pads strides", max_unpool),
];

/// A window along one axis.
struct WindowAxis {
    stride: i64,
    dilation: i64,
    pad_before: i64,
    pad_after: i64,
}

impl WindowAxis {
    fn total_padding(&self) -> i64 {
        self.pad_before + self.pad_after
    }
}

fn window_axes(n: &Node<'_, '_>, rank: usize) -> Result<Vec<WindowAxis>> {
    let window = window(n)?;
    window.check(rank)?;
    let pads = match &window.padding {
        Padding::Explicit(pads) => pads.as_slice(),
        _ => &[],
    };
    let axis = |k: usize| {
        let (before, after) = pads.get(k).copied().unwrap_or((0, 0));
        WindowAxis {
            stride: window.stride(k) as i64,
            dilation: window.dilation(k) as i64,
            pad_before: before as i64,
            pad_after: after as i64,
        }
    };
    Ok((0..rank).map(axis).collect())
}

/// For each axis, where each tap of each window lies in the padded image, as `[taps, windows]`.
fn tap_positions<'a>(
    n: &Node<'_, 'a>,
    axes: &[WindowAxis],
    kernel_sizes: &[Term<'a>],
    window_counts: &[Term<'a>],
) -> Vec<Term<'a>> {
    let taps = grid_coordinates(n, kernel_sizes);
    let windows = grid_coordinates(n, window_counts);
    let position = |(k, axis): (usize, &WindowAxis)| {
        (taps[k] * axis.dilation).unsqueeze(&[1]) + windows[k] * axis.stride
    };
    axes.iter().enumerate().map(position).collect()
}

/// A vector of these scalars.
fn stacked<'a>(n: &Node<'_, 'a>, scalars: &[Term<'a>]) -> Term<'a> {
    let vectors: Vec<_> = scalars.iter().map(|x| x.unsqueeze(&[0])).collect();
    n.concat(&vectors, 0)
}

fn col_to_im<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [input, image_shape, block_shape] = n.required_inputs();
    let image_sizes = spatial_sizes(image_shape, 0)?;
    let block_sizes = spatial_sizes(block_shape, 0)?;
    let rank = image_sizes.len();
    ensure!(
        rank == block_sizes.len(),
        "the image and the block differ in rank"
    );
    let axes = window_axes(n, rank)?;

    // Find where each element of the input goes in a padded and flattened plane of the image.
    let padded_sizes: Vec<_> = (0..rank)
        .map(|k| image_sizes[k] + axes[k].total_padding())
        .collect();
    let window_count = |k: usize| {
        let last_start = padded_sizes[k] - (block_sizes[k] - 1) * axes[k].dilation - 1;
        last_start / axes[k].stride + 1
    };
    let window_counts: Vec<_> = (0..rank).map(window_count).collect();
    let positions = tap_positions(n, &axes, &block_sizes, &window_counts);
    let mut offsets = positions[0];
    for k in 1..rank {
        offsets = offsets * padded_sizes[k] + positions[k];
    }
    let offsets = offsets.reshape(list![-1]);

    // Add up the elements that land in the same place.
    let planes = n.join(list![input.size(0), input.size(1) / block_shape.product()]);
    let padded_shape = stacked(n, &padded_sizes);
    let updates = input.reshape(list![planes, offsets.shape()]);
    let zeros = input.zeros(list![planes, padded_shape.product()]);
    let indices = offsets.expand(list![updates.shape()]);
    let scatter = Op::ScatterElements {
        axis: 2,
        combine: Some(BinaryOp::Add),
    };
    let sums = zeros.apply(scatter, &[indices, updates]);

    // Cut the padding off.
    let mut image = sums.reshape(list![planes, padded_shape]);
    for (k, axis) in axes.iter().enumerate() {
        let end = image_sizes[k] + axis.pad_before;
        image = image.slice(k as i64 + 2, axis.pad_before, end);
    }
    Ok(image)
}

/// Samples the input at the shifted taps with `GridSample`, and multiplies by the weights.
fn deform_conv<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([x, w, offset], [bias, mask]) = n.required_and_optional();
    let groups = n.int("group").unwrap_or(1);
    let offset_groups = n.int("offset_group").unwrap_or(1);
    ensure!(
        groups > 0 && offset_groups > 0,
        "the numbers of groups must be positive"
    );
    let kernel_sizes = spatial_sizes(w.shape(), 2)?;
    let window_counts = spatial_sizes(offset.shape(), 2)?;
    let rank = kernel_sizes.len();
    ensure!(
        rank == window_counts.len(),
        "the weights and the offsets differ in rank"
    );
    let axes = window_axes(n, rank)?;
    let taps = w.sizes(2, i64::MAX).product();
    let windows = offset.sizes(2, i64::MAX).product();

    // `GridSample` takes coordinates from -1 to 1, with those of the last axis first.
    let images = x.size(0) * offset_groups;
    let shifts = offset
        .cast(DType::F64)
        .reshape(list![images, taps, rank as i64, windows]);
    let positions = tap_positions(n, &axes, &kernel_sizes, &window_counts);
    let mut coordinates = Vec::new();
    for k in (0..rank).rev() {
        let unshifted = (positions[k] - axes[k].pad_before).cast(DType::F64);
        let position = unshifted + shifts.gather(k as i64, 2);
        let normalised = (position * 2 + 1) / x.size(k as i64 + 2).cast(DType::F64) - 1;
        coordinates.push(normalised.unsqueeze(&[3]));
    }
    let ones = vec![1; rank - 1];
    let grid = n.concat(&coordinates, 3);
    let grid = grid.reshape(list![images, taps * windows, ones, rank as i64]);

    // Each group of offsets is an image of its own, sampled at all its taps at once.
    let sample = GridSample::new(Interpolation::Linear, PadMode::Constant, false);
    let channels = x.size(1) / offset_groups;
    let mut samples = x
        .reshape(list![images, channels, x.sizes(2, i64::MAX)])
        .apply(Op::GridSample(sample), &[grid])
        .reshape(list![images, channels, taps, windows]);
    if let Some(mask) = mask {
        samples = samples * mask.reshape(list![images, 1, taps, windows]);
    }

    // What remains is a matrix product for each group of channels.
    let depth = w.size(1) * taps;
    let filters = w.reshape(list![groups, w.size(0) / groups, depth]);
    let y = filters.matmul(samples.reshape(list![x.size(0), groups, depth, windows]));
    let y = y.reshape(list![x.size(0), w.size(0), offset.sizes(2, i64::MAX)]);
    Ok(y.plus(bias.map(|bias| bias.aligned(y, 1))))
}

fn max_unpool<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [x, indices, output_shape] = n.input_slots();
    let x = x.required();
    let kernel_shape = n.required("kernel_shape", Node::ints);
    let mut sizes = Vec::new();
    for (k, axis) in window_axes(n, kernel_shape.len())?.iter().enumerate() {
        let last_start = (x.size(k as i64 + 2) - 1) * axis.stride;
        sizes.push(last_start + kernel_shape[k] - axis.total_padding());
    }
    let output_shape = match output_shape.optional() {
        Some(shape) => shape,
        None => n.join(list![x.sizes(0, 2), stacked(n, &sizes)]),
    };

    // The indices count through the whole output.
    let zeros = x.zeros(list![output_shape.product()]);
    let indices = indices.required().reshape(list![-1]);
    let scatter = Op::ScatterElements {
        axis: 0,
        combine: None,
    };
    let y = zeros.apply(scatter, &[indices, x.reshape(list![-1])]);
    Ok(y.reshape(list![output_shape]))
}
