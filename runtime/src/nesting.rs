//! Keeps chains of callbacks off the stack. A device may finish within the call that launches its
//! work, and that launches the next; so launches and answers count their depth, and past a limit
//! they move to a fresh stack.

use std::cell::Cell;

use crate::error::contained;
use crate::sync::thread_local;

pub(crate) const DEEPEST_NESTING: usize = 8;
/// Beyond what launches alone reach, so that an ordinary answer never waits for a thread.
pub(crate) const DEEPEST_CALLBACK: usize = 2 * DEEPEST_NESTING;

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static NESTING: Cell<usize> = Cell::new(0);
}

pub(crate) fn depth() -> usize {
    NESTING.with(Cell::get)
}

/// A device that panics drops its job or callback, which then reports the failure.
pub(crate) fn nested(depth: usize, call: impl FnOnce()) {
    let outer = NESTING.with(|nesting| nesting.replace(depth));
    contained(call);
    NESTING.with(|nesting| nesting.set(outer));
}
