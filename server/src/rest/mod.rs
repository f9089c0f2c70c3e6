//! The routes over plain HTTP.

mod bounded;
mod infer;
mod numbers;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::failure::{Answer, Failure};
use crate::net::{Arrival, body};
use crate::oip::{self, Control, describe};
use crate::proto::to_json;
use crate::shared::{Shared, offload};
use crate::{metrics, text};

/// Parsing JSON of this many bytes takes about 0.2 ms.
pub(crate) const QUICK_JSON: usize = 32 << 10;

pub(crate) type Server = State<Arc<Shared>>;

pub(crate) fn router(shared: &Arc<Shared>) -> Router {
    let model_routes: [(&str, MethodRouter<Arc<Shared>>); 5] = [
        ("", get(metadata)),
        ("/ready", get(model_ready)),
        ("/config", get(config)),
        ("/stats", get(statistics)),
        ("/infer", post(infer::infer)),
    ];
    let mut router = Router::new();
    for (suffix, route) in model_routes {
        router = router
            .route(&format!("/v2/models/{{name}}{suffix}"), route.clone())
            .route(
                &format!("/v2/models/{{name}}/versions/{{version}}{suffix}"),
                route,
            );
    }
    router
        .route("/v2", get(server_metadata))
        .route("/v2/", get(server_metadata))
        .route("/v2/health/live", get(live))
        .route("/v2/health/ready", get(ready))
        .route("/v2/models", get(model_names))
        .route("/v2/models/stats", get(statistics))
        .route("/v2/repository/index", post(index))
        .route("/v2/repository/models/{name}/load", post(load))
        .route("/v2/repository/models/{name}/unload", post(unload))
        .route("/v1/models", get(text::openai::models))
        .route("/v1/models/{*name}", get(text::openai::model))
        .route("/v1/chat/completions", post(text::completions::chat))
        .route("/v1/completions", post(text::completions::plain))
        .route("/v1/embeddings", post(text::openai::embeddings))
        .route("/embed", post(text::tei::embed))
        .route("/rerank", post(text::tei::rerank))
        .route("/info", get(text::tei::info))
        .route("/health", get(ready))
        .route("/metrics", get(scrape))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(shared.clone())
}

/// The model that a route names. Either part is empty if the route has none.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Named {
    pub(crate) name: String,
    version: String,
}

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Answer<Self> {
        let named = Path::from_request_parts(parts, state).await;
        named.map(|Path(named)| named).map_err(Failure::invalid)
    }
}

pub(crate) fn json_bytes(body: Vec<u8>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

pub(crate) fn json_response(value: &impl Serialize) -> Response {
    match serde_json::to_vec(value) {
        Ok(body) => json_bytes(body),
        Err(error) => Failure::internal(error).into_response(),
    }
}

fn malformed(error: serde_json::Error) -> Failure {
    Failure::invalid(format_args!("the body is not the JSON expected: {error}"))
}

/// Files that Windows tools save, and curl then sends, may start with a byte-order mark.
fn without_mark(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}

/// Reads a body of JSON. An empty one stands for an empty object.
pub(crate) async fn read_json<T: DeserializeOwned + Send + 'static>(
    shared: &Shared,
    request: Request,
    arrival: &Arrival,
) -> Answer<T> {
    parse_json(body::read(shared, request, &arrival.charge).await?).await
}

pub(crate) async fn parse_json<T: DeserializeOwned + Send + 'static>(
    body: impl Deref<Target = [u8]> + Send + 'static,
) -> Answer<T> {
    offload(body.len() > QUICK_JSON, move || {
        let json = match without_mark(&body).trim_ascii() {
            [] => b"{}",
            json => json,
        };
        serde_json::from_slice(json).map_err(malformed)
    })
    .await
}

async fn no_route(uri: Uri) -> Failure {
    Failure::not_found(format_args!("there is no route {:?}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> Failure {
    let problem = format!("the route {:?} does not take {method}", uri.path());
    Failure::new(StatusCode::METHOD_NOT_ALLOWED, problem)
}

async fn server_metadata() -> Response {
    json_response(&to_json("ServerMetadataResponse", &describe::server()))
}

// Answers about health have bodies, without which KServe's client fails.
async fn live() -> Response {
    json_response(&json!({"live": true}))
}

async fn ready(State(shared): Server) -> Response {
    let is_ready = shared.is_ready();
    let status = if is_ready {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    (status, json_response(&json!({"ready": is_ready}))).into_response()
}

async fn model_ready(State(shared): Server, Named { name, version }: Named) -> Response {
    match shared.repository.check_ready(&name, &version) {
        Ok(()) => json_response(&json!({"name": name, "ready": true})),
        Err(Failure { status, message }) => {
            let body = json!({"name": name, "ready": false, "error": message});
            (status, json_response(&body)).into_response()
        }
    }
}

async fn model_names(State(shared): Server) -> Response {
    let names = Vec::from_iter(shared.repository.listings().into_keys());
    json_response(&json!({"models": names}))
}

async fn metadata(State(shared): Server, Named { name, version }: Named) -> Answer<Response> {
    let metadata = describe::metadata(&shared.repository, &name, &version)?;
    Ok(json_response(&to_json("ModelMetadataResponse", &metadata)))
}

async fn config(State(shared): Server, Named { name, version }: Named) -> Answer<Response> {
    let served = shared.repository.find(&name, &version)?;
    let config = to_json("ModelConfig", &describe::config(&served));
    Ok(json_response(&config))
}

async fn statistics(State(shared): Server, Named { name, version }: Named) -> Answer<Response> {
    let statistics = describe::statistics(&shared.repository, &name, &version)?;
    let statistics = to_json("ModelStatisticsResponse", &statistics);
    Ok(json_response(&statistics))
}

async fn index(
    State(shared): Server,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Answer<Response> {
    #[derive(Deserialize)]
    struct Filter {
        ready: Option<bool>,
    }
    let filter: Filter = read_json(&shared, request, &arrival).await?;
    let index = describe::index(&shared.repository, filter.ready.unwrap_or(false));
    let index = to_json("RepositoryIndexResponse", &index);
    Ok(json_response(&index["models"]))
}

async fn load(
    State(shared): Server,
    Extension(arrival): Extension<Arrival>,
    named: Named,
    request: Request,
) -> Answer<Response> {
    control(&shared, Control::Load, named.name, request, &arrival).await
}

async fn unload(
    State(shared): Server,
    Extension(arrival): Extension<Arrival>,
    named: Named,
    request: Request,
) -> Answer<Response> {
    control(&shared, Control::Unload, named.name, request, &arrival).await
}

async fn control(
    shared: &Arc<Shared>,
    control: Control,
    name: String,
    request: Request,
    arrival: &Arrival,
) -> Answer<Response> {
    #[derive(Deserialize)]
    struct Body {
        parameters: Option<BTreeMap<String, IgnoredAny>>,
    }
    oip::check_control(shared)?;
    let body: Body = read_json(shared, request, arrival).await?;
    let parameters = body.parameters.unwrap_or_default().into_keys().collect();
    oip::control(shared, control, name, parameters).await?;
    Ok(json_response(&json!({})))
}

async fn scrape(State(shared): Server) -> Answer<Response> {
    let render = move || metrics::render(&shared).map_err(Failure::internal);
    let text = offload(true, render).await?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response())
}
