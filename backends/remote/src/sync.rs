//! The locks and flags that this crate's own protocols rest on. In its unit tests they are loom's,
//! so that the models check the code that ships. `cfg(loom)` cannot choose them here, since under
//! it tokio has no sockets.

#[cfg(not(test))]
use std as base;
use std::sync::PoisonError;

pub use base::sync::atomic::AtomicBool;
pub use base::sync::{Mutex, MutexGuard};
#[cfg(test)]
use loom as base;

/// Nothing is left half changed under these locks, so poisoning carries no information.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
