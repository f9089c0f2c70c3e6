//! `/metrics`, for Prometheus.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use tindra::runtime::{self, DeviceStatistics, Tally};

use crate::repository::ServedModel;
use crate::shared::{Shared, lock};
use crate::statistics::Outcome;

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// How many HTTP answers had each status.
#[derive(Default)]
pub(crate) struct ResponseCounts(Mutex<BTreeMap<u16, u64>>);

impl ResponseCounts {
    pub(crate) fn count(&self, status: u16) {
        *lock(&self.0).entry(status).or_default() += 1;
    }
}

pub(crate) fn render(shared: &Arc<Shared>) -> Result<String, fmt::Error> {
    let models = shared.repository.serving();
    let host = models
        .first()
        .map(|served| served.model.host().statistics());
    let scrape = Scrape {
        shared: shared.clone(),
        models: ServedModel::with_tallies(models),
        devices: host.map(|host| host.devices).unwrap_or_default(),
    };
    let mut registry = Registry::default();
    registry.register_collector(Box::new(scrape));
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)?;
    Ok(text)
}

/// The server at one moment.
struct Scrape {
    shared: Arc<Shared>,
    models: Vec<(Arc<ServedModel>, Tally)>,
    devices: Vec<DeviceStatistics>,
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scrape")
    }
}

type Labels = Vec<(&'static str, String)>;

enum Sample<'a> {
    Count(u64),
    Level(usize),
    Times(&'a runtime::Histogram),
    Durations(&'a prometheus_client::metrics::histogram::Histogram),
}

impl Sample<'_> {
    fn metric_type(&self) -> MetricType {
        match self {
            Self::Count(_) => Counter,
            Self::Level(_) => Gauge,
            Self::Times(_) | Self::Durations(_) => Histogram,
        }
    }

    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => encoder.encode_counter::<NoLabelSet, _, u64>(count, None),
            Self::Level(level) => encoder.encode_gauge(&(*level as i64)),
            Self::Durations(durations) => durations.encode(encoder),
            Self::Times(times) => {
                // The library writes the largest number as `+Inf`.
                let bound = |bound: std::time::Duration| match bound {
                    std::time::Duration::MAX => f64::MAX,
                    _ => bound.as_secs_f64(),
                };
                let buckets: Vec<_> = times.buckets().map(|(b, n)| (bound(b), n)).collect();
                let sum = times.sum().as_secs_f64();
                encoder.encode_histogram::<NoLabelSet>(sum, times.count(), &buckets, None)
            }
        }
    }
}

fn write<'a>(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (Labels, Sample<'a>)>,
) -> fmt::Result {
    let samples = Vec::from_iter(samples);
    let Some((_, first)) = samples.first() else {
        return Ok(());
    };
    let name = format!("tindra_{name}");
    let mut family = encoder.encode_descriptor(&name, help, None, first.metric_type())?;
    if let [(labels, only)] = &samples[..]
        && labels.is_empty()
    {
        return only.encode(family);
    }
    for (labels, sample) in &samples {
        sample.encode(family.encode_family(labels)?)?;
    }
    Ok(())
}

fn labels(model: &ServedModel) -> Labels {
    vec![
        ("model", model.name.clone()),
        ("version", model.version.to_string()),
    ]
}

impl Scrape {
    fn encode_models(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let mut outcomes = Vec::new();
        for (model, _) in &self.models {
            let counts = model.statistics.counts();
            for (outcome, name) in Outcome::ALL {
                let labels = [labels(model), vec![("outcome", name.to_owned())]].concat();
                outcomes.push((
                    labels,
                    Sample::Count(counts.outcomes[outcome as usize].count),
                ));
            }
        }
        write(encoder, "requests", "Requests that have ended.", outcomes)?;

        type Read = for<'a> fn(&'a ServedModel, &'a Tally) -> Sample<'a>;
        let metrics: [(&str, &str, Read); 7] = [
            ("rows", "Rows or texts answered.", |model, _| {
                Sample::Count(model.statistics.counts().rows)
            }),
            ("runs", "Runs, of which a batch is one.", |_, tally| {
                Sample::Count(tally.runs())
            }),
            ("queued", "Requests that wait for a thread.", |_, tally| {
                Sample::Level(tally.queued())
            }),
            ("running", "Runs under way.", |_, tally| {
                Sample::Level(tally.active())
            }),
            (
                "request_duration_seconds",
                "From a request's arrival to its success.",
                |model, _| Sample::Durations(&model.statistics.durations),
            ),
            (
                "queue_duration_seconds",
                "How long requests waited for a thread.",
                |_, tally| Sample::Times(tally.waiting()),
            ),
            (
                "run_duration_seconds",
                "How long requests ran.",
                |_, tally| Sample::Times(tally.running()),
            ),
        ];
        for (name, help, read) in metrics {
            let models = self.models.iter();
            let samples = models.map(|(model, tally)| (labels(model), read(model, tally)));
            write(encoder, name, help, samples)?;
        }
        Ok(())
    }

    fn encode_server(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let shared = &self.shared;
        let statuses = lock(&shared.responses.0).clone().into_iter();
        let by_status =
            |(status, n): (u16, u64)| (vec![("status", status.to_string())], Sample::Count(n));
        let help = "Answers over HTTP, without gRPC's.";
        write(encoder, "http_responses", help, statuses.map(by_status))?;

        let by_device = |device: &DeviceStatistics| {
            let labels = vec![("device", device.name.clone())];
            (labels, Sample::Level(device.memory_in_use))
        };
        let devices = self.devices.iter().map(by_device);
        write(encoder, "device_memory_bytes", "Memory in use.", devices)?;

        let connections = Sample::Level(shared.connections.load(Relaxed));
        let buffered = Sample::Level(shared.budget.used());
        let failed_loads = Sample::Count(shared.repository.failed_loads());
        for (name, help, sample) in [
            ("connections", "Open connections.", connections),
            ("buffered_bytes", "Requests and answers held.", buffered),
            ("failed_loads", "Models that did not load.", failed_loads),
        ] {
            write(encoder, name, help, [(Vec::new(), sample)])?;
        }
        Ok(())
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        self.encode_models(&mut encoder)?;
        self.encode_server(&mut encoder)
    }
}
