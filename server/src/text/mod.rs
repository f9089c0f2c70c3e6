//! The routes for text, and what OpenAI's and TEI's have in common.

pub(crate) mod completions;
mod inputs;
pub(crate) mod openai;
pub(crate) mod tei;
mod tokenizing;

use std::sync::Arc;

use axum::response::Response;
use inputs::Inputs;
use tindra_text::{Embedder, Generator, Reranker, TextModel, TextOptions};
use tokenizing::tokenize;

use crate::failure::{Answer, Failure};
use crate::net::Arrival;
use crate::repository::{Repository, ServedModel};
use crate::shared::{Shared, offload};

/// Writing this many numbers takes about 0.2 ms.
const QUICK_NUMBERS: usize = 4096;
/// The ids of a token, its type and its position in a list.
const BYTES_PER_TOKEN: usize = 8;

/// A kind of text model.
trait Task: Clone {
    const VERB: &str;

    fn of(model: &TextModel) -> Option<&Self>;
}

impl Task for Embedder {
    const VERB: &str = "embed";

    fn of(model: &TextModel) -> Option<&Self> {
        match model {
            TextModel::Embedder(embedder) => Some(embedder),
            _ => None,
        }
    }
}

impl Task for Reranker {
    const VERB: &str = "rerank";

    fn of(model: &TextModel) -> Option<&Self> {
        match model {
            TextModel::Reranker(reranker) => Some(reranker),
            _ => None,
        }
    }
}

impl Task for Generator {
    const VERB: &str = "generate";

    fn of(model: &TextModel) -> Option<&Self> {
        match model {
            TextModel::Generator(generator) => Some(generator),
            _ => None,
        }
    }
}

/// The latest version of each model that reads text.
fn text_models(repository: &Repository) -> Vec<Arc<ServedModel>> {
    let listings = repository.listings().into_values();
    let latest = listings.filter_map(|listing| listing.versions.values().next_back().cloned());
    latest.filter(|served| served.text.is_some()).collect()
}

/// A model by its name, which may be that of the hub, with the owner before it.
fn by_name(repository: &Repository, name: &str) -> Answer<Arc<ServedModel>> {
    let own_name = name.rsplit('/').next().unwrap_or(name);
    repository.find(own_name, "")
}

/// The model that a request names, or else the only one that can do the task.
fn choose<T: Task>(repository: &Repository, name: Option<&str>) -> Answer<(Arc<ServedModel>, T)> {
    let with_task = |served: Arc<ServedModel>| {
        let task = T::of(served.text.as_ref()?)?.clone();
        Some((served, task))
    };
    let verb = T::VERB;
    if let Some(name) = name.filter(|name| !name.is_empty()) {
        let cannot = || Failure::invalid(format_args!("the model {name:?} does not {verb} text"));
        return with_task(by_name(repository, name)?).ok_or_else(cannot);
    }
    let mut able = Vec::from_iter(text_models(repository).into_iter().filter_map(with_task));
    match able.len() {
        0 => Err(Failure::not_found(format_args!(
            "no model here can {verb} text"
        ))),
        1 => Ok(able.remove(0)),
        _ => {
            let names = Vec::from_iter(able.iter().map(|(served, _)| &served.name));
            let problem = format!("the request needs a \"model\", which is one of {names:?}");
            Err(Failure::invalid(problem))
        }
    }
}

/// A request for embeddings, in either dialect.
struct Embedding {
    model: Option<String>,
    inputs: Inputs,
    options: TextOptions,
    priority: Option<u64>,
}

/// What such a request gave.
struct Embedded {
    model: String,
    vectors: Vec<Vec<f32>>,
    tokens: usize,
}

impl Embedding {
    async fn answer(
        self,
        shared: &Shared,
        arrival: &Arrival,
        write: impl FnOnce(Embedded) -> Response + Send + 'static,
    ) -> Answer<Response> {
        let (served, embedder) = choose::<Embedder>(&shared.repository, self.model.as_deref())?;
        let mut record = served.statistics.begin(arrival.time);
        let answering = async {
            let Self {
                inputs, options, ..
            } = self;
            let count = inputs.count()?;
            let admitted =
                served.admit(arrival.schedule.with(self.priority, None), arrival.time)?;
            let tokenizer = embedder.clone();
            let tokenized = tokenize(
                shared,
                &admitted,
                inputs.bytes(),
                move |interest| match inputs {
                    Inputs::Texts(texts) => {
                        Ok(tokenizer.tokenize(&interest.in_texts(&texts), &options)?)
                    }
                    Inputs::Ids(ids) => Ok(tokenizer.adopt_ids(&ids, &options)?),
                },
            )
            .await?;
            let tokens = tokenized.token_count();
            arrival.charge.add(tokens * BYTES_PER_TOKEN)?;

            let running = embedder.run_async(&tokenized, &admitted.options);
            let vectors = record.run(count, running).await?;
            check_finite(vectors.iter().flatten())?;
            let numbers: usize = vectors.iter().map(Vec::len).sum();
            arrival.charge.keep_answer(numbers * size_of::<f32>())?;
            let embedded = Embedded {
                model: served.name.clone(),
                vectors,
                tokens,
            };
            offload(numbers > QUICK_NUMBERS, move || Ok(write(embedded))).await
        };
        let answer = answering.await;
        record.finish(answer)
    }
}

/// JSON would turn anything else into `null`.
fn check_finite<'a>(mut numbers: impl Iterator<Item = &'a f32>) -> Answer<()> {
    if numbers.all(|number| number.is_finite()) {
        Ok(())
    } else {
        Err(Failure::internal(
            "the model gave a number that is not finite",
        ))
    }
}
