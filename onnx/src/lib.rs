//! Reads ONNX models into Tindra's IR, and writes graphs as ONNX models.
//!
//! A [`ModelFile`] holds a model's structure; its large weights stay in their file until a backend
//! reads them. [`ModelFile::import`] then lowers each node to the IR's few operators, so that
//! nothing after it knows an opset.
//!
//! ```
//! use tindra_onnx::{ImportOptions, ModelLimits, ModelFile};
//!
//! // y = Relu(x) on three floats. `ModelFile::open` takes a path instead.
//! let bytes = b"\x08\x08\x42\x02\x10\x0d\x3a\x24\x0a\x0c\x0a\x01x\x12\x01y\x22\x04Relu\
//!     \x5a\x0f\x0a\x01x\x12\x0a\x0a\x08\x08\x01\x12\x04\x0a\x02\x08\x03\x62\x03\x0a\x01y";
//! let file = ModelFile::from_bytes(bytes, &ModelLimits::default())?;
//! let graph = file.import(&ImportOptions::new())?;
//! assert_eq!(graph.signature().outputs()[0].ty().to_string(), "f32[3]");
//! # Ok::<(), tindra_onnx::Error>(())
//! ```
//!
//! [`export`] goes the other way. The result can be [saved](Export::save), or sent as a small
//! protobuf and then its weights one by one, which the other side takes back without a copy and
//! without opening a file.
//!
//! ```
//! use tindra_ir::{Builder, DType, Dim, Tensor, TensorType};
//! use tindra_onnx::{ExportOptions, ImportOptions, ModelLimits, ModelFile};
//!
//! let mut builder = Builder::new();
//! let x = builder.input("x", TensorType::new(DType::F32, [Dim::symbol("batch"), 64.into()]))?;
//! let weights = builder.constant(Tensor::zeros(DType::F32, &[64, 10])?)?;
//! let y = builder.matmul(x, weights)?;
//! builder.output("y", y)?;
//! let graph = builder.finish()?;
//!
//! let export = tindra_onnx::export(&graph, &ExportOptions::new())?;
//! let file = ModelFile::from_bytes(export.protobuf(), &ModelLimits::default())?
//!     .with_weights(export.into_weights());
//! assert_eq!(file.import(&ImportOptions::new())?.signature(), graph.signature());
//! # Ok::<(), tindra_onnx::Error>(())
//! ```
#![forbid(unsafe_code)]

mod error;
mod export;
mod expression;
mod file;
mod import;
mod limits;
mod metadata;
mod operators;
mod options;
mod proto;
mod values;

pub use error::{Error, Missing, Result};
pub use export::{Export, ExportOptions, export};
pub use file::ModelFile;
pub use limits::ModelLimits;
pub use metadata::Metadata;
pub use operators::{Operator, operators};
pub use options::ImportOptions;
pub use tindra_ir as ir;
pub use values::{read_tensor, read_value};

/// Imports the model at `path`, with the default options and limits.
///
/// # Errors
///
/// Those of [`ModelFile::open`] and [`ModelFile::import`].
pub fn load(path: impl AsRef<std::path::Path>) -> Result<tindra_ir::Graph> {
    ModelFile::open(path, &ModelLimits::default())?.import(&ImportOptions::new())
}
