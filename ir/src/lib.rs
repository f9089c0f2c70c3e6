//! Tindra's intermediate representation: tensors, and graphs of operators whose shapes are
//! symbolic.
//!
//! A [`Graph`] is made by a [`Builder`] and never edited. Each node is typed as it is added, and
//! can only read what is already there, so every graph is well typed and in topological order.
//!
//! ```
//! use tindra_ir::{Builder, DType, Dim, TensorType, op::UnaryOp};
//!
//! let mut builder = Builder::new();
//! let shape = [Dim::symbol("batch"), 4.into(), 8.into()];
//! let x = builder.input("x", TensorType::new(DType::F32, shape))?;
//! let rows = builder.reshape(x, &[(-1).into(), 8.into()])?;
//! let y = builder.unary(UnaryOp::Relu, rows)?;
//! builder.output("y", y)?;
//! let graph = builder.finish()?;
//! assert_eq!(graph.fact(y).ty().to_string(), "f32[4*batch, 8]");
//! # Ok::<(), tindra_ir::Error>(())
//! ```
#![forbid(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!(
    "Tindra reads a tensor's little-endian bytes in place, so it needs a little-endian target"
);

mod caches;
mod dim;
mod error;
mod fact;
mod graph;
mod map;
pub mod op;
mod rewrite;
mod rows;
mod signature;
mod tensor;
mod types;
mod value;

pub use caches::{CacheOptions, Caches};
pub use dim::{Bindings, Dim, Symbol};
pub use error::{Error, Result};
pub use fact::Fact;
pub use graph::{Builder, Graph, NodeId, ValueId};
pub use half::{bf16, f16};
pub use map::Map;
pub use op::Op;
pub use rewrite::{Evaluator, rewrite};
pub use signature::{Port, Signature};
#[doc(hidden)]
pub use tensor::free_gradually;
pub use tensor::{ByteSource, Constant, DType, Element, Tensor};
pub use types::{TensorType, Type};
pub use value::Value;
