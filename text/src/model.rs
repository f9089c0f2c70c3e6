//! Loads a folder as whatever its model does.

use std::path::Path;
use std::sync::Arc;

use tindra::ir::Port;
use tindra::{Batching, Model};

use crate::encoder::Encoder;
use crate::folder::{Folder, model_file};
use crate::{Embedder, Error, Generator, Pooling, Reranker, Result};

/// The names under which exporters give a vector for each token.
const TOKEN_OUTPUTS: [&str; 2] = ["last_hidden_state", "token_embeddings"];
/// The output of a model that was exported with its sentence-transformers modules.
const POOLED_OUTPUT: &str = "sentence_embedding";
/// The output of a model with a head, whether that scores texts or predicts tokens.
const HEAD_OUTPUT: &str = "logits";

/// A model that reads text. Its outputs tell which kind it is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum TextModel {
    /// It gives vectors.
    Embedder(Embedder),
    /// It gives one score.
    Reranker(Reranker),
    /// It continues text. [`Generator::builder`] loads this kind.
    Generator(Generator),
}

impl TextModel {
    /// Starts from the default settings.
    pub fn builder() -> TextModelBuilder {
        TextModelBuilder::default()
    }

    /// The embedder, or an error if it is something else.
    pub fn into_embedder(self) -> Result<Embedder> {
        match self {
            Self::Embedder(embedder) => Ok(embedder),
            _ => Err(Error::Unsuitable("gives no embeddings".to_owned())),
        }
    }

    /// The reranker, or an error if it is something else.
    pub fn into_reranker(self) -> Result<Reranker> {
        match self {
            Self::Reranker(reranker) => Ok(reranker),
            _ => Err(Error::Unsuitable("gives no scores".to_owned())),
        }
    }
}

/// Settings for loading a [`TextModel`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TextModelBuilder {
    pooling: Option<Pooling>,
    model: Option<Model>,
}

impl TextModelBuilder {
    /// How an embedder pools, whatever its folder says.
    pub fn pooling(self, pooling: Pooling) -> Self {
        Self {
            pooling: Some(pooling),
            ..self
        }
    }

    /// Uses this model, which may be on any host, rather than load the folder's
    /// [own](crate::model_file). Unless it [batches](tindra::ModelBuilder::batching), each text
    /// runs alone.
    pub fn model(self, model: Model) -> Self {
        Self {
            model: Some(model),
            ..self
        }
    }

    /// Reads a folder.
    ///
    /// # Errors
    /// If a file is missing or damaged, the model neither embeds nor reranks, or
    /// [nothing says how to pool](Error::UnknownPooling).
    pub fn load(self, folder: impl AsRef<Path>) -> Result<TextModel> {
        let folder = Folder::read(folder.as_ref())?;
        let model = match self.model {
            Some(model) => model,
            None => {
                let builder = Model::builder().batching(Batching::proved());
                builder.load(model_file(&folder.path)?)?
            }
        };
        if let Some(scores) = score_output(&model) {
            if let Some(module) = &folder.foreign_module {
                return Err(Error::file(
                    &folder.path,
                    format!("needs the module {module:?}"),
                ));
            }
            let encoder = Encoder::new(model.clone(), folder, scores)?;
            return Ok(TextModel::Reranker(Reranker(Arc::new(encoder))));
        }

        let pooling = match self.pooling {
            Some(pooling) => vec![pooling],
            None => folder.pooling.clone(),
        };
        let can_pool = !pooling.is_empty() && folder.foreign_module.is_none();
        let is_pooled = model.outputs().iter().any(|x| x.name() == POOLED_OUTPUT);
        let (output, pooling) = match (token_output(&model), &folder.foreign_module) {
            (Some(tokens), _) if can_pool => (tokens, pooling),
            _ if is_pooled && !folder.pools_prompt => {
                let problem = "sets include_prompt to false, but its model pools every token";
                return Err(Error::file(&folder.path, problem));
            }
            _ if is_pooled && self.pooling.is_none() => (POOLED_OUTPUT, Vec::new()),
            (Some(_), None) => return Err(Error::UnknownPooling),
            (Some(_), Some(module)) => {
                let problem = format!(
                    "needs the module {module:?}; export the model with its modules, so that it \
                     gives {POOLED_OUTPUT:?}"
                );
                return Err(Error::file(&folder.path, problem));
            }
            (None, _) => {
                let problem = "gives neither a vector for each token nor one score";
                return Err(Error::Unsuitable(problem.to_owned()));
            }
        };
        let encoder = Encoder::new(model.clone(), folder, output)?;
        Ok(TextModel::Embedder(Embedder::new(encoder, pooling)))
    }
}

fn rank(port: &Port) -> Option<usize> {
    port.ty().shape().map(<[_]>::len)
}

/// The name of the output that is one number for each text, if the model has that alone.
fn score_output(model: &Model) -> Option<&str> {
    let scores = match model.outputs() {
        [only] => only,
        outputs => outputs.iter().find(|port| port.name() == HEAD_OUTPUT)?,
    };
    let (_, sizes) = scores.ty().shape()?.split_first()?;
    sizes.iter().all(|size| size.is(1)).then_some(scores.name())
}

/// The name of the output that is a vector for each token.
fn token_output(model: &Model) -> Option<&str> {
    let is_candidate = |port: &&Port| rank(port) == Some(3) && port.name() != HEAD_OUTPUT;
    let candidates: Vec<&Port> = model.outputs().iter().filter(is_candidate).collect();
    match candidates[..] {
        [only] => Some(only.name()),
        _ => {
            let mut names = candidates.into_iter().map(Port::name);
            names.find(|name| TOKEN_OUTPUTS.contains(name))
        }
    }
}
