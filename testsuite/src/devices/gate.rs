use std::collections::VecDeque;
use std::sync::{Mutex, mpsc};

use crate::lock;

type Held = Box<dyn FnOnce() + Send>;

/// Holds things back until it is told to let them through, so that tests force an order without
/// sleeping. It starts open.
#[derive(Default)]
pub struct Gate {
    /// `None` while the gate is open.
    queue: Mutex<Option<VecDeque<Held>>>,
}

impl Gate {
    /// Holds whatever comes from now on.
    pub fn close(&self) {
        lock(&self.queue).get_or_insert_default();
    }

    /// Lets everything through, in order, on this thread, and stays open.
    pub fn open(&self) {
        let held = lock(&self.queue).take();
        for pass in held.unwrap_or_default() {
            pass();
        }
    }

    /// Lets through the one that has been held longest, and tells whether there was one.
    pub fn let_one_through(&self) -> bool {
        let first = lock(&self.queue).as_mut().and_then(VecDeque::pop_front);
        let Some(pass) = first else {
            return false;
        };
        pass();
        true
    }

    /// How many it holds.
    pub fn held(&self) -> usize {
        lock(&self.queue).as_ref().map_or(0, VecDeque::len)
    }

    /// Calls `pass` when the gate lets it through, without blocking until then.
    pub(super) fn arrive(&self, pass: impl FnOnce() + Send + 'static) {
        let mut gate = lock(&self.queue);
        match &mut *gate {
            Some(held) => held.push_back(Box::new(pass)),
            None => {
                drop(gate);
                pass();
            }
        }
    }

    /// Blocks until the gate lets this thread through.
    pub(super) fn wait(&self) {
        // Dropping the sender wakes the receiver.
        let (pass, passed) = mpsc::channel::<()>();
        self.arrive(move || drop(pass));
        _ = passed.recv();
    }
}

impl std::fmt::Debug for Gate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Gate").field("held", &self.held()).finish()
    }
}
