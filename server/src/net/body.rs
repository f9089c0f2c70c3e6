//! A request's body, which is held to the limits on its way in.

use std::io::Read;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::Sleep;

use super::activity::PROGRESS_BYTES;
use super::budget::Charge;
use crate::failure::{Answer, Failure};
use crate::shared::{Shared, offload};

/// How long the rest of a refused body is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);

/// A request's body, which is charged for as it arrives.
pub(super) struct RequestBody {
    /// Taken only when this is dropped.
    inner: Option<Incoming>,
    charge: Arc<Charge>,
    /// `None` for a stream of requests, which may pause between them.
    patience: Option<Duration>,
    /// Runs from the first wait since the client last made progress.
    timer: Option<Pin<Box<Sleep>>>,
    bytes_since_timer: usize,
    lingers: bool,
}

impl RequestBody {
    pub(super) fn new(
        inner: Incoming,
        charge: Arc<Charge>,
        patience: Option<Duration>,
        is_http1: bool,
    ) -> Self {
        Self {
            inner: Some(inner),
            charge,
            patience,
            timer: None,
            bytes_since_timer: 0,
            lingers: is_http1,
        }
    }

    fn poll_patience(&mut self, task: &mut Context<'_>) -> Poll<Failure> {
        let Some(patience) = self.patience else {
            return Poll::Pending;
        };
        let start = || Box::pin(tokio::time::sleep(patience));
        ready!(self.timer.get_or_insert_with(start).as_mut().poll(task));
        self.lingers = false;
        let problem = "the request's body came too slowly";
        Poll::Ready(Failure::new(StatusCode::REQUEST_TIMEOUT, problem))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
    ) -> Poll<Option<Answer<Frame<Bytes>>>> {
        let Some(inner) = &mut self.inner else {
            return Poll::Ready(None);
        };
        let frame = match Pin::new(inner).poll_frame(task) {
            Poll::Pending => return self.poll_patience(task).map(|late| Some(Err(late))),
            Poll::Ready(Some(Ok(frame))) => frame,
            Poll::Ready(end) => {
                self.lingers = false;
                let broken = |error| Failure::invalid(format_args!("the body broke off: {error}"));
                return Poll::Ready(end.map(|end| end.map_err(broken)));
            }
        };
        let bytes = frame.data_ref().map_or(0, Bytes::len);
        self.bytes_since_timer += bytes;
        if self.bytes_since_timer >= PROGRESS_BYTES {
            self.bytes_since_timer = 0;
            self.timer = None;
        }
        Poll::Ready(Some(self.charge.add(bytes).map(|()| frame)))
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

/// Most clients read no answer until they have sent everything. If we closed the connection
/// instead of reading on, they would see a reset rather than the reason for a refusal.
impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Some(mut rest) = self.inner.take()
            && self.lingers
            && !rest.is_end_stream()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let discard = async move { while let Some(Ok(_)) = rest.frame().await {} };
            runtime.spawn(tokio::time::timeout(LINGER, discard));
        }
    }
}

fn too_large(limit: usize) -> Failure {
    Failure::too_large(format_args!("the body exceeds the limit of {limit} bytes"))
}

/// A request's whole body, decompressed.
pub(crate) async fn read(shared: &Shared, request: Request, charge: &Arc<Charge>) -> Answer<Bytes> {
    let limit = shared.limits.body_bytes;
    let encoding = request.headers().get(header::CONTENT_ENCODING);
    let encoding = encoding.map(|name| String::from_utf8_lossy(name.as_bytes()).to_lowercase());
    let is_gzip = match encoding.as_deref().map(str::trim) {
        None | Some("identity" | "") => return collect(request.into_body(), limit).await,
        Some("gzip" | "x-gzip") => true,
        Some("deflate") => false,
        Some(other) => {
            let problem = format!("the encoding {other:?} is not supported; use gzip or deflate");
            return Err(Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, problem));
        }
    };
    let packed = collect(request.into_body(), limit).await?;
    let charge = charge.clone();
    offload(true, move || {
        if is_gzip {
            inflate(MultiGzDecoder::new(&packed[..]), limit, &charge)
        } else {
            inflate(ZlibDecoder::new(&packed[..]), limit, &charge)
        }
    })
    .await
}

async fn collect(mut body: axum::body::Body, limit: usize) -> Answer<Bytes> {
    let announced = body.size_hint().lower();
    if announced > limit as u64 {
        return Err(too_large(limit));
    }
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| match error.into_inner().downcast::<Failure>() {
            Ok(failure) => *failure,
            Err(error) => Failure::invalid(error),
        });
        let Ok(piece) = frame?.into_data() else {
            continue;
        };
        if whole.len() + piece.len() > limit {
            return Err(too_large(limit));
        }
        if whole.is_empty() && piece.len() as u64 == announced && announced > 0 {
            return Ok(piece);
        }
        whole.extend_from_slice(&piece);
    }
    Ok(whole.into())
}

fn inflate(mut decoder: impl Read, limit: usize, charge: &Charge) -> Answer<Bytes> {
    let mut whole = Vec::new();
    loop {
        let mut piece = decoder.by_ref().take(PROGRESS_BYTES as u64);
        let read = piece.read_to_end(&mut whole).map_err(|error| {
            Failure::invalid(format_args!("the body cannot be decompressed: {error}"))
        })?;
        if whole.len() > limit {
            return Err(too_large(limit));
        }
        if read == 0 {
            return Ok(whole.into());
        }
        charge.add(read)?;
    }
}
