use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tindra::{Model, RunOptions};

use crate::encoder::{Encoder, Lengths};
use crate::pooling::normalize;
use crate::{Error, Pooling, Result, TextModel, TextOptions, Tokenized};

/// Turns texts into vectors. It is cheap to clone, and any number of threads can use it at once.
#[derive(Clone)]
pub struct Embedder(Arc<EmbedderState>);

struct EmbedderState {
    encoder: Encoder,
    /// Their results are joined. There are none if the model pools by itself.
    pooling: Vec<Pooling>,
}

impl Embedder {
    /// Loads a folder on the process-wide host.
    ///
    /// # Errors
    /// As for [`TextModelBuilder::load`](crate::TextModelBuilder::load), or if the model reranks.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        TextModel::builder().load(folder)?.into_embedder()
    }

    pub(crate) fn new(encoder: Encoder, pooling: Vec<Pooling>) -> Self {
        Self(Arc::new(EmbedderState { encoder, pooling }))
    }

    /// The model underneath.
    pub fn model(&self) -> &Model {
        &self.0.encoder.model
    }

    /// The most tokens of a text that are read, special ones included.
    pub fn max_length(&self) -> usize {
        self.0.encoder.tokenizer.max_length
    }

    /// An embedding for each text, as the folder describes it. If the host is busy, this waits its
    /// turn.
    ///
    /// # Errors
    /// If a text has more than 1 MiB, or the model fails.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let tokenized = self.tokenize(texts, &TextOptions::new())?;
        self.run(&tokenized, &RunOptions::new().with_wait_for_room(true))
    }

    /// The first half of [`Self::embed`], which computes on this thread.
    ///
    /// # Errors
    /// If a text is too long, or the folder has no prompt of the name that `options` gives.
    pub fn tokenize(&self, texts: &[impl AsRef<str>], options: &TextOptions) -> Result<Tokenized> {
        let Encoder {
            tokenizer, folder, ..
        } = &self.0.encoder;
        let prompt = folder.prompt(options)?;
        let truncation = options.truncation.unwrap_or(folder.truncation);
        let tokenize = |text: &str| tokenizer.single(&[prompt, text].concat(), truncation);
        let texts = texts.iter().map(|text| tokenize(text.as_ref()));
        let unpooled = if folder.pools_prompt || prompt.is_empty() {
            0
        } else {
            tokenizer.prompt_length(prompt)?
        };
        Ok(Tokenized {
            texts: texts.collect::<Result<_>>()?,
            unpooled,
            options: options.clone(),
        })
    }

    /// In place of [`Self::tokenize`], for texts that are tokens already, with their special ones.
    ///
    /// # Errors
    /// If there are too many, or they do not look like this model's.
    pub fn adopt_ids(&self, ids: &[impl AsRef<[u32]>], options: &TextOptions) -> Result<Tokenized> {
        let tokenizer = &self.0.encoder.tokenizer;
        let texts = ids.iter().map(|ids| tokenizer.adopt(ids.as_ref()));
        Ok(Tokenized {
            texts: texts.collect::<Result<_>>()?,
            unpooled: 0,
            options: options.clone(),
        })
    }

    /// The second half of [`Self::embed`], with a priority or a deadline, under any async runtime.
    /// Dropping the future cancels it.
    ///
    /// # Errors
    /// If the host refuses or fails the request, or more dimensions are asked for than there are.
    pub async fn run_async(
        &self,
        texts: &Tokenized,
        options: &RunOptions,
    ) -> Result<Vec<Vec<f32>>> {
        let reduce = |row: &[f32], lengths| {
            let embedding = self.pool(row, lengths, texts.unpooled)?;
            self.finish(embedding, &texts.options)
        };
        self.0.encoder.run(&texts.texts, options, reduce).await
    }

    /// As [`Self::run_async`], but blocks.
    pub fn run(&self, texts: &Tokenized, options: &RunOptions) -> Result<Vec<Vec<f32>>> {
        pollster::block_on(self.run_async(texts, options))
    }

    fn pool(&self, row: &[f32], lengths: Lengths, unpooled: usize) -> Result<Vec<f32>> {
        if self.0.pooling.is_empty() {
            return Ok(row.to_vec());
        }
        if !row.len().is_multiple_of(lengths.padded) {
            let problem = "does not give a vector for each token";
            return Err(Error::Unsuitable(problem.to_owned()));
        }
        if unpooled >= lengths.real {
            return Err(Error::Input(
                "a text has no tokens after its prompt".to_owned(),
            ));
        }
        let width = row.len() / lengths.padded;
        let tokens = &row[..lengths.real * width];
        let pool = |pooling: &Pooling| pooling.apply(tokens, width, unpooled);
        Ok(self.0.pooling.iter().flat_map(pool).collect())
    }

    fn finish(&self, mut embedding: Vec<f32>, options: &TextOptions) -> Result<Vec<f32>> {
        let usual = self
            .0
            .encoder
            .folder
            .dimensions
            .map(|most| most.min(embedding.len()));
        if let Some(dimensions) = options.dimensions.or(usual) {
            if !(1..=embedding.len()).contains(&dimensions) {
                return Err(Error::Input(format!(
                    "dimensions is {dimensions}, but must be from 1 to {}",
                    embedding.len()
                )));
            }
            embedding.truncate(dimensions);
        }
        if options
            .normalize
            .unwrap_or(self.0.encoder.folder.normalizes)
        {
            normalize(&mut embedding);
        }
        Ok(embedding)
    }
}

impl fmt::Debug for Embedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedder")
            .field("folder", &self.0.encoder.folder.path)
            .field("pooling", &self.0.pooling)
            .finish_non_exhaustive()
    }
}
