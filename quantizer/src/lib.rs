//! Profiles a graph on samples, and rewrites it to int8 in QuantizeLinear/DequantizeLinear form.
//!
//! The crate computes nothing itself: it is handed an [`Engine`] that runs graphs. To quantize an
//! ONNX file, use the `tindra` crate's `quantizer` feature, which brings one.
//!
//! ```
//! use tindra_backend::{Backend, CompileOptions, Run};
//! use tindra_interpreter::Interpreter;
//! use tindra_ir::{Builder, DType, Graph, Tensor, TensorType, Value};
//! use tindra_quantizer::{Engine, Failure, QuantizeOptions, Quantizer, Session};
//!
//! struct Interpreted;
//!
//! impl Engine for Interpreted {
//!     fn load(&self, graph: Graph) -> Result<Session<'_>, Failure> {
//!         let count = graph.outputs().len();
//!         let mut runner = Interpreter::new().compile(graph, &CompileOptions::default())?.runner();
//!         Ok(Box::new(move |inputs| {
//!             let mut outputs = vec![Value::None; count];
//!             runner.run(inputs, &mut outputs, &Run::default())?;
//!             Ok(outputs)
//!         }))
//!     }
//! }
//!
//! let mut builder = Builder::new();
//! let x = builder.input("x", TensorType::new(DType::F32, [1, 2]))?;
//! let weights = builder.constant(Tensor::from_vec(&[2, 2], vec![0.3f32, -1.0, 0.7, 2.0])?)?;
//! let y = builder.matmul(x, weights)?;
//! builder.output("y", y)?;
//!
//! let samples = vec![[("x", Tensor::from_vec(&[1, 2], vec![-1.0f32, 3.0])?)]];
//! let quantizer = Quantizer::new(builder.finish()?, Interpreted)?;
//! let profile = quantizer.profile(&samples)?;
//! let (graph, report) = quantizer.quantize(&profile, &samples, &QuantizeOptions::new())?;
//! assert!(graph.to_string().contains("Dequantize"));
//! assert!(report.outputs().all(|(_, error)| error < 0.01));
//! # Ok::<(), Failure>(())
//! ```
#![forbid(unsafe_code)]

mod calibration;
mod copier;
mod engine;
mod error;
mod fingerprint;
mod fold;
mod gauge;
mod keys;
mod layer;
mod lower;
mod measure;
mod options;
mod parameters;
mod probes;
mod profile;
mod quantizer;
mod regions;
mod report;
mod samples;
mod scope;
mod search;
mod statistics;
mod weights;

pub use calibration::Method;
pub use engine::{Engine, Failure, Session};
pub use error::{Error, Result};
pub use options::QuantizeOptions;
pub use parameters::{Parameters, Scheme};
pub use profile::Profile;
pub use quantizer::Quantizer;
pub use report::{LayerReport, Outcome, Report};
pub use samples::Samples;
pub use statistics::Statistics;
pub use tindra_ir as ir;
