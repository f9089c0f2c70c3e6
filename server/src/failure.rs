//! Why a request was not answered, and how each protocol says so.

use std::fmt;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tindra::{backend, ir, runtime};
use tonic::Code;

/// A message may quote the request, so it is cut to this many bytes.
const LONGEST_MESSAGE: usize = 1500;

pub(crate) type Answer<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

/// The protocols differ in how they write an error.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    Inference,
    Grpc,
    OpenAi,
    Tei,
}

/// Returns a failure with status 400 unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::failure::Failure::invalid(format!($($message)*)));
        }
    };
}
pub(crate) use require;

impl Failure {
    pub(crate) fn new(status: StatusCode, message: impl fmt::Display) -> Self {
        let mut message = message.to_string();
        if message.len() > LONGEST_MESSAGE {
            message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
            message.push('…');
        }
        Self { status, message }
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn not_found(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn too_large(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub(crate) fn overloaded(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub(crate) fn internal(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// Says which part of the request is at fault.
    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        Self::new(self.status, format_args!("{place}: {}", self.message))
    }

    pub(crate) fn for_openai(&self) -> serde_json::Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": null, "code": null}})
    }

    pub(crate) fn render(self, dialect: Dialect) -> Response {
        let Self { status, message } = &self;
        let is_clients = status.is_client_error();
        let is_overload = *status == StatusCode::TOO_MANY_REQUESTS;
        let body = match dialect {
            Dialect::Grpc => return tonic::Status::from(self).into_http::<Body>(),
            Dialect::Inference => json!({"error": message}),
            Dialect::OpenAi => self.for_openai(),
            Dialect::Tei => {
                let kind = match (is_overload, is_clients) {
                    (true, _) => "Overloaded",
                    (false, true) => "Validation",
                    (false, false) => "Backend",
                };
                json!({"error": message, "error_type": kind})
            }
        };
        let mut response = crate::rest::json_response(&body);
        *response.status_mut() = *status;
        let advice = match *status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER.as_str(), "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE.as_str(), "Bearer")),
            // OpenAI's client would try twice more, although the time is up.
            StatusCode::GATEWAY_TIMEOUT => Some(("x-should-retry", "false")),
            _ => None,
        };
        if let Some((name, value)) = advice {
            let value = HeaderValue::from_static(value);
            response.headers_mut().insert(name, value);
        }
        response
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// A route does not know its dialect, so its failure travels in the response, to be
/// [rendered](Failure::render) on the way out.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}

impl From<Failure> for tonic::Status {
    fn from(failure: Failure) -> Self {
        let code = match failure.status {
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::FORBIDDEN => Code::PermissionDenied,
            StatusCode::NOT_FOUND => Code::NotFound,
            StatusCode::PAYLOAD_TOO_LARGE | StatusCode::TOO_MANY_REQUESTS => {
                Code::ResourceExhausted
            }
            StatusCode::REQUEST_TIMEOUT | StatusCode::GATEWAY_TIMEOUT => Code::DeadlineExceeded,
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            status if status.is_client_error() => Code::InvalidArgument,
            _ => Code::Internal,
        };
        Self::new(code, failure.message)
    }
}

fn status_of_ir(error: &ir::Error) -> StatusCode {
    match error {
        ir::Error::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
        ir::Error::Read(_) => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    }
}

impl From<ir::Error> for Failure {
    fn from(error: ir::Error) -> Self {
        Self::new(status_of_ir(&error), error)
    }
}

impl From<runtime::Error> for Failure {
    fn from(error: runtime::Error) -> Self {
        use runtime::Error as E;
        let status = match &error {
            // An operator that refuses its operands, such as an index out of range, blames the
            // input.
            E::Ir(cause)
            | E::Device {
                cause: backend::Error::Ir(cause),
                ..
            } => status_of_ir(cause),
            E::FoldedInput(_) | E::NoOutput { .. } | E::Unsupported(_) => StatusCode::BAD_REQUEST,
            E::OutOfMemory { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            E::QueueFull => StatusCode::TOO_MANY_REQUESTS,
            E::Timeout => StatusCode::GATEWAY_TIMEOUT,
            E::ShutDown => StatusCode::SERVICE_UNAVAILABLE,
            _ if error.is_lost_device() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<tindra::Error> for Failure {
    fn from(error: tindra::Error) -> Self {
        match error {
            tindra::Error::Runtime(error) => error.into(),
            tindra::Error::Ir(error) => error.into(),
            tindra::Error::Disagreement { .. } => Self::invalid(error),
            _ => Self::internal(error),
        }
    }
}

impl From<tindra_text::Error> for Failure {
    fn from(error: tindra_text::Error) -> Self {
        match error {
            tindra_text::Error::Model(error) => error.into(),
            tindra_text::Error::Input(_) => Self::invalid(error),
            _ => Self::internal(error),
        }
    }
}
