//! Each operator by element type, compared with the interpreter.
//!
//! A case is written once, with the symbol `n` in its shapes. `operators::` cases fix `n` before
//! compiling; `shapes::` cases compile once, and run at several sizes with one context.

mod catalogue;
mod composite;
mod rarer;
mod recipe;
mod repeated;

use std::sync::Arc;

use recipe::{Recipe, Sample};
use tindra_backend::{Backend, CompileOptions, Run};
use tindra_interpreter::Interpreter;
use tindra_ir::{Bindings, DType, Graph, Symbol, Value};
use tindra_runtime::{Context, Host, LoadOptions, Network, RunOptions};

use super::{Case, Checked, Subject};
use crate::compare::compare;
use crate::random::Random;

/// The values of `n`, in order. The first is odd and more than a vector register holds. The others
/// make the tensors shrink, grow and become empty.
const SIZES: [usize; 5] = [19, 1, 33, 0, 19];

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for recipe in catalogue::all().into_iter().map(Arc::new) {
        for (index, &dtype) in recipe.dtypes.iter().enumerate() {
            let name = format!("{}::{dtype}::{}", recipe.operator, recipe.variant);
            let fixed = recipe.clone();
            let dynamic = recipe.clone();
            cases.push(Case::new(format!("operators::{name}"), move |subject| {
                at_one_size(subject, &fixed, dtype)
            }));
            if index == 0 {
                cases.push(Case::new(format!("shapes::{name}"), move |subject| {
                    at_many_sizes(subject, &dynamic, dtype)
                }));
            }
        }
    }
    cases.extend(repeated::cases());
    cases
}

fn sizes(n: usize) -> Checked<Bindings> {
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("n"), n)?;
    Ok(sizes)
}

/// The host has no other device, so nothing else can take a node.
fn host(subject: &Subject) -> Checked<Host> {
    Ok(Host::builder()
        .threads(2)
        .devices([(subject.make_device)("device")])
        .build()?)
}

/// Loads a graph in place of the last one, and fails if it uses a fallback that is not declared.
fn load(subject: &Subject, host: &Host, graph: &Graph, options: LoadOptions) -> Checked<Network> {
    _ = host.remove("case");
    let network = host.add("case", graph.clone(), &options)?;
    for partition in network.partitions()? {
        for step in partition.program.steps() {
            if step.is_fallback() && !subject.may_fall_back {
                let operator = step.operator();
                return Err(
                    format!("{operator} runs through a fallback, which is not declared").into(),
                );
            }
        }
    }
    Ok(network)
}

fn at_one_size(subject: &Subject, recipe: &Recipe, dtype: DType) -> Checked {
    let sample = recipe.sample(dtype)?;
    let host = host(subject)?;
    let sizes = sizes(SIZES[0])?;
    let graph = sample.graph.with_sizes(&sizes)?;
    for optimize in [true, false] {
        let network = load(
            subject,
            &host,
            &graph,
            LoadOptions::new().with_optimize(optimize),
        )?;
        run_sample(subject, &network, &sample, &sizes, &mut Context::new())?;
    }
    Ok(())
}

fn at_many_sizes(subject: &Subject, recipe: &Recipe, dtype: DType) -> Checked {
    let sample = recipe.sample(dtype)?;
    let host = host(subject)?;
    let mut context = Context::new();
    let is_fixed = host
        .devices()
        .any(|device| device.backend().wants_fixed_shapes());
    let largest = SIZES.into_iter().fold(0, usize::max);
    let mut shared = None;
    for n in SIZES {
        // A backend that wants fixed shapes compiles for each size, and any other only once.
        let network = match shared.take() {
            Some(network) if !is_fixed => network,
            previous => {
                drop(previous);
                let planned = sizes(if is_fixed { n } else { largest })?;
                let options = LoadOptions::new().with_sizes(planned);
                load(subject, &host, &sample.graph, options)?
            }
        };
        run_sample(subject, &network, &sample, &sizes(n)?, &mut context)
            .map_err(|error| format!("n = {n}: {error}"))?;
        shared = Some(network);
    }
    Ok(())
}

fn run_sample(
    subject: &Subject,
    network: &Network,
    sample: &Sample,
    sizes: &Bindings,
    context: &mut Context,
) -> Checked {
    let mut random = Random::new(sizes.iter().map(|(_, size)| size as u64).sum());
    for (port, numbers) in sample.graph.signature().inputs().iter().zip(&sample.inputs) {
        context.set_input(
            port.name(),
            numbers.draw(port.ty().tensor()?, sizes, &mut random)?,
        );
    }
    expect_as_interpreted(subject, network, &sample.graph, context)
}

/// Runs a network, and compares each output with what the interpreter alone makes of `graph`.
pub(super) fn expect_as_interpreted(
    subject: &Subject,
    network: &Network,
    graph: &Graph,
    context: &mut Context,
) -> Checked {
    let signature = graph.signature();
    let inputs: Vec<_> = signature
        .inputs()
        .iter()
        .filter_map(|port| context.input(port.name()).cloned())
        .collect();
    let mut expected = vec![Value::None; signature.outputs().len()];
    let oracle = Interpreter::new().compile(graph.clone(), &CompileOptions::default())?;
    oracle
        .runner()
        .run(&inputs, &mut expected, &Run::default())?;

    network.run(context, &RunOptions::new())?;
    for (port, expected) in signature.outputs().iter().zip(&expected) {
        let compared = compare(context.output(port.name())?, expected, subject.tolerance);
        compared.map_err(|error| format!("output {:?}: {error}", port.name()))?;
    }
    Ok(())
}
