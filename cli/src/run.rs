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
use crate::terminal::printable;
use crate::trace::Trace;

/// Outputs up to this long are printed whole.
const MOST_PRINTED: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// A .onnx file
    model: PathBuf,
    /// An input from a .npy or .pb file, or several by name from a .npz file; repeatable
    #[arg(long = "input", value_name = "NAME=FILE|FILE.npz")]
    inputs: Vec<String>,
    /// Save the outputs
    #[arg(long, value_name = "FILE.npz")]
    out: Option<PathBuf>,
    /// Save a trace of the request, for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let host = args.options.host()?;
    let model = args.options.load(&host, &args.model)?;
    let inputs: Vec<_> = args
        .inputs
        .iter()
        .map(|argument| name_and_path(&model, argument))
        .collect();
    if inputs.is_empty() {
        check_takes_nothing(&model)?;
    }
    check_destinations(args, inputs.iter().map(|&(_, path)| path))?;
    let mut context = Context::new();
    for (name, path) in inputs {
        for (name, value) in
            read_file(&model, name, path).with_context(|| format!("cannot read {path:?}"))?
        {
            ensure!(
                context.set_input(&name, value).is_none(),
                "input {name:?} is given twice"
            );
        }
    }
    let trace = args
        .trace
        .as_ref()
        .map(|path| anyhow::Ok((path, Trace::start()?)))
        .transpose()?;
    let result = model.run_with(&mut context, &RunOptions::new());
    if let Some((path, trace)) = trace {
        // The last spans may close on the host's threads.
        host.shut_down();
        files::write_whole(path, |file| trace.write(file))?;
    }
    result?;

    let tensors = tensors(&context);
    if let Some(path) = &args.out {
        files::write_whole(path, |file| npz::write(&tensors, file))?;
    }
    for (name, tensor) in &tensors {
        writeln!(
            out,
            "{}: {} {}",
            printable(name),
            TensorType::from(*tensor),
            summary(tensor)?
        )?;
    }
    let holds_no_tensor =
        |value: &Value| value.tensor().is_err() && value.sequence().unwrap_or_default().is_empty();
    for (name, _) in context
        .outputs()
        .filter(|(_, value)| holds_no_tensor(value))
    {
        writeln!(out, "{}: empty", printable(name))?;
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
    // Names and paths can both hold `=`.
    let names = model
        .inputs()
        .iter()
        .map(|port| port.name())
        .chain(model.inputs_with_defaults());
    let known = names
        .filter_map(|name| Some((name, argument.strip_prefix(name)?.strip_prefix('=')?)))
        .max();
    match known.or_else(|| {
        argument
            .split_once('=')
            .filter(|_| !Path::new(argument).exists())
    }) {
        Some((name, path)) => (Some(name), Path::new(path)),
        None => (None, Path::new(argument)),
    }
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
        let arrays = match path.is_file() {
            true => npz::read(file)?,
            false => npz::read(Cursor::new(files::read_rest(file, LARGEST_MESSAGE)?))?,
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
    let value = if start.starts_with(npy::MAGIC)
        || path.extension().is_some_and(|extension| extension == "npy")
    {
        npy::read(file)?.into()
    } else {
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

/// Every tensor among the outputs. Those of a sequence are named `NAME.0`, `NAME.1` and so on.
fn tensors(context: &Context) -> Vec<(String, &Tensor)> {
    let mut tensors = Vec::new();
    for (name, value) in context.outputs() {
        tensors.extend(value.tensor().map(|tensor| (name.to_owned(), tensor)));
        let members = value.sequence().unwrap_or_default().iter().enumerate();
        tensors.extend(members.map(|(index, tensor)| (format!("{name}.{index}"), tensor)));
    }
    tensors
}

fn summary(tensor: &Tensor) -> Result<String> {
    if tensor.len() <= MOST_PRINTED && !tensor.dtype().is_float() {
        // Not every i64 is an f64.
        if let Ok(ints) = tensor.to_ints() {
            return Ok(format!("= {ints:?}"));
        }
    }
    let numbers = floats(tensor)?;
    let show = |&x: &f64| match x.abs() {
        _ if !tensor.dtype().is_float() && x.fract() == 0.0 => format!("{x}"),
        0.0 | 1e-3..1e6 => format!("{x:.4}"),
        _ => format!("{x:.1e}"),
    };
    if numbers.len() <= MOST_PRINTED {
        return Ok(format!(
            "= [{}]",
            numbers.iter().map(show).collect::<Vec<_>>().join(", ")
        ));
    }
    let known = || {
        numbers
            .iter()
            .copied()
            .enumerate()
            .filter(|(_, x)| !x.is_nan())
    };
    let Some((peak, max)) = known().reduce(|best, next| if next.1 > best.1 { next } else { best })
    else {
        return Ok("all NaN".to_owned());
    };
    let (min, count) = (known().map(|(_, x)| x).fold(max, f64::min), known().count());
    let mean = known().map(|(_, x)| x).sum::<f64>() / count as f64;
    let nans = if count < numbers.len() {
        format!(", {} NaN", numbers.len() - count)
    } else {
        String::new()
    };
    Ok(format!(
        "min {}, mean {}, max {} at element {peak}{nans}",
        show(&min),
        show(&mean),
        show(&max)
    ))
}
