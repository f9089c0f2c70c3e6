//! The `tindra` program.
#![forbid(unsafe_code)]

use std::process::ExitCode;

fn main() -> ExitCode {
    tindra_cli::main(&Vec::from_iter(std::env::args_os())).into()
}
