//! What a parallel device computes, and where it keeps it.

use tindra_backend::device::Device;
use tindra_ir::op::BinaryOp;
use tindra_ir::{Op, Tensor};
use tindra_runtime::parallel::{Operand, ParallelDevice};
use tindra_runtime::{Error, LoadOptions};

use super::{double, expect, expect_tensors, over_all, pack};
use crate::cases::{Checked, Subject};
use crate::fixtures::{SQUARES, X, square};
use crate::rig::{Rig, eventually, on_threads, two_threads};

cases! { "parallel":
    a_variable_has_a_value_on_each_device,
    a_result_can_be_read_at_once,
    pack_takes_one_plain_tensor_for_each_device,
    components_may_differ_in_shape,
    a_graph_is_compiled_once_and_runs_everywhere,
    every_component_gets_the_sum,
    calls_queue_and_keep_their_order,
    threads_share_a_parallel_device,
}

fn a_variable_has_a_value_on_each_device(subject: &Subject) -> Checked {
    let (rig, parallel) = subject.parallel(2)?;
    let mut variable = parallel.variable(Tensor::scalar(0f32))?;
    variable.assign(Tensor::scalar(20f32))?;
    let before = variable.read();
    expect(&parallel, &before, &[20.0, 20.0])?;
    variable.assign_add(pack(&parallel, &[3.0, -2.0])?)?;
    expect(&parallel, &variable.read(), &[23.0, 18.0])?;
    expect(&parallel, &before, &[20.0, 20.0])?;
    assert!(variable.assign(Tensor::scalar(1i32)).is_err());
    expect(&parallel, &variable.read(), &[23.0, 18.0])?;
    for _ in 0..2 {
        assert_eq!(
            parallel.unpack(&parallel.indices()?)?,
            [0i64, 1].map(Tensor::scalar)
        );
    }

    // A component that is much the larger shows which device holds it.
    const LARGE: usize = 1 << 16;
    for large in [0, 1] {
        if !rig.devices[0].info().keeps_values() {
            break;
        }
        let mut lengths = [1, 1];
        lengths[large] = LARGE;
        let components = lengths.map(|length| Tensor::vector(vec![1f32; length]));
        variable.assign(parallel.pack(components)?)?;
        parallel.synchronize()?;
        let held = |device: usize| rig.devices[device].memory_in_use();
        eventually("each component is on its device", || {
            held(large) >= held(1 - large) + 2 * LARGE
        });
    }
    drop((variable, before));
    parallel.release_idle_memory();
    eventually("the operators are unloaded", || {
        rig.devices.iter().all(|device| device.loaded() == 0)
    });
    rig.assert_empty();
    Ok(())
}

fn a_result_can_be_read_at_once(subject: &Subject) -> Checked {
    let (rig, parallel) = subject.parallel(2)?;
    let v = pack(&parallel, &[3.0, -2.0])?;
    for _ in 0..100 {
        let squares = match parallel.binary(BinaryOp::Mul, &v, &v) {
            Err(Error::Unsupported(_)) => parallel.binary(BinaryOp::Pow, &v, Tensor::scalar(2f32)),
            product => product,
        };
        expect(&parallel, &squares?, &[9.0, 4.0])?;
    }
    assert!(
        rig.devices
            .iter()
            .all(|device| device.runs_by_instance() == [100])
    );
    Ok(())
}

fn pack_takes_one_plain_tensor_for_each_device(subject: &Subject) -> Checked {
    let (rig, parallel) = subject.parallel(2)?;
    let v = pack(&parallel, &[3.0, -2.0])?;
    let one = Operand::from(Tensor::scalar(1f32));
    let wrong = [
        (vec![one.clone(); 3], "each of 2 devices, but got 3"),
        (vec![], "each of 2 devices, but got 0"),
        (
            vec![one.clone(), Tensor::scalar(1i32).into()],
            "got f32 and i32",
        ),
        (
            vec![one, v.clone().into()],
            "cannot be copied to one device",
        ),
    ];
    for (tensors, complaint) in wrong {
        assert!(
            parallel
                .pack(tensors)
                .is_err_and(|error| error.to_string().contains(complaint)),
            "{complaint}"
        );
    }
    let other = ParallelDevice::new(&rig.host, ["device1", "device0"])?;
    assert!(other.unpack(&v).is_err() && double(&other, &v).is_err() && other.sum(&v).is_err());
    expect(&parallel, &v, &[3.0, -2.0])
}

fn components_may_differ_in_shape(subject: &Subject) -> Checked {
    let (_rig, parallel) = subject.parallel(2)?;
    let rows = parallel.pack([
        Tensor::from_vec(&[2, 2], vec![1f32, 2.0, 3.0, 4.0])?,
        Tensor::from_vec(&[1, 2], vec![5f32, 6.0])?,
    ])?;
    let weights = Tensor::from_vec(&[2, 1], vec![1f32, 10.0])?;
    let expected = vec![
        Tensor::from_vec(&[2, 1], vec![21f32, 43.0])?,
        Tensor::from_vec(&[1, 1], vec![65f32])?,
    ];
    for weights in [Operand::from(&weights), parallel.broadcast(weights)?.into()] {
        let product = parallel.apply(
            Op::MatMul(Default::default()),
            [Operand::from(&rows), weights],
        )?;
        expect_tensors(&parallel, &product[0], expected.clone())?;
    }
    assert!(
        matches!(parallel.sum(&rows), Err(Error::Ir(_))),
        "shapes that would broadcast were summed"
    );
    Ok(())
}

fn a_graph_is_compiled_once_and_runs_everywhere(subject: &Subject) -> Checked {
    let (rig, parallel) = subject.parallel(2)?;
    let program = parallel.compile(square()?, &LoadOptions::new())?;
    assert_eq!(
        rig.devices
            .iter()
            .map(|device| device.compilations())
            .sum::<usize>(),
        1
    );
    let vectors = |a: [f32; 3], b: [f32; 3]| {
        [a, b]
            .map(|elements| Tensor::vector(elements.to_vec()))
            .to_vec()
    };
    let squares = program.run([parallel.pack(vectors(X, [2.0; 3]))?])?;
    expect_tensors(
        &parallel,
        &program.run(&squares)?[0],
        vectors([1.0, 16.0, 81.0], [16.0; 3]),
    )?;
    expect_tensors(
        &parallel,
        &program.run([Tensor::vector(X.to_vec())])?[0],
        vectors(SQUARES, SQUARES),
    )?;

    let second_is_short =
        parallel.pack([Tensor::vector(X.to_vec()), Tensor::vector(vec![1f32])])?;
    let refused = program.run([second_is_short]).map(drop);
    assert!(matches!(refused, Err(Error::Ir(tindra_ir::Error::Input { name, .. })) if name == "x"));
    assert!(program.run([&squares[0], &squares[0]]).is_err());
    assert_eq!(rig.runs(), [3, 3]);

    drop((program, squares));
    eventually("it is unloaded", || {
        rig.host
            .statistics()
            .devices
            .iter()
            .all(|device| device.memory_reserved == 0)
    });
    rig.assert_empty();
    Ok(())
}

/// A device that keeps no values has no direct routes to its peers. Each of the three is such a
/// device in turn, and in the last round none is.
fn every_component_gets_the_sum(subject: &Subject) -> Checked {
    for forgetful in 0..4 {
        let devices = subject.rigged(3).enumerate().map(|(at, device)| {
            device.with_info(move |info| {
                info.clone()
                    .with_keeps_values(info.keeps_values() && at != forgetful)
            })
        });
        let rig = Rig::new(two_threads(), devices)?;
        let parallel = over_all(&rig)?;
        let sum = parallel.sum(&double(&parallel, &pack(&parallel, &[1.0, 20.0, 300.0])?)?)?;
        expect(
            &parallel,
            &parallel.binary(BinaryOp::Add, sum, pack(&parallel, &[0.0, 1.0, 2.0])?)?,
            &[642.0, 643.0, 644.0],
        )?;
    }
    let (_rig, alone) = subject.parallel(1)?;
    expect(&alone, &alone.sum(&pack(&alone, &[5.0])?)?, &[5.0])
}

fn calls_queue_and_keep_their_order(subject: &Subject) -> Checked {
    let (rig, parallel) = subject.parallel(2)?;
    let v = pack(&parallel, &[3.0, -2.0])?;
    parallel.synchronize()?;
    let slow = &rig.devices[0];
    slow.runs().close();
    // Neither reads the other, and each is an instance of its own.
    let doubled = double(&parallel, &v)?;
    let squared = parallel.binary(BinaryOp::Pow, &v, Tensor::scalar(2f32))?;
    let both = parallel.binary(BinaryOp::Add, &doubled, &squared)?;
    eventually("the other component does all three", || rig.runs()[1] == 3);
    assert_eq!(slow.runs_by_instance(), [1, 0]);
    slow.runs().let_one_through();
    eventually("the second follows the first", || {
        slow.runs_by_instance() == [1, 1]
    });
    slow.runs().open();
    expect(&parallel, &both, &[15.0, 0.0])
}

fn threads_share_a_parallel_device(subject: &Subject) -> Checked {
    let (_rig, parallel) = subject.parallel(2)?;
    let client = |thread: usize| {
        let mut v = pack(&parallel, &[thread as f32, 1.0])?;
        for _ in 0..10 {
            v = parallel.sum(&v)?;
        }
        expect(&parallel, &v, &[(thread + 1) as f32 * 512.0; 2])
    };
    on_threads(4, client).map(drop)
}
