use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::io::Read;

use tindra_ir::Graph;

use crate::gauge::Gauge;
use crate::layer::Role;
use crate::lower::Recipe;
use crate::measure::Bench;
use crate::probes::Probes;
use crate::regions::Regions;
use crate::samples::spread;
use crate::scope::Scope;
use crate::search::Search;
use crate::statistics::{ALLOWED_BINS, DEFAULT_BINS};
use crate::{
    Engine, Error, LayerReport, Method, Outcome, Profile, QuantizeOptions, Report, Result, Samples,
    fingerprint,
};

/// A float graph that is ready to be profiled and quantized, any number of times.
pub struct Quantizer {
    engine: Box<dyn Engine>,
    scope: Scope,
    hash: String,
    /// For each name of a node or a value in the graph as it was given, the labels of the nodes
    /// that it may mean.
    labels: HashMap<String, BTreeSet<String>>,
    bins: usize,
    progress: Progress,
}

type Callback = dyn Fn(&str, usize, usize) + Send + Sync;

pub struct Progress(Box<Callback>);

impl Progress {
    /// Starts a stage, and gives what to call after each of its steps.
    pub fn stage(&self, name: &'static str, steps: usize) -> impl FnMut() {
        (self.0)(name, 0, steps);
        let mut done = 0;
        move || {
            done += 1;
            (self.0)(name, done, steps);
        }
    }
}

impl Quantizer {
    /// Has the engine simplify the graph, and folds its batch norms into the layers before them.
    /// Profiles know the graph by a hash of its text form and weights. It fails if those cannot be
    /// read.
    pub fn new(graph: Graph, engine: impl Engine + 'static) -> Result<Self> {
        Self::prepare(fingerprint::of_graph(&graph)?, graph, Box::new(engine))
    }

    /// As [`Self::new`], for a graph that was made from these bytes, such as a model's file.
    /// Profiles know it by their hash, and so outlast changes in how the graph is made.
    pub fn from_source(
        source: impl Read,
        graph: Graph,
        engine: impl Engine + 'static,
    ) -> Result<Self> {
        let hash =
            fingerprint::of_bytes(source).map_err(|error| Error::Source(error.to_string()))?;
        Self::prepare(hash, graph, Box::new(engine))
    }

    fn prepare(hash: String, graph: Graph, engine: Box<dyn Engine>) -> Result<Self> {
        let mut labels = HashMap::new();
        collect_labels(&graph, &mut labels);
        let scope = Scope::new(crate::fold::fold(&engine.rewrite(graph))?)?;
        collect_labels(&scope.graph, &mut labels);
        Ok(Self {
            engine,
            hash,
            scope,
            labels,
            bins: DEFAULT_BINS,
            progress: Progress(Box::new(|_, _, _| {})),
        })
    }

    /// The most bins of each histogram in a profile, from 256 to 65,536. The default is 2,048.
    #[must_use]
    pub fn with_bins(self, bins: usize) -> Self {
        Self { bins, ..self }
    }

    /// Has long work call `report(stage, steps done, steps in all)`.
    #[must_use]
    pub fn with_progress(
        self,
        report: impl Fn(&str, usize, usize) + Send + Sync + 'static,
    ) -> Self {
        Self {
            progress: Progress(Box::new(report)),
            ..self
        }
    }

    /// Runs a copy of the graph, with a probe on each float tensor, on every sample.
    pub fn profile(&self, samples: &dyn Samples) -> Result<Profile> {
        if !ALLOWED_BINS.contains(&self.bins) {
            return Err(Error::Settings(format!(
                "the number of bins must be in {ALLOWED_BINS:?}, not {}",
                self.bins
            )));
        }
        if samples.count() == 0 {
            return Err(Error::Settings(
                "profiling takes at least one sample".into(),
            ));
        }
        let (bench, mut probes) = (self.bench(samples)?, Probes::new(self.bins));
        let all = spread(samples, usize::MAX);
        bench.observe(
            probes.attach(&self.scope)?,
            &all,
            self.progress.stage("Profiling", all.len()),
        )?;
        Ok(Profile {
            graph: self.hash.clone(),
            samples: all.len() as u64,
            bins: self.bins,
            tensors: probes.collect(),
        })
    }

    /// Whether a profile is of this graph.
    pub fn check_profile(&self, profile: &Profile) -> Result<()> {
        profile.expect_graph(&self.hash)
    }

    /// Whether the options suit this graph, which [`Self::quantize`] would tell only after
    /// profiling.
    pub fn check_settings(&self, options: &QuantizeOptions) -> Result<()> {
        if let Some(limit) = options
            .max_error
            .filter(|limit| limit.is_nan() || *limit < 0.0)
        {
            return Err(Error::Settings(format!(
                "the largest error must be 0 or more, not {limit}"
            )));
        }
        match options
            .excluded_nodes
            .iter()
            .find(|name| !self.labels.contains_key(*name))
        {
            Some(name) => Err(Error::Settings(format!(
                "cannot exclude {name:?}: no node or result has that name"
            ))),
            None => Ok(()),
        }
    }

    /// Whether a node or a node's result has this name, so that it can be excluded.
    pub fn has_node(&self, name: &str) -> bool {
        self.labels.contains_key(name)
    }

    /// The graph in int8, with the same inputs and outputs, and a report.
    ///
    /// Ranges come from the profile. The samples serve to choose a method and to measure errors;
    /// there may be none.
    pub fn quantize(
        &self,
        profile: &Profile,
        samples: &dyn Samples,
        options: &QuantizeOptions,
    ) -> Result<(Graph, Report)> {
        self.check_profile(profile)?;
        self.check_settings(options)?;
        if options.max_error.is_some() && samples.count() == 0 {
            return Err(Error::Settings(
                "limiting the error takes samples to measure it on".into(),
            ));
        }
        let excluded_nodes = options
            .excluded_nodes
            .iter()
            .flat_map(|name| self.labels[name].clone())
            .collect();
        let options = &QuantizeOptions {
            excluded_nodes,
            ..options.clone()
        };
        let method = options.method.unwrap_or(Method::MinMax);
        let no_drifts = HashMap::new();
        let drifts;
        let mut recipe = Recipe {
            profile,
            options,
            method,
            chosen: Vec::new(),
            drifts: &no_drifts,
        };
        let mut layers = Vec::new();
        survey(&self.scope, &recipe, false, &mut layers);
        recipe.chosen = layers
            .iter()
            .map(|layer| layer.outcome == Outcome::WeightsOnly)
            .collect();

        let (scope, bench, progress) = (&self.scope, self.bench(samples)?, &self.progress);
        let mut search = Search {
            scope,
            samples,
            bench,
            progress,
            rounded: Default::default(),
        };
        let mut errors = Vec::new();
        if samples.count() > 0 {
            if options.method.is_none() {
                let clipped = [Method::LeastSquares, Method::Kl].map(|method| Recipe {
                    method,
                    ..recipe.clone()
                });
                recipe = search.best("Comparing calibrations", recipe, clipped.into())?;
            }
            let gauges = search.gauges(&recipe)?;
            let own_errors: Vec<_> = gauges.iter().map(Gauge::error).collect();
            if !options.keeps_biases {
                drifts = gauges
                    .iter()
                    .enumerate()
                    .filter_map(|(layer, gauge)| Some((layer, gauge.drift()?)))
                    .collect();
                let corrected = Recipe {
                    drifts: &drifts,
                    ..recipe.clone()
                };
                recipe = search.best("Correcting biases", recipe, vec![corrected])?;
            }
            errors = search.errors(&recipe)?;
            if let Some(limit) = options
                .max_error
                .filter(|&limit| errors.iter().any(|&error| error > limit))
            {
                errors = search.limit_error(&mut recipe, &own_errors, limit)?;
            }
            layers
                .iter_mut()
                .zip(own_errors)
                .for_each(|(layer, error)| layer.error = error);
        }

        settle(scope, &recipe, &mut layers);
        layers.sort_by(|a, b| b.error.unwrap_or(-1.0).total_cmp(&a.error.unwrap_or(-1.0)));
        let outputs = scope
            .graph
            .signature()
            .outputs()
            .iter()
            .map(|port| port.name().to_owned())
            .zip(errors)
            .collect();
        Ok((
            search.graph(&recipe)?,
            Report {
                method: recipe.method,
                outputs,
                layers,
            },
        ))
    }

    fn bench<'a>(&'a self, samples: &'a dyn Samples) -> Result<Bench<'a>> {
        let bench = Bench::new(&*self.engine, samples, &self.scope.graph);
        bench.check_samples()?;
        Ok(bench)
    }
}

fn collect_labels(graph: &Graph, labels: &mut HashMap<String, BTreeSet<String>>) {
    for node in graph.nodes() {
        graph
            .op(node)
            .bodies()
            .into_iter()
            .for_each(|body| collect_labels(body, labels));
        let Some(label) = graph
            .label(node)
            .filter(|_| !graph.operands(node).is_empty())
        else {
            continue;
        };
        for name in graph
            .results(node)
            .iter()
            .filter_map(|&result| graph.value_name(result))
            .chain([label])
        {
            labels
                .entry(name.to_owned())
                .or_default()
                .insert(label.to_owned());
        }
    }
}

/// Lists the layers by their numbers. Those that may be quantized start as
/// [`Outcome::WeightsOnly`].
fn survey(scope: &Scope, recipe: &Recipe<'_>, is_excluded: bool, layers: &mut Vec<LayerReport>) {
    let graph = &scope.graph;
    for node in graph.nodes() {
        let is_excluded = is_excluded || recipe.excludes(graph, node);
        if let Some(site) = scope.layers.get(&node) {
            let outcome = match site.weights {
                _ if is_excluded => Outcome::Excluded,
                Some(_) => Outcome::WeightsOnly,
                None => Outcome::Unsuitable,
            };
            let name = graph
                .label(node)
                .or(scope.key(site.layer.result(graph)))
                .unwrap_or_default()
                .to_owned();
            layers.push(LayerReport {
                name,
                kind: graph.op(node).name().to_owned(),
                outcome,
                error: None,
            });
        }
        scope
            .bodies
            .get(&node)
            .into_iter()
            .flatten()
            .for_each(|body| survey(body, recipe, is_excluded, layers));
    }
}

/// Notes what the final recipe makes of the layers that may be quantized.
fn settle(scope: &Scope, recipe: &Recipe<'_>, layers: &mut [LayerReport]) {
    let regions = Regions::new(scope, recipe);
    for (&node, site) in &scope.layers {
        let outcome = &mut layers[site.number].outcome;
        if *outcome == Outcome::WeightsOnly && !recipe.chosen[site.number] {
            *outcome = Outcome::Harmful;
        } else if *outcome == Outcome::WeightsOnly
            && (site.layer.role == Role::Table
                || regions.read(node, scope.graph.operands(node)[0]).is_some())
        {
            *outcome = Outcome::Int8;
        }
    }
    scope
        .bodies
        .values()
        .flatten()
        .for_each(|body| settle(body, recipe, layers));
}

impl fmt::Debug for Quantizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Quantizer")
            .field("hash", &self.hash)
            .finish_non_exhaustive()
    }
}
