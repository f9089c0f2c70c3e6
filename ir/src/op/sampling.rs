//! Attributes of the operators that read an image at positions that the data gives.

use super::{Interpolation, PadMode};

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
