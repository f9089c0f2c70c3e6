//! `tindra run`: one request, from files.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use tindra::ir::{TensorType, Type};
use tindra::{Context, DType, Model, RunOptions, Tensor, Value};

use crate::files::{self, LARGEST_MESSAGE, npy, npz};
use crate::numbers::floats;
use crate::options::Options;
use crate::table::{self, TableFlags};
use crate::terminal::printable;
use crate::trace::Trace;

/// Outputs up to this long are printed whole.
const MOST_PRINTED: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// A .onnx file, or hf:OWNER/NAME[/FILE]
    pub model: PathBuf,
    /// An input from a .npy or .pb file, several by name from a .npz file, or a table to score;
    /// repeatable
    #[arg(long = "input", value_name = "NAME=FILE|FILE.npz|FILE.csv")]
    inputs: Vec<String>,
    /// Save the outputs
    #[arg(long, value_name = "FILE.npz|FILE.csv")]
    out: Option<PathBuf>,
    /// Save a trace of the request, for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    table: TableFlags,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let host = args.options.host()?;
    let model = args.options.load(&host, &args.model)?;

    // Read the inputs.
    let inputs: Vec<_> = args
        .inputs
        .iter()
        .map(|argument| name_and_path(&model, argument))
        .collect();
    if inputs.is_empty() {
        check_takes_nothing(&model)?;
    }
    check_destinations(args, inputs.iter().map(|&(_, path)| path))?;
    let scores = args.out.as_deref();
    if inputs.iter().map(|&(_, path)| path).any(table::is_table) {
        let ([(_, rows)], None) = (&inputs[..], &args.trace) else {
            bail!("a table must be the only --input, and takes no --trace");
        };
        return table::score(&model, rows, scores, &args.table, &args.options.dims, out);
    }
    let mut context = Context::new();
    for (name, path) in inputs {
        let values =
            read_file(&model, name, path).with_context(|| format!("cannot read {path:?}"))?;
        for (name, value) in values {
            let earlier = context.set_input(&name, value);
            ensure!(earlier.is_none(), "input {name:?} is given twice");
        }
    }

    // Run. A trace is written even if the request fails.
    let trace = match &args.trace {
        Some(path) => Some((path, Trace::start()?)),
        None => None,
    };
    let result = model.run_with(&mut context, &RunOptions::new());
    if let Some((path, trace)) = trace {
        // The last spans may close on the host's threads.
        host.shut_down();
        files::write_whole(path, |file| trace.write(file))?;
    }
    result?;

    // Save and print the outputs.
    let tensors = tensors(&context);
    if let Some(path) = &args.out {
        files::write_whole(path, |file| npz::write(&tensors, file))?;
    }
    for (name, tensor) in &tensors {
        let ty = TensorType::from(*tensor);
        writeln!(out, "{}: {ty} {}", printable(name), summary(tensor)?)?;
    }
    for (name, value) in context.outputs() {
        if value.parts().next().is_none() {
            writeln!(out, "{}: empty", printable(name))?;
        }
    }
    Ok(())
}

/// Tells someone who gave no input what to give, and how.
fn check_takes_nothing(model: &Model) -> Result<()> {
    let needed = model
        .inputs()
        .iter()
        .filter(|port| !matches!(port.ty(), Type::Optional(_)));
    let lines: String = needed
        .map(|port| format!("\n{}: {}", printable(port.name()), port.ty()))
        .collect();
    ensure!(
        lines.is_empty(),
        "the model needs these inputs; give each as --input NAME=FILE.npy{lines}"
    );
    Ok(())
}

fn check_destinations<'a>(args: &Args, inputs: impl Iterator<Item = &'a Path>) -> Result<()> {
    let mut taken: Vec<PathBuf> = inputs.map(Path::to_owned).collect();
    for path in args.out.iter().chain(&args.trace) {
        files::check_destination(path, args.options.sources(&args.model).iter().chain(&taken))?;
        taken.push(path.clone());
    }
    Ok(())
}

/// The input that an argument names, if any, and its file.
fn name_and_path<'a>(model: &'a Model, argument: &'a str) -> (Option<&'a str>, &'a Path) {
    // Names and paths can both hold `=`, so the model's names are tried first. Those that match
    // are prefixes of each other, so the greatest is the longest.
    let names = model
        .inputs()
        .iter()
        .map(|port| port.name())
        .chain(model.inputs_with_defaults());
    let known = names
        .filter_map(|name| Some((name, argument.strip_prefix(name)?.strip_prefix('=')?)))
        .max();
    if let Some((name, path)) = known {
        return (Some(name), Path::new(path));
    }
    // Unless a file is so named, this is an unknown input, which is reported later.
    if let Some((name, path)) = argument.split_once('=')
        && !Path::new(argument).exists()
    {
        return (Some(name), Path::new(path));
    }
    (None, Path::new(argument))
}

/// The first bytes say what a file is, whatever its name.
fn read_file(model: &Model, name: Option<&str>, path: &Path) -> Result<Vec<(String, Value)>> {
    let mut file = BufReader::new(File::open(path)?);
    let start = file.fill_buf()?;
    if start.starts_with(npz::MAGIC) {
        ensure!(
            name.is_none(),
            "a .npz file names its own arrays; write --input {}",
            path.display()
        );
        let arrays = if path.is_file() {
            npz::read(file)?
        } else {
            // Reading an archive takes seeking, which a pipe does not allow.
            npz::read(Cursor::new(files::read_rest(file, LARGEST_MESSAGE)?))?
        };
        return Ok(arrays
            .into_iter()
            .map(|(name, tensor)| (name, tensor.into()))
            .collect());
    }
    let name = match (name, model.inputs()) {
        (Some(name), _) => name,
        (None, [only]) => only.name(),
        (None, _) => bail!(
            "only a .npz file names its own arrays; write --input NAME={}",
            path.display()
        ),
    };
    let is_named_npy = path.extension().is_some_and(|extension| extension == "npy");
    let value = if start.starts_with(npy::MAGIC) || is_named_npy {
        npy::read(file)?.into()
    } else {
        // Only the input's type tells whether a protobuf is a tensor, a sequence or an optional.
        let any_tensor = Type::from(TensorType::unranked(DType::F32));
        let ty = model
            .inputs()
            .iter()
            .find(|port| port.name() == name)
            .map_or(&any_tensor, |port| port.ty());
        let bytes = files::read_rest(file, LARGEST_MESSAGE)?;
        tindra::onnx::read_value(&bytes, ty).context("it is not a .npy, .npz or .pb file")?
    };
    Ok(vec![(name.to_owned(), value)])
}

/// Every tensor among the outputs. Those of a sequence are named `NAME.0`, `NAME.1` and so on, and
/// a map's `NAME.keys` and `NAME.values`.
fn tensors(context: &Context) -> Vec<(String, &Tensor)> {
    let mut tensors = Vec::new();
    for (name, value) in context.outputs() {
        if let Ok(tensor) = value.tensor() {
            tensors.push((name.to_owned(), tensor));
        }
        if let Ok(map) = value.map() {
            tensors.push((format!("{name}.keys"), map.keys()));
            tensors.push((format!("{name}.values"), map.values()));
        }
        for (index, tensor) in value.sequence().unwrap_or_default().iter().enumerate() {
            tensors.push((format!("{name}.{index}"), tensor));
        }
    }
    tensors
}

/// A short tensor's elements, or a long one's least, mean and greatest.
fn summary(tensor: &Tensor) -> Result<String> {
    let is_short = tensor.len() <= MOST_PRINTED;
    if let Ok(strings) = tensor.strings() {
        let first = Vec::from_iter(strings.take(MOST_PRINTED));
        return Ok(format!(
            "{} {first:?}",
            if is_short { "=" } else { "starting" }
        ));
    }
    let is_float = tensor.dtype().is_float();
    // Integers are printed as they are, since not every i64 is an f64.
    if is_short
        && !is_float
        && let Ok(ints) = tensor.to_ints()
    {
        return Ok(format!("= {ints:?}"));
    }
    let numbers = floats(tensor)?;
    let show = |x: f64| format_number(x, is_float);
    if is_short {
        let shown: Vec<String> = numbers.into_iter().map(show).collect();
        return Ok(format!("= [{}]", shown.join(", ")));
    }

    // NaNs are counted, and left out of the figures.
    let known = || numbers.iter().copied().filter(|x| !x.is_nan());
    let Some(max) = known().reduce(|best, x| if x > best { x } else { best }) else {
        return Ok("all NaN".to_owned());
    };
    let peak = numbers.iter().position(|&x| x == max).unwrap_or_default();
    let min = known().fold(max, f64::min);
    let count = known().count();
    let mean = known().sum::<f64>() / count as f64;
    let nans = match numbers.len() - count {
        0 => String::new(),
        nans => format!(", {nans} NaN"),
    };
    Ok(format!(
        "min {}, mean {}, max {} at element {peak}{nans}",
        show(min),
        show(mean),
        show(max)
    ))
}

fn format_number(x: f64, is_float: bool) -> String {
    if !is_float && x.fract() == 0.0 {
        return format!("{x}");
    }
    match x.abs() {
        0.0 | 1e-3..1e6 => format!("{x:.4}"),
        _ => format!("{x:.1e}"),
    }
}
