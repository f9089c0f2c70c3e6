//! A host on rigged copies of the device under test.

use std::sync::Arc;
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use tindra_backend::device::Device;
use tindra_runtime::{Host, HostBuilder, LoadOptions, Network, Pending, RequestLimits, RunOptions};

use crate::cases::{Checked, Subject};
use crate::devices::Rigged;
use crate::fixtures::{X, assert_y, context, square};

/// A host, and the handles by which a case controls and inspects its devices.
pub(crate) struct Rig {
    pub(crate) host: Host,
    pub(crate) devices: Vec<Arc<Rigged>>,
    /// The bytes in use on each device before anything was loaded.
    baseline: Vec<usize>,
}

impl Subject {
    /// New devices under test, named `device0`, `device1` and so on.
    pub(crate) fn rigged(&self, count: usize) -> impl Iterator<Item = Rigged> {
        (0..count).map(|index| Rigged::new((self.make_device)(&format!("device{index}"))))
    }

    pub(crate) fn rig(&self, devices: usize) -> Checked<Rig> {
        Rig::new(two_threads(), self.rigged(devices))
    }

    pub(crate) fn rig_with_memory(&self, devices: usize, bytes: usize) -> Checked<Rig> {
        let limit = |device: Rigged| device.with_info(move |info| info.with_memory(bytes));
        Rig::new(two_threads(), self.rigged(devices).map(limit))
    }

    /// One device with its gate closed, serving the square.
    pub(crate) fn gated_square(&self, limits: RequestLimits) -> Checked<(Rig, Network)> {
        let rig = Rig::new(two_threads().limits(limits), self.rigged(1))?;
        let network = rig.host.add("main", square()?, &LoadOptions::new())?;
        rig.close_gates();
        Ok((rig, network))
    }
}

pub(crate) fn two_threads() -> HostBuilder {
    Host::builder().threads(2)
}

impl Rig {
    pub(crate) fn new(
        builder: HostBuilder,
        devices: impl IntoIterator<Item = Rigged>,
    ) -> Checked<Self> {
        let devices: Vec<_> = devices.into_iter().map(Arc::new).collect();
        let handles = devices
            .iter()
            .map(|device| device.clone() as Arc<dyn Device>);
        let host = builder.devices(handles).build()?;
        let baseline = devices
            .iter()
            .map(|device| device.memory_in_use())
            .collect();
        Ok(Self {
            host,
            devices,
            baseline,
        })
    }

    pub(crate) fn close_gates(&self) {
        for device in &self.devices {
            device.runs().close();
        }
    }

    pub(crate) fn open_gates(&self) {
        for device in &self.devices {
            device.runs().open();
        }
    }

    /// The runs that each device has been given.
    pub(crate) fn runs(&self) -> Vec<usize> {
        self.devices
            .iter()
            .map(|device| device.runs_by_instance().iter().sum())
            .collect()
    }

    /// No name, reservation, instance or memory is left.
    #[track_caller]
    pub(crate) fn assert_empty(&self) {
        let statistics = self.host.statistics();
        assert!(
            statistics.networks.is_empty() && self.host.networks().is_empty(),
            "networks are left"
        );
        assert!(
            statistics
                .devices
                .iter()
                .all(|device| device.memory_reserved == 0),
            "memory is still reserved"
        );
        assert!(
            self.devices.iter().all(|device| device.loaded() == 0),
            "instances are still loaded"
        );
        let in_use = || self.devices.iter().map(|device| device.memory_in_use());
        eventually("device memory returns to its baseline", || {
            in_use().eq(self.baseline.iter().copied())
        });
    }
}

impl Drop for Rig {
    /// Opens every gate, since a held load or run would keep the host alive.
    fn drop(&mut self) {
        for device in &self.devices {
            device.loads().open();
        }
        self.open_gates();
    }
}

/// Waits for something that another thread is bound to bring about.
#[track_caller]
pub(crate) fn eventually(what: &str, happened: impl Fn() -> bool) {
    within(Duration::from_secs(60), what, happened);
}

/// Waits for memory to be freed, which a device may leave until just after it has answered.
#[track_caller]
pub(crate) fn shortly(what: &str, happened: impl Fn() -> bool) {
    within(Duration::from_secs(3), what, happened);
}

#[track_caller]
fn within(timeout: Duration, what: &str, happened: impl Fn() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < timeout, "it never happened that {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub(crate) fn submit(network: &Network, priority: i32) -> Pending {
    network.submit(context(&X), &RunOptions::new().with_priority(priority))
}

pub(crate) fn submit_many(network: &Network, count: usize) -> Vec<Pending> {
    (0..count).map(|_| submit(network, 0)).collect()
}

pub(crate) fn expect_all(pending: impl IntoIterator<Item = Pending>, y: &[f32]) -> Checked {
    for pending in pending {
        assert_y(&pending.wait().into_result()?, y);
    }
    Ok(())
}

/// Runs `X` through a network, blocking.
pub(crate) fn expect(network: &Network, y: &[f32]) -> Checked {
    let mut context = context(&X);
    network.run(&mut context, &RunOptions::new())?;
    assert_y(&context, y);
    Ok(())
}

/// Runs `client(0)`, `client(1)` and so on at once, and returns their results.
pub(crate) fn on_threads<T: Send>(
    count: usize,
    client: impl Fn(usize) -> Checked<T> + Sync,
) -> Checked<Vec<T>> {
    std::thread::scope(|scope| {
        let client = &client;
        let threads: Vec<_> = (0..count)
            .map(|index| scope.spawn(move || client(index)))
            .collect();
        let join = |thread: ScopedJoinHandle<'_, Checked<T>>| match thread.join() {
            Ok(result) => result,
            Err(panic) => std::panic::resume_unwind(panic),
        };
        threads.into_iter().map(join).collect()
    })
}
