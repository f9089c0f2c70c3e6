//! The traits that a Tindra backend implements.
//!
//! A [`Backend`] says which nodes it supports and compiles a graph of them to a [`Program`]. A
//! program holds the code and the weights, once; each request in flight has a [`Runner`] of its own
//! for the memory that it writes. A runner blocks, works in host memory and owns no threads: it
//! splits its work through the [`Parallel`] that it is handed.
//!
//! ```
//! use std::sync::atomic::{AtomicUsize, Ordering};
//! use tindra_backend::{Parallel, Serial};
//!
//! let sum = AtomicUsize::new(0);
//! Serial.for_each(4, &|piece, _lane| _ = sum.fetch_add(piece, Ordering::Relaxed))?;
//! assert_eq!(sum.into_inner(), 6);
//! # Ok::<(), tindra_backend::Error>(())
//! ```
#![forbid(unsafe_code)]

mod backend;
mod clock;
pub mod device;
mod error;
mod memory;
mod options;
mod parallel;
mod run;

pub use backend::{Backend, Program, Runner};
pub use error::{Error, Result};
pub use memory::{Memory, PlannedBuffer};
pub use options::CompileOptions;
pub use parallel::{Parallel, Serial};
pub use run::{Observer, Run, Step};
pub use tindra_ir as ir;
