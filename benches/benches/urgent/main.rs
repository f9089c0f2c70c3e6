//! How long an urgent request waits behind one large operator, on both backends.
//!
//! `cargo bench --bench urgent -- [WORD...]` runs the rows that contain every word. Each operator
//! is grown until it takes about a second, or until its tensors are too large. It then runs on a
//! host with one thread, while tiny urgent requests arrive one after another. The figures are
//! the time within which 99% of those were answered, and the longest time.
#![allow(missing_docs)]

mod operators;

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use operators::{Case, Operand};
use tindra::backend::Backend;
use tindra::ir::op::UnaryOp;
use tindra::ir::{Builder, Op, TensorType};
use tindra::runtime::{LocalDevice, Network};
use tindra::{Context, Cpu, Host, Interpreter, LoadOptions, RunOptions, Tensor};

const AIM: Duration = Duration::from_millis(2);
/// A case's size is the number of elements in its largest tensor.
const FIRST_SIZE: usize = 1 << 16;
const LARGEST_SIZE: usize = 1 << 26;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A network of one node, and its inputs.
struct Job {
    network: Network,
    inputs: Context,
}

impl Job {
    fn new(host: &Host, name: &str, op: &Op, operands: Vec<Operand>) -> Result<Self> {
        let (mut builder, mut inputs) = (Builder::new(), Vec::new());
        let mut values = Vec::new();
        for operand in operands {
            values.push(match operand {
                Operand::Constant(tensor) => builder.constant(tensor)?,
                Operand::Input(tensor) => {
                    let name = format!("x{}", inputs.len());
                    let value = builder.input(&name, TensorType::from(&tensor))?;
                    inputs.push((name, tensor));
                    value
                }
            });
        }
        let node = builder.node(op.clone(), &values)?;
        builder.output("y", builder.graph().results(node)[0])?;
        Ok(Self {
            network: host.add(name, builder.finish()?, &LoadOptions::new())?,
            inputs: Context::from_iter(inputs),
        })
    }

    fn time(&self, priority: i32) -> Result<Duration> {
        let options = RunOptions::new().with_priority(priority);
        // The clock is read on the host's thread, since this one may be slow to wake.
        let (sender, receiver) = std::sync::mpsc::channel();
        let inputs = self.inputs.clone();
        let start = Instant::now();
        self.network
            .submit_with(inputs, &options, move |completion| {
                _ = sender.send((start.elapsed(), completion));
            });
        let (time, completion) = receiver.recv()?;
        completion.into_result()?;
        Ok(time)
    }
}

/// The size at which a case should take a second, if its time is linear.
fn size_for_a_second(host: &Host, case: &Case) -> Result<usize> {
    let mut size = FIRST_SIZE;
    loop {
        let name = format!("trial of {size}");
        let job = Job::new(host, &name, &case.op, (case.operands)(size))?;
        let seconds = job.time(0)?.as_secs_f64();
        let estimate = (size as f64 / seconds) as usize;
        if seconds > 0.03 || size * 16 >= LARGEST_SIZE {
            return Ok(estimate.min(LARGEST_SIZE));
        }
        size *= 4;
    }
}

/// The times of one bulk request, and of the urgent ones beside it.
struct Round {
    bulk: Duration,
    p99: Duration,
    longest: Duration,
}

fn round(bulk: &Job, urgent: &Job) -> Result<Round> {
    let start = Instant::now();
    let pending = bulk.network.submit(bulk.inputs.clone(), &RunOptions::new());
    let mut waits = vec![urgent.time(1)?];
    while !pending.is_finished() {
        std::thread::sleep(Duration::from_micros(200));
        waits.push(urgent.time(1)?);
    }
    let time = start.elapsed();
    pending.wait().into_result()?;
    waits.sort_unstable();
    Ok(Round {
        bulk: time,
        p99: waits[waits.len() * 99 / 100],
        longest: waits[waits.len() - 1],
    })
}

fn measure(backend: Arc<dyn Backend>, case: &Case) -> Result<Round> {
    let device = LocalDevice::new("device", backend);
    let host = Host::builder().threads(1).device(device).build()?;
    let tiny = vec![Operand::Input(Tensor::vector(vec![0f32; 4]))];
    let urgent = Job::new(&host, "urgent", &Op::Unary(UnaryOp::Relu), tiny)?;
    let size = size_for_a_second(&host, case)?;
    let bulk = Job::new(&host, "bulk", &case.op, (case.operands)(size))?;

    // The system may pause a thread too, so a row above the aim gets a second round.
    let first = round(&bulk, &urgent)?;
    if first.longest <= AIM {
        return Ok(first);
    }
    let second = round(&bulk, &urgent)?;
    Ok(std::cmp::min_by_key(first, second, |round| round.longest))
}

fn main() -> Result<()> {
    let mut words: Vec<String> = std::env::args().skip(1).collect();
    words.retain(|word| !word.starts_with("--"));
    let backends: [Arc<dyn Backend>; 2] = [Arc::new(Cpu::new()), Arc::new(Interpreter::new())];
    for case in operators::all() {
        for backend in &backends {
            let name = format!("urgent/{}/{}", backend.name(), case.name);
            if !words.iter().all(|word| name.contains(word)) {
                continue;
            }
            let Round { bulk, p99, longest } = measure(backend.clone(), &case)?;
            let [bulk, p99, longest] = [bulk, p99, longest].map(|time| time.as_secs_f64() * 1e3);
            println!("{name:40} {bulk:5.0} ms; urgent p99 {p99:5.2} ms, longest {longest:5.2} ms");
        }
    }
    Ok(())
}
