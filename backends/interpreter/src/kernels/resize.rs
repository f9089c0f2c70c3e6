//! Resizing, one axis after another.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::{AxisResize, Coordinates, Interpolation, Resize};

use super::KernelCall;
use crate::context::{NodeContext, Scratch};
use crate::element::Output;
use crate::walk::AxisView;

pub fn run(call: &KernelCall<'_>, op: &Resize) -> Result<Vec<Tensor>> {
    call.fill(|y| resize(call, op, y))
}

fn resize(call: &KernelCall<'_>, resize: &Resize, y: &mut Output<'_>) -> Result<()> {
    let [x, target] = call.required();
    let region = call.optional(2).map(|region| region.tensor);
    let mut axes = resize.resolve(x.shape, target.tensor, region)?;
    // Shrinking first keeps every stage within the size of the input or of the result.
    axes.sort_by_key(|along| along.output > along.input);
    let outside = match resize.coordinates {
        Coordinates::CropAndResize(value) => value.into(),
        _ => 0.0,
    };

    // Resizing the elements' offsets, and then copying their bits, is exact for every type.
    if matches!(resize.interpolation, Interpolation::Nearest(_)) {
        let offsets = call.cx.scratch(x.len(), Some)?;
        let only_tap: Blend<'_, usize> = &|taps, read| read(taps[0].0);
        let sources = by_axis(call.cx, resize, &axes, x.shape, offsets, only_tap)?;
        for (index, source) in sources.iter().copied().enumerate() {
            y.cx.tick(1)?;
            match source {
                Some(source) => y.set_bits(index, x.bits(source)),
                None => y.set_float(index, outside),
            }
        }
        return Ok(());
    }

    let weighted_sum: Blend<'_, f64> = &|taps, read| {
        taps.iter()
            .map(|&(tap, weight)| Some(read(tap)? * weight))
            .sum()
    };
    let elements = call.cx.scratch(x.len(), |index| Some(x.float(index)))?;
    let values = by_axis(call.cx, resize, &axes, x.shape, elements, weighted_sum)?;
    for (index, value) in values.iter().enumerate() {
        y.cx.tick(1)?;
        let mut value = value.unwrap_or(outside);
        if !y.dtype.is_float() {
            value = value.round_ties_even();
        }
        y.set_float(index, value);
    }
    Ok(())
}

/// Makes one element from its taps, given a way to read them. `None` lies outside the input.
type Blend<'a, T> = &'a dyn Fn(&[(usize, f64)], &dyn Fn(usize) -> Option<T>) -> Option<T>;

/// Resizes an array of this shape along each of `axes` in turn.
fn by_axis<'c, T: Copy>(
    cx: &NodeContext<'c>,
    resize: &Resize,
    axes: &[AxisResize],
    shape: &[usize],
    mut values: Scratch<'c, Option<T>>,
    blend: Blend<'_, T>,
) -> Result<Scratch<'c, Option<T>>> {
    let mut shape = shape.to_vec();
    for along in axes {
        let from = AxisView::new(&shape, along.axis as i64)?;
        let to = AxisView {
            size: along.output,
            ..from
        };
        let mut resized = cx.scratch(to.lines() * to.size, |_| None)?;
        for position in 0..to.size {
            cx.tick(16)?;
            let Some(taps) = resize.taps(along, position) else {
                continue;
            };
            for line in 0..to.lines() {
                cx.tick(2 + 2 * taps.len())?;
                resized[to.at(line, position)] = blend(&taps, &|tap| values[from.at(line, tap)]);
            }
        }
        values = resized;
        shape[along.axis] = along.output;
    }
    Ok(values)
}
