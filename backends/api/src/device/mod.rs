//! Devices: where compiled programs are loaded and run.
//!
//! A device is asynchronous. Runs and copies are handed over and complete by callback, on any
//! thread, possibly before the call returns. The author of a blocking backend needs none of this:
//! [`LocalDevice`] does it for them.
//!
//! Only [`Device::start`] and [`Device::load`] may wait for the hardware or the network. The other
//! methods, and the destructors of instances and resident values, are also called on compute
//! threads and inside the device's callbacks.
//!
//! ```
//! use std::sync::Arc;
//! use tindra_backend::device::{Device, LocalDevice};
//! use tindra_backend::Backend;
//!
//! fn small_device(backend: Arc<dyn Backend>) -> Arc<dyn Device> {
//!     Arc::new(LocalDevice::new("small", backend).with_memory(64 << 20))
//! }
//! ```

mod info;
mod job;
mod local;
mod resident;

use std::any::Any;
use std::sync::Arc;

pub use info::DeviceInfo;
pub use job::{Job, Operands, Requester, Work};
pub use local::LocalDevice;
pub use resident::{Datum, Done, Resident};
use tindra_ir::Value;

use crate::{Backend, Error, Program, Result};

/// A place where one backend's programs run, with memory of its own.
pub trait Device: Any + Send + Sync {
    /// What users and error messages call it. It is unique within a host.
    fn name(&self) -> &str;

    /// What compiles for it. Devices whose backends have the same name load each other's programs.
    fn backend(&self) -> Arc<dyn Backend>;

    /// Its limits and abilities, which do not change once it has started.
    fn info(&self) -> DeviceInfo {
        DeviceInfo::default()
    }

    /// Makes it ready. A host calls this once, before anything but [`Self::name`]. An error means
    /// that it cannot be used.
    fn start(&self) -> Result<()> {
        Ok(())
    }

    /// Whether it is out of reach for now. A host then prefers other devices, and asks again for
    /// each run.
    ///
    /// A lost device must fail the runs and copies that it holds or is given, with [`Error::Lost`]
    /// and in bounded time. Once it is back its instances must work again, though its resident
    /// values may be gone.
    fn is_lost(&self) -> bool {
        false
    }

    /// Loads a program of its backend. Loading the same program again makes a replica, which shares
    /// its weights. Fails if the program is another backend's, or the device has no room for it or
    /// is lost.
    fn load(&self, program: &Arc<dyn Program>) -> Result<Box<dyn Instance>>;

    /// The bytes that it holds for loaded programs and resident values. It is back to what it was
    /// once those are gone.
    fn memory_in_use(&self) -> usize;

    /// Copies a value onto the device. It is needed only if the device [keeps
    /// values](DeviceInfo::keeps_values).
    fn upload(&self, _value: Value, done: Done<Resident>) {
        done.finish(Err(keeps_no_values(self.name())));
    }

    /// Copies one of its values to the host. It is needed only if the device keeps values.
    fn download(&self, _value: &Resident, done: Done<Value>) {
        done.finish(Err(keeps_no_values(self.name())));
    }

    /// Whether [`Self::copy_from_peer`] works for the values of `peer`.
    fn reaches(&self, _peer: &dyn Device) -> bool {
        false
    }

    /// Copies a value of `peer` onto this device, without passing through the host.
    fn copy_from_peer(&self, peer: &dyn Device, _value: &Resident, done: Done<Resident>) {
        done.finish(Err(Error::Unsupported(format!(
            "device {:?} cannot reach {:?}",
            self.name(),
            peer.name()
        ))));
    }
}

fn keeps_no_values(device: &str) -> Error {
    Error::Unsupported(format!("device {device:?} keeps no values"))
}

/// A program that is loaded on a device.
pub trait Instance: Send + Sync {
    /// Starts a run, without waiting for it. Several may be in flight at once.
    fn run(&self, job: Job);

    /// Frees the working memory that is kept for later runs.
    fn release_idle_memory(&self) {}

    /// Frees everything now, as dropping it does. No run is in flight, and none follows.
    fn evict(&self);
}
