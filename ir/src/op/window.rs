//! Attributes and geometry of the operators that slide a window over an image of any rank.

use crate::Dim;
use crate::error::{Result, ensure};

/// The largest stride, dilation, padding or kernel size. With it, no index into a padded image
/// overflows.
const LARGEST_EXTENT: usize = 1 << 24;

fn check_kernel(kernel: &Dim) -> Result<()> {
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
        let count = match self.ceil_mode {
            true => (room.div_ceil(&stride) + 1).lesser(&(size + before).div_ceil(&stride)),
            false => room.div_floor(&stride) + 1,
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
        let output =
            crate::Bindings::new().size(&self.count(axis, &input.into(), &kernel.into())?)?;
        let (stride, dilation) = (self.stride(axis), self.dilation(axis));
        let needed =
            (output.saturating_sub(1) * stride + (kernel - 1) * dilation + 1).saturating_sub(input);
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

/// A convolution. Padding is zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conv {
    /// How the kernel moves.
    pub window: Window,
    /// The number of independent groups of channels.
    pub groups: usize,
}

impl Conv {
    /// A convolution in `groups` groups.
    pub fn new(window: Window, groups: usize) -> Self {
        Self { window, groups }
    }
}

/// The transpose of a convolution: each element of the image adds its multiple of the kernel to one
/// window of the result.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvTranspose {
    /// How the kernel moves over the result. Padding is cut off it; the `Same` kinds leave
    /// `size * stride` elements.
    pub window: Window,
    /// The number of independent groups of channels.
    pub groups: usize,
    /// Further elements at the end of each spatial axis; none if the list is empty.
    pub output_padding: Vec<usize>,
    /// The size of each spatial axis, if the list is not empty. The padding is then whatever gives
    /// it, with an odd element at the start unless it is [`Padding::SameUpper`].
    pub output_shape: Vec<usize>,
}

impl ConvTranspose {
    /// The transpose of a convolution in `groups` groups.
    pub fn new(window: Window, groups: usize) -> Self {
        Self {
            window,
            groups,
            output_padding: Vec::new(),
            output_shape: Vec::new(),
        }
    }

    /// The result's size along a spatial axis, before and after the padding is cut off.
    pub(crate) fn sizes(&self, axis: usize, size: &Dim, kernel: &Dim) -> Result<(Dim, Dim)> {
        check_kernel(kernel)?;
        let (stride, extra) = (
            self.window.stride(axis),
            self.output_padding.get(axis).copied().unwrap_or(0),
        );
        let whole = (size - 1) * stride + (kernel - 1) * self.window.dilation(axis) + 1 + extra;
        let kept = match (self.output_shape.get(axis), &self.window.padding) {
            (Some(&given), _) => given.into(),
            (None, Padding::Explicit(pads)) => pads
                .get(axis)
                .map_or(whole.clone(), |&(a, b)| &whole - a - b),
            (None, _) => size * stride,
        };
        ensure!(
            !kept.is_below(&0.into()),
            "the padding exceeds the size of {whole}"
        );
        Ok((whole, kept))
    }

    /// The geometry along a spatial axis, for an operator whose type rule has passed. It is that of
    /// the convolution: `input` is the size of this operator's result, and `output` is `size`.
    /// Fails if the padding exceeds the result.
    pub fn along(&self, axis: usize, size: usize, kernel: usize) -> Result<AxisWindow> {
        let (whole, kept) = self.sizes(axis, &size.into(), &kernel.into())?;
        let sizes = crate::Bindings::new();
        let (input, cut) = (
            sizes.size(&kept)?,
            sizes.size(&(whole - kept).greater(&0.into()))?,
        );
        let before = match &self.window.padding {
            Padding::Explicit(pads) if self.output_shape.is_empty() => {
                pads.get(axis).map_or(0, |pads| pads.0)
            }
            Padding::SameUpper => cut / 2,
            _ => cut - cut / 2,
        };
        let (stride, dilation) = (self.window.stride(axis), self.window.dilation(axis));
        Ok(AxisWindow {
            input,
            output: size,
            kernel,
            stride,
            dilation,
            before,
            after: cut - before,
        })
    }
}

/// What a pool takes from each window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PoolOp {
    /// The greatest element inside the image, or NaN if there is one; the type's least if there is
    /// none.
    Max,
    /// The sum inside the image, over the number of taps inside the image.
    Average,
    /// The sum inside the image, over the number of taps inside the image or its padding.
    AverageWithPadding,
    /// The sum inside the image.
    Sum,
}

impl PoolOp {
    /// The operator's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Max => "MaxPool",
            Self::Average | Self::AverageWithPadding => "AveragePool",
            Self::Sum => "SumPool",
        }
    }
}

/// A pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pool {
    /// What is taken from each window.
    pub op: PoolOp,
    /// The number of taps along each spatial axis.
    pub kernel: Vec<usize>,
    /// How the window moves.
    pub window: Window,
}

impl Pool {
    /// A pool with that many taps along each spatial axis.
    pub fn new(op: PoolOp, kernel: &[usize], window: Window) -> Self {
        Self {
            op,
            kernel: kernel.to_vec(),
            window,
        }
    }
}
