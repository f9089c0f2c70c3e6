//! One version of a model, loaded.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use tindra::onnx::ModelFile;
use tindra::runtime::Tally;
use tindra::{Batching, Model, ModelBuilder, Tensor};
use tindra_text::{Generator, TextModel};

use super::config::read_small;
use super::interface::Interface;
use super::layout::{VersionFiles, inside};
use crate::ModelSettings;
use crate::failure::Answer;
use crate::oip::datatype;
use crate::proto::warmup::input::Content;
use crate::proto::{ModelConfig, Warmup};
use crate::schedule::{Admission, Admitted, Schedule};
use crate::statistics::Statistics;

const LARGEST_WARMUP_INPUT: usize = 1 << 30;
/// Nothing gets warmer after this many runs.
const MOST_WARMUP_RUNS: u32 = 8;

pub(crate) struct ServedModel {
    pub(crate) name: String,
    pub(crate) version: u64,
    pub(crate) model: Model,
    /// The same model with its tokenizer, if it has one.
    pub(crate) text: Option<TextModel>,
    /// As its file gives it, if it has one.
    pub(crate) config: Option<ModelConfig>,
    pub(crate) interface: Interface,
    admission: Admission,
    /// They outlast a reload.
    pub(crate) statistics: Arc<Statistics>,
}

/// All that it takes to load one version.
pub(super) struct Recipe<'a> {
    pub(super) name: &'a str,
    pub(super) version: u64,
    pub(super) files: &'a VersionFiles,
    pub(super) config: Option<&'a ModelConfig>,
    /// What the configuration's file names are relative to.
    pub(super) config_folder: &'a Path,
    pub(super) settings: &'a ModelSettings,
    pub(super) loader: &'a ModelBuilder,
    pub(super) most_open: usize,
    /// Whether it succeeds a version that reads text, whose clients must not be stranded.
    pub(super) needs_text: bool,
}

/// Why a version did not load.
pub(super) struct LoadFailure {
    pub(super) problem: String,
    /// Whether it may pass while the files stay as they are.
    pub(super) is_transient: bool,
}

impl From<String> for LoadFailure {
    fn from(problem: String) -> Self {
        Self {
            problem,
            is_transient: false,
        }
    }
}

impl From<tindra::Error> for LoadFailure {
    fn from(error: tindra::Error) -> Self {
        let is_transient = match &error {
            tindra::Error::Onnx(error) => matches!(error, tindra::onnx::Error::Read { .. }),
            tindra::Error::Runtime(tindra::runtime::Error::OutOfMemory { .. }) => true,
            tindra::Error::Runtime(error) => error.is_lost_device(),
            _ => false,
        };
        Self {
            problem: error.to_string(),
            is_transient,
        }
    }
}

impl Recipe<'_> {
    pub(super) fn load(
        &self,
        file: ModelFile,
        statistics: Arc<Statistics>,
    ) -> Result<ServedModel, LoadFailure> {
        let config = self.config.cloned().unwrap_or_default();
        let mut batching = Batching::proved();
        if config.max_batch_size > 0 {
            batching = batching.with_max_rows(config.max_batch_size as usize);
        }
        let (model, text) = match self.load_generator(&file)? {
            Some(generator) => (
                generator.model().clone(),
                Some(TextModel::Generator(generator)),
            ),
            None => {
                let loader = self.loader.clone();
                let loader = loader.batching(self.settings.batching.unwrap_or(batching));
                let model = loader.load_file(file)?;
                let text = self.load_text(&model)?;
                (model, text)
            }
        };
        let interface = match text {
            Some(TextModel::Generator(_)) => Interface::default(),
            _ => Interface::new(&model, &config, self.config_folder)?,
        };

        let policies = config.dynamic_batching.clone().unwrap_or_default();
        let served = ServedModel {
            name: self.name.to_owned(),
            version: self.version,
            text,
            config: self.config.cloned(),
            interface,
            admission: Admission::new(self.settings.priority_level, policies, self.most_open),
            statistics,
            model,
        };
        for sample in &config.model_warmup {
            let warmed = served.warm_up(sample, self.config_folder);
            warmed.map_err(|problem| format!("model_warmup {:?}: {problem}", sample.name))?;
        }
        let settings = super::config::settings_without_effect(&config, self.name).join(", ");
        if !settings.is_empty() {
            tracing::warn!(model = self.name, settings, "these settings have no effect");
        }
        Ok(served)
    }

    /// `None` if the model is no decoder, or if a Triton configuration describes its tensors.
    fn load_generator(&self, file: &ModelFile) -> Result<Option<Generator>, LoadFailure> {
        let (Some(folder), None) = (&self.files.text_folder, self.config) else {
            return Ok(None);
        };
        let mut builder = Generator::builder()
            .loader(self.loader.clone())
            .f16_cache(self.settings.f16_cache.unwrap_or(false));
        if let Some(bytes) = self.settings.cache_memory {
            builder = builder.cache_memory(bytes);
        }
        match builder.load_file(file, folder) {
            Ok(generator) => Ok(Some(generator)),
            Err(tindra_text::Error::Unsuitable(_)) => Ok(None),
            Err(tindra_text::Error::Model(error)) => Err(error.into()),
            Err(error) if self.files.is_for_text || self.needs_text => {
                Err(error.to_string().into())
            }
            Err(error) => {
                tracing::warn!(
                    model = self.name,
                    problem = error.to_string(),
                    "it cannot generate"
                );
                Ok(None)
            }
        }
    }

    fn load_text(&self, model: &Model) -> Result<Option<TextModel>, String> {
        let Some(folder) = &self.files.text_folder else {
            if self.needs_text {
                return Err("it has no tokenizer.json, unlike the version being served".to_owned());
            }
            return Ok(None);
        };
        let mut builder = TextModel::builder().model(model.clone());
        if let Some(pooling) = self.settings.pooling {
            builder = builder.pooling(pooling);
        }
        let error = match builder.load(folder) {
            Ok(text) => return Ok(Some(text)),
            Err(error) => error,
        };
        let problem = match error {
            tindra_text::Error::UnknownPooling => {
                format!("{error}; say so with --pooling, such as --pooling mean")
            }
            _ => error.to_string(),
        };
        // A classifier or a decoder is still of use through its tensors.
        let has_other_use = matches!(error, tindra_text::Error::Unsuitable(_));
        if self.needs_text || (self.files.is_for_text && !has_other_use) {
            return Err(problem);
        }
        tracing::warn!(model = self.name, problem, "serving only tensors, not text");
        Ok(None)
    }
}

impl ServedModel {
    pub(crate) fn admit(&self, schedule: Schedule, arrival: Instant) -> Answer<Admitted> {
        let queued = || {
            let statistics = self.model.host().statistics();
            let tally = statistics.networks.get(self.model.network().name());
            tally.map_or(0, Tally::queued)
        };
        self.admission.admit(schedule, arrival, queued)
    }

    /// Whether its host has a device that is not lost.
    pub(crate) fn has_device(&self) -> bool {
        self.model.host().devices().any(|device| !device.is_lost())
    }

    /// Each with what its host has counted of it.
    pub(crate) fn with_tallies(models: Vec<Arc<Self>>) -> Vec<(Arc<Self>, Tally)> {
        // A host copies all its statistics at once, and models nearly always share one.
        let mut tallies = std::collections::BTreeMap::new();
        let with_tally = |served: Arc<Self>| {
            let name = served.model.network().name();
            if !tallies.contains_key(name) {
                tallies = served.model.host().statistics().networks;
            }
            let tally = tallies.remove(name).unwrap_or_default();
            (served, tally)
        };
        models.into_iter().map(with_tally).collect()
    }

    fn warm_up(&self, sample: &Warmup, folder: &Path) -> Result<(), String> {
        let mut inputs = Vec::new();
        for (name, input) in &sample.inputs {
            let dtype = datatype::from_config(input.data_type());
            let dtype = dtype.ok_or_else(|| format!("input {name:?} has no usable data_type"))?;
            let rows = sample.batch_size.max(1) as usize;
            let sizes = input.dims.iter().map(|&dim| usize::try_from(dim).ok());
            let batch = (self.interface.most_rows > 0).then_some(Some(rows));
            let shape: Option<Vec<usize>> = batch.into_iter().chain(sizes).collect();
            let bytes = shape.as_ref().and_then(|shape| dtype.bytes_for(shape));
            let (Some(shape), Some(..=LARGEST_WARMUP_INPUT)) = (shape, bytes) else {
                return Err(format!("input {name:?} has dims {:?}", input.dims));
            };
            let tensor = match &input.content {
                Some(Content::InputDataFile(file)) => {
                    let path = inside(&folder.join("warmup"), "input_data_file", file)?;
                    let row = read_small(&path, (LARGEST_WARMUP_INPUT / rows) as u64)?;
                    let row = row.ok_or_else(|| format!("{path:?} does not exist"))?;
                    Tensor::from_bytes(dtype, &shape, &row.repeat(rows))
                }
                // Random numbers would warm nothing more, and are out of range as token ids.
                _ => Tensor::zeros(dtype, &shape),
            };
            let tensor = tensor.map_err(|error| error.to_string())?;
            let tensor = self.interface.take_input(name, tensor);
            inputs.push((name, tensor.map_err(|failure| failure.message)?));
        }
        for _ in 0..sample.count.clamp(1, MOST_WARMUP_RUNS) {
            self.model
                .run(inputs.clone())
                .map_err(|error| error.to_string())?;
        }
        Ok(())
    }
}
