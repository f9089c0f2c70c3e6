//! `tindra worker`: serves this machine's devices to other processes.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use tindra::remote::Worker;

use crate::files::read_text;
use crate::options::{BackendFlags, ConnectionFlags, DeviceFlags, address, count, seconds};

#[derive(clap::Args)]
#[command(mut_arg("threads", |threads| threads.value_parser(count(1, 4096))))]
pub struct Args {
    /// Where to listen; port 0 picks a free one. Any address but loopback needs TLS and a token
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    listen: String,
    /// Serve only over TLS, with this certificate chain
    #[arg(long, value_name = "FILE.pem", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The private key of that certificate
    #[arg(long, value_name = "FILE.pem", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A worker that this one may fetch tensors from, as HOST:PORT or HOST:*; repeatable
    #[arg(long = "peer", value_name = "HOST:PORT", value_parser = peer)]
    peers: Vec<String>,
    /// How long to go on with open requests after SIGTERM [default: 30]
    #[arg(long, value_name = "S", value_parser = seconds)]
    drain_seconds: Option<Duration>,
    #[command(flatten)]
    engine: BackendFlags,
    #[command(flatten)]
    machine: DeviceFlags,
    #[command(flatten)]
    access: ConnectionFlags,
}

fn peer(text: &str) -> Result<String, &'static str> {
    let is_any_port = text.strip_suffix(":*").is_some_and(|host| !host.is_empty());
    if is_any_port {
        Ok(text.to_owned())
    } else {
        address(text)
    }
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    // Memory that the allocator kept for reuse would come on top of the limit.
    if args.machine.device_memory.is_some() {
        tindra::pool::memory::release_freed_memory_eagerly();
    }
    let mut builder = Worker::builder()
        .devices(args.machine.devices(&args.engine)?)
        .rewrite(tindra::optimize);
    if let (Some(certificates), Some(key)) = (&args.tls_cert, &args.tls_key) {
        builder = builder.tls(read_text(certificates)?, read_text(key)?);
    }
    let token = args.access.token()?;
    if let Some(token) = &token {
        builder = builder.token(token);
    }
    // Peers are given the token that this worker asks for itself.
    let connector = args.access.connector(token.as_deref())?;
    for peer in &args.peers {
        builder = builder.peer(peer, &connector);
    }
    if let Some(threads) = args.machine.threads {
        builder = builder.threads(threads);
    }
    if let Some(patience) = args.access.patience {
        builder = builder.patience(patience);
    }
    if let Some(limit) = args.drain_seconds {
        builder = builder.drain_limit(limit);
    }

    let worker = builder.drain_on_signal(true).listen(&args.listen)?;
    writeln!(out, "listening on {}", worker.address())?;
    out.flush()?;
    worker.wait();
    Ok(())
}
