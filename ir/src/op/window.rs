//! The geometry of a window that slides over an image of any rank, for convolutions and pools.
//! A *tap* is one position of the window's kernel.

use crate::Dim;
use crate::error::{Result, ensure};

/// The largest stride, dilation, padding or kernel size. With it, no index into a padded image
/// overflows.
const LARGEST_EXTENT: usize = 1 << 24;

pub(super) fn check_kernel(kernel: &Dim) -> Result<()> {
    let in_range = kernel
        .size()
        .is_none_or(|taps| (1..=LARGEST_EXTENT).contains(&taps));
    ensure!(
        in_range,
        "kernel size {kernel} must be from 1 to {LARGEST_EXTENT}"
    );
    Ok(())
}

/// What lies around the image.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding {
    /// So many elements before and after each axis; none if the list is empty.
    Explicit(Vec<(usize, usize)>),
    /// Enough for `ceil(size / stride)` windows, with an odd element at the end.
    SameUpper,
    /// Enough for `ceil(size / stride)` windows, with an odd element at the start.
    SameLower,
}

/// How a window moves. Each list has an entry for each spatial axis, or is empty for all ones.
/// A *tap* is one of the positions that a window reads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// The distance between windows.
    pub strides: Vec<usize>,
    /// The distance between a window's taps.
    pub dilations: Vec<usize>,
    /// What lies around the image.
    pub padding: Padding,
    /// Whether a last window that overhangs the padding counts, provided that it starts before the
    /// image ends.
    pub ceil_mode: bool,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            strides: Vec::new(),
            dilations: Vec::new(),
            padding: Padding::Explicit(Vec::new()),
            ceil_mode: false,
        }
    }
}

/// A window along one axis of known size. Tap `t` of window `i` is at
/// `i * stride + t * dilation - before`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AxisWindow {
    /// The image's size.
    pub input: usize,
    /// The number of windows.
    pub output: usize,
    /// The number of taps.
    pub kernel: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The padding before the image.
    pub before: usize,
    /// The padding after the image.
    pub after: usize,
}

impl Window {
    /// The distance between windows along a spatial axis.
    pub fn stride(&self, axis: usize) -> usize {
        self.strides.get(axis).copied().unwrap_or(1)
    }

    /// The distance between taps along a spatial axis.
    pub fn dilation(&self, axis: usize) -> usize {
        self.dilations.get(axis).copied().unwrap_or(1)
    }

    /// Checks that the lists suit so many spatial axes, and that their numbers are in range.
    pub fn check(&self, rank: usize) -> Result<()> {
        for (what, list) in [("strides", &self.strides), ("dilations", &self.dilations)] {
            ensure!(
                list.is_empty() || list.len() == rank,
                "{what} {list:?} do not suit {rank} spatial axes"
            );
            let in_range = list.iter().all(|n| (1..=LARGEST_EXTENT).contains(n));
            ensure!(
                in_range,
                "{what} {list:?} must be from 1 to {LARGEST_EXTENT}"
            );
        }
        if let Padding::Explicit(pads) = &self.padding {
            ensure!(
                pads.is_empty() || pads.len() == rank,
                "pads {pads:?} do not suit {rank} spatial axes"
            );
            ensure!(
                pads.iter().all(|&(a, b)| a.max(b) <= LARGEST_EXTENT),
                "pads {pads:?} exceed {LARGEST_EXTENT}"
            );
        }
        Ok(())
    }

    /// The number of windows along a spatial axis.
    pub(crate) fn count(&self, axis: usize, size: &Dim, kernel: &Dim) -> Result<Dim> {
        check_kernel(kernel)?;
        let stride = Dim::from(self.stride(axis));
        let Padding::Explicit(pads) = &self.padding else {
            return Ok(size.div_ceil(&stride));
        };
        let (before, after) = pads.get(axis).copied().unwrap_or_default();
        let span = (kernel - 1) * self.dilation(axis) + 1;
        let room = size + before + after - &span;
        let count = if self.ceil_mode {
            // A last window may overhang the padding, but must start before the image ends.
            let starts_in_image = (size + before).div_ceil(&stride);
            (room.div_ceil(&stride) + 1).lesser(&starts_in_image)
        } else {
            room.div_floor(&stride) + 1
        };
        ensure!(
            !count.is_below(&0.into()),
            "a window of {span} does not fit a padded size of {}",
            room + &span
        );
        Ok(count)
    }

    /// The geometry along a spatial axis, for an operator whose type rule has passed. Fails if the
    /// window does not fit.
    pub fn along(&self, axis: usize, input: usize, kernel: usize) -> Result<AxisWindow> {
        let count = self.count(axis, &input.into(), &kernel.into())?;
        let output = crate::Bindings::new().size(&count)?;
        let stride = self.stride(axis);
        let dilation = self.dilation(axis);
        // The `Same` kinds pad by as much as the last window reaches beyond the image.
        let reach = output.saturating_sub(1) * stride + (kernel - 1) * dilation + 1;
        let needed = reach.saturating_sub(input);
        let (before, after) = match &self.padding {
            Padding::Explicit(pads) => pads.get(axis).copied().unwrap_or_default(),
            Padding::SameUpper => (needed / 2, needed - needed / 2),
            Padding::SameLower => (needed - needed / 2, needed / 2),
        };
        Ok(AxisWindow {
            input,
            output,
            kernel,
            stride,
            dilation,
            before,
            after,
        })
    }
}
