//! Making requests, and getting their answers.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{self, Poll, Wake};
use std::thread::{self, Thread};

use tindra_ir::Error::Input;
use tindra_ir::{Bindings, Dim, Symbol, Tensor};
use tindra_runtime::{Context, Error, LoadOptions, Network, Outcome, RequestLimits, RunOptions};

use crate::cases::{Checked, Subject};
use crate::devices::Fault;
use crate::fixtures::{SQUARES, X, assert_y, context, powers, square};
use crate::random::Random;
use crate::rig::{Rig, expect, expect_all, on_threads, submit, submit_many, two_threads};

cases! { "host":
    a_context_is_reused,
    fifty_requests_at_once_are_answered_and_counted,
    a_saturated_network_uses_both_devices,
    replicas_take_turns,
    invalid_inputs_are_named,
    eight_threads_share_one_network,
    sizes_beyond_those_loaded_for_are_refused,
    a_request_can_be_awaited,
    a_completion_may_block_and_submit_again,
    everything_can_run_on_the_caller,
    a_failing_or_panicking_device_fails_one_request,
}

fn a_context_is_reused(subject: &Subject) -> Checked {
    let network = subject
        .rig(1)?
        .host
        .add("main", square()?, &LoadOptions::new())?;
    let first = submit(&network, 0).wait();
    let kept = first.context.clone();
    let mut context = first.context;
    context.set_input("x", Tensor::vector(vec![4f32, 5.0, 6.0]));
    let second = network.submit(context, &RunOptions::new()).wait();
    assert_ne!(first.id, second.id);
    assert_y(&second.context, &[16.0, 25.0, 36.0]);
    assert_y(&kept, &SQUARES);
    Ok(())
}

fn fifty_requests_at_once_are_answered_and_counted(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let network = rig.host.add("main", square()?, &LoadOptions::new())?;
    expect_all(submit_many(&network, 50), &SQUARES)?;
    let statistics = rig.host.statistics();
    let total = &statistics.total;
    let device = &statistics.devices[0];
    assert_eq!(total, &statistics.networks["main"]);
    assert_eq!(
        [
            total.count(Outcome::Succeeded),
            total.waiting().count(),
            total.running().count()
        ],
        [50; 3]
    );
    assert_eq!(total.active(), 0);
    assert_eq!(total.queued(), 0);
    assert_eq!(device.outstanding, 0);
    assert_eq!(device.runs, 50);
    Ok(())
}

fn a_saturated_network_uses_both_devices(subject: &Subject) -> Checked {
    let rig = subject.rig(2)?;
    let network = rig
        .host
        .add("main", square()?, &LoadOptions::new().with_saturation(true))?;
    assert_eq!(
        rig.devices
            .iter()
            .map(|device| device.compilations())
            .sum::<usize>(),
        1
    );
    rig.close_gates();
    let pending = submit_many(&network, 50);
    assert!(rig.runs().iter().all(|&runs| runs > 0) && rig.runs()[0] == rig.runs()[1]);
    rig.open_gates();
    expect_all(pending, &SQUARES)
}

fn replicas_take_turns(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let options = LoadOptions::new().with_replication(2);
    let network = rig.host.add("main", square()?, &options)?;
    expect_all(submit_many(&network, 50), &SQUARES)?;
    assert_eq!(rig.devices[0].runs_by_instance(), vec![25, 25]);
    assert_eq!(rig.devices[0].compilations(), 1);
    Ok(())
}

fn invalid_inputs_are_named(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let network = rig.host.add("main", square()?, &LoadOptions::new())?;
    let integers = Context::from_iter([("x", Tensor::vector(vec![1i32, 2, 3]))]);
    let misspelt = Context::from_iter([("z", Tensor::vector(X.to_vec()))]);
    for (given, culprit) in [
        (Context::new(), "x"),
        (context(&[1.0; 4]), "x"),
        (integers, "x"),
        (misspelt, "z"),
    ] {
        let mut completion = network.submit(given.clone(), &RunOptions::new()).wait();
        assert!(
            matches!(&completion.result, Err(Error::Ir(Input { name, .. })) if name == culprit)
        );
        assert!(
            completion.context.inputs().eq(given.inputs())
                && completion.context.output("y").is_err()
        );
        completion.context.clear_inputs();
        completion
            .context
            .set_input("x", Tensor::vector(X.to_vec()));
        network.run(&mut completion.context, &RunOptions::new())?;
    }
    let unknown = network.run(&mut context(&X), &RunOptions::new().with_fetch(["w"]));
    assert!(matches!(unknown, Err(Error::NoOutput { name, .. }) if name == "w"));
    assert_eq!(rig.host.statistics().total.count(Outcome::Invalid), 5);
    Ok(())
}

fn eight_threads_share_one_network(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let network = rig
        .host
        .add("main", crate::fixtures::products(2)?, &LoadOptions::new())?;
    let run = |seed: usize| -> Checked<_> {
        let x = Random::new(seed as u64).floats(&[1, 64], -1.0, 1.0)?;
        let mut context = Context::from_iter([("x", x)]);
        network.run(&mut context, &RunOptions::new())?;
        Ok(context.output("y")?.clone())
    };
    let serial: Vec<_> = (0..8).map(run).collect::<Checked<_>>()?;
    on_threads(8, |thread| {
        for _ in 0..10 {
            assert_eq!(run(thread)?, serial[thread]);
        }
        Ok(())
    })?;
    assert_eq!(rig.devices[0].loaded(), 1);
    assert_eq!(rig.devices[0].compilations(), 1);
    Ok(())
}

fn sizes_beyond_those_loaded_for_are_refused(subject: &Subject) -> Checked {
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("n"), 3)?;
    let graph = powers(Dim::symbol("n"), &[2.0])?;
    let options = LoadOptions::new().with_sizes(sizes);
    let too_large = |rig: Rig| -> Checked<_> {
        let network = rig.host.add("main", graph.clone(), &options)?;
        expect(&network, &SQUARES)?;
        Ok(network.run(&mut context(&[1.0; 100_000]), &RunOptions::new()))
    };
    assert!(
        matches!(too_large(subject.rig(1)?)?, Err(Error::Ir(Input { name, .. })) if name == "x")
    );
    let rig = subject.rig_with_memory(1, 1 << 26)?;
    let is_fixed = rig
        .host
        .devices()
        .any(|device| device.backend().wants_fixed_shapes());
    match too_large(rig)? {
        Err(Error::OutOfMemory { needed, limit, .. }) => {
            assert!(needed >= 800_000 && limit < needed)
        }
        other => assert!(
            is_fixed && matches!(other, Err(Error::Ir(Input { .. }))),
            "{other:?}"
        ),
    }
    Ok(())
}

fn a_request_can_be_awaited(subject: &Subject) -> Checked {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (rig, network) = subject.gated_square(RequestLimits::default())?;
    let waker = Arc::new(Unpark(thread::current())).into();
    let mut future = pin!(submit(&network, 0));
    assert!(
        future
            .as_mut()
            .poll(&mut task::Context::from_waker(&waker))
            .is_pending()
    );
    rig.open_gates();
    loop {
        thread::park();
        if let Poll::Ready(completion) =
            future.as_mut().poll(&mut task::Context::from_waker(&waker))
        {
            assert_y(&completion.into_result()?, &SQUARES);
            return Ok(());
        }
    }
}

fn a_completion_may_block_and_submit_again(subject: &Subject) -> Checked {
    // The second device serves the others, in case the first has only the one thread that is now
    // blocked.
    let rig = Rig::new(
        two_threads().threads(1).limits(RequestLimits::new(1, 0)),
        subject.rigged(2),
    )?;
    let networks = rig.host.add_module(
        [("first", square()?), ("second", square()?)],
        &LoadOptions::new(),
    )?;
    let (answer, answered) = mpsc::channel();
    let (resume, resumed) = mpsc::channel::<()>();
    let first = networks[0].clone();
    let second = networks[1].clone();
    let submitter = thread::spawn(move || {
        first.submit_with(context(&X), &RunOptions::new(), move |completion| {
            let nested = match completion.result {
                Ok(()) => expect(&second, &SQUARES),
                Err(error) => Err(error.into()),
            };
            _ = answer.send(nested);
            _ = resumed.recv();
        })
    });
    answered.recv()??;
    expect_all([submit(&networks[1], 0)], &SQUARES)?;
    drop(resume);
    submitter.join().map_err(|_| "the submitter panicked")?;
    Ok(())
}

fn everything_can_run_on_the_caller(subject: &Subject) -> Checked {
    fn chain(network: Network, context: Context, left: usize, done: mpsc::Sender<Context>) {
        network
            .clone()
            .submit_with(context, &RunOptions::new(), move |completion| match left {
                0 => _ = done.send(completion.context),
                _ => chain(network, completion.context, left - 1, done),
            });
    }
    let rig = Rig::new(two_threads().threads(0), subject.rigged(1))?;
    let network = rig.host.add("main", square()?, &LoadOptions::new())?;
    expect(&network, &SQUARES)?;
    expect_all(submit_many(&network, 5), &SQUARES)?;
    let (done, finished) = mpsc::channel();
    chain(network, context(&X), 2000, done);
    assert_y(&finished.recv()?, &SQUARES);
    Ok(())
}

fn a_failing_or_panicking_device_fails_one_request(subject: &Subject) -> Checked {
    let rig = subject.rig(1)?;
    let network = rig.host.add("main", square()?, &LoadOptions::new())?;
    for fault in [Fault::Run, Fault::Panic] {
        rig.devices[0].set_fault(Some(fault));
        let completion = submit(&network, 0).wait();
        assert!(
            matches!(completion.result, Err(Error::Device { device, .. }) if device == "device0")
        );
        assert!(completion.context.input("x").is_some());
        rig.devices[0].set_fault(None);
        expect(&network, &SQUARES)?;
    }
    assert_eq!(rig.host.statistics().total.count(Outcome::Failed), 2);
    Ok(())
}
