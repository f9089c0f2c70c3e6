//! Which elements each window of a convolution or a pool reads, in an image of any rank.
//! A *tap* is one position of the kernel.

use std::ops::Range;

use tindra_backend::Result;
use tindra_ir::op::{AxisWindow, Window};

use crate::walk::{Offsets, coordinates, strides};

/// The windows over one channel of one image.
pub struct Windows {
    axes: Vec<AxisWindow>,
    image: Vec<usize>,
    kernel: Vec<usize>,
    /// The number of windows along each axis.
    grid: Vec<usize>,
}

impl Windows {
    pub fn new(window: &Window, image: &[usize], kernel: &[usize]) -> Result<Self> {
        let axes = (0..image.len()).map(|axis| window.along(axis, image[axis], kernel[axis]));
        Ok(Self::of(axes.collect::<Result<_, _>>()?))
    }

    pub fn of(axes: Vec<AxisWindow>) -> Self {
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

    /// Along each axis, where a window starts, and those of its taps that fall within `bounds`.
    /// Positions count from the start of the padding.
    pub fn taps_within(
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
            let Range { start, end } = bounds(axis);
            (origin, first_from(start)..first_from(end))
        };
        self.axes
            .iter()
            .zip(coordinates(window, &self.grid))
            .map(along)
            .collect()
    }

    /// The offsets in the image, and in the kernel, of those taps of a window that lie inside the
    /// image. Pools have no use for the latter, so those are made on demand.
    pub fn taps(&self, window: usize) -> (Offsets, impl FnOnce() -> Offsets) {
        let inside = self.taps_within(window, |axis| axis.before..axis.before + axis.input);
        let counts: Vec<usize> = inside.iter().map(|(_, taps)| taps.len()).collect();
        let mut steps = strides(&self.image);
        let mut start = 0;
        for ((step, axis), (origin, taps)) in steps.iter_mut().zip(&self.axes).zip(&inside) {
            if !taps.is_empty() {
                start += *step * (origin + taps.start * axis.dilation - axis.before) as isize;
                // A dilation beyond the image is never stepped over, and could overflow.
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
