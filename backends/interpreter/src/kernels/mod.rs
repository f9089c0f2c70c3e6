//! One plain loop for each operator. A kernel is handed operands that have passed the type rule,
//! and zeroed results of the right shapes, of which at least one is not empty.
// All kernels have one return type, whether or not they can fail.
#![allow(clippy::unnecessary_wraps)]

pub mod attention;
pub mod elementwise;
pub mod fourier;
pub mod indexing;
pub mod matmul;
pub mod movement;
pub mod normalize;
pub mod ordering;
pub mod quantize;
pub mod random;
pub mod recurrent;
pub mod reduce;
pub mod resize;
pub mod sampling;
mod scalar;
pub mod window;
