//! Records the host's spans in Chrome's trace format. A span that a thread enters is drawn on that
//! thread's track. One that only lasts, as a request and its wait in the queue do, is drawn on a
//! track of its request's.

use std::fmt::Debug;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tracing::Subscriber;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

#[derive(Clone)]
pub struct Trace {
    start: Instant,
    events: Arc<Mutex<Vec<Value>>>,
}

struct Record {
    fields: Map<String, Value>,
    began: f64,
    thread: Option<u64>,
}

impl Trace {
    pub fn start() -> Result<Self> {
        let trace = Self {
            start: Instant::now(),
            events: Arc::default(),
        };
        tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(trace.clone()),
        )?;
        Ok(trace)
    }

    pub fn write(&self, writer: impl Write) -> Result<()> {
        let events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(serde_json::to_writer(writer, &*events)?)
    }

    fn microseconds(&self) -> f64 {
        1e6 * self.start.elapsed().as_secs_f64()
    }

    fn push(&self, event: Value) {
        self.events
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(event);
    }

    /// The number of this thread's track, which is named on first use.
    fn track(&self) -> u64 {
        static TRACKS: AtomicU64 = AtomicU64::new(0);
        thread_local!(static TRACK: std::cell::OnceCell<u64> = const { std::cell::OnceCell::new() });
        let open = || {
            let (track, thread) = (
                TRACKS.fetch_add(1, Ordering::Relaxed),
                std::thread::current(),
            );
            let args = json!({ "name": thread.name() });
            self.push(
                json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": args }),
            );
            track
        };
        TRACK.with(|track| *track.get_or_init(open))
    }
}

impl Visit for Record {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name().to_owned(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Trace {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut record = Record {
            fields: Map::new(),
            began: self.microseconds(),
            thread: None,
        };
        attributes.record(&mut record);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(record);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(record) = span.extensions_mut().get_mut::<Record>()
        {
            record.thread = Some(self.track());
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let ended = self.microseconds();
        let Some(span) = context.span(&id) else {
            return;
        };
        let Some(Record {
            fields,
            began,
            thread,
        }) = span.extensions_mut().remove()
        else {
            return;
        };
        let name = fields.get("name").cloned().unwrap_or(span.name().into());
        let mut event = json!({ "name": name, "cat": span.name(), "pid": 1, "tid": thread.unwrap_or(0), "args": fields });
        if thread.is_some() {
            (event["ph"], event["ts"], event["dur"]) =
                ("X".into(), began.into(), (ended - began).into());
            return self.push(event);
        }
        (event["cat"], event["id"]) = (
            "request".into(),
            span.scope().last().map(|root| root.id().into_u64()).into(),
        );
        for (phase, time) in [("b", began), ("e", ended)] {
            (event["ph"], event["ts"]) = (phase.into(), time.into());
            self.push(event.clone());
        }
    }
}
