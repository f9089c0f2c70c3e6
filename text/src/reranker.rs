use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tindra::{Model, RunOptions};

use crate::encoder::Encoder;
use crate::{Error, Result, TextModel, TextOptions, Tokenized};

/// Scores how well texts answer a query, with a cross-encoder. It is cheap to clone, and any number
/// of threads can use it at once.
///
/// A score is the model's logit: higher is better, and its sigmoid lies between 0 and 1.
#[derive(Clone)]
pub struct Reranker(pub(crate) Arc<Encoder>);

impl Reranker {
    /// Loads a folder on the process-wide host.
    ///
    /// # Errors
    /// As for [`TextModelBuilder::load`](crate::TextModelBuilder::load), or if the model embeds.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        TextModel::builder().load(folder)?.into_reranker()
    }

    /// The model underneath.
    pub fn model(&self) -> &Model {
        &self.0.model
    }

    /// The most tokens of a query and a text together that are read, special ones included.
    pub fn max_length(&self) -> usize {
        self.0.tokenizer.max_length
    }

    /// A score for each text, in their order. If the host is busy, this waits its turn.
    ///
    /// # Errors
    /// If a text has more than 1 MiB, or the model fails.
    pub fn score(&self, query: &str, texts: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        let tokenized = self.tokenize(query, texts, &TextOptions::new())?;
        self.run(&tokenized, &RunOptions::new().with_wait_for_room(true))
    }

    /// The first half of [`Self::score`], which computes on this thread. Of the options, only
    /// truncation and the prompt apply.
    ///
    /// # Errors
    /// If a text is too long.
    pub fn tokenize(
        &self,
        query: &str,
        texts: &[impl AsRef<str>],
        options: &TextOptions,
    ) -> Result<Tokenized> {
        let Encoder {
            tokenizer, folder, ..
        } = &*self.0;
        let query = [folder.prompt(options)?, query].concat();
        let truncation = options.truncation.unwrap_or(folder.truncation);
        Ok(Tokenized {
            texts: tokenizer.pairs(&query, texts, truncation)?,
            unpooled: 0,
            options: options.clone(),
        })
    }

    /// The second half of [`Self::score`], with a priority or a deadline, under any async runtime.
    /// Dropping the future cancels it.
    ///
    /// # Errors
    /// If the host refuses or fails the request.
    pub async fn run_async(&self, pairs: &Tokenized, options: &RunOptions) -> Result<Vec<f32>> {
        let only_score = |row: &[f32], _| match *row {
            [score] => Ok(score),
            _ => Err(Error::Unsuitable(format!("gives {} scores", row.len()))),
        };
        self.0.run(&pairs.texts, options, only_score).await
    }

    /// As [`Self::run_async`], but blocks.
    pub fn run(&self, pairs: &Tokenized, options: &RunOptions) -> Result<Vec<f32>> {
        pollster::block_on(self.run_async(pairs, options))
    }
}

impl fmt::Debug for Reranker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reranker").field(self.model()).finish()
    }
}
