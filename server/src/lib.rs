//! Serves models on one port: the Open Inference Protocol over REST and gRPC, with Triton's
//! extensions, and OpenAI's and TEI's routes for embeddings and reranking.
//!
//! ```
//! use tindra_server::{Server, Source};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/digits"))?;
//! let server = Server::builder()
//!     .source(Source::new("digits.onnx"))
//!     .listen("127.0.0.1:0")?;
//! println!("listening on {}", server.address());
//! server.shut_down();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The server has threads of its own, so it needs no async runtime. It logs through `tracing`.
//! `docs/serving.md` in the repository describes the routes and the limits.
#![forbid(unsafe_code)]

mod builder;
mod error;
mod failure;
mod grpc;
mod metrics;
mod net;
mod oip;
mod proto;
mod repository;
mod rest;
mod schedule;
mod server;
mod shared;
mod source;
mod statistics;
mod text;

pub use builder::ServerBuilder;
pub use error::{Error, Result};
pub use server::Server;
pub use source::{ModelSettings, Source};
