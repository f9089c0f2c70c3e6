//! Random graphs, run as they are on the interpreter and compared with a faster way of running
//! them.
//!
//! A graph is grown from a list of seeds, one for each motif: a pattern that some rewrite or fusion
//! looks for, often with one detail wrong, and with its intermediates open to later motifs and to
//! the outputs. A failing list is shortened for as long as it still fails.
//!
//! `TINDRA_SEEDS=1000..50000` runs other seeds than the quick default.

mod attention;
mod batched;
mod dice;
mod exact;
mod exported;
mod grower;
mod layers;
#[cfg(feature = "quantizer")]
mod quantized;
mod spelled;
mod views;

use std::panic::{AssertUnwindSafe, catch_unwind};

use dice::Dice;
use tindra::backend::{Backend, CompileOptions, Run};
use tindra::ir::{Bindings, DType, Graph, Symbol, Tensor, Value};
use tindra::{Cpu, Interpreter};

type Outcome = Result<Vec<Value>, String>;

#[test]
fn rewritten_graphs_compute_what_their_originals_do() {
    explore(150, &Interpreter::new());
}

#[test]
fn cpu_programs_compute_what_the_interpreter_does() {
    explore(150, &Cpu::new());
}

/// Each of these must be made now and then, or the generator has stopped testing its rule.
#[test]
fn the_generator_reaches_each_recognised_operator() {
    let texts: Vec<String> = (0..400)
        .map(|seed| tindra::optimize(grower::grow(&recipe(seed))).to_string())
        .collect();
    for operator in [
        "Attention",
        "LayerNorm",
        "RmsNorm",
        "Gelu ",
        "GeluTanh",
        "Silu",
        "HardSwish",
        "transpose_b",
    ] {
        let count = texts.iter().filter(|text| text.contains(operator)).count();
        assert!(count >= 5, "{operator} is in only {count} graphs");
    }
}

fn recipe(seed: u64) -> Vec<u64> {
    let mut dice = Dice::new(seed);
    (0..1 + dice.below(7)).map(|_| dice.next()).collect()
}

fn seeds(default_count: u64) -> std::ops::Range<u64> {
    let chosen = std::env::var("TINDRA_SEEDS").ok().map(|range| {
        let (first, end) = range.split_once("..").expect("TINDRA_SEEDS is a range");
        first.parse().unwrap()..end.parse().unwrap()
    });
    chosen.unwrap_or(0..default_count)
}

fn explore(default_count: u64, backend: &dyn Backend) {
    let seeds = seeds(default_count);
    let (mut compared, mut faults) = (0, Vec::new());
    for seed in seeds.clone() {
        match compare(&recipe(seed), seed, backend) {
            Ok(requests) => compared += requests,
            Err(fault) => faults.push((seed, fault)),
        }
    }
    let mut reports: Vec<String> = faults
        .iter()
        .take(20)
        .map(|(seed, fault)| report(*seed, fault, backend))
        .collect();
    reports.sort_by_key(String::len);
    assert!(
        faults.is_empty(),
        "{} seeds fail, among them:\n\n{}",
        faults.len(),
        reports[..reports.len().min(4)].join("\n")
    );
    assert!(
        compared >= 2 * seeds.count(),
        "the interpreter refused most requests"
    );
}

/// Describes the fewest of a seed's motifs that still fail.
fn report(seed: u64, fault: &str, backend: &dyn Backend) -> String {
    let (mut recipe, mut fault) = (recipe(seed), fault.to_owned());
    for position in (0..recipe.len()).rev() {
        let shorter = [&recipe[..position], &recipe[position + 1..]].concat();
        if let Err(simpler) = compare(&shorter, seed, backend) {
            (recipe, fault) = (shorter, simpler);
        }
    }
    let graph = grower::grow(&recipe);
    format!(
        "seed {seed}: {fault}\n{graph}rewritten:\n{}",
        tindra::optimize(graph.clone())
    )
}

/// Runs three requests of different sizes on one runner, and counts those that the interpreter
/// takes.
fn compare(recipe: &[u64], seed: u64, backend: &dyn Backend) -> Result<usize, String> {
    let graph = grower::grow(recipe);
    let mut dice = Dice::new(!seed);
    let requests: Vec<(Bindings, Vec<Value>)> =
        (0..3).map(|_| request(&graph, &mut dice)).collect();
    let plain = CompileOptions::default().with_optimize(false);
    let expected = run(&Interpreter::new(), graph.clone(), &plain, &requests);
    let subject = || {
        run(
            backend,
            tindra::optimize(graph.clone()),
            &CompileOptions::default(),
            &requests,
        )
    };
    let actual = catch_unwind(AssertUnwindSafe(subject)).map_err(|_| "it panicked")?;

    let mut compared = 0;
    for (((sizes, _), expected), actual) in requests.iter().zip(expected).zip(actual) {
        let Ok(expected) = expected else { continue };
        let actual = actual.map_err(|error| format!("where {sizes}: {error}"))?;
        for (position, (expected, actual)) in expected.iter().zip(&actual).enumerate() {
            agree(expected.tensor().unwrap(), actual.tensor().unwrap())
                .map_err(|difference| format!("where {sizes}: output {position} {difference}"))?;
        }
        compared += 1;
    }
    Ok(compared)
}

fn request(graph: &Graph, dice: &mut Dice) -> (Bindings, Vec<Value>) {
    let mut sizes = Bindings::new();
    sizes
        .set(&Symbol::named("b"), dice.pick(&[0, 1, 1, 1, 2, 2, 3, 3]))
        .unwrap();
    sizes
        .set(
            &Symbol::named("s"),
            dice.pick(&[0, 1, 2, 3, 5, 7, 8, 9, 13]),
        )
        .unwrap();
    let inputs = graph.signature().inputs().iter().map(|port| {
        let shape: Vec<usize> = port
            .ty()
            .shape()
            .unwrap()
            .iter()
            .map(|dim| sizes.size(dim).unwrap_or(0))
            .collect();
        let count = shape.iter().product();
        Value::from(match port.ty().dtype() {
            DType::Bool => {
                Tensor::from_vec(&shape, (0..count).map(|_| dice.chance(60)).collect()).unwrap()
            }
            _ => dice.tensor(&shape, 2.0),
        })
    });
    let inputs = inputs.collect();
    (sizes, inputs)
}

fn run(
    backend: &dyn Backend,
    graph: Graph,
    options: &CompileOptions<'_>,
    requests: &[(Bindings, Vec<Value>)],
) -> Vec<Outcome> {
    let mut outputs = vec![Value::None; graph.outputs().len()];
    let mut runner = backend
        .compile(graph, options)
        .map(|program| program.runner());
    let serve = |(_, inputs): &(Bindings, Vec<Value>)| {
        let runner = runner.as_mut().map_err(|error| error.to_string())?;
        runner
            .run(inputs, &mut outputs, &Run::default())
            .map_err(|error| error.to_string())?;
        // A deep copy leaves the runner free to reuse its outputs.
        let copy = |tensor: &Tensor| {
            Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes())
                .unwrap()
                .into()
        };
        Ok(outputs
            .iter()
            .map(|output| copy(output.tensor().unwrap()))
            .collect())
    };
    requests.iter().map(serve).collect()
}

fn agree(expected: &Tensor, actual: &Tensor) -> Result<(), String> {
    if (expected.dtype(), expected.shape()) != (actual.dtype(), actual.shape()) {
        return Err(format!("is {actual:?}, not {expected:?}"));
    }
    let (expected, actual) = (expected.to_floats().unwrap(), actual.to_floats().unwrap());
    let largest = expected
        .iter()
        .map(|x| x.abs())
        .filter(|&x| x < 1e30)
        .fold(1.0, f64::max);
    let is_close = |e: f64, a: f64| {
        e == a || (e.is_nan() && a.is_nan()) || (e - a).abs() <= 1e-4 * e.abs().max(largest)
    };
    match expected
        .iter()
        .zip(&actual)
        .position(|(&e, &a)| !is_close(e, a) || e.is_infinite() != a.is_infinite())
    {
        Some(index) => Err(format!(
            "has {} at {index}, not {}",
            actual[index], expected[index]
        )),
        None => Ok(()),
    }
}
