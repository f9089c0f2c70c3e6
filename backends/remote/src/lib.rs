//! Tindra's devices across gRPC.
//!
//! A [`Worker`] serves devices on a socket, and a [`Connector`] makes each of them a
//! [`RemoteDevice`], which a host uses like any other. Both sides bring their own network threads,
//! so neither needs an async runtime or minds one.
//!
//! ```
//! use std::sync::Arc;
//! use tindra_interpreter::Interpreter;
//! use tindra_ir::{Builder, DType, Tensor, TensorType, op::BinaryOp};
//! use tindra_remote::{Connector, Worker};
//! use tindra_runtime::{Context, Host, LoadOptions, LocalDevice, RunOptions};
//!
//! // Usually this is another process: `tindra worker --listen 127.0.0.1:7100`.
//! let device = LocalDevice::new("main", Arc::new(Interpreter::new()));
//! let worker = Worker::builder().device(device).listen("127.0.0.1:0")?;
//!
//! let mut builder = Builder::new();
//! let x = builder.input("x", TensorType::new(DType::F32, [3]))?;
//! let y = builder.binary(BinaryOp::Mul, x, x)?;
//! builder.output("y", y)?;
//!
//! let remote = Connector::new().device(&worker.address().to_string())?;
//! let host = Host::builder().device(remote).build()?;
//! let square = host.add("square", builder.finish()?, &LoadOptions::new())?;
//! let mut context = Context::from_iter([("x", Tensor::vector(vec![1f32, 2.0, 3.0]))]);
//! square.run(&mut context, &RunOptions::new())?;
//! assert_eq!(context.output("y")?.tensor()?.as_slice::<f32>()?, [1.0, 4.0, 9.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The protocol is in this crate's `proto/tindra/worker/v1/worker.proto`.
#![forbid(unsafe_code)]

mod client;
mod connector;
mod error;
mod stop;
mod sync;
mod wire;
mod worker;

pub use client::RemoteDevice;
pub use connector::Connector;
pub use error::{Error, Result};
pub use worker::{Worker, WorkerBuilder};
