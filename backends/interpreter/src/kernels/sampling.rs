//! The operators that read an image at positions that the data gives.

use tindra_backend::Result;
use tindra_ir::op::{GridSample, Interpolation, PadMode, RoiMode, RoiPool};

use super::scalar;
use crate::context::Context;
use crate::element::{Input, Output};
use crate::walk::{coordinates, position};

/// Indices with their weights.
type Taps = Vec<(usize, f64)>;

/// The taps of two axes together, where the inner one has this size.
fn outer_product(outer: &Taps, inner: &Taps, size: usize) -> Taps {
    outer
        .iter()
        .flat_map(|&(i, a)| inner.iter().map(move |&(j, b)| (i * size + j, a * b)))
        .collect()
}

fn reflect(x: f64, low: f64, high: f64) -> f64 {
    if high > low {
        high - ((x - low).rem_euclid(2.0 * (high - low)) - (high - low)).abs()
    } else {
        low
    }
}

fn grid_taps(sample: &GridSample, normalised: f64, size: usize) -> Taps {
    let (last, margin) = (
        size as f64 - 1.0,
        if sample.align_corners { 0.0 } else { 0.5 },
    );
    let x = (normalised + 1.0) / 2.0 * (last + 2.0 * margin) - margin;
    let (first, count) = match sample.interpolation {
        // Ties are as `f32` sees them, since grids are made in it.
        Interpolation::Nearest(_) => (f64::from(x as f32).round_ties_even(), 1),
        Interpolation::Linear => (x.floor(), 2),
        _ => (x.floor() - 1.0, 4),
    };
    let place = |tap: f64| match sample.padding {
        PadMode::Edge => tap.min(last).max(0.0),
        PadMode::Reflect => reflect(tap, -margin, last + margin),
        _ => tap,
    };
    let weight = |k: u8| {
        if count == 1 {
            1.0
        } else {
            sample.interpolation.weight(f64::from(k) - (x - first))
        }
    };
    let taps = (0..count).map(|k| (place(first + f64::from(k)), weight(k)));
    taps.filter(|(tap, _)| (0.0..=last).contains(tap))
        .map(|(tap, weight)| (tap as usize, weight))
        .collect()
}

pub fn grid_sample(
    cx: &Context<'_>,
    sample: &GridSample,
    x: Input<'_>,
    grid: Input<'_>,
    y: &mut Output<'_>,
) -> Result<()> {
    let (channels, image) = (x.shape[1], &x.shape[2..]);
    let (pixels, points): (usize, usize) = (image.iter().product(), y.shape[2..].iter().product());
    ensure!(image.len() <= 8, "cannot sample along more than 8 axes");
    for point in 0..x.shape[0] * points {
        cx.checkpoint()?;
        let taps = image
            .iter()
            .enumerate()
            .fold(vec![(0, 1.0)], |taps, (axis, &size)| {
                outer_product(
                    &taps,
                    &grid_taps(
                        sample,
                        grid.float((point + 1) * image.len() - 1 - axis),
                        size,
                    ),
                    size,
                )
            });
        for plane in (0..channels).map(|channel| point / points * channels + channel) {
            let sum = taps.iter().fold(0.0, |sum, &(pixel, weight)| {
                sum + x.float(plane * pixels + pixel) * weight
            });
            y.set_float(plane * points + point % points, sum);
        }
    }
    Ok(())
}

/// The samples along one side of one bin, of a region that spans `from..to` of an axis of this
/// size.
fn bin_samples(
    pool: &RoiPool,
    (from, to): (f64, f64),
    bin: usize,
    bins: usize,
    size: usize,
) -> Result<Vec<Taps>> {
    const MOST_SAMPLES: f64 = 16384.0;
    let last = size as f64 - 1.0;
    if pool.mode == RoiMode::Max {
        let length = (to.round() - from.round() + 1.0).max(1.0) as f32 / bins as f32;
        let edge =
            |offset: f32| (f64::from(offset) + from.round()).clamp(0.0, size as f64) as usize;
        let inside = edge((bin as f32 * length).floor())..edge(((bin + 1) as f32 * length).ceil());
        return Ok(inside.map(|index| vec![(index, 1.0)]).collect());
    }
    let (from, length) = if pool.half_pixel {
        (from - 0.5, to - from)
    } else {
        (from, (to - from).max(1.0))
    };
    let count = if pool.samples > 0 {
        pool.samples as f64
    } else {
        (length as f32 / bins as f32).ceil().into()
    };
    ensure!(
        count <= MOST_SAMPLES,
        "a bin would take {count} samples along one side, but the limit is {MOST_SAMPLES}"
    );
    let sample =
        |k: usize| match from + (bin as f64 + (k as f64 + 0.5) / count) * length / bins as f64 {
            x if size > 0 && (-1.0..=size as f64).contains(&x) => {
                let x = x.clamp(0.0, last);
                vec![
                    (x as usize, 1.0 - x.fract()),
                    ((x + 1.0).min(last) as usize, x.fract()),
                ]
            }
            _ => Vec::new(),
        };
    Ok((0..count as usize).map(sample).collect())
}

pub fn roi_pool(
    cx: &Context<'_>,
    pool: &RoiPool,
    operands: &[Input<'_>],
    y: &mut Output<'_>,
) -> Result<()> {
    let (x, regions) = (operands[0], operands[1]);
    let [batch, channels, height, width] = std::array::from_fn(|axis| x.shape[axis]);
    // The other axis of an empty image may be of any size, so no loop may run over it.
    let (height, width) = if x.len() == 0 {
        (0, 0)
    } else {
        (height, width)
    };
    let bins = pool.bins[0] * pool.bins[1];
    for (region, bin) in (0..regions.shape[0] * bins).map(|index| (index / bins, index % bins)) {
        let image = position(operands[2].int(region), batch)?;
        let [left, top, right, bottom] =
            [0, 1, 2, 3].map(|k| f64::from(regions.float(region * 4 + k) as f32 * pool.scale));
        let place = coordinates(bin, &pool.bins);
        let rows = bin_samples(pool, (top, bottom), place[0], pool.bins[0], height)?;
        let columns = bin_samples(pool, (left, right), place[1], pool.bins[1], width)?;
        for channel in 0..channels {
            let plane = (image * channels + channel) * height * width;
            let (mut sum, mut greatest) = (0.0, None);
            for row in &rows {
                cx.checkpoint()?;
                for column in &columns {
                    let corners = row.iter().flat_map(|&(i, a)| {
                        column.iter().map(move |&(j, b)| (i * width + j, a * b))
                    });
                    let corners = corners.map(|(pixel, weight)| x.float(plane + pixel) * weight);
                    sum += corners.clone().sum::<f64>();
                    let best = corners.reduce(scalar::max).unwrap_or(0.0);
                    greatest = Some(scalar::max(greatest.unwrap_or(best), best));
                }
            }
            let mean = sum / (rows.len() * columns.len()).max(1) as f64;
            let value = if pool.mode == RoiMode::AlignAverage {
                mean
            } else {
                greatest.unwrap_or(0.0)
            };
            y.set_float((region * channels + channel) * bins + bin, value);
        }
    }
    Ok(())
}
