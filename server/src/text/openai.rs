//! OpenAI's `/v1/embeddings` and `/v1/models`.

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tindra_text::TextOptions;

use super::{Embedded, Embedding, Inputs, by_name, text_models};
use crate::failure::Answer;
use crate::net::Arrival;
use crate::repository::ServedModel;
use crate::rest::{Named, Server, json_response, read_json};

#[derive(Deserialize)]
struct EmbeddingsRequest {
    model: Option<String>,
    input: Inputs,
    dimensions: Option<usize>,
    encoding_format: Option<Format>,
    // These two are not OpenAI's.
    priority: Option<u64>,
    prompt_name: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Float,
    Base64,
}

#[derive(Serialize)]
struct EmbeddingsResponse {
    object: &'static str,
    model: String,
    data: Vec<Item>,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

pub(crate) async fn embeddings(
    State(shared): Server,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Answer<Response> {
    let request: EmbeddingsRequest = read_json(&shared, request, &arrival).await?;
    let mut options = TextOptions::new();
    if let Some(dimensions) = request.dimensions {
        options = options.with_dimensions(dimensions);
    }
    if let Some(name) = &request.prompt_name {
        options = options.with_prompt_name(name);
    }
    let format = request.encoding_format.unwrap_or(Format::Float);
    let embedding = Embedding {
        model: request.model,
        inputs: request.input,
        options,
        priority: request.priority,
    };
    let write = move |embedded| write(embedded, format);
    embedding.answer(&shared, &arrival, write).await
}

fn write(embedded: Embedded, format: Format) -> Response {
    let item = |(index, vector): (usize, Vec<f32>)| Item {
        object: "embedding",
        index,
        embedding: match format {
            Format::Float => Vector::Float(vector),
            Format::Base64 => Vector::Base64(STANDARD.encode(bytemuck::cast_slice(&vector))),
        },
    };
    json_response(&EmbeddingsResponse {
        object: "list",
        model: embedded.model,
        data: embedded.vectors.into_iter().enumerate().map(item).collect(),
        usage: json!({"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens}),
    })
}

/// A model's file does not say when it was made.
fn describe(served: &ServedModel) -> Value {
    json!({"id": served.name, "object": "model", "created": 0, "owned_by": "tindra"})
}

pub(crate) async fn models(State(shared): Server) -> Response {
    let models = text_models(&shared.repository);
    let data = Vec::from_iter(models.iter().map(|served| describe(served)));
    json_response(&json!({"object": "list", "data": data}))
}

pub(crate) async fn model(State(shared): Server, named: Named) -> Answer<Response> {
    let served = by_name(&shared.repository, &named.name)?;
    Ok(json_response(&describe(&served)))
}
