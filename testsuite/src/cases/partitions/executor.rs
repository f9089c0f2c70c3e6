//! Running partitions, and moving values between them.

use tindra_backend::device::Device;
use tindra_ir::Graph;
use tindra_runtime::{Context, Error, LoadOptions, Outcome, Route, RunOptions};

use crate::cases::{Checked, Subject};
use crate::devices::Fault;
use crate::fixtures::{
    FOURTH_POWERS, SQUARES, X, assert_y, context, cut, cut_with, diamond, powers, product, square,
};
use crate::rig::{
    Rig, eventually, expect, expect_all, on_threads, submit, submit_many, two_threads,
};

cases! { "partitions":
    peer_and_resident_transfers_work_together,
    resident_transfers_work_alone,
    peer_transfers_work_alone,
    slots_are_dealt_over_devices,
    a_failed_load_undoes_everything,
    a_failure_stops_later_partitions,
    replicas_of_a_partition_take_turns,
    an_output_can_be_run_but_not_fetched,
    many_threads_run_three_partitions,
    an_urgent_request_runs_three_partitions,
    mixed_priorities_run_three_partitions,
    independent_partitions_overlap_and_an_error_waits_for_both,
    successive_requests_overlap,
    a_failed_copy_fails_the_request,
}

/// Four partitions on logical devices 0, 1, 1 and 2, which are the physical ones of those numbers.
fn chain() -> Checked<(Graph, LoadOptions)> {
    let stages: [(&[&str], &[usize]); 4] = [
        (&["pow0"], &[0]),
        (&["pow1"], &[1]),
        (&["pow2"], &[1]),
        (&["output"], &[2]),
    ];
    let options = cut_with(&stages, |index, partition| {
        partition.with_device(&format!("device{}", stages[index].1[0]))
    });
    Ok((powers(3, &[2.0, 2.0, 1.0])?, options))
}

/// Expects `peer` and `resident` of the chain's three transfers to take those routes. The rest go
/// through the host, as do those whose route the device does not offer.
fn expect_routes(subject: &Subject, peer: usize, resident: usize) -> Checked {
    let rig = subject.rig(3)?;
    let (graph, options) = chain()?;
    let network = rig.host.add(
        "main",
        graph,
        &options
            .with_peer_transfers(peer > 0)
            .with_resident_transfers(resident > 0),
    )?;
    let mut context = context(&X);
    for _ in 0..2 {
        network.run(&mut context, &RunOptions::new())?;
        assert_y(&context, &FOURTH_POWERS);
    }
    let keeps_values = rig.devices[1].info().keeps_values();
    let has_peer_route = keeps_values && rig.devices[1].reaches(&*rig.devices[0]);
    let resident = if keeps_values { resident } else { 0 };
    let peer = if has_peer_route { peer } else { 0 };
    let counted = [Route::Peer, Route::Resident, Route::Host]
        .map(|route| rig.host.statistics().total.transfers(route));
    assert_eq!(
        counted,
        [peer, resident, 3 - peer - resident].map(|count| 2 * count as u64)
    );
    rig.host.remove("main")?;
    rig.assert_empty();
    Ok(())
}

fn peer_and_resident_transfers_work_together(subject: &Subject) -> Checked {
    expect_routes(subject, 2, 1)
}

fn resident_transfers_work_alone(subject: &Subject) -> Checked {
    expect_routes(subject, 0, 1)
}

fn peer_transfers_work_alone(subject: &Subject) -> Checked {
    expect_routes(subject, 2, 0)
}

fn slots_are_dealt_over_devices(subject: &Subject) -> Checked {
    let rig = subject.rig(3)?;
    let options = cut(&[(&["pow0"], &[0]), (&["output"], &[1, 2])])
        .with_peer_transfers(true)
        .with_resident_transfers(true);
    let network = rig.host.add("main", square()?, &options.with_slots(4))?;
    let outputs = network.partitions()?.remove(1).devices;
    let outputs: Vec<_> = rig
        .devices
        .iter()
        .filter(|device| outputs.iter().any(|name| name == device.name()))
        .collect();
    for device in &outputs {
        device.runs().close();
    }
    let pending = submit_many(&network, 50);
    eventually("each device has two slots", || {
        outputs.iter().all(|device| device.runs().held() == 2)
    });
    rig.open_gates();
    expect_all(pending, &SQUARES)
}

fn a_failed_load_undoes_everything(subject: &Subject) -> Checked {
    let rig = subject.rig_with_memory(3, 1 << 26)?;
    let (graph, options) = chain()?;
    rig.devices[2].set_fault(Some(Fault::Load));
    let failed = rig.host.add("main", graph.clone(), &options);
    assert!(matches!(failed, Err(Error::Device { device, .. }) if device == "device2"));
    rig.assert_empty();
    rig.devices[2].set_fault(None);
    expect(&rig.host.add("main", graph, &options)?, &FOURTH_POWERS)
}

fn a_failure_stops_later_partitions(subject: &Subject) -> Checked {
    let rig = subject.rig(3)?;
    let (graph, options) = chain()?;
    let network = rig.host.add("main", graph, &options)?;
    rig.devices[1].set_fault(Some(Fault::Run));
    let result = submit(&network, 0).wait().result;
    assert!(matches!(result, Err(Error::Device { device, .. }) if device == "device1"));
    assert_eq!(rig.runs(), vec![1, 1, 0]);
    assert_eq!(rig.host.statistics().total.count(Outcome::Failed), 1);
    rig.devices[1].set_fault(None);
    expect(&network, &FOURTH_POWERS)
}

fn replicas_of_a_partition_take_turns(subject: &Subject) -> Checked {
    let rig = subject.rig(2)?;
    let options = cut_with(
        &[(&["pow0"], &[0]), (&["output"], &[1])],
        |index, partition| match index {
            0 => partition.with_replication(2).with_device("device0"),
            _ => partition,
        },
    );
    let network = rig.host.add("main", square()?, &options)?;
    expect_all(submit_many(&network, 50), &SQUARES)?;
    assert_eq!(
        [
            rig.devices[0].runs_by_instance(),
            rig.devices[1].runs_by_instance()
        ],
        [vec![25, 25], vec![50]]
    );
    Ok(())
}

fn sub_pools(subject: &Subject) -> Checked<Rig> {
    Rig::new(
        two_threads()
            .threads(16)
            .sub_pool(8, 0.0..0.4)
            .sub_pool(8, 0.4..1.0),
        subject.rigged(2),
    )
}

fn fetch_one_output(subject: &Subject, priority: i32) -> Checked {
    let rig = sub_pools(subject)?;
    let (graph, options) = product([3.0, 2.0, -1.0, 0.0])?;
    let network = rig.host.add("main", graph, &options)?;
    let only_y = RunOptions::new().with_priority(priority).with_fetch(["y"]);
    for (options, runs_so_far) in [(only_y.clone().with_also_run(["z"]), 3), (only_y, 5)] {
        let context = network
            .submit(Context::new(), &options)
            .wait()
            .into_result()?;
        assert_y(&context, &[5.0, -1.0]);
        assert!(context.outputs().count() == 1 && context.output("z").is_err());
        assert_eq!(rig.runs().iter().sum::<usize>(), runs_so_far);
    }
    Ok(())
}

fn an_output_can_be_run_but_not_fetched(subject: &Subject) -> Checked {
    fetch_one_output(subject, 0)
}

fn an_urgent_request_runs_three_partitions(subject: &Subject) -> Checked {
    fetch_one_output(subject, 1)
}

fn run_from_four_threads(subject: &Subject, priorities: i32) -> Checked {
    let rig = sub_pools(subject)?;
    let (graph, options) = product([1.0, 2.0, 3.0, 4.0])?;
    let network = rig.host.add("main", graph, &options)?;
    let client = |thread: usize| {
        let mut context = Context::new();
        for run in 0..1000 {
            let options = RunOptions::new().with_priority(run % priorities);
            match thread % 2 {
                0 => network.run(&mut context, &options)?,
                _ => context = network.submit(context, &options).wait().into_result()?,
            }
            assert_y(&context, &[3.0, 7.0]);
        }
        Ok(())
    };
    on_threads(4, client).map(drop)
}

fn many_threads_run_three_partitions(subject: &Subject) -> Checked {
    run_from_four_threads(subject, 1)
}

fn mixed_priorities_run_three_partitions(subject: &Subject) -> Checked {
    run_from_four_threads(subject, 4)
}

fn independent_partitions_overlap_and_an_error_waits_for_both(subject: &Subject) -> Checked {
    let rig = subject.rig(3)?;
    let stages: [(&[&str], &[usize]); 4] = [
        (&["top"], &[0]),
        (&["left"], &[1]),
        (&["right"], &[2]),
        (&[], &[0]),
    ];
    let options = cut_with(&stages, |index, partition| {
        partition.with_device(&format!("device{}", stages[index].1[0]))
    });
    let network = rig.host.add("main", diamond()?, &options)?;
    let [left, right] = [1, 2].map(|device| rig.devices[device].runs());
    left.close();
    right.close();
    let pending = submit(&network, 0);
    eventually("both branches start", || {
        left.held() == 1 && right.held() == 1
    });
    rig.devices[1].set_fault(Some(Fault::Run));
    left.open();
    assert!(!pending.is_finished());
    right.open();
    assert!(
        matches!(pending.wait().result, Err(Error::Device { device, .. }) if device == "device1")
    );
    assert_eq!(rig.runs(), [1, 1, 1]);
    Ok(())
}

fn successive_requests_overlap(subject: &Subject) -> Checked {
    let rig = subject.rig(3)?;
    let (graph, options) = chain()?;
    let network = rig.host.add("main", graph, &options)?;
    rig.close_gates();
    let pending = submit_many(&network, 2);
    rig.devices[0].runs().let_one_through();
    eventually(
        "the first request moves on while the second is behind it",
        || rig.runs() == [2, 1, 0],
    );
    rig.open_gates();
    expect_all(pending, &FOURTH_POWERS)
}

fn a_failed_copy_fails_the_request(subject: &Subject) -> Checked {
    let rig = subject.rig(3)?;
    let (graph, options) = chain()?;
    let network = rig
        .host
        .add("main", graph, &options.with_peer_transfers(true))?;
    rig.devices[2].set_fault(Some(Fault::Copy));
    let copies = rig.devices[2].info().keeps_values() && rig.devices[2].reaches(&*rig.devices[1]);
    assert_eq!(submit(&network, 0).wait().result.is_err(), copies);
    rig.devices[2].set_fault(None);
    expect(&network, &FOURTH_POWERS)?;
    rig.host.remove("main")?;
    rig.assert_empty();
    Ok(())
}
