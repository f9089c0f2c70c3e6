//! What belongs to one process. A forked child has its parent's memory, but none of its threads.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use tindra::runtime::LocalDevice;
use tindra::{Cpu, Host};

use crate::error::{Fail, raise};

/// A value that needs this process's threads. A child can neither use nor drop it, since either
/// could wait for ever.
pub struct ProcessLocal<T> {
    process: u32,
    /// `None` only while it is dropped.
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self {
            process: std::process::id(),
            value: Some(value),
        }
    }

    pub fn get(&self) -> PyResult<&T> {
        match &self.value {
            Some(value) if self.process == std::process::id() => Ok(value),
            _ => Err(Fail::new_err(
                "this was made before the process forked, and its threads are gone; \
                 load the model in the child",
            )),
        }
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The host that all models share which ask for this many threads. 0 asks for all that there are.
///
/// Holding the GIL keeps any other thread from forking while the lock is taken.
pub fn host(_: Python<'_>, threads: usize) -> PyResult<Host> {
    static HOSTS: Mutex<BTreeMap<(u32, usize), Host>> = Mutex::new(BTreeMap::new());
    let available = std::thread::available_parallelism().map_or(1, NonZero::get);
    let threads = if threads == 0 {
        available
    } else {
        threads.min(available)
    };
    let key = (std::process::id(), threads);

    let mut hosts = lock(&HOSTS);
    if let Some(host) = hosts.get(&key) {
        return Ok(host.clone());
    }
    let device = LocalDevice::new("cpu0", Arc::new(Cpu::new()));
    let host = Host::builder()
        .device(device)
        .threads(threads)
        .build()
        .map_err(raise)?;
    hosts.insert(key, host.clone());
    Ok(host)
}
