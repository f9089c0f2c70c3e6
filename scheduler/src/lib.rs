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
//! let input = flow.external();
//! let output = flow.external();
//! let product = flow.data(4096);
//! let activated = flow.data(4096);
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
//!
//! # Terms
//!
//! | Term | Meaning | In the example |
//! |---|---|---|
//! | Step | One operation, which reads and writes data | There are three |
//! | Data | A value that steps pass to one another, such as a tensor | `product` |
//! | Arena | The one allocation that holds a run's intermediate data | 8192 bytes |
//! | External | Data outside the arena: an input, a constant or an output | `input` |
//! | Buffer | A range of the arena, for data that shares its bytes | There is one |
//! | In place | Written over an operand that is no longer needed | `activated` |
//! | Lifetime | The steps from a buffer's first write to its last read | All three |
//! | Nominal size | A typical size, by which the order is chosen | 4096 bytes |
//! | Layout | The order, the buffers and their lifetimes, without offsets | `layout` |
//! | Binding | Computing a layout's offsets for the real sizes | `layout.bind` |
//! | Peak | The most bytes live at once. No arena can be smaller | 8192 bytes |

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
