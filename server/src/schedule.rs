//! When a request runs: its priority, its deadline, and whether it is let in at all.
//!
//! On the wire a priority is a *level*, as in Triton: 1 is the most urgent, and higher levels are
//! less so. The host counts the other way.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use tindra::RunOptions;

use crate::failure::{Answer, Failure};
use crate::proto::{DynamicBatching, QueuePolicy};
use crate::shared::lock;

/// So that level 1 overtakes requests that give none, and higher levels give way to them.
const DEFAULT_LEVEL: u64 = 2;

/// What a request asks for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Schedule {
    level: Option<u64>,
    /// From its arrival. A model's configuration may override it.
    timeout: Option<Duration>,
    /// When a gRPC client gives up.
    call_deadline: Option<Instant>,
}

impl Schedule {
    pub(crate) fn from_headers(headers: &HeaderMap, arrival: Instant) -> Answer<Self> {
        let text = |name| Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()));
        let number = |name| {
            let parse = |text: std::borrow::Cow<'_, str>| {
                let problem = || format!("the header {name} is {text:?}, not a whole number");
                let parsed = text.trim().parse::<u64>();
                parsed.map_err(|_| Failure::invalid(problem()))
            };
            text(name).map(parse).transpose()
        };
        let call_timeout = text("grpc-timeout").and_then(|text| grpc_timeout(&text));
        let schedule = Self {
            call_deadline: call_timeout.and_then(|timeout| arrival.checked_add(timeout)),
            ..Self::default()
        };
        let micros = number("x-timeout-ms")?.map(|millis| millis.saturating_mul(1000));
        Ok(schedule.with(number("x-priority")?, micros))
    }

    /// Overrides what is given. In both, 0 stands for the default.
    pub(crate) fn with(self, level: Option<u64>, timeout_micros: Option<u64>) -> Self {
        let timeout = timeout_micros.filter(|&micros| micros > 0);
        Self {
            level: level.filter(|&level| level > 0).or(self.level),
            timeout: timeout.map(Duration::from_micros).or(self.timeout),
            ..self
        }
    }
}

/// Up to eight digits, and a letter for the unit.
fn grpc_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

/// Lets one model's requests in.
///
/// The host's own queue has one limit for all, so bulk requests that filled it would shut urgent
/// ones out. Here a request is only ever refused because of those that would run before it.
pub(crate) struct Admission {
    default_level: u64,
    policies: DynamicBatching,
    most_open: usize,
    /// How many requests of each level are running or waiting.
    open: Arc<OpenCounts>,
}

type OpenCounts = Mutex<BTreeMap<u64, usize>>;

/// A request's place, until it is dropped.
pub(crate) struct Admitted {
    open: Arc<OpenCounts>,
    level: u64,
    pub(crate) deadline: Option<Instant>,
    pub(crate) options: RunOptions,
}

impl Admitted {
    pub(crate) fn is_urgent(&self) -> bool {
        self.level < DEFAULT_LEVEL
    }
}

impl Admission {
    pub(crate) fn new(level: Option<u32>, policies: DynamicBatching, most_open: usize) -> Self {
        let configured = Some(policies.default_priority_level).filter(|&level| level > 0);
        Self {
            default_level: level.map(u64::from).or(configured).unwrap_or(DEFAULT_LEVEL),
            policies,
            most_open,
            open: Arc::default(),
        }
    }

    /// `queued` tells how many requests wait for this model on its host.
    pub(crate) fn admit(
        &self,
        schedule: Schedule,
        arrival: Instant,
        queued: impl FnOnce() -> usize,
    ) -> Answer<Admitted> {
        let level = schedule.level.unwrap_or(self.default_level);
        let own_policy = self.policies.priority_queue_policy.get(&level);
        let policy = own_policy.or(self.policies.default_queue_policy.as_ref());
        let policy = policy.copied().unwrap_or_default();

        let mut open = lock(&self.open);
        let ahead: usize = open.range(..=level).map(|(_, count)| count).sum();
        let most_queued = policy.max_queue_size as usize;
        let is_queue_full = most_queued > 0 && ahead >= most_queued && queued() >= most_queued;
        if is_queue_full || ahead >= self.most_open.max(most_queued) {
            return Err(Failure::overloaded(format_args!(
                "the model has {ahead} requests ahead of this one; try again later"
            )));
        }
        *open.entry(level).or_default() += 1;
        drop(open);

        let steps_down = i32::try_from(level).unwrap_or(i32::MAX);
        let mut options = RunOptions::new()
            .with_priority(DEFAULT_LEVEL as i32 - steps_down)
            .with_wait_for_room(true);
        let expiry = timeout(schedule, policy).and_then(|timeout| arrival.checked_add(timeout));
        let deadline = expiry.into_iter().chain(schedule.call_deadline).min();
        if let Some(deadline) = deadline {
            options = options.with_deadline(deadline);
        }
        Ok(Admitted {
            open: self.open.clone(),
            level,
            deadline,
            options,
        })
    }
}

/// A request may shorten a configured timeout if the configuration allows it, but never lengthen
/// it.
fn timeout(schedule: Schedule, policy: QueuePolicy) -> Option<Duration> {
    let configured = Duration::from_micros(policy.default_timeout_microseconds);
    match schedule.timeout {
        own if configured.is_zero() => own,
        Some(own) if policy.allow_timeout_override => Some(own.min(configured)),
        _ => Some(configured),
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        let mut open = lock(&self.open);
        match open.get_mut(&self.level) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = open.remove(&self.level),
        }
    }
}
