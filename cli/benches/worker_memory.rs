//! The peak resident memory of a real `tindra worker`, under work that tries to exceed its limit.
//!
//! Each scenario gets a fresh worker. This fails if a peak exceeds the limit and the overhead that
//! `docs/workers.md` states, or if work that fits is refused. It needs Linux. An argument selects
//! the scenarios whose names contain it.
#![allow(missing_docs)]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};

use anyhow::{Context as _, Result};
use tindra::ir::op::{BinaryOp, SequenceOp};
use tindra::ir::{Bindings, Builder, Dim, Graph, Op, Symbol, TensorType, Type};
use tindra::remote::Connector;
use tindra::{Context, DType, Host, LoadOptions, RunOptions, Tensor};

const MB: usize = 1_000_000;
const LIMIT: usize = 100 * MB;
const OVERHEAD: usize = 64 << 20;
const OVERHEAD_PER_CLIENT: usize = 8 << 20;

struct Scenario {
    name: &'static str,
    /// Each loads the graph for itself, and sends the same requests.
    clients: usize,
    requests: usize,
    graph: fn() -> Result<Graph>,
    input: fn() -> Tensor,
    /// Whether every request must succeed, or `None` if that depends on timing.
    fits: Option<bool>,
}

/// A loop of `x` turns that each make a tensor of `length` floats. It collects them in a sequence,
/// or else as a scan output.
fn collecting(length: usize, in_sequence: bool) -> Result<Graph> {
    let mut body = Builder::new();
    let turn = body.input("turn", TensorType::scalar(DType::I64))?;
    let condition = body.input("condition", TensorType::scalar(DType::Bool))?;
    let number = body.cast(turn, DType::F32)?;
    let shape = body.ints(&[length as i64])?;
    let mut result = body.add(Op::Expand, &[number, shape])?;
    if in_sequence {
        let sequence = body.input("sequence", Type::Sequence(DType::F32))?;
        result = body.add(Op::Sequence(SequenceOp::Insert), &[sequence, result])?;
    }
    body.output("again", condition)?;
    body.output("result", result)?;

    let mut builder = Builder::new();
    let count = builder.input("x", TensorType::scalar(DType::I64))?;
    let mut operands = vec![count, builder.constant(Tensor::scalar(true))?];
    if in_sequence {
        operands.push(builder.add(Op::Sequence(SequenceOp::Construct(DType::F32)), &[])?);
    }
    let op = Op::Loop {
        body: body.finish()?.into(),
        carried: usize::from(in_sequence),
    };
    let mut y = builder.add(op, &operands)?;
    if in_sequence {
        y = builder.add(Op::Sequence(SequenceOp::Length), &[y])?;
    }
    builder.output("y", y)?;
    Ok(builder.finish()?)
}

/// The indices of a matrix's true elements, which take 16 times as much memory as it does.
fn nonzero() -> Result<Graph> {
    let mut builder = Builder::new();
    let x = builder.input(
        "x",
        TensorType::new(DType::Bool, [Dim::symbol("n"), 1000.into()]),
    )?;
    let y = builder.add(Op::NonZero, &[x])?;
    builder.output("y", y)?;
    Ok(builder.finish()?)
}

fn all_true(rows: usize) -> Tensor {
    Tensor::from_vec(&[rows, 1000], vec![true; rows * 1000]).expect("the lengths agree")
}

/// Products with square matrices of weights, to each of which a constant is added first if `folds`.
fn weights(layers: usize, width: usize, folds: bool) -> Result<Graph> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::F32))?;
    let shape = builder.ints(&[1, width as i64])?;
    let mut y = builder.add(Op::Expand, &[x, shape])?;
    for layer in 0..layers {
        let elements = vec![layer as f32 + 0.5; width * width];
        let mut matrix = builder.constant(Tensor::from_vec(&[width, width], elements)?)?;
        if folds {
            let one = builder.scalar(DType::F32, 1.0)?;
            matrix = builder.binary(BinaryOp::Add, matrix, one)?;
        }
        y = builder.matmul(y, matrix)?;
    }
    builder.output("y", y)?;
    Ok(builder.finish()?)
}

/// A chain of so many nodes.
fn chain(nodes: usize) -> Result<Graph> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::F32))?;
    let mut y = x;
    for node in 0..nodes {
        y = builder.binary([BinaryOp::Add, BinaryOp::Mul][node % 2], y, x)?;
    }
    builder.output("y", y)?;
    Ok(builder.finish()?)
}

fn scenarios() -> Vec<Scenario> {
    let one = |name, graph, input, fits| Scenario {
        name,
        clients: 1,
        requests: 1,
        graph,
        input,
        fits: Some(fits),
    };
    let many = |scenario| Scenario {
        clients: 4,
        requests: 3,
        ..scenario
    };
    let sequence = || collecting(MB / 4, true);
    let scan = || collecting(MB / 4, false);
    let zero = || Tensor::scalar(0f32);
    vec![
        one(
            "a sequence of 60 MB",
            sequence,
            || Tensor::scalar(60i64),
            true,
        ),
        one(
            "a sequence of 1,500 MB",
            sequence,
            || Tensor::scalar(1500i64),
            false,
        ),
        one(
            "scan outputs of 25 MB",
            scan,
            || Tensor::scalar(25i64),
            true,
        ),
        one(
            "scan outputs of 1,500 MB",
            scan,
            || Tensor::scalar(1500i64),
            false,
        ),
        one("NonZero of 32 MB", nonzero, || all_true(2000), true),
        one("NonZero of 160 MB", nonzero, || all_true(10_000), false),
        many(one(
            "concurrent sequences of 60 MB",
            sequence,
            || Tensor::scalar(60i64),
            true,
        )),
        many(one(
            "concurrent sequences of 1,500 MB",
            sequence,
            || Tensor::scalar(1500i64),
            false,
        )),
        Scenario {
            fits: None,
            ..many(one(
                "concurrent NonZeros of 32 MB",
                nonzero,
                || all_true(2000),
                true,
            ))
        },
        one(
            "loading one weight of 92 MB",
            || weights(1, 4800, false),
            zero,
            true,
        ),
        one(
            "loading 23 weights of 4 MB",
            || weights(23, 1000, false),
            zero,
            true,
        ),
        one(
            "loading and folding 10 weights of 4 MB",
            || weights(10, 1000, true),
            zero,
            true,
        ),
        one("loading 15,000 nodes", || chain(15_000), zero, true),
        one("loading 100,000 nodes", || chain(100_000), zero, false),
        Scenario {
            fits: None,
            ..many(one(
                "concurrent loads of 64 MB",
                || weights(1, 4000, false),
                zero,
                true,
            ))
        },
    ]
}

/// Dropping it kills the process.
struct Worker(Child);

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn client(scenario: &Scenario, address: &str) -> Result<()> {
    let host = Host::builder()
        .device(Connector::new().device(address)?)
        .build()?;
    let input = (scenario.input)();
    let mut sizes = Bindings::new();
    if let [rows, _] = input.shape() {
        sizes.set(&Symbol::named("n"), *rows)?;
    }
    let options = LoadOptions::new().with_sizes(sizes);
    let network = host.add("main", (scenario.graph)()?, &options)?;
    let context = Context::from_iter([("x", input)]);
    let submit = |_| network.submit(context.clone(), &RunOptions::new());
    let requests: Vec<_> = (0..scenario.requests).map(submit).collect();
    let results: Vec<_> = requests
        .into_iter()
        .map(|pending| pending.wait().result)
        .collect();
    Ok(results.into_iter().collect::<Result<(), _>>()?)
}

/// Gives the worker's peak in bytes, and the first error of any client.
fn measure(scenario: &Scenario) -> Result<(usize, Result<()>)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tindra"));
    command.args(["worker", "--listen", "127.0.0.1:0", "--threads", "4"]);
    command.args(["--device-memory", &LIMIT.to_string()]);
    command.env_remove("TINDRA_TOKEN").stdout(Stdio::piped());
    let mut worker = Worker(command.spawn()?);
    let mut line = String::new();
    BufReader::new(worker.0.stdout.take().context("no output")?).read_line(&mut line)?;
    let address = line
        .trim()
        .strip_prefix("listening on ")
        .context("no address")?;

    let outcome = std::thread::scope(|scope| {
        let start = |_| scope.spawn(|| client(scenario, address));
        let clients: Vec<_> = (0..scenario.clients).map(start).collect();
        clients
            .into_iter()
            .try_for_each(|client| client.join().expect("a client panicked"))
    });

    let status = std::fs::read_to_string(format!("/proc/{}/status", worker.0.id()))?;
    let (_, peak) = status.split_once("VmHWM:").context("the worker has died")?;
    let kib: usize = peak.split_whitespace().next().context("no peak")?.parse()?;
    Ok((kib * 1024, outcome))
}

fn main() -> Result<ExitCode> {
    if !cfg!(target_os = "linux") {
        return Ok(ExitCode::SUCCESS);
    }
    let filter = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'));
    let mut status = ExitCode::SUCCESS;
    for scenario in scenarios() {
        if filter
            .as_ref()
            .is_some_and(|filter| !scenario.name.contains(filter))
        {
            continue;
        }
        let (peak, outcome) = measure(&scenario)?;
        let is_within = peak <= LIMIT + OVERHEAD + scenario.clients * OVERHEAD_PER_CLIENT;
        let is_as_expected = scenario.fits.is_none_or(|fits| fits == outcome.is_ok());
        let verdict = if is_within && is_as_expected {
            "ok"
        } else {
            status = ExitCode::FAILURE;
            "FAIL"
        };
        let outcome = outcome.map_or_else(|error| error.to_string(), |()| "ran".into());
        println!(
            "{verdict:4} {:5} MB  {}: {outcome}",
            peak / MB,
            scenario.name
        );
    }
    Ok(status)
}
