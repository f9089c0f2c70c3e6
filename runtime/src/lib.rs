//! Hosts many networks on several devices, with priorities and deadlines.
//!
//! A [`Host`] owns devices, a thread pool and named [`Network`]s. A request carries a reusable
//! [`Context`] of inputs and outputs, and can be [waited for](Network::run),
//! [awaited](Network::submit) or given a [callback](Network::submit_with). The runtime knows no
//! concrete backend, and rewrites no graph itself. A [`parallel::ParallelDevice`] drives several of
//! a host's devices as one.
//!
//! ```
//! use std::sync::Arc;
//! use tindra_interpreter::Interpreter;
//! use tindra_runtime::ir::{Builder, DType, Tensor, TensorType, op::BinaryOp};
//! use tindra_runtime::{Context, Host, LoadOptions, LocalDevice, RunOptions};
//!
//! let mut builder = Builder::new();
//! let x = builder.input("x", TensorType::new(DType::F32, [3]))?;
//! let y = builder.binary(BinaryOp::Mul, x, x)?;
//! builder.output("y", y)?;
//!
//! let device = LocalDevice::new("main", Arc::new(Interpreter::new()));
//! let host = Host::builder().device(device).build()?;
//! let square = host.add("square", builder.finish()?, &LoadOptions::new())?;
//!
//! let mut context = Context::new();
//! context.set_input("x", Tensor::vector(vec![1f32, 2.0, 3.0]));
//! square.run(&mut context, &RunOptions::new().with_priority(1))?;
//! assert_eq!(context.output("y")?.tensor()?.as_slice::<f32>()?, [1.0, 4.0, 9.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Terms
//!
//! - A *network* is a graph that is compiled, loaded and served under a name. Replacing it makes a
//!   new *version*.
//! - A *partition* is a part of that graph which runs on one device at a time.
//! - A *replica* is one loaded instance of a partition on a device.
//! - A *slot* is the set of buffers for one request in flight.
//! - A value is *resident* if it stays in a device's memory between partitions.
//! - A *batch* is several requests that run as one; see [`Batching`].
//! - *Admission* decides whether a request runs now, waits in the queue, or is refused.
#![forbid(unsafe_code)]

mod batching;
mod clock;
mod context;
mod deployment;
mod devices;
mod directory;
mod error;
mod host;
mod lending;
mod metering;
mod nesting;
mod network;
mod options;
pub mod parallel;
mod pending;
mod provision;
mod registry;
mod request;
mod shared;
mod state;
mod statistics;
mod sync;
mod timer;

pub use batching::Batching;
pub use context::Context;
pub use error::{Error, Result};
pub use host::{Host, HostBuilder};
pub use network::{Network, PartitionInfo};
pub use options::{LoadOptions, RequestLimits, RunOptions};
pub use pending::{Completion, Pending, RequestId, Ticket};
pub use registry::Registry;
#[doc(hidden)]
pub use request::Deferred;
pub use state::State;
pub use statistics::{DeviceStatistics, Histogram, Outcome, Route, Statistics, Tally};
pub use tindra_backend as backend;
pub use tindra_backend::device::{Device, LocalDevice};
pub use tindra_ir as ir;
pub use tindra_partitioner::{Config, Mode, PartitionConfig};
// Version 0.1.0 of `tindra-remote` imports it from here.
#[doc(hidden)]
pub use tindra_pool::LoadingThreads;
