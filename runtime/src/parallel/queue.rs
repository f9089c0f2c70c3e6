//! The calls that a parallel device has accepted: how many there may be, and the order of their
//! runs.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::call::ParallelCall;
use super::future::FutureDatum;
use crate::clock::Instant;
use crate::devices::HostDevice;
use crate::shared::SharedHost;
use crate::sync::{Condvar, Mutex, MutexGuard, has_passed, lock, wait};
use crate::{Error, Result};

/// Beyond this many unfinished calls, a caller waits.
const MAX_CALLS: usize = 256;

pub(super) struct CallQueue {
    pub(super) host: Arc<SharedHost>,
    /// For each component, its position among the host's devices.
    pub(super) devices: Vec<usize>,
    state: Mutex<QueueState>,
    call_ended: Condvar,
}

struct QueueState {
    calls: BTreeMap<u64, Weak<ParallelCall>>,
    next_number: u64,
    /// For each component, what its latest run resolves when it ends.
    latest_runs: Vec<Option<FutureDatum>>,
    /// The first since the last synchronisation.
    failure: Option<Error>,
    /// Threads that wait for a call to end.
    watchers: usize,
}

/// A run's place in its component's order.
pub(super) struct RunTurn {
    /// Resolved when the previous run ends.
    pub(super) after: Option<FutureDatum>,
    /// For this run to resolve when it ends.
    pub(super) ended: FutureDatum,
}

impl CallQueue {
    pub(super) fn new(host: Arc<SharedHost>, devices: Vec<usize>) -> Self {
        let latest_runs = vec![None; devices.len()];
        let state = QueueState {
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
    ) -> Result<Arc<ParallelCall>> {
        if self.host.directory().is_closed() {
            return Err(Error::ShutDown);
        }
        let span = tracing::info_span!("call", priority);
        let mut state = self.wait_until(deadline, |state| state.calls.len() < MAX_CALLS)?;
        let number = state.next_number;
        let call = Arc::new(ParallelCall::new(
            self.clone(),
            number,
            priority,
            deadline,
            span,
        ));
        state.next_number += 1;
        state.calls.insert(number, Arc::downgrade(&call));
        Ok(call)
    }

    /// Removes a call that has been dropped, and wakes the threads that wait for that.
    pub(super) fn end(&self, number: u64) {
        let mut state = lock(&self.state);
        state.calls.remove(&number);
        if state.watchers > 0 {
            self.call_ended.notify_all();
        }
    }

    /// The next turn on each of the first components. They are taken together, so calls from
    /// several threads have the same order everywhere.
    pub(super) fn take_turns(&self, components: usize) -> Vec<RunTurn> {
        let mut turns = Vec::with_capacity(components);
        let mut state = lock(&self.state);
        for latest in &mut state.latest_runs[..components] {
            let ended = FutureDatum::unresolved();
            let after = latest.replace(ended.clone());
            turns.push(RunTurn { after, ended });
        }
        turns
    }

    /// Keeps `error` for the next [`Self::synchronize`], unless an earlier one is kept.
    pub(super) fn note_failure(&self, error: &Error) {
        lock(&self.state)
            .failure
            .get_or_insert_with(|| error.clone());
    }

    /// Waits for the calls that have been accepted so far, and takes the failure that is kept.
    pub(super) fn synchronize(&self, deadline: Option<Instant>) -> Result<()> {
        let first_later_call = lock(&self.state).next_number;
        let mut state = self.wait_until(deadline, |state| {
            state.calls.range(..first_later_call).next().is_none()
        })?;
        state.failure.take().map_or(Ok(()), Err)
    }

    /// Fails every unfinished call.
    pub(super) fn cancel(&self) {
        let calls: Vec<_> = lock(&self.state)
            .calls
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        // Last first, so that stopping one does not start the next.
        for call in calls.into_iter().rev() {
            call.fail(Error::Cancelled);
        }
    }

    /// Blocks until a condition `holds`, looking again whenever a call ends, and returns the lock.
    fn wait_until(
        &self,
        deadline: Option<Instant>,
        holds: impl Fn(&QueueState) -> bool,
    ) -> Result<MutexGuard<'_, QueueState>> {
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
