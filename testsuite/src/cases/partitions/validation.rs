//! Plans that break a rule are refused before anything loads.

use tindra_ir::Graph;
use tindra_partitioner::{Error as PartitionError, Outline, validate};
use tindra_runtime::{Error, LoadOptions};

use super::modes::footprint;
use crate::cases::{Checked, Subject};
use crate::fixtures::{FOURTH_POWERS, SQUARES, Sketch, cut, diamond, powers, square};
use crate::rig::{Rig, expect, two_threads};

cases! { "partitions":
    logical_devices_need_physical_ones,
    a_footprint_may_fill_its_device,
    partitions_on_one_device_add_up,
    peer_inputs_are_limited,
    a_diamond_is_valid,
    a_cycle_is_reported_with_its_members,
    a_detached_cycle_and_an_empty_plan_are_refused,
    an_isolated_partition_is_reported,
}

/// Why a graph is refused, once it is certain that nothing was loaded.
fn refusal(rig: &Rig, graph: Graph, options: &LoadOptions) -> Checked<Error> {
    let error = rig
        .host
        .add("refused", graph, options)
        .err()
        .ok_or("the plan was not refused")?;
    assert!(
        rig.devices
            .iter()
            .all(|device| device.runs_by_instance().is_empty()),
        "something was loaded"
    );
    Ok(error)
}

fn logical_devices_need_physical_ones(subject: &Subject) -> Checked {
    let rig = subject.rig(2)?;
    let graph = powers(3, &[2.0, 2.0])?;
    let on = |last| cut(&[(&["pow0"], &[0]), (&["pow1"], &[1]), (&["output"], &[last])]);
    assert!(matches!(
        refusal(&rig, graph.clone(), &on(2))?,
        Error::Partition(PartitionError::Count {
            needed: 3,
            limit: 2,
            ..
        })
    ));
    expect(&rig.host.add("main", graph, &on(1))?, &FOURTH_POWERS)
}

fn expect_exact_fit(subject: &Subject, options: LoadOptions) -> Checked {
    let options = options.with_slots(2);
    let bytes: usize = footprint(subject, square()?, options.clone())?.iter().sum();
    let error = refusal(&subject.rig_with_memory(1, bytes - 1)?, square()?, &options)?;
    let Error::OutOfMemory { needed, limit, .. } = error else {
        return Err(error.into());
    };
    assert_eq!((needed, limit), (bytes, bytes - 1));
    let rig = subject.rig_with_memory(1, bytes)?;
    expect(&rig.host.add("main", square()?, &options)?, &SQUARES)
}

fn a_footprint_may_fill_its_device(subject: &Subject) -> Checked {
    expect_exact_fit(subject, cut(&[(&[], &[0])]))
}

fn partitions_on_one_device_add_up(subject: &Subject) -> Checked {
    expect_exact_fit(subject, cut(&[(&["pow0"], &[0]), (&["output"], &[0])]))
}

fn peer_inputs_are_limited(subject: &Subject) -> Checked {
    let terms = ["t0", "t1", "t2", "t3", "t4", "t5"];
    let sum_of = |count: usize| {
        let (mut sketch, x) = Sketch::with_input([3])?;
        let mut sum = x;
        for (index, term) in terms[..count].iter().enumerate() {
            let term = sketch.pow(term, x, 1.0)?;
            sum = sketch.add(&format!("sum{index}"), sum, term)?;
        }
        sketch.finish(sum)
    };
    let limited = || {
        Rig::new(
            two_threads(),
            subject
                .rigged(2)
                .map(|d| d.with_info(|info| info.with_peer_inputs(256))),
        )
    };
    let options = |count: usize| cut(&[(&terms[..count], &[0]), (&[], &[1])]).with_slots(48);
    expect(
        &limited()?.host.add("main", sum_of(5)?, &options(5))?,
        &[6.0, 12.0, 18.0],
    )?;
    let error = refusal(&limited()?, sum_of(6)?, &options(6))?;
    assert!(matches!(
        error,
        Error::Partition(PartitionError::PeerInputs {
            needed: 288,
            limit: 256,
            ..
        })
    ));
    let unlimited = subject
        .rigged(2)
        .map(|device| device.with_info(|info| info.with_peer_inputs(usize::MAX)));
    expect(
        &Rig::new(two_threads(), unlimited)?
            .host
            .add("main", sum_of(6)?, &options(6))?,
        &[7.0, 14.0, 21.0],
    )
}

fn a_diamond_is_valid(subject: &Subject) -> Checked {
    let options = cut(&[
        (&["top"], &[0]),
        (&["left"], &[0]),
        (&["right"], &[1]),
        (&[], &[1]),
    ]);
    expect(
        &subject.rig(2)?.host.add("main", diamond()?, &options)?,
        &[2.0, 12.0, 36.0],
    )
}

fn is_cycle(error: &PartitionError, expected: [&str; 2]) -> bool {
    let PartitionError::Cycle(members) = error else {
        return false;
    };
    let is_member = |name: &str| members.iter().any(|member| member == name);
    members.len() == 2 && expected.into_iter().all(is_member)
}

fn a_cycle_is_reported_with_its_members(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let graph = powers(3, &[1.0; 3])?;
    let behind_an_entry = cut(&[
        (&["pow0"], &[0]),
        (&["pow1", "output"], &[0]),
        (&["pow2"], &[0]),
    ]);
    let alone = cut(&[(&["pow1"], &[0]), (&[], &[0])]);
    for (options, members) in [(behind_an_entry, ["p1", "p2"]), (alone, ["p0", "p1"])] {
        let error = refusal(&rig, graph.clone(), &options)?;
        assert!(
            matches!(&error, Error::Partition(error) if is_cycle(error, members)),
            "{error}"
        );
    }
    Ok(())
}

/// No graph can be cut in the ways below, so these plans are written out.
fn a_then_b() -> Vec<Outline> {
    vec![
        Outline::new("a", "any").with_entry(true),
        Outline::new("b", "any").with_producers([0]),
    ]
}

fn a_detached_cycle_and_an_empty_plan_are_refused(_: &Subject) -> Checked {
    let mut plan = a_then_b();
    validate::shape(&plan)?;
    plan.extend(
        [("c", 3), ("d", 2)]
            .map(|(name, producer)| Outline::new(name, "any").with_producers([producer])),
    );
    assert!(validate::shape(&plan).is_err_and(|error| is_cycle(&error, ["c", "d"])));
    assert_eq!(validate::shape(&[]), Err(PartitionError::Empty));
    Ok(())
}

fn an_isolated_partition_is_reported(_: &Subject) -> Checked {
    let mut plan = a_then_b();
    plan.push(Outline::new("alone", "any"));
    assert_eq!(
        validate::shape(&plan),
        Err(PartitionError::Isolated("alone".into()))
    );
    Ok(())
}
