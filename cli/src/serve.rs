//! `tindra serve`: serves models over HTTP and gRPC.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::ArgGroup;
use tindra::Batching;
use tindra::runtime::RequestLimits;
use tindra_server::{ModelSettings, Server, ServerBuilder, Source};
use tindra_text::Pooling;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::files::read_text;
use crate::generate::CacheFlags;
use crate::model;
use crate::options::{Options, address, bytes, count, seconds};
use crate::terminal::printable_json;

#[derive(clap::Args)]
// Here the token and the patience concern clients, so they need no --remote.
#[command(mut_group("ConnectionFlags", |_| ArgGroup::new("ConnectionFlags")))]
#[command(mut_arg("tls_ca", |flag| flag.requires("remotes")))]
#[command(mut_arg("threads", |flag| flag.value_parser(count(1, 4096))))]
#[command(mut_arg("token_file", |flag| flag.help(
    "A file with the bearer token that clients must send [default: the variable TINDRA_TOKEN]"
)))]
#[command(mut_arg("patience", |flag| flag.help(
    "Seconds of silence after which a client or a worker is lost [default: 10]"
)))]
pub struct Args {
    /// A .onnx file, a Hugging Face folder, a Triton repository, or hf:OWNER/NAME[/FILE]
    #[arg(value_name = "[NAME=]PATH", required = true)]
    models: Vec<PathBuf>,
    /// Where to listen; port 0 picks a free one. Any address but loopback needs a token or --public
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000", value_parser = address)]
    listen: String,
    /// Let anybody who can reach the address use the models, without a token
    #[arg(long)]
    public: bool,
    /// Serve only over TLS, with this certificate chain
    #[arg(long, value_name = "FILE.pem", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The private key of that certificate
    #[arg(long, value_name = "FILE.pem", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A file with the token for --remote workers [default: the same as for clients]
    #[arg(long, value_name = "FILE", requires = "remotes")]
    remote_token_file: Option<PathBuf>,
    /// How much nicer the computing threads are than the network's, on Linux; 0 competes evenly
    /// with other programs
    #[arg(long, value_name = "N", default_value = "10")]
    #[arg(value_parser = clap::value_parser!(u8).range(..20))]
    nice: u8,
    /// The least important events that are logged: error, warn, info, or debug for each request
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    /// How long to go on taking requests after SIGTERM has failed readiness [default: 2]
    #[arg(long, value_name = "S", value_parser = seconds)]
    drain_delay: Option<Duration>,
    /// How long open requests may take after that [default: 25]
    #[arg(long, value_name = "S", value_parser = seconds)]
    drain_seconds: Option<Duration>,
    #[command(flatten)]
    per_model: ModelFlags,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    options: Options,
}

/// A flag's value, for one model or for all.
type ForModel<T> = (Option<String>, T);

#[derive(clap::Args)]
#[command(next_help_heading = "Models")]
struct ModelFlags {
    /// How an embedding model pools: cls, mean, max, lasttoken, weightedmean or
    /// mean_sqrt_len_tokens; repeatable [default: as its folder says]
    #[arg(long, value_name = "[NAME=]MODE", value_parser = pooling)]
    pooling: Vec<ForModel<Pooling>>,
    /// Whether to join requests: auto where rows are proved independent, off, or always, which may
    /// mix callers' data; repeatable [default: auto]
    #[arg(long, value_name = "[NAME=]MODE", value_parser = batching)]
    batching: Vec<ForModel<Batching>>,
    /// The priority of requests that give none, where 1 is the most urgent; repeatable [default: 2]
    #[arg(long, value_name = "[NAME=]LEVEL", value_parser = level)]
    priority_level: Vec<ForModel<u32>>,
    /// How often to look for new and changed models; 0 for never [default: 1]
    #[arg(long, value_name = "S", value_parser = seconds)]
    poll_seconds: Option<Duration>,
    /// Let clients load and unload the models under the paths
    #[arg(long)]
    allow_loading: bool,
    #[command(flatten)]
    caches: CacheFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitFlags {
    /// The largest request, after decompression [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    max_body: Option<usize>,
    /// The most bytes of requests and answers at once [default: 512MiB, and at least 8 bodies]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    max_buffered: Option<usize>,
    /// Refuse a request if its model has so many ahead of it [default: 256]
    #[arg(long, value_name = "N", value_parser = count(1, 1 << 20))]
    max_queue: Option<usize>,
    /// The most connections [default: 4096]
    #[arg(long, value_name = "N", value_parser = count(1, 1 << 20))]
    max_connections: Option<usize>,
}

fn for_model<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<ForModel<T>, String> {
    match text.rsplit_once('=') {
        Some((name, value)) => Ok((Some(name.to_owned()), parse(value.trim())?)),
        None => Ok((None, parse(text.trim())?)),
    }
}

fn pooling(text: &str) -> Result<ForModel<Pooling>, String> {
    for_model(text, |mode| {
        mode.parse().map_err(|error| format!("{error}"))
    })
}

fn batching(text: &str) -> Result<ForModel<Batching>, String> {
    for_model(text, |mode| match &*mode.to_ascii_lowercase() {
        "auto" => Ok(Batching::proved()),
        "always" => Ok(Batching::assumed()),
        // Requests then still wait in the queue, where their time is measured.
        "off" => Ok(Batching::assumed().with_max_rows(1)),
        _ => Err("expected auto, off or always".to_owned()),
    })
}

fn level(text: &str) -> Result<ForModel<u32>, String> {
    for_model(text, |level| match level.parse() {
        Ok(level @ 1..) => Ok(level),
        _ => Err("expected a level from 1, the most urgent, upwards".to_owned()),
    })
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    start_logging(args.log_level);
    // The usual soft limit of 1,024 files is below the limit on connections.
    _ = rlimit::increase_nofile_limit(1 << 20);
    if args.options.machine.device_memory.is_some() {
        tindra::pool::memory::release_freed_memory_eagerly();
    }

    let token = args.options.access.token()?;
    let remote_token = match &args.remote_token_file {
        Some(path) => Some(read_text(path)?.trim().to_owned()),
        None => token.clone(),
    };
    // Each model has only as many runs as there are threads, and the server bounds what waits.
    let unlimited = RequestLimits::new(usize::MAX, usize::MAX);
    let host = args.options.host_builder(remote_token.as_deref())?;
    let host = host.limits(unlimited).nice(args.nice).build()?;

    let mut builder = Server::builder()
        .loader(args.options.builder(&host)?)
        .public(args.public)
        .drain_on_signal(true);
    if let Some(token) = &token {
        builder = builder.token(token);
    }
    if let (Some(certificates), Some(key)) = (&args.tls_cert, &args.tls_key) {
        builder = builder.tls(read_text(certificates)?, read_text(key)?);
    }
    if let Some(patience) = args.options.access.patience {
        builder = builder.patience(patience);
    }
    if let Some(delay) = args.drain_delay {
        builder = builder.drain_delay(delay);
    }
    if let Some(limit) = args.drain_seconds {
        builder = builder.drain_limit(limit);
    }
    builder = args.limits.apply(args.per_model.apply(builder));
    for argument in &args.models {
        builder = builder.source(source(argument)?);
    }

    let server = match builder.listen(&args.listen) {
        Err(error @ tindra_server::Error::NeedsToken(_)) => {
            bail!("{error}; set TINDRA_TOKEN or --token-file, or waive it with --public")
        }
        server => server?,
    };
    writeln!(out, "listening on {}", server.address())?;
    out.flush()?;
    server.wait();
    Ok(())
}

/// Reads `[NAME=]PATH`. A path that exists is taken whole, whatever is in it.
fn source(argument: &Path) -> Result<Source> {
    let split = argument.to_str().and_then(|text| text.split_once('='));
    let (name, path) = match split.filter(|_| !argument.exists()) {
        Some((name, path)) => (Some(name), Path::new(path)),
        None => (None, argument),
    };
    let source = match model::hub_name(path) {
        None if path.is_file() => {
            // The hub keeps a model's several files in `onnx/`, below their tokenizer.
            let own = path.parent().unwrap_or(path);
            let folder = if own.ends_with("onnx") {
                own.parent().unwrap_or(own)
            } else {
                own
            };
            match folder.join("tokenizer.json").is_file() {
                true => Source::new(path).with_text_folder(folder),
                false => Source::new(path),
            }
        }
        None => Source::new(path),
        Some(hub_name) => {
            let download = tindra_text::hub::download(hub_name)?;
            let parts: Vec<&str> = hub_name.split('/').collect();
            // onnxruntime-genai's repositories have a tokenizer beside each model.
            let folders = [download.model.parent(), Some(&download.folder)];
            let text_folder = folders
                .into_iter()
                .flatten()
                .find(|x| x.join("tokenizer.json").is_file());
            let source = match text_folder {
                Some(folder) if parts.len() == 2 && folder == download.folder => {
                    Source::new(folder)
                }
                Some(folder) => Source::new(&download.model).with_text_folder(folder),
                None => Source::new(&download.model),
            };
            source.with_name(parts[1])
        }
    };
    Ok(match name {
        Some(name) => source.with_name(name),
        None => source,
    })
}

impl ModelFlags {
    fn apply(&self, mut builder: ServerBuilder) -> ServerBuilder {
        let new = ModelSettings::new;
        let pooling = self
            .pooling
            .iter()
            .map(|(x, mode)| (x, new().with_pooling(*mode)));
        let batching = self
            .batching
            .iter()
            .map(|(x, mode)| (x, new().with_batching(*mode)));
        let levels = self.priority_level.iter();
        let levels = levels.map(|(x, level)| (x, new().with_priority_level(*level)));
        for (name, settings) in pooling.chain(batching).chain(levels) {
            builder = match name {
                Some(name) => builder.settings_for(name, settings),
                None => builder.settings(settings),
            };
        }
        builder = builder.settings(new().with_f16_cache(self.caches.f16_cache));
        if let Some(bytes) = self.caches.cache_memory {
            builder = builder.settings(new().with_cache_memory(bytes));
        }
        if let Some(interval) = self.poll_seconds {
            builder = builder.poll_interval(Some(interval).filter(|x| !x.is_zero()));
        }
        builder.allow_loading(self.allow_loading)
    }
}

impl LimitFlags {
    fn apply(&self, mut builder: ServerBuilder) -> ServerBuilder {
        if let Some(bytes) = self.max_body {
            builder = builder.max_body(bytes);
        }
        if let Some(bytes) = self.max_buffered {
            builder = builder.max_buffered(bytes);
        }
        if let Some(requests) = self.max_queue {
            builder = builder.max_queue(requests);
        }
        if let Some(connections) = self.max_connections {
            builder = builder.max_connections(connections);
        }
        builder
    }
}

/// Logs the server's events to standard error, as one JSON object a line.
fn start_logging(level: LevelFilter) {
    let lines = tracing_subscriber::fmt::layer()
        .json()
        .flatten_event(true)
        .with_target(false)
        .with_writer(|| LogLine);
    // The host's spans stay off, since they cost time on every request.
    let only_the_server = Targets::new().with_target("tindra_server", level);
    tracing_subscriber::registry()
        .with(lines)
        .with(only_the_server)
        .init();
}

/// Takes one whole line, and escapes what JSON allows but a terminal would act on.
struct LogLine;

impl Write for LogLine {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // Nobody may be reading the log any more, which is no reason to stop serving.
        _ = io::stderr().write_all(printable_json(&String::from_utf8_lossy(line)).as_bytes());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
