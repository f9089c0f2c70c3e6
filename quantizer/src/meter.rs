//! Compares one layer's quantized result with its float one, on the same input.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tindra_ir::Tensor;
use tindra_ir::op::Probe;

use crate::measure::SquaredError;

/// Gathers one layer's error over several runs. Clones share their readings.
#[derive(Clone, Default)]
pub struct LayerErrorMeter(Arc<Mutex<Readings>>);

#[derive(Default)]
struct Readings {
    distance: SquaredError,
    runs: usize,
    /// By channel: its mean difference in each run, summed over the runs.
    sums: Vec<f64>,
    /// The squares of those means, summed over channels and runs.
    squares: f64,
}

impl LayerErrorMeter {
    fn readings(&self) -> MutexGuard<'_, Readings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A probe for the float result.
    pub fn of_reference(&self) -> Probe {
        let meter = self.clone();
        Probe::new(move |exact| {
            let squares: f64 = finite(elements(exact)).map(|x| x * x).sum();
            meter.readings().distance.reference += squares;
        })
    }

    /// A probe for the quantized result less the float one. Its channels are along axis 1 if
    /// `is_channels_first`, and otherwise along the last.
    pub fn of_difference(&self, is_channels_first: bool) -> Probe {
        let meter = self.clone();
        Probe::new(move |difference| {
            let axis = if is_channels_first {
                1
            } else {
                difference.shape().len().saturating_sub(1)
            };
            if let [channels, inner @ ..] = &difference.shape()[axis..]
                && !difference.is_empty()
            {
                let run_length = inner.iter().product();
                meter
                    .readings()
                    .add(elements(difference), *channels, run_length);
            }
        })
    }

    /// The relative L2 error, if the layer ran.
    pub fn error(&self) -> Option<f64> {
        let readings = self.readings();
        (readings.runs > 0).then(|| readings.distance.relative())
    }

    /// By how much each channel is too high on average. Rounded weights do that to an input whose
    /// mean is not 0.
    ///
    /// Few samples give a noisy mean, so it is shrunk towards 0 by the share that the variance
    /// between runs explains, as in the James-Stein estimator. `None` if that explains it all.
    pub fn mean_error(&self) -> Option<Vec<f32>> {
        let readings = self.readings();
        let runs = readings.runs as f64;
        let signal: f64 = readings.sums.iter().map(|sum| (sum / runs).powi(2)).sum();
        let noise = (readings.squares / runs - signal) / (runs - 1.0);
        let shrinkage = 1.0 - noise / signal;
        if readings.runs > 1 && shrinkage > 0.0 {
            let shrunk_mean = |sum: &f64| (shrinkage * sum / runs) as f32;
            Some(readings.sums.iter().map(shrunk_mean).collect())
        } else {
            None
        }
    }
}

impl Readings {
    /// Counts in one run of the layer. The channel changes after every `run_length` differences.
    fn add(&mut self, differences: &[f32], channels: usize, run_length: usize) {
        self.distance.difference += finite(differences).map(|x| x * x).sum::<f64>();
        let mut means = vec![0.0; channels];
        // The weight of one element in its channel's mean.
        let share = channels as f64 / differences.len() as f64;
        for (run, channel) in differences.chunks(run_length).zip((0..channels).cycle()) {
            means[channel] += finite(run).sum::<f64>() * share;
        }
        self.runs += 1;
        self.squares += means.iter().map(|mean| mean * mean).sum::<f64>();
        self.sums.resize(channels, 0.0);
        for (sum, mean) in self.sums.iter_mut().zip(means) {
            *sum += mean;
        }
    }
}

fn elements(tensor: &Tensor) -> &[f32] {
    tensor.as_slice().unwrap_or_default()
}

fn finite(elements: &[f32]) -> impl Iterator<Item = f64> {
    elements.iter().filter(|x| x.is_finite()).map(|&x| x.into())
}
