//! Tries quantized graphs on the samples, to choose between recipes and to find the layers that
//! stay float.

use tindra_ir::Graph;

use crate::gauge::Gauge;
use crate::lower::{Recipe, lower};
use crate::measure::Bench;
use crate::quantizer::Progress;
use crate::samples::spread;
use crate::scope::Scope;
use crate::weights::Rounded;
use crate::{Error, Result, Samples};

/// How many of the samples serve to compare recipes, and how many to rank layers, which takes many
/// more trials.
const SAMPLES_FOR_CHOICES: usize = 16;
const SAMPLES_FOR_LAYERS: usize = 4;
/// Clipping and correcting must lower the error to this share, since they fit the model more
/// closely to the samples.
const CLEAR_GAIN: f64 = 0.95;
/// So many layers, those with the largest errors of their own, have their harm measured. Each takes
/// a compilation.
const MOST_TRIED_ALONE: usize = 128;

pub struct Search<'a> {
    pub scope: &'a Scope,
    pub samples: &'a dyn Samples,
    pub bench: Bench<'a>,
    pub progress: &'a Progress,
    pub rounded: Rounded,
}

/// One number for all outputs. The cap keeps one whose shape changes from hiding the others.
fn overall(errors: &[f64]) -> f64 {
    errors
        .iter()
        .map(|error| error.min(10.0).powi(2))
        .sum::<f64>()
        .sqrt()
}

impl Search<'_> {
    pub fn graph(&mut self, recipe: &Recipe<'_>) -> Result<Graph> {
        Ok(lower(self.scope, recipe, &mut self.rounded, None)?)
    }

    fn errors_on(
        &mut self,
        recipe: &Recipe<'_>,
        indices: &[usize],
        tick: impl FnMut(),
    ) -> Result<Vec<f64>> {
        let graph = self.graph(recipe)?;
        self.bench.errors(graph, indices, tick)
    }

    /// The error of each output on all the samples.
    pub fn errors(&mut self, recipe: &Recipe<'_>) -> Result<Vec<f64>> {
        let all = spread(self.samples, usize::MAX);
        self.errors_on(
            recipe,
            &all,
            self.progress.stage("Measuring the error", all.len()),
        )
    }

    /// The recipe with the least error. One that comes later must be clearly better.
    pub fn best<'r>(
        &mut self,
        stage: &'static str,
        first: Recipe<'r>,
        others: Vec<Recipe<'r>>,
    ) -> Result<Recipe<'r>> {
        let indices = spread(self.samples, SAMPLES_FOR_CHOICES);
        let mut tick = self
            .progress
            .stage(stage, (1 + others.len()) * indices.len());
        let mut best = (
            overall(&self.errors_on(&first, &indices, &mut tick)?),
            first,
        );
        for recipe in others {
            let error = overall(&self.errors_on(&recipe, &indices, &mut tick)?);
            if error < CLEAR_GAIN * best.0 {
                best = (error, recipe);
            }
        }
        Ok(best.1)
    }

    /// Each layer's own result, measured if it is chosen and the samples reach it.
    pub fn gauges(&mut self, recipe: &Recipe<'_>) -> Result<Vec<Gauge>> {
        let gauges: Vec<Gauge> = recipe.chosen.iter().map(|_| Gauge::default()).collect();
        let graph = lower(self.scope, recipe, &mut self.rounded, Some(&gauges))?;
        let indices = spread(self.samples, SAMPLES_FOR_CHOICES);
        self.bench.observe(
            graph,
            &indices,
            self.progress.stage("Measuring the layers", indices.len()),
        )?;
        Ok(gauges)
    }

    /// The chosen layers, by how much each alone changes the outputs, the worst first.
    fn by_harm(&mut self, recipe: &Recipe<'_>, own_errors: &[Option<f64>]) -> Result<Vec<usize>> {
        let mut layers: Vec<usize> = (0..recipe.chosen.len())
            .filter(|&layer| recipe.chosen[layer])
            .collect();
        layers.sort_by(|&a, &b| {
            own_errors[b]
                .unwrap_or(0.0)
                .total_cmp(&own_errors[a].unwrap_or(0.0))
        });
        let (tried, indices) = (
            layers.len().min(MOST_TRIED_ALONE),
            spread(self.samples, SAMPLES_FOR_LAYERS),
        );
        let mut tick = self
            .progress
            .stage("Ranking the layers", tried * indices.len());
        let mut harms = vec![0.0; recipe.chosen.len()];
        for &layer in &layers[..tried] {
            let chosen = (0..harms.len()).map(|other| other == layer).collect();
            harms[layer] = overall(&self.errors_on(
                &Recipe {
                    chosen,
                    ..recipe.clone()
                },
                &indices,
                &mut tick,
            )?);
        }
        layers.sort_by(|&a, &b| harms[b].total_cmp(&harms[a]));
        Ok(layers)
    }

    /// Takes the most harmful layers out of a recipe that exceeds the limit, and gives the errors
    /// that remain.
    ///
    /// The error need not fall with every layer, but bisection only ever settles on a number that
    /// it has seen pass.
    pub fn limit_error(
        &mut self,
        recipe: &mut Recipe<'_>,
        own_errors: &[Option<f64>],
        limit: f64,
    ) -> Result<Vec<f64>> {
        let layers = self.by_harm(recipe, own_errors)?;
        let (mut too_few, mut too_many, mut passed) = (0, layers.len() + 1, None);
        while too_few + 1 < too_many {
            // Usually few layers are to blame, and trials with few floats are the quick ones.
            let count = ((too_few + too_many) / 2).min(2 * too_few + 1);
            let mut trial = recipe.clone();
            layers[..count]
                .iter()
                .for_each(|&layer| trial.chosen[layer] = false);
            let errors = self.errors(&trial)?;
            match errors.iter().all(|&error| error <= limit) {
                true => (too_many, passed) = (count, Some((trial.chosen, errors))),
                false => too_few = count,
            }
        }
        let unreachable = format!(
            "the error exceeds {limit} even with every layer in float; is the model random?"
        );
        let (chosen, errors) = passed.ok_or(Error::Settings(unreachable))?;
        recipe.chosen = chosen;
        Ok(errors)
    }
}
