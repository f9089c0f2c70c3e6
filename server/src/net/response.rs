//! An answer on its way out. Its bytes are counted until the client has taken them.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::activity::{OpenRequest, PROGRESS_BYTES, Unsent};
use super::budget::{Budget, Charge};

pub(super) struct ResponseBody {
    inner: axum::body::Body,
    budget: Arc<Budget>,
    request: OpenRequest,
    /// What is left of the last frame, with the charge for all of it. A large frame goes out in
    /// pieces, so that the client's progress shows.
    rest: Option<(Bytes, Arc<Charge>)>,
}

/// The connection drops it once it has been written.
struct Piece {
    bytes: Bytes,
    _charge: Arc<Charge>,
    _unsent: Unsent,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl ResponseBody {
    pub(super) fn new(inner: axum::body::Body, budget: Arc<Budget>, request: OpenRequest) -> Self {
        Self {
            inner,
            budget,
            request,
            rest: None,
        }
    }

    fn next_piece(&mut self, mut rest: Bytes, charge: Arc<Charge>) -> Bytes {
        let bytes = rest.split_to(rest.len().min(PROGRESS_BYTES));
        if !rest.is_empty() {
            self.rest = Some((rest, charge.clone()));
        }
        Bytes::from_owner(Piece {
            _charge: charge,
            _unsent: self.request.sending(bytes.len()),
            bytes,
        })
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if let Some((rest, charge)) = self.rest.take() {
            return Poll::Ready(Some(Ok(Frame::data(self.next_piece(rest, charge)))));
        }
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(task));
        let begin = |bytes: Bytes| {
            let charge = self.budget.open();
            charge.note(bytes.len());
            self.next_piece(bytes, Arc::new(charge))
        };
        Poll::Ready(frame.map(|frame| frame.map(|frame| frame.map_data(begin))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_none() && self.inner.is_end_stream()
    }

    /// It is asked only before the first frame.
    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
