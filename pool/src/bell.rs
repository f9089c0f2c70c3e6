//! Where one thread sleeps until it is handed something. The waker decides what the sleeper gets,
//! so a woken thread never has to compete for it.


use crate::clock::Instant;
use crate::sync::{Condvar, Mutex, has_passed, lock, wait};

pub(crate) struct Bell<T> {
    tray: Mutex<Tray<T>>,
    rung: Condvar,
}

struct Tray<T> {
    message: Option<T>,
    asleep: bool,
}

impl<T> Bell<T> {
    pub(crate) fn new() -> Self {
        Self {
            tray: Mutex::new(Tray {
                message: None,
                asleep: false,
            }),
            rung: Condvar::new(),
        }
    }

    /// Leaves `message`, and tells whether the bell must be [rung](Self::ring) for it to be
    /// noticed.
    #[must_use]
    pub(crate) fn leave(&self, message: T) -> bool {
        let mut tray = lock(&self.tray);
        debug_assert!(
            tray.message.is_none(),
            "a sleeper is handed one thing at a time"
        );
        tray.message = Some(message);
        tray.asleep
    }

    pub(crate) fn ring(&self) {
        self.rung.notify_one();
    }

    /// Sleeps until there is a message or `deadline` passes.
    pub(crate) fn wait(&self, deadline: Option<Instant>) -> Option<T> {
        let mut tray = lock(&self.tray);
        while tray.message.is_none() && !has_passed(deadline) {
            tray.asleep = true;
            tray = wait(&self.rung, tray, deadline);
            tray.asleep = false;
        }
        tray.message.take()
    }
}
