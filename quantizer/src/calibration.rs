//! Chooses the range that a tensor's integers cover. Clipping a few outliers leaves finer steps for
//! all the rest.

use std::fmt;

use crate::{Parameters, Scheme, Statistics};

/// The magnitudes at which clipping is tried, spread evenly up to the greatest.
const THRESHOLDS: usize = 128;
/// The share of a tensor's numbers, zeros apart, that may be clipped.
const MOST_CLIPPED: f64 = 0.01;
/// The steps between the least and the greatest 8-bit integer.
const LEVELS: usize = 255;
/// Stands for a count of 0 under a logarithm.
const NEXT_TO_NONE: f64 = 1e-3;
/// An attention mask adds numbers of at least this magnitude, which ordinary values do not reach.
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
        let bins: Vec<Bin> = statistics
            .histogram()
            .map(|(centre, count)| Bin {
                centre,
                count: count as f64,
            })
            .collect();

        // Clip ever more, and keep the cheapest mapping.
        let mut best = within(greatest);
        let mut least_cost = f64::INFINITY;
        for step in (1..=THRESHOLDS).rev() {
            let parameters = within(greatest * (step as f32 / THRESHOLDS as f32));

            // Split the bins into those that are rounded and those that are clipped.
            let half_step = f64::from(parameters.scale()) / 2.0;
            let low = f64::from(parameters.dequantize(i8::MIN));
            let high = f64::from(parameters.dequantize(i8::MAX));
            let start = bins.partition_point(|bin| bin.centre < low - half_step);
            let end = bins.partition_point(|bin| bin.centre <= high + half_step);
            let below = &bins[..start];
            let inside = &bins[start..end];
            let above = &bins[end..];
            if inside.is_empty() || total(below) + total(above) > MOST_CLIPPED * total(&bins) {
                break;
            }

            let cost = if self == Self::Kl {
                divergence(total(below), inside, total(above))
            } else {
                // An error that is uniform within ±h has a mean square of h * h / 3.
                let rounding = total(inside) * half_step * half_step / 3.0;
                rounding + squared_distance(below, low) + squared_distance(above, high)
            };
            if cost < least_cost {
                least_cost = cost;
                best = parameters;
            }
        }
        best
    }
}

struct Bin {
    centre: f64,
    count: f64,
}

fn total(bins: &[Bin]) -> f64 {
    bins.iter().map(|bin| bin.count).sum()
}

/// The sum of squared distances from a point.
fn squared_distance(bins: &[Bin], point: f64) -> f64 {
    bins.iter()
        .map(|bin| bin.count * (bin.centre - point) * (bin.centre - point))
        .sum()
}

/// The Kullback-Leibler divergence of P from Q. P is the bins `inside`, with the clipped counts
/// `below` and `above` added at their ends. Q is those bins as quantizing sees them: joined into
/// [`LEVELS`] groups, with each group's count spread evenly over its occupied bins.
fn divergence(below: f64, inside: &[Bin], above: f64) -> f64 {
    let mut clipped: Vec<f64> = inside.iter().map(|bin| bin.count).collect();
    clipped[0] += below;
    clipped[inside.len() - 1] += above;
    let kept = total(inside);
    let all = kept + below + above;
    let mut sum = 0.0;
    for level in 0..LEVELS {
        let group = level * inside.len() / LEVELS..(level + 1) * inside.len() / LEVELS;
        let occupied = clipped[group.clone()].iter().filter(|&&count| count > 0.0);
        let mean_count = total(&inside[group]) / occupied.clone().count() as f64;
        let q = mean_count.max(NEXT_TO_NONE) / kept;
        let terms = occupied.map(|count| {
            let p = count / all;
            p * (p / q).ln()
        });
        sum += terms.sum::<f64>();
    }
    sum
}

/// The width of a tensor's range, widened to include 0, if one scale can serve the tensor. None can
/// if the samples showed:
///
/// - nothing, or only zeros;
/// - numbers that are not finite;
/// - a mask's huge numbers, beside many that such a scale would round to 0.
pub fn usable_width(statistics: &Statistics) -> Option<f64> {
    let (min, max) = statistics.range()?;
    if statistics.non_finite() > 0 {
        return None;
    }
    let width = f64::from(max.max(0.0)) - f64::from(min.min(0.0));
    let count_within = |magnitude: f64| -> f64 {
        statistics
            .histogram()
            .filter(|(centre, _)| centre.abs() <= magnitude)
            .map(|(_, count)| count as f64)
            .sum()
    };
    let has_huge_numbers = max.max(-min) >= LEAST_MASK / 2.0;
    let step = width / LEVELS as f64;
    let is_masked = has_huge_numbers && count_within(step) > 0.1 * count_within(f64::MAX);
    (width > 0.0 && !is_masked).then_some(width)
}
