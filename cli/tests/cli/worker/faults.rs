//! Workers and clients that are killed, stopped, restarted and drained.

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tindra::ir::op::BinaryOp;
use tindra::ir::{Builder, TensorType};
use tindra::remote::Connector;
use tindra::runtime::parallel::ParallelDevice;
use tindra::runtime::{Device, Error, Network};
use tindra::{Context, DType, Host, LoadOptions, RunOptions, Tensor};

use super::Process;
use crate::DIGITS;

const FLAGS: &[&str] = &["--threads", "1"];

fn signal(process: u32, name: &str) {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -{name} {process}")])
            .status()
            .unwrap()
            .success()
    );
}

#[track_caller]
fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "it never happened that {what}"
        );
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn host(workers: &[Process]) -> Host {
    let connector = Connector::new().with_patience(Duration::from_secs(3));
    let device =
        |worker: &Process| Arc::new(connector.device(&worker.address).unwrap()) as Arc<dyn Device>;
    Host::builder()
        .devices(workers.iter().map(device))
        .build()
        .unwrap()
}

/// Adds 0, 1, 2 and so on to a number, saturated. The weights are large enough to travel apart from
/// the graph.
fn ramp(host: &Host) -> Network {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::I64)).unwrap();
    let weights = builder
        .constant(Tensor::vector((0..1000i64).collect()))
        .unwrap();
    let y = builder.binary(BinaryOp::Add, x, weights).unwrap();
    builder.output("y", y).unwrap();
    host.add(
        "ramp",
        builder.finish().unwrap(),
        &LoadOptions::new().with_saturation(true),
    )
    .unwrap()
}

/// Keeps eight requests in flight while `disturb` runs. Checks that each is completed once, with
/// its own answer or an error, and returns the errors.
fn under_load(network: &Network, disturb: impl FnOnce()) -> Vec<Error> {
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }

    let (is_over, (complete, completions)) = (&AtomicBool::new(false), mpsc::channel());
    let load = move || {
        let (mut answers, mut errors, mut open) = (Vec::<u8>::new(), Vec::new(), 0);
        loop {
            while open < 8 && !is_over.load(SeqCst) {
                let (number, complete) = (answers.len() as i64, complete.clone());
                let context = Context::from_iter([("x", Tensor::scalar(number))]);
                network.submit_with(context, &RunOptions::new(), move |done| {
                    complete.send((number, done)).unwrap()
                });
                answers.push(0);
                open += 1;
            }
            if open == 0 {
                break;
            }
            let (number, completion) = completions
                .recv_timeout(Duration::from_secs(60))
                .expect("a request hangs");
            answers[number as usize] += 1;
            open -= 1;
            match completion.into_result() {
                Ok(context) => {
                    let expected = Tensor::vector((number..number + 1000).collect());
                    assert_eq!(context.output("y").unwrap().tensor().unwrap(), &expected);
                }
                Err(error) => errors.push(error),
            }
        }
        assert!(answers.iter().all(|&count| count == 1));
        errors
    };
    std::thread::scope(|scope| {
        let (load, finish) = (scope.spawn(load), Finish(is_over));
        disturb();
        drop(finish);
        load.join().unwrap()
    })
}

/// Waits until a device has ended more runs than can have been in flight.
#[track_caller]
fn is_used(host: &Host, device: usize) {
    let runs = || host.statistics().devices[device].runs;
    let before = runs();
    eventually("the device is used", || runs() > before + 30);
}

fn is_lost(host: &Host, device: usize) -> bool {
    host.devices().nth(device).unwrap().is_lost()
}

#[test]
fn killing_stopping_and_restarting_a_worker_completes_each_request_once() {
    let mut workers = [(); 2].map(|()| Process::start(FLAGS));
    let (host, address) = (host(&workers), workers[0].address.clone());
    let network = ramp(&host);
    let errors = under_load(&network, || {
        is_used(&host, 0);
        for fault in ["KILL", "STOP"] {
            signal(workers[0].child.id(), fault);
            eventually("the worker is lost", || is_lost(&host, 0));
            is_used(&host, 1);
            match fault {
                "KILL" => workers[0] = Process::start_at(&address, FLAGS),
                _ => signal(workers[0].child.id(), "CONT"),
            }
            eventually("the worker is back", || !is_lost(&host, 0));
            is_used(&host, 0);
        }
    });
    assert!(
        (1..=32).contains(&errors.len()),
        "only requests in flight may fail, but {} did",
        errors.len()
    );
    assert!(
        errors
            .iter()
            .all(|error| error.is_lost_device() && error.to_string().contains(&address)),
        "{errors:?}"
    );
    assert_eq!(under_load(&network, || is_used(&host, 0)), []);
}

#[test]
fn a_worker_drains_on_sigterm_and_fails_no_request() {
    let mut workers = [(); 2].map(|()| Process::start(FLAGS));
    let host = host(&workers);
    let errors = under_load(&ramp(&host), || {
        is_used(&host, 0);
        signal(workers[0].child.id(), "TERM");
        assert!(workers[0].child.wait().unwrap().success());
        is_used(&host, 1);
    });
    assert_eq!(errors, []);
}

#[test]
fn stopping_a_worker_mid_operation_gives_an_error_that_names_it() {
    for fault in ["KILL", "STOP"] {
        let workers = [(); 2].map(|()| Process::start(FLAGS));
        let parallel = ParallelDevice::new(
            &host(&workers),
            workers.iter().map(|worker| &worker.address),
        )
        .unwrap();
        let v = parallel.pack([3f32, -2.0].map(Tensor::scalar)).unwrap();
        let square = || parallel.binary(BinaryOp::Mul, &v, &v).unwrap();
        assert_eq!(
            parallel.unpack(&square()).unwrap(),
            [9f32, 4.0].map(Tensor::scalar)
        );
        signal(workers[1].child.id(), "STOP");
        // Queued without a round trip, which could not end.
        let result = square();
        signal(workers[1].child.id(), fault);
        let error = parallel.unpack(&result).unwrap_err().to_string();
        assert!(
            error.contains(&workers[1].address) && !error.contains(&workers[0].address),
            "{error}"
        );
    }
}

#[test]
fn a_worker_frees_what_a_vanished_client_held() {
    let worker = Process::start(&["--patience", "2"]);
    let watcher = Connector::new().device(&worker.address).unwrap();
    let held = || watcher.memory_of_all_clients().unwrap();
    for fault in ["KILL", "STOP"] {
        let mut client = Command::new(env!("CARGO_BIN_EXE_tindra"));
        client
            .args([
                "bench",
                DIGITS,
                "--seconds",
                "100",
                "--remote",
                &worker.address,
            ])
            .stderr(Stdio::null());
        let client = Process {
            child: client.spawn().unwrap(),
            address: String::new(),
        };
        eventually("the client loads its model", || held() > 0);
        signal(client.child.id(), fault);
        eventually("the worker frees it", || held() == 0);
    }
}
