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
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
         keep_aspect_ratio_policy mode nearest_mode",
        |n| if n.opset < 11 { upsample(n) } else { resize(n) },
    ),
    one(
        "RoiAlign",
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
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
    let x = n.input(0);
    let scales = n.floats("scales").map_or_else(
        || n.input(1),
        |scales| n.constant(Tensor::vector(scales.to_vec())),
    );
    let by = |x: Term<'a>, scales: Term<'a>, rounding: Rounding| -> Result<Term<'a>> {
        let mut resize = Resize::new(ResizeTarget::Scales, interpolation(n, "nearest", rounding)?);
        resize.coordinates = Coordinates::Asymmetric;
        Ok(x.apply(Op::Resize(resize), &[scales]))
    };
    let known = scales
        .fact()
        .tensor()
        .and_then(|scales| scales.to_floats().ok());
    let only_enlarges =
        n.opset < 10 || known.is_some_and(|scales| scales.iter().all(|&scale| scale >= 1.0));
    if only_enlarges
        || !matches!(
            interpolation(n, "nearest", Rounding::Down)?,
            Interpolation::Nearest(_)
        )
    {
        return by(x, scales, Rounding::Down);
    }
    by(
        by(x, scales.min(1), Rounding::Up)?,
        scales.max(1),
        Rounding::Down,
    )
}

fn resize<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let given = |index: usize| {
        n.optional(index)
            .filter(|list| list.fixed_size(0) != Some(0))
    };
    let (target, list) = match (given(3), given(2)) {
        (Some(sizes), _) => (
            n.choice("keep_aspect_ratio_policy", ASPECT_POLICIES)?,
            sizes,
        ),
        (None, Some(scales)) => (ResizeTarget::Scales, scales),
        (None, None) => return Err(invalid!("it needs scales or sizes")),
    };
    let cropped = (
        CROP_AND_RESIZE,
        Coordinates::CropAndResize(n.float("extrapolation_value").unwrap_or(0.0)),
    );
    let mut resize = Resize::new(
        target,
        interpolation(n, "nearest", n.choice("nearest_mode", ROUNDINGS)?)?,
    );
    resize.coordinates = n.choice(
        "coordinate_transformation_mode",
        &[COORDINATES, &[cropped]].concat(),
    )?;
    resize.axes = n.ints("axes").unwrap_or_default().to_vec();
    resize.antialias = n.flag("antialias", false);
    resize.exclude_outside = n.flag("exclude_outside", false);
    let region = given(1).filter(|_| matches!(resize.coordinates, Coordinates::CropAndResize(_)));
    Ok(n.input(0)
        .apply(Op::Resize(resize), &[&[list], region.as_slice()].concat()))
}

fn grid_sample<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (interpolation, padding) = (
        interpolation(n, "linear", Rounding::HalfDown)?,
        n.choice("padding_mode", GRID_PADDINGS)?,
    );
    n.pass(Op::GridSample(GridSample::new(
        interpolation,
        padding,
        n.flag("align_corners", false),
    )))
}

/// For each axis of a grid of these sizes, the coordinate of each point, as a vector in row-major
/// order.
pub fn grid_coordinates<'a>(n: &Node<'_, 'a>, sizes: &[Term<'a>]) -> Vec<Term<'a>> {
    let mut rest = sizes
        .iter()
        .fold(n.number(DType::I64, 1.0), |count, &size| count * size)
        .range_from(0);
    let mut coordinates = Vec::new();
    for &size in sizes.iter().rev() {
        coordinates.insert(0, rest.binary(BinaryOp::Mod, size));
        rest = rest / size;
    }
    coordinates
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
    let (theta, sizes) = (n.input(0), spatial_sizes(n.input(1), 2)?);
    let normalised = |(index, size): (Term<'a>, &Term<'a>)| {
        let (index, size) = (index.cast(DType::F64), size.cast(DType::F64));
        if n.flag("align_corners", false) {
            index * 2 / (size - 1).max(1) - 1
        } else {
            (index * 2 + 1) / size - 1
        }
    };
    let points = grid_coordinates(n, &sizes)
        .into_iter()
        .zip(&sizes)
        .map(normalised);
    let mut columns: Vec<_> = points.rev().map(|x| x.unsqueeze(&[1])).collect();
    columns.push(n.number(DType::F64, 1.0).expand(list![columns[0].shape()]));
    let grid = n
        .concat(&columns, 1)
        .matmul_transposed(theta.cast(DType::F64))
        .cast(theta.dtype());
    Ok(grid.reshape(list![
        theta.size(0),
        n.input(1).slice(0, 2, i64::MAX),
        sizes.len() as i64
    ]))
}

fn roi_align<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let mode = n.choice(
        "mode",
        &[("avg", RoiMode::AlignAverage), ("max", RoiMode::AlignMax)],
    )?;
    let bins = ["output_height", "output_width"].map(|name| n.count(name).unwrap_or(1));
    let mut pool = RoiPool::new(mode, bins, n.float("spatial_scale").unwrap_or(1.0));
    pool.samples = usize::try_from(n.int("sampling_ratio").unwrap_or(0)).unwrap_or(0);
    pool.half_pixel = n.opset >= 16
        && n.choice(
            "coordinate_transformation_mode",
            &[("half_pixel", true), ("output_half_pixel", false)],
        )?;
    n.pass(Op::RoiPool(pool))
}

fn max_roi_pool<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let bins = n
        .required("pooled_shape", Node::counts)
        .try_into()
        .map_err(|_| invalid!("pooled_shape needs two sizes"))?;
    let (pool, regions) = (
        RoiPool::new(RoiMode::Max, bins, n.float("spatial_scale").unwrap_or(1.0)),
        n.input(1),
    );
    Ok(n.input(0).apply(
        Op::RoiPool(pool),
        &[
            regions.slice(1, 1, i64::MAX),
            regions.gather(0, 1).cast(DType::I64),
        ],
    ))
}
