//! Devices that are lost, that come back, and that are slow to load.

use std::sync::mpsc;

use tindra_runtime::{Error, LoadOptions, Outcome, RunOptions};

use crate::cases::{Checked, Subject};
use crate::devices::Fault;
use crate::fixtures::{SQUARES, X, context, has_y, square};
use crate::rig::{Rig, eventually, expect, expect_all, submit_many, two_threads};

cases! { "host":
    a_saturated_network_avoids_a_lost_device,
    losing_a_device_under_load_answers_each_request_once,
    a_network_that_needs_a_lost_device_names_it,
    a_device_that_keeps_a_load_or_a_run_waiting_holds_no_thread,
}

fn saturating() -> [LoadOptions; 2] {
    [
        LoadOptions::new(),
        LoadOptions::new().with_resident_transfers(true),
    ]
    .map(|options| options.with_saturation(true))
}

fn a_saturated_network_avoids_a_lost_device(subject: &Subject) -> Checked {
    for options in saturating() {
        let rig = subject.rig(2)?;
        let network = rig.host.add("main", square()?, &options)?;
        rig.devices[0].set_fault(Some(Fault::Lost));
        expect_all(submit_many(&network, 10), &SQUARES)?;
        assert_eq!(rig.runs(), [0, 10]);
        rig.devices[0].set_fault(None);
        eventually("it is used again", || {
            expect(&network, &SQUARES).is_ok() && rig.runs()[0] > 0
        });
    }
    Ok(())
}

fn losing_a_device_under_load_answers_each_request_once(subject: &Subject) -> Checked {
    for options in saturating() {
        let rig = subject.rig(2)?;
        let (answer, answers) = mpsc::channel();
        let network = rig.host.add("main", square()?, &options.with_slots(4))?;
        rig.close_gates();
        for answer in vec![answer; 20] {
            network.submit_with(context(&X), &RunOptions::new(), move |completion| {
                _ = answer.send(completion)
            });
        }
        assert_eq!(rig.runs(), [2, 2]);
        rig.devices[1].set_fault(Some(Fault::Lost));
        rig.open_gates();

        let (succeeded, failed): (Vec<_>, Vec<_>) =
            answers.iter().partition(|answer| answer.result.is_ok());
        assert!(
            succeeded
                .iter()
                .all(|answer| has_y(&answer.context, &SQUARES))
        );
        for answer in &failed {
            let result = &answer.result;
            assert!(matches!(result, Err(Error::Device { device, .. }) if device == "device1"));
            assert!(result.as_ref().is_err_and(Error::is_lost_device));
        }
        assert_eq!(succeeded.len(), 18);
        assert_eq!(failed.len(), 2);
        assert_eq!(rig.host.statistics().total.count(Outcome::Failed), 2);
        rig.host.remove("main")?;
        rig.assert_empty();
    }
    Ok(())
}

fn a_network_that_needs_a_lost_device_names_it(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let network = rig.host.add("main", square()?, &LoadOptions::new())?;
    rig.devices[0].set_fault(Some(Fault::Lost));
    let added = rig
        .host
        .add("other", square()?, &LoadOptions::new())
        .map(drop);
    for result in [network.run(&mut context(&X), &RunOptions::new()), added] {
        assert!(
            matches!(&result, Err(Error::Device { device, .. }) if device == "device0"),
            "{result:?}"
        );
    }
    rig.devices[0].set_fault(None);
    expect(&network, &SQUARES)?;
    expect(
        &rig.host.add("other", square()?, &LoadOptions::new())?,
        &SQUARES,
    )
}

fn a_device_that_keeps_a_load_or_a_run_waiting_holds_no_thread(subject: &Subject) -> Checked {
    let rig = Rig::new(two_threads().threads(1), subject.rigged(2))?;
    let network = rig
        .host
        .add("main", square()?, &LoadOptions::new().with_saturation(true))?;
    let host = rig.host.clone();
    let graph = square()?;
    for device in &rig.devices {
        device.loads().close();
    }
    let loading = std::thread::spawn(move || host.add("other", graph, &LoadOptions::new()));
    eventually("the load waits", || {
        rig.devices.iter().any(|device| device.loads().held() == 1)
    });

    rig.devices[0].runs().close();
    let pending = submit_many(&network, 2);
    eventually("the other device answers", || {
        pending.iter().any(|pending| pending.is_finished())
    });
    rig.open_gates();
    for device in &rig.devices {
        device.loads().open();
    }
    expect_all(pending, &SQUARES)?;
    expect(&loading.join().map_err(|_| "loading panicked")??, &SQUARES)
}
