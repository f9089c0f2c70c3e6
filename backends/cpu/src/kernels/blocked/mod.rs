//! Matrix multiplication by weights that are quantized in blocks, and stay packed.
//!
//! A weight is `(code - zero) * scale`, or `level[code] * scale`, where a code has 2, 4 or 8 bits.
//! [`weights`] lays them out so that a lane is an output column. There are three ways to multiply:
//!
//! | Rows | Activations | Method |
//! |---|---|---|
//! | Any | [Rounded to 8 bits](activations) | [Integer sums](int8) within each block |
//! | One or two | Floats | Each weight is [decoded](floats) in registers |
//! | More | Floats | A slab is decoded into L1, for the ordinary GEMM tiles |

mod activations;
mod floats;
pub mod int8;
mod linear;
mod pack;
mod weights;

pub use int8::BlockedKernel;
pub use linear::{BlockedLinear, GatherBlocked};
pub use pack::{BlockedSource, ZeroPoints};
pub use weights::{BlockedWeights, SHALLOW_BLOCK};
