//! Settings for one call.

/// What becomes of a text that has more tokens than the model takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Truncation {
    /// Its end is cut off.
    Right,
    /// Its start is cut off.
    Left,
    /// It is an error.
    Refuse,
}

/// How texts are prepared, and what is made of their embeddings. By default everything is as the
/// folder says.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TextOptions {
    pub(crate) truncation: Option<Truncation>,
    pub(crate) prompt_name: Option<String>,
    pub(crate) normalize: Option<bool>,
    pub(crate) dimensions: Option<usize>,
}

impl TextOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What becomes of a text that is too long. By default it is cut, on the side that the folder
    /// says.
    pub fn with_truncation(self, truncation: Truncation) -> Self {
        Self {
            truncation: Some(truncation),
            ..self
        }
    }

    /// Puts the folder's prompt of this name, such as `query`, before each text that is embedded,
    /// or before the query of a reranker.
    pub fn with_prompt_name(self, name: &str) -> Self {
        Self {
            prompt_name: Some(name.to_owned()),
            ..self
        }
    }

    /// Whether embeddings are scaled to length 1. By default they are, unless the folder lists its
    /// modules and none of them normalises.
    pub fn with_normalize(self, normalize: bool) -> Self {
        Self {
            normalize: Some(normalize),
            ..self
        }
    }

    /// Keeps only so many elements of each embedding, before it is normalised.
    pub fn with_dimensions(self, dimensions: usize) -> Self {
        Self {
            dimensions: Some(dimensions),
            ..self
        }
    }
}
