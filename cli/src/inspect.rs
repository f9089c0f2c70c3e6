//! `tindra inspect`: what a model is, and what becomes of it.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};
use indicatif::DecimalBytes;
use tindra::backend::{Backend, CompileOptions, Step};
use tindra::ir::{Graph, Op};
use tindra::onnx::{self, ImportOptions, ModelFile, ModelLimits};

use crate::model;
use crate::options::CompileFlags;
use crate::terminal::{printable, printable_dot};

#[derive(clap::Args)]
pub struct Args {
    /// A .onnx file, or hf:OWNER/NAME[/FILE]
    pub model: PathBuf,
    /// Print the graph as text instead
    #[arg(long, conflicts_with = "dot")]
    ir: bool,
    /// Print the graph for Graphviz instead
    #[arg(long)]
    dot: bool,
    #[command(flatten)]
    compiling: CompileFlags,
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let backend = args.compiling.engine.backend()?;
    let cannot_load = |error: onnx::Error| model::cannot_load(&args.model, error);
    let file = ModelFile::open(&args.model, &ModelLimits::default()).map_err(cannot_load)?;
    let optimize = |graph| {
        if args.compiling.no_optimize {
            graph
        } else {
            tindra::optimize(graph)
        }
    };
    let imported = file.import(&ImportOptions::new());
    if args.ir || args.dot {
        let graph = optimize(imported.map_err(cannot_load)?);
        let text = if args.ir {
            graph.to_string()
        } else {
            printable_dot(&graph.to_dot())
        };
        return Ok(write!(out, "{text}")?);
    }

    // The model as it is in the file. What can be said is said even if it cannot be imported.
    describe_file(&file, out)?;
    let graph = match imported {
        Err(onnx::Error::Unsupported(missing)) => {
            counts(out, "operators in the file", file.operator_counts())?;
            return refuse(out, missing.iter().map(ToString::to_string).collect());
        }
        imported => imported.map_err(cannot_load)?,
    };
    describe_graph(&graph, out)?;
    counts(out, "operators in the file", file.operator_counts())?;

    // The model after rewriting.
    let rows_as_written = graph.check_independent_rows();
    let graph = optimize(graph);
    // As on a host, a proof for either graph will do.
    match rows_as_written.or_else(|refusal| graph.check_independent_rows().map_err(|_| refusal)) {
        Ok(()) => writeln!(out, "batching: yes, its rows are independent")?,
        Err(reason) => writeln!(out, "batching: no, {}", printable(&reason.to_string()))?,
    }
    let computed = graph
        .nodes()
        .map(|node| graph.op(node))
        .filter(|op| !matches!(op, Op::Constant(_) | Op::Dims(_)));
    let title = if args.compiling.no_optimize {
        "operators as imported"
    } else {
        "operators after rewriting"
    };
    counts(out, title, tally(computed.map(Op::name)))?;

    describe_steps(graph, &*backend, &args.compiling, out)
}

/// Lists the steps that the backend compiles the graph to, or else all that it does not support.
fn describe_steps(
    graph: Graph,
    backend: &dyn Backend,
    flags: &CompileFlags,
    out: &mut impl Write,
) -> Result<()> {
    let mut refusals = Vec::new();
    for node in graph.nodes() {
        if let Err(reason) = backend.supports(&graph, node) {
            refusals.push(format!("{}: {reason}", graph.describe(node)));
        }
    }
    if !refusals.is_empty() {
        return refuse(out, refusals);
    }
    let options = CompileOptions::default().with_optimize(!flags.no_optimize);
    let steps = backend.compile(graph, &options)?.steps();
    let (fallbacks, native): (Vec<Step>, Vec<Step>) =
        steps.into_iter().partition(Step::is_fallback);

    if let Some(instructions) = flags.engine.instructions() {
        writeln!(out, "instructions: {}", instructions.name())?;
    }
    let title = format!("steps on the {} backend", backend.name());
    counts(out, &title, tally(native.iter().map(Step::operator)))?;
    let title = "steps that fall back to the interpreter";
    counts(out, title, tally(fallbacks.iter().map(Step::operator)))
}

fn describe_file(file: &ModelFile, out: &mut impl Write) -> Result<()> {
    let metadata = file.metadata();
    let opsets: Vec<String> = metadata
        .opsets()
        .map(|(domain, version)| format!("{domain} {version}"))
        .collect();
    let producer = format!("{} {}", metadata.producer(), metadata.producer_version());
    let opsets = opsets.join(", ");
    let facts = [
        ("name", metadata.name()),
        ("description", metadata.description()),
        ("producer", producer.trim()),
        ("opsets", &opsets),
    ];
    for (key, value) in facts.into_iter().chain(metadata.properties()) {
        if !value.is_empty() {
            writeln!(out, "{}: {}", printable(key), printable(value))?;
        }
    }
    Ok(())
}

fn describe_graph(graph: &Graph, out: &mut impl Write) -> Result<()> {
    let signature = graph.signature();
    for (title, ports) in [
        ("inputs", signature.inputs()),
        ("outputs", signature.outputs()),
    ] {
        writeln!(out, "{title}:")?;
        for port in ports {
            writeln!(out, "  {}: {}", printable(port.name()), port.ty())?;
        }
    }
    let with_defaults = signature.folded_inputs().count();
    if with_defaults > 0 {
        writeln!(out, "inputs with defaults: {with_defaults}")?;
    }
    describe_weights(graph, out)
}

/// The bytes of all weights, and the elements of each type. A shared constant counts once.
fn describe_weights(graph: &Graph, out: &mut impl Write) -> Result<()> {
    let mut seen = HashSet::new();
    let mut bytes = 0;
    let mut elements_by_type = BTreeMap::<_, u64>::new();
    for constant in graph.values().filter_map(|value| graph.constant(value)) {
        if seen.insert(constant.identity()) {
            let elements: usize = constant.shape().iter().product();
            *elements_by_type.entry(constant.dtype()).or_default() += elements as u64;
            bytes += constant.byte_length() as u64;
        }
    }
    writeln!(out, "weights: {}", DecimalBytes(bytes))?;
    for (dtype, elements) in elements_by_type {
        writeln!(out, "  {elements:>12} {dtype}")?;
    }
    Ok(())
}

fn tally<'a>(names: impl Iterator<Item = &'a str>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for name in names {
        *counts.entry(name.to_owned()).or_default() += 1;
    }
    counts
}

/// Prints the total, and then each name with its count, the most frequent first.
fn counts(out: &mut impl Write, title: &str, counts: BTreeMap<String, usize>) -> Result<()> {
    writeln!(out, "{title}: {}", counts.values().sum::<usize>())?;
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    for (name, count) in counts {
        writeln!(out, "  {count:>6} {}", printable(&name))?;
    }
    Ok(())
}

fn refuse(out: &mut impl Write, reasons: Vec<String>) -> Result<()> {
    writeln!(out, "unsupported:")?;
    for reason in reasons {
        writeln!(out, "  {}", printable(&reason))?;
    }
    bail!("the model cannot run, because it uses what is listed as unsupported")
}
