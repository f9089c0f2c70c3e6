//! Telling a request to stop. Hooks that react to it may be added before or after it is told.

use std::sync::atomic::Ordering::Relaxed;

use crate::sync::{AtomicBool, Mutex, lock};

type Hook = Box<dyn FnOnce() + Send>;

/// Whether a request is to stop. Once it is set, each hook is called exactly once.
#[derive(Default)]
pub struct StopSignal {
    is_set: AtomicBool,
    hooks: Mutex<Vec<Hook>>,
}

impl StopSignal {
    pub fn is_set(&self) -> bool {
        self.is_set.load(Relaxed)
    }

    pub fn set(&self) {
        self.is_set.store(true, Relaxed);
        let hooks = std::mem::take(&mut *lock(&self.hooks));
        for hook in hooks {
            hook();
        }
    }

    /// Calls `hook` when the signal is set, or now if it already is.
    pub fn on_set(&self, hook: Hook) {
        // The flag is read under the lock. So either `set` finds the hook, or the flag is seen.
        let mut hooks = lock(&self.hooks);
        if self.is_set() {
            drop(hooks);
            hook();
        } else {
            hooks.push(hook);
        }
    }
}
