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
//!         let compiled = Interpreter::new().compile(graph, &CompileOptions::default())?;
//!         let mut runner = compiled.runner();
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
//!
//! # Terms
//!
//! - A *sample* is one set of inputs that is typical of the model's work.
//! - A [`Profile`] holds the range and the histogram of each float tensor over the samples. In the
//!   example, the range of `x` is from -1 to 3.
//! - *Calibration* chooses from the profile the range that a tensor's integers cover, by a
//!   [`Method`]. A [`Scheme`] turns that range into [`Parameters`], so that
//!   `real = scale * (q - zero_point)`. For `x`, the scale is 4/255 and the zero point is -64.
//! - A *layer* is a node with constant float weights: a convolution, a matrix product, or a lookup
//!   in a large table.
//! - *Bias correction* shifts a layer's bias to cancel the mean error of each output channel.
//! - An *error* is relative L2: the norm of the difference from the float result, over the norm of
//!   that result.

#![forbid(unsafe_code)]

mod calibration;
mod copier;
mod engine;
mod error;
mod fingerprint;
mod fold;
mod keys;
mod layer;
mod lower;
mod measure;
mod meter;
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
