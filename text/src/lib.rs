//! Generates, embeds and reranks text with the models of Hugging Face folders, on Tindra.
//!
//! ```no_run
//! use tindra_text::Embedder;
//!
//! let embedder = Embedder::load("all-MiniLM-L6-v2")?;
//! let embeddings = embedder.embed(&["A cat sleeps.", "Eine Katze schläft."])?;
//! assert_eq!(embeddings[0].len(), 384);
//! # Ok::<(), tindra_text::Error>(())
//! ```
//!
//! A folder has a `tokenizer.json` and an ONNX model. Its sentence-transformers files give the
//! pooling, the normalisation, the prompts and the greatest length. [`TextModel::builder`] has the
//! other settings. A [`Generator`] continues prompts and chats. The feature `hub` downloads such
//! folders.
#![forbid(unsafe_code)]

mod embedder;
mod encoder;
mod error;
mod folder;
mod generator;
mod grouping;
#[cfg(feature = "hub")]
pub mod hub;
mod model;
mod options;
mod pooling;
mod reranker;
mod tokenizer;

pub use embedder::Embedder;
pub use error::{Error, Result};
pub use folder::model_file;
pub use generator::{
    Finish, GenerateOptions, Generation, Generator, GeneratorBuilder, Message, Piece, Role,
};
pub use model::{TextModel, TextModelBuilder};
pub use options::{TextOptions, Truncation};
pub use pooling::Pooling;
pub use reranker::Reranker;
pub use tokenizer::Tokenized;
