use super::{
    expect_float, expect_indices, expect_number, expect_shape, expect_single, of_rank, ranked,
    same_dtype,
};
use crate::error::{Result, ensure};
use crate::op::{Coordinates, GridSample, Interpolation, PadMode, Resize, ResizeTarget, RoiPool};
use crate::{DType, Dim, Fact, TensorType};

pub fn resize(resize: &Resize, operands: &[&Fact]) -> Result<Fact> {
    let (x, target) = (operands[0], operands[1]);
    if !matches!(resize.interpolation, Interpolation::Nearest(_)) {
        expect_number(x.dtype())?;
    }
    let wanted = if resize.target == ResizeTarget::Scales {
        DType::F32
    } else {
        DType::I64
    };
    ensure!(
        target.dtype() == wanted,
        "{:?} must be {wanted}, not {}",
        resize.target,
        target.dtype()
    );
    let is_cropped = matches!(resize.coordinates, Coordinates::CropAndResize(_));
    ensure!(
        is_cropped || operands.len() == 2,
        "only cropping takes a region"
    );
    let listed = target
        .shape()
        .and_then(|shape| shape.first()?.size())
        .filter(|_| resize.axes.is_empty());
    let Some(rank) = x.rank().or(listed.map(|rank| rank.min(1024))) else {
        return Ok(of_rank(x.dtype(), None));
    };
    let mut shape = ranked("the input", x, rank)?;
    let sizes = resize.sizes(&shape, target)?;
    if let Some(region) = operands.get(2) {
        expect_float(region.dtype())?;
        expect_shape("the region", region, &[(2 * sizes.len()).into()])?;
    }
    for (axis, size, _) in sizes {
        ensure!(
            !shape[axis].is(0) || size.size().is_none_or(|size| size == 0),
            "cannot enlarge an empty axis"
        );
        shape[axis] = size;
    }
    Ok(TensorType::new(x.dtype(), shape).into())
}

pub fn grid_sample(sample: &GridSample, x: &Fact, grid: &Fact) -> Result<Fact> {
    let (dtype, _) = (expect_number(x.dtype())?, expect_float(grid.dtype())?);
    ensure!(sample.padding != PadMode::Wrap, "a grid cannot wrap");
    let Some(rank) = x.rank().or(grid.rank()) else {
        return Ok(of_rank(dtype, None));
    };
    ensure!(
        rank >= 3,
        "needs a batch, channels and a spatial axis, but the rank is {rank}"
    );
    let (image, points) = (
        ranked("the image", x, rank)?,
        ranked("the grid", grid, rank)?,
    );
    expect_shape(
        "the grid",
        grid,
        &[&image[..1], &points[1..rank - 1], &[(rank - 2).into()]].concat(),
    )?;
    Ok(TensorType::new(dtype, [&image[..2], &points[1..rank - 1]].concat()).into())
}

pub fn roi_pool(pool: &RoiPool, operands: &[&Fact]) -> Result<Fact> {
    let dtype = expect_float(same_dtype(&operands[..2])?)?;
    let (image, regions) = (
        ranked("the image", operands[0], 4)?,
        ranked("the regions", operands[1], 2)?,
    );
    expect_shape("the regions", operands[1], &[Dim::UNKNOWN, 4.into()])?;
    expect_indices("the regions' images", operands[2])?;
    expect_shape("the regions' images", operands[2], &regions[..1])?;
    Ok(TensorType::new(
        dtype,
        [
            regions[0].clone(),
            image[1].clone(),
            pool.bins[0].into(),
            pool.bins[1].into(),
        ],
    )
    .into())
}

pub fn non_max_suppression(operands: &[&Fact]) -> Result<Fact> {
    expect_float(same_dtype(&[operands[0], operands[1], operands[3]])?)?;
    let scores = ranked("the scores", operands[1], 3)?;
    expect_shape(
        "the boxes",
        operands[0],
        &[scores[0].clone(), scores[2].clone(), 4.into()],
    )?;
    expect_indices("the most boxes", operands[2])?;
    operands[2..]
        .iter()
        .try_for_each(|limit| expect_single("a limit", limit))?;
    Ok(TensorType::new(DType::I64, [Dim::UNKNOWN, 3.into()]).into())
}
