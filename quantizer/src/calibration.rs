//! Chooses the range that a tensor's integers cover. Clipping a few outliers leaves finer steps for
//! all the rest.

use std::fmt;

use crate::{Parameters, Scheme, Statistics};

/// The magnitudes at which clipping is tried, spread evenly up to the greatest.
const THRESHOLDS: usize = 128;
/// The share of a tensor's numbers, zeros apart, that may be clipped.
const MOST_CLIPPED: f64 = 0.01;
const LEVELS: usize = 255;
/// Stands for a count of 0 under a logarithm.
const NEXT_TO_NONE: f64 = 1e-3;
/// Masks are this large or larger, and the numbers that they hide are not.
const LEAST_MASK: f32 = 1e4;

/// How the range of each activation is chosen from its profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// From the least number seen to the greatest.
    MinMax,
    /// Clips outliers so that the histogram diverges least from its quantized form, by Kullback and
    /// Leibler's measure.
    Kl,
    /// Clips outliers so that the squared errors of rounding and of clipping have the least sum.
    LeastSquares,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::MinMax => "min-max",
            Self::Kl => "kl",
            Self::LeastSquares => "least-squares",
        })
    }
}

impl Method {
    /// The mapping for a tensor with these statistics.
    pub fn parameters(self, statistics: &Statistics, scheme: Scheme) -> Parameters {
        let (min, max) = statistics.range().unwrap_or_default();
        let within =
            |threshold: f32| Parameters::covering(min.max(-threshold), max.min(threshold), scheme);
        let greatest = max.max(-min);
        if self == Self::MinMax {
            return within(greatest);
        }
        let bins: Vec<(f64, f64)> = statistics
            .histogram()
            .map(|(centre, count)| (centre, count as f64))
            .collect();
        let mut best = (f64::INFINITY, within(greatest));
        for step in (1..=THRESHOLDS).rev() {
            let parameters = within(greatest * (step as f32 / THRESHOLDS as f32));
            let half_step = f64::from(parameters.scale()) / 2.0;
            let [low, high] = [i8::MIN, i8::MAX].map(|end| f64::from(parameters.dequantize(end)));
            let start = bins.partition_point(|bin| bin.0 < low - half_step);
            let end = bins.partition_point(|bin| bin.0 <= high + half_step);
            let (below, inside, above) = (&bins[..start], &bins[start..end], &bins[end..]);
            if inside.is_empty() || total(below) + total(above) > MOST_CLIPPED * total(&bins) {
                break;
            }
            let cost = match self {
                Self::Kl => divergence(total(below), inside, total(above)),
                _ => {
                    total(inside) * half_step * half_step / 3.0
                        + spread(below, low)
                        + spread(above, high)
                }
            };
            if cost < best.0 {
                best = (cost, parameters);
            }
        }
        best.1
    }
}

fn total(bins: &[(f64, f64)]) -> f64 {
    bins.iter().map(|bin| bin.1).sum()
}

/// The sum of squared distances from a point.
fn spread(bins: &[(f64, f64)], point: f64) -> f64 {
    bins.iter()
        .map(|(centre, count)| count * (centre - point) * (centre - point))
        .sum()
}

/// How far the bins, with the clipped counts added at their ends, are from the same bins joined
/// into [`LEVELS`] groups.
fn divergence(below: f64, inside: &[(f64, f64)], above: f64) -> f64 {
    let mut clipped: Vec<f64> = inside.iter().map(|bin| bin.1).collect();
    clipped[0] += below;
    clipped[inside.len() - 1] += above;
    let (kept, all) = (total(inside), total(inside) + below + above);
    let mut sum = 0.0;
    for level in 0..LEVELS {
        let group = level * inside.len() / LEVELS..(level + 1) * inside.len() / LEVELS;
        let occupied = clipped[group.clone()].iter().filter(|&&count| count > 0.0);
        let even =
            (total(&inside[group]) / occupied.clone().count() as f64).max(NEXT_TO_NONE) / kept;
        sum += occupied
            .map(|count| count / all * (count / all / even).ln())
            .sum::<f64>();
    }
    sum
}

/// The width of a tensor's range with 0, if one scale can serve it. It cannot if the samples showed
/// only zeros or nothing, or numbers that are not finite, or a mask's huge numbers beside many that
/// they would round to 0.
pub fn usable_width(statistics: &Statistics) -> Option<f64> {
    let (min, max) = statistics
        .range()
        .filter(|_| statistics.non_finite() == 0)?;
    let width = f64::from(max.max(0.0)) - f64::from(min.min(0.0));
    let count_within = |reach: f64| -> f64 {
        statistics
            .histogram()
            .filter(|bin| bin.0.abs() <= reach)
            .map(|bin| bin.1 as f64)
            .sum()
    };
    let is_masked = max.max(-min) >= LEAST_MASK / 2.0
        && count_within(width / 255.0) > 0.1 * count_within(f64::MAX);
    (width > 0.0 && !is_masked).then_some(width)
}
