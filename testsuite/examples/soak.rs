//! Sends a host a million requests, with mixed priorities, deadlines and cancellations, while a
//! kernel panics now and then and networks come and go. It fails unless each is answered exactly
//! once, rightly, and memory stays flat.
//!
//! `cargo run --release -p tindra-testsuite --example soak [REQUESTS]`

use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use tindra_interpreter::Interpreter;
use tindra_ir::op::{BinaryOp, Probe};
use tindra_ir::{Builder, DType, Graph, Op, Tensor, TensorType};
use tindra_runtime::{
    Context, Error, Host, LoadOptions, LocalDevice, Mode, Network, RequestLimits, RunOptions,
};

type Checked<T = ()> = Result<T, Box<dyn StdError + Send + Sync>>;

const CLIENTS: usize = 4;
const NAMES: [&str; 3] = ["steady", "replaced", "transient"];
/// The input on which the kernel panics.
const POISON: f32 = 13.0;
const MAX_GROWTH_KB: usize = 4096;

/// `y = 2x²`.
fn graph() -> Checked<Graph> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::F32))?;
    let squared = builder.binary(BinaryOp::Mul, x, x)?;
    let panics = |seen: &Tensor| {
        if seen.as_slice() == Ok(&[POISON * POISON]) {
            // Unlike `panic!`, this does not print.
            std::panic::resume_unwind(Box::new("poisoned"));
        }
    };
    builder.node(Op::Probe(Probe::new(panics)), &[squared])?;
    let y = builder.binary(BinaryOp::Add, squared, squared)?;
    builder.output("y", y)?;
    Ok(builder.finish()?)
}

struct Ledger {
    /// For each request, one more than the number of its answers.
    answers: Vec<AtomicU8>,
    outcomes: Mutex<BTreeMap<&'static str, usize>>,
}

impl Ledger {
    fn record(&self, request: usize, context: &Context, result: Result<(), Error>) {
        self.answers[request].fetch_add(1, Relaxed);
        let x = input(request);
        let expected = Tensor::scalar(2.0 * x * x).into();
        let outcome = match result {
            Ok(()) if x != POISON && context.output("y") == Ok(&expected) => "succeeded",
            Err(Error::Device { .. }) if x == POISON => "panicked",
            Err(Error::Timeout) => "timed out",
            Err(Error::Cancelled) => "cancelled",
            Err(Error::QueueFull) => "queue full",
            Err(Error::NotFound(name)) if name == "transient" => "not found",
            _ => "WRONG",
        };
        let mut outcomes = self.outcomes.lock().expect("nothing panics here");
        *outcomes.entry(outcome).or_default() += 1;
    }
}

fn input(request: usize) -> f32 {
    (request % 101) as f32
}

/// Sends one request, whose number decides its priority, its deadline and how it is submitted. The
/// moduli are coprime, so that every combination comes up.
fn send(network: &Network, request: usize, ledger: &Arc<Ledger>) {
    let mut context = Context::from_iter([("x", Tensor::scalar(input(request)))]);
    let mut options = RunOptions::new()
        .with_priority((request % 4) as i32)
        .with_wait_for_room(!request.is_multiple_of(17));
    if request.is_multiple_of(7) {
        options = options.with_timeout(Duration::from_micros((request % 499) as u64));
    }
    let cancels = request.is_multiple_of(11);
    match request % 13 {
        0 => {
            let result = network.run(&mut context, &options);
            ledger.record(request, &context, result);
        }
        1 => {
            let pending = network.submit(context, &options);
            if cancels {
                pending.ticket().cancel();
            }
            let completion = pending.wait();
            ledger.record(request, &completion.context, completion.result);
        }
        _ => {
            let ledger = ledger.clone();
            let ticket = network.submit_with(context, &options, move |end| {
                ledger.record(request, &end.context, end.result)
            });
            if cancels {
                ticket.cancel();
            }
        }
    }
}

/// Zero where the system does not say.
fn resident_kb() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok())
        .unwrap_or(0)
}

fn main() -> Checked {
    let requests: usize = match std::env::args().nth(1) {
        Some(count) => count.parse()?,
        None => 1_000_000,
    };
    let device = |name| LocalDevice::new(name, Arc::new(Interpreter::new()));
    let host = Host::builder()
        .device(device("a"))
        .device(device("b"))
        .limits(RequestLimits::new(8, 8).with_reserved(2))
        .build()?;
    let whole = LoadOptions::new().with_saturation(true);
    let cut = LoadOptions::new().with_partitioning(Mode::Balanced);
    let networks = Mutex::new(host.add_module(NAMES.into_iter().zip(vec![graph()?; 3]), &whole)?);
    let networks = || networks.lock().expect("nothing panics here");
    // Counting from 1 touches the ledger's memory before it is measured.
    let ledger = Arc::new(Ledger {
        answers: (0..requests).map(|_| AtomicU8::new(1)).collect(),
        outcomes: Mutex::default(),
    });
    let next = AtomicUsize::new(0);
    let done = AtomicBool::new(false);
    let warm_kb = AtomicUsize::new(0);

    let client = || {
        loop {
            let request = next.fetch_add(1, Relaxed);
            if request >= requests {
                break;
            }
            if request == requests / 5 {
                warm_kb.store(resident_kb(), Relaxed);
            }
            let network = networks()[request % NAMES.len()].clone();
            send(&network, request, &ledger);
        }
        done.store(true, Relaxed);
    };
    // While the clients send requests, this thread replaces one network and removes another.
    let rounds = thread::scope(|scope| -> Checked<usize> {
        for _ in 0..CLIENTS {
            scope.spawn(client);
        }
        let mut rounds = 0;
        while !done.load(Relaxed) {
            host.replace(
                "replaced",
                graph()?,
                &cut.clone().with_peer_transfers(rounds % 2 == 0),
            )?;
            host.remove("transient")?;
            let again = host.add("transient", graph()?, &whole)?;
            networks()[2] = again;
            rounds += 1;
            thread::sleep(Duration::from_millis(2));
        }
        Ok(rounds)
    })?;
    let warm_kb = warm_kb.into_inner();
    let final_kb = resident_kb();
    host.shut_down();

    let miscounted = ledger
        .answers
        .iter()
        .filter(|answers| answers.load(Relaxed) != 2)
        .count();
    let outcomes = ledger.outcomes.lock().expect("nothing panics here");
    let held: usize = host
        .statistics()
        .devices
        .iter()
        .map(|device| device.memory_in_use + device.memory_reserved)
        .sum();
    println!("{requests} requests, {rounds} replacements and removals: {outcomes:?}");
    println!("not answered exactly once: {miscounted}; bytes left on devices: {held}");
    println!("resident memory: {warm_kb} kB after a fifth, {final_kb} kB at the end");
    let is_sound = miscounted == 0 && held == 0 && !outcomes.contains_key("WRONG");
    if is_sound && final_kb <= warm_kb + MAX_GROWTH_KB {
        Ok(())
    } else {
        Err("the soak failed".into())
    }
}
