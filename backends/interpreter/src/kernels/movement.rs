//! The operators that move elements by a pattern, whatever the elements are.

use tindra_backend::{Error, Result};
use tindra_ir::op::family::Movement;
use tindra_ir::op::{PadMode, resolve_pads, resolve_slices};
use tindra_ir::{Bindings, Dim, Fact, Tensor};

use super::KernelCall;
use crate::element::{Input, Output};
use crate::walk::{AxisView, Offsets, strides};

pub fn run(call: &KernelCall<'_>, op: Movement<'_>) -> Result<Vec<Tensor>> {
    let [x] = call.required();
    call.fill(|y| match op {
        Movement::Transpose(permutation) => transpose(permutation, x, y),
        Movement::Expand => expand(x, y),
        Movement::Slice => slice(x, &call.operands[1..], y),
        Movement::Concat { axis } => concat(axis, call.operands.iter().copied(), y),
        Movement::Pad(mode) => pad(call, mode, y),
        Movement::Tile => tile(x, y),
    })
}

/// Fills `y` with the elements of `x` at these offsets.
fn pick(x: Input<'_>, offsets: Offsets, y: &mut Output<'_>) -> Result<()> {
    for (index, offset) in offsets.enumerate() {
        y.cx.tick(2)?;
        y.set_bits(index, x.bits(offset));
    }
    Ok(())
}

fn transpose(permutation: &[usize], x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let own = strides(x.shape);
    let steps: Vec<isize> = match permutation {
        [] => own.into_iter().rev().collect(),
        _ => permutation.iter().map(|&axis| own[axis]).collect(),
    };
    pick(x, Offsets::new(&y.shape, &steps, 0), y)
}

fn expand(x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    pick(x, Offsets::broadcast(x.shape, &y.shape), y)
}

fn slice(x: Input<'_>, bounds: &[Input<'_>], y: &mut Output<'_>) -> Result<()> {
    let shape: Vec<Dim> = x.shape.iter().map(|&size| size.into()).collect();
    let bounds: Vec<Fact> = bounds.iter().map(Input::fact).collect();
    let Some(slices) = resolve_slices(&shape, &bounds.iter().collect::<Vec<_>>())? else {
        return Err(Error::invalid("the axes are unknown"));
    };
    let mut start = 0;
    let mut steps = strides(x.shape);
    for (slice, stride) in slices.iter().zip(&mut steps) {
        start += Bindings::new().size(&slice.start)? as isize * *stride;
        // A step that is never taken may be so large that the product overflows.
        *stride *= match slice.step {
            Some(step) if !slice.count.is(1) => step as isize,
            _ => 0,
        };
    }
    pick(x, Offsets::new(&y.shape, &steps, start), y)
}

pub fn concat<'a>(
    axis: i64,
    operands: impl Iterator<Item = Input<'a>>,
    y: &mut Output<'_>,
) -> Result<()> {
    // Seen as matrices whose columns start at the axis, the operands lie side by side.
    let AxisView {
        outer: rows,
        size,
        inner,
    } = AxisView::new(&y.shape, axis)?;
    let mut first_column = 0;
    for x in operands {
        let columns = x.len() / rows;
        for row in 0..rows {
            y.copy(row * size * inner + first_column, x, row * columns, columns)?;
        }
        first_column += columns;
    }
    Ok(())
}

fn tile(x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    // Each axis is walked as two: the repeats, which stay in place, and then its own elements.
    let shape: Vec<usize> = x
        .shape
        .iter()
        .zip(&y.shape)
        .flat_map(|(&own, tiled)| [tiled / own, own])
        .collect();
    let steps: Vec<isize> = strides(x.shape)
        .into_iter()
        .flat_map(|stride| [0, stride])
        .collect();
    pick(x, Offsets::new(&shape, &steps, 0), y)
}

/// Which of `size` elements lies at `at`, which may be outside them.
fn padded_source(mode: PadMode, at: i128, size: i128) -> Option<i128> {
    match mode {
        _ if (0..size).contains(&at) => Some(at),
        PadMode::Edge => Some(at.clamp(0, size - 1)),
        PadMode::Wrap => Some(at.rem_euclid(size)),
        PadMode::Reflect => {
            // The positions rise to the last and fall back, over and over.
            let last = size - 1;
            let phase = at.rem_euclid((2 * last).max(1));
            Some(last - (phase - last).abs())
        }
        _ => None,
    }
}

fn pad(call: &KernelCall<'_>, mode: PadMode, y: &mut Output<'_>) -> Result<()> {
    let [x, pads, value] = call.required();
    let axes = call.optional(3).map(|axes| axes.fact());
    let pads = resolve_pads(x.shape.len(), &pads.fact(), axes.as_ref())?.unwrap_or_default();

    // For each axis and each position of the result, the position in `x` that it copies, if any.
    let mut sources = Vec::new();
    for (axis, (before, after)) in pads.iter().enumerate() {
        let [before, after] = [before, after].map(|pad| i128::from(pad.fixed().unwrap_or(0)));
        // Negative pads remove elements first.
        let kept = x.shape[axis] as i128 + before.min(0) + after.min(0);
        let source = |at: usize| {
            let among_kept = padded_source(mode, at as i128 - before.max(0), kept)?;
            Some((among_kept - before.min(0)) as usize)
        };
        sources.push(y.cx.scratch(y.shape[axis], source)?);
    }

    let strides = strides(x.shape);
    let source_offset = |mut index: usize| {
        let mut offset = 0;
        for (along_axis, &stride) in sources.iter().zip(&strides).rev() {
            offset += along_axis[index % along_axis.len()]? * stride as usize;
            index /= along_axis.len();
        }
        Some(offset)
    };
    for index in 0..y.len() {
        y.cx.tick(4)?;
        match source_offset(index) {
            Some(offset) => y.set_bits(index, x.bits(offset)),
            None => y.set_bits(index, value.bits(0)),
        }
    }
    Ok(())
}
