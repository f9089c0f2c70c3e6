//! The `tindra` program. Results go to standard output, progress and errors to standard error.
//!
//! It is a library only so that the Python package can carry it, and has no API of its own.
#![forbid(unsafe_code)]

mod bench;
mod case;
mod check;
mod files;
mod generate;
mod inspect;
mod model;
mod numbers;
mod options;
mod plan;
mod quantize;
mod run;
mod serve;
mod table;
mod terminal;
mod trace;
mod worker;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::Parser;

/// Runs, checks, times, inspects, quantizes and serves ONNX models, and generates text.
#[derive(Parser)]
#[command(
    name = "tindra",
    version,
    after_help = "Exit status: 0 for success, 1 for failure, 2 for wrong usage."
)]
enum Command {
    /// Run a model on inputs from files
    Run(run::Args),
    /// Answer a prompt with a language model, or chat
    Generate(generate::Args),
    /// Compare results with those of cases in ONNX's test-data layout
    Check(check::Args),
    /// Time whole requests
    Bench(bench::Args),
    /// Show a model's inputs, outputs, weights and operators
    Inspect(inspect::Args),
    /// Show the memory that a request takes, and the model's partitions
    Plan(plan::Args),
    /// Quantize a model to int8, and report what that cost
    Quantize(quantize::Args),
    /// Serve models over HTTP and gRPC
    Serve(Box<serve::Args>),
    /// Serve this machine's devices to other processes
    Worker(worker::Args),
}

impl Command {
    fn run(mut self, out: &mut impl Write) -> anyhow::Result<()> {
        for path in self.models() {
            model::fetch(path)?;
        }
        match self {
            Self::Run(args) => run::run(&args, out),
            Self::Generate(args) => generate::run(&args),
            Self::Check(args) => check::run(&args, out),
            Self::Bench(args) => bench::run(&args, out),
            Self::Inspect(args) => inspect::run(&args, out),
            Self::Plan(args) => plan::run(&args, out),
            Self::Quantize(args) => quantize::run(&args, out),
            Self::Serve(args) => serve::run(&args, out),
            Self::Worker(args) => worker::run(&args, out),
        }
    }

    /// The arguments that name one model's file.
    fn models(&mut self) -> Vec<&mut PathBuf> {
        match self {
            Self::Run(args) => vec![&mut args.model],
            Self::Bench(args) => args.under.iter_mut().chain([&mut args.path]).collect(),
            Self::Generate(args) => vec![&mut args.path],
            Self::Inspect(args) => vec![&mut args.model],
            Self::Plan(args) => vec![&mut args.model],
            Self::Quantize(args) => vec![&mut args.model],
            Self::Check(_) | Self::Serve(_) | Self::Worker(_) => Vec::new(),
        }
    }
}

/// The `version` of all JSON that is printed. Fields may be added without changing it.
const JSON_VERSION: u32 = 1;

/// Runs the program and gives its exit status. The first argument is its name.
#[doc(hidden)]
pub fn main(arguments: &[OsString]) -> u8 {
    let command = Command::try_parse_from(arguments);
    let command = command.unwrap_or_else(|error| exit_with_usage(&error, arguments));
    let Err(error) = command.run(&mut terminal::Terminal(io::stdout())) else {
        return 0;
    };
    // A reader such as `head` that has seen enough needs no message.
    let is_broken_pipe = error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    if !is_broken_pipe {
        _ = writeln!(io::stderr(), "error: {}", terminal::explain(&error));
    }
    1
}

/// Prints a usage error, or the help that was asked for, and exits.
///
/// The message may quote an argument, such as the name of a file that a wildcard matched. So it is
/// made again from arguments that are safe to print.
fn exit_with_usage(error: &clap::Error, arguments: &[OsString]) -> ! {
    let printable = |argument: &OsString| terminal::printable(&argument.to_string_lossy());
    match Command::try_parse_from(arguments.iter().map(printable)) {
        Err(error) => error.exit(),
        Ok(_) => clap::Error::new(error.kind()).exit(),
    }
}
