use std::any::Any;
use std::fmt;
use std::sync::Arc;

use tindra_ir::Value;

use crate::{Error, Result};

/// A handle to a value on a device. Only that device knows what is behind it; dropping the last
/// clone frees it.
#[derive(Clone)]
pub struct Resident(Arc<dyn Any + Send + Sync>);

impl Resident {
    /// Wraps a device's own record of a value.
    pub fn new(record: impl Any + Send + Sync) -> Self {
        Self(Arc::new(record))
    }

    /// The record, or an error if another kind of device made it.
    pub fn record<T: Any>(&self) -> Result<&T> {
        self.0
            .downcast_ref()
            .ok_or_else(|| Error::Failed("the value is on another kind of device".into()))
    }
}

impl fmt::Debug for Resident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Resident")
    }
}

/// An input or output of a run, wherever it is. A device must handle both cases, so there will be
/// no third.
#[derive(Clone, Debug)]
pub enum Datum {
    /// In host memory.
    Host(Value),
    /// On the device that runs.
    Device(Resident),
}

impl Default for Datum {
    fn default() -> Self {
        Self::Host(Value::None)
    }
}

/// The callback of a copy. It is called exactly once: dropping it unfinished reports a failure.
pub struct Done<T>(Option<Box<dyn FnOnce(Result<T>) + Send>>);

impl<T> Done<T> {
    /// Wraps the callback.
    pub fn new(callback: impl FnOnce(Result<T>) + Send + 'static) -> Self {
        Self(Some(Box::new(callback)))
    }

    /// Reports the result. The callback runs on this thread, so hold no lock.
    pub fn finish(mut self, result: Result<T>) {
        if let Some(callback) = self.0.take() {
            callback(result);
        }
    }
}

impl<T> Drop for Done<T> {
    fn drop(&mut self) {
        if let Some(callback) = self.0.take() {
            callback(Err(Error::Failed(
                "the device dropped a copy without finishing it".into(),
            )));
        }
    }
}

impl<T> fmt::Debug for Done<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Done")
    }
}
