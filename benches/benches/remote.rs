//! Workers on loopback. Each server is a process of its own: this program again, started in another
//! role.
//!
//! `remote/saturated` runs the model that `TINDRA_MODEL` names, or else the digits example.
#![allow(missing_docs)]

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use tindra::ir::op::UnaryOp;
use tindra::ir::{Builder, Port, TensorType};
use tindra::runtime::{Device, LocalDevice};
use tindra::{Context, Cpu, DType, Host, LoadOptions, Model, RunOptions, Tensor};
use tindra_remote::{Connector, Worker};
use tokio::runtime::{self, Runtime};
use tonic::transport::server::TcpIncoming;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROLE: &str = "TINDRA_BENCH_ROLE";
/// For each worker: one that runs, and two on their way or waiting.
const IN_FLIGHT: usize = 3;

/// A server process. It ends when its standard input closes, so it cannot outlive the benchmark.
struct Server {
    child: Child,
    address: String,
}

impl Server {
    fn start(role: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command
            .env(ROLE, role)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let address = BufReader::new(child.stdout.take().ok_or("no output")?)
            .lines()
            .next()
            .ok_or("no address")??;
        Ok(Self { child, address })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.wait();
    }
}

/// `default` is what `#[tokio::main]` gives. `one_thread` hands nothing between threads, and is
/// tonic at its quickest.
fn tokio_runtime(kind: &str) -> Result<Runtime> {
    let mut builder = if kind == "default" {
        runtime::Builder::new_multi_thread()
    } else {
        runtime::Builder::new_current_thread()
    };
    Ok(builder.enable_all().build()?)
}

fn serve(role: &str) -> Result {
    std::thread::spawn(|| {
        _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0)
    });
    if role == "worker" {
        let device = LocalDevice::new("cpu", Arc::new(Cpu::new()));
        let worker = Worker::builder()
            .threads(1)
            .device(device)
            .rewrite(tindra::optimize)
            .listen("127.0.0.1:0")?;
        println!("{}", worker.address());
        worker.wait();
        return Ok(());
    }
    tokio_runtime(role)?.block_on(async {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
        println!("{}", incoming.local_addr()?);
        let (_reporter, health) = tonic_health::server::health_reporter();
        Ok(tonic::transport::Server::builder()
            .serve_with_incoming(health, incoming)
            .await?)
    })
}

fn host(workers: &[Server]) -> Result<Host> {
    let device = |worker: &Server| {
        Ok(Arc::new(Connector::new().device(&worker.address)?) as Arc<dyn Device>)
    };
    Ok(Host::builder()
        .devices(workers.iter().map(device).collect::<Result<Vec<_>>>()?)
        .build()?)
}

/// A whole request for a Relu of four floats, beside an empty unary call.
fn round_trip(c: &mut Criterion) -> Result {
    for kind in ["default", "one_thread"] {
        let server = Server::start(kind)?;
        let runtime = tokio_runtime(kind)?;
        let endpoint =
            tonic::transport::Endpoint::from_shared(format!("http://{}", server.address))?;
        let mut client = HealthClient::new(runtime.block_on(endpoint.connect())?);
        c.bench_function(&format!("remote/round_trip/bare_tonic_{kind}"), |b| {
            b.iter_custom(|calls| {
                runtime.block_on(async {
                    let start = std::time::Instant::now();
                    for _ in 0..calls {
                        client
                            .check(HealthCheckRequest::default())
                            .await
                            .expect("it answers");
                    }
                    start.elapsed()
                })
            });
        });
    }

    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(DType::F32, [4]))?;
    let y = builder.unary(UnaryOp::Relu, x)?;
    builder.output("y", y)?;
    let workers = [Server::start("worker")?];
    let network = host(&workers)?.add("tiny", builder.finish()?, &LoadOptions::new())?;
    let mut context = Context::from_iter([("x", Tensor::vector(vec![1f32, -2.0, 3.0, -4.0]))]);
    c.bench_function("remote/round_trip/tindra", |b| {
        b.iter(|| {
            network
                .run(&mut context, &RunOptions::new())
                .expect("it runs")
        });
    });
    Ok(())
}

/// Zeros, with size 1 along each free axis.
fn input(port: &Port) -> Result<(&str, Tensor)> {
    let shape = port.ty().shape().ok_or("an input has no shape")?;
    let shape: Vec<usize> = shape.iter().map(|dim| dim.size().unwrap_or(1)).collect();
    Ok((port.name(), Tensor::zeros(port.ty().dtype(), &shape)?))
}

/// Requests a second over one-thread workers. The queue stays full from one sample to the next.
fn saturated(c: &mut Criterion) -> Result {
    let digits = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../examples/digits/digits.onnx"
    );
    let path = std::env::var_os("TINDRA_MODEL").unwrap_or(digits.into());
    let mut group = c.benchmark_group("remote/saturated");
    group
        .throughput(Throughput::Elements(1))
        .sampling_mode(SamplingMode::Flat);
    group
        .sample_size(10)
        .measurement_time(Duration::from_secs(15));
    for count in [1, 2] {
        let workers = (0..count)
            .map(|_| Server::start("worker"))
            .collect::<Result<Vec<_>>>()?;
        let model = Model::builder()
            .host(&host(&workers)?)
            .load_options(LoadOptions::new().with_saturation(true))
            .load(&path)?;
        let context: Context = model.inputs().iter().map(input).collect::<Result<_>>()?;
        let submit = |context| model.network().submit(context, &RunOptions::new());
        let mut pending = VecDeque::new();
        group.bench_function(BenchmarkId::new("workers", count), |b| {
            pending.resize_with(IN_FLIGHT * count, || submit(context.clone()));
            b.iter(|| {
                let oldest = pending.pop_front().expect("the queue is full");
                pending.push_back(submit(oldest.wait().into_result().expect("it runs")));
            });
        });
    }
    Ok(())
}

fn main() -> Result {
    if let Ok(role) = std::env::var(ROLE) {
        return serve(&role);
    }
    let mut criterion = Criterion::default().configure_from_args();
    round_trip(&mut criterion)?;
    saturated(&mut criterion)?;
    criterion.final_summary();
    Ok(())
}
