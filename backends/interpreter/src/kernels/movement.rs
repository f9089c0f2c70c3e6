//! The operators that move elements by a pattern, whatever the elements are.

use tindra_backend::{Error, Result};
use tindra_ir::op::{PadMode, resolve_pads, resolve_slices};
use tindra_ir::{Bindings, Dim, Fact};

use crate::context::scratch;
use crate::element::{Input, Output};
use crate::walk::{Around, Offsets, strides};

fn pick(x: Input<'_>, offsets: Offsets, y: &mut Output<'_>) -> Result<()> {
    offsets
        .enumerate()
        .for_each(|(index, offset)| y.set_bits(index, x.bits(offset)));
    Ok(())
}

pub fn shape(x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    x.shape
        .iter()
        .enumerate()
        .for_each(|(axis, &size)| y.set_int(axis, size as i128));
    Ok(())
}

pub fn transpose(permutation: &[usize], x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let own = strides(x.shape);
    let steps: Vec<isize> = match permutation {
        [] => own.into_iter().rev().collect(),
        _ => permutation.iter().map(|&axis| own[axis]).collect(),
    };
    pick(x, Offsets::new(&y.shape, &steps, 0), y)
}

pub fn expand(x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    pick(x, Offsets::broadcast(x.shape, &y.shape), y)
}

pub fn slice(operands: &[Input<'_>], y: &mut Output<'_>) -> Result<()> {
    let x = operands[0];
    let shape: Vec<Dim> = x.shape.iter().map(|&size| size.into()).collect();
    let bounds: Vec<Fact> = operands[1..]
        .iter()
        .map(|bound| bound.tensor.clone().into())
        .collect();
    let slices = resolve_slices(&shape, &bounds.iter().collect::<Vec<_>>())?;
    let (mut start, mut steps) = (0, strides(x.shape));
    for (slice, step) in slices
        .ok_or_else(|| Error::invalid("the axes are unknown"))?
        .iter()
        .zip(&mut steps)
    {
        start += Bindings::new().size(&slice.start)? as isize * *step;
        // A step that is never taken may be of any size.
        *step *= slice.step.filter(|_| !slice.count.is(1)).unwrap_or(0) as isize;
    }
    pick(x, Offsets::new(&y.shape, &steps, start), y)
}

pub fn concat(axis: i64, operands: &[Input<'_>], y: &mut Output<'_>) -> Result<()> {
    let whole = Around::new(&y.shape, axis)?;
    let mut start = 0;
    for &x in operands {
        let run = x.len() / whole.outer;
        (0..whole.outer)
            .for_each(|row| y.copy(row * whole.size * whole.inner + start, x, row * run, run));
        start += run;
    }
    Ok(())
}

pub fn tile(x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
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
            Some(size - 1 - (at.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs())
        }
        _ => None,
    }
}

pub fn pad(mode: PadMode, operands: &[Input<'_>], y: &mut Output<'_>) -> Result<()> {
    let x = operands[0];
    let [pads, axes] = [1, 3].map(|index| {
        operands
            .get(index)
            .map(|list| Fact::from(list.tensor.clone()))
    });
    let pads = pads
        .map(|pads| resolve_pads(x.shape.len(), &pads, axes.as_ref()))
        .transpose()?
        .flatten();
    let mut sources = Vec::new();
    for (axis, (before, after)) in pads.unwrap_or_default().iter().enumerate() {
        let [before, after] = [before, after].map(|pad| i128::from(pad.fixed().unwrap_or(0)));
        let kept = x.shape[axis] as i128 + before.min(0) + after.min(0);
        let source = |at: usize| {
            Some((padded_source(mode, at as i128 - before.max(0), kept)? - before.min(0)) as usize)
        };
        sources.push(scratch(y.shape[axis], source)?);
    }
    let steps = strides(x.shape);
    for index in 0..y.len() {
        let mut rest = index;
        let offset = sources
            .iter()
            .zip(&steps)
            .rev()
            .try_fold(0, |offset, (sources, &step)| {
                let source = sources[rest % sources.len()]?;
                rest /= sources.len();
                Some(offset + source * step as usize)
            });
        y.set_bits(
            index,
            offset.map_or_else(|| operands[2].bits(0), |offset| x.bits(offset)),
        );
    }
    Ok(())
}
