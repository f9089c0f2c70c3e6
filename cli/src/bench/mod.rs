//! `tindra bench`: times whole requests through the public API.

mod contention;
mod generation;
mod profile;
mod workload;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use profile::{Profiler, TimeProfile};
use serde_json::json;
use tindra::RunOptions;
use workload::Workload;

use crate::options::{Options, seconds};
use crate::terminal::printable_json;

const FEWEST_REQUESTS: usize = 5;
/// Bounds the memory that the times take.
const MOST_REQUESTS: usize = 1 << 24;

#[derive(clap::Args)]
pub struct Args {
    /// A case, to run on its first data set, or a .onnx file or hf:OWNER/NAME[/FILE], to run on
    /// random inputs, or a language model's folder, to generate text
    #[arg(value_name = "CASE|MODEL")]
    pub path: PathBuf,
    /// How long to keep sending requests [default: 2, or 15 for each phase of --under]
    #[arg(long, value_name = "S", value_parser = seconds)]
    seconds: Option<Duration>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Then run as long again, and list time, GFLOP/s and GB/s by step and by operator
    #[arg(long)]
    profile: bool,
    /// Time urgent requests while four clients run this case back to back at a lower priority
    #[arg(long, value_name = "CASE", conflicts_with = "profile")]
    pub under: Option<PathBuf>,
    #[command(flatten)]
    generation: generation::GenerationFlags,
    #[command(flatten)]
    options: Options,
}

/// What a benchmark measured.
struct Figures {
    median_ms: f64,
    p99_ms: f64,
    first_result_ms: f64,
    /// How much the process's peak memory grew, where the system tells.
    peak_rss_mb: Option<f64>,
    requests: usize,
    threads: usize,
    /// For each device, the mean time that it spent on a request.
    device_busy_ms: Vec<f64>,
    profile: Option<TimeProfile>,
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    if args.generation.apply_to(&args.path) {
        return generation::run(args, out);
    }
    if let Some(bulk) = &args.under {
        return contention::run(args, bulk, out);
    }
    let figures = measure(args)?;
    if args.json {
        let json = figures.to_json(&args.options).to_string();
        writeln!(out, "{}", printable_json(&json))?;
        return Ok(());
    }
    figures.print(&args.options, out)
}

fn measure(args: &Args) -> Result<Figures> {
    // The first result is timed from a cold start, but without reading or making up the inputs.
    let stored = workload::read_inputs(&args.path)?;
    let memory_before = peak_rss_mb();
    let start = Instant::now();
    let host = args.options.host()?;
    let mut workload = Workload::load(&args.path, stored, &args.options, &host)?;
    let options = RunOptions::new();
    workload.time(&options)?;
    let first_result = start.elapsed() - workload.preparation;

    // One more request warms up, and the rest are timed.
    workload.time(&options)?;
    let duration = args.seconds.unwrap_or(Duration::from_secs(2));
    let devices_before = host.statistics().devices;
    let mut times = repeat(&mut workload, &options, duration)?;
    let requests = times.len();
    let device_busy_ms = std::iter::zip(devices_before, host.statistics().devices)
        .map(|(before, after)| 1e3 * (after.busy - before.busy).as_secs_f64() / requests as f64)
        .collect();
    let memory_growth = peak_rss_mb()
        .zip(memory_before)
        .map(|(after, before)| after - before);
    let [median_ms, p99_ms] = percentiles_ms(&mut times, [50.0, 99.0]);

    // Timing each step slows a request, so the profile has requests of its own.
    let mut profile = None;
    if args.profile {
        let profiler = Arc::new(Profiler::default());
        let observed = options.with_observer(profiler.clone());
        let times = repeat(&mut workload, &observed, duration)?;
        profile = Some(profiler.finish(times.len()));
    }
    Ok(Figures {
        median_ms,
        p99_ms,
        first_result_ms: 1e3 * first_result.as_secs_f64(),
        peak_rss_mb: memory_growth,
        requests,
        threads: host.threads(),
        device_busy_ms,
        profile,
    })
}

impl Figures {
    fn to_json(&self, options: &Options) -> serde_json::Value {
        let mut object = json!({
            "version": crate::JSON_VERSION,
            "median_ms": self.median_ms,
            "p99_ms": self.p99_ms,
            "first_result_ms": self.first_result_ms,
            "peak_rss_mb": self.peak_rss_mb,
            "requests": self.requests,
            "threads": self.threads,
            "device_busy_ms": self.device_busy_ms,
            "instructions": options.instructions(),
        });
        if let Some(profile) = &self.profile {
            object["profile"] = profile.to_json();
        }
        object
    }

    fn print(&self, options: &Options, out: &mut impl Write) -> Result<()> {
        if let Some(profile) = &self.profile {
            profile.print(out)?;
        }
        writeln!(
            out,
            "median {:.3} ms, p99 {:.3} ms ({} requests, threads: {})",
            self.median_ms, self.p99_ms, self.requests, self.threads
        )?;
        say_instructions(options, out)?;
        if self.device_busy_ms.len() > 1 {
            writeln!(out, "time on each device: {:.3?} ms", self.device_busy_ms)?;
        }
        write!(out, "first result after {:.1} ms", self.first_result_ms)?;
        if let Some(memory) = self.peak_rss_mb {
            write!(out, ", peak memory {memory:.1} MiB")?;
        }
        Ok(writeln!(out)?)
    }
}

fn say_instructions(options: &Options, out: &mut impl Write) -> Result<()> {
    if let Some(name) = options.instructions() {
        writeln!(out, "instructions: {name}")?;
    }
    Ok(())
}

/// The time of each request, in seconds.
fn repeat(workload: &mut Workload, options: &RunOptions, duration: Duration) -> Result<Vec<f32>> {
    let mut times = Vec::new();
    let start = Instant::now();
    while times.len() < FEWEST_REQUESTS
        || (start.elapsed() < duration && times.len() < MOST_REQUESTS)
    {
        times.push(workload.time(options)?.as_secs_f32());
    }
    Ok(times)
}

/// Interpolates between neighbours, as NumPy does. There must be at least one time.
fn percentiles_ms<const N: usize>(seconds: &mut [f32], percents: [f64; N]) -> [f64; N] {
    seconds.sort_unstable_by(f32::total_cmp);
    percents.map(|percent| {
        let position = percent / 100.0 * (seconds.len() - 1) as f64;
        let below = f64::from(seconds[position.floor() as usize]);
        let above = f64::from(seconds[position.ceil() as usize]);
        1e3 * (below + position.fract() * (above - below))
    })
}

/// The most memory that the process has held, where the system tells.
fn peak_rss_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("VmHWM:")?;
    let kib: f64 = rest.split_whitespace().next()?.parse().ok()?;
    Some(kib / 1024.0)
}

#[test]
fn percentiles_interpolate() {
    assert_eq!(
        percentiles_ms(&mut [4.0, 1.0, 2.0, 8.0], [0.0, 50.0, 75.0, 100.0]),
        [1e3, 3e3, 5e3, 8e3]
    );
}
