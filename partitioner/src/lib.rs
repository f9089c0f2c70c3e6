//! Cuts a graph into partitions for several devices and backends, and validates the cut.
//!
//! A [`Partitioner`] is told of [`DeviceSpec`]s and their [`BackendSpec`]s, and turns a graph into
//! a [`Plan`]: a DAG of closed graphs, each with its logical devices. The same graph and settings
//! always give the same plan.
//!
//! ```
//! use tindra_ir::{Builder, DType, Tensor, TensorType};
//! use tindra_partitioner::{BackendSpec, DeviceSpec, Partitioner};
//!
//! let mut builder = Builder::new();
//! let mut x = builder.input("x", TensorType::new(DType::F32, [1, 64]))?;
//! for _ in 0..4 {
//!     let weights = builder.constant(Tensor::zeros(DType::F32, &[64, 64])?)?;
//!     x = builder.matmul(x, weights)?;
//! }
//! builder.output("y", x)?;
//!
//! let backend = BackendSpec::new("tiny");
//! let devices = ["left", "right"].map(|name| DeviceSpec::new(name, &backend).with_memory(40_000));
//! let plan = Partitioner::new(devices).partition(builder.finish()?)?;
//! assert_eq!(plan.partitions().len(), 2);
//! assert_eq!(plan.partitions()[1].outline().logical_devices(), [1]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`validate`] also checks a plan made by other means, and [`place`] balances any weighted DAG.
//!
//! # Terms
//!
//! - A *partition* is some of a model's nodes, as a *closed graph*: one that has its own inputs,
//!   outputs and constants, and so compiles alone. The example has two, of two layers each.
//! - A *cut* is the division into partitions. A tensor *crosses* it if one partition computes the
//!   tensor and another reads it.
//! - An *entry* is a partition that reads from no other, so that a request starts it directly.
//! - A *logical device* is a number that stands for a device until the plan is loaded. Partitions
//!   with the same number share a physical device, and those with different numbers never do.
//! - A *slot* is the memory for one request in flight.
//! - A *replica* is one instance of a partition on a device. Replicas share their constants.
//! - A partition's *footprint* is the memory that it takes on a device:
//!   constants + slots × replicas × (inputs + outputs + scratch).
//! - *Saturation* copies a whole plan onto spare devices: a plan for logical devices 0 and 1
//!   also runs on 2 and 3, if there are four devices.
//! - With *peer transfers*, tensors go directly from device to device, not through the host.

#![forbid(unsafe_code)]

mod config;
mod cost;
mod cut;
mod device;
mod error;
mod measure;
mod modes;
mod outline;
mod partitioner;
pub mod place;
mod plan;
pub mod validate;

pub use config::{Config, PartitionConfig};
pub use cost::Cost;
pub use device::{BackendSpec, Capabilities, DeviceSpec, Memory};
pub use error::{Error, Result};
pub use outline::{Footprint, Outline};
pub use partitioner::{Mode, Partitioner};
pub use plan::{Partition, Plan, Source};
pub use tindra_ir as ir;
