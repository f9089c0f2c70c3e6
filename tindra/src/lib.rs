//! Runs ONNX models, fast, in pure Rust.
//!
//! A [`Model`] is loaded once and then run from any number of threads. By default all models share
//! one [`Host`], and so one pool of threads, on which urgent requests overtake the rest.
//!
//! ```
//! use tindra::{Model, Tensor};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/digits"))?;
//! let model = Model::load("digits.onnx")?;
//! // A vertical stroke on 8 by 8 pixels.
//! let pixels = [[0.0f32, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0]; 8].concat();
//! let outputs = model.run([("image", Tensor::from_vec(&[1, 1, 8, 8], pixels)?)])?;
//! let probabilities: &[f32] = outputs.get("probabilities")?.as_slice()?;
//! assert!(probabilities[1] > 0.9);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each layer underneath is a crate that is useful alone, and is re-exported here as a module. The
//! feature `remote` adds devices in other processes, `quantizer` the rewrite to int8, and `ndarray`
//! conversions between tensors and that crate's arrays.
//!
//! Unoptimised kernels are very slow, so give debug builds this in your workspace's `Cargo.toml`:
//!
//! ```toml
//! [profile.dev.package.tindra-cpu]
//! opt-level = 3
//! debug-assertions = false
//! overflow-checks = false
//! ```
#![forbid(unsafe_code)]

mod builder;
mod error;
mod model;
#[doc(hidden)]
pub mod onnxruntime;
mod optimize;
mod outputs;
#[cfg(feature = "quantizer")]
mod quantize;
mod request;
mod source;
mod variants;

pub use builder::ModelBuilder;
pub use error::{Error, Result};
pub use model::Model;
pub use optimize::optimize;
pub use outputs::Outputs;
#[cfg(feature = "quantizer")]
pub use quantize::{ModelQuantizer, quantize};
pub use request::Request;
pub use tindra_backend as backend;
pub use tindra_cpu as cpu;
pub use tindra_cpu::Cpu;
pub use tindra_interpreter as interpreter;
pub use tindra_interpreter::Interpreter;
pub use tindra_ir as ir;
pub use tindra_ir::op::CustomOperator;
pub use tindra_ir::{DType, Tensor, Value, bf16, f16};
pub use tindra_onnx as onnx;
pub use tindra_partitioner as partitioner;
pub use tindra_pool as pool;
#[cfg(feature = "quantizer")]
pub use tindra_quantizer as quantizer;
#[cfg(feature = "remote")]
pub use tindra_remote as remote;
pub use tindra_runtime as runtime;
pub use tindra_runtime::{Batching, Context, Host, LoadOptions, RunOptions, State};
pub use tindra_scheduler as scheduler;
