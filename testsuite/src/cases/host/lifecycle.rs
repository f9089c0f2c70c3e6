//! Hosts and networks coming and going.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;

use tindra_runtime::{Error, LoadOptions, Outcome, Registry, RequestLimits, RunOptions};

use crate::cases::{Checked, Subject};
use crate::devices::Fault;
use crate::fixtures::{SQUARES, X, context, has_y, powers, square};
use crate::rig::{eventually, expect, expect_all, on_threads, submit, submit_many, two_threads};

const CUBES: [f32; 3] = [1.0, 8.0, 27.0];

cases! { "host":
    a_dropped_host_leaves_no_thread,
    a_module_of_six_graphs_runs,
    threads_add_and_remove_their_own_names,
    threads_add_and_remove_one_name,
    the_registry_shows_where_networks_are,
    removal_lets_accepted_requests_finish,
    removal_waits_for_a_pending_add,
    replacement_refuses_no_request,
    a_module_is_added_whole_or_not_at_all,
    a_device_that_does_not_start_is_an_error,
    an_add_holds_up_no_request,
    retiring_does_not_wait,
    shutting_down_drains,
}

fn a_dropped_host_leaves_no_thread(subject: &Subject) -> Checked {
    // The thread that answers keeps a clone of `alive` here, and drops it only when it ends.
    thread_local!(static UNTIL_EXIT: RefCell<Option<Arc<()>>> = const { RefCell::new(None) });
    let (rig, network) = subject.gated_square(RequestLimits::default())?;
    let alive = Arc::new(());
    let (answer, answered) = mpsc::channel();
    let test_thread = thread::current().id();
    let held = alive.clone();
    network.submit_with(context(&X), &RunOptions::new(), move |completion| {
        if thread::current().id() != test_thread {
            UNTIL_EXIT.set(Some(held));
        }
        _ = answer.send(completion.result);
    });
    rig.open_gates();
    answered.recv()??;
    drop((rig, network));
    eventually("the thread that answered ends", || {
        Arc::strong_count(&alive) == 1
    });
    Ok(())
}

fn a_module_of_six_graphs_runs(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let graph = square()?;
    rig.host.add_module(
        (0..6).map(|index| (format!("n{index}"), graph.clone())),
        &LoadOptions::new(),
    )?;
    for index in 0..6 {
        expect(&rig.host.network(&format!("n{index}"))?, &SQUARES)?;
    }
    Ok(())
}

fn threads_add_and_remove_their_own_names(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    on_threads(6, |thread| {
        for round in 0..20 {
            let name = format!("{thread}.{round}");
            rig.host.add(&name, square()?, &LoadOptions::new())?;
            rig.host.remove(&name)?;
        }
        Ok(())
    })?;
    rig.assert_empty();
    Ok(())
}

fn threads_add_and_remove_one_name(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let added = AtomicUsize::new(0);
    let removed = AtomicUsize::new(0);
    on_threads(6, |_| {
        for _ in 0..20 {
            match rig.host.add("shared", square()?, &LoadOptions::new()) {
                Err(Error::Duplicate(_)) => {}
                Err(error) => return Err(error.into()),
                Ok(_) => _ = added.fetch_add(1, SeqCst),
            }
            match rig.host.remove("shared") {
                Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error.into()),
                Ok(()) => _ = removed.fetch_add(1, SeqCst),
            }
        }
        Ok(())
    })?;
    assert!(added.load(SeqCst) > 0);
    assert_eq!(added.into_inner(), removed.into_inner());
    rig.assert_empty();
    Ok(())
}

fn the_registry_shows_where_networks_are(subject: &Subject) -> Checked {
    let rig = subject.rig(2)?;
    let registry = Registry::new();
    registry.register("the host", &rig.host);
    rig.host
        .add("main", square()?, &LoadOptions::new().with_saturation(true))?;
    rig.host.add("main2", square()?, &LoadOptions::new())?;
    let found = registry
        .get("the host")
        .ok_or("the host is not registered")?;
    assert_eq!(
        found.network("main")?.partitions()?[0].devices,
        ["device0", "device1"]
    );
    assert_eq!(found.network("main2")?.partitions()?[0].devices.len(), 1);
    drop((found, rig));
    assert!(registry.hosts().is_empty());
    Ok(())
}

fn removal_lets_accepted_requests_finish(subject: &Subject) -> Checked {
    let (rig, network) = subject.gated_square(RequestLimits::new(1, 1))?;
    let accepted = submit_many(&network, 2);
    let host = rig.host.clone();
    let removal = thread::spawn(move || host.remove("main"));
    eventually("admission stops", || rig.host.network("main").is_err());
    assert_eq!(
        submit(&network, 0).wait().result,
        Err(Error::NotFound("main".into()))
    );
    assert!(matches!(
        rig.host.add("main", square()?, &LoadOptions::new()),
        Err(Error::Duplicate(_))
    ));
    assert!(!removal.is_finished());
    rig.open_gates();
    expect_all(accepted, &SQUARES)?;
    removal.join().map_err(|_| "removal panicked")??;
    rig.assert_empty();
    Ok(())
}

fn removal_waits_for_a_pending_add(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let gate = rig.devices[0].loads();
    let removing = AtomicBool::new(false);
    gate.close();
    on_threads(3, |role| {
        match role {
            0 => _ = rig.host.add("main", square()?, &LoadOptions::new())?,
            1 => {
                eventually("the add is held", || gate.held() == 1);
                removing.store(true, SeqCst);
                rig.host.remove("main")?;
            }
            _ => {
                eventually("the removal starts", || removing.load(SeqCst));
                let second = rig.host.add("main", square()?, &LoadOptions::new());
                gate.open();
                assert!(matches!(second, Err(Error::Duplicate(_))));
            }
        }
        Ok(())
    })?;
    rig.assert_empty();
    Ok(())
}

fn replacement_refuses_no_request(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let options = LoadOptions::new();
    let network = rig.host.add("main", square()?, &options)?;
    let answers = AtomicUsize::new(0);
    let done = AtomicBool::new(false);
    let replace = || -> Checked {
        eventually("the load is up", || answers.load(SeqCst) > 10);
        rig.host.replace("main", powers(3, &[3.0])?, &options)?;
        expect(&network, &CUBES)?;
        rig.devices[0].set_fault(Some(Fault::Load));
        assert!(matches!(
            rig.host.replace("main", square()?, &options),
            Err(Error::Device { .. })
        ));
        expect(&network, &CUBES)
    };
    on_threads(4, |role| {
        if role == 0 {
            // The clients must be told to stop even if an assertion fails.
            let replaced = std::panic::catch_unwind(std::panic::AssertUnwindSafe(replace));
            done.store(true, SeqCst);
            return replaced.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
        while !done.load(SeqCst) {
            let answer = submit(&network, 0).wait().into_result()?;
            assert!(has_y(&answer, &SQUARES) || has_y(&answer, &CUBES));
            answers.fetch_add(1, SeqCst);
        }
        Ok(())
    })?;
    let succeeded = rig.host.statistics().networks["main"].count(Outcome::Succeeded);
    assert_eq!(
        succeeded as usize,
        answers.into_inner() + 2,
        "counters survive a replacement"
    );
    eventually("the old version is unloaded", || {
        rig.devices[0].loaded() == 1
    });
    Ok(())
}

fn a_module_is_added_whole_or_not_at_all(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let options = LoadOptions::new();
    let twice = rig
        .host
        .add_module([("a", square()?), ("a", square()?)], &options);
    assert_eq!(twice.err(), Some(Error::Duplicate("a".into())));
    let no_products = options.with_denied(
        rig.host.statistics().devices[0].backend.as_str(),
        ["MatMul"],
    );
    let refused = rig.host.add_module(
        [("a", square()?), ("b", crate::fixtures::products(1)?)],
        &no_products,
    );
    assert!(matches!(refused, Err(Error::Unsupported(_))));
    rig.assert_empty();
    expect(&rig.host.add("a", square()?, &no_products)?, &SQUARES)
}

fn a_device_that_does_not_start_is_an_error(subject: &Subject) -> Checked {
    let mut builder = two_threads();
    for (index, device) in subject.rigged(2).enumerate() {
        if index == 1 {
            device.set_fault(Some(Fault::Start));
        }
        builder = builder.device(device);
    }
    assert!(matches!(builder.build(), Err(Error::Device { device, .. }) if device == "device1"));
    Ok(())
}

fn an_add_holds_up_no_request(subject: &Subject) -> Checked {
    let rig = crate::rig::Rig::new(two_threads().threads(1), subject.rigged(1))?;
    let network = rig.host.add("main", square()?, &LoadOptions::new())?;
    rig.devices[0].loads().close();
    let host = rig.host.clone();
    let graph = square()?;
    let add = thread::spawn(move || host.add("slow", graph, &LoadOptions::new()));
    eventually("the add is held", || rig.devices[0].loads().held() == 1);
    expect(&network, &SQUARES)?;
    assert!(rig.host.network("slow").is_err());
    rig.devices[0].loads().open();
    expect(&add.join().map_err(|_| "the add panicked")??, &SQUARES)
}

fn retiring_does_not_wait(subject: &Subject) -> Checked {
    let (rig, network) = subject.gated_square(RequestLimits::default())?;
    let accepted = submit_many(&network, 3);
    network.retire();
    rig.open_gates();
    expect_all(accepted, &SQUARES)?;
    eventually("the name is free", || {
        square().is_ok_and(|graph| rig.host.add("main", graph, &LoadOptions::new()).is_ok())
    });
    assert_eq!(
        submit(&network, 0).wait().result,
        Err(Error::NotFound("main".into())),
        "an old handle stays dead"
    );
    Ok(())
}

fn shutting_down_drains(subject: &Subject) -> Checked {
    let (rig, network) = subject.gated_square(RequestLimits::new(1, 5))?;
    let accepted = submit_many(&network, 4);
    let host = rig.host.clone();
    let shutdown = thread::spawn(move || host.shut_down());
    eventually("admission stops", || {
        rig.host.network("main").err() == Some(Error::ShutDown)
    });
    rig.open_gates();
    shutdown.join().map_err(|_| "the shutdown panicked")?;
    rig.assert_empty();
    assert_eq!(
        rig.host.add("late", square()?, &LoadOptions::new()).err(),
        Some(Error::ShutDown)
    );
    expect_all(accepted, &SQUARES)
}
