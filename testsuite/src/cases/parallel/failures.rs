//! A parallel device whose components fail, hang or are stopped.

use std::time::Duration;

use tindra_backend::device::Device;
use tindra_ir::Tensor;
use tindra_runtime::{Error, Result};

use super::{double, expect, pack};
use crate::cases::{Checked, Subject};
use crate::devices::Fault;
use crate::rig::eventually;

cases! { "parallel":
    a_device_that_is_lost_midway_is_named,
    a_failed_update_shows_until_the_variable_is_assigned,
    a_failed_copy_names_its_device,
    calls_can_time_out_or_be_cancelled,
}

#[track_caller]
fn assert_blames<T: std::fmt::Debug>(result: Result<T>, culprit: &str) {
    let blames_culprit = match &result {
        // A sibling that was only told to stop is not the root cause.
        Err(Error::Device { device, cause, .. }) => {
            device == culprit && *cause != tindra_backend::Error::Stopped
        }
        _ => false,
    };
    assert!(blames_culprit, "{result:?} does not blame {culprit}");
}

fn a_device_that_is_lost_midway_is_named(subject: &Subject) -> Checked {
    for (lost, sibling) in [(0, 1), (1, 0)] {
        let (rig, parallel) = subject.parallel(2)?;
        let lost = &rig.devices[lost];
        let sibling = &rig.devices[sibling];
        let v = pack(&parallel, &[3.0, -2.0])?;
        rig.close_gates();
        let doubled = double(&parallel, &v)?;
        let dependent = parallel.sum(&double(&parallel, &doubled)?)?;
        eventually("both components start", || rig.runs() == [1, 1]);
        lost.set_fault(Some(Fault::Lost));
        lost.runs().open();

        // The answer does not wait for the sibling, which is told to stop.
        assert_blames(parallel.unpack(&doubled), lost.name());
        sibling.runs().open();
        assert_blames(parallel.unpack(&dependent), lost.name());
        assert_blames(parallel.synchronize(), lost.name());
        assert_eq!((sibling.stopped_runs(), rig.runs()), (1, vec![1, 1]));

        lost.set_fault(None);
        expect(&parallel, &double(&parallel, &v)?, &[6.0, -4.0])?;
        parallel.synchronize()?;
    }
    Ok(())
}

fn a_failed_update_shows_until_the_variable_is_assigned(subject: &Subject) -> Checked {
    let (rig, parallel) = subject.parallel(2)?;
    let mut variable = parallel.variable(Tensor::scalar(1f32))?;
    for fault in [Fault::Run, Fault::Panic] {
        rig.devices[1].set_fault(Some(fault));
        variable.assign_add(Tensor::scalar(1f32))?;
        assert_blames(parallel.synchronize(), "device1");
        rig.devices[1].set_fault(None);
        variable.assign_add(Tensor::scalar(1f32))?;
        assert_blames(parallel.unpack(&variable.read()), "device1");
        variable.assign(Tensor::scalar(7f32))?;
        expect(&parallel, &variable.read(), &[7.0, 7.0])?;
    }
    Ok(())
}

fn a_failed_copy_names_its_device(subject: &Subject) -> Checked {
    let (rig, parallel) = subject.parallel(2)?;
    let v = pack(&parallel, &[3.0, -2.0])?;
    parallel.synchronize()?;
    for (device, fault) in rig.devices.iter().zip([Fault::Copy, Fault::Lost]) {
        if device.info().keeps_values() {
            device.set_fault(Some(fault));
            for tensor in [v.clone(), pack(&parallel, &[1.0, 2.0])?] {
                assert_blames(parallel.unpack(&tensor), device.name());
            }
            device.set_fault(None);
        }
    }
    expect(&parallel, &v, &[3.0, -2.0])
}

fn calls_can_time_out_or_be_cancelled(subject: &Subject) -> Checked {
    let (rig, parallel) = subject.parallel(2)?;
    let v = pack(&parallel, &[3.0, -2.0])?;
    let hasty = parallel.clone().with_timeout(Duration::from_millis(1));
    rig.close_gates();
    let patient = double(&parallel, &v)?;
    let late = double(&hasty, &v)?;
    assert_eq!(hasty.unpack(&patient), Err(Error::Timeout));
    assert_eq!(hasty.synchronize(), Err(Error::Timeout));
    rig.open_gates();
    expect(&parallel, &patient, &[6.0, -4.0])?;
    assert_eq!(parallel.unpack(&late), Err(Error::Timeout));
    assert_eq!(parallel.synchronize(), Err(Error::Timeout));

    rig.close_gates();
    let running = double(&parallel, &v)?;
    let waiting = double(&parallel, &v)?;
    parallel.cancel();
    rig.open_gates();
    assert_eq!(
        [running, waiting].map(|v| parallel.unpack(&v)),
        [Err(Error::Cancelled), Err(Error::Cancelled)]
    );
    assert_eq!(rig.runs(), [2, 2]);
    expect(&parallel, &double(&parallel, &v)?, &[6.0, -4.0])
}
