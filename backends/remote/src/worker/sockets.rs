//! Accepting connections, and closing those that fall silent.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, Sleep, sleep};
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::{Connected, TcpIncoming};

/// How long to wait after a connection could not be accepted.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// Silence is counted in so many periods, each of which starts when the last is noticed to have
/// ended. If it is this process that was paused, that is then not held against the client.
const SILENT_PERIODS: u32 = 4;

/// The connections that clients make. Each fails once it has been silent for `patience`.
pub fn accept(
    listener: TcpListener,
    patience: Duration,
) -> impl Stream<Item = Result<WatchedSocket, Infallible>> {
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let sockets = incoming.then(|accepted| async {
        // Without a file descriptor to spare, the connection stays in the backlog and the next try
        // would fail at once.
        if accepted.is_err() {
            sleep(ACCEPT_PAUSE).await;
        }
        accepted.ok()
    });
    sockets.filter_map(move |socket| Some(Ok(WatchedSocket::new(socket?, patience))))
}

/// HTTP/2's pings find a dead client only after the handshake. This also finds one that never
/// begins it. Any other client is never silent for long, because it answers the pings.
pub struct WatchedSocket {
    socket: TcpStream,
    period: Duration,
    timer: Pin<Box<Sleep>>,
    last_heard: Instant,
    silent_periods: u32,
}

impl WatchedSocket {
    fn new(socket: TcpStream, patience: Duration) -> Self {
        let period = patience / SILENT_PERIODS;
        Self {
            socket,
            period,
            timer: Box::pin(sleep(period)),
            last_heard: Instant::now(),
            silent_periods: 0,
        }
    }

    /// Ready once the client has been silent for too long.
    fn poll_silence(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        while self.silent_periods < SILENT_PERIODS {
            ready!(self.timer.as_mut().poll(cx));
            // The timer is not moved for each read, so it may ring within the first period.
            let now = Instant::now();
            let mut next = self.last_heard + self.period;
            if next <= now {
                self.silent_periods += 1;
                next = now + self.period;
            }
            self.timer.as_mut().reset(next);
        }
        Poll::Ready(io::Error::new(
            io::ErrorKind::TimedOut,
            "the client is silent",
        ))
    }
}

impl AsyncRead for WatchedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.socket).poll_read(cx, buffer);
        if read.is_pending() {
            return self.poll_silence(cx).map(Err);
        }
        self.last_heard = Instant::now();
        self.silent_periods = 0;
        read
    }
}

impl AsyncWrite for WatchedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

impl Connected for WatchedSocket {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}
