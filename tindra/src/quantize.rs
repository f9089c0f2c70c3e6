//! From an ONNX file in float to one in int8.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, iter};

use tindra_ir::{Graph, Value};
use tindra_onnx::{ExportOptions, ImportOptions, ModelFile, ModelLimits};
use tindra_quantizer::{
    self as quantizer, Engine, Failure, Profile, QuantizeOptions, Report, Samples, Session,
};
use tindra_runtime::{Context, Host, LoadOptions, RunOptions};

use crate::variants::Compiled;
use crate::{Error, Result};

/// Profiles a `.onnx` file on the samples, and writes it to `out` in int8. [`ModelQuantizer`] has
/// the separate steps.
///
/// ```
/// use tindra::{Model, Tensor, quantizer::QuantizeOptions};
///
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/digits/digits.onnx");
/// # let folder = tempfile::tempdir()?;
/// # let out = folder.path().join("int8.onnx");
/// let stroke = Tensor::from_vec(&[1, 1, 8, 8], [[0.0f32, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0]; 8].concat())?;
/// let samples = vec![[("image", stroke.clone())]];
/// let report = tindra::quantize(model, &samples, &QuantizeOptions::new(), &out)?;
/// assert!(report.outputs().all(|(_, error)| error < 0.05));
/// assert_eq!(Model::load(&out)?.run([("image", stroke)])?.get("digit")?.as_slice::<i64>()?, [1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn quantize(
    model: impl AsRef<Path>,
    samples: &dyn Samples,
    options: &QuantizeOptions,
    out: impl AsRef<Path>,
) -> Result<Report> {
    let quantizer = ModelQuantizer::open(model)?;
    quantizer.check(options, &out)?;
    let (report, _) = quantizer.quantize(&quantizer.profile(samples)?, samples, options, out)?;
    Ok(report)
}

/// A `.onnx` file that is ready to be profiled and quantized, any number of times.
#[derive(Debug)]
pub struct ModelQuantizer {
    graph: quantizer::Quantizer,
    file: ModelFile,
    /// The model and its external data.
    sources: Vec<PathBuf>,
    /// The kinds of operator that can be excluded: ONNX's, and any other in the file.
    kinds: HashSet<String>,
    /// The kinds that the imported graph has under their own names.
    graph_kinds: HashSet<String>,
}

impl ModelQuantizer {
    /// Opens a model, to be run on the process-wide host. It fails as
    /// [`Model::load`](crate::Model::load) does.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_on(&crate::builder::shared_host()?, path)
    }

    /// Opens a model, to be run on this host. Its other networks are not disturbed.
    pub fn open_on(host: &Host, path: impl AsRef<Path>) -> Result<Self> {
        let file = ModelFile::open(&path, &ModelLimits::default())?;
        let graph = file.import(&ImportOptions::new())?;
        let known = tindra_onnx::operators().map(|operator| operator.name());
        let kinds = known
            .chain(file.nodes().map(|(_, kind)| kind))
            .map(str::to_owned)
            .collect();
        let sources = iter::once(path.as_ref().to_owned())
            .chain(file.data_files())
            .collect();
        let mut graph_kinds = HashSet::new();
        collect_kinds(&graph, &mut graph_kinds);
        let graph = quantizer::Quantizer::from_source(file.reader(), graph, Hosted(host.clone()))?;
        Ok(Self {
            graph,
            file,
            sources,
            kinds,
            graph_kinds,
        })
    }

    /// The most bins of each histogram in a profile, from 256 to 65,536. The default is 2,048.
    #[must_use]
    pub fn with_bins(self, bins: usize) -> Self {
        Self {
            graph: self.graph.with_bins(bins),
            ..self
        }
    }

    /// Has long work call `report(stage, steps done, steps in all)`.
    #[must_use]
    pub fn with_progress(
        self,
        report: impl Fn(&str, usize, usize) + Send + Sync + 'static,
    ) -> Self {
        Self {
            graph: self.graph.with_progress(report),
            ..self
        }
    }

    /// The bytes of the model's file and of its external data.
    pub fn bytes(&self) -> u64 {
        let files: HashSet<_> = self
            .sources
            .iter()
            .filter_map(|path| path.canonicalize().ok())
            .collect();
        files
            .iter()
            .filter_map(|path| fs::metadata(path).ok())
            .map(|file| file.len())
            .sum()
    }

    /// Records what each float tensor holds on the samples. It fails without any, and names one
    /// that does not suit.
    pub fn profile(&self, samples: &dyn Samples) -> Result<Profile> {
        Ok(self.graph.profile(samples)?)
    }

    /// Fails unless the profile is of this model.
    pub fn check_profile(&self, profile: &Profile) -> Result<()> {
        Ok(self.graph.check_profile(profile)?)
    }

    /// Whether the options suit the model and `out` spares it, which [`Self::quantize`] would tell
    /// only after profiling.
    pub fn check(&self, options: &QuantizeOptions, out: impl AsRef<Path>) -> Result<()> {
        if let Some(kind) = options
            .excluded_kinds()
            .find(|kind| !self.kinds.contains(*kind))
        {
            return Err(refuse(format!(
                "cannot exclude {kind:?}: ONNX has no such operator; write it as in \"MatMul\""
            )));
        }
        self.graph.check_settings(options)?;
        let out = out.as_ref();
        match self
            .sources
            .iter()
            .find(|source| same_file::is_same_file(source, out).unwrap_or(false))
        {
            Some(source) => Err(refuse(format!(
                "writing {out:?} would overwrite the input {source:?}; choose another"
            ))),
            None => Ok(()),
        }
    }

    /// Writes the model in int8, whole or not at all, and gives the report and the bytes written.
    ///
    /// Ranges come from the profile. The samples serve to choose a method and to measure errors;
    /// there may be none.
    pub fn quantize(
        &self,
        profile: &Profile,
        samples: &dyn Samples,
        options: &QuantizeOptions,
        out: impl AsRef<Path>,
    ) -> Result<(Report, u64)> {
        self.check(options, &out)?;
        // The graph has no Gemm, for one, but its nodes go by the names of those that they came
        // from.
        let is_excluded = |kind: &str| {
            !self.graph_kinds.contains(kind)
                && options.excluded_kinds().any(|excluded| excluded == kind)
        };
        let nodes = self
            .file
            .nodes()
            .filter(|(label, kind)| is_excluded(kind) && self.graph.has_node(label));
        let options = nodes.fold(options.clone(), |options, (label, _)| {
            options.with_excluded_node(label)
        });
        let (graph, report) = self.graph.quantize(profile, samples, &options)?;
        let export = tindra_onnx::export(
            &graph,
            &ExportOptions::new().with_metadata(self.file.metadata()),
        )?;
        Ok((report, export.save(out)?))
    }
}

fn collect_kinds(graph: &Graph, kinds: &mut HashSet<String>) {
    for op in graph.nodes().map(|node| graph.op(node)) {
        kinds.insert(op.name().to_owned());
        op.bodies()
            .into_iter()
            .for_each(|body| collect_kinds(body, kinds));
    }
}

fn refuse(message: String) -> Error {
    quantizer::Error::Settings(message).into()
}

/// Runs each graph as a network of its own, as a [`Model`](crate::Model) would.
struct Hosted(Host);

impl Engine for Hosted {
    fn load(&self, graph: Graph) -> Result<Session<'_>, Failure> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        let name = format!("quantizer#trial{}", LOADED.fetch_add(1, Ordering::Relaxed));
        let (signature, options) = (
            graph.signature().clone(),
            LoadOptions::new().with_optimize(true),
        );
        let compiled = Compiled {
            network: self.0.add(&name, crate::optimize(graph), &options)?,
            signature,
        };
        Ok(Box::new(move |inputs: &[Value]| {
            let Compiled { network, signature } = &compiled;
            let mut context: Context = signature
                .inputs()
                .iter()
                .map(|port| port.name())
                .zip(inputs.to_vec())
                .collect();
            network.run(&mut context, &RunOptions::new().with_wait_for_room(true))?;
            signature
                .outputs()
                .iter()
                .map(|port| Ok(context.output(port.name())?.clone()))
                .collect()
        }))
    }

    fn rewrite(&self, graph: Graph) -> Graph {
        crate::optimize(graph)
    }
}
