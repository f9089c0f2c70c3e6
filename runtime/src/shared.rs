//! What a host's handles and its requests in flight share. It lasts as long as any of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tindra_pool::Pool;

use crate::clock::Instant;
use crate::RequestId;
use crate::devices::Devices;
use crate::directory::{Directory, Effects};
use crate::sync::{Condvar, Mutex, MutexGuard, has_passed, lock, wait};
use crate::timer::Timer;

pub(crate) struct Shared {
    directory: Mutex<Directory>,
    changed: Condvar,
    requests: AtomicU64,
    pub(crate) timer: Timer,
    pub(crate) pool: Pool,
    pub(crate) devices: Arc<Devices>,
}

impl Shared {
    pub(crate) fn new(directory: Directory, pool: Pool, devices: Devices) -> Self {
        let (directory, devices) = (Mutex::new(directory), Arc::new(devices));
        Self {
            directory,
            changed: Condvar::new(),
            requests: AtomicU64::new(0),
            timer: Timer::new(),
            pool,
            devices,
        }
    }

    pub(crate) fn next_request_id(&self) -> RequestId {
        RequestId(self.requests.fetch_add(1, Ordering::Relaxed))
    }

    /// For looking, and for changes that can neither make room nor end anything.
    pub(crate) fn directory(&self) -> MutexGuard<'_, Directory> {
        lock(&self.directory)
    }

    /// Changes the directory and then, without the lock, does what that calls for.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Directory) -> R) -> R {
        let mut directory = self.directory();
        let result = change(&mut directory);
        self.release(directory);
        result
    }

    /// As [`Self::update`], but tries `change` again after every other change until it gives
    /// something or `deadline` passes.
    pub(crate) fn update_when<R>(
        &self,
        deadline: Option<Instant>,
        mut change: impl FnMut(&mut Directory) -> Option<R>,
    ) -> Option<R> {
        if let Some(result) = self.update(&mut change) {
            return Some(result);
        }
        self.pool.before_waiting();
        let mut directory = self.directory();
        let result = loop {
            match change(&mut directory) {
                None if !has_passed(deadline) => {}
                result => break result,
            }
            directory.watchers += 1;
            directory = wait(&self.changed, directory, deadline);
            directory.watchers -= 1;
        };
        self.release(directory);
        result
    }

    fn release(&self, mut directory: MutexGuard<'_, Directory>) {
        let Effects { start, unload } = std::mem::take(&mut directory.effects);
        let is_watched = directory.watchers > 0;
        drop(directory);
        if is_watched {
            self.changed.notify_all();
        }
        for request in start {
            request.start(Instant::now());
        }
        for (id, deployment) in unload {
            // Freeing weights takes a while, and a device may block.
            tindra_pool::step_aside();
            deployment.unload();
            self.update(|directory| directory.unloaded(id));
        }
    }
}
