//! What a connection is doing, from which follows when it is closed.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::shared::lock;

/// A client must send or take this much within the server's patience.
pub(super) const PROGRESS_BYTES: usize = 256 << 10;
/// A connection with no request is closed after this long. Proxies keep theirs for 60 seconds, and
/// should be the ones to close.
pub(super) const IDLE_LIMIT: Duration = Duration::from_secs(75);
/// How long a client gets to acknowledge that an idle connection is closing.
const FAREWELL: Duration = Duration::from_secs(1);

pub(super) struct Activity {
    patience: Duration,
    state: Mutex<State>,
}

struct State {
    open_requests: usize,
    /// When the connection expires, if it stays without requests.
    expiry: Instant,
    /// The bytes of answers that the client has yet to take.
    unsent: usize,
    /// When it last made progress in taking them, and how many it has taken since.
    progressed: Instant,
    sent_since: usize,
}

impl State {
    fn is_idle(&self) -> bool {
        self.open_requests == 0 && self.unsent == 0
    }
}

/// Keeps a connection from expiring.
pub(super) struct OpenRequest(Arc<Activity>);

/// Bytes of an answer, which count as taken when this is dropped.
pub(super) struct Unsent(Arc<Activity>, usize);

impl Activity {
    pub(super) fn new(patience: Duration) -> Arc<Self> {
        let state = Mutex::new(State {
            open_requests: 0,
            expiry: Instant::now() + patience.min(IDLE_LIMIT),
            unsent: 0,
            progressed: Instant::now(),
            sent_since: 0,
        });
        Arc::new(Self { patience, state })
    }

    pub(super) fn open_request(self: &Arc<Self>) -> OpenRequest {
        lock(&self.state).open_requests += 1;
        OpenRequest(self.clone())
    }

    /// Looks now and then, which costs less than a timer for each request.
    async fn until(&self, holds: impl Fn(&State) -> bool) {
        while !holds(&lock(&self.state)) {
            sleep(self.patience.min(IDLE_LIMIT) / 4).await;
        }
    }

    /// Ends when there has been no request for too long.
    pub(super) async fn expired(&self) {
        self.until(|state| state.is_idle() && state.expiry <= Instant::now())
            .await;
    }

    /// Ends when the client is too slow to take its answers.
    pub(super) async fn stalled(&self) {
        self.until(|state| state.unsent > 0 && state.progressed.elapsed() > self.patience)
            .await;
    }

    /// Ends when a connection that is closing has had time to send everything.
    pub(super) async fn finished(&self) {
        let mut was_idle = false;
        loop {
            let is_idle = lock(&self.state).is_idle();
            if is_idle && was_idle {
                return;
            }
            was_idle = is_idle;
            sleep(FAREWELL).await;
        }
    }
}

impl OpenRequest {
    pub(super) fn sending(&self, bytes: usize) -> Unsent {
        let mut state = lock(&self.0.state);
        if state.unsent == 0 {
            state.progressed = Instant::now();
        }
        state.unsent += bytes;
        Unsent(self.0.clone(), bytes)
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.open_requests -= 1;
        state.expiry = Instant::now() + IDLE_LIMIT;
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.unsent -= self.1;
        state.sent_since += self.1;
        if state.sent_since >= PROGRESS_BYTES {
            state.sent_since = 0;
            state.progressed = Instant::now();
        }
    }
}
