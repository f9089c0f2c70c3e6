//! Several of the device under test, driven as one.

mod failures;
mod values;

use tindra_backend::device::Device;
use tindra_ir::Tensor;
use tindra_ir::op::BinaryOp;
use tindra_runtime::parallel::{ParallelDevice, ParallelTensor};

use super::{Case, Checked, Subject};
use crate::compare::compare;
use crate::rig::Rig;

pub(super) fn cases() -> Vec<Case> {
    [values::cases, failures::cases]
        .into_iter()
        .flat_map(|cases| cases())
        .collect()
}

impl Subject {
    fn parallel(&self, devices: usize) -> Checked<(Rig, ParallelDevice)> {
        let rig = self.rig(devices)?;
        let parallel = over_all(&rig)?;
        Ok((rig, parallel))
    }
}

fn over_all(rig: &Rig) -> Checked<ParallelDevice> {
    Ok(ParallelDevice::new(
        &rig.host,
        rig.devices.iter().map(|device| device.name()),
    )?)
}

fn pack(parallel: &ParallelDevice, scalars: &[f32]) -> Checked<ParallelTensor> {
    Ok(parallel.pack(scalars.iter().map(|&scalar| Tensor::scalar(scalar)))?)
}

fn double(parallel: &ParallelDevice, x: &ParallelTensor) -> Checked<ParallelTensor> {
    Ok(parallel.binary(BinaryOp::Add, x, x)?)
}

fn expect(parallel: &ParallelDevice, tensor: &ParallelTensor, scalars: &[f32]) -> Checked {
    let expected = scalars.iter().map(|&scalar| Tensor::scalar(scalar));
    expect_tensors(parallel, tensor, expected.collect())
}

fn expect_tensors(
    parallel: &ParallelDevice,
    tensor: &ParallelTensor,
    expected: Vec<Tensor>,
) -> Checked {
    let actual = parallel.unpack(tensor)?;
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.into_iter().zip(expected) {
        compare(&actual.into(), &expected.into(), None)?;
    }
    Ok(())
}
