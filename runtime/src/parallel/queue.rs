//! The calls that a parallel device has accepted: how many there may be, and the order of their
//! runs.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::call::Call;
use super::part::Part;
use crate::clock::Instant;
use crate::devices::HostDevice;
use crate::shared::Shared;
use crate::sync::{Condvar, Mutex, MutexGuard, has_passed, lock, wait};
use crate::{Error, Result};

/// Beyond this many unfinished calls, a caller waits.
const MOST_CALLS: usize = 256;

pub(super) struct Queue {
    pub(super) host: Arc<Shared>,
    /// For each component, its position among the host's devices.
    pub(super) devices: Vec<usize>,
    state: Mutex<State>,
    call_ended: Condvar,
}

struct State {
    calls: BTreeMap<u64, Weak<Call>>,
    next_number: u64,
    /// For each component, what its latest run settles when it ends.
    latest_runs: Vec<Option<Part>>,
    /// The first since the last synchronisation.
    failure: Option<Error>,
    watchers: usize,
}

/// A run's place in its component's order.
pub(super) struct Turn {
    pub(super) after: Option<Part>,
    pub(super) ended: Part,
}

impl Queue {
    pub(super) fn new(host: Arc<Shared>, devices: Vec<usize>) -> Self {
        let latest_runs = vec![None; devices.len()];
        let state = State {
            calls: BTreeMap::new(),
            next_number: 0,
            latest_runs,
            failure: None,
            watchers: 0,
        };
        Self {
            host,
            devices,
            state: Mutex::new(state),
            call_ended: Condvar::new(),
        }
    }

    pub(super) fn device(&self, component: usize) -> &HostDevice {
        &self.host.devices.all[self.devices[component]]
    }

    /// Waits for room, and accepts a call, which lasts until it is dropped.
    pub(super) fn accept(
        self: &Arc<Self>,
        priority: i32,
        deadline: Option<Instant>,
    ) -> Result<Arc<Call>> {
        if self.host.directory().is_closed() {
            return Err(Error::ShutDown);
        }
        let span = tracing::info_span!("call", priority);
        let mut state = self.wait_until(deadline, |state| state.calls.len() < MOST_CALLS)?;
        let number = state.next_number;
        let call = Arc::new(Call::new(self.clone(), number, priority, deadline, span));
        state.next_number += 1;
        state.calls.insert(number, Arc::downgrade(&call));
        Ok(call)
    }

    pub(super) fn end(&self, number: u64) {
        let mut state = lock(&self.state);
        state.calls.remove(&number);
        if state.watchers > 0 {
            self.call_ended.notify_all();
        }
    }

    /// The next turn on each of the first components. They are taken together, so calls from
    /// several threads have the same order everywhere.
    pub(super) fn take_turns(&self, components: usize) -> Vec<Turn> {
        let next = |latest: &mut Option<Part>| {
            let ended = Part::awaited();
            Turn {
                after: latest.replace(ended.clone()),
                ended,
            }
        };
        lock(&self.state).latest_runs[..components]
            .iter_mut()
            .map(next)
            .collect()
    }

    pub(super) fn note_failure(&self, error: &Error) {
        lock(&self.state)
            .failure
            .get_or_insert_with(|| error.clone());
    }

    pub(super) fn synchronize(&self, deadline: Option<Instant>) -> Result<()> {
        let later = lock(&self.state).next_number;
        let mut state = self.wait_until(deadline, |state| {
            state.calls.range(..later).next().is_none()
        })?;
        state.failure.take().map_or(Ok(()), Err)
    }

    pub(super) fn cancel(&self) {
        let calls: Vec<_> = lock(&self.state)
            .calls
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        // Last first, so that stopping one does not start the next.
        calls
            .into_iter()
            .rev()
            .for_each(|call| _ = call.fail(Error::Cancelled));
    }

    fn wait_until(
        &self,
        deadline: Option<Instant>,
        holds: impl Fn(&State) -> bool,
    ) -> Result<MutexGuard<'_, State>> {
        let mut state = lock(&self.state);
        if !holds(&state) {
            drop(state);
            self.host.pool.before_waiting();
            state = lock(&self.state);
        }
        while !holds(&state) {
            if has_passed(deadline) {
                return Err(Error::Timeout);
            }
            state.watchers += 1;
            state = wait(&self.call_ended, state, deadline);
            state.watchers -= 1;
        }
        Ok(state)
    }
}
