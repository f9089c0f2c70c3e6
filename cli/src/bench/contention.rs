//! `bench --under`: how an urgent request fares while bulk work fills the host.
//! `benches/zoo/contend.py` does the same with ONNX Runtime.

use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use tindra::RunOptions;

use super::workload::{Workload, read_inputs};
use super::{Args, FEWEST_REQUESTS, percentiles_ms};

const BULK_CLIENTS: usize = 4;
const PERIOD: Duration = Duration::from_millis(50);
const PHASE: Duration = Duration::from_secs(15);

pub fn run(args: &Args, bulk: &Path, out: &mut impl Write) -> Result<()> {
    let host = args.options.host()?;
    let load = |path| {
        let mut workload = Workload::load(path, read_inputs(path)?, &args.options, &host)?;
        // One request warms it up.
        workload.time(&RunOptions::new())?;
        anyhow::Ok(workload)
    };
    let mut urgent = load(&args.path)?;
    let bulk = load(bulk)?;
    let phase = args.seconds.unwrap_or(PHASE);
    let requests = (phase.div_duration_f64(PERIOD) as usize).max(FEWEST_REQUESTS);

    // The urgent requests alone, the bulk alone, and then both.
    let idle = latencies_ms(&mut urgent, requests)?;
    let ((), alone) = under_load(&bulk, || thread::sleep(phase / 3))?;
    let (loaded, shared) = under_load(&bulk, || latencies_ms(&mut urgent, requests))?;
    let loaded = loaded?;

    if args.json {
        let percentiles = |[p50, p99]: [f64; 2]| json!({ "p50": p50, "p99": p99 });
        let figures = json!({
            "version": crate::JSON_VERSION,
            "idle_ms": percentiles(idle),
            "loaded_ms": percentiles(loaded),
            "bulk_alone_per_s": alone,
            "bulk_shared_per_s": shared,
            "instructions": args.options.instructions(),
        });
        return Ok(writeln!(out, "{figures}")?);
    }
    for (title, [p50, p99]) in [("idle", idle), ("loaded", loaded)] {
        writeln!(out, "urgent, {title}: median {p50:.2} ms, p99 {p99:.2} ms")?;
    }
    super::say_instructions(&args.options, out)?;
    Ok(writeln!(
        out,
        "bulk requests a second: {alone:.2} alone, {shared:.2} beside the urgent ones"
    )?)
}

/// The median and p99 of requests that are sent one to a period.
fn latencies_ms(urgent: &mut Workload, requests: usize) -> Result<[f64; 2]> {
    let options = RunOptions::new().with_priority(1);
    let mut times = Vec::new();
    for _ in 0..requests {
        let time = urgent.time(&options)?;
        times.push(time.as_secs_f32());
        thread::sleep(PERIOD.saturating_sub(time));
    }
    Ok(percentiles_ms(&mut times, [50.0, 99.0]))
}

/// The foreground's result, and the bulk requests that finished each second meanwhile.
fn under_load<T>(bulk: &Workload, foreground: impl FnOnce() -> T) -> Result<(T, f64)> {
    let stop = AtomicBool::new(false);
    let start = Instant::now();
    let client = || {
        let mut workload = bulk.clone();
        let options = RunOptions::new();
        let mut finished = 0u64;
        while !stop.load(Ordering::Relaxed) {
            workload.time(&options)?;
            finished += 1;
        }
        anyhow::Ok(finished)
    };
    thread::scope(|scope| {
        let clients: Vec<_> = (0..BULK_CLIENTS).map(|_| scope.spawn(client)).collect();
        let result = foreground();
        stop.store(true, Ordering::Relaxed);
        let mut finished = 0;
        for client in clients {
            match client.join() {
                Ok(count) => finished += count?,
                Err(panic) => std::panic::resume_unwind(panic),
            }
        }
        Ok((result, finished as f64 / start.elapsed().as_secs_f64()))
    })
}
