//! Waiting for Rust's futures: without the GIL, and yet in reach of Ctrl-C or an event loop.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::pin::pin;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::process::lock;

const TIME_BETWEEN_CHECKS: Duration = Duration::from_millis(50);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Blocks until the future is ready, or a signal's handler raises.
pub fn wait<T: Send>(py: Python<'_>, future: impl Future<Output = T> + Send) -> PyResult<T> {
    wait_checking(py, future, || Ok(()))
}

/// As [`wait`], which also ends if `check` fails.
pub fn wait_checking<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = T> + Send,
    check: impl Fn() -> PyResult<()>,
) -> PyResult<T> {
    let mut future = pin!(future);
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        let polled = py.detach(|| {
            let next_check = Instant::now() + TIME_BETWEEN_CHECKS;
            loop {
                let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
                let left = next_check.saturating_duration_since(Instant::now());
                if polled.is_ready() || left.is_zero() {
                    return polled;
                }
                thread::park_timeout(left);
            }
        });
        if let Poll::Ready(output) = polled {
            return Ok(output);
        }
        py.check_signals()?;
        check()?;
    }
}

/// Has a Python function called once. A thread that computes must not wait for the GIL, so it
/// leaves the call to another.
struct Callback {
    function: Mutex<Option<Py<PyAny>>>,
    caller: Sender<Py<PyAny>>,
}

impl Wake for Callback {
    fn wake(self: Arc<Self>) {
        if let Some(function) = lock(&self.function).take() {
            _ = self.caller.send(function);
        }
    }
}

pub fn waker_calling(function: Bound<'_, PyAny>) -> PyResult<Waker> {
    static CALLERS: Mutex<BTreeMap<u32, Sender<Py<PyAny>>>> = Mutex::new(BTreeMap::new());
    let mut callers = lock(&CALLERS);
    let process = std::process::id();
    if let Entry::Vacant(entry) = callers.entry(process) {
        let (sender, functions) = mpsc::channel::<Py<PyAny>>();
        thread::Builder::new()
            .name("tindra-wake".into())
            .spawn(|| {
                for function in functions {
                    // Either fails only when nobody waits any more: the loop or Python has ended.
                    Python::try_attach(|py| drop(function.into_bound(py).call0()));
                }
            })?;
        entry.insert(sender);
    }
    Ok(Waker::from(Arc::new(Callback {
        function: Mutex::new(Some(function.unbind())),
        caller: callers[&process].clone(),
    })))
}
