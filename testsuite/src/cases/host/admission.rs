//! Limits and priorities.

use std::sync::mpsc;
use std::thread;

use tindra_runtime::{Error, LoadOptions, Network, RequestLimits, RunOptions};

use crate::cases::{Checked, Subject};
use crate::fixtures::{SQUARES, X, assert_y, context, powers, square};
use crate::rig::{Rig, eventually, expect_all, submit, submit_many, two_threads};

cases! { "host":
    each_submission_is_run_or_refused,
    a_full_host_refuses_at_once,
    an_urgent_waiter_starts_first,
    urgent_requests_have_places_reserved,
    waiters_for_a_slot_start_by_priority,
    a_network_can_have_limits_of_its_own,
    callers_can_wait_for_room,
    a_long_queue_of_failures_does_not_overflow_the_stack,
}

fn each_submission_is_run_or_refused(subject: &Subject) -> Checked {
    let x = [1f32, 2.0, 3.0, 1.0, 2.0, 3.0, 1.0, 2.0, 3.0, 1.0];
    let rig = Rig::new(
        two_threads().limits(RequestLimits::new(1, 1)),
        subject.rigged(1),
    )?;
    let network = rig
        .host
        .add("main", powers(10, &[2.0, 2.0])?, &LoadOptions::new())?;
    for gated in [false, true] {
        if gated {
            rig.close_gates();
        }
        let (answer, answers) = mpsc::channel();
        for answer in std::iter::repeat_n(answer, 100) {
            network.submit_with(context(&x), &RunOptions::new(), move |completion| {
                _ = answer.send(completion)
            });
        }
        rig.open_gates();
        let (succeeded, refused): (Vec<_>, Vec<_>) = answers
            .iter()
            .partition(|completion| completion.result.is_ok());
        for completion in &succeeded {
            assert_y(&completion.context, &x.map(|x| x.powi(4)));
        }
        assert!(
            refused
                .iter()
                .all(|completion| completion.result == Err(Error::QueueFull))
        );
        assert_eq!(succeeded.len() + refused.len(), 100);
        assert!(!gated || succeeded.len() == 2);
    }
    Ok(())
}

fn a_full_host_refuses_at_once(subject: &Subject) -> Checked {
    let (rig, network) = subject.gated_square(RequestLimits::new(1, 0))?;
    let first = submit(&network, 0);
    let second = submit(&network, 9);
    assert!(second.is_finished(), "explicit limits reserve nothing");
    assert_eq!(second.wait().result, Err(Error::QueueFull));
    rig.open_gates();
    expect_all([first], &SQUARES)
}

/// Submits A, B and then the urgent C, where only one can run, and lets them through one at a time.
fn expect_urgent_waiter_first(rig: &Rig, network: &Network) -> Checked {
    let (answer, answers) = mpsc::channel();
    for (name, priority) in [('A', 0), ('B', 0), ('C', 1)] {
        let answer = answer.clone();
        let options = RunOptions::new().with_priority(priority);
        network.submit_with(context(&X), &options, move |done| {
            _ = answer.send(done.result.map(|()| name))
        });
    }
    assert_eq!(rig.host.statistics().total.queued(), 2);
    for expected in ['A', 'C', 'B'] {
        eventually("the next request starts", || {
            rig.devices[0].runs().let_one_through()
        });
        assert_eq!(answers.recv()??, expected);
    }
    Ok(())
}

fn an_urgent_waiter_starts_first(subject: &Subject) -> Checked {
    let (rig, network) = subject.gated_square(RequestLimits::new(1, 10))?;
    expect_urgent_waiter_first(&rig, &network)
}

fn waiters_for_a_slot_start_by_priority(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    rig.close_gates();
    let options = LoadOptions::new().with_slots(1);
    let network = rig.host.add("main", square()?, &options)?;
    expect_urgent_waiter_first(&rig, &network)
}

fn urgent_requests_have_places_reserved(subject: &Subject) -> Checked {
    // A device with limited memory would have few slots.
    let rig = subject.rig(1)?;
    let network = rig
        .host
        .add("main", square()?, &LoadOptions::new().with_slots(64))?;
    rig.close_gates();
    // By default 48 requests run and 100 wait, and 8 more places are reserved for urgent ones.
    let mut pending = submit_many(&network, 148);
    assert_eq!(submit(&network, 0).wait().result, Err(Error::QueueFull));
    pending.extend((0..8).map(|_| submit(&network, 1)));
    assert_eq!(rig.runs()[0], 56);
    assert_eq!(rig.host.statistics().total.queued(), 100);
    assert_eq!(submit(&network, 1).wait().result, Err(Error::QueueFull));
    rig.open_gates();
    expect_all(pending, &SQUARES)
}

fn a_network_can_have_limits_of_its_own(subject: &Subject) -> Checked {
    let (rig, roomy) = subject.gated_square(RequestLimits::new(3, 10))?;
    let narrow = rig.host.add(
        "narrow",
        square()?,
        &LoadOptions::new().with_limits(RequestLimits::new(1, 1)),
    )?;
    let mut pending = submit_many(&narrow, 2);
    assert_eq!(submit(&narrow, 0).wait().result, Err(Error::QueueFull));
    pending.extend(submit_many(&roomy, 3));
    assert_eq!(
        rig.devices[0].runs_by_instance(),
        [2, 1],
        "a waiter holds up no other network"
    );
    rig.open_gates();
    expect_all(pending, &SQUARES)
}

fn callers_can_wait_for_room(subject: &Subject) -> Checked {
    let (rig, network) = subject.gated_square(RequestLimits::new(1, 0))?;
    let patient = RunOptions::new().with_wait_for_room(true);
    let (answer, answered) = mpsc::channel();
    let pending = [submit(&network, 0), network.submit(context(&X), &patient)];
    let submitter = thread::spawn(move || {
        network.submit_with(context(&X), &patient, move |done| _ = answer.send(done))
    });
    assert!(!submitter.is_finished() && !pending[1].is_finished());
    rig.open_gates();
    assert_y(&answered.recv()?.into_result()?, &SQUARES);
    expect_all(pending, &SQUARES)
}

fn a_long_queue_of_failures_does_not_overflow_the_stack(subject: &Subject) -> Checked {
    let (rig, network) = subject.gated_square(RequestLimits::new(1, 5000))?;
    let pending = submit_many(&network, 5000);
    rig.devices[0].set_fault(Some(crate::devices::Fault::Run));
    rig.open_gates();
    assert!(
        pending
            .into_iter()
            .all(|pending| matches!(pending.wait().result, Err(Error::Device { .. })))
    );
    Ok(())
}
