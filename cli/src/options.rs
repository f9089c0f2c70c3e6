//! The flags that commands share: which devices there are, and how a model is put on them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::builder::RangedU64ValueParser;
use tindra::backend::Backend;
use tindra::cpu::InstructionSet;
use tindra::remote::Connector;
use tindra::runtime::{Config, Device, LocalDevice, Mode};
use tindra::{Cpu, Host, Interpreter, LoadOptions, Model, ModelBuilder};

use crate::files::read_text;
use crate::model;

#[derive(Clone, Copy, clap::ValueEnum)]
enum BackendName {
    Cpu,
    Interpreter,
}

#[derive(clap::Args)]
pub struct Engine {
    /// The backend of every device
    #[arg(long, value_enum, default_value = "cpu")]
    backend: BackendName,
    /// The cpu backend's instruction set, such as avx2 or portable [default: the fastest that this
    /// processor has]
    #[arg(long, value_name = "NAME", value_parser = instructions)]
    instructions: Option<InstructionSet>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Compiling")]
pub struct Compiling {
    #[command(flatten)]
    pub engine: Engine,
    /// Run each node as written, without rewriting or fusing
    #[arg(long)]
    pub no_optimize: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Devices")]
pub struct Machine {
    /// The most threads that compute at once [default: as many as the process may use]
    #[arg(long, value_name = "N", value_parser = count(0, 4096))]
    pub threads: Option<usize>,
    /// How many devices there are
    #[arg(long, value_name = "N", default_value = "1", value_parser = count(1, 1024))]
    devices: usize,
    /// The memory of each device, such as 64MB or 1GiB [default: unlimited]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    device_memory: Option<usize>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connections")]
pub struct Access {
    /// A file with the secret that workers and their clients share [default: the variable
    /// TINDRA_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Reach workers over TLS, trusting only these certificates
    #[arg(long, value_name = "FILE.pem")]
    tls_ca: Option<PathBuf>,
    /// Seconds of silence after which the other end is lost [default: workers are given 10, clients
    /// 30]
    #[arg(long, value_name = "S", value_parser = patience)]
    pub patience: Option<Duration>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Hosting", mut_group("Access", |access| access.requires("remotes")))]
pub struct Options {
    /// The size to plan for along the axes of that name, and the most allowed; repeatable
    #[arg(long = "dim", value_name = "NAME=SIZE", value_parser = dim)]
    pub dims: Vec<(String, usize)>,
    /// How many requests can be in flight [default: on demand, or 2 with limited memory or
    /// --peer-transfers]
    #[arg(long, value_name = "N", value_parser = count(1, 4096))]
    pub slots: Option<usize>,
    /// Cut the model so that all devices are equally busy
    #[arg(long, conflicts_with = "partitions")]
    pub balance: bool,
    /// Copy the model onto the devices that are left over
    #[arg(long)]
    pub saturate: bool,
    /// Cut the model where this file says
    #[arg(long, value_name = "FILE.json")]
    pub partitions: Option<PathBuf>,
    /// Use this worker's devices instead of local ones; repeatable
    #[arg(long = "remote", value_name = "HOST:PORT", value_parser = address)]
    #[arg(conflicts_with_all = ["devices", "device_memory", "backend", "instructions"])]
    remotes: Vec<String>,
    /// Leave tensors on their devices between partitions, and send them straight from one to the
    /// next
    #[arg(long)]
    peer_transfers: bool,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    pub compiling: Compiling,
}

impl Engine {
    /// `None` for a backend that has no choice of them.
    pub fn instructions(&self) -> Option<InstructionSet> {
        match self.backend {
            BackendName::Cpu => Some(
                self.instructions
                    .unwrap_or_else(|| InstructionSet::available()[0]),
            ),
            BackendName::Interpreter => None,
        }
    }

    pub fn backend(&self) -> Result<Arc<dyn Backend>> {
        match self.instructions() {
            Some(instructions) => Ok(Arc::new(Cpu::new().with_instructions(instructions))),
            None if self.instructions.is_some() => {
                bail!("--instructions is only for the cpu backend")
            }
            None => Ok(Arc::new(Interpreter::new())),
        }
    }
}

impl Machine {
    pub fn devices(&self, engine: &Engine) -> Result<Vec<Arc<dyn Device>>> {
        let backend = engine.backend()?;
        let device = |number| {
            let device = LocalDevice::new(&format!("{}{number}", backend.name()), backend.clone());
            Arc::new(
                self.device_memory
                    .into_iter()
                    .fold(device, LocalDevice::with_memory),
            ) as Arc<dyn Device>
        };
        Ok((0..self.devices).map(device).collect())
    }
}

impl Access {
    /// Never from the command line, which other users can see.
    pub fn token(&self) -> Result<Option<String>> {
        let token = match &self.token_file {
            Some(path) => Some(read_text(path)?),
            None => {
                std::env::var_os("TINDRA_TOKEN").map(|token| token.to_string_lossy().into_owned())
            }
        };
        Ok(token.map(|token| token.trim().to_owned()))
    }

    pub fn connector(&self, token: Option<&str>) -> Result<Connector> {
        let connector = token
            .into_iter()
            .fold(Connector::new(), Connector::with_token);
        let connector = self
            .patience
            .into_iter()
            .fold(connector, Connector::with_patience);
        Ok(self
            .tls_ca
            .as_deref()
            .map(read_text)
            .transpose()?
            .into_iter()
            .fold(connector, Connector::with_tls))
    }
}

impl Options {
    pub fn host(&self) -> Result<Host> {
        let builder = Host::builder().devices(self.devices()?);
        Ok(self
            .machine
            .threads
            .into_iter()
            .fold(builder, |builder, threads| builder.threads(threads))
            .build()?)
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        if self.remotes.is_empty() {
            return self.machine.devices(&self.compiling.engine);
        }
        let connector = self.access.connector(self.access.token()?.as_deref())?;
        let workers = self
            .remotes
            .iter()
            .map(|address| connector.devices(address))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(workers
            .into_iter()
            .flatten()
            .map(|device| Arc::new(device) as Arc<dyn Device>)
            .collect())
    }

    /// The name of the instruction set that runs models, unless workers or the interpreter do.
    pub fn instructions(&self) -> Option<&'static str> {
        self.compiling
            .engine
            .instructions()
            .filter(|_| self.remotes.is_empty())
            .map(InstructionSet::name)
    }

    pub fn mode(&self) -> Result<Mode> {
        let Some(path) = &self.partitions else {
            return Ok(if self.balance {
                Mode::Balanced
            } else {
                Mode::Automatic
            });
        };
        let config =
            Config::from_json(&read_text(path)?).with_context(|| format!("in {path:?}"))?;
        Ok(Mode::Configured(config))
    }

    pub fn builder(&self, host: &Host) -> Result<ModelBuilder> {
        let load = LoadOptions::new()
            .with_saturation(self.saturate)
            .with_partitioning(self.mode()?);
        let load = load
            .with_peer_transfers(self.peer_transfers)
            .with_resident_transfers(self.peer_transfers);
        let load = self.slots.into_iter().fold(load, LoadOptions::with_slots);
        let builder = Model::builder()
            .host(host)
            .optimize(!self.compiling.no_optimize)
            .load_options(load);
        Ok(self
            .dims
            .iter()
            .fold(builder, |builder, (name, size)| builder.dim(name, *size)))
    }

    pub fn load(&self, host: &Host, path: &Path) -> Result<Model> {
        self.builder(host)?
            .load(path)
            .map_err(|error| model::cannot_load(path, error))
    }

    /// The files that loading the model at `path` reads.
    pub fn sources(&self, path: &Path) -> Vec<PathBuf> {
        let flagged = [
            &self.partitions,
            &self.access.token_file,
            &self.access.tls_ca,
        ];
        flagged
            .into_iter()
            .flatten()
            .cloned()
            .chain(model::files(path))
            .collect()
    }
}

pub fn count(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.0..=1e6).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("expected from 0 to 1000000 seconds, such as 2 or 0.5")
}

fn patience(text: &str) -> Result<Duration, &'static str> {
    seconds(text)
        .ok()
        .filter(|time| time.as_millis() >= 10)
        .ok_or("expected from 0.01 to 1000000 seconds")
}

/// Only the form is checked here; whether the host exists is no matter of usage.
pub fn address(text: &str) -> Result<String, &'static str> {
    let is_whole = text
        .rsplit_once(':')
        .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    is_whole
        .then(|| text.to_owned())
        .ok_or("expected a host and a port, such as localhost:7100")
}

fn instructions(text: &str) -> Result<InstructionSet, String> {
    let sets = InstructionSet::available();
    let names: Vec<&str> = sets.iter().map(|set| set.name()).collect();
    let chosen = sets
        .into_iter()
        .find(|set| set.name().eq_ignore_ascii_case(text));
    chosen.ok_or_else(|| format!("this processor has only {}", names.join(", ")))
}

fn dim(text: &str) -> Result<(String, usize), &'static str> {
    let parsed = text
        .rsplit_once('=')
        .and_then(|(name, size)| Some((name.to_owned(), size.trim().parse().ok()?)));
    parsed.ok_or("expected a name and a whole number, such as batch=8")
}

fn bytes(text: &str) -> Result<usize, &'static str> {
    const ADVICE: &str = "expected a size such as 64MB, 1.5GiB or 1000000";
    let (number, unit) = text.split_at(
        text.find(|c: char| c.is_ascii_alphabetic())
            .unwrap_or(text.len()),
    );
    let unit = unit.trim().to_ascii_uppercase();
    let prefix = unit.strip_suffix('B').unwrap_or(&unit);
    let (prefix, base) = prefix
        .strip_suffix('I')
        .filter(|rest| !rest.is_empty())
        .map_or((prefix, 1000f64), |rest| (rest, 1024.0));
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|known| *known == prefix)
        .ok_or(ADVICE)?;
    let bytes =
        (number.trim().parse::<f64>().map_err(|_| ADVICE)? * base.powi(power as i32)).round();
    (1.0..usize::MAX as f64)
        .contains(&bytes)
        .then_some(bytes as usize)
        .ok_or(ADVICE)
}

#[cfg(test)]
mod tests {
    use super::bytes;

    #[test]
    fn sizes_are_decimal_or_binary() {
        for (text, size) in [
            ("64MB", 64_000_000),
            ("1GiB", 1 << 30),
            ("1.5 kib", 1536),
            ("2M", 2_000_000),
            ("7", 7),
        ] {
            assert_eq!(bytes(text), Ok(size));
        }
        assert!(
            ["", "MB", "-1MB", "0", "1,5GB", "1iB", "3 bananas"]
                .iter()
                .all(|text| bytes(text).is_err())
        );
    }
}
