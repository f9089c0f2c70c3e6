//! The public steps: prepare a graph, profile it, and quantize it.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::io::Read;
use std::rc::Rc;

use tindra_ir::Graph;

use crate::layer::LayerRole;
use crate::lower::QuantConfig;
use crate::measure::Evaluator;
use crate::probes::Probes;
use crate::regions::Regions;
use crate::samples::spread;
use crate::scope::GraphScope;
use crate::search::ConfigSearch;
use crate::statistics::{ALLOWED_BINS, DEFAULT_BINS};
use crate::{
    Engine, Error, LayerReport, Method, Outcome, Profile, QuantizeOptions, Report, Result, Samples,
    fingerprint,
};

/// A float graph that is ready to be profiled and quantized, any number of times.
pub struct Quantizer {
    engine: Box<dyn Engine>,
    scope: GraphScope,
    /// What a profile knows the graph by.
    hash: String,
    /// For each name of a node or a value in the graph as it was given, the labels of the nodes
    /// that it may mean.
    labels: HashMap<String, BTreeSet<String>>,
    bins: usize,
    progress: Progress,
}

type Callback = dyn Fn(&str, usize, usize) + Send + Sync;

/// The caller's callback for long work.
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
        let hash = fingerprint::of_graph(&graph)?;
        Self::prepare(hash, graph, Box::new(engine))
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
        // Rewriting adds and drops names, and a user may exclude a node by one from before or
        // after.
        let mut labels = HashMap::new();
        collect_labels(&graph, &mut labels);
        let folded = crate::fold::fold(&engine.rewrite(graph))?;
        let scope = GraphScope::new(folded)?;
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
        let evaluator = self.evaluator(samples)?;
        let mut probes = Probes::new(self.bins);
        let probed = probes.attach(&self.scope)?;
        let all = spread(samples, usize::MAX);
        let tick = self.progress.stage("Profiling", all.len());
        evaluator.observe(probed, &all, tick)?;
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
        if let Some(limit) = options.max_error
            && (limit.is_nan() || limit < 0.0)
        {
            return Err(Error::Settings(format!(
                "the largest error must be 0 or more, not {limit}"
            )));
        }
        for name in &options.excluded_nodes {
            if !self.has_node(name) {
                return Err(Error::Settings(format!(
                    "cannot exclude {name:?}: no node or result has that name"
                )));
            }
        }
        Ok(())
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
        let options = &self.with_labels(options);

        // Start with every layer that can be quantized.
        let mut config = QuantConfig {
            profile,
            options,
            method: options.method.unwrap_or(Method::MinMax),
            chosen: Vec::new(),
            mean_errors: Rc::default(),
        };
        let mut layers = Vec::new();
        list_layers(&self.scope, &config, false, &mut layers);
        config.chosen = layers
            .iter()
            .map(|layer| layer.outcome == Outcome::WeightsOnly)
            .collect();

        // Improve on that by trials, if there are samples.
        let mut search = ConfigSearch {
            scope: &self.scope,
            samples,
            evaluator: self.evaluator(samples)?,
            progress: &self.progress,
            rounded: Default::default(),
        };
        let mut errors = Vec::new();
        if samples.count() > 0 {
            (config, errors) = search.tune(config, &mut layers)?;
        }

        // Report the layers that lose most first, and those that were not measured last.
        record_outcomes(&self.scope, &config, &mut layers);
        let loss = |layer: &LayerReport| layer.error.unwrap_or(-1.0);
        layers.sort_by(|a, b| loss(b).total_cmp(&loss(a)));
        let ports = self.scope.graph.signature().outputs();
        let names = ports.iter().map(|port| port.name().to_owned());
        let report = Report {
            method: config.method,
            outputs: names.zip(errors).collect(),
            layers,
        };
        Ok((search.graph(&config)?, report))
    }

    /// `options`, with each excluded name replaced by the labels of the nodes that it may mean.
    fn with_labels(&self, options: &QuantizeOptions) -> QuantizeOptions {
        let names = options.excluded_nodes.iter();
        QuantizeOptions {
            excluded_nodes: names.flat_map(|name| self.labels[name].clone()).collect(),
            ..options.clone()
        }
    }

    /// Fails if a sample does not suit the graph.
    fn evaluator<'a>(&'a self, samples: &'a dyn Samples) -> Result<Evaluator<'a>> {
        let evaluator = Evaluator::new(&*self.engine, samples, &self.scope.graph);
        evaluator.check_samples()?;
        Ok(evaluator)
    }
}

/// Notes each node's label under that label, and under the name of each of its results.
fn collect_labels(graph: &Graph, labels: &mut HashMap<String, BTreeSet<String>>) {
    for node in graph.nodes() {
        for body in graph.op(node).bodies() {
            collect_labels(body, labels);
        }
        // A node without operands, such as a constant, cannot be excluded.
        if graph.operands(node).is_empty() {
            continue;
        }
        let Some(label) = graph.label(node) else {
            continue;
        };
        let results = graph.results(node).iter();
        let result_names = results.filter_map(|&result| graph.value_name(result));
        for name in result_names.chain([label]) {
            labels
                .entry(name.to_owned())
                .or_default()
                .insert(label.to_owned());
        }
    }
}

/// Lists the layers by their numbers. Those that may be quantized start as
/// [`Outcome::WeightsOnly`].
fn list_layers(
    scope: &GraphScope,
    config: &QuantConfig<'_>,
    is_excluded: bool,
    layers: &mut Vec<LayerReport>,
) {
    let graph = &scope.graph;
    for node in graph.nodes() {
        let is_excluded = is_excluded || config.excludes(graph, node);
        if let Some(entry) = scope.layers.get(&node) {
            let outcome = match entry.weights {
                _ if is_excluded => Outcome::Excluded,
                Some(_) => Outcome::WeightsOnly,
                None => Outcome::Unsuitable,
            };
            let result_key = scope.key(entry.layer.result(graph));
            let name = graph
                .label(node)
                .or(result_key)
                .unwrap_or_default()
                .to_owned();
            layers.push(LayerReport {
                name,
                kind: graph.op(node).name().to_owned(),
                outcome,
                error: None,
            });
        }
        for body in scope.bodies.get(&node).into_iter().flatten() {
            list_layers(body, config, is_excluded, layers);
        }
    }
}

/// Notes what the final config makes of the layers that may be quantized.
fn record_outcomes(scope: &GraphScope, config: &QuantConfig<'_>, layers: &mut [LayerReport]) {
    let regions = Regions::new(scope, config);
    for (&node, entry) in &scope.layers {
        let outcome = &mut layers[entry.number].outcome;
        if *outcome != Outcome::WeightsOnly {
            continue;
        }
        let input = scope.graph.operands(node)[0];
        if !config.chosen[entry.number] {
            *outcome = Outcome::Harmful;
        } else if entry.layer.role == LayerRole::Table || regions.read(node, input).is_some() {
            *outcome = Outcome::Int8;
        }
    }
    for body in scope.bodies.values().flatten() {
        record_outcomes(body, config, layers);
    }
}

impl fmt::Debug for Quantizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Quantizer")
            .field("hash", &self.hash)
            .finish_non_exhaustive()
    }
}
