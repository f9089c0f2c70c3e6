//! Keeps chains of callbacks off the stack. A device may finish within the call that launches its
//! work, and that launches the next; so launches and answers count their depth, and past a limit
//! they move to a fresh stack.

use std::cell::Cell;

use crate::error::ignore_panic;
use crate::sync::thread_local;

/// How deeply launches may nest on one stack.
pub(crate) const MAX_LAUNCH_DEPTH: usize = 8;
/// The same for callbacks. It is beyond what launches alone reach, so that an ordinary answer never
/// waits for a thread.
pub(crate) const MAX_CALLBACK_DEPTH: usize = 2 * MAX_LAUNCH_DEPTH;

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static NESTING: Cell<usize> = Cell::new(0);
}

/// How many launches and callbacks this thread is inside.
pub(crate) fn depth() -> usize {
    NESTING.with(Cell::get)
}

/// Runs `call` with this thread's depth set to `depth`.
///
/// A panic ends here. A device that panics drops its job or callback, and that reports the failure.
pub(crate) fn nested(depth: usize, call: impl FnOnce()) {
    let outer = NESTING.with(|nesting| nesting.replace(depth));
    ignore_panic(call);
    NESTING.with(|nesting| nesting.set(outer));
}
