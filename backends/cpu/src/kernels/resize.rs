//! Resizing, one axis at a time: a table says which elements each position blends, and with what
//! weights.

use tindra_backend::{Error, Result};
use tindra_ir::op::{Dims, Resize};
use tindra_ir::{Bindings, Dim, Tensor};

use super::{Call, Kernel, Operands};
use crate::simd::{MAX_LANES, Vector, dispatch};

/// The scales or sizes of a resize.
#[derive(Clone)]
pub enum ScalesOrSizes {
    Fixed(Tensor),
    Sizes(Dims),
}

/// `(i64 indices [positions, taps], f32 weights [positions, taps])`, contiguous, for one axis. An
/// unused tap has weight 0.
pub struct ResizeTable {
    pub resize: Resize,
    pub shape: Vec<Dim>,
    pub target: ScalesOrSizes,
    pub axis: usize,
    pub taps: usize,
}

impl ResizeTable {
    /// Writes the taps of each position along the axis, at these sizes.
    pub fn fill(&self, sizes: &Bindings, indices: &mut [i64], weights: &mut [f32]) -> Result<()> {
        let shape = self
            .shape
            .iter()
            .map(|dim| sizes.size(dim))
            .collect::<Result<Vec<_>, _>>()?;
        let changed = match &self.target {
            ScalesOrSizes::Fixed(target) => self.resize.resolve(&shape, target, None),
            ScalesOrSizes::Sizes(dims) => self.resize.resolve(&shape, &dims.evaluate(sizes)?, None),
        }?;

        // An axis that the resize leaves alone has no entry.
        let along = changed.iter().find(|along| along.axis == self.axis);
        let positions = along.map_or(shape[self.axis], |along| along.output);
        if positions * self.taps != indices.len() {
            return Err(Error::invalid(
                "the result's size is not the one that was planned",
            ));
        }

        let rows = indices
            .chunks_mut(self.taps)
            .zip(weights.chunks_mut(self.taps));
        for (position, (indices, weights)) in rows.enumerate() {
            let taps = match along {
                Some(along) => self.resize.taps(along, position),
                None => Some(vec![(position, 1.0)]),
            };
            let taps = match taps {
                Some(taps) if taps.len() <= self.taps => taps,
                _ => return Err(Error::invalid("cannot resize an empty axis")),
            };
            for (tap, (index, weight)) in indices.iter_mut().zip(weights).enumerate() {
                let (source, share) = taps.get(tap).copied().unwrap_or((0, 0.0));
                *index = source as i64;
                *weight = share as f32;
            }
        }
        Ok(())
    }
}

impl Kernel for ResizeTable {
    /// # Safety
    /// Both operands are outputs, contiguous and apart, of `i64` and of `f32`. Their size is
    /// checked here.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let indices = call.operand(0);
        let weights = call.operand(1);
        let indices = std::slice::from_raw_parts_mut(indices.start(), indices.count());
        let weights = std::slice::from_raw_parts_mut(weights.start(), weights.count());
        self.fill(call.sizes, indices, weights)
    }
}

/// Resizes one axis. `(data [outer, size, inner], indices, weights, output [outer, positions,
/// inner])`, contiguous in their last axes. The indices and weights come from a [`ResizeTable`].
pub struct ResizeAxis;

impl Kernel for ResizeAxis {
    fn operations(&self, operands: Operands<'_>) -> usize {
        2 * operands.last().count() * operands.get(1).shape[1]
    }

    /// # Safety
    /// The data and the output are `f32`, and do not overlap. The table has a row for each
    /// position. Its indices are not checked here, and must be less than `size`.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [outer, positions, inner] = call.operand(3).sizes();
        call.for_ranges(outer * positions, inner + MAX_LANES, |slices, _| {
            dispatch!(call.isa, blend(call, slices))
        })
    }
}

/// Writes some of the output's `outer * positions` slices, each a weighted sum of slices of the
/// data.
#[inline(always)]
unsafe fn blend<V: Vector>(call: &Call<'_>, slices: std::ops::Range<usize>) {
    let [data, indices, weights, output] = [0, 1, 2, 3].map(|k| call.operand(k));
    let [_, positions, inner] = output.sizes();
    let count = indices.shape[1];
    let mut row = slices.start / positions;
    let mut position = slices.start % positions;
    for _ in slices {
        let from = data.start::<f32>().add(row * data.strides[0]);
        let to = output
            .start::<f32>()
            .add(row * output.strides[0] + position * output.strides[1]);
        let taps = (position * count..(position + 1) * count)
            .map(|k| {
                (
                    from.add(*indices.start::<i64>().add(k) as usize * data.strides[1]),
                    *weights.start::<f32>().add(k),
                )
            })
            .filter(|&(_, weight)| weight != 0.0);
        if inner == 1 {
            *to = taps.map(|(element, weight)| *element * weight).sum();
        } else {
            for (k, (slice, weight)) in taps.enumerate() {
                for at in (0..inner).step_by(V::LANES) {
                    let sum = if k == 0 {
                        V::zero()
                    } else {
                        V::load_up_to(to.add(at), inner - at)
                    };
                    V::load_up_to(slice.add(at), inner - at)
                        .mul_add(V::splat(weight), sum)
                        .store_up_to(to.add(at), inner - at);
                }
            }
        }
        position += 1;
        if position == positions {
            row += 1;
            position = 0;
        }
    }
}
