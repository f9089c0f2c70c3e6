//! Models of the shipped host, executor and parallel device. The command is in
//! `docs/internals/testing.md`.
//!
//! Most hosts here have no workers, so a stage runs on the thread that opens its gate.
#![cfg(loom)]

use std::sync::{Arc, Mutex};
use std::time::Duration;

use loom::thread::{self, JoinHandle};
use tindra_interpreter::Interpreter;
use tindra_ir::op::BinaryOp;
use tindra_ir::{Builder, DType, Dim, Graph, Op, Tensor, TensorType};
use tindra_runtime::parallel::{ParallelDevice, ParallelTensor};
use tindra_runtime::{Batching, Network, Outcome, PartitionConfig, Pending, RunOptions};
use tindra_runtime::{
    Completion, Config, Context, Device, Error, Host, LoadOptions, LocalDevice, Mode, RequestLimits,
};
use tindra_testsuite::devices::{Fault, Rigged};

/// Loom's own stacks are too small for loading a graph.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new()
        .stack_size(1 << 15)
        .spawn(work)
        .unwrap()
}

fn model(preemptions: usize, scenario: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 10_000;
    model.check(move || spawn(scenario).join().unwrap());
}

fn host<const N: usize>(threads: usize, limits: RequestLimits) -> (Host, [Arc<Rigged>; N]) {
    let local = |index: usize| {
        Arc::new(LocalDevice::new(
            &index.to_string(),
            Arc::new(Interpreter::new()),
        ))
    };
    let devices: [_; N] = std::array::from_fn(|index| Arc::new(Rigged::new(local(index))));
    let erased = devices
        .iter()
        .map(|device| device.clone() as Arc<dyn Device>);
    (
        Host::builder()
            .threads(threads)
            .limits(limits)
            .devices(erased)
            .build()
            .unwrap(),
        devices,
    )
}

/// `y = x² + 2x`, from nodes named `left`, `right` and `sum`.
fn graph() -> Graph {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::F32)).unwrap();
    let mut node = |name, op, a, b| {
        builder
            .binary(op, a, b)
            .inspect(|&value| builder.name_value(value, name))
            .unwrap()
    };
    let (left, right) = (
        node("left", BinaryOp::Mul, x, x),
        node("right", BinaryOp::Add, x, x),
    );
    let y = node("sum", BinaryOp::Add, left, right);
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

fn context() -> Context {
    Context::from_iter([("x", Tensor::scalar(3f32))])
}

fn submit(network: &Network) -> Pending {
    network.submit(context(), &RunOptions::new())
}

fn checked(completion: Completion) -> Result<(), Error> {
    completion
        .into_result()
        .map(|context| assert_eq!(context.output("y"), Ok(&Tensor::scalar(15f32).into())))
}

fn gated(threads: usize, limits: RequestLimits) -> (Host, Arc<Rigged>, Network) {
    let (host, [device]) = host(threads, limits);
    let network = host.add("main", graph(), &LoadOptions::new()).unwrap();
    device.runs().close();
    (host, device, network)
}

fn open_elsewhere(device: &Arc<Rigged>) -> JoinHandle<()> {
    let device = device.clone();
    spawn(move || device.runs().open())
}

#[test]
fn admission_races_with_completion() {
    model(3, || {
        let (_host, device, network) = gated(0, RequestLimits::new(1, 1));
        let (first, opener) = (submit(&network), open_elsewhere(&device));
        network.run(&mut context(), &RunOptions::new()).unwrap();
        checked(first.wait()).unwrap();
        opener.join().unwrap();
    });
}

#[test]
fn a_full_host_refuses_until_the_answer() {
    model(3, || {
        let (_host, device, network) = gated(1, RequestLimits::new(1, 0));
        let first = submit(&network);
        assert_eq!(checked(submit(&network).wait()), Err(Error::QueueFull));
        device.runs().open();
        checked(first.wait()).unwrap();
        network
            .run(&mut context(), &RunOptions::new())
            .expect("an answered request has made room");
    });
}

#[test]
fn two_threads_add_and_remove_one_name() {
    model(3, || {
        let (host, [device]) = host(0, RequestLimits::default());
        let add_and_remove = |host: Host| {
            let (added, removed) = (
                host.add("main", graph(), &LoadOptions::new()),
                host.remove("main"),
            );
            assert!(matches!(
                (&added, &removed),
                (
                    Ok(_) | Err(Error::Duplicate(_)),
                    Ok(()) | Err(Error::NotFound(_))
                )
            ));
            i32::from(added.is_ok()) - i32::from(removed.is_ok())
        };
        let theirs = host.clone();
        let other = spawn(move || add_and_remove(theirs));
        assert_eq!(add_and_remove(host.clone()) + other.join().unwrap(), 0);
        assert!(host.networks().is_empty() && device.loaded() == 0);
    });
}

#[test]
fn removal_races_with_accepted_requests() {
    model(2, || {
        let (host, device, network) = gated(0, RequestLimits::new(1, 1));
        let (accepted, opener) = (
            [submit(&network), submit(&network)],
            open_elsewhere(&device),
        );
        host.remove("main").unwrap();
        assert_eq!(device.loaded(), 0);
        assert_eq!(
            checked(submit(&network).wait()),
            Err(Error::NotFound("main".into()))
        );
        accepted
            .into_iter()
            .for_each(|pending| checked(pending.wait()).unwrap());
        opener.join().unwrap();
    });
}

#[test]
fn removal_races_with_submission() {
    model(3, || {
        let (host, [device]) = host(0, RequestLimits::default());
        let network = host.add("main", graph(), &LoadOptions::new()).unwrap();
        let submitter = spawn(move || checked(submit(&network).wait()));
        host.remove("main").unwrap();
        assert_eq!((device.loaded(), host.statistics().total.active()), (0, 0));
        assert!(matches!(
            submitter.join().unwrap(),
            Ok(()) | Err(Error::NotFound(_))
        ));
    });
}

/// A second request, which waits behind a gated one, is stopped while that one finishes and starts
/// it.
fn completes_exactly_once(options: RunOptions, cancels: bool) {
    let (host, device, network) = gated(0, RequestLimits::new(1, 1));
    let (first, answers) = (submit(&network), Arc::new(Mutex::new(Vec::new())));
    let theirs = answers.clone();
    let ticket = network.submit_with(context(), &options, move |answer| {
        theirs.lock().unwrap().push(answer)
    });
    let opener = open_elsewhere(&device);
    if cancels {
        ticket.cancel();
    }
    opener.join().unwrap();
    checked(first.wait()).unwrap();
    host.shut_down();

    let answers: Vec<_> = answers.lock().unwrap().drain(..).map(checked).collect();
    assert!(
        matches!(
            answers[..],
            [Ok(()) | Err(Error::Cancelled | Error::Timeout)]
        ),
        "{answers:?}"
    );
    let total = host.statistics().total;
    let counted: u64 = [Outcome::Succeeded, Outcome::Cancelled, Outcome::TimedOut]
        .map(|o| total.count(o))
        .iter()
        .sum();
    assert_eq!((counted, total.active(), total.queued()), (2, 0, 0));
}

#[test]
fn completion_races_with_cancellation() {
    model(3, || completes_exactly_once(RunOptions::new(), true));
}

#[test]
fn completion_races_with_expiry() {
    model(2, || {
        completes_exactly_once(
            RunOptions::new().with_timeout(Duration::from_secs(3600)),
            false,
        )
    });
}

#[test]
fn passing_on_a_deferred_request_races_with_cancellation() {
    model(3, || {
        let (host, [_device]) = host(0, RequestLimits::default());
        let network = host.add("main", graph(), &LoadOptions::new()).unwrap();
        let (pending, deferred) = network.defer(context(), &RunOptions::new());
        let compiler = spawn(move || deferred.unwrap().submit_to(&network, |_| ()));
        pending.ticket().cancel();
        let answer = pending.wait();
        assert!(answer.context.input("x").is_some());
        assert!(matches!(checked(answer), Ok(()) | Err(Error::Cancelled)));
        compiler.join().unwrap();

        let total = host.statistics().total;
        let counted = total.count(Outcome::Succeeded) + total.count(Outcome::Cancelled);
        assert_eq!((counted, total.active()), (1, 0));
    });
}

/// Two branches, on devices of their own, end on different threads. Returns how often the sum was
/// started.
fn two_branches(left_fault: Option<Fault>, expect: fn(Result<(), Error>)) -> usize {
    let (host, devices) = host::<3>(0, RequestLimits::default());
    let names = ["left", "right", "sum"].into_iter().enumerate();
    let partition = |(at, name): (usize, _)| {
        PartitionConfig::new(name)
            .with_logical_devices([at])
            .with_device(&at.to_string())
    };
    let config = names
        .clone()
        .fold(Config::new(names.map(partition)), |config, (at, name)| {
            config.with_node(name, at)
        });
    let network = host
        .add(
            "main",
            graph(),
            &LoadOptions::new().with_partitioning(Mode::Configured(config)),
        )
        .unwrap();
    devices[..2].iter().for_each(|device| device.runs().close());
    devices[0].set_fault(left_fault);

    let pending = submit(&network);
    let openers = [open_elsewhere(&devices[0]), open_elsewhere(&devices[1])];
    expect(checked(pending.wait()));
    let is_quiet = host
        .statistics()
        .devices
        .iter()
        .all(|device| device.outstanding == 0);
    openers
        .into_iter()
        .for_each(|opener| opener.join().unwrap());
    assert!(
        is_quiet,
        "the answer comes after every started stage has ended"
    );
    devices[2].runs_by_instance()[0]
}

#[test]
fn two_branches_start_their_consumer_once() {
    model(2, || assert_eq!(two_branches(None, Result::unwrap), 1));
}

#[test]
fn failure_races_with_completion() {
    fn is_the_fault(result: Result<(), Error>) {
        assert!(matches!(result, Err(Error::Device { device, .. }) if device == "0"));
    }
    model(2, || {
        assert_eq!(two_branches(Some(Fault::Run), is_the_fault), 0)
    });
}

/// A parallel device with `[1, 2]` on it, whose runs are held.
fn gated_parallel() -> (ParallelDevice, [Arc<Rigged>; 2], ParallelTensor) {
    let (host, devices) = host(0, RequestLimits::default());
    let parallel = ParallelDevice::new(&host, ["0", "1"]).unwrap();
    let v = parallel.pack([1f32, 2.0].map(Tensor::scalar)).unwrap();
    devices.iter().for_each(|device| device.runs().close());
    (parallel, devices, v)
}

#[test]
fn parallel_calls_race_with_their_operands() {
    model(2, || {
        let (parallel, devices, v) = gated_parallel();
        let doubled = parallel.binary(BinaryOp::Add, &v, &v).unwrap();
        let openers = devices.each_ref().map(open_elsewhere);
        assert_eq!(
            parallel.unpack(&parallel.sum(&doubled).unwrap()).unwrap(),
            [6f32; 2].map(Tensor::scalar)
        );
        parallel.synchronize().unwrap();
        openers
            .into_iter()
            .for_each(|opener| opener.join().unwrap());
    });
}

#[test]
fn parallel_failure_races_with_its_sibling() {
    model(2, || {
        let (parallel, devices, v) = gated_parallel();
        let doubled = parallel.binary(BinaryOp::Add, &v, &v).unwrap();
        devices[1].set_fault(Some(Fault::Run));
        let opener = open_elsewhere(&devices[1]);
        devices[0].runs().open();
        for result in [parallel.unpack(&doubled).map(drop), parallel.synchronize()] {
            assert!(
                matches!(&result, Err(Error::Device { device, .. }) if device == "1"),
                "{result:?}"
            );
        }
        opener.join().unwrap();
    });
}

#[test]
fn parallel_cancellation_races_with_completion() {
    model(2, || {
        let (parallel, devices, v) = gated_parallel();
        let doubled = parallel.binary(BinaryOp::Add, &v, &v).unwrap();
        let opener = spawn(move || devices.iter().for_each(|device| device.runs().open()));
        parallel.cancel();
        let read = parallel.unpack(&doubled);
        assert!(
            read == Err(Error::Cancelled) || read == Ok([2f32, 4.0].map(Tensor::scalar).to_vec()),
            "{read:?}"
        );
        assert!(matches!(
            parallel.synchronize(),
            Ok(()) | Err(Error::Cancelled)
        ));
        opener.join().unwrap();
    });
}

/// A network that gives `[10, 11][x]`, whose one run is held at the gate, and two requests that
/// have queued behind it. They become a batch when the gate lets that run through.
fn queued_batch(indices: [i64; 2], options: &RunOptions) -> (Host, Arc<Rigged>, [Pending; 2]) {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(DType::I64, [Dim::symbol("rows")]));
    let table = builder.ints(&[10, 11]).unwrap();
    let y = builder.add(Op::Gather { axis: 0 }, &[table, x.unwrap()]);
    builder.output("y", y.unwrap()).unwrap();
    let (host, [device]) = host(0, RequestLimits::default());
    let batching = LoadOptions::new().with_batching(Batching::proved());
    let network = host
        .add("main", builder.finish().unwrap(), &batching)
        .unwrap();

    device.runs().close();
    let row = |index: i64| Context::from_iter([("x", Tensor::vector(vec![index]))]);
    let plain = RunOptions::new();
    network.submit_with(row(0), &plain, drop);
    let first = network.submit(row(indices[0]), options);
    (
        host,
        device,
        [first, network.submit(row(indices[1]), &plain)],
    )
}

fn looked_up(pending: Pending) -> Result<i64, Error> {
    let context = pending.wait().into_result()?;
    Ok(context.output("y")?.tensor()?.to_ints()?[0])
}

/// Each of the three requests was counted once, and none holds the network any more.
fn assert_all_ended(host: &Host) {
    host.remove("main").unwrap();
    let total = host.statistics().total;
    let outcomes = [
        Outcome::Succeeded,
        Outcome::Failed,
        Outcome::Cancelled,
        Outcome::TimedOut,
    ];
    let counted: u64 = outcomes.into_iter().map(|x| total.count(x)).sum();
    assert_eq!((counted, total.active(), total.queued()), (3, 0, 0));
}

#[test]
fn a_cancellation_races_with_a_batch() {
    model(3, || {
        let (host, device, [first, second]) = queued_batch([0, 1], &RunOptions::new());
        let opener = open_elsewhere(&device);
        first.ticket().cancel();
        assert!(matches!(looked_up(first), Ok(10) | Err(Error::Cancelled)));
        assert_eq!(looked_up(second), Ok(11));
        opener.join().unwrap();
        assert_all_ended(&host);
    });
}

#[test]
fn every_member_is_cancelled_while_a_batch_runs() {
    model(3, || {
        let (host, device, members) = queued_batch([0, 1], &RunOptions::new());
        let opener = open_elsewhere(&device);
        drop(members);
        opener.join().unwrap();
        assert_all_ended(&host);
    });
}

#[test]
fn a_cancellation_races_with_the_failure_of_a_batch() {
    model(3, || {
        let (host, device, [good, bad]) = queued_batch([1, 7], &RunOptions::new());
        let opener = open_elsewhere(&device);
        good.ticket().cancel();
        assert!(matches!(looked_up(good), Ok(11) | Err(Error::Cancelled)));
        assert!(matches!(looked_up(bad), Err(Error::Device { .. })));
        opener.join().unwrap();
        assert_all_ended(&host);
    });
}

#[test]
fn a_deadline_races_with_a_batch() {
    model(2, || {
        let options = RunOptions::new().with_timeout(Duration::from_secs(3600));
        let (host, device, [first, second]) = queued_batch([0, 1], &options);
        device.runs().open();
        assert!(matches!(looked_up(first), Ok(10) | Err(Error::Timeout)));
        assert_eq!(looked_up(second), Ok(11));
        assert_all_ended(&host);
        host.shut_down();
    });
}
