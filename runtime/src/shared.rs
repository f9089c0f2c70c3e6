//! What a host's handles and its requests in flight share. It lasts as long as any of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tindra_pool::Pool;

use crate::RequestId;
use crate::clock::Instant;
use crate::devices::Devices;
use crate::directory::{DeferredWork, Directory};
use crate::request::HostRequest;
use crate::sync::{Condvar, Mutex, MutexGuard, has_passed, lock, wait};
use crate::timer::Timer;

pub(crate) struct SharedHost {
    directory: Mutex<Directory>,
    /// Signalled after a change of the directory.
    changed: Condvar,
    /// How many requests have been submitted.
    requests: AtomicU64,
    pub(crate) timer: Timer,
    pub(crate) pool: Pool,
    pub(crate) devices: Arc<Devices>,
}

impl SharedHost {
    pub(crate) fn new(directory: Directory, pool: Pool, devices: Devices) -> Self {
        Self {
            directory: Mutex::new(directory),
            changed: Condvar::new(),
            requests: AtomicU64::new(0),
            timer: Timer::new(),
            pool,
            devices: Arc::new(devices),
        }
    }

    pub(crate) fn next_request_id(&self) -> RequestId {
        RequestId(self.requests.fetch_add(1, Ordering::Relaxed))
    }

    /// Locks the directory, to read it or for a change that can neither make room for a request nor
    /// end a network. Other changes go through [`Self::update`].
    pub(crate) fn directory(&self) -> MutexGuard<'_, Directory> {
        lock(&self.directory)
    }

    /// Changes the directory and then, without the lock, does the work that the change calls for.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Directory) -> R) -> R {
        let mut directory = self.directory();
        let result = change(&mut directory);
        self.unlock_and_follow_up(directory);
        result
    }

    /// As [`Self::update`], but blocks until `change` returns `Some`. It tries again each time that
    /// another thread has updated the directory, and returns `None` once `deadline` has passed.
    pub(crate) fn update_when<R>(
        &self,
        deadline: Option<Instant>,
        mut change: impl FnMut(&mut Directory) -> Option<R>,
    ) -> Option<R> {
        if let Some(result) = self.update(&mut change) {
            return Some(result);
        }
        // The first try failed, so this thread has to block.
        self.pool.before_waiting();
        let mut directory = self.directory();
        let result = loop {
            let result = change(&mut directory);
            if result.is_some() || has_passed(deadline) {
                break result;
            }
            directory.watchers += 1;
            directory = wait(&self.changed, directory, deadline);
            directory.watchers -= 1;
        };
        self.unlock_and_follow_up(directory);
        result
    }

    /// Blocks until `condition` holds.
    pub(crate) fn wait_until(&self, condition: impl Fn(&Directory) -> bool) {
        self.update_when(None, |directory| condition(directory).then_some(()));
    }

    /// Unlocks the directory, and does the work that was deferred until then: it wakes the
    /// watchers, starts the requests that now have room, and unloads the versions that nobody
    /// needs.
    fn unlock_and_follow_up(&self, mut directory: MutexGuard<'_, Directory>) {
        let DeferredWork { start, unload } = std::mem::take(&mut directory.deferred);
        let is_watched = directory.watchers > 0;
        drop(directory);
        if is_watched {
            self.changed.notify_all();
        }
        for (request, mut followers) in start {
            if followers.is_empty() {
                request.start(Instant::now());
            } else {
                followers.insert(0, request);
                HostRequest::start_batch(followers, Instant::now());
            }
        }
        for (id, deployment) in unload {
            // Freeing weights takes a while, and a device may block.
            tindra_pool::step_aside();
            deployment.unload();
            self.update(|directory| directory.unloaded(id));
        }
    }
}
