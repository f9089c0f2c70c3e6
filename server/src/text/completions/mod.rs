//! OpenAI's `/v1/chat/completions` and `/v1/completions`.

mod reply;
mod request;

use std::convert::Infallible;
use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use reply::Reply;
use request::{Completion, Prompt};
use tindra_text::{Generation, Generator, Piece};

use super::{choose, tokenize};
use crate::failure::{Answer, Failure};
use crate::net::{Arrival, body};
use crate::repository::ServedModel;
use crate::rest::{Server, json_response, parse_json};
use crate::schedule::Admitted;
use crate::shared::Shared;
use crate::statistics::Record;

/// It has room for the longest prompt that can be tokenized, even with every character escaped.
const LARGEST_BODY: usize = 8 << 20;
/// Parsed JSON takes up to so many times the bytes of its text.
const PARSED_FACTOR: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Chat,
    Plain,
}

/// A generation that has its first piece. Dropping it cancels the rest.
struct Answering {
    first: Option<Piece>,
    generation: Generation,
    reply: Reply,
    _place: Admitted,
}

pub(crate) async fn chat(
    State(shared): Server,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Answer<Response> {
    complete(&shared, &arrival, request, Route::Chat).await
}

pub(crate) async fn plain(
    State(shared): Server,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Answer<Response> {
    complete(&shared, &arrival, request, Route::Plain).await
}

async fn complete(
    shared: &Arc<Shared>,
    arrival: &Arrival,
    request: Request,
    route: Route,
) -> Answer<Response> {
    let body = body::read(shared, request, &arrival.charge).await?;
    if body.len() > LARGEST_BODY {
        let problem = format!(
            "the body has {} bytes, and this route takes {LARGEST_BODY}",
            body.len()
        );
        return Err(Failure::too_large(problem));
    }
    arrival.charge.add(body.len() * PARSED_FACTOR)?;
    let completion = Completion::parse(parse_json(body).await?, route)?;
    let (is_streamed, streams_usage) = (completion.is_streamed, completion.streams_usage);
    let (served, generator) = choose::<Generator>(&shared.repository, completion.model.as_deref())?;

    // The status waits for the first token, so that it can tell of a deadline or an overload.
    let mut record = served.statistics.begin(arrival.time);
    let starting = Answering::start(shared, arrival, &served, generator, completion, route);
    let mut answering = match record.run(1, starting).await {
        Ok(answering) => answering,
        Err(failure) => return record.finish(Err(failure)),
    };
    if is_streamed {
        return Ok(event_stream(answering, record, streams_usage));
    }
    let answer = answering.whole().await;
    record.extend_run();
    record.finish(answer)
}

impl Answering {
    async fn start(
        shared: &Shared,
        arrival: &Arrival,
        served: &ServedModel,
        generator: Generator,
        completion: Completion,
        route: Route,
    ) -> Answer<Self> {
        let admitted = served.admit(
            arrival.schedule.with(completion.priority, None),
            arrival.time,
        )?;
        // Compiling a schema takes as long as tokenizing a long text.
        let bytes = if completion.has_schema {
            usize::MAX
        } else {
            completion.prompt.bytes()
        };
        let (run, name) = (admitted.options.clone(), served.name.clone());
        let begin = move |_| {
            let prompt = match completion.prompt {
                Prompt::Chat(messages) => generator.tokenize_chat(&messages)?,
                Prompt::Text(text) => generator.tokenize(&text)?,
                Prompt::Tokens(tokens) => tokens,
            };
            let reply = Reply::new(route, &name, prompt.len());
            Ok((
                generator.generate(prompt, &completion.options, &run)?,
                reply,
            ))
        };
        let (mut generation, reply) = tokenize(shared, &admitted, bytes, begin).await?;
        Ok(Self {
            first: generation.next_async().await.transpose()?,
            generation,
            reply,
            _place: admitted,
        })
    }

    async fn next(&mut self) -> Answer<Option<Piece>> {
        let piece = match self.first.take() {
            Some(first) => Some(first),
            None => self.generation.next_async().await.transpose()?,
        };
        Ok(piece.inspect(|piece| self.reply.count(piece)))
    }

    async fn whole(&mut self) -> Answer<Response> {
        let mut text = String::new();
        while let Some(piece) = self.next().await? {
            text += &piece.text;
        }
        Ok(json_response(&self.reply.whole(&text)))
    }
}

/// Server-sent events, one for each token. JSON has no line ends, so no text can end an event.
fn event_stream(answering: Answering, record: Record, streams_usage: bool) -> Response {
    let event = |data: serde_json::Value| format!("data: {data}\n\n");
    let next = move |open: Option<(Answering, Record)>| async move {
        let (mut answering, mut record) = open?;
        let ending = match answering.next().await {
            Ok(Some(piece)) => {
                let chunk = event(answering.reply.chunk(&piece.text));
                return Some((Ok::<_, Infallible>(chunk), Some((answering, record))));
            }
            Ok(None) if streams_usage => Ok(event(answering.reply.usage_chunk())),
            Ok(None) => Ok(String::new()),
            Err(failure) => Err(failure),
        };
        record.extend_run();
        let ending = record
            .finish(ending)
            .unwrap_or_else(|failure| event(failure.for_openai()));
        Some((Ok(ending + "data: [DONE]\n\n"), None))
    };
    let events = futures_util::stream::unfold(Some((answering, record)), next);
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/event-stream"),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        // nginx would hold the events back.
        ("x-accel-buffering", "no"),
    ];
    (headers, Body::from_stream(events)).into_response()
}
