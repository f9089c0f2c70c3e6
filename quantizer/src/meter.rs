//! Compares one layer's quantized result with its float one, on the same input.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tindra_ir::Tensor;
use tindra_ir::op::Probe;

use crate::measure::Distance;

/// Clones share their readings.
#[derive(Clone, Default)]
pub struct Gauge(Arc<Mutex<Readings>>);

#[derive(Default)]
struct Readings {
    distance: Distance,
    runs: usize,
    /// Over the runs, the sum of each channel's mean difference, and of all their squares.
    sums: Vec<f64>,
    squares: f64,
}

impl Gauge {
    fn readings(&self) -> MutexGuard<'_, Readings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A probe for the float result.
    pub fn of_reference(&self) -> Probe {
        let gauge = self.clone();
        Probe::new(move |exact| {
            gauge.readings().distance.reference +=
                finite(elements(exact)).map(|x| x * x).sum::<f64>()
        })
    }

    /// A probe for the quantized result less the float one. Its channels are along axis 1, or else
    /// along the last.
    pub fn of_difference(&self, is_channels_first: bool) -> Probe {
        let gauge = self.clone();
        Probe::new(move |difference| {
            let axis = if is_channels_first {
                1
            } else {
                difference.shape().len().saturating_sub(1)
            };
            if let Some((&channels, inner)) = difference.shape()[axis..]
                .split_first()
                .filter(|_| !difference.is_empty())
            {
                gauge
                    .readings()
                    .add(elements(difference), channels, inner.iter().product());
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
    /// It is shrunk by the share that the scatter between runs explains, as James and Stein's
    /// estimator is.
    pub fn drift(&self) -> Option<Vec<f32>> {
        let readings = self.readings();
        let runs = readings.runs as f64;
        let signal: f64 = readings.sums.iter().map(|sum| (sum / runs).powi(2)).sum();
        let noise = (readings.squares / runs - signal) / (runs - 1.0);
        let trust = 1.0 - noise / signal;
        (readings.runs > 1 && trust > 0.0).then(|| {
            readings
                .sums
                .iter()
                .map(|sum| (trust * sum / runs) as f32)
                .collect()
        })
    }
}

impl Readings {
    fn add(&mut self, differences: &[f32], channels: usize, run: usize) {
        self.distance.difference += finite(differences).map(|x| x * x).sum::<f64>();
        let (mut means, share) = (
            vec![0.0; channels],
            channels as f64 / differences.len() as f64,
        );
        for (run, channel) in differences.chunks(run).zip((0..channels).cycle()) {
            means[channel] += finite(run).sum::<f64>() * share;
        }
        self.runs += 1;
        self.squares += means.iter().map(|mean| mean * mean).sum::<f64>();
        self.sums.resize(channels, 0.0);
        self.sums
            .iter_mut()
            .zip(means)
            .for_each(|(sum, mean)| *sum += mean);
    }
}

fn elements(tensor: &Tensor) -> &[f32] {
    tensor.as_slice().unwrap_or_default()
}

fn finite(elements: &[f32]) -> impl Iterator<Item = f64> {
    elements.iter().filter(|x| x.is_finite()).map(|&x| x.into())
}
