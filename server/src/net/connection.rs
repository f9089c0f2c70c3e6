//! One connection, in HTTP/1.1 or HTTP/2, and when it is closed.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;

use super::front::Front;
use crate::shared::{Phase, lock};

/// A connection with no request is closed after this long. Proxies keep theirs for 60 seconds, and
/// should be the ones to close.
const IDLE_LIMIT: Duration = Duration::from_secs(75);
/// When the server drains, a request that is on its way gets this long to arrive.
const LAST_CALL: Duration = Duration::from_millis(250);
/// How long a client gets to acknowledge that an idle connection is closing.
const FAREWELL: Duration = Duration::from_secs(1);
const MOST_HEADER_BYTES: usize = 64 << 10;
const MOST_STREAMS: u32 = 1024;

/// What a connection is doing.
struct Activity {
    open_requests: usize,
    /// When it is closed, unless a request is open.
    expiry: Instant,
    /// Until when the answers that it has been given may take to be sent.
    sending_until: Instant,
}

/// Keeps a connection from expiring.
pub(super) struct OpenRequest {
    activity: Arc<Mutex<Activity>>,
    patience: Duration,
}

impl OpenRequest {
    fn new(activity: &Arc<Mutex<Activity>>, patience: Duration) -> Self {
        lock(activity).open_requests += 1;
        let activity = activity.clone();
        Self { activity, patience }
    }

    /// Gives the client so many times the server's patience to read an answer.
    pub(super) fn allow_sending(&self, times: usize) {
        let allowed = self.patience.saturating_mul(times as u32);
        let mut activity = lock(&self.activity);
        if let Some(until) = Instant::now().checked_add(allowed) {
            activity.sending_until = activity.sending_until.max(until);
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut activity = lock(&self.activity);
        activity.open_requests -= 1;
        activity.expiry = Instant::now() + IDLE_LIMIT;
    }
}

pub(super) async fn serve(stream: TcpStream, tls: Option<TlsAcceptor>, front: Arc<Front>) {
    // Otherwise the end of an answer waits for the client to acknowledge its start.
    _ = stream.set_nodelay(true);
    let Some(tls) = tls else {
        return serve_http(stream, front).await;
    };
    if let Ok(Ok(stream)) = timeout(front.shared.limits.patience, tls.accept(stream)).await {
        serve_http(stream, front).await;
    }
}

async fn serve_http(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, front: Arc<Front>) {
    let shared = front.shared.clone();
    let patience = shared.limits.patience.min(IDLE_LIMIT);
    let activity = Arc::new(Mutex::new(Activity {
        open_requests: 0,
        expiry: Instant::now() + patience,
        sending_until: Instant::now(),
    }));
    let service = service_fn(|request| {
        let open = OpenRequest::new(&activity, patience);
        let front = front.clone();
        async move { Ok::<_, Infallible>(front.answer(request, open).await) }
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
        () = expired(&activity) => {}
        () = draining => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = finished(&activity) => {}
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

/// Ends when the connection has had no request for too long.
async fn expired(activity: &Mutex<Activity>) {
    loop {
        let next_look = match &*lock(activity) {
            activity if activity.open_requests > 0 => Instant::now() + IDLE_LIMIT,
            activity => activity.expiry.max(activity.sending_until),
        };
        if next_look <= Instant::now() {
            return;
        }
        sleep_until(next_look).await;
    }
}

/// Ends when a connection that is closing has had time to send everything.
async fn finished(activity: &Mutex<Activity>) {
    let mut was_done = false;
    loop {
        let is_done = {
            let activity = lock(activity);
            activity.open_requests == 0 && activity.sending_until <= Instant::now()
        };
        if is_done && was_done {
            return;
        }
        was_done = is_done;
        sleep(FAREWELL).await;
    }
}
