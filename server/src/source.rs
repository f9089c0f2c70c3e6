//! What to serve, and how.

use std::path::PathBuf;

use tindra::Batching;
use tindra_text::Pooling;

/// Where models are found: a `.onnx` file, a Hugging Face folder, a folder of numbered versions
/// with an optional `config.pbtxt`, or a *repository*, which is a folder of any of these.
#[derive(Clone, Debug)]
#[must_use]
pub struct Source {
    pub(crate) path: PathBuf,
    pub(crate) name: Option<String>,
    pub(crate) text_folder: Option<PathBuf>,
}

impl Source {
    /// The model or models at `path`, named after their files and folders.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            name: None,
            text_folder: None,
        }
    }

    /// The name that the model is served under. A repository's models keep their own, and if it
    /// has just one at the start, that answers to this name too.
    pub fn with_name(self, name: &str) -> Self {
        Self {
            name: Some(name.to_owned()),
            ..self
        }
    }

    /// For a `.onnx` file, a Hugging Face folder with its tokenizer and settings. The model then
    /// answers the routes for text too, if it can.
    pub fn with_text_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            text_folder: Some(folder.into()),
            ..self
        }
    }
}

/// How a model is served. What is set here overrides the model's own files.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ModelSettings {
    pub(crate) batching: Option<Batching>,
    pub(crate) pooling: Option<Pooling>,
    pub(crate) priority_level: Option<u32>,
    pub(crate) cache_memory: Option<usize>,
    pub(crate) f16_cache: Option<bool>,
}

impl ModelSettings {
    /// Sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether its requests are joined. By default they are where that is
    /// [proved](Batching::proved) to be safe.
    pub fn with_batching(self, batching: Batching) -> Self {
        Self {
            batching: Some(batching),
            ..self
        }
    }

    /// How it pools its tokens, if it embeds text.
    pub fn with_pooling(self, pooling: Pooling) -> Self {
        Self {
            pooling: Some(pooling),
            ..self
        }
    }

    /// The priority of requests that give none. As on the wire, 1 is the most urgent level, and
    /// higher ones are less so. The default is 2.
    pub fn with_priority_level(self, level: u32) -> Self {
        Self {
            priority_level: Some(level).filter(|&level| level > 0),
            ..self
        }
    }

    /// If it generates text, [the most bytes](tindra_text::GeneratorBuilder::cache_memory) that its
    /// caches hold.
    pub fn with_cache_memory(self, bytes: usize) -> Self {
        Self {
            cache_memory: Some(bytes),
            ..self
        }
    }

    /// If it generates text, whether [its caches are
    /// `f16`](tindra_text::GeneratorBuilder::f16_cache).
    pub fn with_f16_cache(self, is_on: bool) -> Self {
        Self {
            f16_cache: Some(is_on),
            ..self
        }
    }

    /// These settings, and `others` where these say nothing.
    pub(crate) fn or(&self, others: &Self) -> Self {
        Self {
            batching: self.batching.or(others.batching),
            pooling: self.pooling.or(others.pooling),
            priority_level: self.priority_level.or(others.priority_level),
            cache_memory: self.cache_memory.or(others.cache_memory),
            f16_cache: self.f16_cache.or(others.f16_cache),
        }
    }
}
