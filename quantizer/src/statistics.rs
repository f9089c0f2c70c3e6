//! What has been seen of one tensor.
//!
//! The histogram's bins have a width that is a power of two, and an edge at 0. When the range
//! grows, whole bins join, so nothing is smeared: the result is the same in whatever order and in
//! however many parts the numbers came.

use serde::{Deserialize, Serialize};

pub const DEFAULT_BINS: usize = 2048;
pub const ALLOWED_BINS: std::ops::RangeInclusive<usize> = 256..=65536;

/// The range and the histogram of a tensor's elements, over any number of runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Statistics {
    most_bins: usize,
    seen: Seen,
}

/// The part of [`Statistics`] that is saved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seen {
    range: Option<(f32, f32)>,
    zeros: u64,
    non_finite: u64,
    /// Zeros are not in it.
    histogram: Vec<u64>,
}

/// Where a histogram's bins lie. Element `i` counts the numbers `x` with
/// `floor(x / width) == first + i`.
#[derive(Clone, Copy)]
struct Binning {
    width: f64,
    first: i64,
    length: usize,
}

impl Binning {
    /// The narrowest bins of which at most `most_bins` cover a range and 0.
    fn covering((min, max): (f32, f32), most_bins: usize) -> Self {
        let min = f64::from(min.min(0.0));
        let max = f64::from(max.max(0.0));
        // Start too narrow and double, so that the result does not depend on how `log2` rounds.
        let too_narrow = ((max - min) / most_bins as f64).log2().max(-150.0) as i32 - 2;
        let mut width = 2f64.powi(too_narrow);
        loop {
            let first = floor(min / width);
            let last = floor(max / width);
            if last - first < most_bins as i64 {
                return Self {
                    width,
                    first,
                    length: (last - first + 1) as usize,
                };
            }
            width *= 2.0;
        }
    }

    fn centre(&self, index: usize) -> f64 {
        ((self.first + index as i64) as f64 + 0.5) * self.width
    }
}

/// `f64::floor` is a call on processors without SSE 4.1.
#[inline(always)]
fn floor(x: f64) -> i64 {
    let truncated = x as i64;
    truncated - i64::from((truncated as f64) > x)
}

impl Default for Statistics {
    fn default() -> Self {
        Self::with_bins(DEFAULT_BINS)
    }
}

impl Statistics {
    pub(crate) fn with_bins(most_bins: usize) -> Self {
        Self {
            most_bins,
            seen: Seen::default(),
        }
    }

    /// What was saved, if it is consistent.
    pub(crate) fn restore(seen: Seen, most_bins: usize) -> Option<Self> {
        let length = match seen.range {
            Some((min, max)) if min.is_finite() && max.is_finite() && min <= max => {
                Binning::covering((min, max), most_bins).length
            }
            Some(_) => return None,
            None => 0,
        };
        (seen.histogram.len() == length).then_some(Self { most_bins, seen })
    }

    pub(crate) fn seen(&self) -> &Seen {
        &self.seen
    }

    /// Counts these numbers in.
    pub fn observe(&mut self, elements: &[f32]) {
        // The first pass finds the range, which decides the bins.
        let mut min = f32::INFINITY;
        let mut max = f32::NEG_INFINITY;
        let mut non_finite = 0;
        let mut zeros = 0;
        for &x in elements {
            if x.is_finite() {
                min = if x < min { x } else { min };
                max = if x > max { x } else { max };
                zeros += u64::from(x == 0.0);
            } else {
                non_finite += 1;
            }
        }
        self.seen.non_finite = self.seen.non_finite.saturating_add(non_finite);
        self.seen.zeros = self.seen.zeros.saturating_add(zeros);
        if min > max {
            // No number was finite.
            return;
        }

        // The second pass fills the bins. A zero adds nothing, which needs no branch.
        let binning = self.widen((min, max));
        let histogram = &mut self.seen.histogram[..];
        let bins_per_unit = 1.0 / binning.width;
        for &x in elements {
            if x.is_finite() {
                let bin = floor(f64::from(x) * bins_per_unit) - binning.first;
                let count = &mut histogram[bin as usize];
                *count = count.saturating_add(u64::from(x != 0.0));
            }
        }
    }

    /// Counts in what other statistics, with as many bins, have seen.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.seen.non_finite = self.seen.non_finite.saturating_add(other.seen.non_finite);
        self.seen.zeros = self.seen.zeros.saturating_add(other.seen.zeros);
        if let Some(range) = other.seen.range {
            let binning = self.widen(range);
            other.add_counts_to(binning, &mut self.seen.histogram);
        }
    }

    /// Makes the histogram cover this range too, and returns its bins.
    fn widen(&mut self, (min, max): (f32, f32)) -> Binning {
        let range = match self.seen.range {
            Some((least, most)) => (least.min(min), most.max(max)),
            None => (min, max),
        };
        let binning = Binning::covering(range, self.most_bins);
        if self.seen.range != Some(range) {
            let mut histogram = vec![0; binning.length];
            self.add_counts_to(binning, &mut histogram);
            self.seen.range = Some(range);
            self.seen.histogram = histogram;
        }
        binning
    }

    /// Adds the counts to a histogram whose range includes this one's.
    fn add_counts_to(&self, binning: Binning, histogram: &mut [u64]) {
        for (centre, count) in self.histogram() {
            let sum = &mut histogram[(floor(centre / binning.width) - binning.first) as usize];
            *sum = sum.saturating_add(count);
        }
    }

    /// The least and the greatest finite number, if there was one.
    pub fn range(&self) -> Option<(f32, f32)> {
        self.seen.range
    }

    /// How many finite numbers there were.
    pub fn count(&self) -> u64 {
        self.seen
            .histogram
            .iter()
            .fold(self.seen.zeros, |sum, &count| sum.saturating_add(count))
    }

    /// How many numbers were infinite or NaN. They count nowhere else.
    pub fn non_finite(&self) -> u64 {
        self.seen.non_finite
    }

    /// The centre and the count of each bin, ascending. Zeros, which every scheme represents
    /// exactly, are left out.
    pub fn histogram(&self) -> impl Iterator<Item = (f64, u64)> + '_ {
        let binning = Binning::covering(self.seen.range.unwrap_or_default(), self.most_bins);
        self.seen
            .histogram
            .iter()
            .enumerate()
            .map(move |(index, &count)| (binning.centre(index), count))
    }
}
