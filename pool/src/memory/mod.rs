//! Shares a device's memory among runs whose needs are not known in advance. This is for Tindra's
//! host and worker, and is no part of the public API.
//!
//! A runner is told its limit when it starts, and fails if it needs more. So a run *borrows* its
//! limit from the device's [`MemoryBudget`]. If the [`Loan`] turns out too small, the run gives it
//! back and starts again with one twice as large, up to nearly all that the device has. A
//! program's [`MemoryHistory`] remembers what was enough, so that later runs start only once.
//!
//! A run waits for memory only while it has borrowed none, and only for runs that have, so waiting
//! cannot deadlock.

mod budget;
mod history;

pub use budget::{Borrowed, Charge, Loan, MemoryBudget, WaiterId};
pub use history::{Demand, MemoryHistory, has_unplanned_memory, value_bytes};

pub use crate::os::{release_freed_memory, release_freed_memory_eagerly};
