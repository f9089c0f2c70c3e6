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

#![forbid(unsafe_code)]

mod config;
mod cost;
mod cut;
mod device;
mod error;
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
