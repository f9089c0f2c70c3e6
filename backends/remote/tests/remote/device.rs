//! What a remote device carries over, beyond what the conformance suite can see from outside the
//! worker.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use tindra_backend::device::{Device, Instance, Job};
use tindra_backend::{Backend, Error, Program};
use tindra_interpreter::Interpreter;
use tindra_ir::op::{Attributes, Custom, CustomOperator, Probe, UnaryOp};
use tindra_ir::{
    Builder, ByteSource, Constant, DType, Fact, Graph, Op, Tensor, TensorType, Value, ValueId,
};
use tindra_remote::{Connector, Worker};
use tindra_runtime::{Context, Host, LoadOptions, Network, RunOptions};
use tindra_testsuite::devices::Accelerator;

use crate::{LOOPBACK, connect, copy, eventually, interpreter, offset, serving, square};

fn host(worker: &Worker) -> Host {
    Host::builder()
        .threads(1)
        .device(connect(worker))
        .build()
        .unwrap()
}

fn with_x(x: Tensor) -> Context {
    Context::from_iter([("x", x)])
}

fn run(network: &Network, x: Tensor) -> tindra_runtime::Result<Tensor> {
    let mut context = with_x(x);
    network.run(&mut context, &RunOptions::new())?;
    Ok(context.output("y")?.tensor().unwrap().clone())
}

fn counting(from: usize, length: usize) -> Tensor {
    Tensor::vector((from..from + length).map(|x| x as f32).collect())
}

#[test]
fn values_of_every_kind_and_size_go_from_worker_to_worker_and_back() {
    let first = serving(interpreter()).listen(LOOPBACK).unwrap();
    let second = serving(interpreter())
        .peer(&first.address().to_string(), &Connector::new())
        .listen(LOOPBACK)
        .unwrap();
    let (from, to) = (connect(&first), connect(&second));
    assert!(to.reaches(&from) && !from.reaches(&to) && !to.reaches(&interpreter()));
    let mixed = vec![
        counting(0, 3),
        counting(1, 70_000),
        counting(2, 0),
        counting(3, 16_000),
        counting(4, 500),
    ];
    let bytes: Vec<u8> = (0..70_002).map(|x| x as u8).collect();
    let mut values = vec![
        Value::None,
        Value::Sequence(DType::F32, mixed.into()),
        counting(0, 1_300_000).into(),
    ];
    values.push(Value::Sequence(DType::I64, Arc::default()));
    for dtype in [DType::Bool, DType::I4, DType::BF16] {
        values.push(
            Tensor::from_bytes(dtype, &[bytes.len() * 8 / dtype.bits()], &bytes)
                .unwrap()
                .into(),
        );
    }
    for value in values {
        let original = copy(|done| from.upload(value.clone(), done)).unwrap();
        let copied = copy(|done| to.copy_from_peer(&from, &original, done)).unwrap();
        assert_eq!(copy(|done| to.download(&copied, done)), Ok(value));
        assert_eq!(
            to.memory_of_all_clients()
                .map(|bytes| bytes >= to.memory_in_use()),
            Ok(true)
        );
    }
    eventually("both workers are empty", || {
        [&from, &to]
            .iter()
            .all(|device| device.memory_of_all_clients() == Ok(0))
    });
}

#[test]
fn uploads_beyond_the_limit_are_refused_over_all_clients() {
    let worker = serving(interpreter().with_memory(1_000_000))
        .listen(LOOPBACK)
        .unwrap();
    let (first, second) = (connect(&worker), connect(&worker));
    let kept = copy(|done| first.upload(counting(0, 150_000).into(), done)).unwrap();
    let upload = || copy(|done| second.upload(counting(0, 150_000).into(), done)).map(drop);
    assert_eq!(upload(), Err(Error::out_of_memory(1_200_000, 1_000_000)));
    drop(first);
    eventually("the first client's memory is free", || upload().is_ok());
    assert!(matches!(
        copy(|done| second.download(&kept, done)),
        Err(Error::Lost(_))
    ));
}

#[test]
fn a_worker_is_reached_from_inside_an_async_runtime() {
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(async {
            let worker = serving(interpreter()).listen(LOOPBACK).unwrap();
            let network = host(&worker)
                .add("square", square(), &LoadOptions::new())
                .unwrap();
            let context = network
                .submit(with_x(counting(2, 2)), &RunOptions::new())
                .await
                .into_result()
                .unwrap();
            assert_eq!(
                context.output("y").unwrap(),
                &Tensor::vector(vec![4f32, 9.0]).into()
            );
        });
}

#[test]
fn a_completion_may_wait_for_the_same_worker() {
    let worker = serving(interpreter()).listen(LOOPBACK).unwrap();
    for threads in [0, 1] {
        let host = Host::builder()
            .threads(threads)
            .device(connect(&worker))
            .build()
            .unwrap();
        let network = host.add("square", square(), &LoadOptions::new()).unwrap();
        let (again, (answer, answered)) = (network.clone(), mpsc::channel());
        network.submit_with(with_x(counting(0, 1)), &RunOptions::new(), move |_| {
            answer.send(run(&again, counting(3, 1))).unwrap();
        });
        assert_eq!(
            answered.recv_timeout(Duration::from_secs(60)),
            Ok(Ok(counting(9, 1)))
        );
    }
}

#[test]
fn on_a_host_without_threads_a_local_completion_may_wait_for_a_worker() {
    let recorder = Recorder::default();
    let worker = serving(recorder.clone()).listen(LOOPBACK).unwrap();
    let host = Host::builder()
        .threads(0)
        .device(connect(&worker))
        .device(interpreter())
        .build()
        .unwrap();
    let remote = host.add("remote", square(), &LoadOptions::new()).unwrap();
    // Its first partition is remote and its second local, so it ends on whichever thread passes on
    // the worker's reply.
    let graph = of_a_pair(|builder, x| {
        let negative = builder.unary(UnaryOp::Neg, x)?;
        builder.unary(UnaryOp::Abs, negative)
    });
    let options = LoadOptions::new().with_denied("remote-interpreter", ["Abs"]);
    let mixed = host.add("mixed", graph, &options).unwrap();

    let (answer, answered) = mpsc::channel();
    mixed.submit_with(with_x(counting(1, 2)), &RunOptions::new(), move |_| {
        answer.send(run(&remote, counting(3, 2))).unwrap();
    });
    for _ in 0..2 {
        eventually("a run arrives", || !recorder.0.lock().unwrap().is_empty());
        let mut job = recorder.0.lock().unwrap().remove(0);
        job.operands().outputs[0] = job.operands().inputs[0].clone();
        job.finish(Ok(()));
    }
    let answer = answered.recv_timeout(Duration::from_secs(60));
    assert_eq!(answer, Ok(Ok(counting(3, 2))));
}

/// Keeps each job for the test to look at.
#[derive(Clone, Default)]
pub struct Recorder(pub Arc<Mutex<Vec<Job>>>);

impl Device for Recorder {
    fn name(&self) -> &str {
        "recorder"
    }

    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(Interpreter::new())
    }

    fn load(&self, _: &Arc<dyn Program>) -> tindra_backend::Result<Box<dyn Instance>> {
        Ok(Box::new(self.clone()))
    }

    fn memory_in_use(&self) -> usize {
        0
    }
}

impl Instance for Recorder {
    fn run(&self, job: Job) {
        self.0.lock().unwrap().push(job);
    }

    fn evict(&self) {}
}

#[test]
fn priorities_deadlines_and_cancellation_reach_the_workers_device() {
    let recorder = Recorder::default();
    let worker = serving(recorder.clone()).listen(LOOPBACK).unwrap();
    let host = Host::builder()
        .threads(1)
        .device(connect(&worker))
        .device(interpreter())
        .build()
        .unwrap();
    let network = host.add("square", square(), &LoadOptions::new()).unwrap();
    let deadline = Instant::now() + Duration::from_secs(1000);
    let pending = network.submit(
        with_x(counting(0, 1)),
        &RunOptions::new().with_priority(-7).with_deadline(deadline),
    );
    eventually("the run arrives", || !recorder.0.lock().unwrap().is_empty());
    let job = recorder.0.lock().unwrap().remove(0);
    assert!(job.priority() == -7 && !job.is_stopped());
    assert!((deadline..deadline + Duration::from_secs(60)).contains(&job.deadline().unwrap()));

    // The host's only thread is not waiting for the worker.
    let local = host
        .add(
            "local",
            square(),
            &LoadOptions::new().with_denied("remote-interpreter", ["Mul"]),
        )
        .unwrap();
    assert_eq!(run(&local, counting(3, 1)), Ok(counting(9, 1)));

    pending.ticket().cancel();
    eventually("the job is stopped", || job.is_stopped());
    job.finish(Err(Error::Stopped));
    eventually("the request's slot is free", || {
        host.statistics().total.active() == 0
    });
}

#[test]
fn what_a_worker_cannot_run_goes_to_another_device() {
    let worker = serving(Accelerator::new("fixed", Arc::new(Interpreter::new())))
        .listen(LOOPBACK)
        .unwrap();
    let (mut builder, was_seen) = (Builder::new(), Arc::new(AtomicBool::new(false)));
    let x = builder
        .input("x", TensorType::new(DType::F32, [2]))
        .unwrap();
    let y = builder.unary(UnaryOp::Neg, x).unwrap();
    let seen = was_seen.clone();
    builder
        .node(
            Op::Probe(Probe::new(move |_| seen.store(true, SeqCst))),
            &[y],
        )
        .unwrap();
    builder.output("y", y).unwrap();
    let graph = builder.finish().unwrap();
    let refused = host(&worker).add("main", graph.clone(), &LoadOptions::new());
    assert!(matches!(
        refused,
        Err(tindra_runtime::Error::Unsupported(reason)) if reason.contains("Probe")
    ));

    let host = Host::builder()
        .device(connect(&worker))
        .device(interpreter())
        .build()
        .unwrap();
    let network = host.add("main", graph, &LoadOptions::new()).unwrap();
    assert_eq!(
        run(&network, counting(1, 2)),
        Ok(Tensor::vector(vec![-1f32, -2.0]))
    );
    assert!(
        was_seen.load(SeqCst)
            && host
                .statistics()
                .devices
                .iter()
                .all(|device| device.runs == 1)
    );
}

/// Gives its operand back.
struct Unchanged;

impl CustomOperator for Unchanged {
    fn infer(&self, _: &Attributes, operands: &[&Fact]) -> tindra_ir::Result<Vec<Fact>> {
        Ok(vec![operands[0].ty().clone().into()])
    }

    fn run(&self, _: &Attributes, operands: &[Value]) -> tindra_ir::Result<Vec<Value>> {
        Ok(operands.to_vec())
    }
}

/// A graph from `x` to `y`, of two floats each.
fn of_a_pair(build: impl FnOnce(&mut Builder, ValueId) -> tindra_ir::Result<ValueId>) -> Graph {
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::F32, [2]))
        .unwrap();
    let y = build(&mut builder, x).unwrap();
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

#[test]
fn a_users_code_stays_local_under_a_standard_name_and_when_nested() {
    let worker = serving(interpreter()).listen(LOOPBACK).unwrap();
    let own_neg = Op::Custom(Custom::new(
        "",
        "Neg",
        Attributes::new(),
        Arc::new(Unchanged),
    ));
    let custom = of_a_pair(|builder, x| builder.add(own_neg, &[x]));
    let probed =
        of_a_pair(|builder, x| builder.node(Op::Probe(Probe::new(|_| ())), &[x]).map(|_| x));
    let nested = |body: &Graph| {
        of_a_pair(|builder, x| {
            let condition = builder.constant(Tensor::scalar(true))?;
            builder.add(
                Op::If {
                    then: body.clone().into(),
                    otherwise: body.clone().into(),
                },
                &[condition, x],
            )
        })
    };
    for graph in [nested(&custom), nested(&probed), custom] {
        let mixed = Host::builder()
            .threads(1)
            .device(connect(&worker))
            .device(interpreter())
            .build()
            .unwrap();
        let network = mixed
            .add("main", graph.clone(), &LoadOptions::new())
            .unwrap();
        assert_eq!(run(&network, counting(1, 2)), Ok(counting(1, 2)));
        let compiled = connect(&worker)
            .backend()
            .compile(graph, &Default::default());
        assert!(matches!(
            compiled,
            Err(Error::Unsupported(reason)) if reason.contains("is in this process")
        ));
    }
}

/// Weights that can be made unreadable, as by overwriting their file.
struct Flaky(Tensor, AtomicBool);

impl ByteSource for Flaky {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> std::io::Result<()> {
        into.copy_from_slice(&self.0.bytes()[offset as usize..][..into.len()]);
        if self.1.load(SeqCst) && offset > 0 {
            Err(std::io::Error::other("the file changed"))
        } else {
            Ok(())
        }
    }
}

#[test]
fn weights_are_read_again_for_a_restarted_worker() {
    let worker = serving(interpreter()).listen(LOOPBACK).unwrap();
    let (host, address) = (host(&worker), worker.address().to_string());
    let source = Arc::new(Flaky(counting(0, 100_000), AtomicBool::new(true)));
    let graph = offset(Constant::deferred(DType::F32, &[100_000], source.clone(), 0).unwrap());
    let add = || host.add("offset", graph.clone(), &LoadOptions::new());
    assert!(add().unwrap_err().to_string().contains("the file changed"));
    source.1.store(false, SeqCst);
    let (network, other) = (
        add().unwrap(),
        host.add("square", square(), &LoadOptions::new()).unwrap(),
    );
    let one = || Tensor::scalar(1f32);
    assert_eq!(run(&network, one()), Ok(counting(1, 100_000)));

    drop(worker);
    let is_lost = || host.devices().all(|device| device.is_lost());
    eventually("the worker is lost", is_lost);
    assert!(run(&network, one()).unwrap_err().is_lost_device());
    source.1.store(true, SeqCst);
    let _worker = serving(interpreter()).listen(&address).unwrap();
    eventually("the worker is back", || !is_lost());
    assert_eq!(run(&other, counting(3, 1)), Ok(counting(9, 1)));
    assert!(
        run(&network, one())
            .unwrap_err()
            .to_string()
            .contains("the file changed")
    );
    source.1.store(false, SeqCst);
    eventually("the program is loaded", || {
        run(&network, one()) == Ok(counting(1, 100_000))
    });
}
