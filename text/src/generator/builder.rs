//! Loads a [`Generator`].

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tindra::ModelBuilder;
use tindra::ir::Caches;
use tindra::onnx::{ModelFile, ModelLimits};

use super::chat::ChatTemplate;
use super::decoder::Decoder;
use super::schema::Schemas;
use super::settings::Settings;
use super::vocabulary::Vocabulary;
use super::{Generator, Shared, engine};
use crate::{Result, model_file};

/// Settings for loading a [`Generator`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GeneratorBuilder {
    loader: ModelBuilder,
    cache_memory: usize,
    has_f16_cache: bool,
}

impl Default for GeneratorBuilder {
    fn default() -> Self {
        Self {
            loader: ModelBuilder::default(),
            cache_memory: 2 << 30,
            has_f16_cache: false,
        }
    }
}

impl GeneratorBuilder {
    /// How the decoder is compiled, and on which host.
    pub fn loader(self, loader: ModelBuilder) -> Self {
        Self { loader, ..self }
    }

    /// The most bytes that all generations' caches hold together. The default is 2 GiB.
    ///
    /// Beyond it, the least urgent and newest generations wait. A prompt that alone would exceed it
    /// is refused.
    pub fn cache_memory(self, bytes: usize) -> Self {
        Self {
            cache_memory: bytes,
            ..self
        }
    }

    /// Whether attention's keys and values are rounded to `f16`, which halves their memory. The
    /// default is off.
    pub fn f16_cache(self, is_on: bool) -> Self {
        Self {
            has_f16_cache: is_on,
            ..self
        }
    }

    /// Loads a folder's [own model](crate::model_file). Given a `.onnx` file instead, it takes the
    /// tokenizer and the settings from the file's folder, or else from the one above.
    ///
    /// # Errors
    /// If a file is missing or damaged, or the model is [no decoder](crate::Error::Unsuitable) with
    /// inputs for its past.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Generator> {
        let path = path.as_ref();
        let model = if path.is_dir() {
            model_file(path)?
        } else {
            path.to_owned()
        };
        let is_whole = path.join("tokenizer.json").is_file();
        let folder = if is_whole {
            path.to_owned()
        } else {
            folder_of(&model)
        };
        let file = ModelFile::open(model, &ModelLimits::default()).map_err(tindra::Error::from)?;
        self.load_file(&file, folder)
    }

    /// As [`Self::load`], for a model that is open already.
    pub fn load_file(self, file: &ModelFile, folder: impl AsRef<Path>) -> Result<Generator> {
        let folder = folder.as_ref();
        let graph = Decoder::import(file, &self.loader)?;
        let settings = Settings::read(folder)?;
        let compile = || {
            Decoder::compile(
                graph,
                self.loader,
                self.has_f16_cache,
                settings.context_length,
            )
        };
        // A small model compiles in about the time that its tokenizer takes to parse.
        let (decoder, vocabulary) = std::thread::scope(|scope| {
            let parsing = std::thread::Builder::new()
                .spawn_scoped(scope, || Vocabulary::load(folder, &settings))
                .map_err(engine::no_thread)?;
            let decoder = compile();
            let vocabulary = parsing.join();
            let vocabulary = vocabulary.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Result::<_>::Ok((Arc::new(decoder?), Arc::new(vocabulary?)))
        })?;
        Ok(Generator(Arc::new(Shared {
            template: ChatTemplate::load(folder, &settings),
            schemas: Schemas::default(),
            most_cached: most_cached(&decoder.caches, self.cache_memory),
            events: engine::start(decoder.clone(), self.cache_memory)?,
            decoder,
            vocabulary,
            settings,
        })))
    }
}

/// The hub's repositories keep their models in `onnx/`, below the tokenizer.
fn folder_of(model: &Path) -> PathBuf {
    let own = model.parent().unwrap_or(model);
    let above = own.join("..");
    let has_tokenizer = |folder: &Path| folder.join("tokenizer.json").is_file();
    if !has_tokenizer(own) && has_tokenizer(&above) {
        above
    } else {
        own.to_owned()
    }
}

/// The length of the longest stream whose caches fit in a budget.
fn most_cached(caches: &Caches, budget: usize) -> usize {
    let per_token = caches.bytes(2) - caches.bytes(1);
    match budget.checked_sub(caches.bytes(1)) {
        Some(rest) => rest
            .checked_div(per_token)
            .map_or(usize::MAX, |more| more + 1),
        None => 0,
    }
}
