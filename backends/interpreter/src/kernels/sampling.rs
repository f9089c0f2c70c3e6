//! The operators that read an image at positions that the data gives.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::family::Sampling;
use tindra_ir::op::{GridSample, Interpolation, PadMode, RoiMode, RoiPool};

use super::{KernelCall, scalar};
use crate::element::Output;
use crate::walk::position;

pub fn run(call: &KernelCall<'_>, op: Sampling<'_>) -> Result<Vec<Tensor>> {
    call.fill(|y| match op {
        Sampling::GridSample(sample) => grid_sample(call, sample, y),
        Sampling::RoiPool(pool) => roi_pool(call, pool, y),
    })
}

/// The indices of the elements that are blended into one sample, with their weights.
type Taps = Vec<(usize, f64)>;

/// The taps of two axes together, where the inner one has this size.
fn outer_product(outer: &Taps, inner: &Taps, size: usize) -> Taps {
    outer
        .iter()
        .flat_map(|&(i, a)| inner.iter().map(move |&(j, b)| (i * size + j, a * b)))
        .collect()
}

/// Mirrors `x` about the bounds until it lies between them.
fn reflect(x: f64, low: f64, high: f64) -> f64 {
    if high > low {
        high - ((x - low).rem_euclid(2.0 * (high - low)) - (high - low)).abs()
    } else {
        low
    }
}

/// The taps along an axis of this size, for a coordinate that runs from -1 to 1.
fn grid_taps(sample: &GridSample, normalised: f64, size: usize) -> Taps {
    let last = size as f64 - 1.0;
    let margin = if sample.align_corners { 0.0 } else { 0.5 };
    let x = (normalised + 1.0) / 2.0 * (last + 2.0 * margin) - margin;
    let (first, count) = match sample.interpolation {
        // Ties are as `f32` sees them, since grids are made in it.
        Interpolation::Nearest(_) => (f64::from(x as f32).round_ties_even(), 1),
        Interpolation::Linear => (x.floor(), 2),
        _ => (x.floor() - 1.0, 4),
    };
    let padded = |tap: f64| match sample.padding {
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
    let taps = (0..count).map(|k| (padded(first + f64::from(k)), weight(k)));
    taps.filter(|(tap, _)| (0.0..=last).contains(tap))
        .map(|(tap, weight)| (tap as usize, weight))
        .collect()
}

fn grid_sample(call: &KernelCall<'_>, sample: &GridSample, y: &mut Output<'_>) -> Result<()> {
    let [x, grid] = call.required();
    let channels = x.shape[1];
    let image_shape = &x.shape[2..];
    let pixels: usize = image_shape.iter().product();
    let points: usize = y.shape[2..].iter().product();
    // The number of taps grows exponentially with the axes.
    ensure!(
        image_shape.len() <= 8,
        "cannot sample along more than 8 axes"
    );
    for point in 0..x.shape[0] * points {
        call.cx.tick(64)?;
        let mut taps = vec![(0, 1.0)];
        for (axis, &size) in image_shape.iter().enumerate() {
            // The grid lists the last axis first.
            let coordinate = grid.float((point + 1) * image_shape.len() - 1 - axis);
            taps = outer_product(&taps, &grid_taps(sample, coordinate, size), size);
        }
        let image = point / points;
        for channel in 0..channels {
            call.cx.tick(2 + taps.len())?;
            let plane = image * channels + channel;
            let mut sum = 0.0;
            for &(pixel, weight) in &taps {
                sum += x.float(plane * pixels + pixel) * weight;
            }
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
    // Max pooling rounds the region and its bins to whole elements, and each of those is a sample.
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
    // Samples are evenly spaced, and interpolate linearly. One far outside the image has no taps.
    let sample = |k: usize| {
        let x = from + (bin as f64 + (k as f64 + 0.5) / count) * length / bins as f64;
        if size == 0 || !(-1.0..=size as f64).contains(&x) {
            return Vec::new();
        }
        let x = x.clamp(0.0, last);
        let next = (x + 1.0).min(last);
        vec![(x as usize, 1.0 - x.fract()), (next as usize, x.fract())]
    };
    Ok((0..count as usize).map(sample).collect())
}

fn roi_pool(call: &KernelCall<'_>, pool: &RoiPool, y: &mut Output<'_>) -> Result<()> {
    let [x, regions, images] = call.required();
    let [batch, channels, height, width] = std::array::from_fn(|axis| x.shape[axis]);
    // The other axis of an empty image may be of any size, so no loop may run over it.
    let (height, width) = if x.len() == 0 {
        (0, 0)
    } else {
        (height, width)
    };
    let [bins_down, bins_across] = pool.bins;
    let bins = bins_down * bins_across;
    for index in 0..regions.shape[0] * bins {
        let region = index / bins;
        let bin = index % bins;
        let image = position(images.int(region), batch)?;
        let [left, top, right, bottom] =
            [0, 1, 2, 3].map(|k| f64::from(regions.float(region * 4 + k) as f32 * pool.scale));
        let rows = bin_samples(pool, (top, bottom), bin / bins_across, bins_down, height)?;
        let columns = bin_samples(pool, (left, right), bin % bins_across, bins_across, width)?;
        call.cx.tick(8 * (rows.len() + columns.len()))?;
        for channel in 0..channels {
            call.cx.tick(2)?;
            let plane = (image * channels + channel) * height * width;
            let mut sum = 0.0;
            let mut greatest = None;
            for row in &rows {
                call.cx.tick(1)?;
                for column in &columns {
                    call.cx.tick(8)?;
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
