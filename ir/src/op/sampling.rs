//! The operators that read an image at positions that the data gives.

use super::checks::{
    expect_float, expect_indices, expect_number, expect_shape, of_rank, ranked, required,
    same_dtype,
};
use super::properties::Schema;
use super::{Interpolation, PadMode};
use crate::error::{Result, ensure};
use crate::{Dim, Fact, TensorType};

/// Reads `[batch, channels, ...]` at each point of a grid `[batch, ..., axes]`, whose coordinates
/// run from -1 to 1 and list the last axis first.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct GridSample {
    /// How elements are blended. The nearest is always found with ties to even.
    pub interpolation: Interpolation,
    /// What lies outside the image; the constant is 0.
    pub padding: PadMode,
    /// Whether -1 and 1 are the centres of the outermost elements, rather than their outer edges.
    pub align_corners: bool,
}

impl GridSample {
    /// Sampling with these settings.
    pub fn new(interpolation: Interpolation, padding: PadMode, align_corners: bool) -> Self {
        Self {
            interpolation,
            padding,
            align_corners,
        }
    }
}

/// What is taken from each bin of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RoiMode {
    /// The mean of bilinear samples.
    AlignAverage,
    /// The greatest weighted corner of any bilinear sample, as in ONNX's `RoiAlign`.
    AlignMax,
    /// The greatest element, with the region and its bins rounded to whole elements, as in ONNX's
    /// `MaxRoiPool`.
    Max,
}

/// Pools regions `[x1, y1, x2, y2]` of `[batch, channels, height, width]` to one size.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoiPool {
    /// What is taken from each bin.
    pub mode: RoiMode,
    /// The bins down and across.
    pub bins: [usize; 2],
    /// Multiplies the regions' coordinates.
    pub scale: f32,
    /// The samples along each side of a bin; 0 for about one to each element.
    pub samples: usize,
    /// Whether coordinates are shifted by half an element. If not, a region is at least one element
    /// wide.
    pub half_pixel: bool,
}

impl RoiPool {
    /// Pooling into so many bins, with half-pixel coordinates.
    pub fn new(mode: RoiMode, bins: [usize; 2], scale: f32) -> Self {
        Self {
            mode,
            bins,
            scale,
            samples: 0,
            half_pixel: true,
        }
    }
}

/// The operators of this family.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Sampling<'a> {
    GridSample(&'a GridSample),
    RoiPool(&'a RoiPool),
}

impl Sampling<'_> {
    pub(super) fn schema(self) -> Schema<'static> {
        match self {
            Self::GridSample(_) => Schema::new("GridSample", 2..=2),
            Self::RoiPool(_) => Schema::new("RoiPool", 3..=3),
        }
    }

    pub(super) fn infer(self, operands: &[&Fact]) -> Result<Vec<Fact>> {
        Ok(vec![match self {
            Self::GridSample(sample) => grid_sample(sample, required(operands))?,
            Self::RoiPool(pool) => roi_pool(pool, required(operands))?,
        }])
    }
}

fn grid_sample(sample: &GridSample, [x, grid]: [&Fact; 2]) -> Result<Fact> {
    let dtype = expect_number(x.dtype())?;
    expect_float(grid.dtype())?;
    ensure!(sample.padding != PadMode::Wrap, "a grid cannot wrap");
    let Some(rank) = x.rank().or(grid.rank()) else {
        return Ok(of_rank(dtype, None));
    };
    ensure!(
        rank >= 3,
        "needs a batch, channels and a spatial axis, but the rank is {rank}"
    );
    let image = ranked("the image", x, rank)?;
    let points = &ranked("the grid", grid, rank)?[1..rank - 1];
    let coordinates = Dim::from(rank - 2);
    expect_shape(
        "the grid",
        grid,
        &[&image[..1], points, &[coordinates]].concat(),
    )?;
    Ok(TensorType::new(dtype, [&image[..2], points].concat()).into())
}

fn roi_pool(pool: &RoiPool, [x, regions, images]: [&Fact; 3]) -> Result<Fact> {
    let dtype = expect_float(same_dtype(&[x, regions])?)?;
    let channels = ranked("the image", x, 4)?[1].clone();
    let count = ranked("the regions", regions, 2)?[0].clone();
    expect_shape("the regions", regions, &[Dim::UNKNOWN, 4.into()])?;
    expect_indices("the regions' images", images)?;
    expect_shape("the regions' images", images, std::slice::from_ref(&count))?;
    let [rows, columns] = pool.bins.map(Dim::from);
    Ok(TensorType::new(dtype, [count, channels, rows, columns]).into())
}
