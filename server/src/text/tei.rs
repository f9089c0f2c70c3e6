//! The routes of Hugging Face's Text Embeddings Inference. That serves one model, so its requests
//! name none; here they may.

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tindra_text::{Embedder, Reranker, TextOptions, Truncation};

use super::{BYTES_PER_TOKEN, Embedded, Embedding, Inputs, check_finite, choose, tokenize};
use crate::failure::{Answer, Failure};
use crate::net::Arrival;
use crate::rest::{Server, json_response, read_json};
use crate::shared::Shared;

#[derive(Deserialize)]
struct EmbedRequest {
    inputs: Inputs,
    normalize: Option<bool>,
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
    prompt_name: Option<String>,
    dimensions: Option<usize>,
    model: Option<String>,
    priority: Option<u64>,
}

#[derive(Deserialize)]
struct RerankRequest {
    query: String,
    texts: Inputs,
    raw_scores: Option<bool>,
    return_text: Option<bool>,
    truncate: Option<bool>,
    truncation_direction: Option<Direction>,
    model: Option<String>,
    priority: Option<u64>,
}

#[derive(Deserialize)]
enum Direction {
    #[serde(alias = "left")]
    Left,
    #[serde(alias = "right")]
    Right,
}

#[derive(Serialize)]
struct Rank {
    index: usize,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

fn truncating(truncate: Option<bool>, direction: Option<Direction>) -> TextOptions {
    let truncation = match (truncate, direction) {
        (Some(false), _) => Truncation::Refuse,
        (_, Some(Direction::Left)) => Truncation::Left,
        (_, Some(Direction::Right)) => Truncation::Right,
        (_, None) => return TextOptions::new(),
    };
    TextOptions::new().with_truncation(truncation)
}

/// TEI's clients know bad input by this status.
fn as_validation(mut failure: Failure) -> Failure {
    if failure.status == StatusCode::BAD_REQUEST {
        failure.status = StatusCode::UNPROCESSABLE_ENTITY;
    }
    failure
}

pub(crate) async fn embed(
    State(shared): Server,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Answer<Response> {
    let request = read_json(&shared, request, &arrival).await;
    let request: EmbedRequest = request.map_err(as_validation)?;
    let mut options = truncating(request.truncate, request.truncation_direction)
        .with_normalize(request.normalize.unwrap_or(true));
    if let Some(dimensions) = request.dimensions {
        options = options.with_dimensions(dimensions);
    }
    if let Some(name) = &request.prompt_name {
        options = options.with_prompt_name(name);
    }
    let embedding = Embedding {
        model: request.model,
        inputs: request.inputs,
        options,
        priority: request.priority,
    };
    let write = |embedded: Embedded| json_response(&embedded.vectors);
    let answer = embedding.answer(&shared, &arrival, write).await;
    answer.map_err(as_validation)
}

pub(crate) async fn rerank(
    State(shared): Server,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Answer<Response> {
    let request = read_json(&shared, request, &arrival).await;
    let answer = rank(&shared, request.map_err(as_validation)?, &arrival).await;
    answer.map_err(as_validation)
}

async fn rank(shared: &Shared, request: RerankRequest, arrival: &Arrival) -> Answer<Response> {
    let (served, reranker) = choose::<Reranker>(&shared.repository, request.model.as_deref())?;
    let mut record = served.statistics.begin(arrival.time);
    let answering = async {
        let count = request.texts.count()?;
        let bytes = request.query.len() * count + request.texts.bytes();
        let Inputs::Texts(texts) = request.texts else {
            return Err(Failure::invalid("the texts must be strings"));
        };
        let schedule = arrival.schedule.with(request.priority, None);
        let admitted = served.admit(schedule, arrival.time)?;
        let options = truncating(request.truncate, request.truncation_direction);
        let tokenizer = reranker.clone();
        let (pairs, texts) = tokenize(shared, &admitted, bytes, move |interest| {
            let pairs = tokenizer.tokenize(&request.query, &interest.in_texts(&texts), &options)?;
            Ok((pairs, texts))
        })
        .await?;
        arrival.charge.add(pairs.token_count() * BYTES_PER_TOKEN)?;

        let logits = record
            .run(count, reranker.run_async(&pairs, &admitted.options))
            .await?;
        check_finite(logits.iter())?;
        let returns_text = request.return_text.unwrap_or(false);
        let rank = |(index, (score, text))| Rank {
            index,
            score,
            text: returns_text.then_some(text),
        };
        let mut ranks: Vec<Rank> = logits
            .into_iter()
            .zip(texts)
            .enumerate()
            .map(rank)
            .collect();
        // Before the sigmoid, which makes all large logits 1.
        ranks.sort_by(|a, b| b.score.total_cmp(&a.score));
        if !request.raw_scores.unwrap_or(false) {
            for rank in &mut ranks {
                rank.score = 1.0 / (1.0 + (-rank.score).exp());
            }
        }
        Ok(json_response(&ranks))
    };
    let answer = answering.await;
    record.finish(answer)
}

/// Describes the model that `/embed` uses when none is named, or else that of `/rerank`.
pub(crate) async fn info(State(shared): Server) -> Answer<Response> {
    let embedder = choose::<Embedder>(&shared.repository, None);
    let reranker = choose::<Reranker>(&shared.repository, None);
    let (served, kind, max_length) = match (embedder, reranker) {
        (Ok((served, embedder)), _) => (served, "embedding", embedder.max_length()),
        (_, Ok((served, reranker))) => (served, "reranker", reranker.max_length()),
        (Err(failure), _) => return Err(failure),
    };
    Ok(json_response(&json!({
        "model_id": served.name,
        "model_type": {kind: {}},
        "max_input_length": max_length,
        "max_client_batch_size": super::inputs::MOST_TEXTS,
        "auto_truncate": true,
        "version": env!("CARGO_PKG_VERSION"),
    })))
}
