//! What the programs share: files from the Hugging Face Hub, and sentence embeddings with MiniLM.

use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow};
use hf_hub::HFClientSync;
use tindra::{Context, Model, Tensor};
use tokenizers::{Encoding, PaddingParams, Tokenizer, TruncationParams};

const MINILM: &str = "Xenova/all-MiniLM-L6-v2";

/// A file of a model on the Hub. It is downloaded once, into the cache that other Hugging Face
/// tools use.
pub fn download(repository: &str, file: &str) -> Result<PathBuf> {
    let (owner, name) = hf_hub::split_id(repository);
    let path = HFClientSync::new()?
        .model(owner, name)
        .download_file()
        .filename(file)
        .send();
    path.with_context(|| format!("cannot download {file} of {repository}"))
}

/// The tokenizer of a model on the Hub.
pub fn tokenizer(repository: &str) -> Result<Tokenizer> {
    Tokenizer::from_file(download(repository, "tokenizer.json")?).map_err(|error| anyhow!(error))
}

/// Turns texts into vectors of length 1, whose dot product is high if the texts mean the same.
pub struct Embedder {
    pub model: Model,
    tokenizer: Tokenizer,
}

impl Embedder {
    pub fn load() -> Result<Self> {
        let mut tokenizer = tokenizer(MINILM)?;
        // The model was not trained on longer texts.
        let truncation = TruncationParams {
            max_length: 256,
            ..TruncationParams::default()
        };
        tokenizer.with_padding(Some(PaddingParams::default()));
        tokenizer
            .with_truncation(Some(truncation))
            .map_err(|error| anyhow!(error))?;
        Ok(Self {
            model: Model::load(download(MINILM, "onnx/model.onnx")?)?,
            tokenizer,
        })
    }

    /// The model's inputs for a batch of texts, padded to the longest.
    pub fn request(&self, texts: &[impl AsRef<str>]) -> Result<Context> {
        let texts: Vec<&str> = texts.iter().map(AsRef::as_ref).collect();
        let encodings = self
            .tokenizer
            .encode_batch(texts, true)
            .map_err(|error| anyhow!(error))?;
        let tokens = encodings.first().context("there is no text")?.len();
        let shape = [encodings.len(), tokens];
        // One field of every encoding, as a matrix with a row for each text.
        let tensor = |field: fn(&Encoding) -> &[u32]| {
            let numbers = encodings.iter().flat_map(field);
            Tensor::from_vec(&shape, numbers.map(|&number| i64::from(number)).collect())
        };
        Ok(Context::from_iter([
            ("input_ids", tensor(Encoding::get_ids)?),
            ("attention_mask", tensor(Encoding::get_attention_mask)?),
            ("token_type_ids", tensor(Encoding::get_type_ids)?),
        ]))
    }

    /// For each text of a finished request, the mean of its tokens' states, scaled to length 1.
    pub fn embeddings(request: &Context) -> Result<Vec<Vec<f32>>> {
        let hidden = request.output("last_hidden_state")?.tensor()?;
        let mask: &[i64] = request
            .input("attention_mask")
            .context("the request has no mask")?
            .tensor()?
            .as_slice()?;
        let &[_, tokens, width] = hidden.shape() else {
            return Err(anyhow!("the output is no batch of matrices"));
        };

        let states_by_text = hidden.as_slice::<f32>()?.chunks(tokens * width);
        let mut embeddings = Vec::new();
        for (states, mask) in states_by_text.zip(mask.chunks(tokens)) {
            embeddings.push(mean_pool(states, mask, width));
        }
        Ok(embeddings)
    }
}

/// Averages one text's token states, leaving out padding, and scales the result to length 1.
fn mean_pool(states: &[f32], mask: &[i64], width: usize) -> Vec<f32> {
    let mut sum = vec![0.0f32; width];
    for (state, &is_text) in states.chunks(width).zip(mask) {
        if is_text == 1 {
            for (total, x) in sum.iter_mut().zip(state) {
                *total += *x;
            }
        }
    }
    // The sum points the same way as the mean, so it need not be divided by the count.
    let length = dot(&sum, &sum).sqrt();
    sum.into_iter().map(|x| x / length).collect()
}

/// For two embeddings, the cosine of their angle.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
