//! One run's settings, state and outputs.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll};
use std::time::Duration;

use pyo3::prelude::*;
use tindra::runtime::Pending;
use tindra::{Context, RunOptions};

use crate::error::{Fail, InvalidArgument, raise};
use crate::process::{ProcessLocal, lock};
use crate::values::to_object;
use crate::waiting::waker_calling;

pub type Outputs<'py> = Vec<Bound<'py, PyAny>>;

pub fn run_options(priority: i32, timeout: Option<f64>) -> PyResult<RunOptions> {
    let options = RunOptions::new()
        .with_wait_for_room(true)
        .with_priority(priority);
    match timeout {
        None => Ok(options),
        Some(seconds) if seconds >= 0.0 => {
            Ok(options.with_timeout(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
        }
        Some(seconds) => Err(InvalidArgument::new_err(format!(
            "the timeout is {seconds}, but must be 0 seconds or more"
        ))),
    }
}

/// `None` while a run has it.
type StateSlot = Arc<Mutex<Option<tindra::State>>>;

/// Values that pass from one run to the next. `links` maps each output to the input that it feeds.
#[pyclass(frozen, module = "tindra")]
pub struct State(ProcessLocal<StateSlot>);

#[pymethods]
impl State {
    #[new]
    fn new(links: BTreeMap<String, String>) -> Self {
        Self::holding(tindra::State::new(links))
    }

    /// A cheap snapshot, to go back to.
    fn copy(&self) -> PyResult<Self> {
        Ok(Self::holding(self.lend()?.state.clone()))
    }
}

impl State {
    fn holding(state: tindra::State) -> Self {
        Self(ProcessLocal::new(Arc::new(Mutex::new(Some(state)))))
    }

    pub fn lend(&self) -> PyResult<StateLoan> {
        let slot = self.0.get()?.clone();
        let state = lock(&slot)
            .take()
            .ok_or_else(|| Fail::new_err("another run is using the state"))?;
        Ok(StateLoan { slot, state })
    }
}

/// Gives the state back when the run ends, however it does.
pub struct StateLoan {
    slot: StateSlot,
    pub state: tindra::State,
}

impl Drop for StateLoan {
    fn drop(&mut self) {
        *lock(&self.slot) = Some(self.state.clone());
    }
}

/// What becomes of a run's results.
pub struct Delivery {
    /// The outputs to give. If there are none, all that were fetched.
    pub names: Vec<String>,
    pub loan: Option<StateLoan>,
}

impl Delivery {
    pub fn deliver(self, py: Python<'_>, mut context: Context) -> PyResult<Outputs<'_>> {
        let values: Vec<_> = if self.names.is_empty() {
            context.outputs().map(|(_, value)| value.clone()).collect()
        } else {
            let named = self.names.iter().map(|name| context.output(name).cloned());
            named.collect::<Result<_, _>>().map_err(raise)?
        };
        if let (Some(mut loan), Some(state)) = (self.loan, context.take_state()) {
            loan.state = state;
        }
        // Each value then has one owner, and need not be copied.
        drop(context);
        values
            .into_iter()
            .map(|value| to_object(py, value))
            .collect()
    }
}

/// A run that an event loop waits for.
#[pyclass(frozen)]
pub struct Request(ProcessLocal<Mutex<Option<(Pending, Delivery)>>>);

impl Request {
    pub fn new(pending: Pending, delivery: Delivery) -> Self {
        Self(ProcessLocal::new(Mutex::new(Some((pending, delivery)))))
    }
}

#[pymethods]
impl Request {
    /// The outputs, if they are there. If not, `wake` is called when they may be.
    fn poll<'py>(&self, wake: Bound<'py, PyAny>) -> PyResult<Option<Outputs<'py>>> {
        let py = wake.py();
        let waker = waker_calling(wake)?;
        let slot = self.0.get()?;
        let (mut pending, delivery) = lock(slot)
            .take()
            .ok_or_else(|| Fail::new_err("the run has ended"))?;
        match Pin::new(&mut pending).poll(&mut task::Context::from_waker(&waker)) {
            Poll::Ready(completion) => {
                let context = completion.into_result().map_err(raise)?;
                delivery.deliver(py, context).map(Some)
            }
            Poll::Pending => {
                *lock(slot) = Some((pending, delivery));
                Ok(None)
            }
        }
    }

    fn cancel(&self) -> PyResult<()> {
        let run = lock(self.0.get()?).take();
        drop(run);
        Ok(())
    }
}
