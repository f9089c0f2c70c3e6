//! The plain convolution that stands for a transposed one, with a set of filters for each phase.
//!
//! Where a phase lacks a tap, its weights are zeros. Zero times an infinity is NaN, which would so
//! reach outputs that the transposed convolution keeps it from. If the image has such an element,
//! the outputs that became NaN are therefore summed again, without those taps.

use std::slice::from_raw_parts;
use std::sync::atomic::{AtomicBool, Ordering};

use tindra_backend::Result;

use super::{Conv, Geometry};
use crate::kernels::{Call, Kernel, Operands, Scratch};

/// Takes the operands of its [`Conv`], whose epilogue has at most a bias.
#[derive(Clone)]
pub struct PhasedConv {
    pub conv: Conv,
    pub phases: usize,
    /// For each tap and then each phase, whether the original kernel has it.
    pub has_tap: Vec<bool>,
}

impl Kernel for PhasedConv {
    fn scratch(&self, operands: Operands<'_>, threads: usize) -> Scratch {
        self.conv.scratch(operands, threads)
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        self.conv.operations(operands)
    }

    fn weight_bytes(&self) -> usize {
        self.conv.weight_bytes()
    }

    /// # Safety
    /// As for [`Conv`].
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        self.conv.run(call)?;
        if self.has_tap.iter().all(|&has| has) || is_finite(call)? {
            return Ok(());
        }

        let Conv {
            stencil,
            weights,
            zeros,
            epilogue,
            ..
        } = &self.conv;
        let geometry = Geometry::<f32>::for_output(stencil, call.operands, zeros.start())?;
        let bias = epilogue.bind(call.operands).bias;
        let output = call.operands.last();
        let [pixels, columns] = output.sizes();
        let channels = weights.k_len / geometry.taps();
        call.for_ranges(pixels * columns, 8 * weights.k_len, |items, _| {
            for item in items {
                let (pixel, column) = (item / columns, item % columns);
                let result = output.rows::<f32>().at(pixel, column);
                if !(*result).is_nan() {
                    continue;
                }
                let (group, own) = (column / weights.columns, column % weights.columns);
                let phase = own / (weights.columns / self.phases);
                *result = if bias.is_null() {
                    0.0
                } else {
                    *bias.add(column)
                };
                for tap in
                    (0..geometry.taps()).filter(|tap| self.has_tap[tap * self.phases + phase])
                {
                    let mut inputs = std::ptr::null();
                    geometry.list_taps(pixel..pixel + 1, tap..tap + 1, &raw mut inputs);
                    for channel in 0..channels {
                        let weight = weights.weight(group, tap * channels + channel, own);
                        *result += *inputs.add(group * channels + channel) * weight;
                    }
                }
            }
        })
    }
}

/// Whether all elements of the call's image are finite.
unsafe fn is_finite(call: &Call<'_>) -> Result<bool> {
    let image = call.operand(0);
    let (pixel_shape, channels) = (&image.shape[..4], image.shape[4]);
    // A dense image is one long row.
    let (rows, length) = if image.span() == image.count() {
        (1, image.count())
    } else {
        (pixel_shape.iter().product(), channels)
    };
    let is_finite = AtomicBool::new(true);
    call.for_chunks(rows, length, 1, |row, _, range| {
        let start = image
            .start::<f32>()
            .add(image.offset_within(pixel_shape, row) + range.start);
        if !from_raw_parts(start, range.len())
            .iter()
            .fold(true, |all, x| all & x.is_finite())
        {
            is_finite.store(false, Ordering::Relaxed);
        }
    })?;
    Ok(is_finite.into_inner())
}
