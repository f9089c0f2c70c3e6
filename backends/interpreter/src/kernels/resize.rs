use tindra_backend::Result;
use tindra_ir::op::{AxisResize, Coordinates, Interpolation, Resize};

use crate::context::{Context, scratch};
use crate::element::{Input, Output};
use crate::walk::Around;

pub fn resize(
    cx: &Context<'_>,
    resize: &Resize,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    let x = operands[0];
    let mut axes = resize.resolve(
        x.shape,
        operands[1].tensor,
        operands.get(2).map(|region| region.tensor),
    )?;
    // Shrinking first keeps every stage within the size of the input or of the result.
    axes.sort_by_key(|along| along.output > along.input);
    let outside = if let Coordinates::CropAndResize(value) = resize.coordinates {
        value.into()
    } else {
        0.0
    };
    if matches!(resize.interpolation, Interpolation::Nearest(_)) {
        let sources = by_axis(
            cx,
            resize,
            &axes,
            x.shape,
            scratch(x.len(), Some)?,
            &|taps, source| source(taps[0].0),
        )?;
        for (index, source) in sources.into_iter().enumerate() {
            match source {
                Some(source) => y.set_bits(index, x.bits(source)),
                None => y.set_float(index, outside),
            }
        }
        return Ok(());
    }
    let blend = |taps: &[(usize, f64)], value: &dyn Fn(usize) -> Option<f64>| {
        taps.iter()
            .map(|&(tap, weight)| Some(value(tap)? * weight))
            .sum()
    };
    let values = by_axis(
        cx,
        resize,
        &axes,
        x.shape,
        scratch(x.len(), |index| Some(x.float(index)))?,
        &blend,
    )?;
    for (index, value) in values
        .into_iter()
        .map(|value| value.unwrap_or(outside))
        .enumerate()
    {
        y.set_float(
            index,
            if y.dtype.is_float() {
                value
            } else {
                value.round_ties_even()
            },
        );
    }
    Ok(())
}

/// Makes one element from its taps, given a way to read them. `None` lies outside the input.
type Blend<'a, T> = &'a dyn Fn(&[(usize, f64)], &dyn Fn(usize) -> Option<T>) -> Option<T>;

fn by_axis<T: Copy>(
    cx: &Context<'_>,
    resize: &Resize,
    axes: &[AxisResize],
    shape: &[usize],
    mut values: Vec<Option<T>>,
    blend: Blend<'_, T>,
) -> Result<Vec<Option<T>>> {
    let mut shape = shape.to_vec();
    for along in axes {
        let from = Around::new(&shape, along.axis as i64)?;
        let to = Around {
            size: along.output,
            ..from
        };
        let mut resized = scratch(to.lines() * to.size, |_| None)?;
        for position in 0..to.size {
            cx.checkpoint()?;
            let Some(taps) = resize.taps(along, position) else {
                continue;
            };
            for line in 0..to.lines() {
                resized[to.at(line, position)] = blend(&taps, &|tap| values[from.at(line, tap)]);
            }
        }
        (values, shape[along.axis]) = (resized, along.output);
    }
    Ok(values)
}
