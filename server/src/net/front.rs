//! The first and the last thing that happens to each request.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Version, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use subtle::ConstantTimeEq;
use tower_service::Service;

use super::activity::OpenRequest;
use super::body::RequestBody;
use super::budget::Charge;
use super::connection::Standing;
use super::response::ResponseBody;
use crate::failure::{Answer, Dialect, Failure};
use crate::schedule::Schedule;
use crate::shared::Shared;
use crate::{grpc, rest};

/// What a request costs beside its body.
pub(crate) const REQUEST_OVERHEAD: usize = 4096;

/// The routes that probes call, which need no token and are never refused for load.
const HEALTH_ROUTES: [&str; 7] = [
    "/health",
    "/v2/health/live",
    "/v2/health/ready",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
];
const STREAMING_ROUTE: &str = "/inference.GRPCInferenceService/ModelStreamInfer";

/// What is known of a request before its body. Routes find it among the request's extensions.
#[derive(Clone)]
pub(crate) struct Arrival {
    pub(crate) time: Instant,
    /// As the headers give it.
    pub(crate) schedule: Schedule,
    pub(crate) charge: Arc<Charge>,
}

pub(super) struct Front {
    pub(super) shared: Arc<Shared>,
    rest: Router,
    grpc: Router,
}

impl Front {
    pub(super) async fn new(shared: &Arc<Shared>) -> Self {
        Self {
            shared: shared.clone(),
            rest: rest::router(shared),
            grpc: grpc::router(shared).await,
        }
    }

    pub(super) async fn answer(
        &self,
        request: Request<Incoming>,
        open: OpenRequest,
        standing: Standing,
    ) -> Response<ResponseBody> {
        let start = Instant::now();
        let dialect = dialect(&request);
        let is_http1 = request.version() < Version::HTTP_2;
        let uri = request.uri().clone();

        let mut response = match self.route(request, dialect, standing, start).await {
            Ok(response) => response,
            Err(failure) => {
                if failure.status == StatusCode::INTERNAL_SERVER_ERROR {
                    tracing::error!(
                        path = uri.path(),
                        problem = failure.message,
                        "request failed"
                    );
                }
                failure.render(dialect)
            }
        };
        let status = response.status().as_u16();
        if dialect != Dialect::Grpc {
            self.shared.responses.count(status);
        }
        let seconds = start.elapsed().as_secs_f64();
        tracing::debug!(path = uri.path(), status, seconds, "answered");

        // A client that leaves now cannot be caught halfway when the connection is closed.
        if is_http1 && (self.shared.is_leaving() || standing == Standing::Surplus) {
            let close = HeaderValue::from_static("close");
            response.headers_mut().insert(header::CONNECTION, close);
        }
        response.map(|inner| ResponseBody::new(inner, self.shared.budget.clone(), open))
    }

    async fn route(
        &self,
        request: Request<Incoming>,
        dialect: Dialect,
        standing: Standing,
        time: Instant,
    ) -> Answer<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let path = head.uri.path();
        let charge = Arc::new(self.shared.budget.open());
        let patience = Some(self.shared.limits.patience).filter(|_| path != STREAMING_ROUTE);
        let is_http1 = head.version < Version::HTTP_2;
        let body = RequestBody::new(body, charge.clone(), patience, is_http1);
        if !HEALTH_ROUTES.contains(&path) {
            self.check_token(&head.headers)?;
        }
        // An autoscaler needs the metrics most when the server is full.
        if !HEALTH_ROUTES.contains(&path) && path != "/metrics" {
            if standing == Standing::Surplus {
                let problem = "the server has as many connections as it may; try again later";
                return Err(Failure::overloaded(problem));
            }
            charge.add(REQUEST_OVERHEAD)?;
        }
        let schedule = Schedule::from_headers(&head.headers, time)?;
        head.extensions.insert(Arrival {
            time,
            schedule,
            charge,
        });

        let (router, body) = match dialect {
            Dialect::Grpc => (&self.grpc, Body::new(body.map_err(tonic::Status::from))),
            _ => (&self.rest, Body::new(body)),
        };
        let Ok(mut response) = router.clone().call(Request::from_parts(head, body)).await;
        match response.extensions_mut().remove::<Failure>() {
            Some(failure) => Err(failure),
            None => Ok(response),
        }
    }

    fn check_token(&self, headers: &HeaderMap) -> Answer<()> {
        let Some(token) = &self.shared.token else {
            return Ok(());
        };
        let credentials = headers.get(header::AUTHORIZATION);
        let given = credentials.and_then(|value| value.to_str().ok()?.split_once(' '));
        let is_right = given.is_some_and(|(scheme, given)| {
            let is_same: bool = given.trim().as_bytes().ct_eq(token.as_bytes()).into();
            is_same && scheme.eq_ignore_ascii_case("bearer")
        });
        if is_right {
            return Ok(());
        }
        let problem = "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`";
        Err(Failure::new(StatusCode::UNAUTHORIZED, problem))
    }
}

fn dialect<B>(request: &Request<B>) -> Dialect {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let is_grpc = content_type.is_some_and(|x| x.as_bytes().starts_with(b"application/grpc"));
    match request.uri().path() {
        _ if is_grpc && request.version() == Version::HTTP_2 => Dialect::Grpc,
        "/embed" | "/rerank" | "/info" => Dialect::Tei,
        path if path.starts_with("/v1/") => Dialect::OpenAi,
        _ => Dialect::Inference,
    }
}
