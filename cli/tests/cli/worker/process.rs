//! A `tindra worker` on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// Dropping it kills the process.
pub struct Process {
    pub child: Child,
    pub address: String,
}

impl Process {
    pub fn start(flags: &[&str]) -> Self {
        Self::start_at("127.0.0.1:0", flags)
    }

    pub fn start_at(address: &str, flags: &[&str]) -> Self {
        Self::start_by(Command::new(env!("CARGO_BIN_EXE_tindra")), address, flags)
    }

    /// `command` is the program, or something that runs it with the arguments that are added here.
    pub fn start_by(mut command: Command, address: &str, flags: &[&str]) -> Self {
        command
            .args(["worker", "--listen", address])
            .args(flags)
            .env_remove("TINDRA_TOKEN");
        let mut process = Self {
            child: command.stdout(Stdio::piped()).spawn().unwrap(),
            address: String::new(),
        };
        let line = BufReader::new(process.child.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        process.address = line.strip_prefix("listening on ").unwrap().to_owned();
        process
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
