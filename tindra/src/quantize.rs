//! From an ONNX file in float to one in int8.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, iter};

use tindra_ir::{Graph, Value};
use tindra_onnx::{ExportOptions, ImportOptions, ModelFile, ModelLimits};
use tindra_quantizer::{
    self as quantizer, Engine, Failure, Profile, QuantizeOptions, Report, Samples, Session,
};
use tindra_runtime::{Context, Host, LoadOptions, RunOptions};

use crate::source::CompiledNetwork;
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
/// let pixels = [[0.0f32, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0]; 8].concat();
/// let stroke = Tensor::from_vec(&[1, 1, 8, 8], pixels)?;
/// let samples = vec![[("image", stroke.clone())]];
/// let report = tindra::quantize(model, &samples, &QuantizeOptions::new(), &out)?;
/// assert!(report.outputs().all(|(_, error)| error < 0.05));
///
/// let outputs = Model::load(&out)?.run([("image", stroke)])?;
/// assert_eq!(outputs.get("digit")?.as_slice::<i64>()?, [1]);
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
    let profile = quantizer.profile(samples)?;
    let (report, _bytes) = quantizer.quantize(&profile, samples, options, out)?;
    Ok(report)
}

/// A `.onnx` file that is ready to be profiled and quantized, any number of times.
#[derive(Debug)]
pub struct ModelQuantizer {
    quantizer: quantizer::Quantizer,
    file: ModelFile,
    /// The model and its external data.
    sources: Vec<PathBuf>,
    /// The kinds of operator that can be excluded: ONNX's, and any other in the file.
    kinds: HashSet<String>,
    /// The kinds of operator in the imported graph. Import replaces some, such as `Gemm`, by
    /// others.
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
        let engine = HostEngine(host.clone());
        let quantizer = quantizer::Quantizer::from_source(file.reader(), graph, engine)?;
        Ok(Self {
            quantizer,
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
            quantizer: self.quantizer.with_bins(bins),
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
            quantizer: self.quantizer.with_progress(report),
            ..self
        }
    }

    /// The bytes of the model's file and of its external data.
    pub fn bytes(&self) -> u64 {
        // Several paths may lead to one file, which counts once.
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
        Ok(self.quantizer.profile(samples)?)
    }

    /// Fails unless the profile is of this model.
    pub fn check_profile(&self, profile: &Profile) -> Result<()> {
        Ok(self.quantizer.check_profile(profile)?)
    }

    /// Fails if the options do not suit the model, or if `out` is one of the model's own files.
    /// [`Self::quantize`] checks the same, but by then the time for profiling has been spent.
    pub fn check(&self, options: &QuantizeOptions, out: impl AsRef<Path>) -> Result<()> {
        for kind in options.excluded_kinds() {
            if !self.kinds.contains(kind) {
                return Err(settings_error(format!(
                    "cannot exclude {kind:?}: ONNX has no such operator; write it as in \"MatMul\""
                )));
            }
        }
        self.quantizer.check_settings(options)?;
        let out = out.as_ref();
        for source in &self.sources {
            if same_file::is_same_file(source, out).unwrap_or(false) {
                return Err(settings_error(format!(
                    "writing {out:?} would overwrite the input {source:?}; choose another"
                )));
            }
        }
        Ok(())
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
        let options = self.exclude_replaced_kinds(options);
        let (graph, report) = self.quantizer.quantize(profile, samples, &options)?;

        let export_options = ExportOptions::new().with_metadata(self.file.metadata());
        let bytes = tindra_onnx::export(&graph, &export_options)?.save(out)?;
        Ok((report, bytes))
    }

    /// Excluding a kind that import has replaced, such as `Gemm`, would match nothing in the graph.
    /// The replacements keep the labels of the file's nodes, so this excludes them by label.
    fn exclude_replaced_kinds(&self, options: &QuantizeOptions) -> QuantizeOptions {
        let mut extended = options.clone();
        for (label, kind) in self.file.nodes() {
            let is_replaced = !self.graph_kinds.contains(kind);
            let is_excluded = options.excluded_kinds().any(|excluded| excluded == kind);
            if is_replaced && is_excluded && self.quantizer.has_node(label) {
                extended = extended.with_excluded_node(label);
            }
        }
        extended
    }
}

/// Adds the name of every operator in the graph and in its nested graphs.
fn collect_kinds(graph: &Graph, kinds: &mut HashSet<String>) {
    for node in graph.nodes() {
        let op = graph.op(node);
        kinds.insert(op.name().to_owned());
        for body in op.bodies() {
            collect_kinds(body, kinds);
        }
    }
}

fn settings_error(message: String) -> Error {
    quantizer::Error::Settings(message).into()
}

/// Runs each graph as a network of its own, as a [`Model`](crate::Model) would.
struct HostEngine(Host);

impl Engine for HostEngine {
    fn load(&self, graph: Graph) -> Result<Session<'_>, Failure> {
        let options = LoadOptions::new().with_optimize(true);
        let graph = crate::optimize(graph);
        let compiled = CompiledNetwork::add(&self.0, "quantizer", graph, &options)?;
        Ok(Box::new(move |inputs: &[Value]| {
            run_in_order(&compiled, inputs)
        }))
    }

    fn rewrite(&self, graph: Graph) -> Graph {
        crate::optimize(graph)
    }
}

/// Runs a network with its inputs and outputs by position instead of by name.
fn run_in_order(compiled: &CompiledNetwork, inputs: &[Value]) -> Result<Vec<Value>, Failure> {
    let input_names = compiled.signature.inputs().iter().map(|port| port.name());
    let mut context: Context = input_names.zip(inputs.iter().cloned()).collect();
    let options = RunOptions::new().with_wait_for_room(true);
    compiled.network.run(&mut context, &options)?;

    let mut outputs = Vec::new();
    for port in compiled.signature.outputs() {
        outputs.push(context.output(port.name())?.clone());
    }
    Ok(outputs)
}
