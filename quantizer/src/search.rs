//! Tries quantized graphs on the samples, to choose between configs and to find the layers that
//! stay float.

use std::collections::HashMap;
use std::rc::Rc;

use tindra_ir::Graph;

use crate::lower::{QuantConfig, lower};
use crate::measure::Evaluator;
use crate::meter::LayerErrorMeter;
use crate::quantizer::Progress;
use crate::samples::spread;
use crate::scope::GraphScope;
use crate::weights::WeightCache;
use crate::{Error, LayerReport, Method, Result, Samples};

/// How many of the samples serve to compare configs, and how many to rank layers, which takes many
/// more trials.
const SAMPLES_FOR_CHOICES: usize = 16;
const SAMPLES_FOR_LAYERS: usize = 4;
/// Clipping and correcting must lower the error to this share, since they fit the model more
/// closely to the samples.
const CLEAR_GAIN: f64 = 0.95;
/// A layer's *harm* is the error of the outputs when it alone is quantized. Measuring that takes a
/// compilation, so it is done only for this many layers: those whose own results lose most.
const MOST_TRIED_ALONE: usize = 128;

pub struct ConfigSearch<'a> {
    pub scope: &'a GraphScope,
    pub samples: &'a dyn Samples,
    pub evaluator: Evaluator<'a>,
    pub progress: &'a Progress,
    pub rounded: WeightCache,
}

/// What one method achieves.
struct Calibration<'r> {
    config: QuantConfig<'r>,
    error: f64,
    /// The error before the biases are corrected.
    plain_error: f64,
    layer_errors: Vec<Option<f64>>,
}

/// The position of the best calibration.
///
/// Corrected biases are fitted to the samples that judge them, so the errors before that come
/// first. Those after it overrule them only where they clearly disagree.
fn choose(calibrations: &[Calibration<'_>]) -> usize {
    let mut best = 0;
    for (position, other) in calibrations.iter().enumerate() {
        if other.plain_error < CLEAR_GAIN * calibrations[best].plain_error {
            best = position;
        }
    }
    for (position, other) in calibrations.iter().enumerate() {
        if other.error < CLEAR_GAIN * calibrations[best].error {
            best = position;
        }
    }
    best
}

/// One number for all outputs. The cap keeps one whose shape changes from hiding the others.
fn overall(errors: &[f64]) -> f64 {
    errors
        .iter()
        .map(|error| error.min(10.0).powi(2))
        .sum::<f64>()
        .sqrt()
}

/// Cancels each layer's mean error through its bias.
fn with_corrected_biases<'r>(
    config: QuantConfig<'r>,
    meters: &[LayerErrorMeter],
) -> QuantConfig<'r> {
    let mut mean_errors = HashMap::new();
    for (layer, meter) in meters.iter().enumerate() {
        if let Some(mean_error) = meter.mean_error() {
            mean_errors.insert(layer, mean_error);
        }
    }
    QuantConfig {
        mean_errors: Rc::new(mean_errors),
        ..config
    }
}

impl ConfigSearch<'_> {
    /// Improves `config` on the samples, and notes each layer's own error in `layers`. Returns the
    /// best config, with the error of each output.
    pub fn tune<'r>(
        &mut self,
        config: QuantConfig<'r>,
        layers: &mut [LayerReport],
    ) -> Result<(QuantConfig<'r>, Vec<f64>)> {
        let options = config.options;
        let mut calibrations = vec![self.calibrate(config.clone())?];
        if options.method.is_none() {
            for method in [Method::LeastSquares, Method::Kl] {
                calibrations.push(self.calibrate(QuantConfig {
                    method,
                    ..config.clone()
                })?);
            }
        }
        let best = calibrations.swap_remove(choose(&calibrations));
        let mut config = best.config;
        let own_errors = best.layer_errors;
        for (layer, &error) in layers.iter_mut().zip(&own_errors) {
            layer.error = error;
        }

        // Keep layers in float until the error is within the limit.
        let mut errors = self.errors(&config)?;
        if let Some(limit) = options.max_error
            && errors.iter().any(|&error| error > limit)
        {
            errors = self.limit_error(&mut config, &own_errors, limit)?;
        }
        Ok((config, errors))
    }

    /// The quantized graph that `config` describes.
    pub fn graph(&mut self, config: &QuantConfig<'_>) -> Result<Graph> {
        Ok(lower(self.scope, config, &mut self.rounded, None)?)
    }

    fn errors_on(
        &mut self,
        config: &QuantConfig<'_>,
        indices: &[usize],
        tick: impl FnMut(),
    ) -> Result<Vec<f64>> {
        let graph = self.graph(config)?;
        self.evaluator.errors(graph, indices, tick)
    }

    /// The error of each output on all the samples.
    fn errors(&mut self, config: &QuantConfig<'_>) -> Result<Vec<f64>> {
        let all = spread(self.samples, usize::MAX);
        let tick = self.progress.stage("Measuring the error", all.len());
        self.errors_on(config, &all, tick)
    }

    /// Measures one method, and corrects its biases if that is allowed and clearly helps.
    fn calibrate<'r>(&mut self, plain: QuantConfig<'r>) -> Result<Calibration<'r>> {
        let meters = self.meters(&plain)?;
        let plain_error = self.trial("Trying a calibration", &plain)?;
        let mut calibration = Calibration {
            config: plain.clone(),
            error: plain_error,
            plain_error,
            layer_errors: meters.iter().map(LayerErrorMeter::error).collect(),
        };
        if !plain.options.keeps_biases {
            let corrected = with_corrected_biases(plain, &meters);
            let error = self.trial("Correcting biases", &corrected)?;
            if error < CLEAR_GAIN * plain_error {
                calibration.config = corrected;
                calibration.error = error;
            }
        }
        Ok(calibration)
    }

    /// The overall error on the samples that serve to compare configs.
    fn trial(&mut self, stage: &'static str, config: &QuantConfig<'_>) -> Result<f64> {
        let indices = spread(self.samples, SAMPLES_FOR_CHOICES);
        let tick = self.progress.stage(stage, indices.len());
        Ok(overall(&self.errors_on(config, &indices, tick)?))
    }

    /// Each layer's own result, measured if it is chosen and the samples reach it.
    fn meters(&mut self, config: &QuantConfig<'_>) -> Result<Vec<LayerErrorMeter>> {
        let meters: Vec<LayerErrorMeter> = config
            .chosen
            .iter()
            .map(|_| LayerErrorMeter::default())
            .collect();
        let graph = lower(self.scope, config, &mut self.rounded, Some(&meters))?;
        let indices = spread(self.samples, SAMPLES_FOR_CHOICES);
        let tick = self.progress.stage("Measuring the layers", indices.len());
        self.evaluator.observe(graph, &indices, tick)?;
        Ok(meters)
    }

    /// The chosen layers, by how much each alone changes the outputs, the worst first.
    fn by_harm(
        &mut self,
        config: &QuantConfig<'_>,
        own_errors: &[Option<f64>],
    ) -> Result<Vec<usize>> {
        let mut layers: Vec<usize> = (0..config.chosen.len())
            .filter(|&layer| config.chosen[layer])
            .collect();
        let own_error = |layer: usize| own_errors[layer].unwrap_or(0.0);
        layers.sort_by(|&a, &b| own_error(b).total_cmp(&own_error(a)));

        let tried = layers.len().min(MOST_TRIED_ALONE);
        let indices = spread(self.samples, SAMPLES_FOR_LAYERS);
        let mut tick = self
            .progress
            .stage("Ranking the layers", tried * indices.len());
        let mut harms = vec![0.0; config.chosen.len()];
        for &layer in &layers[..tried] {
            let chosen = (0..harms.len()).map(|other| other == layer).collect();
            let alone = QuantConfig {
                chosen,
                ..config.clone()
            };
            harms[layer] = overall(&self.errors_on(&alone, &indices, &mut tick)?);
        }
        // The sort is stable, so those that were not tried stay in the order of their own errors.
        layers.sort_by(|&a, &b| harms[b].total_cmp(&harms[a]));
        Ok(layers)
    }

    /// Takes the most harmful layers out of a config that exceeds the limit, and gives the errors
    /// that remain.
    ///
    /// The error need not fall with every layer, but bisection only ever settles on a number that
    /// it has seen pass.
    fn limit_error(
        &mut self,
        config: &mut QuantConfig<'_>,
        own_errors: &[Option<f64>],
        limit: f64,
    ) -> Result<Vec<f64>> {
        let layers = self.by_harm(config, own_errors)?;
        // Bisect for how many of the worst layers must stay float.
        let mut too_few = 0;
        let mut enough = layers.len() + 1;
        let mut passed = None;
        while too_few + 1 < enough {
            // Usually few layers are to blame, and trials with few floats are the quick ones.
            let count = ((too_few + enough) / 2).min(2 * too_few + 1);
            let mut trial = config.clone();
            for &layer in &layers[..count] {
                trial.chosen[layer] = false;
            }
            let errors = self.errors(&trial)?;
            if errors.iter().all(|&error| error <= limit) {
                enough = count;
                passed = Some((trial.chosen, errors));
            } else {
                too_few = count;
            }
        }
        let Some((chosen, errors)) = passed else {
            return Err(Error::Settings(format!(
                "the error exceeds {limit} even with every layer in float; is the model random?"
            )));
        };
        config.chosen = chosen;
        Ok(errors)
    }
}
