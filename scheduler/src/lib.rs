//! Orders the steps of a computation so that it needs little memory, and gives every buffer an
//! offset in one arena.
//!
//! Describe the computation as a [`Dataflow`], choose an order, and resolve a [`Layout`] once. Each
//! new set of sizes then costs one cheap [`Layout::bind`].
//!
//! ```
//! use tindra_scheduler::{Offsets, Dataflow, Strategy, check};
//!
//! let mut flow = Dataflow::new();
//! let (input, output) = (flow.external(), flow.external());
//! let (product, activated) = (flow.data(4096), flow.data(4096));
//! flow.step([input], [product]);
//! flow.step([product], [activated]);
//! flow.step([activated], [output]);
//! flow.allow_in_place(activated, product);
//!
//! let layout = flow.layout(&flow.order(Strategy::MemoryAware)?)?;
//! let mut offsets = Offsets::new();
//! let twice_the_batch = |_| 8192;
//! layout.bind(twice_the_batch, &mut offsets)?;
//!
//! assert_eq!(offsets.offset(activated), offsets.offset(product));
//! assert_eq!(offsets.arena_bytes(), 8192);
//! assert_eq!(check::plan(&flow, &layout, &offsets, twice_the_batch)?, 8192);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Packer`] places plain intervals, with no graph behind them. [`check`] verifies orders and
//! plans, and shares no logic with the code that makes them. With the default feature `ir`,
//! `Scheduler` does all this for a Tindra graph.

#![forbid(unsafe_code)]

pub mod check;
mod dag;
mod dataflow;
mod error;
#[cfg(feature = "ir")]
mod graph;
mod horizon;
mod layout;
mod lists;
mod order;
mod pack;

pub use dataflow::{DataId, Dataflow, StepId};
pub use error::Error;
#[cfg(feature = "ir")]
pub use graph::{Schedule, Scheduler};
pub use layout::{ALIGNMENT, Layout, Offsets};
pub use order::Strategy;
pub use pack::{Buffer, Packer, Packing};
#[cfg(feature = "ir")]
pub use tindra_ir as ir;
