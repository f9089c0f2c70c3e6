//! The flags that commands share: which devices there are, and how a model is put on them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::builder::RangedU64ValueParser;
use tindra::backend::Backend;
use tindra::cpu::InstructionSet;
use tindra::remote::Connector;
use tindra::runtime::{Config, Device, HostBuilder, LocalDevice, Mode};
use tindra::{Cpu, Host, Interpreter, LoadOptions, Model, ModelBuilder};

use crate::files::read_text;
use crate::model;

#[derive(Clone, Copy, clap::ValueEnum)]
enum BackendName {
    Cpu,
    Interpreter,
}

#[derive(clap::Args)]
pub struct BackendFlags {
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
pub struct CompileFlags {
    #[command(flatten)]
    pub engine: BackendFlags,
    /// Run each node as written, without rewriting or fusing
    #[arg(long)]
    pub no_optimize: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Devices")]
pub struct DeviceFlags {
    /// The most threads that compute at once [default: as many as the process may use]
    #[arg(long, value_name = "N", value_parser = count(0, 4096))]
    pub threads: Option<usize>,
    /// How many devices there are
    #[arg(long, value_name = "N", default_value = "1", value_parser = count(1, 1024))]
    devices: usize,
    /// The memory of each device, such as 64MB or 1GiB [default: unlimited]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    pub device_memory: Option<usize>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connections")]
pub struct ConnectionFlags {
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
#[command(next_help_heading = "Hosting")]
#[command(mut_group("ConnectionFlags", |group| group.requires("remotes")))]
pub struct Options {
    /// The size to plan for along the axes of that name, and the most allowed; repeatable
    #[arg(long = "dim", value_name = "NAME=SIZE", value_parser = dim)]
    pub dims: Vec<(String, usize)>,
    /// How many requests can be in flight [default: on demand, or 2 with limited memory or
    /// --peer-transfers]
    #[arg(long, value_name = "N", value_parser = count(1, 4096))]
    pub slots: Option<usize>,
    /// How many variants to keep, for requests that feed a default or disagree on a named size; 0
    /// refuses such requests [default: 4]
    #[arg(long, value_name = "N", value_parser = count(0, 4096))]
    variants: Option<usize>,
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
    /// Let all products with block-quantized weights round their activations to 8 bits, which is
    /// faster [default: only where the file's accuracy_level is 4]
    #[arg(long)]
    int8_activations: bool,

    #[command(flatten)]
    pub machine: DeviceFlags,
    #[command(flatten)]
    pub access: ConnectionFlags,
    #[command(flatten)]
    pub compiling: CompileFlags,
}

impl BackendFlags {
    /// `None` for a backend that has no choice of them.
    pub fn instructions(&self) -> Option<InstructionSet> {
        match self.backend {
            BackendName::Cpu => {
                let fastest = || InstructionSet::available()[0];
                Some(self.instructions.unwrap_or_else(fastest))
            }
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

impl DeviceFlags {
    pub fn devices(&self, engine: &BackendFlags) -> Result<Vec<Arc<dyn Device>>> {
        let backend = engine.backend()?;
        let mut devices: Vec<Arc<dyn Device>> = Vec::new();
        for number in 0..self.devices {
            let name = format!("{}{number}", backend.name());
            let mut device = LocalDevice::new(&name, backend.clone());
            if let Some(bytes) = self.device_memory {
                device = device.with_memory(bytes);
            }
            devices.push(Arc::new(device));
        }
        Ok(devices)
    }
}

impl ConnectionFlags {
    /// The token comes from a file or the environment. Other users can see a command line.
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
        let mut connector = Connector::new();
        if let Some(token) = token {
            connector = connector.with_token(token);
        }
        if let Some(patience) = self.patience {
            connector = connector.with_patience(patience);
        }
        if let Some(path) = &self.tls_ca {
            connector = connector.with_tls(read_text(path)?);
        }
        Ok(connector)
    }
}

impl Options {
    pub fn host(&self) -> Result<Host> {
        let token = if self.remotes.is_empty() {
            None
        } else {
            self.access.token()?
        };
        Ok(self.host_builder(token.as_deref())?.build()?)
    }

    /// `token` is that of the workers.
    pub fn host_builder(&self, token: Option<&str>) -> Result<HostBuilder> {
        let mut builder = Host::builder().devices(self.devices(token)?);
        if let Some(threads) = self.machine.threads {
            builder = builder.threads(threads);
        }
        Ok(builder)
    }

    fn devices(&self, token: Option<&str>) -> Result<Vec<Arc<dyn Device>>> {
        if self.remotes.is_empty() {
            return self.machine.devices(&self.compiling.engine);
        }
        let connector = self.access.connector(token)?;
        let mut devices: Vec<Arc<dyn Device>> = Vec::new();
        for address in &self.remotes {
            for device in connector.devices(address)? {
                devices.push(Arc::new(device));
            }
        }
        Ok(devices)
    }

    /// The name of the instruction set that runs models, unless workers or the interpreter do.
    pub fn instructions(&self) -> Option<&'static str> {
        if !self.remotes.is_empty() {
            return None;
        }
        Some(self.compiling.engine.instructions()?.name())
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
        let mut load = LoadOptions::new()
            .with_saturation(self.saturate)
            .with_partitioning(self.mode()?)
            .with_peer_transfers(self.peer_transfers)
            .with_resident_transfers(self.peer_transfers);
        if let Some(slots) = self.slots {
            load = load.with_slots(slots);
        }
        let mut builder = Model::builder()
            .host(host)
            .optimize(!self.compiling.no_optimize)
            .load_options(load);
        if self.int8_activations {
            builder = builder.int8_activations(true);
        }
        if let Some(most) = self.variants {
            builder = builder.variants(most);
        }
        for (name, size) in &self.dims {
            builder = builder.dim(name, *size);
        }
        Ok(builder)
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
    match text.parse() {
        Ok(seconds @ 0.0..=1e6) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected from 0 to 1000000 seconds, such as 2 or 0.5"),
    }
}

fn patience(text: &str) -> Result<Duration, &'static str> {
    match seconds(text) {
        Ok(time) if time.as_millis() >= 10 => Ok(time),
        _ => Err("expected from 0.01 to 1000000 seconds"),
    }
}

/// Checks only the form. A host that does not exist is a failure, not wrong usage.
pub fn address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.to_owned())
        }
        _ => Err("expected a host and a port, such as localhost:7100"),
    }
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
    const ADVICE: &str = "expected a name and a whole number, such as batch=8";
    let (name, size) = text.rsplit_once('=').ok_or(ADVICE)?;
    let size = size.trim().parse().map_err(|_| ADVICE)?;
    Ok((name.to_owned(), size))
}

pub fn bytes(text: &str) -> Result<usize, &'static str> {
    const ADVICE: &str = "expected a size such as 64MB, 1.5GiB or 1000000";
    let unit_start = text.find(|c: char| c.is_ascii_alphabetic());
    let (number, unit) = text.split_at(unit_start.unwrap_or(text.len()));
    let number: f64 = number.trim().parse().map_err(|_| ADVICE)?;

    // `M` and `MB` count in powers of 1000, `Mi` and `MiB` in powers of 1024.
    let unit = unit.trim().to_ascii_uppercase();
    let prefix = unit.strip_suffix('B').unwrap_or(&unit);
    let (letter, base) = match prefix.strip_suffix('I') {
        Some(letter) if !letter.is_empty() => (letter, 1024f64),
        _ => (prefix, 1000f64),
    };
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|known| *known == letter)
        .ok_or(ADVICE)?;

    let bytes = (number * base.powi(power as i32)).round();
    if !(1.0..usize::MAX as f64).contains(&bytes) {
        return Err(ADVICE);
    }
    Ok(bytes as usize)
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
