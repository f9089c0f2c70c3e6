//! Operators that read an image between its elements.

use tindra_ir::op::{
    BinaryOp, Coordinates, GridSample, Interpolation, Resize, ResizeTarget, RoiMode, RoiPool,
    Rounding,
};
use tindra_ir::{DType, Op, Tensor};

use super::spellings::{ASPECT_POLICIES, COORDINATES, CROP_AND_RESIZE, GRID_PADDINGS, ROUNDINGS};
use super::{Operator, one};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    one("AffineGrid", "align_corners", affine_grid),
    one("GridSample", "align_corners mode padding_mode", grid_sample),
    one("MaxRoiPool", "pooled_shape spatial_scale", max_roi_pool),
    one(
        "Resize",
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
         extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
        |n| if n.opset < 11 { upsample(n) } else { resize(n) },
    )
    .ignoring("cubic_coeff_a keep_aspect_ratio_policy"),
    one(
        "RoiAlign",
        "coordinate_transformation_mode mode output_height output_width sampling_ratio \
         spatial_scale",
        roi_align,
    ),
    one("Upsample", "mode scales", upsample).since(7),
];

fn interpolation(n: &Node<'_, '_>, default: &str, rounding: Rounding) -> Result<Interpolation> {
    match n.text("mode").as_deref().unwrap_or(default) {
        "nearest" => Ok(Interpolation::Nearest(rounding)),
        "linear" | "bilinear" | "trilinear" => Ok(Interpolation::Linear),
        "cubic" | "bicubic" => Ok(Interpolation::Cubic(
            n.float("cubic_coeff_a").unwrap_or(-0.75),
        )),
        other => Err(unsupported!("mode {other:?}")),
    }
}

/// `Upsample`, and `Resize` in opset 10. The nearest element is the one before when enlarging, and
/// after when shrinking.
fn upsample<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [x, scales] = n.input_slots();
    let x = x.required();
    // Before opset 9, the scales were an attribute.
    let scales = match n.floats("scales") {
        Some(scales) => n.constant(Tensor::vector(scales.to_vec())),
        None => scales.required(),
    };
    let resize_by = |x: Term<'a>, scales: Term<'a>, rounding: Rounding| -> Result<Term<'a>> {
        let mut resize = Resize::new(ResizeTarget::Scales, interpolation(n, "nearest", rounding)?);
        resize.coordinates = Coordinates::Asymmetric;
        Ok(x.apply(Op::Resize(resize), &[scales]))
    };

    let known_scales = scales
        .fact()
        .tensor()
        .and_then(|scales| scales.to_floats().ok());
    let only_enlarges =
        n.opset < 10 || known_scales.is_some_and(|scales| scales.iter().all(|&scale| scale >= 1.0));
    let mode = interpolation(n, "nearest", Rounding::Down)?;
    if only_enlarges || !matches!(mode, Interpolation::Nearest(_)) {
        return resize_by(x, scales, Rounding::Down);
    }
    // One `Resize` rounds one way only, so shrinking and enlarging take a step each.
    let shrunk = resize_by(x, scales.min(1), Rounding::Up)?;
    resize_by(shrunk, scales.max(1), Rounding::Down)
}

fn resize<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [x, roi, scales, sizes] = n.input_slots();
    let (target, sizes_or_scales) = if let Some(sizes) = sizes.non_empty() {
        (
            n.choice("keep_aspect_ratio_policy", ASPECT_POLICIES)?,
            sizes,
        )
    } else if let Some(scales) = scales.non_empty() {
        (ResizeTarget::Scales, scales)
    } else {
        return Err(invalid!("it needs scales or sizes"));
    };
    let extrapolation_value = n.float("extrapolation_value").unwrap_or(0.0);
    let mut coordinate_modes = COORDINATES.to_vec();
    coordinate_modes.push((
        CROP_AND_RESIZE,
        Coordinates::CropAndResize(extrapolation_value),
    ));
    let rounding = n.choice("nearest_mode", ROUNDINGS)?;

    let mut resize = Resize::new(target, interpolation(n, "nearest", rounding)?);
    resize.coordinates = n.choice("coordinate_transformation_mode", &coordinate_modes)?;
    resize.axes = n.ints("axes").unwrap_or_default().to_vec();
    resize.antialias = n.flag("antialias", false);
    resize.exclude_outside = n.flag("exclude_outside", false);
    let roi = match resize.coordinates {
        Coordinates::CropAndResize(_) => roi.non_empty(),
        _ => None,
    };
    Ok(x.required()
        .apply_with_optional(Op::Resize(resize), &[sizes_or_scales], roi))
}

pub fn grid_sample<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let interpolation = interpolation(n, "linear", Rounding::HalfDown)?;
    let padding = n.choice("padding_mode", GRID_PADDINGS)?;
    let align_corners = n.flag("align_corners", false);
    let sample = GridSample::new(interpolation, padding, align_corners);
    n.pass(Op::GridSample(sample))
}

/// For each axis of a grid of these sizes, the coordinate of each point, as a vector in row-major
/// order.
pub fn grid_coordinates<'a>(n: &Node<'_, 'a>, sizes: &[Term<'a>]) -> Vec<Term<'a>> {
    // A point's coordinates are the digits of its number, with the sizes as bases.
    let mut rest = point_count(n, sizes).range_from(0);
    let mut coordinates = Vec::new();
    for &size in sizes.iter().rev() {
        coordinates.insert(0, rest.binary(BinaryOp::Mod, size));
        rest = rest / size;
    }
    coordinates
}

fn point_count<'a>(n: &Node<'_, 'a>, sizes: &[Term<'a>]) -> Term<'a> {
    let one = n.number(DType::I64, 1.0);
    sizes.iter().fold(one, |count, &size| count * size)
}

/// The elements of a list that has one for each spatial axis, after `skipped` others.
pub fn spatial_sizes(list: Term<'_>, skipped: i64) -> Result<Vec<Term<'_>>> {
    let length = list
        .fixed_size(0)
        .ok_or_else(|| unsupported!("a number of axes that is not known at load"))?;
    ensure!(
        (1..=32).contains(&(length - skipped)),
        "a list of {length} sizes is out of range"
    );
    Ok((skipped..length).map(|axis| list.gather(axis, 0)).collect())
}

fn affine_grid<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [theta, size] = n.required_inputs();
    let sizes = spatial_sizes(size, 2)?;

    let coordinates = |index: Term<'a>, size: Term<'a>| {
        let (index, size) = (index.cast(DType::F64), size.cast(DType::F64));
        let from_minus_one_to_one = if n.flag("align_corners", false) {
            index * 2 / (size - 1).max(1) - 1
        } else {
            (index * 2 + 1) / size - 1
        };
        from_minus_one_to_one.unsqueeze(&[1])
    };
    let (width, outer_sizes) = (sizes[sizes.len() - 1], &sizes[..sizes.len() - 1]);
    let rank = sizes.len() as i64;

    // The grid is a product with a row for each line of points, and a column for each coordinate of
    // each point in a line. A row has 1, the line's coordinates from the last axis, and 1 again.
    let lines = point_count(n, outer_sizes);
    let ones = n.number(DType::F64, 1.0).expand(list![lines, 1]);
    let mut columns = vec![ones];
    for (index, &size) in grid_coordinates(n, outer_sizes)
        .into_iter()
        .zip(outer_sizes)
        .rev()
    {
        columns.push(coordinates(index, size));
    }
    columns.push(ones);

    // The other side is `[batch, rank + 1, width, rank]`. Its first row has the share of `x`.
    let batch = theta.size(0);
    let factors = theta.cast(DType::F64).transpose(&[0, 2, 1]).unsqueeze(&[2]);
    let along_line = factors.slice(1, 0, 1) * coordinates(width.range_from(0), width);
    let others = factors.slice(1, 1, i64::MAX).expand(list![1, 1, width, 1]);
    let factors = n.concat(&[along_line, others], 1);
    let factors = factors.reshape(list![batch, rank + 1, width * rank]);

    let dtype = if theta.dtype() == DType::F64 {
        DType::F64
    } else {
        DType::F32
    };
    let rows = n.concat(&columns, 1).cast(dtype);
    let grid = rows.matmul(factors.cast(dtype)).cast(theta.dtype());
    let spatial_shape = size.slice(0, 2, i64::MAX);
    Ok(grid.reshape(list![batch, spatial_shape, rank]))
}

fn roi_align<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let mode = n.choice(
        "mode",
        &[("avg", RoiMode::AlignAverage), ("max", RoiMode::AlignMax)],
    )?;
    let bins = ["output_height", "output_width"].map(|name| n.count(name).unwrap_or(1));
    let mut pool = RoiPool::new(mode, bins, n.float("spatial_scale").unwrap_or(1.0));
    pool.samples = usize::try_from(n.int("sampling_ratio").unwrap_or(0)).unwrap_or(0);
    // Before opset 16 there was no such attribute, and no shift by half a pixel.
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    pool.half_pixel = n.opset >= 16 && n.choice("coordinate_transformation_mode", &modes)?;
    n.pass(Op::RoiPool(pool))
}

fn max_roi_pool<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let Ok(bins) = n.required("pooled_shape", Node::counts).try_into() else {
        return Err(invalid!("pooled_shape needs two sizes"));
    };
    let pool = RoiPool::new(RoiMode::Max, bins, n.float("spatial_scale").unwrap_or(1.0));
    // Each row of `rois` holds an index into the batch, and then the corners.
    let [x, rois] = n.required_inputs();
    let corners = rois.slice(1, 1, i64::MAX);
    let batch_indices = rois.gather(0, 1).cast(DType::I64);
    Ok(x.apply(Op::RoiPool(pool), &[corners, batch_indices]))
}
