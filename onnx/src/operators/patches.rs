//! Operators on an image's windows that the IR does not have whole. They compute where each tap
//! lies, and gather from or scatter to those places.

use tindra_ir::op::{BinaryOp, GridSample, Interpolation, PadMode, Padding, Window};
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
    ),
    one("MaxUnpool", "kernel_shape pads strides", max_unpool),
];

/// A window along one axis.
struct Axis {
    stride: i64,
    dilation: i64,
    before: i64,
    after: i64,
}

fn axes(n: &Node<'_, '_>, rank: usize) -> Result<Vec<Axis>> {
    let window: Window = window(n)?;
    window.check(rank)?;
    let pads = if let Padding::Explicit(pads) = &window.padding {
        pads.as_slice()
    } else {
        &[]
    };
    let axis = |k: usize| {
        let (before, after) = pads
            .get(k)
            .map_or((0, 0), |&(before, after)| (before as i64, after as i64));
        Axis {
            stride: window.stride(k) as i64,
            dilation: window.dilation(k) as i64,
            before,
            after,
        }
    };
    Ok((0..rank).map(axis).collect())
}

/// For each axis, where each tap of each window lies in the padded image, as `[taps, windows]`.
fn places<'a>(
    n: &Node<'_, 'a>,
    axes: &[Axis],
    kernel: &[Term<'a>],
    grid: &[Term<'a>],
) -> Vec<Term<'a>> {
    let coordinates = grid_coordinates(n, kernel)
        .into_iter()
        .zip(grid_coordinates(n, grid));
    axes.iter()
        .zip(coordinates)
        .map(|(axis, (tap, window))| (tap * axis.dilation).unsqueeze(&[1]) + window * axis.stride)
        .collect()
}

fn joined<'a>(n: &Node<'_, 'a>, sizes: &[Term<'a>]) -> Term<'a> {
    n.concat(
        &sizes
            .iter()
            .map(|size| size.unsqueeze(&[0]))
            .collect::<Vec<_>>(),
        0,
    )
}

fn col_to_im<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, image, kernel) = (
        n.input(0),
        spatial_sizes(n.input(1), 0)?,
        spatial_sizes(n.input(2), 0)?,
    );
    ensure!(
        image.len() == kernel.len(),
        "the image and the block differ in rank"
    );
    let axes = axes(n, image.len())?;
    let padded: Vec<_> = image
        .iter()
        .zip(&axes)
        .map(|(&size, axis)| size + (axis.before + axis.after))
        .collect();
    let windows =
        |k: usize| (padded[k] - (kernel[k] - 1) * axes[k].dilation - 1) / axes[k].stride + 1;
    let places = places(
        n,
        &axes,
        &kernel,
        &(0..axes.len()).map(windows).collect::<Vec<_>>(),
    );
    let offsets = (1..axes.len())
        .fold(places[0], |offsets, k| offsets * padded[k] + places[k])
        .reshape(list![-1]);
    let (planes, padded) = (
        n.join(list![x.size(0), x.size(1) / n.input(2).product()]),
        joined(n, &padded),
    );
    let updates = x.reshape(list![planes, offsets.shape()]);
    let scatter = Op::ScatterElements {
        axis: 2,
        combine: Some(BinaryOp::Add),
    };
    let sums = x
        .zeros(list![planes, padded.product()])
        .apply(scatter, &[offsets.expand(list![updates.shape()]), updates]);
    let crop = |sums: Term<'a>, (k, axis): (i64, &Axis)| {
        sums.slice(k + 2, axis.before, image[k as usize] + axis.before)
    };
    Ok((0..)
        .zip(&axes)
        .fold(sums.reshape(list![planes, padded]), crop))
}

fn deform_conv<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, weights, offsets) = (n.input(0), n.input(1), n.input(2));
    let (groups, offset_groups) = (
        n.int("group").unwrap_or(1),
        n.int("offset_group").unwrap_or(1),
    );
    ensure!(
        groups > 0 && offset_groups > 0,
        "the numbers of groups must be positive"
    );
    let (kernel, grid) = (
        spatial_sizes(weights.shape(), 2)?,
        spatial_sizes(offsets.shape(), 2)?,
    );
    ensure!(
        kernel.len() == grid.len(),
        "the weights and the offsets differ in rank"
    );
    let (axes, rank) = (axes(n, kernel.len())?, kernel.len() as i64);
    let (taps, windows) = (
        weights.sizes(2, i64::MAX).product(),
        offsets.sizes(2, i64::MAX).product(),
    );

    // Each group of offsets is an image of its own, sampled at all its taps at once.
    let images = x.size(0) * offset_groups;
    let shifts = offsets
        .cast(DType::F64)
        .reshape(list![images, taps, rank, windows]);
    let normalised = |(k, place): (usize, Term<'a>)| {
        let position = (place - axes[k].before).cast(DType::F64) + shifts.gather(k as i64, 2);
        ((position * 2 + 1) / x.size(k as i64 + 2).cast(DType::F64) - 1).unsqueeze(&[3])
    };
    let points: Vec<_> = places(n, &axes, &kernel, &grid)
        .into_iter()
        .enumerate()
        .map(normalised)
        .rev()
        .collect();
    let points = n.concat(&points, 3).reshape(list![
        images,
        taps * windows,
        vec![1; kernel.len() - 1],
        rank
    ]);
    let sample = Op::GridSample(GridSample::new(
        Interpolation::Linear,
        PadMode::Constant,
        false,
    ));
    let channels = x.size(1) / offset_groups;
    let samples = x
        .reshape(list![images, channels, x.sizes(2, i64::MAX)])
        .apply(sample, &[points]);
    let samples = samples.reshape(list![images, channels, taps, windows]);
    let samples = n.optional(4).map_or(samples, |mask| {
        samples * mask.reshape(list![images, 1, taps, windows])
    });

    let depth = weights.size(1) * taps;
    let filters = weights.reshape(list![groups, weights.size(0) / groups, depth]);
    let y = filters.matmul(samples.reshape(list![x.size(0), groups, depth, windows]));
    let y = y.reshape(list![
        x.size(0),
        weights.size(0),
        offsets.sizes(2, i64::MAX)
    ]);
    Ok(y.plus(n.optional(3).map(|bias| bias.aligned(y, 1))))
}

fn max_unpool<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (x, kernel) = (n.input(0), n.required("kernel_shape", Node::ints));
    let size = |(k, axis): (usize, &Axis)| {
        (x.size(k as i64 + 2) - 1) * axis.stride + kernel[k] - (axis.before + axis.after)
    };
    let sizes: Vec<_> = axes(n, kernel.len())?
        .iter()
        .enumerate()
        .map(size)
        .collect();
    let shape = n
        .optional(2)
        .unwrap_or_else(|| n.join(list![x.sizes(0, 2), joined(n, &sizes)]));
    let scatter = Op::ScatterElements {
        axis: 0,
        combine: None,
    };
    let y = x.zeros(list![shape.product()]).apply(
        scatter,
        &[n.input(1).reshape(list![-1]), x.reshape(list![-1])],
    );
    Ok(y.reshape(list![shape]))
}
