//! Simulates the speed-up that the CPU backend's division of work allows on many cores.
//!
//! `cargo bench --bench cores -- CASE...` takes folders of [the zoo](../zoo/README.md), by their
//! absolute paths. Each model runs on one thread that claims to be many, so every step is split as
//! it would be for them. Each piece is timed, and goes to the simulated thread that is free first.
//! What lies outside the pieces counts as serial.
//!
//! Memory bandwidth and the traffic between cores' caches are not simulated.
#![allow(missing_docs)]

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tindra::backend::{Backend, CompileOptions, Observer, Parallel, Run, Runner, Step};
use tindra::onnx::{ImportOptions, ModelFile, ModelLimits, read_tensor};
use tindra::{Cpu, Value};
use tindra_pool::Pool;

const THREADS: [usize; 2] = [16, 64];
/// Each step counts with its best time in so many runs.
const ROUNDS: usize = 7;
/// How many kinds of step to list as those that lose most.
const LISTED: usize = 4;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// For each step of a run, its operator and its time in seconds.
type StepTimes = Vec<(String, f64)>;

/// All times are in seconds.
struct SimulatedMachine {
    threads: usize,
    /// What handing a piece to a second thread costs.
    fork: f64,
    /// How much sooner the loops of the current step would have ended than they did.
    saved: Mutex<f64>,
    steps: Mutex<StepTimes>,
}

impl Parallel for SimulatedMachine {
    fn threads(&self) -> usize {
        self.threads
    }

    fn for_each(
        &self,
        pieces: usize,
        work: &(dyn Fn(usize, usize) + Sync),
    ) -> tindra::backend::Result<()> {
        let start = Instant::now();
        let mut busy = vec![0.0f64; self.threads];
        let mut unclaimed = 0..pieces;
        loop {
            let lane = (0..self.threads)
                .min_by(|&a, &b| busy[a].total_cmp(&busy[b]))
                .unwrap_or(0);
            // As in the pool, every other thread claims from the far end.
            let claimed = if lane % 2 == 0 {
                unclaimed.next()
            } else {
                unclaimed.next_back()
            };
            let Some(piece) = claimed else {
                break;
            };
            let piece_start = Instant::now();
            work(piece, lane);
            busy[lane] += piece_start.elapsed().as_secs_f64();
        }
        // A fork is measured between two threads. Each doubling of them is charged as much again.
        let fork = self.fork * (self.threads.min(pieces).max(1) as f64).log2();
        let simulated = fork + busy.into_iter().fold(0.0, f64::max);
        *self.saved.lock().expect("nothing panics") += start.elapsed().as_secs_f64() - simulated;
        Ok(())
    }
}

impl Observer for SimulatedMachine {
    fn step(&self, step: &Step, work: &mut dyn FnMut()) {
        let start = Instant::now();
        work();
        let elapsed = start.elapsed().as_secs_f64();
        let saved = std::mem::take(&mut *self.saved.lock().expect("nothing panics"));
        let time = elapsed - saved;
        self.steps
            .lock()
            .expect("nothing panics")
            .push((step.operator().to_owned(), time));
    }
}

/// The median time to hand a piece to a second thread of a real pool, and to hear that it is done.
fn measure_fork() -> Result<f64> {
    const FORKS: usize = 20_000;
    // The pool offers a piece to other threads, but promises no help.
    const PATIENCE: Duration = Duration::from_millis(1);
    let pool = Pool::builder().threads(2).build()?;
    let mut times = Vec::with_capacity(FORKS);
    pool.acquire(0).run(|seat| {
        for _ in 0..FORKS {
            let start = Instant::now();
            let arrived = AtomicUsize::new(0);
            seat.for_each(2, &|_, _| {
                arrived.fetch_add(1, Ordering::Relaxed);
                while arrived.load(Ordering::Relaxed) < 2 && start.elapsed() < PATIENCE {
                    std::hint::spin_loop();
                }
            });
            times.push(start.elapsed());
        }
    });
    times.sort();
    Ok(times[FORKS / 2].as_secs_f64())
}

struct Workload {
    runner: Box<dyn Runner>,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
}

fn load(case: &Path) -> Result<Workload> {
    let file = ModelFile::open(case.join("model.onnx"), &ModelLimits::default())?;
    let graph = tindra::optimize(file.import(&ImportOptions::new())?);
    let read = |index: usize| -> Result<Value> {
        let path = case.join(format!("test_data_set_0/input_{index}.pb"));
        let (_name, tensor) = read_tensor(&std::fs::read(path)?)?;
        Ok(tensor.into())
    };
    let inputs = (0..graph.signature().inputs().len())
        .map(read)
        .collect::<Result<_>>()?;
    let outputs = vec![Value::None; graph.outputs().len()];
    let program = Cpu::new().compile(graph, &CompileOptions::default())?;
    Ok(Workload {
        runner: program.runner(),
        inputs,
        outputs,
    })
}

/// For one thread and then for each of [`THREADS`], each step's operator and best time.
fn simulate(case: &Path, fork: f64) -> Result<[StepTimes; 3]> {
    let Workload {
        mut runner,
        inputs,
        mut outputs,
    } = load(case)?;
    let mut best = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for (threads, best) in [1].into_iter().chain(THREADS).zip(&mut best) {
            let machine = SimulatedMachine {
                threads,
                fork,
                saved: Mutex::default(),
                steps: Mutex::default(),
            };
            runner.run(
                &inputs,
                &mut outputs,
                &Run::new(&machine).with_observer(Some(&machine)),
            )?;
            let earlier: StepTimes = std::mem::replace(best, machine.steps.into_inner()?);
            for ((_, time), (_, earlier)) in best.iter_mut().zip(earlier) {
                *time = time.min(earlier);
            }
        }
    }
    Ok(best)
}

fn report(case: &Path, [alone, many @ ..]: &[StepTimes; 3]) {
    let total = |steps: &[(String, f64)]| steps.iter().map(|(_, time)| time).sum::<f64>();
    println!(
        "{}: {:.2} ms on one thread",
        case.file_name().unwrap_or_default().display(),
        1e3 * total(alone)
    );
    for (threads, steps) in THREADS.into_iter().zip(many) {
        // What each operator takes beyond a perfect speed-up.
        let mut lost = BTreeMap::<&str, f64>::new();
        for ((operator, time), (_, time_alone)) in steps.iter().zip(alone) {
            *lost.entry(operator).or_default() += time - time_alone / threads as f64;
        }
        let mut lost = Vec::from_iter(lost);
        lost.sort_by(|a, b| b.1.total_cmp(&a.1));
        println!(
            "  {threads} threads, simulated: {:.1} times as fast",
            total(alone) / total(steps)
        );
        for (operator, time) in lost.into_iter().take(LISTED) {
            println!(
                "    {:4.1}% of that time is lost in {operator}",
                100.0 * time / total(steps)
            );
        }
    }
}

fn main() -> Result<()> {
    // Cargo passes on the flags and filters that are meant for the other benchmarks.
    let cases: Vec<PathBuf> = std::env::args_os()
        .skip(1)
        .map(PathBuf::from)
        .filter(|case| case.join("model.onnx").is_file())
        .collect();
    if cases.is_empty() {
        println!(
            "cores: give the absolute path of a folder with a model.onnx and a test_data_set_0"
        );
        return Ok(());
    }
    let fork = measure_fork()?;
    println!("a fork between two threads: {:.2} µs", 1e6 * fork);
    for case in &cases {
        report(case, &simulate(case, fork)?);
    }
    Ok(())
}
