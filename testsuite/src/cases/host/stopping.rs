//! Deadlines and cancellation.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tindra_backend::{Observer, Step};
use tindra_runtime::{Error, LoadOptions, Outcome, RequestLimits, RunOptions};

use crate::cases::{Checked, Subject};
use crate::fixtures::{SQUARES, X, context, powers, square};
use crate::rig::{Rig, eventually, expect, expect_all, submit, two_threads};

cases! { "host":
    a_deadline_stops_a_run,
    a_deadline_drops_a_waiter,
    a_device_that_cannot_stop_keeps_its_slot_but_not_the_caller,
    cancelling_answers_waiters_and_runs,
    a_blocked_completion_delays_no_other_deadline,
}

fn soon() -> RunOptions {
    RunOptions::new().with_timeout(Duration::from_millis(1))
}

/// Counts steps, and makes each take at least a given time.
struct SlowSteps {
    delay: Duration,
    count: AtomicUsize,
}

impl SlowSteps {
    fn new(delay: Duration) -> Arc<Self> {
        Arc::new(Self {
            delay,
            count: AtomicUsize::new(0),
        })
    }
}

impl Observer for SlowSteps {
    fn step(&self, _: &Step, work: &mut dyn FnMut()) {
        self.count.fetch_add(1, SeqCst);
        std::thread::sleep(self.delay);
        work();
    }
}

fn a_deadline_stops_a_run(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let exponents: Vec<f32> = [2.0].into_iter().chain([1.0; 1000]).collect();
    let network = rig.host.add(
        "main",
        powers(3, &exponents)?,
        &LoadOptions::new().with_optimize(false),
    )?;
    let is_idle = || rig.host.statistics().total.active() == 0;

    rig.close_gates();
    assert_eq!(
        network.submit(context(&X), &soon()).wait().result,
        Err(Error::Timeout)
    );
    rig.open_gates();

    // Steps can be slowed only where they are observed.
    let counter = SlowSteps::new(Duration::ZERO);
    network.run(
        &mut context(&X),
        &RunOptions::new().with_observer(counter.clone()),
    )?;
    let reports_steps = counter.count.load(SeqCst) >= 1000;
    let can_stop = rig.host.devices().all(|device| device.info().can_stop());
    if reports_steps && can_stop {
        for timeout in [1, 20].map(Duration::from_millis) {
            let slow = SlowSteps::new(Duration::from_millis(1));
            let options = RunOptions::new()
                .with_timeout(timeout)
                .with_observer(slow.clone());
            assert_eq!(network.run(&mut context(&X), &options), Err(Error::Timeout));
            assert_eq!(
                network.submit(context(&X), &options).wait().result,
                Err(Error::Timeout)
            );
            eventually("the runs end", is_idle);
            assert!(
                slow.count.load(SeqCst) < 100,
                "the chain did not stop early"
            );
        }
    }
    expect(&network, &SQUARES)
}

fn a_deadline_drops_a_waiter(subject: &Subject) -> Checked {
    let (rig, network) = subject.gated_square(RequestLimits::new(1, 1))?;
    let first = submit(&network, 0);
    let (answer, answered) = mpsc::channel();
    assert_eq!(network.run(&mut context(&X), &soon()), Err(Error::Timeout));
    network.submit_with(context(&X), &soon(), move |completion| {
        _ = answer.send(completion.result)
    });
    assert_eq!(answered.recv()?, Err(Error::Timeout));
    assert_eq!(rig.host.statistics().total.queued(), 0);
    rig.open_gates();
    expect_all([first], &SQUARES)?;
    assert_eq!(rig.runs()[0], 1);
    assert_eq!(rig.host.statistics().total.count(Outcome::TimedOut), 2);
    Ok(())
}

fn a_device_that_cannot_stop_keeps_its_slot_but_not_the_caller(subject: &Subject) -> Checked {
    let rig = Rig::new(
        two_threads(),
        subject
            .rigged(1)
            .map(|device| device.with_info(|info| info.with_can_stop(false))),
    )?;
    let network = rig
        .host
        .add("main", square()?, &LoadOptions::new().with_slots(1))?;
    rig.close_gates();
    // On a busy machine the deadline may pass before the device is given the run.
    while rig.runs()[0] == 0 {
        assert_eq!(network.run(&mut context(&X), &soon()), Err(Error::Timeout));
    }
    let next = submit(&network, 0);
    assert_eq!(rig.runs()[0], 1);
    assert_eq!(rig.host.statistics().total.queued(), 1);
    rig.open_gates();
    expect_all([next], &SQUARES)
}

fn cancelling_answers_waiters_and_runs(subject: &Subject) -> Checked {
    let (rig, network) = subject.gated_square(RequestLimits::new(1, 5))?;
    let [running, waiting, dropped, last] = [0; 4].map(|priority| submit(&network, priority));
    drop(dropped);
    for pending in [waiting, running] {
        pending.ticket().cancel();
        pending.ticket().cancel();
        let completion = pending.wait();
        assert!(
            completion.result == Err(Error::Cancelled) && completion.context.input("x").is_some()
        );
    }
    rig.open_gates();
    let too_late = last.ticket();
    expect_all([last], &SQUARES)?;
    too_late.cancel();
    assert_eq!(rig.runs()[0], 2);
    assert_eq!(rig.host.statistics().total.count(Outcome::Cancelled), 3);
    Ok(())
}

fn a_blocked_completion_delays_no_other_deadline(subject: &Subject) -> Checked {
    let (_rig, network) = subject.gated_square(RequestLimits::new(1, 5))?;
    let _running = submit(&network, 0);
    let (resume, resumed) = mpsc::channel::<()>();
    let (answer, answered) = mpsc::channel();
    network.submit_with(context(&X), &soon(), move |_| _ = resumed.recv());
    network.submit_with(context(&X), &soon(), move |completion| {
        _ = answer.send(completion.result)
    });
    assert_eq!(answered.recv()?, Err(Error::Timeout));
    drop(resume);
    Ok(())
}
