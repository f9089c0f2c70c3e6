//! One connection, in HTTP/1.1 or HTTP/2, and when it is closed.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::activity::{Activity, IDLE_LIMIT};
use super::front::Front;
use crate::shared::Phase;

/// When the server drains, a request that is on its way gets this long to arrive.
const LAST_CALL: Duration = Duration::from_millis(250);
const MOST_HEADER_BYTES: usize = 64 << 10;
const MOST_STREAMS: u32 = 1024;

/// Whether a connection is within the server's limit on them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Admitted,
    /// It may only ask about health.
    Surplus,
}

pub(super) async fn serve(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    front: Arc<Front>,
    standing: Standing,
) {
    // Otherwise the end of an answer waits for the client to acknowledge its start.
    _ = stream.set_nodelay(true);
    let Some(tls) = tls else {
        return serve_http(stream, front, standing).await;
    };
    if let Ok(Ok(stream)) = timeout(front.shared.limits.patience, tls.accept(stream)).await {
        serve_http(stream, front, standing).await;
    }
}

async fn serve_http(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    front: Arc<Front>,
    standing: Standing,
) {
    let shared = front.shared.clone();
    let patience = shared.limits.patience;
    let activity = Activity::new(patience);
    let service = service_fn(|request| {
        let open = activity.open_request();
        let front = front.clone();
        async move { Ok::<_, Infallible>(front.answer(request, open, standing).await) }
    });
    let protocols = protocols(patience);
    let mut connection = pin!(protocols.serve_connection(TokioIo::new(io), service));

    let draining = async {
        shared.reached(Phase::Draining).await;
        sleep(LAST_CALL).await;
    };
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = activity.stalled() => return,
        () = activity.expired() => {}
        () = draining => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = activity.stalled() => {}
        () = activity.finished() => {}
    }
}

fn protocols(patience: Duration) -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .header_read_timeout(None)
        .max_buf_size(4 * MOST_HEADER_BYTES);
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_header_list_size(MOST_HEADER_BYTES as u32)
        .max_concurrent_streams(MOST_STREAMS)
        // A client that has vanished sends no reset, so its requests are cancelled by a ping.
        .keep_alive_interval(IDLE_LIMIT)
        .keep_alive_timeout(patience);
    builder
}
