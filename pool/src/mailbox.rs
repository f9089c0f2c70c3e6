//! Where one thread sleeps until it is sent a message. The sender decides what the sleeper gets, so
//! a woken thread never has to compete for it.

use crate::clock::Instant;
use crate::sync::{Condvar, Mutex, has_passed, lock, wait};

/// Holds at most one message, for one receiver.
pub(crate) struct Mailbox<T> {
    state: Mutex<MailboxState<T>>,
    posted: Condvar,
}

struct MailboxState<T> {
    message: Option<T>,
    receiver_is_asleep: bool,
}

impl<T> Mailbox<T> {
    pub(crate) fn new() -> Self {
        Self {
            state: Mutex::new(MailboxState {
                message: None,
                receiver_is_asleep: false,
            }),
            posted: Condvar::new(),
        }
    }

    /// Stores `message`, and tells whether the receiver must be [woken](Self::wake) to notice it.
    /// Waking is separate so that the sender can release the pool's lock first.
    #[must_use]
    pub(crate) fn post(&self, message: T) -> bool {
        let mut state = lock(&self.state);
        debug_assert!(
            state.message.is_none(),
            "a sleeper is handed one thing at a time"
        );
        state.message = Some(message);
        state.receiver_is_asleep
    }

    pub(crate) fn wake(&self) {
        self.posted.notify_one();
    }

    /// Sleeps until there is a message or `deadline` passes.
    pub(crate) fn wait(&self, deadline: Option<Instant>) -> Option<T> {
        let mut state = lock(&self.state);
        while state.message.is_none() && !has_passed(deadline) {
            state.receiver_is_asleep = true;
            state = wait(&self.posted, state, deadline);
            state.receiver_is_asleep = false;
        }
        state.message.take()
    }
}
