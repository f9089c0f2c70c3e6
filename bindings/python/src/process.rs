//! What belongs to one process. A forked child has its parent's memory, but none of its threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use tindra::{Host, onnxruntime};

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
/// Holding the GIL keeps any other thread from forking while the list of hosts is locked.
pub fn host(_: Python<'_>, threads: usize) -> PyResult<Host> {
    onnxruntime::host(onnxruntime::thread_limit(threads)).map_err(raise)
}
