//! Resizing, one axis at a time: a table says which elements each position blends, and with what
//! weights.

use std::ops::Range;
use std::slice::from_raw_parts_mut;
use std::sync::OnceLock;

use tindra_backend::{Error, Result};
use tindra_ir::op::{AxisResize, Dims, Resize};
use tindra_ir::{Bindings, Dim, Tensor};

use super::cuts::{PIECE_ELEMENTS, by_owner};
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
}

impl ResizeTable {
    /// The resize along the axis at these sizes, which must give so many `positions`. `None` if it
    /// leaves the axis alone.
    pub fn along(&self, sizes: &Bindings, positions: usize) -> Result<Option<AxisResize>> {
        let shape = self
            .shape
            .iter()
            .map(|dim| sizes.size(dim))
            .collect::<Result<Vec<_>, _>>()?;
        let changed = match &self.target {
            ScalesOrSizes::Fixed(target) => self.resize.resolve(&shape, target, None),
            ScalesOrSizes::Sizes(dims) => self.resize.resolve(&shape, &dims.evaluate(sizes)?, None),
        }?;

        let along = changed.into_iter().find(|along| along.axis == self.axis);
        if along.map_or(shape[self.axis], |along| along.output) != positions {
            return Err(Error::invalid(
                "the result's size is not the one that was planned",
            ));
        }
        Ok(along)
    }

    /// Writes the taps of some positions, as many for each.
    pub fn fill(
        &self,
        along: Option<&AxisResize>,
        positions: Range<usize>,
        indices: &mut [i64],
        weights: &mut [f32],
    ) -> Result<()> {
        let room = (indices.len() / positions.len().max(1)).max(1);
        let rows = indices.chunks_mut(room).zip(weights.chunks_mut(room));
        for (position, (indices, weights)) in positions.zip(rows) {
            let taps = match along {
                Some(along) => self.resize.taps(along, position),
                None => Some(vec![(position, 1.0)]),
            };
            let taps = match taps {
                Some(taps) if taps.len() <= room => taps,
                _ => return Err(Error::invalid("cannot resize an empty axis")),
            };
            for (tap, (index, weight)) in indices.iter_mut().zip(weights).enumerate() {
                let (source, share) = taps.get(tap).copied().unwrap_or((0, 0.0));
                *index = source as i64;
                // A weight of 0 ends the list, so one that is merely tiny must not round to it.
                *weight = if share != 0.0 && share.abs() < 1e-30 {
                    1e-30
                } else {
                    share as f32
                };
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
        let [positions, taps] = call.operand(0).sizes();
        let along = self.along(call.sizes, positions)?;
        let failure = OnceLock::new();
        call.for_ranges(positions, 64 + 16 * taps, |part, _| {
            let (first, length) = (part.start * taps, part.len() * taps);
            let indices = from_raw_parts_mut(call.operand(0).start::<i64>().add(first), length);
            let weights = from_raw_parts_mut(call.operand(1).start::<f32>().add(first), length);
            if let Err(error) = self.fill(along.as_ref(), part, indices, weights) {
                failure.get_or_init(|| error);
            }
        })?;
        failure.into_inner().map_or(Ok(()), Err)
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
        let taps = call.operand(1).shape[1];
        // A long slice is cut into strips, and short ones are taken together.
        let strip = (PIECE_ELEMENTS / taps)
            .next_multiple_of(4 * MAX_LANES)
            .max(4 * MAX_LANES);
        let strips = inner.div_ceil(strip);
        let slices = outer * positions;
        let cost = taps * (inner.min(strip) / 2 + 2) + MAX_LANES / 2;
        call.for_ranges(strips * slices, cost, |items, _| {
            for (index, slices) in by_owner(items, slices) {
                let columns = index * strip..inner.min((index + 1) * strip);
                dispatch!(call.isa, blend(call, slices, columns));
            }
        })
    }
}

/// Writes some columns of some of the output's `outer * positions` slices, each a weighted sum of
/// slices of the data.
#[inline(always)]
unsafe fn blend<V: Vector>(call: &Call<'_>, slices: Range<usize>, columns: Range<usize>) {
    let [data, indices, weights, output] = [0, 1, 2, 3].map(|k| call.operand(k));
    let [_, positions, inner] = output.sizes();
    let count = indices.shape[1];
    let (read, write) = (data.strides[1], output.strides[1]);
    for (row, positions) in by_owner(slices, positions) {
        let from = data.start::<f32>().add(row * data.strides[0]);
        let to = output.start::<f32>().add(row * output.strides[0]);
        for position in positions {
            let to = to.add(position * write);
            // The unused taps are the last.
            let taps = (position * count..(position + 1) * count)
                .map(|k| {
                    let slice = from.add(*indices.start::<i64>().add(k) as usize * read);
                    (slice, *weights.start::<f32>().add(k))
                })
                .take_while(|&(_, weight)| weight != 0.0);
            if inner == 1 {
                *to = taps.map(|(element, weight)| *element * weight).sum();
                continue;
            }

            let mut at = columns.start;
            macro_rules! strip {
                ($wide:expr, $lanes:expr) => {{
                    let mut sums = [V::zero(); $wide];
                    for (slice, weight) in taps.clone() {
                        for j in 0..$wide {
                            let x = V::load_up_to(slice.add(at + j * V::LANES), $lanes);
                            sums[j] = x.mul_add(V::splat(weight), sums[j]);
                        }
                    }
                    for j in 0..$wide {
                        sums[j].store_up_to(to.add(at + j * V::LANES), $lanes);
                    }
                    at += $wide * V::LANES;
                }};
            }
            while at + 4 * V::LANES <= columns.end {
                strip!(4, V::LANES);
            }
            while at < columns.end {
                strip!(1, columns.end - at);
            }
        }
    }
}
