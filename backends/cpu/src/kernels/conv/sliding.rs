//! Wide pools, one axis at a time.
//!
//! Combining each element with its neighbour gives the windows of 2, combining those gives the
//! windows of 4, and so on. A window of any size is a few of those, end to end. So the time grows
//! only with the logarithm of the size. Nothing is subtracted, as it is from a running sum, so a
//! huge element spoils only the windows that hold it.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use tindra_backend::{Error, Result};
use tindra_ir::op::{AxisWindow, Window};

use crate::kernels::{Call, Kernel, Operand, Operands, Scratch};
use crate::simd::{MAX_LANES, Vector, dispatch};

/// About how many floats are pooled at once, so that they stay in L1.
const BLOCK: usize = 4096;

/// A window along one of a pool's spatial axes.
#[derive(Clone)]
pub struct PoolAxis {
    pub window: Window,
    pub axis: usize,
    pub kernel: usize,
}

impl PoolAxis {
    /// The most elements from a window's first tap to its last.
    pub const LONGEST_SPAN: usize = 1 << 16;

    pub fn span(&self) -> usize {
        (self.kernel - 1)
            .saturating_mul(self.window.dilation(self.axis))
            .saturating_add(1)
    }

    /// Its windows on an axis of this size, which must be as many as `outputs`.
    fn along(&self, size: usize, outputs: usize) -> Result<AxisWindow> {
        let along = self.window.along(self.axis, size, self.kernel)?;
        if along.output != outputs {
            return Err(Error::invalid(format!(
                "the axis has {} windows, but the result has room for {outputs}",
                along.output
            )));
        }
        Ok(along)
    }
}

/// `(input [outer, size, inner], output [outer, windows, inner])`, with contiguous inner axes. It
/// gives the greatest element of each window, or else the sum.
pub struct SlidingPool {
    pub along: PoolAxis,
    pub is_max: bool,
}

/// How the output is cut into blocks.
#[derive(Clone, Copy)]
struct Blocking {
    columns: usize,
    windows: usize,
    /// The floats that a block's windows reach over.
    length: usize,
}

impl SlidingPool {
    fn blocking(&self, output: Operand<'_>) -> Blocking {
        let [_, windows, inner] = output.sizes();
        let span = self.along.span();
        let stride = self.along.window.stride(self.along.axis);
        let columns = inner.min((8 * BLOCK / span).clamp(1, 32));
        // Neighbouring blocks overlap by a window, so each should be several windows long.
        let positions = (BLOCK / columns).max(3 * span);
        let windows = windows.min((positions - span) / stride + 1);
        Blocking {
            columns,
            windows,
            length: ((windows - 1) * stride + span) * columns,
        }
    }
}

impl Kernel for SlidingPool {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        Scratch {
            shared: 0,
            per_lane: 2 * (self.blocking(operands.last()).length + MAX_LANES) * size_of::<f32>(),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        operands.last().count().saturating_mul(self.along.kernel)
    }

    /// # Safety
    /// Both operands are `f32`, agree in `outer` and `inner`, and do not overlap. The span is at
    /// most [`PoolAxis::LONGEST_SPAN`].
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [input, output] = [0, 1].map(|k| call.operand(k));
        let [outer, windows, inner] = output.sizes();
        let along = self.along.along(input.shape[1], windows)?;
        let blocking = self.blocking(output);
        let strips = inner.div_ceil(blocking.columns);
        let blocks = windows.div_ceil(blocking.windows);
        let cost = blocking.length * (2 + along.kernel.ilog2() as usize / 2);
        call.for_ranges(outer * blocks * strips, cost, |items, lane| {
            let elements = call.lane_scratch::<f32>(lane);
            for item in items {
                let row = item / strips / blocks;
                let first = item / strips % blocks * blocking.windows;
                let column = item % strips * blocking.columns;
                let block = &SlidingBlock {
                    along,
                    windows: first..windows.min(first + blocking.windows),
                    columns: blocking.columns.min(inner - column),
                    from: input
                        .start::<f32>()
                        .wrapping_add(row * input.strides[0] + column),
                    read: input.strides[1],
                    to: output.start::<f32>().add(row * output.strides[0] + column),
                    write: output.strides[1],
                    elements,
                    totals: elements.add(blocking.length + MAX_LANES),
                };
                if self.is_max {
                    dispatch!(call.isa, slide::<true>(block));
                } else {
                    dispatch!(call.isa, slide::<false>(block));
                }
            }
        })
    }
}

/// Some windows, in some columns.
struct SlidingBlock {
    along: AxisWindow,
    windows: Range<usize>,
    columns: usize,
    from: *const f32,
    read: usize,
    to: *mut f32,
    write: usize,
    /// Each has room for all positions of the block, and one vector more.
    elements: *mut f32,
    totals: *mut f32,
}

#[inline(always)]
unsafe fn slide<V: Vector, const IS_MAX: bool>(block: &SlidingBlock) {
    let SlidingBlock {
        along,
        columns,
        elements,
        totals,
        ..
    } = *block;
    let starts = (block.windows.len() - 1) * along.stride + 1;
    let positions = starts + (along.kernel - 1) * along.dilation;

    // Copy the positions in, one after another. The padding changes no result.
    let neutral = if IS_MAX { f32::NEG_INFINITY } else { 0.0 };
    let origin = block.windows.start * along.stride;
    let first = along.before.saturating_sub(origin).min(positions);
    let end = (along.before + along.input)
        .saturating_sub(origin)
        .clamp(first, positions);
    let all = from_raw_parts_mut(elements, positions * columns + V::LANES);
    all[..first * columns].fill(neutral);
    all[end * columns..].fill(neutral);
    if first < end {
        let from = block.from.add((origin + first - along.before) * block.read);
        copy_rows::<V>(
            (from, block.read),
            (elements.add(first * columns), columns),
            end - first,
            columns,
        );
    }
    from_raw_parts_mut(totals, starts * columns + V::LANES).fill(neutral);

    // `elements` holds the windows of `width` taps. Each bit of the kernel's size adds one to the
    // totals. Whole vectors reach a little beyond what is needed, which does no harm.
    let tap = along.dilation * columns;
    let mut width = 1;
    let mut taken = 0;
    loop {
        if along.kernel & width != 0 {
            combine::<V, IS_MAX>(totals, elements.add(taken * tap), starts * columns);
            taken += width;
        }
        if taken == along.kernel {
            break;
        }
        let valid = positions * columns - (2 * width - 1) * tap;
        combine::<V, IS_MAX>(elements, elements.add(width * tap), valid);
        width *= 2;
    }

    let to = block.to.add(block.windows.start * block.write);
    copy_rows::<V>(
        (totals, along.stride * columns),
        (to, block.write),
        block.windows.len(),
        columns,
    );
}

/// Combines each element of `target` with that of `other`, which may lie further on in it.
#[inline(always)]
unsafe fn combine<V: Vector, const IS_MAX: bool>(
    target: *mut f32,
    other: *const f32,
    length: usize,
) {
    for at in (0..length).step_by(V::LANES) {
        let a = V::load(target.add(at));
        let b = V::load(other.add(at));
        (if IS_MAX { a.maximum(b) } else { a + b }).store(target.add(at));
    }
}

#[inline(always)]
unsafe fn copy_rows<V: Vector>(
    (from, read): (*const f32, usize),
    (to, write): (*mut f32, usize),
    rows: usize,
    columns: usize,
) {
    if read == columns && write == columns {
        return to.copy_from_nonoverlapping(from, rows * columns);
    }
    if columns == 1 {
        return (0..rows).for_each(|row| *to.add(row * write) = *from.add(row * read));
    }
    for row in 0..rows {
        for at in (0..columns).step_by(V::LANES) {
            V::load_up_to(from.add(row * read + at), columns - at)
                .store_up_to(to.add(row * write + at), columns - at);
        }
    }
}

/// `(axis [size], output [windows])`: how many elements an average divides each window's sum by.
/// The first operand only has the axis's size.
pub struct WindowSizes {
    pub along: PoolAxis,
    pub counts_padding: bool,
}

impl Kernel for WindowSizes {
    /// # Safety
    /// The output is contiguous `f32`.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let output = call.operand(1);
        let along = self.along.along(call.operand(0).count(), output.count())?;
        let end = along.before + along.input;
        let (start, end) = if self.counts_padding {
            (0, end + along.after)
        } else {
            (along.before, end)
        };
        call.for_ranges(output.count(), 8, |windows, _| {
            for window in windows {
                let taps = super::pool::taps_within(&along, window, start, end);
                *output.start::<f32>().add(window) = taps.len() as f32;
            }
        })
    }
}
