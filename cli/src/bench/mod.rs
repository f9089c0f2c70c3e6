//! `tindra bench`: times whole requests through the public API.

mod contention;
mod profile;
mod subject;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use profile::Profiler;
use serde_json::json;
use subject::Subject;
use tindra::RunOptions;

use crate::options::{Options, seconds};

const FEWEST_REQUESTS: usize = 5;
/// Bounds the memory that the times take.
const MOST_REQUESTS: usize = 1 << 24;

#[derive(clap::Args)]
pub struct Args {
    /// A case, to run on its first data set, or a .onnx file, to run on random inputs
    #[arg(value_name = "CASE|MODEL")]
    path: PathBuf,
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
    under: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    if let Some(bulk) = &args.under {
        return contention::run(args, bulk, out);
    }
    let stored = subject::read_inputs(&args.path)?;
    let (memory_before, start) = (peak_rss_mb(), Instant::now());
    let host = args.options.host()?;
    let mut subject = Subject::load(&args.path, stored, &args.options, &host)?;
    let plain = RunOptions::new();
    subject.time(&plain)?;
    let first_result = start.elapsed() - subject.preparation;
    subject.time(&plain)?;

    let duration = args.seconds.unwrap_or(Duration::from_secs(2));
    let before = host.statistics().devices;
    let mut times = repeat(&mut subject, &plain, duration)?;
    let busy: Vec<f64> = std::iter::zip(before, host.statistics().devices)
        .map(|(before, after)| 1e3 * (after.busy - before.busy).as_secs_f64() / times.len() as f64)
        .collect();
    let memory = peak_rss_mb()
        .zip(memory_before)
        .map(|(after, before)| after - before);
    let [median, p99] = percentiles_ms(&mut times, [50.0, 99.0]);
    let (first_result, requests, threads) = (
        1e3 * first_result.as_secs_f64(),
        times.len(),
        host.threads(),
    );
    let profile = args.profile.then(|| {
        let profiler = Arc::new(Profiler::default());
        repeat(
            &mut subject,
            &plain.with_observer(profiler.clone()),
            duration,
        )
        .map(|times| profiler.finish(times.len()))
    });
    let profile = profile.transpose()?;

    if args.json {
        let mut figures = json!({
            "version": crate::JSON_VERSION,
            "median_ms": median, "p99_ms": p99, "first_result_ms": first_result, "peak_rss_mb": memory,
            "requests": requests, "threads": threads, "device_busy_ms": busy,
            "instructions": args.options.instructions(),
        });
        profile.inspect(|profile| figures["profile"] = profile.to_json());
        return Ok(writeln!(out, "{figures}")?);
    }
    profile.map(|profile| profile.print(out)).transpose()?;
    writeln!(
        out,
        "median {median:.3} ms, p99 {p99:.3} ms ({requests} requests, threads: {threads})"
    )?;
    say_instructions(&args.options, out)?;
    if busy.len() > 1 {
        writeln!(out, "time on each device: {busy:.3?} ms")?;
    }
    let memory = memory
        .map(|mb| format!(", peak memory {mb:.1} MiB"))
        .unwrap_or_default();
    Ok(writeln!(
        out,
        "first result after {first_result:.1} ms{memory}"
    )?)
}

fn say_instructions(options: &Options, out: &mut impl Write) -> Result<()> {
    Ok(options
        .instructions()
        .into_iter()
        .try_for_each(|name| writeln!(out, "instructions: {name}"))?)
}

/// The time of each request, in seconds.
fn repeat(subject: &mut Subject, options: &RunOptions, duration: Duration) -> Result<Vec<f32>> {
    let (mut times, start) = (Vec::new(), Instant::now());
    while times.len() < FEWEST_REQUESTS
        || (start.elapsed() < duration && times.len() < MOST_REQUESTS)
    {
        times.push(subject.time(options)?.as_secs_f32());
    }
    Ok(times)
}

/// Interpolates between neighbours, as NumPy does. There must be at least one time.
fn percentiles_ms<const N: usize>(seconds: &mut [f32], percents: [f64; N]) -> [f64; N] {
    seconds.sort_unstable_by(f32::total_cmp);
    percents.map(|percent| {
        let position = percent / 100.0 * (seconds.len() - 1) as f64;
        let [below, above] =
            [position.floor(), position.ceil()].map(|index| f64::from(seconds[index as usize]));
        1e3 * (below + position.fract() * (above - below))
    })
}

/// The most memory that the process has held, where the system tells.
fn peak_rss_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(
        status
            .split_once("VmHWM:")?
            .1
            .split_whitespace()
            .next()?
            .parse::<f64>()
            .ok()?
            / 1024.0,
    )
}

#[test]
fn percentiles_interpolate() {
    assert_eq!(
        percentiles_ms(&mut [4.0, 1.0, 2.0, 8.0], [0.0, 50.0, 75.0, 100.0]),
        [1e3, 3e3, 5e3, 8e3]
    );
}
