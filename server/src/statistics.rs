//! What the server counts of each version of a model. The host counts the rest.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use axum::http::StatusCode;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::failure::Answer;
use crate::shared::lock;

/// How a request ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outcome {
    Succeeded,
    Invalid,
    Refused,
    TimedOut,
    Cancelled,
    Failed,
}

impl Outcome {
    pub(crate) const ALL: [(Self, &str); 6] = [
        (Self::Succeeded, "succeeded"),
        (Self::Invalid, "invalid"),
        (Self::Refused, "refused"),
        (Self::TimedOut, "timed_out"),
        (Self::Cancelled, "cancelled"),
        (Self::Failed, "failed"),
    ];

    fn of<T>(answer: &Answer<T>) -> Self {
        match answer.as_ref().map_err(|failure| failure.status) {
            Ok(_) => Self::Succeeded,
            Err(StatusCode::TOO_MANY_REQUESTS) => Self::Refused,
            Err(StatusCode::GATEWAY_TIMEOUT) => Self::TimedOut,
            Err(status) if status.is_client_error() => Self::Invalid,
            Err(_) => Self::Failed,
        }
    }
}

/// A number of requests, and their time in all.
#[derive(Clone, Copy, Default)]
pub(crate) struct Total {
    pub(crate) count: u64,
    pub(crate) time: Duration,
}

impl Total {
    fn add(&mut self, time: Duration) {
        self.count += 1;
        self.time = self.time.saturating_add(time);
    }
}

#[derive(Clone, Default)]
pub(crate) struct Counts {
    /// By [`Outcome`], from arrival to answer.
    pub(crate) outcomes: [Total; 6],
    /// Of the requests that succeeded: the time before they went to the host, and that after.
    pub(crate) reading: Duration,
    pub(crate) writing: Duration,
    pub(crate) rows: u64,
    pub(crate) last_success: Option<SystemTime>,
}

pub(crate) struct Statistics {
    counts: Mutex<Counts>,
    /// Of the requests that succeeded, from arrival to answer.
    pub(crate) durations: Histogram,
}

impl Default for Statistics {
    fn default() -> Self {
        Self {
            counts: Mutex::default(),
            // From 0.1 ms to nearly a minute.
            durations: Histogram::new(exponential_buckets(1e-4, 2.0, 20)),
        }
    }
}

impl Statistics {
    pub(crate) fn counts(&self) -> Counts {
        lock(&self.counts).clone()
    }

    pub(crate) fn begin(self: &Arc<Self>, arrival: Instant) -> Record {
        Record {
            statistics: self.clone(),
            outcome: Outcome::Cancelled,
            arrival,
            run: arrival..arrival,
            rows: 0,
        }
    }
}

/// One request, which is counted when this is dropped: as cancelled, unless it has been finished.
pub(crate) struct Record {
    statistics: Arc<Statistics>,
    outcome: Outcome,
    arrival: Instant,
    /// Its time on the host.
    run: std::ops::Range<Instant>,
    rows: usize,
}

impl Record {
    /// Waits for the host's part of the request.
    pub(crate) async fn run<T>(&mut self, rows: usize, run: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let result = run.await;
        self.run = start..Instant::now();
        self.rows = rows;
        result
    }

    /// For a request whose time on the host goes on after [`Self::run`].
    pub(crate) fn extend_run(&mut self) {
        self.run.end = Instant::now();
    }

    pub(crate) fn finish<T>(mut self, answer: Answer<T>) -> Answer<T> {
        self.outcome = Outcome::of(&answer);
        answer
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let now = Instant::now();
        let duration = now - self.arrival;
        let mut counts = lock(&self.statistics.counts);
        counts.outcomes[self.outcome as usize].add(duration);
        if self.outcome == Outcome::Succeeded {
            counts.reading += self.run.start - self.arrival;
            counts.writing += now - self.run.end;
            counts.rows += self.rows as u64;
            counts.last_success = Some(SystemTime::now());
            self.statistics.durations.observe(duration.as_secs_f64());
        }
    }
}
