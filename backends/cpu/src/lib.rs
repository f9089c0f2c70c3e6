//! Tindra's backend for processors, with AVX-512, AVX2, NEON or portable kernels chosen when it
//! starts.
//!
//! Compiling turns each value into a strided view of a buffer, so that transposes, slices and most
//! reshapes cost nothing, and images stay channels-last from one convolution to the next. Weights
//! are packed once. A request's sizes only fill in the views' numbers and the arena's offsets.
//!
//! ```
//! use tindra_backend::{Backend, CompileOptions, Run};
//! use tindra_ir::{Builder, DType, Dim, Tensor, TensorType, Value};
//!
//! let mut builder = Builder::new();
//! let x = builder.input("x", TensorType::new(DType::F32, [Dim::symbol("batch"), 2.into()]))?;
//! let weights = builder.constant(Tensor::from_vec(&[2, 1], vec![10.0f32, 1.0])?)?;
//! let y = builder.matmul(x, weights)?;
//! builder.output("y", y)?;
//!
//! let program = tindra_cpu::Cpu::new().compile(builder.finish()?, &CompileOptions::default())?;
//! let input = Tensor::from_vec(&[2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
//! let mut outputs = [Value::None];
//! program.runner().run(&[input.into()], &mut outputs, &Run::default())?;
//! assert_eq!(outputs[0].tensor()?.as_slice::<f32>()?, [12.0, 34.0]);
//! # Ok::<(), tindra_backend::Error>(())
//! ```

// Other processors have only the portable set, which leaves the native kernels unused.
#![cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(unused)
)]

mod backend;
mod kernels;
mod lower;
mod memory;
mod pieces;
mod program;
mod simd;
#[cfg(test)]
mod tests;

pub use backend::Cpu;
pub use simd::InstructionSet;
