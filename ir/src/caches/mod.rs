//! Turns the tensors that a model hands from one run to the next into [caches](crate::op::CacheOp).
//!
//! A decoder's file takes past keys and values, and gives longer copies of them. Where those go
//! into [attention](concatenated), the copy becomes an append, and the streams of a batch may have
//! different lengths. Any other tensor is read from its cache and written back whole.

mod concatenated;
mod conversion;

use crate::{DType, Dim, Graph, Result, TensorType};

/// What [`Graph::with_caches`] makes caches of.
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheOptions {
    steps_input: String,
    /// Each is an output and an input.
    links: Vec<(String, String)>,
    dtype: Option<DType>,
}

impl CacheOptions {
    /// For a model whose input of this name has the shape `[batch, steps, ...]`, such as a
    /// decoder's `input_ids`. Each run makes each stream of its batch that many steps longer.
    pub fn new(steps_input: &str) -> Self {
        Self {
            steps_input: steps_input.to_owned(),
            links: Vec::new(),
            dtype: None,
        }
    }

    /// Adds an output that feeds an input of the next run. Their first axis must be the batch.
    pub fn with_link(mut self, output: &str, input: &str) -> Self {
        self.links.push((output.to_owned(), input.to_owned()));
        self
    }

    /// Rounds attention's keys and values to this type when they are cached. By default they keep
    /// their own.
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self {
            dtype: Some(dtype),
            ..self
        }
    }
}

/// The caches of a graph that [`Graph::with_caches`] has made.
#[derive(Clone, Debug)]
pub struct Caches {
    steps_input: String,
    caches: Vec<Cache>,
}

#[derive(Clone, Debug)]
struct Cache {
    output: String,
    input: String,
    /// Whether it is attention's, rather than read and written whole.
    is_attended: bool,
    /// Whether its size is proportional to a stream's length, rather than fixed.
    grows: bool,
    /// For each position if it grows, and otherwise for each stream.
    bytes: usize,
}

impl Caches {
    /// The name of the input that holds the [plan](crate::op::CacheOp).
    #[doc(hidden)]
    pub const PLAN: &str = "tindra.plan";

    /// The name of the input of shape `[0, length]` that tells the length of the batch's longest
    /// stream, if the graph needs that.
    #[doc(hidden)]
    pub const PAST: &str = "tindra.past";

    #[doc(hidden)]
    pub fn plan_type() -> TensorType {
        TensorType::new(DType::I64, [Dim::symbol("tindra.streams"), 2.into()])
    }

    /// See [`CacheOptions::new`].
    pub fn steps_input(&self) -> &str {
        &self.steps_input
    }

    /// Each output, with the input that it feeds.
    pub fn links(&self) -> impl Iterator<Item = (&str, &str)> {
        self.caches
            .iter()
            .map(|cache| (&*cache.output, &*cache.input))
    }

    /// Whether a stream can go back to an earlier length. That of a recurrent layer cannot.
    pub fn can_truncate(&self) -> bool {
        self.caches.iter().all(|cache| cache.is_attended)
    }

    /// Whether the streams of one batch may have different lengths. The model's other inputs must
    /// then be as if the shorter streams were padded at their start.
    pub fn can_mix_lengths(&self) -> bool {
        self.caches
            .iter()
            .all(|cache| cache.is_attended || !cache.grows)
    }

    /// The bytes that a stream of this length takes.
    pub fn bytes(&self, length: usize) -> usize {
        let each = (0..self.caches.len()).map(|link| self.bytes_of(link, length));
        each.fold(0, usize::saturating_add)
    }

    /// As [`Self::bytes`], for one of the links.
    #[doc(hidden)]
    pub fn bytes_of(&self, link: usize, length: usize) -> usize {
        let cache = &self.caches[link];
        let count = if cache.grows { length } else { length.min(1) };
        cache.bytes.saturating_mul(count)
    }
}

impl Graph {
    /// A copy whose linked inputs and outputs are caches, to be run with a `State` of the runtime.
    /// Attention is recognised only in a graph that has been [rewritten](crate::rewrite).
    ///
    /// # Errors
    /// If a name is unknown, or a linked input has a size that is neither fixed, nor the batch, nor
    /// a length.
    pub fn with_caches(&self, options: &CacheOptions) -> Result<(Self, Caches)> {
        conversion::convert(self, options)
    }
}
