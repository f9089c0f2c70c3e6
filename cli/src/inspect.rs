//! `tindra inspect`: what a model is, and what becomes of it.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};
use indicatif::DecimalBytes;
use tindra::backend::CompileOptions;
use tindra::ir::{Graph, Op};
use tindra::onnx::{self, ImportOptions, ModelFile, ModelLimits};

use crate::model;
use crate::options::Compiling;
use crate::terminal::printable;

#[derive(clap::Args)]
pub struct Args {
    /// A .onnx file
    model: PathBuf,
    /// Print the graph as text instead
    #[arg(long, conflicts_with = "dot")]
    ir: bool,
    /// Print the graph for Graphviz instead
    #[arg(long)]
    dot: bool,
    #[command(flatten)]
    compiling: Compiling,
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
        return Ok(write!(
            out,
            "{}",
            if args.ir {
                graph.to_string()
            } else {
                graph.to_dot()
            }
        )?);
    }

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
    let graph = optimize(graph);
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

    let refusal = |node| {
        Some(format!(
            "{}: {}",
            graph.describe(node),
            backend.supports(&graph, node).err()?
        ))
    };
    let refusals: Vec<String> = graph.nodes().filter_map(refusal).collect();
    if !refusals.is_empty() {
        return refuse(out, refusals);
    }
    let steps = backend
        .compile(
            graph,
            &CompileOptions::default().with_optimize(!args.compiling.no_optimize),
        )?
        .steps();
    let kinds = |is_fallback| {
        tally(
            steps
                .iter()
                .filter(|step| step.is_fallback() == is_fallback)
                .map(|step| step.operator()),
        )
    };
    if let Some(instructions) = args.compiling.engine.instructions() {
        writeln!(out, "instructions: {}", instructions.name())?;
    }
    counts(
        out,
        &format!("steps on the {} backend", backend.name()),
        kinds(false),
    )?;
    counts(out, "steps that fall back to the interpreter", kinds(true))
}

fn describe_file(file: &ModelFile, out: &mut impl Write) -> Result<()> {
    let metadata = file.metadata();
    let opsets: Vec<String> = metadata
        .opsets()
        .map(|(domain, version)| format!("{domain} {version}"))
        .collect();
    let producer = format!("{} {}", metadata.producer(), metadata.producer_version());
    let facts = [
        ("name", metadata.name()),
        ("description", metadata.description()),
        ("producer", producer.trim()),
    ];
    for (key, value) in facts
        .into_iter()
        .chain([("opsets", &*opsets.join(", "))])
        .chain(metadata.properties())
    {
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
        ports
            .iter()
            .try_for_each(|port| writeln!(out, "  {}: {}", printable(port.name()), port.ty()))?;
    }
    if let count @ 1.. = signature.folded_inputs().count() {
        writeln!(out, "inputs with defaults: {count}")?;
    }
    let (mut weights, mut seen) = (BTreeMap::new(), HashSet::new());
    let constants = graph.values().filter_map(|value| graph.constant(value));
    for constant in constants.filter(|constant| seen.insert(constant.identity())) {
        let (elements, bytes): &mut (u64, u64) = weights.entry(constant.dtype()).or_default();
        *elements += constant.shape().iter().product::<usize>() as u64;
        *bytes += constant.byte_length() as u64;
    }
    writeln!(
        out,
        "weights: {}",
        DecimalBytes(weights.values().map(|(_, bytes)| bytes).sum())
    )?;
    Ok(weights
        .iter()
        .try_for_each(|(dtype, (elements, _))| writeln!(out, "  {elements:>12} {dtype}"))?)
}

fn tally<'a>(names: impl Iterator<Item = &'a str>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    names.for_each(|name| *counts.entry(name.to_owned()).or_default() += 1);
    counts
}

fn counts(out: &mut impl Write, title: &str, counts: BTreeMap<String, usize>) -> Result<()> {
    writeln!(out, "{title}: {}", counts.values().sum::<usize>())?;
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    Ok(counts
        .iter()
        .try_for_each(|(name, count)| writeln!(out, "  {count:>6} {}", printable(name)))?)
}

fn refuse(out: &mut impl Write, reasons: Vec<String>) -> Result<()> {
    writeln!(out, "unsupported:")?;
    reasons
        .iter()
        .try_for_each(|reason| writeln!(out, "  {}", printable(reason)))?;
    bail!("the model cannot run, because it uses what is listed as unsupported")
}
