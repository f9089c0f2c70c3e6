//! Records the host's spans in Chrome's trace format. A span that a thread enters is drawn on that
//! thread's track. One that no thread enters, such as a request or its wait in the queue, is drawn
//! on its request's track.

use std::cell::OnceCell;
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

use crate::terminal::printable_json;

#[derive(Clone)]
pub struct Trace {
    start: Instant,
    events: Arc<Mutex<Vec<Value>>>,
}

struct SpanRecord {
    fields: Map<String, Value>,
    /// In microseconds since the trace began.
    began: f64,
    /// The track of the thread that entered it, if any did.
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

    pub fn write(&self, mut writer: impl Write) -> Result<()> {
        let events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        let json = serde_json::to_string(&*events)?;
        Ok(writer.write_all(printable_json(&json).as_bytes())?)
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
        thread_local!(static TRACK: OnceCell<u64> = const { OnceCell::new() });
        let open = || {
            let track = TRACKS.fetch_add(1, Ordering::Relaxed);
            // Phase `M` is metadata.
            self.push(json!({
                "ph": "M",
                "name": "thread_name",
                "pid": 1,
                "tid": track,
                "args": { "name": std::thread::current().name() },
            }));
            track
        };
        TRACK.with(|track| *track.get_or_init(open))
    }
}

impl Visit for SpanRecord {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name().to_owned(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Trace {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut record = SpanRecord {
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
            && let Some(record) = span.extensions_mut().get_mut::<SpanRecord>()
        {
            record.thread = Some(self.track());
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let ended = self.microseconds();
        let Some(span) = context.span(&id) else {
            return;
        };
        let Some(SpanRecord {
            fields,
            began,
            thread,
        }) = span.extensions_mut().remove()
        else {
            return;
        };
        let name = fields.get("name").cloned().unwrap_or(span.name().into());
        let mut event = json!({
            "name": name,
            "cat": span.name(),
            "pid": 1,
            "tid": thread.unwrap_or(0),
            "args": fields,
        });

        // On a thread's track, a span is one complete event, of phase `X`.
        if thread.is_some() {
            event["ph"] = "X".into();
            event["ts"] = began.into();
            event["dur"] = (ended - began).into();
            return self.push(event);
        }

        // Otherwise it is a pair of asynchronous events. Those with one category and id share a
        // track, and the id is that of the outermost span: the request.
        let root = span.scope().last();
        event["cat"] = "request".into();
        event["id"] = root.map(|root| root.id().into_u64()).into();
        for (phase, time) in [("b", began), ("e", ended)] {
            event["ph"] = phase.into();
            event["ts"] = time.into();
            self.push(event.clone());
        }
    }
}
